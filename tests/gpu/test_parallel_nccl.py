"""The parallel layers on NCCL, as far as one GPU can show: a group of one rank."""

import pytest
import torch
import torch.distributed as dist

from fused_moe import ExpertParallel, MoE, Placement, TensorParallel
from tests.support import cases
from tests.support.graphs import capture
from tests.support.split_layers import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel"), pytest.mark.timeout(180, method="thread")]

H, W, E = 128, 64, 16
SHUFFLED = Placement(([*range(E)][::-1],))


@pytest.fixture(scope="module", autouse=True)
def _nccl():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        device = torch.device("cuda", 0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
        yield
        dist.destroy_process_group()


@pytest.fixture(params=["plain", "everything"])
def layer(request, kernel):
    options = cases.every_option(H, W, E) if request.param == "everything" else {}
    return MoE(*cases.weights(H, W, E), 4, **options).bfloat16()


def test_eager_calls(layer):
    x = torch.randn(8, H).bfloat16()
    for parallel in (ExpertParallel(layer, placement=SHUFFLED), TensorParallel(layer)):
        assert_same(parallel(x), layer(x))
        assert_same(parallel(x[:0]), x[:0])


def test_a_graph_replays_the_fixed_form_on_new_tokens(layer):
    parallel = ExpertParallel(layer, placement=SHUFFLED)
    x, valid = torch.zeros(6, H).bfloat16(), torch.tensor(6)
    graph, y = capture(lambda: parallel(x, valid=valid, max_tokens=8))
    try:
        for count in (6, 2, 0):
            x.normal_()
            valid.fill_(count)
            graph.replay()
            assert_same(y, layer(x, valid=valid))
    finally:
        graph.reset()  # NCCL waits for its graphs before it shuts down

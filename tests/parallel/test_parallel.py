"""Both parallel layers, on real processes, against the layer in one process."""

import gc
import os
import re
import subprocess
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fused_moe
from fused_moe import MoE
from fused_moe.core.options import Options
from fused_moe.parallel import ExpertParallel, Placement, TensorParallel, save_placements
from fused_moe.runtime import plans
from tests.support import cases
from tests.support.ranks import on_ranks
from tests.support.split_layers import ODD, OPTIONS, TOKENS, E, H, K, W, assert_same, batch, make, quantized


def experts_match(group, options, dtype, placement):
    layer, x = make(options, dtype), batch(group, dtype=dtype)
    parallel = ExpertParallel(layer, group, placement)
    for max_tokens in (None, 9, 16):
        assert_same(parallel(x, max_tokens=max_tokens), layer(x))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("size", "placement"), [(1, None), (2, None), (3, None), (4, None), (4, ODD)])
def test_experts(size, placement, options):
    on_ranks(size, experts_match, options, torch.float32, placement)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_of_16_bits(dtype):
    on_ranks(4, experts_match, "everything", dtype, ODD)


def slices_match(group, options, dtype):
    layer, x = make(options, dtype), torch.randn(7, H).to(dtype)
    parallel = TensorParallel(layer, group)
    assert_same(parallel(x), layer(x))
    assert_same(parallel(x[:0]), layer(x[:0]))
    return parallel.local.spec.shape.width


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("widths", [[32, 8], [14, 13, 13], [10] * 4], ids=str)
def test_slices(widths, options):
    assert on_ranks(len(widths), slices_match, options, torch.float32) == widths


def calls_match(group, kind, options):
    layer = make(options)
    parallel = ExpertParallel(layer, group, ODD) if kind is ExpertParallel else kind(layer, group)
    if kind is ExpertParallel:
        torch.manual_seed(dist.get_rank(group))
    x, valid = torch.randn(2, H, 3).mT, torch.randint(1, 6, ())
    outputs = ["weights", "ids"] + ["normed"] * (options == "everything")
    routes = {"ids": torch.randint(-2, E + 2, (2, 3, K)), "weights": torch.rand(2, 3, K).half()}
    for call in ({"outputs": [*outputs, "logits"]}, {"logits": torch.randn(2, 3, E)}, routes):
        call = {"outputs": outputs} | call
        for actual, expected in zip(parallel(x, **call), layer(x, **call), strict=True):
            assert_same(actual, expected)
        padded = x.clone(memory_format=torch.contiguous_format)
        padded.view(-1, H)[valid:] = torch.nan
        call = call | {"valid": valid, "outputs": ()}
        assert_same(parallel(padded, **call), layer(padded, **call))
        if kind is ExpertParallel:
            assert_same(parallel(padded, **call, max_tokens=8), layer(padded, **call))
    assert_same(parallel(x[0, 0]), layer(x[0, 0]))


@pytest.mark.parametrize("options", ["plain", "everything"])
@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_every_form_of_call(kind, options):
    on_ranks(4, calls_match, kind, options)


def odd_sizes_match(group):
    _, _, up, down = cases.weights(7, 5, 2, torch.bfloat16)
    layer, x = MoE(None, None, up, down, 1, activation="relu2"), batch(group, 7, torch.bfloat16)
    logits = x[:, :2].float()
    assert_same(ExpertParallel(layer, group)(x, logits=logits), layer(x, logits=logits))
    assert_same(ExpertParallel(layer, group)(x[:0], logits=logits[:0]), x[:0])


def test_more_ranks_than_experts_with_odd_sizes_and_no_router_or_gate():
    on_ranks(3, odd_sizes_match)


def quantized_match(group, scheme, width):
    layer, x = quantized(scheme, width), torch.randn(3, 64)
    sliced = TensorParallel(layer, group)
    for parallel in (ExpertParallel(layer, group), sliced):
        assert_same(parallel(x), layer(x))
        assert parallel.local.nbytes < 0.8 * layer.nbytes
    return sliced.local.spec.shape.width


@pytest.mark.parametrize(
    ("scheme", "widths"),
    [
        ("fp8 tensor", [64, 48]),
        ("fp8 block", [256, 72]),
        ("int8 channel", [64, 64]),
        ("int4 96", [192, 96]),
        ("int4 3x8", [96, 82]),
        ("mxfp4", [64, 64]),
        ("nvfp4", [64, 64]),
        ("Q4_K", [256, 256]),
        ("Q6_K", [256, 256]),
        ("2 to 5 bits", [128, 128]),
    ],
)
def test_quantized(scheme, widths):
    assert on_ranks(2, quantized_match, scheme, sum(widths)) == widths


def cuts_a_block(group):
    with pytest.raises(ValueError, match=r"cannot slice down for 3 ranks: its width is 512, .* every 256"):
        TensorParallel(quantized("Q4_K", 512), group)
    layer, x = quantized("exl2", 96), torch.randn(3, 64)
    with pytest.raises(ValueError, match="cannot slice down, whose columns are reordered"):
        TensorParallel(layer, group)
    assert_same(ExpertParallel(layer, group)(x), layer(x))


def test_a_slice_may_not_cut_a_block():
    on_ranks(3, cuts_a_block)


def kernel_matches(group):
    layer, x = make("everything"), batch(group)[:3]
    plain, small = make(), fused_moe.quantize(make("shared", torch.float16), "int4")
    expected = layer(x), plain(x), small(x.half()), layer(same := torch.randn(2, H))
    placement = Placement(((6, 0, 3, 5), (2, 7, 0, 1, 4), ()))
    with fused_moe.backend("triton"):
        assert_same(ExpertParallel(layer, group, placement)(x), expected[0])
        assert_same(ExpertParallel(plain, group)(x, max_tokens=4), expected[1])
        assert_same(ExpertParallel(layer, group, placement)(x, max_tokens=4), expected[0])
        assert_same(ExpertParallel(small, group)(x.half()), expected[2])
        assert_same(TensorParallel(layer, group)(same), expected[3])


@pytest.mark.interpreter
def test_through_the_kernel():
    on_ranks(3, kernel_matches)


def watched(parallel, x, **call):
    """The splits and bytes in a row of each all-to-all, and the number of launches."""
    swap = mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
    plans.forget()
    with swap as swaps, mock.patch.object(plans, "make", wraps=plans.make) as launches:
        parallel(x, **call)
    rows = [(tuple(each.args[3]), each.args[1].shape[1] * each.args[1].itemsize) for each in swaps.mock_calls]
    return rows, launches.call_count


def traffic_of(group):
    layer, x = make("everything"), batch(group)
    parallel = ExpertParallel(layer, group)
    swaps, launches = watched(parallel, x)
    traffic = parallel.traffic
    assert swaps[1:] == [(traffic.sent, traffic.bytes_out), (traffic.received, traffic.bytes_back)]
    assert (len(swaps), launches, traffic.bytes_out) == (3, 2, 224)
    routes = layer(x, outputs=["ids"])[1].tolist()
    assert traffic.sent == tuple(
        sum(rank in {each // 2 for each in ids} for ids in routes) for rank in range(4)
    )
    assert watched(parallel, x, max_tokens=9) == ([((9,) * 4, 224), ((9,) * 4, 192)], 2)
    assert parallel.traffic.sent == (9,) * 4
    return traffic


def test_a_token_travels_once_to_a_rank_and_the_report_is_what_was_sent():
    reports = on_ranks(4, traffic_of)
    assert [each.received for each in reports] == list(zip(*(each.sent for each in reports), strict=True))
    assert sum(sum(each.sent) for each in reports) < K * sum(TOKENS)


def warms(group, kind, options, *placement):
    def layouts(options, tensors, outputs):
        forms = {name: (each.shape, each.stride(), each.dtype) for name, each in tensors.items()}
        return options, outputs, forms

    parallel = kind(make(options), group, *placement)
    plans.forget()
    with mock.patch.object(plans, "make", wraps=plans.make) as made:
        parallel(torch.randn(2, H), **{"max_tokens": 2} if kind is ExpertParallel else {})
    for place, ((call,), _) in enumerate(made.call_args_list):
        assert layouts(*parallel.example_calls(len(call.tensors["x"]))[place]) == layouts(*call)
    return made.call_count


@pytest.mark.parametrize("options", ["plain", "everything"])
def test_warmup_compiles_the_calls_that_are_made(options):
    for placement in (None, ODD):
        assert on_ranks(4, warms, ExpertParallel, options, placement) == [2] * 4
    assert on_ranks(2, warms, TensorParallel, options) == [1] * 2


def fixed_form(group):
    layer, x = make(), torch.randn(4, H)
    parallel = ExpertParallel(layer, group)
    hot = {"ids": torch.zeros(4, K, dtype=torch.int64), "weights": torch.rand(4, K)}
    assert_same(parallel(x, **hot, max_tokens=4), layer(x, **hot))
    with pytest.raises(ValueError, match="x has 4 tokens, but max_tokens is 3"):
        parallel(x, max_tokens=3)
    # Fake tensors have no values, so anything that the host would wait for raises.
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert parallel(mode.from_tensor(x), max_tokens=6).shape == x.shape


def test_the_fixed_form_drops_nothing_and_reads_no_value():
    on_ranks(2, fixed_form)


def frees(group, kind):
    router, gate, up, down = cases.weights(H, W, E)
    both = torch.cat((gate, up), 1)
    layer = MoE(router, *both.chunk(2, 1), down, K)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (both, down)]
    parallel, whole = kind(layer, group), layer.nbytes
    del layer, both, down
    gc.collect()
    assert [storage() for storage in storages] == [None, None]
    kept = {each.untyped_storage() for each in parallel.local.tensors.values()}  # gate and up have one
    assert sum(each.nbytes() for each in kept) < 0.28 * whole


@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_the_rest_is_freed(kind):
    on_ranks(4, frees, kind)


def from_file(group, path):
    layer = make()
    assert ExpertParallel(layer, group, path, index=1).placement.ranks == ((7, 6, 5, 4), (3, 2, 1, 0))
    for index in (None, 2, -1):
        with pytest.raises(ValueError, match="places 2 layers; index must say which"):
            ExpertParallel(layer, group, str(path), index=index)


def test_a_placement_file(tmp_path):
    layers = [Placement.contiguous(E, 2), Placement.from_map(range(E)[::-1], [4, 4])]
    save_placements(layers, tmp_path / "placement.json")
    on_ranks(2, from_file, tmp_path / "placement.json")


def other_placement(layer):
    return layer, Placement(((0, 1, 2), (3, 4), (5, 6, 7)))


def other_router(layer):
    layer.router[3, 5] += 1
    return (layer,)


def other_expert(layer):
    layer.down[5] *= 2
    return (layer,)


def disagrees(group, kind, message):
    layer = make()
    layer, *rest = DISAGREEMENTS[message](layer) if dist.get_rank(group) == 1 else (layer,)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        kind(layer, group, *rest)
    dist.barrier(group)  # no rank was left in a collective


DISAGREEMENTS = {
    "disagree on the placement of rank 1": other_placement,
    "disagree on the checksum of router": other_router,
    "disagree on the checksum of expert 5": other_expert,
    "disagree on the option top_k: 3 and 2": lambda layer: (MoE.from_tensors(Options(2), layer.tensors),),
    "disagree on the type": lambda layer: (layer.half(),),
    "disagree on the tensors that need gradients": lambda layer: (layer.requires_grad_(),),
    "disagree on the tensors: ": lambda layer: (fused_moe.quantize(layer, "int8"),),
    "disagree on the form of gate": lambda layer: (MoE(*cases.weights(H, 16, E), K),),
    "placement is for 8 experts on 4 ranks, but the layer has 8 and the group 3": lambda layer: (layer, ODD),
    "placement must be a Placement": lambda layer: (layer, [[0], [1], [2]]),
    "takes a fused_moe.MoE; got Linear": lambda layer: (torch.nn.Linear(2, 2),),
    "absent.json": lambda layer: (layer, "absent.json"),
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_ranks_that_disagree_all_fail_at_set_up(message):
    on_ranks(3, disagrees, ExpertParallel, message)
    if "disagree" in message and "placement" not in message:
        on_ranks(3, disagrees, TensorParallel, message)


def bad_input(group):
    layer, x = make(), torch.randn(2, H)
    parallel, guilty = ExpertParallel(layer, group), dist.get_rank(group) == 1
    for bad, message in (
        (x[:, :5], "x sets H = 5"),
        (x.half(), "x must be torch.float32"),
        (None, "x must be"),
    ):
        error = (ValueError, message) if guilty else (RuntimeError, "rank 1 refused its input")
        with pytest.raises(error[0], match=error[1]):
            parallel(bad if guilty else x)
    with pytest.raises(ValueError, match="outputs of a parallel layer"):
        parallel(x, outputs=["activations"])
    assert_same(parallel(x), layer(x))


def test_one_ranks_bad_input_fails_everywhere_and_the_layer_lives_on():
    on_ranks(3, bad_input)


def overwritten(group, kind):
    layer, x = MoE(*cases.weights(H, 32, E), K).requires_grad_(), torch.randn(2, H)
    parallel, rank = kind(layer, group), dist.get_rank(group)
    parallel.load_state_dict(kind(layer, group).state_dict())
    dist.broadcast_object_list(first := [parallel.state_dict()], group=group, group_src=0)
    if rank:
        with pytest.raises(ValueError, match="was given the part of another rank"):
            parallel.load_state_dict(first[0])
    with pytest.raises(ValueError, match="keep DistributedDataParallel and other broadcasts away"):
        DistributedDataParallel(parallel, process_group=group)
    assert_same(parallel(x), layer(x))


@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_another_ranks_tensors_are_refused(kind):
    on_ranks(2, overwritten, kind)


@dataclass(frozen=True)
class Newer(Options):
    novelty: float = 0.0


def unknowns(group, kind):
    tensors = make().tensors
    kind(MoE.from_tensors(Newer(K), tensors), group)
    with pytest.raises(ValueError, match="cannot split a layer that uses novelty"):
        kind(MoE.from_tensors(Newer(K, novelty=1.0), tensors), group)
    parallel = kind(make(), group)
    parallel.local.register_buffer("surprise", torch.zeros(E))
    with pytest.raises(ValueError, match="cannot split a layer that uses surprise"):
        parallel(torch.randn(2, H))


@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_what_it_does_not_know_is_refused(kind):
    on_ranks(2, unknowns, kind)


def slices_recorded(group):
    layer, x = make(), torch.randn(9, H)
    with pytest.raises(ValueError, match="group must be a process group"):
        ExpertParallel(layer, "placement.json")
    both = torch.nn.ModuleList([layer, TensorParallel(layer, group)])
    with fused_moe.Recorder(both) as recorder:
        for each in both:
            each(x)
    whole, sliced = recorder.recording().counts
    assert whole.sum() == 9 * K and torch.equal(whole, sliced)


def test_a_sliced_layer_is_recorded_once():
    on_ranks(2, slices_recorded)


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ExpertParallel(make())


def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", example]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    output = subprocess.run(command, env=loopback, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = sorted(re.findall(r"rank (\d) holds (\d+)% .* error (\S+), and (\S+)", output))
    assert [line[:2] for line in lines] == [("0", "50"), ("1", "50")]
    assert all(float(error) < 1e-2 for line in lines for error in line[2:])

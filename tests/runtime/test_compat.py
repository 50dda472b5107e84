"""What rests on private calls into torch holds with their public fallbacks too."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode

import fused_moe
from fused_moe.parallel.parts import restore_part
from fused_moe.runtime import compat
from tests.support import cases, oracle

pytestmark = pytest.mark.usefixtures("interfaces")


class Spy(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen = function
        return function(*args, **(kwargs or {}))


def test_calls_reach_the_kernel_and_whatever_lies_below_autograd():
    weights, x = cases.weights(), torch.randn(3, 64)
    layer, expected = fused_moe.MoE(*weights, 2), oracle.layer(x, *weights, 2)["y"]
    with Spy() as spy:
        watched = layer(x)
    assert spy.seen is torch.ops.fused_moe.layer.default
    for y in (watched, layer(x), layer(x), torch.func.functionalize(layer)(x)):
        cases.assert_close(y, expected, torch.float32)


def test_tangents_are_refused():
    layer, x = fused_moe.MoE(*cases.weights(), 2), torch.randn(3, 64)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))


def test_a_backward_pass_is_noticed():
    x, seen = torch.ones(1, requires_grad=True), [compat.in_backward()]
    x.register_hook(lambda _: seen.append(compat.in_backward()))
    x.sum().backward()
    assert seen == [False, True]


def test_deterministic_mode_is_noticed():
    torch.use_deterministic_algorithms(True)
    try:
        assert compat.deterministic()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not compat.deterministic()


def test_a_view_is_told_from_a_tensor_of_its_own_unless_that_is_unknown(request):
    whole = torch.ones(4)
    assert not compat.is_view(whole)
    assert compat.is_view(whole[:2]) == (request.node.callspec.params["interfaces"] == "private")


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_global_hook_shows_while_it_is_registered(kind):
    with mock.patch.object(torch_module, "_global_is_full_backward_hook", None):  # torch never resets it
        hooks = compat.global_hooks()
        with getattr(torch_module, f"register_module_{kind}_hook")(print):
            assert [hook for each in hooks for hook in each.values()] == [print]
    assert not any(hooks)


def test_a_part_follows_its_local_tensor_and_is_stepped():
    local = torch.nn.Parameter(torch.ones(2, 3))
    part = restore_part(local, 0, 4, [(0, 0, 2)], [(0, 0, 2)], True)
    compat.register_tensor_class(type("Other", (torch.Tensor,), {}))
    local.data = local.data.double()
    assert torch.Tensor.__torch_function__(lambda: part.dtype, ()) == torch.float32
    part.follow()
    assert torch.Tensor.__torch_function__(lambda: part.dtype, ()) == torch.float64
    local.sum().backward()
    torch.optim.SGD([part], lr=0.25).step()
    assert part.shape == (4, 3) and local.eq(0.75).all()


def test_products_of_eight_bits():
    a, b = torch.randint(-2, 3, (2, 32, 32), generator=torch.Generator().manual_seed(0))
    assert torch.equal(compat.int8_product(a.char(), b.char().T).long(), a @ b.T)
    codes = (each.to(torch.float8_e4m3fn) for each in (a, b.T))
    assert torch.equal(compat.fp8_product(*codes, torch.tensor(0.5)), (a @ b.T / 4).bfloat16())


def test_tritons_driver_comes_back():
    driver = pytest.importorskip("triton.runtime").driver
    with compat.triton_driver("outer"):
        with compat.triton_driver("inner"):
            assert driver.active == "inner"
        assert driver.active == "outer"
    assert "outer" not in vars(driver).values()


@pytest.mark.gpu
def test_the_marker_has_a_known_name():
    with torch.profiler.profile() as profile:
        compat.mark()
    assert any(name in event.name for event in profile.events() for name in compat.MARKERS)


@pytest.mark.gpu
def test_the_device_the_stream_and_new_memory():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.current_stream(compat.current_device()) == stream.cuda_stream
    tensor = compat.empty_strided((2, 3), (1, 2), torch.half)
    assert (tensor.is_cuda, tensor.shape, tensor.stride(), tensor.dtype) == (True, (2, 3), (1, 2), torch.half)


@pytest.mark.parametrize("interfaces", ["public"], indirect=True)
def test_the_public_ways_to_the_gpu_without_one(interfaces):
    assert compat.current_device is torch.cuda.current_device
    with mock.patch.object(torch.cuda, "current_stream", autospec=True) as stream:
        assert compat.current_stream(1) is stream.return_value.cuda_stream
    stream.assert_called_once_with(1)
    with torch._subclasses.FakeTensorMode():
        tensor = compat.empty_strided((2, 3), (1, 2), torch.half)
        with Spy() as spy:
            compat.mark()
    assert spy.seen is torch.ops.aten.tril_indices.default
    assert (tensor.is_cuda, tensor.stride(), tensor.dtype) == (True, (1, 2), torch.half)

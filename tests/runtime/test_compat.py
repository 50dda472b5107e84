"""What rests on private calls into torch holds with their public fallbacks too."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fused_moe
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
    assert (tensor.is_cuda, tensor.stride(), tensor.dtype) == (True, (1, 2), torch.half)

"""Layers and batches for the tests of split layers."""

import torch
import torch.distributed as dist

from fused_moe import MoE, Placement, Shared
from tests.support import cases, schemes

H, W, E, K = 48, 40, 8, 3
TOKENS = (5, 0, 9, 1)  # by rank
# Uneven, out of order, with copies, and with a rank that holds nothing.
ODD = Placement(((6, 0, 3), (2, 7, 0, 1, 4), (), (5, 0, 7)))

OPTIONS = {
    "plain": lambda: {},
    "everything": lambda: cases.every_option(H, W, E),
    "weight on input": lambda: cases.every_option(H, W, E) | {"weight_on_input": True, "residual": None},
    "shared": lambda: {"shared": Shared(*(w[0] for w in cases.weights(H, 16, 1)[1:]))},
    "residual": lambda: {"residual": 0.5},
}


def make(options="plain", dtype=torch.float32):
    return MoE(*cases.weights(H, W, E), K, **OPTIONS[options]()).to(dtype)


def batch(group, hidden=H, dtype=torch.float32):
    """This rank's tokens. Every rank draws them all, which keeps their generators in step."""
    return [torch.randn(count, hidden).to(dtype) for count in TOKENS][dist.get_rank(group)]


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype, actual.is_contiguous()) == (expected.shape, expected.dtype, True)
    if not expected.is_floating_point():
        assert torch.equal(actual, expected)
    elif expected.numel():
        error = (actual.double() - expected.double()).norm()
        assert error <= cases.TOLERANCE[expected.dtype] * expected.double().norm()


def quantized(scheme, width, hidden=64):
    def matrices(*lead):
        sizes = (width, hidden), (width, hidden), (hidden, width)
        return [schemes.random(scheme, *lead, *size) for size in sizes]

    return MoE(cases.randn(4, hidden), *matrices(4), 2, shared=Shared(*matrices()))

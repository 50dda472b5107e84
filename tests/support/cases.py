"""Random layers, and the check that most tests end with."""

from dataclasses import replace

import torch

import fused_moe
from fused_moe import Activation, Biases, Groups, Norm, Shared
from fused_moe.config.config import Config, Tile
from tests.support import oracle

# A few roundings of the type, for the worst row.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
DTYPES = list(TOLERANCE)

# The smallest tiles, so that a tiny layer still has several items in every phase.
SMALL = Tile(16, 16, 2)
FEW = Config(True, 16, SMALL, SMALL, SMALL, router_split=2)
MANY = Config(False, 32, SMALL, SMALL, SMALL, router_split=2, tail=16, group=2)

EVERY_CONTROL = {"capacity_factor": 0.9, "null_experts": 1, "identity_experts": 2, "prune_below": 0.4}


def chained(config):
    return replace(config, chained=True, direct=False, down=replace(config.down, k=config.gate_up.n))


def randn(*size, dtype=torch.float32):
    """Scaled so that a product with it keeps a vector's magnitude."""
    return (torch.randn(size) / size[-1] ** 0.5).to(dtype)


def weights(hidden=64, width=32, experts=8, dtype=torch.float32, weightless=0):
    """router, gate, up, down."""
    sizes = [(experts, width, hidden), (experts, width, hidden), (experts, hidden, width)]
    return [randn(*size, dtype=dtype) for size in [(experts + weightless, hidden), *sizes]]


def weightless(options):
    return options.get("null_experts", 0) + options.get("identity_experts", 0)


def every_option(hidden, width, experts, dtype=torch.float32, weightless=0):
    """Keywords of `MoE` that turn everything on, apart from the routing controls."""
    routed = experts + weightless
    return {
        "score": "sigmoid",
        "select_bias": randn(routed) / 4,
        "scale": torch.rand(routed) + 1,
        "epsilon": 1e-3,
        "groups": None if weightless else Groups(2, 1, best=2),
        "activation": Activation("silu", alpha=1.702, limit=1.5, up_offset=1.0),
        "biases": Biases(randn(routed), randn(experts, width), randn(experts, width), randn(experts, hidden)),
        "shared": Shared(*(w[0] for w in weights(hidden, 24, 1, dtype)[1:]), randn(1, hidden, dtype=dtype)),
        "norm": Norm(torch.rand(hidden) + 0.5, randn(hidden), "layer"),
        "residual": 0.22,
    }


def assert_close(actual, expected, dtype=None):
    assert oracle.error(actual, expected) < TOLERANCE[dtype or actual.dtype]


def check(x, parameters, top_k, call=None, **options):
    """Run a layer through the module, compare it with the oracle, and return its output."""
    y = fused_moe.MoE(*parameters, top_k, **options)(x, **(call or {}))
    assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, x.dtype, True)
    assert_close(y, oracle.layer(x, *parameters, top_k, **options, **(call or {}))["y"])
    return y

"""The experts' gradients on both backends, against float64 autograd."""

from dataclasses import fields

import pytest
import torch

import fused_moe
from fused_moe import Activation
from fused_moe.core.options import ACTIVATIONS
from fused_moe.runtime import registry
from tests.support import cases, schemes
from tests.support import exact_gradients as exact

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in (1, 3, 4) else slow) for seed in range(60)]
)
def test_random_layers_calls_and_configs(backend, seed):
    problem, config = exact.drawn(seed)
    with registry.override(backward=config):
        problem.forward().check()


VARIED = [
    *(Activation(name, limit=0.6, up_offset=0.5, clamp_after=name[0] == "r") for name in ACTIVATIONS),
    Activation("silu", 1.7, limit=0.4, clamp_after=True, softcap=1.1, up_softcap=0.7),
]


def test_those_activations_use_every_setting():
    """One that the kernel's derivative does not know of would give wrong gradients in silence."""
    assert all(any(getattr(each, f.name) != f.default for each in VARIED) for f in fields(Activation))


@pytest.mark.parametrize("activation", VARIED, ids=lambda each: f"{each.function}-{each.softcap}")
def test_every_activation_with_its_clamps(kernel, activation):
    layer = fused_moe.MoE(*cases.weights(16, 16, 2), 1, activation=activation)
    exact.Problem(layer, torch.randn(8, 16), frozen=["router", "down", "x"]).forward().check()


def quantised():
    quick = {("int4 128", 1)}
    for scheme in schemes.SCHEMES:
        for place, dtype in enumerate((torch.bfloat16, torch.float16, torch.float32)):
            yield pytest.param(scheme, dtype, marks=() if (scheme, place) in quick else slow)


@pytest.mark.parametrize(("scheme", "dtype"), list(quantised()))
def test_quantised_experts_with_adapters(backend, scheme, dtype):
    exact.plain(dtype, 5, (136, 72, 2, 1), scheme, rank=3).forward().check()


@slow
def test_a_long_input_goes_in_chunks(backend):
    problem = exact.everything(tokens=30, groups=None, capacity_factor=0.7)
    with registry.override(chunk=16):
        problem.forward().check()


def test_one_expert_gets_every_pair(kernel):
    layer, ids = fused_moe.MoE(*cases.weights(16, 16, 3), 2), torch.ones(70, 2, dtype=torch.int64)
    with registry.override(backward=exact.SMALL):
        exact.Problem(layer, torch.randn(70, 16), ids=ids, weights=torch.rand(70, 2)).forward().check()


@slow
def test_nan_in_one_adapters_tokens_stays_out_of_the_other(backend):
    problem = exact.everything(tokens=9, rank=4, shared=None)
    clean = problem.forward().gradients()
    problem.call["x"].data[1] = torch.nan  # of slot 1
    found = problem.forward().gradients()
    for name in (f"{matrix}_lora_{part}" for matrix in ("gate", "up", "down") for part in "ab"):
        torch.testing.assert_close(found[name][:, 0], clean[name][:, 0], msg=name)
    torch.testing.assert_close(found["x"][2:], clean["x"][2:])

"""Each option of `MoE`, in both schedules and on both backends."""

import pytest
import torch

import fused_moe
from fused_moe import Activation, Biases, Groups, Norm, Shared
from fused_moe.runtime import registry
from tests.support import cases, oracle
from tests.support.cases import randn

H, WIDTH, E, K = 40, 24, 12, 3


def shared(gated=True, routed=False):
    _, gate, up, down = cases.weights(H, 56, 1)
    return Shared(gate[0] if gated else None, up[0], down[0], randn(1, H) if routed else None)


OPTIONS = {
    "logit bias": lambda: {"biases": Biases(router=torch.randn(E))},
    "groups by best": lambda: {"groups": Groups(4, 2), "renormalize": False},
    "groups by best two": lambda: {"groups": Groups(3, 2, best=2)},
    "biased groups": lambda: {
        "groups": Groups(4, 2, best=2),
        "score": "sigmoid",
        "select_bias": randn(E) - 1,
    },
    "epsilon": lambda: {"epsilon": 0.1},
    "scale per expert": lambda: {"scale": torch.rand(E) + 0.5},
    "clamped": lambda: {"activation": Activation("silu", alpha=1.702, limit=0.5, up_offset=1.0)},
    "clamped after": lambda: {"activation": Activation("silu", limit=0.3, clamp_after=True)},
    "expert biases": lambda: {"biases": Biases(None, *(torch.randn(E, n) for n in (WIDTH, WIDTH, H)))},
    "weight on input": lambda: {
        "weight_on_input": True,
        "biases": Biases(None, None, randn(E, WIDTH), randn(E, H)),
    },
    "shared": lambda: {"shared": shared(), "scale": 2.5},
    "gated shared": lambda: {"shared": shared(gated=False, routed=True)},
    "rms norm": lambda: {"norm": Norm(randn(H), offset=1.0, epsilon=0.1), "residual": 1.0},
    "layer norm": lambda: {"norm": Norm(torch.rand(H) + 0.5, torch.randn(H), "layer")},
    "everything": lambda: cases.every_option(H, WIDTH, E),
}
both_schedules = pytest.mark.parametrize("tokens", [3, 19])


@both_schedules
@pytest.mark.parametrize("name", OPTIONS)
def test_option(backend, name, tokens):
    cases.check(torch.randn(tokens, H) + 0.3, cases.weights(H, WIDTH, E), K, **OPTIONS[name]())


@both_schedules
def test_ungated(backend, tokens):
    router, _, up, down = cases.weights(H, WIDTH, E)
    cases.check(torch.randn(tokens, H), (router, None, up, down), K, activation="relu2")


@pytest.mark.parametrize("tokens", [1, 3, 19])
def test_expert_map(backend, tokens):
    expert_map = torch.tensor([-1, 2, -1, 0, -1, -1, 3, -1, 1, -1, -1, 4])
    parameters = (randn(E, H), *cases.weights(H, WIDTH, 5)[1:])
    cases.check(torch.randn(tokens, H), parameters, 6, expert_map=expert_map)


@both_schedules
def test_starts_from_logits_or_ids(backend, tokens):
    x, parameters, options = (
        torch.randn(tokens, H),
        cases.weights(H, WIDTH, E),
        cases.every_option(H, WIDTH, E),
    )
    cases.check(x, parameters, K, {"logits": torch.randn(tokens, E)}, **options)
    routes = {"ids": torch.randint(-1, E, (tokens, K)), "weights": torch.rand(tokens, K)}
    cases.check(x, parameters, K, routes | {"valid": torch.tensor([2])}, **options)


@pytest.mark.parametrize(("tokens", "valid"), [(4, 0), (4, 3), (4, 99), (20, 0), (20, 17), (20, -1)])
def test_padding_rows_are_zero_and_read_no_expert(backend, tokens, valid):
    x, parameters = torch.randn(tokens, H), cases.weights(H, WIDTH, E)
    options, call = {"shared": shared(routed=True), "residual": 1.0}, {"valid": torch.tensor(valid)}
    x[max(valid, 0) :] = torch.nan
    y = cases.check(x, parameters, K, call, **options)
    assert not y[max(valid, 0) :].any()
    _, ids = fused_moe.MoE(*parameters, K, **options)(x, outputs=["ids"], **call)
    assert (ids[max(valid, 0) :] == -1).all()


@pytest.mark.parametrize(("tokens", "chunk"), [(3, None), (19, None), (19, 8)])
def test_outputs_on_request(backend, tokens, chunk):
    x, parameters, options = (
        torch.randn(tokens, H),
        cases.weights(H, WIDTH, E),
        cases.every_option(H, WIDTH, E),
    )
    names, valid = ("logits", "ids", "weights", "normed", "activations"), torch.tensor(tokens - 1)
    with registry.override(chunk=chunk):
        results = fused_moe.MoE(*parameters, K, **options)(x, valid=valid, outputs=names)
    expected = oracle.layer(x, *parameters, K, valid=valid, **options)
    for name, result in zip(("y", *names), results, strict=True):
        assert result.shape == expected[name].shape
        cases.assert_close(result, expected[name], torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_option_in_16_bits(backend, dtype):
    options = cases.every_option(H, WIDTH, E, dtype)
    cases.check(torch.randn(10, H).to(dtype), cases.weights(H, WIDTH, E, dtype), K, **options)

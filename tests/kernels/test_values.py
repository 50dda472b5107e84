"""Properties of both backends, against the float64 oracle."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_moe
from fused_moe import timeline
from fused_moe.config.config import CARDS, Tile
from fused_moe.config.heuristics import heuristic
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry
from tests.support import cases, oracle

ops = torch.ops.fused_moe


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    dtype, experts = draw(st.sampled_from(cases.DTYPES)), draw(st.integers(1, 20))
    hidden, width = draw(st.integers(8, 150)), draw(st.integers(8, 80))
    x = torch.randn(draw(st.sampled_from([1, 2, 3, 7, 9, 17, 40])), hidden).to(dtype)
    return x, cases.weights(hidden, width, experts, dtype), draw(st.integers(1, min(experts, 5)))


@st.composite
def routings(draw, experts):
    return {
        "score": draw(st.sampled_from(list(oracle.SCORES))),
        "renormalize": draw(st.booleans()),
        "select_bias": cases.randn(experts) if draw(st.booleans()) else None,
        "scale": draw(st.sampled_from([1.0, 2.5])),
    }


@settings(max_examples=20)
@given(problems(), st.sampled_from(list(oracle.FUNCTIONS)), st.data())
def test_moe(backend, problem, activation, data):
    x, parameters, top_k = problem
    options = data.draw(routings(len(parameters[0]))) | {"activation": activation}
    cases.assert_close(
        ops.moe(x, *parameters, top_k, **options), oracle.layer(x, *parameters, top_k, **options)["y"]
    )


@settings(max_examples=25)
@given(problems(), st.sampled_from(["router", "fp32 router", "logits"]), st.data())
def test_route(backend, problem, source, data):
    x, (router, *experts), top_k = problem
    options = data.draw(routings(len(router)))
    router = cases.randn(*router.shape) if source == "fp32 router" else router
    logits = torch.randn(len(x), len(router)).to(x.dtype) if source == "logits" else None
    ids, weights = (
        ops.route(x, router, top_k, **options)
        if logits is None
        else ops.route(logits, None, top_k, **options)
    )
    expected = oracle.layer(x, router, *experts, top_k, logits=logits, **options)
    assert ids.dtype == torch.int32 and ids.tolist() == expected["ids"].tolist()
    cases.assert_close(weights, expected["weights"], torch.float32)


@settings(max_examples=15)
@given(problems(), st.sampled_from([torch.int32, torch.int64]))
def test_experts(backend, problem, id_type):
    x, (router, *experts), top_k = problem
    ids = torch.randint(-1, len(router) + 1, (len(x), top_k), dtype=id_type)
    weights = torch.randn(ids.shape).to(x.dtype)
    expected = oracle.layer(x, None, *experts, top_k, ids=ids, weights=weights)["y"]
    cases.assert_close(ops.experts(x, ids, weights, *experts), expected)


@pytest.mark.parametrize(
    "config",
    [
        cases.FEW,
        replace(cases.FEW, warps=8, router_split=4, group=4),
        cases.MANY,
        replace(cases.MANY, rows=64, tail=0, gate_up=Tile(32, 64, 3), down=Tile(64, 32, 3), warps=8),
    ],
)
def test_configs_agree_with_the_oracle(kernel, config):
    with registry.override(config=config):
        cases.check(torch.randn(13 if config.few else 50, 40), cases.weights(40, 24, 5), 3)


@pytest.mark.parametrize(("config", "tokens"), [(cases.FEW, 1), (cases.FEW, 13), (cases.MANY, 70)])
@pytest.mark.parametrize("slice_", [16, 64])
def test_chained_items_take_the_place_of_down_items(kernel, config, tokens, slice_):
    config = cases.chained(replace(config, gate_up=Tile(slice_, 32, 2)))
    with registry.override(config=config, grid=4), timeline.record() as trace:
        cases.check(torch.randn(tokens, 72), cases.weights(72, 40, 6), 3, **cases.every_option(72, 40, 6))
    phases = {span.phase for span in trace.spans()}
    assert "gate/up and down" in phases and phases.isdisjoint(("gate/up", "down"))


@pytest.mark.parametrize(
    ("dtype", "tokens", "experts"), [(torch.float32, 1, 21), (torch.float16, 3, 21), (torch.bfloat16, 2, 131)]
)
def test_logits_on_the_fma_units(kernel, dtype, tokens, experts):
    router, *matrices = cases.weights(75, 24, experts, dtype)
    router, x = router.float().T.contiguous().T, torch.randn(tokens, 150).to(dtype)[:, ::2]
    router[1] = 0  # a logit of 0 must not pass for one that is missing
    with registry.override(config=replace(cases.FEW, fma=True)):
        _, logits = fused_moe.MoE(router, *matrices, 3)(x, outputs=["logits"])
    cases.assert_close(logits, oracle.wide(x) @ oracle.wide(router).T)


@pytest.mark.parametrize("tokens", [1, 8, 64, 8192])
def test_the_h100_configs_with_tma_and_prefetch(kernel, monkeypatch, tokens):
    if torch.get_default_device().type == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    monkeypatch.setattr(registry, "INTERPRETER", replace(CARDS["h100"], sms=2))
    config = heuristic(CARDS["h100"], Shape(2048, 768, 128, 8), tokens)
    x = torch.randn(min(tokens, 150), 136).bfloat16()
    with registry.override(config=replace(config, tma=True, prefetch=True)):
        cases.check(x, cases.weights(136, 72, 3, torch.bfloat16), 2)


@pytest.mark.parametrize("tokens", [47, 48, 49])
def test_chunks_reuse_the_scratch(kernel, tokens):
    x, parameters = torch.randn(tokens, 64), cases.weights(experts=4)
    with registry.override(chunk=16):
        cases.check(x, parameters, 2)
        ids, _ = ops.route(x, parameters[0], 2)
    assert ids.tolist() == oracle.layer(x, *parameters, 2)["ids"].tolist()


def test_spans_of_several_steps(kernel):
    cases.check(torch.randn(1100, 16), cases.weights(16, 16, 3), 2)


@pytest.mark.parametrize(("experts", "top_k", "tokens"), [(2, 2, 3), (60, 4, 1), (161, 6, 8), (512, 10, 20)])
@pytest.mark.parametrize("ulps", [1, 300, 100_000])
def test_logits_that_differ_in_their_last_bits_rank_exactly(backend, experts, top_k, tokens, ulps):
    """The kernel first ranks without those bits, and must notice when they matter."""
    centres = torch.tensor([1.5, -1.5, 1e-38]).view(torch.int32).repeat(tokens)[:tokens, None]
    logits = (
        (centres + torch.randint(0, ulps * experts // 8 + 2, (tokens, experts))).int().view(torch.float32)
    )
    ids, weights = ops.route(logits, None, top_k)
    best = logits.double().sort(stable=True, descending=True)
    assert ids.tolist() == best.indices[:, :top_k].tolist()
    cases.assert_close(weights, best.values[:, :top_k].softmax(1).cpu().numpy())

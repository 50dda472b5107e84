"""Adapters at real sizes, against the torch backend."""

import pytest
import torch

import fused_moe
from fused_moe.bench import costs
from fused_moe.bench.weights import random_weights
from fused_moe.core.spec import Shape
from tests.support import adapted
from tests.support import tiny_models as tiny

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel")]


def build(format="", hidden=2048, width=768, experts=32, shared_width=0):
    shape = Shape(hidden, width, experts, 8, shared_width=shared_width, format=format)
    return random_weights(shape, torch.Generator("cuda").manual_seed(0)).layer(8)


def check(layer, tokens, tolerance=0.02, **call):
    """On the kernel's own routes, so that a near tie cannot fail it."""
    x = torch.randn(tokens, layer.spec.shape.hidden).bfloat16()
    y, logits, ids, weights = layer(x, outputs=["logits", "ids", "weights"], **call)
    with fused_moe.backend("torch"):
        expected = layer(x, ids=ids, weights=weights, **call).float()
        assert tiny.error(logits, layer(x, outputs=["logits"], **call)[1]) < 1e-4
    assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
    for _ in range(5):
        assert torch.equal(layer(x, outputs=["logits", "ids", "weights"], **call)[0], y)


@pytest.mark.parametrize("tokens", [1, 7, 50, 1500])
def test_mixed_adapters_on_every_matrix(tokens):
    layer = adapted.with_factors(build(shared_width=512), rank=16)
    check(layer, tokens, adapters=(torch.arange(tokens) + 1) % 4 - 1)


@pytest.mark.parametrize(("format", "tokens"), [("uint4", 1), ("uint4", 1500), ("e4m3-a8", 1500)])
def test_over_quantised_weights(format, tokens):
    check(
        adapted.with_factors(build(format), 16, 1, adapted.EXPERTS), tokens, 0.1 if "a8" in format else 0.02
    )


@pytest.mark.parametrize("tokens", [1, 1500])
def test_fp32_factors_of_an_odd_rank(tokens):
    check(adapted.with_factors(build(), 44, 1, dtype=torch.float32), tokens)


@pytest.mark.parametrize("tokens", [1, 600])
def test_a_reduced_layer(tokens):
    check(fused_moe.reduce_rank(build(hidden=1024, width=512, experts=8), 200)[0], tokens)


def test_a_graph_outlives_a_swap(tmp_path, monkeypatch):
    layer, trained = build(), adapted.with_factors(build(), 8, 1, adapted.EXPERTS)
    fused_moe.save_lora({0: trained}, tmp_path, family="qwen3_moe")
    layer.reserve_lora(2, 16)
    x, slots = torch.randn(4, 2048).bfloat16(), torch.tensor([1, 1, 1, 1])
    plain = layer(x, adapters=slots)
    assert costs.launches(lambda: layer(x, adapters=slots)) == 1
    graph, compiles = torch.cuda.CUDAGraph(), []
    monkeypatch.setattr("triton.knobs.compilation.listener", lambda **event: compiles.append(event))
    with torch.cuda.graph(graph):
        y = layer(x, adapters=slots)
    layer.load_lora(tmp_path, 1, layer=0)
    graph.replay()
    with fused_moe.backend("torch"):
        assert tiny.error(y, trained(x)) < 0.02 < tiny.error(y, plain)
    with pytest.raises(ValueError, match="a CUDA graph holds the layer"):
        layer.load_lora(tmp_path, 2, layer=0)
    layer.unload_lora()
    graph.replay()
    assert torch.equal(y, plain)
    assert torch.equal(layer(x, adapters=slots), plain)
    assert not compiles

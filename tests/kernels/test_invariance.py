"""A batch-invariant layer gives a token the same bits in any company."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fused_moe
from fused_moe import MoE, Norm, Shared
from fused_moe.config.config import BUCKETS, CARDS, bucket
from fused_moe.config.heuristics import heuristic
from fused_moe.config.limits import check
from fused_moe.config.resolve import pin
from fused_moe.core.spec import Shape
from fused_moe.runtime import plans, registry
from tests.support import cases, oracle


def assert_invariant(layer, x, counts):
    """Subsets of x, shuffled, against the call on all of it."""
    outputs = ["logits", "weights"]
    whole = layer(x, outputs=outputs)
    for count in counts:
        chosen = torch.randperm(len(x))[:count]
        parts = layer(x[chosen], outputs=outputs)
        for name, part, expected in zip(("y", *outputs)[::-1], parts[::-1], whole[::-1], strict=True):
            assert torch.equal(part, expected[chosen]), f"{name} differs at {count} tokens"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_backends(backend, dtype):
    parameters, x = cases.weights(200, 40, 6, dtype, 2), torch.randn(37, 200).to(dtype)
    options = cases.every_option(200, 40, 6, dtype, 2) | {"identity_experts": 2, "prune_below": 0.3}
    layer = MoE(*parameters, 3, **options, batch_invariant=True)
    assert_invariant(layer, x, (1, 3, 12))
    assert torch.equal(layer(x.T.contiguous().T[:5], valid=torch.tensor(2))[:2], layer(x[:2]))
    cases.assert_close(layer(x[:4]), oracle.layer(x[:4], *parameters, 3, **options)["y"])


@pytest.fixture
def as_on_an_h100(kernel, monkeypatch):
    """That card's configs, with a model of its tensor cores: one rounding for each 16 columns."""
    from triton.runtime import interpreter

    def dot(a, b, sums, *_):
        total = sums.data
        for k in range(0, b.data.shape[-2], 16):
            total = total + a.data[..., k : k + 16] @ b.data[..., k : k + 16, :]
            total = total.astype(np.float32).astype(sums.data.dtype)
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    def pick(_, shape, tokens, invariant, routed):
        config = replace(heuristic(CARDS["h100"], shape, bucket(tokens), routed), tma=False)
        return pin(config, CARDS["h100"], shape) if invariant else config, "heuristic"

    monkeypatch.setattr(interpreter.interpreter_builder, "create_dot", dot)
    monkeypatch.setattr(registry, "pick_config", pick)
    plans.forget()
    with registry.override(grid=2):
        yield
    plans.forget()


@pytest.mark.interpreter
@pytest.mark.parametrize("format", [None, "int8"])
def test_the_tiles_that_stay_free_change_no_bit(as_on_an_h100, format):
    layer, x = MoE(*cases.weights(512, 64, 4, torch.float16), 2), torch.randn(150, 512).half()
    layer = fused_moe.quantize(layer, format, quantize_activations=True) if format else layer
    with pytest.raises(AssertionError, match="differs"):
        assert_invariant(layer, x, (8,))
    assert_invariant(layer.set_controls(batch_invariant=True), x, (1, 8, 30))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("format", ["", "uint4", "e4m3"])
@pytest.mark.parametrize(
    "sizes", [(2048, 768, 128, 8), (7168, 2048, 256, 8), (4096, 14336, 8, 2), (40, 24, 4, 2)]
)
def test_pinned_configs_are_legal_and_agree(card, format, sizes):
    card, shape, fixed = CARDS[card], Shape(*sizes, format=format), set()
    for tokens in BUCKETS:
        config = pin(heuristic(card, shape, tokens), card, shape)
        check(config, card, shape, tokens)
        assert card.capability not in (90, 100) or min(config.gate_up.n, config.down.n) >= 64
        fixed.add((config.router.n, config.router.k, config.router_rows, config.router_split, config.sliced))
    assert len(fixed) == 1


def test_a_patched_model():
    from tests.support.tiny_models import HIDDEN, block_of, tiny_model

    block, x = block_of(tiny_model("mixtral")), torch.randn(1, 9, HIDDEN)
    stock = block(x)
    fused_moe.patch(block, batch_invariant=True)
    assert torch.equal(block(x)[:, 4:5], block(x[:, 4:5])) and torch.allclose(block(x), stock, atol=1e-4)
    fused_moe.patch(block, prune_below=1)
    assert not torch.allclose(block(x), stock, atol=1e-2)


def qwen():
    return MoE(*cases.weights(2048, 768, 128, torch.bfloat16), 8)


def block():
    """Narrow tiles at decode, a norm of two steps, an fp32 router, raw weights and a shared expert."""
    hidden, dtype = 5120, torch.float16
    _, *experts = cases.weights(hidden, 320, 24, dtype)
    shared = Shared(*(each[0] for each in cases.weights(hidden, 512, 1, dtype)[1:]), cases.randn(1, hidden))
    norm = Norm(torch.rand(hidden) + 0.5, kind="layer")
    options = {"identity_experts": 8, "prune_below": 0.2, "renormalize": False, "residual": 0.22}
    return MoE(cases.randn(32, hidden), *experts, 6, shared=shared, norm=norm, **options)


def quantized(format, **options):
    return fused_moe.quantize(MoE(*cases.weights(1024, 512, 32, torch.bfloat16), 8), format, **options)


LAYERS = {
    "qwen": qwen,
    "block": block,
    "int4": lambda: quantized("int4"),
    "fp8": lambda: quantized("fp8", quantize_activations=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_real_sizes(kernel, name):
    layer = LAYERS[name]().set_controls(batch_invariant=True)
    x = torch.randn(2500, layer.spec.shape.hidden).to(layer.dtype)
    assert_invariant(layer, x, (1, 1, 1, 7, 60, 400))
    y = layer(x)
    with registry.override(chunk=700):
        assert torch.equal(layer(x), y)
    _, ids, weights = layer(x[:64], outputs=["ids", "weights"])
    with fused_moe.backend("torch"):
        expected = layer.set_controls(batch_invariant=False)(x[:64], ids=ids, weights=weights)
    cases.assert_close(y[:64], oracle.wide(expected))

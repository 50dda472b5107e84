"""The adapter path of both backends, against merged weights."""

import random
from dataclasses import replace

import pytest
import torch

import fused_moe
from fused_moe.config.config import Tile
from fused_moe.runtime import launch, registry
from tests.support import adapted, cases, oracle

H, WIDTH, E, K = 48, 24, 4, 2
CONFIGS = {
    "few": (cases.FEW, 5),
    "direct": (replace(cases.FEW, down=Tile(32, 16, 2), direct=True, woven=True), 4),
    "many": (replace(cases.MANY, woven=True), 37),
}


def build(dtype=torch.float32, hidden=H, width=WIDTH, **options):
    router, gate, up, down = cases.weights(hidden, width, E, dtype)
    return fused_moe.MoE(router, *torch.cat([gate, up], 1).chunk(2, 1), down, K, **options)


@pytest.mark.parametrize("schedule", CONFIGS)
def test_each_token_gets_its_own_adapter_on_every_matrix(backend, schedule):
    config, tokens = CONFIGS[schedule]
    options = cases.every_option(H, WIDTH, E)
    layer = adapted.with_factors(build(**options), rank=19)
    slots = torch.arange(tokens) % 5 - 1  # -1 and 3 are no adapter
    with registry.override(config=config, chunk=20):
        adapted.check(layer, torch.randn(tokens, H), options, adapters=slots, valid=torch.tensor(tokens - 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factors", [None, torch.float32])
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_first_slot_is_the_default(backend, dtype, factors, tokens):
    layer = adapted.with_factors(build(dtype), rank=8, dtype=factors)
    adapted.check(layer, torch.randn(tokens, H).to(dtype))


@pytest.mark.parametrize("seed", range(6))
def test_some_targets_with_given_routes(backend, seed):
    draw, (config, tokens) = random.Random(seed), list(CONFIGS.values())[seed % 3]
    options = {"weight_on_input": seed % 2 == 0, "expert_map": torch.tensor([2, -1, 0, 1, 3])}
    _, gate, up, down = cases.weights(H, WIDTH, E)
    layer = fused_moe.MoE(None, gate if seed < 3 else None, up, down, K, **options)
    layer = adapted.with_factors(layer, draw.randint(1, 40), 2, ["down"] if seed % 2 else ["gate", "up"])
    routes = {"ids": torch.randint(-1, 5, (tokens, K)), "weights": torch.rand(tokens, K)}
    with registry.override(config=config):
        adapted.check(
            layer, torch.randn(tokens, H), options, adapters=torch.randint(-1, 2, (tokens,)), **routes
        )


@pytest.mark.parametrize("tokens", [2, 20])
def test_interleaved_experts_and_strided_factors(backend, tokens):
    both = cases.randn(E, 2 * WIDTH, H).mT.contiguous().mT
    layer = fused_moe.MoE(cases.randn(E, H), both[:, ::2], both[:, 1::2], cases.randn(E, H, WIDTH), K)
    layer = adapted.with_factors(layer)
    layer.up_lora_b.data = layer.up_lora_b.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    adapted.check(
        layer, torch.randn(tokens, H), adapters=torch.randint(0, 3, (tokens, 2), dtype=torch.int32)[:, 0]
    )


@pytest.mark.parametrize(("format", "tokens"), [("int4", 2), ("mxfp4", 12), ("fp8", 40)])
def test_over_quantised_weights(backend, format, tokens):
    layer = adapted.with_factors(fused_moe.quantize(build(torch.bfloat16, 128, 64), format), rank=16)
    adapted.check(layer, torch.randn(tokens, 128).bfloat16(), adapters=torch.arange(tokens) % 3 - 1)


def test_over_eight_bit_activations(kernel):
    layer = fused_moe.quantize(build(torch.float16, 128, 64), "int8", quantize_activations=True)
    layer, x, slots = adapted.with_factors(layer), torch.randn(40, 128).half(), torch.arange(40) % 3 - 1
    assert 1e-3 < oracle.error(layer(x, adapters=slots), adapted.expected(layer, x, adapters=slots)) < 0.04


def test_the_launch_allows_for_the_shrink_items_tickets(kernel, monkeypatch):
    bounds, most = [], launch.most_tickets
    monkeypatch.setattr(launch, "most_tickets", lambda *args: bounds.append(most(*args)) or 1000)
    layer = adapted.with_factors(build(), rank=150, slots=1, targets=adapted.EXPERTS)
    with registry.override(config=cases.FEW), fused_moe.timeline.record() as timeline:
        layer(torch.randn(1, H))
    assert [span.phase for span in timeline.spans()].count("shrink") == K * 2 * 10
    assert len(timeline.spans()) <= bounds[0]


def test_long_products_with_a_are_summed_from_parts(kernel):
    hidden, tile = 1000, Tile(32, 256, 2)  # the last part is short
    layer = adapted.with_factors(build(torch.float16, hidden), slots=2, targets=["gate", "up"])
    config = replace(cases.FEW, gate_up=replace(tile, n=16), down=Tile(256, 32, 2), router=tile, woven=True)
    with registry.override(config=config), fused_moe.timeline.record() as timeline:
        adapted.check(layer, torch.randn(1, hidden).half(), adapters=torch.tensor([1]))
    assert [span.phase for span in timeline.spans()].count("shrink") == K * 4


def test_noisy_gating_routes_with_each_tokens_adapter():
    layer, x, slots = adapted.with_factors(build()), torch.randn(2, 3, H), torch.tensor([[2], [-1]])
    torch.testing.assert_close(fused_moe.NoisyTopK(layer, 0.0)(x, adapters=slots), layer(x, adapters=slots))


def test_slots_broadcast_over_a_sequence(backend):
    layer, x, slots = adapted.with_factors(build()), torch.randn(2, 3, H), torch.tensor([[2], [-1]])
    expected = adapted.expected(layer, x.flatten(0, 1), adapters=slots.repeat_interleave(3))
    cases.assert_close(layer(x, adapters=slots), expected)
    with pytest.raises(ValueError, match=r"adapters must be one integer or \[2, 3\]"):
        layer(x, adapters=slots[:, 0])
    with pytest.raises(ValueError, match=r"adapters must be torch\.int32 or"):
        layer(x, adapters=slots.float())

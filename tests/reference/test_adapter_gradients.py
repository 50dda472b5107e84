"""The adapters' gradients, against autograd through merged weights."""

import pytest
import torch

import fused_moe
from tests.support import adapted, cases
from tests.support import tiny_models as tiny

H, WIDTH, E, K = 32, 16, 4, 2


def build(dtype=torch.float32, hidden=H, width=WIDTH, **options):
    router, gate, up, down = cases.weights(hidden, width, E, dtype)
    return fused_moe.MoE(router, *torch.cat([gate, up], 1).chunk(2, 1), down, K, **options)


def through_merged_weights(layer, x, adapters):
    """The plain layer's backward pass has tests of its own."""
    rest = {
        name: t.float() if t.is_floating_point() else t
        for name, t in layer.tensors.items()
        if name in fused_moe.core.roles.PARAMETERS and "_lora_" not in name
    }
    options, y = fused_moe.dequantize(layer).options, 0
    for slot in adapters.unique().tolist():
        matrices = {name: matrix.float() for name, matrix in adapted.merged(layer, slot).items()}
        plain = fused_moe.runtime.dispatch.run(options, {"x": x.float(), **rest, **matrices})[0]
        y = y + plain * (adapters == slot)[:, None]
    return y


def check(layer, tolerance=1e-4, slots=None):
    x = torch.randn(24, layer.spec.shape.hidden).to(layer.dtype).requires_grad_()
    leaves = [x, *(p for p in layer.requires_grad_().parameters() if p.numel())]
    y, seed = layer(x, adapters=slots), torch.randn(x.shape)
    expected = through_merged_weights(
        layer, x, torch.zeros(24, dtype=torch.int64) if slots is None else slots
    )
    pairs = zip(
        *(torch.autograd.grad(each, leaves, seed.to(each.dtype)) for each in (y, expected)), strict=True
    )
    assert max(tiny.error(*pair) for pair in pairs) < tolerance


def test_every_factor_of_every_slot():
    check(adapted.with_factors(build(**cases.every_option(H, WIDTH, E))), slots=torch.arange(24) % 4 - 1)


def test_a_call_without_adapters_trains_the_first_slot_alone(backend):
    layer = adapted.with_factors(build(), targets=["down"]).requires_grad_()
    layer(torch.randn(3, H)).sum().backward()
    for factor in (layer.down_lora_a, layer.down_lora_b):
        assert factor.grad[:, 0].any() and not factor.grad[:, 1:].any()


def test_with_the_weight_on_the_input():
    check(adapted.with_factors(build(weight_on_input=True), targets=["down"]))


def test_over_quantised_weights():
    check(
        adapted.with_factors(fused_moe.quantize(build(hidden=128, width=64), "int4")),
        slots=torch.arange(24) % 2,
    )


def test_fp32_factors_beside_an_expert_map():
    layer = build(torch.bfloat16, expert_map=torch.tensor([1, -1, 0, 3]))
    check(
        adapted.with_factors(layer, targets=adapted.EXPERTS, dtype=torch.float32),
        0.05,
        torch.arange(24) % 4 - 1,
    )


def test_the_factors_of_a_reduced_layer():
    layer = fused_moe.reduce_rank(build(**cases.every_option(H, WIDTH, E)), 5)[0]
    check(layer)
    with torch.autocast("cpu", torch.bfloat16):
        layer(torch.randn(3, H)).sum().backward()
    assert layer.up_lora_a.grad.any()


def test_given_routes_leave_the_routers_adapter_alone():
    layer = adapted.with_factors(build()).requires_grad_()
    layer(torch.randn(3, H), logits=torch.randn(3, E)).sum().backward()
    assert layer.router_lora_a.grad is None
    assert layer.down_lora_a.grad.any()


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_new_adapter_starts_as_none_and_learns(format):
    layer = build(torch.bfloat16, 128, 64)
    layer = fused_moe.quantize(layer, format) if format else layer
    x = torch.randn(64, 128).bfloat16()
    before, target = layer(x), adapted.with_factors(layer, 2, 1, adapted.EXPERTS)(x)
    optimizer = torch.optim.Adam(layer.add_lora(4), 0.02)
    assert torch.equal(layer(x), before)
    for _ in range(30):
        optimizer.zero_grad()
        (layer(x) - target).float().square().mean().backward()
        optimizer.step()
    assert tiny.error(layer(x), target) < 0.5 * tiny.error(before, target)
    assert layer.lora()["up"].rank == 4  # its padding has not learned

"""Gradients through patched models, against transformers' own."""

import copy

import pytest
import torch

import fused_moe
from tests.support.family_blocks import SOME_TYPES
from tests.support.granite import GRANITE, TEXT
from tests.support.tiny_models import HIDDEN, block_of, error, first, tiny_model, transformers

IDS = torch.arange(3, 19).view(2, 8)


def pair(model_type):
    stock = tiny_model(model_type).requires_grad_()
    return copy.deepcopy(stock), stock


def assert_same_gradients(model, stock, tolerance=1e-4):
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        assert ours.grad is None or error(ours.grad, theirs.grad) < tolerance, name


def compare_blocks(model, stock, run=lambda block: block, tolerance=1e-4):
    x, seed = 2 * torch.randn(2, 2, 12, HIDDEN)  # large enough to reach gpt-oss's clamps
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for block, leaf in zip((run(block_of(model)), block_of(stock)), inputs, strict=True):
        first(block(leaf)).view_as(x).backward(seed)
    assert error(inputs[0].grad, inputs[1].grad) < tolerance
    assert_same_gradients(block_of(model), block_of(stock), tolerance)


@pytest.mark.parametrize("model_type", SOME_TYPES)
def test_every_family(model_type):
    model, stock = pair(model_type)
    assert fused_moe.patch(model)
    compare_blocks(model, stock)


def test_through_the_kernel(kernel):
    model, stock = pair("gpt_oss")
    fused_moe.patch(model)
    compare_blocks(model, stock)


def test_compiled():
    model, stock = pair("qwen2_moe")
    fused_moe.patch(model)
    compare_blocks(model, stock, lambda block: torch.compile(block, fullgraph=True, backend="aot_eager"))
    torch.compiler.reset()


@pytest.mark.parametrize("way", ["patch", "checkpointed", "experts"])
def test_a_training_step_with_the_models_own_auxiliary_loss(way):
    model, stock = pair("qwen2_moe")
    if way == "experts":
        model.set_experts_implementation("fused_moe")
    else:
        fused_moe.patch(model)
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    for one in (model, stock):
        one.router_aux_loss_coef = 10.0
        one.train()(IDS, labels=IDS, output_router_logits=True, use_cache=False).loss.backward()
    assert_same_gradients(model, stock)


def test_autocast_with_master_weights():
    model, stock = pair("qwen3_moe")
    fused_moe.patch(model)
    bias = torch.arange(8.0)[:, None] / 8  # far apart, so that rounding cannot change a route
    for one in (model, stock):
        block_of(one).gate.weight.data.copy_(bias * torch.eye(HIDDEN)[0])
    compare_blocks(model, stock, torch.autocast("cpu", torch.bfloat16), 3e-2)
    assert error(block_of(model).experts.down_proj.grad, block_of(stock).experts.down_proj.grad) > 1e-4


@pytest.mark.slow
def test_granite():
    """The first block's gradients have come through the other 23."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt").input_ids[:, :48]
    leaves = list(block_of(model.requires_grad_(False), 0).requires_grad_().parameters())
    expected = torch.autograd.grad(model(ids, labels=ids).loss, leaves)
    assert fused_moe.patch(model) == 24
    errors = list(map(error, torch.autograd.grad(model(ids, labels=ids).loss, leaves), expected))
    assert max(errors) < 1e-4

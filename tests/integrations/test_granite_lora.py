"""A few steps of LoRA on a real model, from the hub (2.7 GB), through the compiled kernels."""

import copy

import pytest
import torch

import fused_moe
from tests.gpusim import simulated
from tests.support.granite import GRANITE, TEXT
from tests.support.lora_models import STACKS, peft
from tests.support.tiny_models import block_of, transformers

LAYERS, STEPS = (23,), 4


def losses(model, ids):
    optimizer, found = (
        torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-3),
        [],
    )
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.timeout(3600)
def test_the_loss_follows_the_stock_models():
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt").input_ids[:, :32]
    targets = [f"layers.{layer}.block_sparse_moe.{name}" for layer in LAYERS for name in STACKS]
    model = peft.get_peft_model(
        stock, peft.LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=targets)
    )
    start = copy.deepcopy({name: each for name, each in model.state_dict().items() if "lora_" in name})
    expected = losses(model, ids)

    model.load_state_dict(start, strict=False)
    assert all(fused_moe.patch(block_of(stock, layer)) for layer in LAYERS)
    with simulated("h200") as gpu:
        found = losses(model, ids)
    print(f"stock: {expected}\nours:  {found}")
    kernels = [run.code.metadata.name for run in gpu.runs]
    assert kernels.count("moe_backward") == STEPS * len(LAYERS), kernels
    fall = expected[0] - expected[-1]
    assert fall > 0.3 * expected[0], f"the stock model has not learned: {expected}"
    assert max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True)) < 0.03 * fall, (
        found,
        expected,
    )

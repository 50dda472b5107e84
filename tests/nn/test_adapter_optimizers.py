"""Optimisers move the slots that tokens used, and no others."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import optim

import fused_moe
from tests.support import adapted, cases

DECAY = {"lr": 0.01, "weight_decay": 0.1}
NESTEROV = functools.partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True, lr=0.01)
DECAYING = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop SGD".split()  # noqa: SIM905
OPTIMIZERS = {name: functools.partial(getattr(optim, name), **DECAY) for name in DECAYING} | {
    "fused": functools.partial(optim.AdamW, fused=True, **DECAY),
    "nesterov": NESTEROV,  # which adds its momentum to the gradients in place
    "Rprop": optim.Rprop,
    "LBFGS": functools.partial(optim.LBFGS, lr=0.1, max_iter=3),
}


def build():
    plain = fused_moe.MoE(*cases.weights(32, 16, 4), 2, shared=cases.every_option(32, 16, 4)["shared"])
    return adapted.with_factors(plain).requires_grad_()


def factors(layer):
    return [each for name, each in layer.named_parameters() if "_lora_" in name]


def step(layer, optimizer, slots, closure=False):
    x = torch.randn(12, 32)

    def evaluate():
        optimizer.zero_grad()
        (loss := layer(x, adapters=slots).square().mean()).backward()
        return loss

    if closure:
        optimizer.step(evaluate)
    else:
        evaluate()
        optimizer.step()


def moved(layer, *call):
    """The slots that a step changes."""
    before = [each.detach().clone() for each in factors(layer)]
    step(layer, *call)
    changes = [
        (new != old).movedim(-3, 0).flatten(1).any(1) for new, old in zip(factors(layer), before, strict=True)
    ]
    return torch.stack(changes).any(0).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("name", "closure"), [*((name, name == "LBFGS") for name in OPTIMIZERS), ("nesterov", True)]
)
def test_decay_and_old_momentum_spare_idle_slots(name, closure):
    layer = build()
    optimizer, places = OPTIMIZERS[name](layer.parameters()), [each.data_ptr() for each in factors(layer)]
    for used in ([0, 1], [2], [-1], [1]):
        slots = torch.tensor(used).repeat(12 // len(used))
        assert moved(layer, optimizer, slots, closure) == [slot for slot in used if slot >= 0]
    assert moved(layer, optimizer, None, closure) == [0]
    assert [each.data_ptr() for each in factors(layer)] == places


def test_a_used_slot_takes_the_optimisers_own_steps():
    """Also the first, in which A has no gradient and only decays."""
    layer = fused_moe.MoE(*cases.weights(32, 16, 4), 2)
    layer.reserve_lora(3, 4)
    ours = layer.add_lora(4, slot=1)
    alone = [each.detach()[:, 1].clone().requires_grad_() for each in ours]
    first, second = optim.AdamW(ours, **DECAY), optim.AdamW(alone, **DECAY)
    for _ in range(3):
        step(layer, first, torch.tensor(1))
        for one, other in zip(alone, ours, strict=True):
            one.grad = other.grad[:, 1].clone()
        second.step()
        torch.testing.assert_close([each[:, 1] for each in ours], alone, rtol=1e-6, atol=1e-9)


def test_copies_and_loaded_layers_are_protected_too(tmp_path):
    fused_moe.save(build(), tmp_path / "layer")
    for layer in (copy.deepcopy(build()), fused_moe.load(tmp_path / "layer").requires_grad_()):
        assert moved(layer, optim.AdamW(layer.parameters(), **DECAY), torch.tensor(1)) == [1]


def test_a_compiled_step():
    layer = build()
    optimizer = optim.AdamW(factors(layer), **DECAY)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    for slot in (1, 2):
        assert moved(layer, optimizer, torch.tensor(slot)) == [slot]


def test_an_overflow_reaches_no_idle_slots_gradient():
    layer = fused_moe.MoE(*cases.weights(32, 16, 4), 2)
    parameters = layer.add_lora(4, slot=1)
    (layer(torch.randn(12, 32), adapters=torch.tensor(1)) * torch.inf).sum().backward()
    assert all(each.grad[:, 1].isnan().any() and not each.grad[:, 0].any() for each in parameters)


def test_growing_under_an_optimiser_is_refused_before_anything_moves():
    layer = fused_moe.MoE(*cases.weights(32, 16, 4), 2)
    step(layer, optimizer := optim.AdamW(layer.add_lora(4), **DECAY), None)
    before = copy.deepcopy(layer.add_lora(4, slot=1))
    with pytest.raises(ValueError, match="call reserve_lora"):
        step(layer, optimizer, None)
    torch.testing.assert_close(factors(layer), before, rtol=0, atol=0)


def test_no_layer_is_kept_alive():
    layer = build()
    step(layer, optim.SGD(layer.parameters()), None)
    held = [weakref.ref(each) for each in (layer, layer.up_lora_a)]
    del layer
    gc.collect()
    assert [each() for each in held] == [None, None]

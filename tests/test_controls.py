"""Capacity, null and identity experts, and pruning, in both backends and every schedule."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import cases
import oracle
from fused_moe import MoE, registry
from fused_moe.config import Tile

H, WIDTH, E, K = 32, 16, 5, 3
OUTPUTS = ("ids", "weights", "activations", "dropped")
# name: config, tokens, wave
SCHEDULES = {
    "one token": (cases.FEW, 1, None),
    "few": (cases.FEW, 7, None),
    "direct": (replace(cases.FEW, down=Tile(64, 16, 2), direct=True), 4, None),
    "many": (cases.MANY, 21, None),
    "waves": (cases.MANY, 23, 8),
}
CONTROLS = {
    "capacity": {"capacity_factor": 0.7},
    "null": {"null_experts": 4},
    "identity": {"identity_experts": 3},
    "prune": {"prune_below": 0.6},
}


def compare(x, parameters, call=None, **options):
    """Every output against the oracle's, which it returns."""
    y, *others = MoE(*parameters, K, **options)(x, **(call or {}), outputs=OUTPUTS)
    expected = oracle.layer(x, *parameters, K, **options, **(call or {}))
    ids, weights, activations, dropped = others
    assert np.array_equal(oracle.wide(ids).reshape(-1, K), expected["ids"])
    assert (dropped.shape, dropped.dtype, int(dropped)) == ((), torch.int32, expected["dropped"])
    assert np.allclose(oracle.wide(weights).reshape(-1, K), expected["weights"], rtol=1e-4, atol=0)
    cases.assert_close(activations, expected["activations"])
    cases.assert_close(y, expected["y"])
    return expected


def parameters_for(options, dtype=torch.float32):
    return cases.weights(H, WIDTH, E, dtype, cases.weightless(options))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", CONTROLS)
def test_each_control_alone(backend, name, schedule):
    config, tokens, wave = SCHEDULES[schedule]
    with registry.override(config=config, wave=wave):
        expected = compare(torch.randn(tokens, H), parameters_for(CONTROLS[name]), **CONTROLS[name])
    acted = {"capacity": expected["dropped"], "prune": (expected["ids"] < 0).any()}
    assert tokens == 1 or acted.get(name, (expected["ids"] >= E).any())


@pytest.mark.parametrize("seed", range(15))
def test_controls_among_other_options(backend, seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    config, tokens, wave = list(SCHEDULES.values())[seed % len(SCHEDULES)]
    monkeypatch.setattr("fused_moe.reference._WAVE_BYTES", 3000)
    controls = {name: value for name, value in cases.EVERY_CONTROL.items() if draw.random() < 0.75}
    routed = E + cases.weightless(controls)
    options = cases.every_option(H, WIDTH, E, weightless=cases.weightless(controls))
    options |= {"expert_map": torch.randint(-1, E, (E,)), "weight_on_input": True, "renormalize": False}
    options = {name: value for name, value in options.items() if name != "groups" and draw.random() < 0.5}
    routes = {"ids": torch.randint(-1, routed + 1, (tokens, K)), "weights": torch.randn(tokens, K)}
    call = draw.choice([{}, {"logits": torch.randn(tokens, routed)}, routes])
    call |= draw.choice([{}, {"valid": torch.tensor(draw.randint(tokens // 2, tokens))}])
    call |= draw.choice([{}, {"protect": (torch.rand(2 * tokens) < 0.4)[::2]}])
    with registry.override(config=config, wave=wave):
        compare(torch.randn(tokens, H), parameters_for(controls), call, **options, **controls)

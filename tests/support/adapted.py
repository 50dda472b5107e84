"""Layers with random adapters, and their oracle: a plain layer of merged float64 weights for each slot."""

from dataclasses import replace

import numpy as np
import torch

import fused_moe
from tests.support import cases, oracle

EXPERTS = ("gate", "up", "down")
EVERY = (*EXPERTS, "router", "shared_gate", "shared_up", "shared_down", "shared_router")


def with_factors(layer, rank=5, slots=3, targets=EVERY, dtype=None):
    """Each update is about half as large as its matrix."""
    tensors, sizes = layer.tensors, layer.tensors | layer.matrices
    for name in (name for name in targets if name in sizes):
        *lead, rows, columns = sizes[name].shape
        tensors[f"{name}_lora_a"] = cases.randn(*lead, slots, rank, columns, dtype=dtype or layer.dtype)
        tensors[f"{name}_lora_b"] = cases.randn(*lead, slots, rows, rank, dtype=dtype or layer.dtype)
        tensors[f"{name}_lora_scale"] = 0.3 + 0.4 * torch.rand(slots)
    return fused_moe.MoE.from_tensors(layer.options, tensors, layer.dtype)


def merged(layer, slot):
    """Each matrix in float64, with one slot's update."""
    tensors, weights = layer.tensors, {}
    for name, matrix in (tensors | layer.matrices).items():
        if name not in EVERY:
            continue
        if not isinstance(matrix, torch.Tensor):
            matrix = fused_moe.formats.packed.unpack(matrix).dequantize()
        weights[name] = matrix.double()
        if f"{name}_lora_a" in tensors and 0 <= slot < len(scales := tensors[f"{name}_lora_scale"]):
            a, b = (tensors[f"{name}_lora_{part}"].select(-3, slot).double() for part in "ab")
            weights[name] = scales[slot] * b @ a + (weights[name] if matrix.numel() else 0)
    return weights


def expected(layer, x, options=None, adapters=None, **call):
    """`options` are the keywords that the layer was built with."""
    slots = np.zeros(len(x), int) if adapters is None else adapters.cpu().numpy()
    y, options = np.zeros(x.shape), dict(options or {})
    for slot in set(slots.tolist()):
        weights = merged(layer, slot)
        if "shared" in options:
            shared = {name[7:]: matrix for name, matrix in weights.items() if name.startswith("shared_")}
            options["shared"] = replace(options["shared"], **shared)
        parameters = [weights.get(name) for name in ("router", *EXPERTS)]
        y[slots == slot] = oracle.layer(x, *parameters, layer.options.top_k, **options, **call)["y"][
            slots == slot
        ]
    return y


def check(layer, x, options=None, **call):
    y = layer(x, **call)
    cases.assert_close(y, expected(layer, x, options, **call))
    return y

"""Tiny models that are wide enough for whole groups of quantised weights."""

import copy

import torch

import fused_moe
from tests.support.tiny_models import tiny_model

IDS = torch.arange(3, 27).view(2, 12)
WIDE = dict(hidden_size=64, intermediate_size=32)


def wide_model(model_type="qwen3_moe", **changes):
    torch.manual_seed(0)
    model = tiny_model(model_type, **WIDE, moe_intermediate_size=32, **changes)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 and tensor.is_floating_point() and "embed" not in name:
            tensor /= 2
    return model


def quantized(model, format="int4", **options):
    return fused_moe.quantize(copy.deepcopy(model), format, **options)


def logits(model):
    with torch.no_grad():
        return model(IDS, use_cache=False)[0]


def same_state(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)

"""The families that transformers has classes for, and what their stock blocks compute."""

import torch

from fused_moe.checkpoints.families import FAMILIES
from tests.support.tiny_models import HIDDEN, block_of, decoder_layer, first

TYPES = [name for name in FAMILIES if name != "kimi_k2"]  # Kimi-K2 has no class of its own


def tokens(count=24):
    return 2 * torch.randn(2, count // 2, HIDDEN)  # large enough to reach gpt-oss's clamps


def feed_forward(model, x):
    y = first(block_of(model)(x)).view_as(x)
    beside = getattr(decoder_layer(model), "shared_mlp", None)
    return y if beside is None else y + beside(x)

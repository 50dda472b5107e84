"""The families that transformers has classes for, and what their stock blocks compute."""

import pytest
import torch

from fused_moe.checkpoints.families import FAMILIES
from tests.support.tiny_models import HIDDEN, block_of, decoder_layer, first, transformers

# Kimi-K2 has no class of its own, Hy4 is two launches, and transformers 5.17 builds Aria of other modules.
_APART = {"kimi_k2", "hy_v4", "hy_v4_vl_text", *["aria_text"] * transformers.__version__.startswith("5.17.")}
TYPES = [
    name
    for name, family in FAMILIES.items()
    if name in transformers.CONFIG_MAPPING and family.block and name not in _APART
]
_RECENT = list(FAMILIES)[list(FAMILIES).index("gemma4_text") :]
# For tests that take long: the table's later rows only repeat mechanisms, so they wait for the slow suite.
# A talker takes no token ids.
SOME_TYPES = [
    pytest.param(name, marks=pytest.mark.slow) if name in _RECENT else name
    for name in TYPES
    if "talker" not in name
]


def tokens(count=24):
    return 2 * torch.randn(2, count // 2, HIDDEN)  # large enough to reach gpt-oss's clamps


def feed_forward(model, x):
    y = first(block_of(model)(x)).view_as(x)
    beside = getattr(decoder_layer(model), "shared_mlp", None)
    return y if beside is None else y + beside(x)

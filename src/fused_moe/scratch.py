"""The one description of a call's scratch memory: its waves, its regions and its size."""

import math
from dataclasses import dataclass

import torch

from fused_moe.config import Config
from fused_moe.kernels.sync import COUNTERS
from fused_moe.spec import Spec

SPANS = 128  # most items that the select and assign phases cut a wave into
_WAVE_TOKENS = 32768
_WAVE_BYTES = 1 << 30
_ALIGNMENT = 128  # so that no token count changes what Triton assumes of a pointer


@dataclass(frozen=True)
class Region:
    offset: int  # bytes
    count: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Layout:
    wave: int  # tokens that share the scratch at one time
    waves: int
    tiles: int  # the most that a wave can have
    regions: dict[str, Region]
    size: int


def layout(spec: Spec, config: Config, tokens: int, wave_limit: int | None = None) -> Layout:
    shape, names = spec.shape, spec.names
    elements = shape.top_k * (shape.width + shape.hidden) + shape.shared_width + shape.hidden
    limit = wave_limit or min(_WAVE_TOKENS, max(1, _WAVE_BYTES // max(1, elements * spec.dtype.itemsize)))
    waves = 1 if config.few else math.ceil(tokens / limit)
    wave = math.ceil(tokens / waves)
    pairs = wave * shape.top_k
    tiles = min(pairs, pairs // config.rows + shape.experts)

    experts, sorted_, shared = "up" in names, "up" in names and not config.few, "shared_up" in names
    int32, float32 = torch.int32, torch.float32
    wanted = {
        "counters": (not config.few, waves * COUNTERS.value, int32),
        "logits": (spec.source == "router", wave * config.router_split * spec.routed, float32),
        "shared_logits": ("shared_router" in names, wave, float32),
        "ids": (sorted_ or (experts and spec.has_holes), pairs, int32),
        "weights": (sorted_, pairs, float32),
        "ranks": (sorted_, pairs, int32),
        "counts": (sorted_, min(wave, SPANS) * shape.experts, int32),
        "tile_experts": (sorted_, tiles, int32),
        "tile_sizes": (sorted_, tiles, int32),
        "tile_ready": (sorted_, tiles, int32),
        "tile_pairs": (sorted_, tiles * config.rows, int32),
        "hidden": (experts, pairs * shape.width, spec.dtype),
        "partial": (experts, pairs * shape.hidden, spec.dtype),
        "shared_hidden": (shared, wave * shape.shared_width, spec.dtype),
        "shared_partial": (shared, wave * shape.hidden, spec.dtype),
    }
    regions, size = {}, 0
    for name, (present, count, dtype) in wanted.items():
        if present:
            regions[name] = Region(size, count, dtype)
            size += math.ceil(count * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
    return Layout(wave, waves, tiles, regions, size)


def scratch_bytes(spec: Spec, config: Config, tokens: int) -> int:
    return layout(spec, config, tokens).size if tokens else 0

"""The one description of a call's scratch memory: its chunks, its regions and its size."""

import math
from dataclasses import dataclass

import torch

from fused_moe.checks import require
from fused_moe.config import lora
from fused_moe.config.config import SCALE_GROUP, Config, bucket, intermediate_group, power_of_two, slices
from fused_moe.config.operands import copied, eight_bit_banks
from fused_moe.core.spec import Spec
from fused_moe.kernels.sync import COUNTERS

SPANS = 128  # most items that the select and assign phases cut a chunk into
_CHUNK_TOKENS = 32768
_CHUNK_BYTES = 5 << 28  # each chunk reads the weights again, and 8192 tokens of DeepSeek-V3 just fit in one
_ALIGNMENT = 128  # so that no token count changes what Triton assumes of a pointer


@dataclass(frozen=True)
class Region:
    """One array in the scratch."""

    offset: int  # bytes
    count: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Workspace:
    """How a call divides its tokens and its scratch."""

    chunk: int  # tokens that share the scratch at one time
    chunks: int
    chunked: bool  # the kernel can run several chunks. That costs registers, so most cannot
    tiles: int  # the most that a chunk can have
    regions: dict[str, Region]
    size: int


def workspace(spec: Spec, config: Config, tokens: int, chunk_limit: int | None = None) -> Workspace:
    """The scratch for so many tokens. Past `chunk_limit` or 1.25 GiB, they run in chunks that reuse it."""
    shape, names = spec.shape, spec.names
    elements = (
        shape.top_k * (shape.width + slices(config, shape) * shape.hidden) + shape.shared_width + shape.hidden
    )
    elements += shape.top_k * sum(spec.formats[name].k for name in copied(spec, config))
    limit = chunk_limit or min(_CHUNK_TOKENS, max(1, _CHUNK_BYTES // max(1, elements * spec.dtype.itemsize)))
    chunks = 1 if config.few else math.ceil(tokens / limit)
    chunk = math.ceil(tokens / chunks)
    chunked = not config.few and max(tokens, bucket(tokens)) > limit  # alike for all of a bucket
    pairs = chunk * shape.top_k
    tiles = min(pairs, pairs // config.rows + shape.experts)

    experts, sorted_, shared = "up" in names, "up" in names and not config.few, "shared_up" in names
    int32, float32 = torch.int32, torch.float32
    codes = eight_bit_banks(spec, config)

    def scales(prefix: str, rows: int, width: int) -> tuple[bool, int, torch.dtype]:
        return prefix in codes, rows * math.ceil(width / intermediate_group(config)), float32

    carried = power_of_two(shape.experts) if spec.capacity else 0
    wanted = {
        "counters": (chunked, chunks * (COUNTERS.value + carried), int32),
        "logits": (
            spec.source == "router",
            chunk * lora.router_parts(spec, config) * spec.routed,
            float32,
        ),
        "shared_logits": ("shared_router" in names, chunk, float32),
        "ids": (sorted_ or (experts and spec.masked), pairs, int32),
        "weights": (sorted_ or (experts and spec.identities), pairs, float32),
        "positions": (sorted_, pairs, int32),
        "counts": (sorted_, min(chunk, SPANS) * shape.experts, int32),
        "tile_experts": (sorted_, tiles, int32),
        "tile_sizes": (sorted_, tiles, int32),
        "tile_ready": (sorted_, tiles, int32),
        "tile_pairs": (sorted_, tiles * config.rows, int32),
        "intermediate": (experts and not config.chained, pairs * shape.width, codes.get("", spec.dtype)),
        "partial": (experts, pairs * slices(config, shape) * shape.hidden, spec.dtype),
        "shared_intermediate": (shared, chunk * shape.shared_width, codes.get("shared_", spec.dtype)),
        "shared_partial": (shared, chunk * shape.hidden, spec.dtype),
        "x_codes": (bool(codes), chunk * shape.hidden, next(iter(codes.values()), spec.dtype)),
        "x_scales": (bool(codes), chunk * math.ceil(shape.hidden / SCALE_GROUP), float32),
        "intermediate_scales": scales("", pairs, shape.width),
        "shared_intermediate_scales": scales("shared_", chunk, shape.shared_width),
    }
    for prefix, rows in (("", pairs), ("shared_", chunk)):
        columns = lora.low_columns(spec, config, prefix, tokens)[1]
        wanted[prefix + "low"] = (columns > 0, rows * columns, spec.dtype)
    regions, size = {}, 0
    for name, (present, count, dtype) in wanted.items():
        if present:
            require(
                count < 1 << 31, f"the layer is too wide: {chunk} tokens need {count} elements for {name}"
            )
            regions[name] = Region(size, count, dtype)
            size += math.ceil(count * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
    return Workspace(chunk, chunks, chunked, tiles, regions, size)

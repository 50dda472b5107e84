"""Adds each token's weighted expert outputs in fp32, always in the order of its choices."""

import triton
import triton.language as tl

from . import controls, sync
from .bundles import Chunk, Item, Job
from .memory import load_tokens, output_rows, store_rows
from .portable import widen


@triton.constexpr_function
def tile(hidden: int, top_k: int, slices: int, threads: int, few: int) -> tuple[int, int]:
    """Tokens and columns in a step. With many tokens, each thread has up to sixteen loads in flight."""
    elements = max(8 * threads // triton.next_power_of_2(slices), 8)
    columns = min(triton.next_power_of_2(hidden), elements)
    depth = min(4, 16 // triton.next_power_of_2(top_k))
    return (1 if few else min(64, elements * depth // columns)), columns


@triton.jit
def _layout(job: Job, chunk: Chunk) -> tl.tuple:
    """Tokens in an item, and items across the columns. Long chunks take longer items, for fewer draws."""
    TILE: tl.constexpr = tile(
        job.layer.hidden,
        job.layer.router.top_k,
        job.layer.routed.slices,
        job.tiling.threads,
        job.tiling.few_tokens,
    )
    size = TILE[0] * tl.minimum(tl.cdiv(chunk.tokens, 512 * TILE[0]), 8)
    return size, triton.cdiv(job.layer.hidden, TILE[1])


@triton.jit
def items(job: Job, chunk: Chunk) -> tl.tensor:
    size, across = _layout(job, chunk)
    return tl.cdiv(chunk.tokens, size) * across


@triton.jit
def wait(job: Job, chunk: Chunk, item: Item, projected: tl.tensor) -> tl.tensor:
    """The first part of an item. `projected` is the number of items that write partial outputs."""
    if job.tiling.few_tokens and job.layer.masked:
        sync.wait(chunk.counters + sync.SELECTED, 1, item.record)
    sync.wait(chunk.counters + sync.PROJECTED, projected, item.record)
    return item.index


@triton.jit
def add_up(job: Job, chunk: Chunk, index: tl.tensor, projected: tl.tensor) -> tl.tensor:
    """The second part of an item, after `wait`."""
    H: tl.constexpr = job.layer.hidden
    TILE: tl.constexpr = tile(
        H, job.layer.router.top_k, job.layer.routed.slices, job.tiling.threads, job.tiling.few_tokens
    )
    size, across = _layout(job, chunk)
    columns = index % across * TILE[1] + tl.arange(0, TILE[1])
    start = index // across * size
    end = tl.minimum(start + size, chunk.tokens)
    while start < end:
        tokens = start + tl.arange(0, TILE[0])
        y = _sum_choices(job, chunk, start, TILE[0], columns[None, :])
        finish(job, chunk, tokens, end, columns, y)
        start += TILE[0]
    if job.tiling.chunked:  # only a later chunk waits for this
        return chunk.counters + sync.COMBINED


@triton.jit
def _sum_choices(
    job: Job, chunk: Chunk, start: tl.tensor, TOKENS: tl.constexpr, columns: tl.tensor
) -> tl.tensor:
    H: tl.constexpr = job.layer.hidden
    K: tl.constexpr = job.layer.router.top_k
    SLICES: tl.constexpr = job.layer.routed.slices
    PADDED: tl.constexpr = triton.next_power_of_2(SLICES)
    rows = tl.arange(0, TOKENS * PADDED)[:, None]
    tokens, slices = start + rows // PADDED, rows % PADDED
    mask = (tokens < chunk.live) & (slices < SLICES) & (columns < H)
    partial = job.scratch.partial + tokens.to(tl.int64) * (K * SLICES * H) + slices * H + columns
    loaded: tl.tuple = ()
    for choice in tl.static_range(K):
        filled = mask
        if job.layer.masked:
            filled &= tl.load(job.scratch.ids + tokens * K + choice, tokens < chunk.live, -1) >= 0
        loaded += (tl.load(partial + choice * SLICES * H, filled, 0),)
    y = tl.zeros(mask.shape, tl.float32)
    for choice in tl.static_range(K):
        y += widen(loaded[choice])
    if SLICES > 1:
        y = tl.sum(y.reshape(TOKENS, PADDED, columns.shape[1]), 1)
    if job.layer.controls.identities:
        tokens = start + tl.arange(0, TOKENS)[:, None]
        y = controls.add_identities(
            job, chunk, tokens, columns, controls.identity_weights(job, chunk, tokens), y
        )
    return y


@triton.jit
def finish(
    job: Job, chunk: Chunk, tokens: tl.tensor, end: tl.tensor, columns: tl.tensor, y: tl.tensor
) -> None:
    """Add the shared expert and the residual to the routed sums `y`, and write the tokens before `end`."""
    H: tl.constexpr = job.layer.hidden
    rows, mask = tokens[:, None], (tokens < chunk.live)[:, None] & (columns < H)[None, :]
    if job.layer.shared.width:
        y += widen(tl.load(job.scratch.shared_partial + rows.to(tl.int64) * H + columns[None, :], mask, 0))
    if job.layer.residual is not None:
        y = widen(load_tokens(job.inputs.x, chunk, rows, columns[None, :], mask)) + job.layer.residual * y
    store_rows(output_rows(job.outputs.y, chunk, H), tokens, tokens < end, columns, H, y)

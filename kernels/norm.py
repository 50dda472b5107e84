"""RMSNorm or LayerNorm of the layer's input."""

import triton
import triton.language as tl

from . import sync
from .bundles import Chunk, Item, Job
from .memory import load_tokens, load_vector, output_rows, store_rows
from .portable import widen
from .sums import row_sums


@triton.constexpr_function
def tile(hidden: int, threads: int, few: int, invariant: bool) -> tuple[int, int]:
    """Tokens in an item, and columns in a step."""
    columns = min(triton.next_power_of_2(hidden), 32 * (128 if invariant else threads))
    return (1 if few else min(64, 32 * threads // columns)), columns


@triton.jit
def items(job: Job, chunk: Chunk) -> tl.tensor:
    TILE: tl.constexpr = tile(
        job.layer.hidden, job.tiling.threads, job.tiling.few_tokens, job.layer.controls.batch_invariant
    )
    return tl.cdiv(chunk.tokens, TILE[0])


@triton.jit
def normalize(job: Job, chunk: Chunk, item: Item) -> tl.tensor:
    H: tl.constexpr = job.layer.hidden
    ROWS: tl.constexpr = tile(
        H, job.tiling.threads, job.tiling.few_tokens, job.layer.controls.batch_invariant
    )[0]
    COLUMNS: tl.constexpr = tile(
        H, job.tiling.threads, job.tiling.few_tokens, job.layer.controls.batch_invariant
    )[1]
    tokens = item.index * ROWS + tl.arange(0, ROWS)
    mean = tl.zeros((ROWS, 1), tl.float32)
    if job.layer.norm.centered:
        mean = _moment(job, chunk, tokens, mean, 1, COLUMNS)
    factor = tl.rsqrt(_moment(job, chunk, tokens, mean, 2, COLUMNS) + job.layer.norm.epsilon)
    for start in range(0, H, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        weight = load_vector(job.layer.norm.weight, 0, columns, columns < H) + job.layer.norm.offset
        x = _deviation(job, chunk, tokens, columns, mean) * factor * weight[None, :]
        if job.layer.norm.bias is not None:
            x += load_vector(job.layer.norm.bias, 0, columns, columns < H)[None, :]
        store_rows(output_rows(job.outputs.normed, chunk, H), tokens, tokens < chunk.tokens, columns, H, x)
    return chunk.counters + sync.NORMED


@triton.jit
def _moment(
    job: Job, chunk: Chunk, tokens: tl.tensor, mean: tl.tensor, POWER: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros_like(mean)
    for start in range(0, job.layer.hidden, COLUMNS):
        x = _deviation(job, chunk, tokens, start + tl.arange(0, COLUMNS), mean)
        total += row_sums(job, x if POWER == 1 else x * x)
    return total / job.layer.hidden


@triton.jit
def _deviation(job: Job, chunk: Chunk, tokens: tl.tensor, columns: tl.tensor, mean: tl.tensor) -> tl.tensor:
    mask = (tokens < chunk.tokens)[:, None] & (columns < job.layer.hidden)[None, :]
    x = widen(load_tokens(job.inputs.x, chunk, tokens[:, None], columns[None, :], mask))
    return tl.where(mask, x - mean, 0.0)

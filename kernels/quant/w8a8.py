"""Products on the 8-bit tensor cores, and the quantising of their activations.

Each token has an fp32 scale for every step of the K loop, and each step's sums are scaled in fp32.
"""

import triton
import triton.language as tl

from .. import sync
from ..bundles import Block, Chunk, Item, Job, Packed
from ..memory import layer_input, store_rows
from ..portable import dot_8, narrow_8, widen
from .planes import load_grid


@triton.constexpr_function
def tile(hidden: int, group: int, threads: int) -> tuple[int, int]:
    """Tokens in an item, and columns in a step. A thread has eight loads in flight."""
    columns = min(max(triton.next_power_of_2(hidden), group), 1024)
    return min(64, 64 * threads // columns), columns


@triton.jit
def items(job: Job, chunk: Chunk) -> tl.tensor:
    return tl.cdiv(chunk.live, tile(job.layer.hidden, job.layer.scale_group, job.tiling.threads)[0])


@triton.jit
def quantize_input(job: Job, chunk: Chunk, item: Item) -> tl.tensor:
    H: tl.constexpr = job.layer.hidden
    TILE: tl.constexpr = tile(H, job.layer.scale_group, job.tiling.threads)
    tokens = item.index * TILE[0] + tl.arange(0, TILE[0])
    live = tokens < chunk.live
    starts, stride = layer_input(job, chunk, tokens)
    for first in range(0, H, TILE[1]):
        columns = first + tl.arange(0, TILE[1])[None, :]
        x = tl.load(starts[:, None] + columns.to(tl.int64) * stride, live[:, None] & (columns < H), 0)
        store(
            job.scratch.x_codes, job.scratch.x_scales, tokens, live, first, H, job.layer.scale_group, widen(x)
        )
    return chunk.counters + sync.QUANTIZED


@triton.jit
def store(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    GROUP: tl.constexpr,
    values: tl.tensor,
) -> None:
    """Write fp32 `values`, from column `first` on, into a quantised matrix of N columns."""
    DTYPE: tl.constexpr = codes.dtype.element_ty
    LARGEST: tl.constexpr = 127.0 if DTYPE == tl.int8 else 448.0
    GROUPS: tl.constexpr = values.shape[1] // GROUP
    grouped = values.reshape(values.shape[0], GROUPS, GROUP)
    # Compared as integers, so that a NaN wins. The floor, 2 ** -100, keeps the quotient finite.
    peaks = tl.maximum(tl.max(grouped.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2), 27 << 23)
    peaks = peaks.to(tl.float32, bitcast=True)
    rounded = narrow_8((grouped * (LARGEST / peaks)[:, :, None]).reshape(values.shape), DTYPE)
    store_rows(codes, rows, live, tl.arange(0, values.shape[1]) + first, N, rounded)
    store_rows(
        scales, rows, live, tl.arange(0, GROUPS) + first // GROUP, triton.cdiv(N, GROUP), peaks / LARGEST
    )


@triton.jit
def operand(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, N: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """These rows of what `store` wrote, as `gemm.multiply` takes them."""
    return codes + rows.to(tl.int64) * N, 1, scales + rows.to(tl.int64) * triton.cdiv(N, GROUP)


@triton.jit
def accumulate(
    matrix: Packed,
    block: Block,
    k: tl.tensor,
    acc: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    w: tl.tensor,
    SWAP: tl.constexpr,
) -> tl.tensor:
    K: tl.constexpr = x.shape[1]
    if SWAP:
        sums, factors = dot_8(w, tl.trans(x)), scales[None, :]
    else:
        sums, factors = dot_8(x, tl.trans(w)), scales[:, None]
    if matrix.scales.per_step and matrix.scales.rows % block.n == 0:
        factors *= load_grid(
            matrix.scales, Block(block.expert, block.row, 1, block.rows, block.inner), k, K, K
        )
    elif matrix.scales.per_step:
        by_row = load_grid(matrix.scales, block, k, K, K)
        sums *= by_row if SWAP else tl.trans(by_row)
    return acc + sums * factors

"""Loads from the planes of a quantised matrix, in the orders of `formats/packed_orders.py`.

Rows past the matrix repeat its last one, and columns past it are zero.
"""

import triton
import triton.language as tl

from .bundles import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, INT8, Block, Plane
from .portable import e4m3_to_half, widen


@triton.jit
def load_strips(
    plane: Plane, block: Block, k: tl.tensor, K: tl.constexpr, COLS: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """[strips, words] for columns [k, k + K), where a strip has WORDS words for every COLS columns."""
    RUN: tl.constexpr = min(COLS & -COLS, K)
    strips = tl.minimum(block.row // 16 + tl.arange(0, block.n // 16), (block.rows - 1) // 16)
    words = tl.arange(0, K // RUN * WORDS)
    if RUN != COLS:
        words = (k + words // WORDS * RUN) // COLS * WORDS + words % WORDS
    else:
        words += k // K * (K // COLS * WORDS)
    return _load(plane, block, strips, words, triton.cdiv(block.inner, COLS) * WORDS, block.inner % K != 0)


@triton.jit
def load_grid(grid: Plane, block: Block, k: tl.tensor, K: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """fp32 [block.n, K // RUN]: the grid's value for each RUN columns from k."""
    if grid.groups == 0:
        values = _to_float(_load_rows(grid, block, k, K), grid.kind)
    else:
        words = load_strips(grid, block, k, K, grid.cols * grid.groups, 8)
        if grid.groups == 1:
            bits = tl.join(words, words >> 16)
        else:
            bits = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
        # strip, word, g, group, h -> strip, h, g, word, group
        bits = bits.reshape(block.n // 16, words.shape[1] // 8, 8, grid.groups, 2).permute(0, 4, 2, 1, 3)
        values = _to_float(bits.reshape(block.n, words.shape[1] // 8 * grid.groups), grid.kind)
    return spread(values, K // RUN)


@triton.jit
def spread(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Repeat each column, to make COLUMNS."""
    ROWS: tl.constexpr = values.shape[0]
    repeated = tl.broadcast_to(values[:, :, None], (ROWS, values.shape[1], COLUMNS // values.shape[1]))
    return repeated.reshape(ROWS, COLUMNS)


@triton.jit
def _load_rows(grid: Plane, block: Block, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    rows = tl.minimum(block.row + tl.arange(0, block.n), block.rows - 1) // grid.rows
    if grid.cols >= block.inner:
        return _load(grid, block, rows, tl.zeros((1,), tl.int32), 1, False)
    else:
        RUN: tl.constexpr = min(grid.cols & -grid.cols, K)
        groups = (k + tl.arange(0, K // RUN) * RUN) // grid.cols
        return _load(grid, block, rows, groups, triton.cdiv(block.inner, grid.cols), block.inner % K != 0)


@triton.jit
def _load(
    plane: Plane, block: Block, rows: tl.tensor, columns: tl.tensor, END: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    starts = plane.ptr + tl.cast(block.expert, tl.int64) * plane.expert + rows.to(tl.int64) * plane.row
    pointers = starts[:, None] + columns.to(tl.int64)[None, :] * plane.col
    if RAGGED:
        return tl.load(pointers, columns[None, :] < END, 0)
    else:
        return tl.load(pointers)


@triton.jit
def _to_float(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The value in the low bits of each word."""
    bits = bits.to(tl.int32)
    if KIND == FLOAT32:
        return bits.to(tl.float32, bitcast=True)
    elif KIND == BFLOAT16:
        return (bits << 16).to(tl.float32, bitcast=True)
    elif KIND == FLOAT16:
        return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == E4M3:
        return widen(e4m3_to_half(bits.to(tl.uint8)))
    elif KIND == E8M0:  # 0 is 2 ** -127
        return tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:  # A byte in the mantissa of 2 ** 23 needs no conversion, which is slow.
        BIAS: tl.constexpr = 128 if KIND == INT8 else 0
        return ((bits & 255) ^ (0x4B000000 + BIAS)).to(tl.float32, bitcast=True) - (8388608.0 + BIAS)

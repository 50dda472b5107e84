"""Loads from the planes of a quantised matrix, in the orders of `formats/packed_orders.py`.

Rows past the matrix repeat its last one, and columns past it are zero.
"""

import triton
import triton.language as tl

from ..bundles import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, INT8, Block, Plane
from ..portable import e4m3_to_half, widen
from .lanes import both_sides


@triton.jit
def load_fragments(
    plane: Plane,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    WORDS: tl.constexpr,
    present: tl.tensor = None,
) -> tl.tensor:
    """The 16x64 fragments in columns [k, k + K), as [(fragment in a slice, strip of rows, slice), WORDS].

    Triton deals those rows out to the warps in turn, so each warp gets the ones that it will multiply.
    Unless `present`, they are zeros.
    """
    STRIPS: tl.constexpr = block.n // 16
    # Triton gives all loads of a shape one layout. With two axes, a load of 16-bit tokens could share this
    # one's, and each thread would take 32 bytes: two copies that both touch every sector.
    index = tl.arange(0, K // 64 * STRIPS)[None, :, None]
    fragments = index % SPLIT_K * (K // 64 // SPLIT_K) + index // (SPLIT_K * STRIPS)
    words = fragments * WORDS + tl.arange(0, WORDS)[None, None, :]
    strips = _strips(block, index // SPLIT_K % STRIPS)
    END: tl.constexpr = triton.cdiv(block.inner, 64) * WORDS
    loaded = _load(plane, block, strips, words, k // 64 * WORDS, END, K, present)
    return loaded.reshape(K // 64 * STRIPS, WORDS)


@triton.jit
def load_grid(
    grid: Plane, block: Block, k: tl.tensor, K: tl.constexpr, RUN: tl.constexpr, sides: tl.tensor = 0
) -> tl.tensor:
    """fp32 [block.n, K // RUN]: the grid's value for each RUN columns from k."""
    if grid.per_word == 0:
        rows = tl.minimum(block.row + tl.arange(0, block.n)[:, None], block.rows - 1) // grid.rows
        values = _to_float(_load_groups(grid, block, rows, k, K, grid.cols, 1), grid.kind)
    else:
        strips = _strips(block, tl.arange(0, block.n // 16)[:, None])
        words = _load_groups(grid, block, strips, k, K, grid.cols * grid.per_word, 8)
        if grid.per_word == 1:
            bits = tl.join(words, words >> 16)
        else:
            groups = both_sides(words, sides if grid.cols == 32 else 0, 16)
            bits = tl.join(groups, groups >> 8)
        # strip, word, g, group, h -> strip, h, g, word, group
        bits = bits.reshape(block.n // 16, words.shape[1] // 8, 8, grid.per_word, 2).permute(0, 4, 2, 1, 3)
        values = _to_float(bits.reshape(block.n, words.shape[1] // 8 * grid.per_word), grid.kind)
    return spread(values, K // RUN)


@triton.jit
def load_order(order: Plane, block: Block, columns: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """The columns of x that these columns of a reordered matrix multiply."""
    pointers = order.ptr + tl.cast(block.expert, tl.int64) * order.expert + columns * order.col
    return tl.load(pointers, columns < block.inner, 0) if RAGGED else tl.load(pointers)


@triton.jit
def spread(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Repeat each column, to make COLUMNS."""
    ROWS: tl.constexpr = values.shape[0]
    repeated = tl.broadcast_to(values[:, :, None], (ROWS, values.shape[1], COLUMNS // values.shape[1]))
    return repeated.reshape(ROWS, COLUMNS)


@triton.jit
def _strips(block: Block, index: tl.tensor) -> tl.tensor:
    strips = block.row // 16 + index
    return strips if block.rows % block.n == 0 else tl.minimum(strips, (block.rows - 1) // 16)


@triton.jit
def _load_groups(
    grid: Plane,
    block: Block,
    rows: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    COLS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """From rows of a plane that has WORDS words for every COLS columns, those for [k, k + K)."""
    END: tl.constexpr = triton.cdiv(block.inner, COLS) * WORDS
    RUN: tl.constexpr = K if END == 1 else min(COLS & -COLS, K)
    words = tl.arange(0, K // RUN * WORDS)[None, :]
    if END == 1:
        return _load(grid, block, rows, words, 0, END, 1)
    elif RUN == COLS:
        return _load(grid, block, rows, words, k // K * (K // COLS * WORDS), END, K)
    else:
        return _load(grid, block, rows, (k + words // WORDS * RUN) // COLS * WORDS + words % WORDS, 0, END, K)


@triton.jit
def _load(
    plane: Plane,
    block: Block,
    rows: tl.tensor,
    words: tl.tensor,
    first: tl.tensor,
    END: tl.constexpr,
    K: tl.constexpr,
    present: tl.tensor = None,
) -> tl.tensor:
    starts = (
        plane.ptr
        + tl.cast(block.expert // plane.experts, tl.int64) * plane.expert
        + rows.to(tl.int64) * plane.row
    )
    pointers = starts + words.to(tl.int64) * plane.col + tl.cast(first, tl.int64) * plane.col
    if present is not None and block.inner % K == 0:
        return tl.load(pointers, present, 0)
    elif present is not None:
        return tl.load(pointers, words < tl.where(present, END - first, 0), 0)
    elif block.inner % K == 0:
        return tl.load(pointers)
    else:
        return tl.load(pointers, words < tl.full((), END, tl.int32) - first, 0)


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
    else:
        return bits.to(tl.int8 if KIND == INT8 else tl.uint8).to(tl.float32)

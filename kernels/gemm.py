"""The only K loop: gathered token rows times one or two weight matrices."""

import triton
import triton.language as tl

from . import decode
from .bundles import Block, Matrix, Tile
from .planes import load_strips
from .portable import dot, narrow, opaque, prefetch_l2, widen

PREFETCH_BYTES = tl.constexpr(32768)  # of each matrix; all programs together must fit in L2


@triton.jit
def multiply(
    x: tl.tuple,
    live: tl.tensor,
    block: Block,
    tile: Tile,
    first: Matrix,
    first_map: tl.tensor_descriptor = None,
    second: Matrix = None,  # type: ignore[assignment]  # Triton cannot compile a union
    second_map: tl.tensor_descriptor = None,
    part: tl.tensor = 0,
    PARTS: tl.constexpr = 1,
) -> tl.tuple:
    """Two fp32 products [tokens, block.n], over one of PARTS equal parts of the inner dimension.

    `x` is the tokens' row pointers and their column stride. A matrix that comes with a map is
    loaded by TMA. With no second matrix, the second product is zero.
    """
    TOKENS: tl.constexpr = live.shape[0]
    DTYPE: tl.constexpr = x[0].dtype.element_ty
    PACKED: tl.constexpr = first.code != 0 or (second is not None and second.code != 0)
    # wgmma needs 64 rows on its M side, and takes as few as 16 on the other. Only M can come from registers.
    SWAP: tl.constexpr = TOKENS < 64 or PACKED
    K: tl.constexpr = first.step if first.step else tile.k
    STEPS: tl.constexpr = triton.cdiv(block.inner, K * PARTS)
    RAGGED: tl.constexpr = STEPS * K * PARTS != block.inner
    if SWAP:
        one = tl.zeros((block.n, TOKENS), tl.float32)
    else:
        one = tl.zeros((TOKENS, block.n), tl.float32)
    two = one
    fixed_one = decode.row_factors(first, block, DTYPE)
    if second is not None:
        fixed_two = decode.row_factors(second, block, DTYPE)
    for step in tl.range(opaque(STEPS), num_stages=tile.stages):
        k = (part * STEPS + step) * K
        w_one = _load_weights(first, first_map, block, k, K, RAGGED, fixed_one, DTYPE)
        if second is not None:
            w_two = _load_weights(second, second_map, block, k, K, RAGGED, fixed_two, DTYPE)
        inner = k + tl.arange(0, K)[None, :]
        mask = live[:, None]
        if RAGGED:
            mask &= inner < block.inner
        tokens = tl.load(x[0][:, None] + inner.to(tl.int64) * x[1], mask, 0)
        one = _accumulate(one, tokens, w_one, SWAP)
        if second is not None:
            two = _accumulate(two, tokens, w_two, SWAP)
    one = decode.finish(first, one, fixed_one, DTYPE)
    if second is not None:
        two = decode.finish(second, two, fixed_two, DTYPE)
    if SWAP:
        return tl.trans(one), tl.trans(two)
    else:
        return one, two


@triton.jit
def prefetch(matrix: Matrix, block: Block, THREADS: tl.constexpr) -> None:
    """Start the head of each of a block's rows towards L2."""
    if matrix is not None and matrix.aligned:
        SIZE: tl.constexpr = matrix.ptr.dtype.element_ty.primitive_bitwidth // 8
        PIECES: tl.constexpr = triton.cdiv(THREADS, block.n)
        BYTES: tl.constexpr = min(block.inner * SIZE // PIECES, PREFETCH_BYTES // THREADS) // 16 * 16
        if BYTES > 0:
            lane = tl.arange(0, THREADS)
            rows = tl.minimum(block.row + lane // PIECES, block.rows - 1)
            prefetch_l2(_row_starts(matrix, block, rows) + lane % PIECES * (BYTES // SIZE), BYTES)


@triton.jit
def _row_starts(matrix: Matrix, block: Block, rows: tl.tensor) -> tl.tensor:
    return matrix.ptr + tl.cast(block.expert, tl.int64) * matrix.expert + rows.to(tl.int64) * matrix.row


@triton.jit
def _load_weights(
    matrix: Matrix,
    tma: tl.tensor_descriptor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    RAGGED: tl.constexpr,
    fixed: tl.tuple,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if matrix.code == 0:
        return _load_rows(matrix, tma, block, k, K, RAGGED)
    elif matrix.bits == 8:
        return decode.weights(matrix, _load_rows(matrix, tma, block, k, K, RAGGED), block, k, K, fixed, DTYPE)
    else:
        return decode.weights(matrix, load_strips(matrix, block, k, K, 64, 128), block, k, K, fixed, DTYPE)


@triton.jit
def _load_rows(
    matrix: Matrix,
    tma: tl.tensor_descriptor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    if tma is not None:
        return tma.load([block.expert, block.row, k]).reshape(block.n, K)
    else:
        rows = block.row + tl.arange(0, block.n)[:, None]
        inner = k + tl.arange(0, K)[None, :]
        pointers = _row_starts(matrix, block, rows) + inner.to(tl.int64) * matrix.col
        if RAGGED or block.rows % block.n != 0:
            return tl.load(pointers, (rows < block.rows) & (inner < block.inner), 0)
        else:
            return tl.load(pointers)


@triton.jit
def _accumulate(acc: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if x.dtype == w.dtype:
        return _product(acc, x, w, SWAP)
    else:
        # An fp32 router beside 16-bit tokens. Both are exact sums of bf16 parts, so the tensor cores serve.
        x_rest = widen(x)
        for _ in tl.static_range(1 if x.dtype == tl.bfloat16 else 2):
            x_part, x_rest = _peel(x_rest)
            w_rest = w
            for _ in tl.static_range(3):
                w_part, w_rest = _peel(w_rest)
                acc = _product(acc, x if x.dtype == tl.bfloat16 else x_part, w_part, SWAP)
        return acc


@triton.jit
def _peel(x: tl.tensor) -> tl.tuple:
    top = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return narrow(top, tl.bfloat16), x - top


@triton.jit
def _product(acc: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        return dot(w, tl.trans(x), acc)
    else:
        return dot(x, tl.trans(w), acc)

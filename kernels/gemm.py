"""The only K loop: gathered token rows times one or two weight matrices."""

# A `Matrix` here may be a `Packed` or a `Transposed`, and Triton cannot compile a union.
# mypy: disable-error-code="attr-defined"

import triton
import triton.language as tl

from . import overflow
from .bundles import Block, Held, Matrix, Packed, Tile
from .portable import await_wgmma, dot, narrow, opaque, uses_wgmma, widen
from .quant import decode, folded, lanes, w8a8
from .quant.planes import load_fragments, load_order


@triton.jit
def multiply(
    x: tl.tuple,
    live: tl.tensor,
    block: Block,
    tile: Tile,
    first: Matrix,
    first_tma: tl.tensor_descriptor = None,
    second: Matrix = None,  # type: ignore[assignment]  # Triton cannot compile a union
    second_tma: tl.tensor_descriptor = None,
    part: tl.tensor = 0,
    PARTS: tl.constexpr = 1,
    start: tl.tensor = None,
    low: tl.tensor = None,
) -> tl.tuple:
    """Two fp32 products [tokens, block.n], over one of PARTS equal parts of the inner dimension.

    `x` is the tokens' row pointers, their column stride and, if they have 8 bits, their scales' pointers.
    A matrix that comes with a map is loaded by TMA. With no second matrix, the second product is zero.
    The product with a `Transposed` can be added to the sums in `start`.
    A reordered matrix may have a copy of x in the pairs' rows of scratch, `low`.
    """
    if first is None:  # its adapter stands alone
        return tl.zeros((live.shape[0], block.n), tl.float32), tl.zeros((live.shape[0], block.n), tl.float32)
    elif second is not None and (_has_own_order(first) or _has_own_order(second)):  # each gathers x its way
        one, _ = _loop(
            _input(x, low, first), live, tile, part, PARTS, block, first, first_tma, block, None, None
        )
        two, _ = _loop(
            _input(x, low, second), live, tile, part, PARTS, block, second, second_tma, block, None, None
        )
        return one, two
    elif first.code != 0 and first.spans.kind != 0 and first.bits > 4 and first.split_k > 1:
        return _by_width(_input(x, low, first), live, tile, part, PARTS, block, first, second)
    elif first.as_halves:
        N: tl.constexpr = block.n // 2
        left, right = _loop(
            _input(x, low, first), live, tile, part, PARTS,
            Block(block.expert, block.row, N, block.rows, block.inner), first, first_tma,
            Block(block.expert, block.row + N, N, block.rows, block.inner), first, first_tma,
        )  # fmt: skip
        whole = tl.join(left, right).permute(0, 2, 1).reshape(live.shape[0], block.n)
        return whole, tl.zeros_like(whole)
    else:
        return _loop(
            _input(x, low, first), live, tile, part, PARTS,
            block, first, first_tma, block, second, second_tma, start,
        )  # fmt: skip


@triton.jit
def _by_width(
    x: tl.tuple,
    live: tl.tensor,
    tile: Tile,
    part: tl.tensor,
    PARTS: tl.constexpr,
    block: Block,
    first: Packed,
    second: Matrix,
) -> tl.tuple:
    """Among wider experts, those of up to four bits take a quicker loop."""
    quick = folded.is_narrow(first, block)
    if second is not None:
        quick &= folded.is_narrow(second, block)
    one = tl.zeros((live.shape[0], block.n), tl.float32)
    two = one
    if quick:
        one, two = _loop(
            x, live, tile, part, PARTS,
            Block(block.expert, block.row, block.n, block.rows, block.inner, narrow=True), first, None,
            Block(block.expert, block.row, block.n, block.rows, block.inner, narrow=True), second, None,
        )  # fmt: skip
    if not quick:
        one, two = _loop(x, live, tile, part, PARTS, block, first, None, block, second, None)
    return one, two


@triton.jit
def multiply_step(
    x: tl.tensor, block: Block, k: tl.tensor, matrix: Matrix, tma: tl.tensor_descriptor = None
) -> tl.tensor:
    """One step of `multiply`, for tokens that are at hand. They meet the block's columns from k on."""
    K: tl.constexpr = x.shape[1]
    SWAP: tl.constexpr = swaps(x.shape[0], matrix.code != 0)
    gains, factors = decode.row_factors(matrix, block, x.dtype)
    weights = _load_weights(matrix, tma, block, k, K, block.inner % K != 0, gains, x.dtype)
    sums = tl.zeros((block.n, x.shape[0]) if SWAP else (x.shape[0], block.n), tl.float32)
    sums = _accumulate(matrix, sums, x, weights, decode.sum_scales(matrix, block, k, K, gains), SWAP)
    return _finish(matrix, sums, factors, SWAP, x.dtype)


@triton.jit
def _input(x: tl.tuple, low: tl.tensor, matrix: Packed) -> tl.tuple:
    return (low + matrix.copy, 1) if matrix.code != 0 and matrix.copy >= 0 else x


@triton.jit
def _has_own_order(matrix: Packed) -> tl.constexpr:
    return matrix.code != 0 and matrix.order.kind != 0 and not matrix.shared_order


@triton.constexpr_function
def swaps(tokens: int, decoded: bool) -> bool:
    """Whether the weights go on the M side. wgmma needs 64 rows there, and only M can come from registers."""
    return tokens < 64 or decoded


@triton.jit
def _loop(
    x: tl.tuple,
    live: tl.tensor,
    tile: Tile,
    part: tl.tensor,
    PARTS: tl.constexpr,
    block: Block,
    first: Matrix,
    first_tma: tl.tensor_descriptor,
    second_block: Block,
    second: Matrix,
    second_tma: tl.tensor_descriptor,
    start: tl.tensor = None,
) -> tl.tuple:
    # A tile of 80 has a second product on the same decoded weights, for the tokens beyond its first 64.
    REST: tl.constexpr = overflow.size(first.tokens if first.code != 0 else 0, live.shape[0])
    starts = x[0]
    if REST:
        starts, live, starts_rest, live_rest = overflow.divide(starts, live, REST)
        one_rest = tl.zeros((block.n, REST), tl.float32)
        two_rest = one_rest
    TOKENS: tl.constexpr = live.shape[0]
    DTYPE: tl.constexpr = x[0].dtype.element_ty
    EIGHT: tl.constexpr = len(x) == 3
    DECODED: tl.constexpr = first.code != 0 or (second is not None and second.code != 0)
    SWAP: tl.constexpr = swaps(TOKENS, DECODED and not EIGHT)
    # Weights that are converted reach wgmma in registers, and Triton would let the next step overwrite those
    # while it still reads them. So the matrices take turns: each is converted beside the other's product.
    CONVERTED: tl.constexpr = first.ptr.dtype.element_ty != DTYPE or (
        second is not None and second.ptr.dtype.element_ty != DTYPE
    )
    TURNS: tl.constexpr = CONVERTED and SWAP and first.split_k == 1 and uses_wgmma(block.n)
    # Triton 3.8 sends tokens that two `mma.sync` products share through shared memory, so those become one.
    ALIKE: tl.constexpr = (second is not None and not REST and first.code != 0 and second.code != 0) and (
        first.code_bits // 8 == second.code_bits // 8 and first.scales_sums == second.scales_sums
    )
    STACKED: tl.constexpr = ALIKE and DTYPE.primitive_bitwidth == 16 and on_mma(first.split_k, 2 * block.n)
    N: tl.constexpr = block.n * (2 if STACKED else 1)
    K: tl.constexpr = first.step if first.step else tile.k
    STEPS: tl.constexpr = triton.cdiv(block.inner, K * PARTS)
    RAGGED: tl.constexpr = STEPS * K * PARTS != block.inner
    if start is not None:
        one = tl.trans(start) if SWAP else start
    elif first.split_k > 1:
        one = tl.zeros((first.split_k, N, TOKENS), tl.float32)
    elif SWAP:
        one = tl.zeros((N, TOKENS), tl.float32)
    else:
        one = tl.zeros((TOKENS, N), tl.float32)
    two = one
    gains_one, factors_one = decode.row_factors(first, block, DTYPE)
    if second is not None:
        gains_two, factors_two = decode.row_factors(second, second_block, DTYPE)
    for step in tl.range(opaque(STEPS), num_stages=tile.stages):
        k = (part * STEPS + step) * K
        # On the M side, an interleaved tile from TMA would pass through registers.
        w_one = _load_weights(
            first, None if SWAP and block.gate_to_up else first_tma, block, k, K, RAGGED, gains_one, DTYPE
        )
        if second is not None and not TURNS:
            w_two = _load_weights(second, second_tma, second_block, k, K, RAGGED, gains_two, DTYPE)
        inner = k + _columns(K, first.split_k, first.parts if first.code != 0 else 1)
        tokens = _load_tokens(starts, x[1], live, inner, first, block, RAGGED)
        if REST:
            rest = _load_tokens(starts_rest, x[1], live_rest, inner, first, block, RAGGED)
        if EIGHT:
            scales = tl.load(x[2] + step, live, 0)
            one = w8a8.accumulate(first, block, k, one, tokens, scales, w_one, SWAP)
            if second is not None:
                if TOKENS * block.n > 4096:  # both steps' sums would not fit in the registers at once
                    one = await_wgmma(one)
                two = w8a8.accumulate(second, second_block, k, two, tokens, scales, w_two, SWAP)
        elif STACKED:
            scales = decode.sum_scales(first, block, k, K, gains_one)
            if first.scales_sums:
                scales = _stack(scales, decode.sum_scales(second, second_block, k, K, gains_two))
            one = _accumulate(first, one, tokens, _stack(w_one, w_two), scales, SWAP)
        else:
            scales = decode.sum_scales(first, block, k, K, gains_one)
            if REST:
                one_rest = _accumulate(first, one_rest, rest, w_one, scales, SWAP)
            one = _accumulate(first, one, tokens, w_one, scales, SWAP)
            if TURNS:
                one = await_wgmma(one)
            if second is not None:
                if TURNS:
                    w_two = _load_weights(second, second_tma, second_block, k, K, RAGGED, gains_two, DTYPE)
                scales_two = decode.sum_scales(second, second_block, k, K, gains_two)
                if REST:
                    two_rest = _accumulate(second, two_rest, rest, w_two, scales_two, SWAP)
                two = _accumulate(second, two, tokens, w_two, scales_two, SWAP)
    if STACKED:
        one, two = _unstack(one)
    if REST:
        one, two = overflow.append(one, one_rest), overflow.append(two, two_rest)
    one = _finish(first, one, factors_one, SWAP, DTYPE)
    return one, tl.zeros_like(one) if second is None else _finish(second, two, factors_two, SWAP, DTYPE)


@triton.constexpr_function
def on_mma(slices: int, rows: int) -> bool:
    """Whether a product with the weights on the M side runs on `mma.sync`."""
    return slices > 1 or not uses_wgmma(rows)


@triton.jit
def _stack(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """Join along the last axis but one."""
    if len(top.shape) == 2:
        return tl.join(top, bottom).permute(2, 0, 1).reshape(2 * top.shape[0], top.shape[1])
    else:
        return tl.join(top, bottom).permute(0, 3, 1, 2).reshape(top.shape[0], 2 * top.shape[1], top.shape[2])


@triton.jit
def _unstack(both: tl.tensor) -> tl.tuple:
    if len(both.shape) == 2:
        return tl.split(both.reshape(2, both.shape[0] // 2, both.shape[1]).permute(1, 2, 0))
    else:
        return tl.split(both.reshape(both.shape[0], 2, both.shape[1] // 2, both.shape[2]).permute(0, 2, 3, 1))


@triton.jit
def _finish(
    matrix: Matrix, sums: tl.tensor, factors: tl.tensor, SWAP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if len(sums.shape) == 3:
        sums = _add_slices(sums.permute(1, 2, 0))
    if matrix.code != 0 and DTYPE.primitive_bitwidth > 8:
        sums *= 1 / decode.unit(matrix.code, DTYPE == tl.float16)
    if matrix.code != 0:
        sums *= factors if SWAP else tl.trans(factors)
    return tl.trans(sums) if SWAP else sums


@triton.jit
def _add_slices(sums: tl.tensor) -> tl.tensor:
    """Sum the last axis. A split moves it into registers at once, where `tl.sum` would shuffle each value."""
    even, odd = tl.split(sums.reshape(sums.shape[0], sums.shape[1], sums.shape[2] // 2, 2))
    if sums.shape[2] == 2:
        return (even + odd).reshape(sums.shape[0], sums.shape[1])
    else:
        return _add_slices(even + odd)


@triton.jit
def _columns(K: tl.constexpr, SPLIT_K: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    if SPLIT_K > 1:
        within = lanes.columns_of_x(K // SPLIT_K, PARTS)
        return tl.arange(0, SPLIT_K)[:, None, None] * (K // SPLIT_K) + within[None, None, :]
    else:
        return tl.arange(0, K)[None, :]


@triton.jit
def _load_tokens(
    starts: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    inner: tl.tensor,
    matrix: Matrix,
    block: Block,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    mask = live[:, None]
    if RAGGED:
        mask &= inner < block.inner
    if matrix.code != 0 and matrix.order.kind != 0 and matrix.copy < 0:
        inner = load_order(matrix.order, block, inner, RAGGED)
    return tl.load(starts[:, None] + inner.to(tl.int64) * stride, mask, 0.0)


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
    gains: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if block.transposed:
        stored_rows = _load_scaled(
            matrix.stored, tma, Block(block.expert, k, K, block.inner, block.rows, whole=True),
            block.row, block.n, DTYPE,
        )  # fmt: skip
        return tl.trans(stored_rows)
    elif block.rounded and matrix.ptr.dtype.element_ty != DTYPE:
        return narrow(_load_rows(matrix, tma, block, k, K, RAGGED), DTYPE)
    elif matrix.code == 0 or DTYPE.primitive_bitwidth == 8:
        return _load_rows(matrix, tma, block, k, K, RAGGED)
    elif matrix.ptr.dtype.element_ty == tl.uint8:
        return decode.weights(matrix, _load_rows(matrix, tma, block, k, K, RAGGED), block, k, K, gains, DTYPE)
    else:
        words = load_fragments(matrix, block, k, K, matrix.split_k, 32 * matrix.code_bits)
        return decode.weights(matrix, words, block, k, K, gains, DTYPE)


@triton.jit
def _load_scaled(
    matrix: Matrix,
    tma: tl.tensor_descriptor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Weights with all their factors. Where the rows are summed over, no factor can wait for the sums."""
    RAGGED: tl.constexpr = block.inner % K != 0
    if matrix.code == 0:
        return _load_rows(matrix, tma, block, k, K, RAGGED)
    else:
        tl.static_assert(matrix.order.kind == 0, "the product's columns would be in the stored order")
        gains, factors = decode.row_factors(matrix, block, DTYPE)
        factors *= 1 / decode.unit(matrix.code, DTYPE == tl.float16)
        if matrix.grouped and DTYPE != tl.float16:  # the scales have the range to take them for free
            held = Held(factors, gains.span, gains.sides)
            return _load_weights(matrix, tma, block, k, K, RAGGED, held, DTYPE)
        else:
            return narrow(
                widen(_load_weights(matrix, tma, block, k, K, RAGGED, gains, DTYPE)) * factors, DTYPE
            )


@triton.jit
def _load_rows(
    matrix: Matrix,
    tma: tl.tensor_descriptor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    if tma is not None and block.gate_to_up:
        return tma.load([block.expert, block.row // 2, 0, k]).reshape(block.n, K)
    elif tma is not None:
        return tma.load([block.expert, block.row, k]).reshape(block.n, K)
    else:
        rows = block.row + tl.arange(0, block.n)[:, None] % (block.stacked if block.stacked else block.n)
        inner = k + tl.arange(0, K)[None, :]
        stored = rows // 2 + rows % 2 * block.gate_to_up if block.gate_to_up else rows
        pointers = _row_starts(matrix, block, stored) + inner.to(tl.int64) * matrix.col
        if block.stacked:
            return tl.load(pointers, (block.expert >= 0) & (rows < block.rows) & (inner < block.inner), 0.0)
        elif RAGGED or block.rows % block.n != 0:
            return tl.load(pointers, (rows < block.rows) & (inner < block.inner), 0.0)
        else:
            return tl.load(pointers)


@triton.jit
def _accumulate(
    matrix: Packed, acc: tl.tensor, x: tl.tensor, w: tl.tensor, sum_scales: tl.tensor, SWAP: tl.constexpr
) -> tl.tensor:
    if matrix.code != 0 and x.dtype != tl.float32 and on_mma(matrix.split_k, w.shape[0]):
        x, w = lanes.for_mma(matrix, x, w)
    if matrix.code != 0 and matrix.scales_sums:
        return acc + product(tl.zeros_like(acc), x, w, SWAP) * sum_scales
    elif x.dtype == w.dtype:
        return product(acc, x, w, SWAP)
    else:
        # An fp32 router beside 16-bit tokens. Both are exact sums of bf16 parts, so the tensor cores serve.
        x_rest = widen(x)
        for _ in tl.static_range(1 if x.dtype == tl.bfloat16 else 2):
            x_part, x_rest = _peel(x_rest)
            w_rest = w
            for _ in tl.static_range(3):
                w_part, w_rest = _peel(w_rest)
                acc = product(acc, x if x.dtype == tl.bfloat16 else x_part, w_part, SWAP)
        return acc


@triton.jit
def _peel(x: tl.tensor) -> tl.tuple:
    top = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return narrow(top, tl.bfloat16), x - top


@triton.jit
def product(acc: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if len(x.shape) == 3:
        return dot(w.reshape(w.shape[0], x.shape[0], x.shape[2]).permute(1, 0, 2), x.permute(0, 2, 1), acc)
    elif SWAP:
        return dot(w, tl.trans(x), acc)
    else:
        return dot(x, tl.trans(w), acc)

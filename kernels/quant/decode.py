"""Turns a tile of codes into weights, in the registers that the tensor cores read.

No weight goes through a conversion instruction. Its code is masked into the low bits of a 16-bit float,
which makes a subnormal. One FMA lifts that to its exact value less the zero point, and a second scales it.
There is no second where a step's sums can be scaled instead, or where the first can do both.
The reshapes and permutations only rename registers.

That holds while Triton can trace the tile back to loads and constants alone: it then loads in the dot's own
layout. One `tl.arange` or reduction among the values sends them all through shared memory.
"""

import triton
import triton.language as tl

from ..bundles import E2M1, E4M3, INT8, LUT, UNSIGNED, Block, Held, Packed, Plane
from ..portable import e4m3_to_half, fma, narrow, widen, zero_extend
from . import folded, lanes, tables
from .planes import load_fragments, load_grid, spread


@triton.jit
def row_factors(matrix: Packed, block: Block, DTYPE: tl.constexpr) -> tl.tuple:
    """What the K loop holds, and what each row's sum is multiplied by."""
    gain, factor = 1.0, 1.0
    if matrix.code != 0:
        factor = _of_rows(matrix.scales, block) * _of_rows(matrix.outer_scales, block)
        if DTYPE == tl.float16 and matrix.grouped:
            gain = (
                load_grid(matrix.gains, block, 0, 1, 1) if matrix.gains.kind != 0 else _gains(matrix, block)
            )
            factor *= (0x7F000000 - gain.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        if _at_once(matrix.headroom, DTYPE == tl.bfloat16, block.whole):
            factor *= 2.0**matrix.headroom
    return Held(gain, folded.span(matrix, block), lanes.sides(matrix, block)), factor


@triton.jit
def weights(
    matrix: Packed,
    codes: tl.tensor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    held: Held,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Columns [k, k + K) of a block, short of `unit`, the rows' factors and any `sum_scales`."""
    HALF: tl.constexpr = tl.float16 if DTYPE == tl.float16 else tl.bfloat16
    UNIT: tl.constexpr = unit(matrix.code, DTYPE == tl.float16)
    AT_ONCE: tl.constexpr = _at_once(matrix.headroom, DTYPE == tl.bfloat16, block.whole)
    if matrix.code_bits == 2:
        codes = folded.low_nibbles(matrix, codes, block, k, K, held)
    if matrix.code == E4M3:
        values = e4m3_to_half(codes)
        if HALF == tl.bfloat16:
            values = narrow(widen(values), HALF)
    elif matrix.code == LUT:
        values = _looked_up(matrix, codes.to(tl.uint32, bitcast=True), block.n, DTYPE)
    elif matrix.code_bits == 8:
        tiny = zero_extend(codes, 128 * (matrix.code == INT8)).to(HALF, bitcast=True)
        values = _lift(matrix, tiny, block, k, held, AT_ONCE)
    else:
        tiny = _tile(_pairs(matrix, codes, block, k, K, held, HALF), block.n, matrix.split_k, HALF)
        values = _lift(matrix, tiny, block, k, held, AT_ONCE)
    if DTYPE == tl.float32:
        values = widen(values)
    if matrix.grouped and not (matrix.scales_sums or AT_ONCE):
        scales = _product(matrix.outer_scales, matrix.scales, held.gain, block, k, K, matrix.run, held)
        offsets = tl.zeros_like(scales)
        if matrix.mins.per_step:
            mins = _product(matrix.outer_mins, matrix.mins, held.gain * -UNIT, block, k, K, matrix.run, held)
            offsets = mins + scales * (matrix.center * UNIT)
        values = fma(values, spread(narrow(scales, DTYPE), K), spread(narrow(offsets, DTYPE), K))
    return values


@triton.jit
def sum_scales(matrix: Packed, block: Block, k: tl.tensor, K: tl.constexpr, held: Held) -> tl.tensor:
    """What `weights` leaves out if the matrix `scales_sums`: [row, 1], or [slice, row, 1]."""
    if matrix.code != 0 and matrix.scales_sums:
        scales = _product(matrix.outer_scales, matrix.scales, held.gain, block, k, K, matrix.run, held)
        return tl.trans(spread(scales, matrix.split_k))[:, :, None] if matrix.split_k > 1 else scales
    else:
        return 1.0


@triton.constexpr_function
def unit(code: int, fp16: bool) -> float:
    """What an integer code's 1 is decoded to: the smallest subnormal times the largest power of two."""
    return 1.0 if code in (E4M3.value, E2M1.value, LUT.value) else 2.0**-9 if fp16 else 2.0**-6


@triton.jit
def _gains(matrix: Packed, block: Block) -> tl.tensor:
    """As `packed._gains`, for blocks of many rows, whose planes stay views of the caller's tensors."""
    K: tl.constexpr = max(triton.next_power_of_2(block.inner), matrix.run)
    scales = load_grid(matrix.scales, block, 0, K, min(matrix.scales.cols & -matrix.scales.cols, K))
    exponents = tl.max((scales.to(tl.int32, bitcast=True) >> 23) & 255, 1, keep_dims=True)
    return (tl.minimum(260 - exponents, 253) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _product(
    outer: Plane,
    inner: Plane,
    gain: tl.tensor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
    held: Held,
) -> tl.tensor:
    """For each row and run of columns: the gain times those of the two grids that the K loop applies."""
    product = tl.full((block.n, K // RUN), 1.0, tl.float32) * gain
    if outer.per_step:
        product *= load_grid(outer, block, k, K, RUN, held.sides)
    if inner.per_step:
        product *= load_grid(inner, block, k, K, RUN, held.sides)
    return product


@triton.jit
def _of_rows(grid: Plane, block: Block) -> tl.tensor:
    """A grid that waits until after the K loop, or 1."""
    if grid.kind != 0 and not grid.per_step:
        return load_grid(grid, block, 0, 1, 1)
    else:
        return tl.full((block.n, 1), 1.0, tl.float32)


@triton.constexpr_function
def _at_once(headroom: int, bf16: bool, whole: bool) -> bool:
    """Whether `_lift` scales too. The weights are then smaller by the headroom, which needs bf16's range."""
    return headroom > 0 and bf16 and not whole


@triton.jit
def _lift(
    matrix: Packed, tiny: tl.tensor, block: Block, k: tl.tensor, held: Held, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """Subnormals as their values less the zero point, and if AT_ONCE times their scales."""
    K: tl.constexpr = tiny.shape[1]
    HALF: tl.constexpr = tiny.dtype
    SIGNED: tl.constexpr = matrix.code == INT8 or matrix.table != 0
    ZERO: tl.constexpr = matrix.zero + matrix.center + 128 * SIGNED
    SPACING: tl.constexpr = 0.5 if matrix.code == E2M1 else tables.spacing(matrix.table) or 1.0
    LIFT: tl.constexpr = (2.0**15 if HALF == tl.float16 else 2.0**127) * SPACING
    NIBBLES: tl.constexpr = matrix.bits <= 4 or (block.narrow and matrix.spans.kind != 0)
    RAISED: tl.constexpr = 16 if matrix.code == UNSIGNED and NIBBLES and not SIGNED else 1  # by `_pairs`
    lift = _by_halves(block.n, LIFT, LIFT / RAISED)
    if AT_ONCE:
        gain = lift * 2.0**-matrix.headroom
        lift = narrow(_product(matrix.outer_scales, matrix.scales, gain, block, k, K, matrix.run, held), HALF)
        offsets = tl.zeros_like(lift)
        if ZERO:  # as a subnormal, like the codes
            zero = narrow(_by_halves(block.n, ZERO * -(2.0**-133), ZERO * RAISED * -(2.0**-133)), HALF)
            offsets = fma(spread(zero, lift.shape[1]), lift, offsets)
    else:
        if matrix.zeros.per_step:
            zeros = load_grid(matrix.zeros, block, k, K, matrix.run, held.sides)
        else:
            zeros = tl.full((block.n, 1), ZERO, tl.float32)
        zeros *= -unit(matrix.code, HALF == tl.float16) * SPACING
        lift, offsets = narrow(lift, HALF), narrow(zeros, HALF)
    return fma(tiny, spread(lift, K), spread(offsets, K))


@triton.jit
def _by_halves(N: tl.constexpr, TOP: tl.constexpr, BOTTOM: tl.constexpr) -> tl.tensor:
    """[N, 1]: one value for rows 0 to 7 of each strip, and one for rows 8 to 15."""
    top, bottom = tl.full((N // 16, 8), TOP, tl.float32), tl.full((N // 16, 8), BOTTOM, tl.float32)
    return tl.join(top, bottom).permute(0, 2, 1).reshape(N, 1)


@triton.jit
def _pairs(
    matrix: Packed,
    codes: tl.tensor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    held: Held,
    HALF: tl.constexpr,
) -> tl.tuple:
    """The four pairs of subnormals in each word of nibbles."""
    if matrix.code == E2M1:
        return _e2m1(codes.to(tl.uint32, bitcast=True), HALF)
    elif matrix.table != 0:
        return tables.integers(codes.to(tl.uint32, bitcast=True), matrix.table, matrix.bits)
    elif matrix.bits <= 4 or (block.narrow and matrix.spans.kind != 0):
        # Rows 8 to 15 of a strip stay four bits up, which saves two shifts in three.
        MASK: tl.constexpr = 0x10001 * (2 ** min(matrix.bits, 4) - 1)
        return codes & MASK, codes & MASK * 16, (codes >> 8) & MASK, (codes >> 8) & MASK * 16
    elif matrix.code_bits == 2:
        return folded.wide_pairs(matrix, codes, block, k, K, held)
    else:
        return _with_high_bits(matrix, codes, block, k, K, held)


@triton.jit
def _with_high_bits(
    matrix: Packed, low: tl.tensor, block: Block, k: tl.tensor, K: tl.constexpr, held: Held
) -> tl.tuple:
    B: tl.constexpr = matrix.bits - 4
    high = load_fragments(matrix.high, block, k, K, matrix.split_k, 32 * B)
    if B == 1:
        high = lanes.both_sides(high, held.sides, 8)
        high = tl.join(high, high >> 4).reshape(low.shape)
    else:
        high = tl.join(high, high >> 8).reshape(low.shape)
    return _merge(low, high, 0, B), _merge(low, high, 1, B), _merge(low, high, 2, B), _merge(low, high, 3, B)


@triton.jit
def _merge(low: tl.tensor, high: tl.tensor, PAIR: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    return ((low >> 4 * PAIR) & 0xF000F) | ((high >> B * PAIR << 4) & (0x100010 if B == 1 else 0x300030))


@triton.jit
def _looked_up(matrix: Packed, words: tl.tensor, N: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == tl.float32:  # each half of its bits is looked up like a 16-bit float
        low = _tile(
            tables.floats(words, matrix.table, matrix.bits, tables.FP32), N, matrix.split_k, tl.uint16
        )
        high = _tile(
            tables.floats(words, matrix.table, matrix.bits, tables.FP32 + 2), N, matrix.split_k, tl.uint16
        )
        return (low.to(tl.uint32) | high.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        ROW: tl.constexpr = tables.FP16 if DTYPE == tl.float16 else tables.BF16
        return _tile(tables.floats(words, matrix.table, matrix.bits, ROW), N, matrix.split_k, DTYPE)


@triton.jit
def _e2m1(words: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return (
        _e2m1_pair(words << 6, HALF),
        _e2m1_pair(words << 2, HALF),
        _e2m1_pair((words >> 4) | (words << 28), HALF),
        _e2m1_pair((words & 0x81808180) | ((words >> 8) & 0x400040), HALF),
    )


@triton.jit
def _e2m1_pair(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    pair = words & 0x81C081C0
    if HALF == tl.float16:  # its exponent ends three bits further up
        pair += (words & 0x1C001C0) * 7
    return pair


@triton.jit
def _tile(pairs: tl.tuple, N: tl.constexpr, SPLIT_K: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """The four pairs that each word of `load_fragments` holds, as a tile [N, K]."""
    FRAGMENTS: tl.constexpr = pairs[0].shape[0] // (N // 16)
    words = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(HALF, bitcast=True)
    # fragment, strip, slice, g, t, step, a, h, e -> strip, h, g, slice, fragment, step, a, t, e
    halves = halves.reshape(FRAGMENTS // SPLIT_K, N // 16, SPLIT_K, 8, 4, 4, 2, 2, 2)
    return halves.permute(1, 7, 3, 2, 0, 5, 6, 4, 8).reshape(N, FRAGMENTS * 64)

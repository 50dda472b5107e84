"""Turns a tile of codes into weights, in the registers that the tensor cores read.

No weight goes through a conversion instruction. Its code is masked into the low bits of a 16-bit float,
which makes a subnormal; one FMA lifts that to its exact value less the zero point, and a second scales it,
unless a step lies within one group and its sums can be scaled instead.
The reshapes and permutations only rename registers.

That holds while Triton can trace the tile back to loads and constants alone: it then loads in the dot's own
layout. One `tl.arange` or reduction among the values sends them all through shared memory.
"""

import triton
import triton.language as tl

from ..bundles import E2M1, E4M3, INT8, LUT, Block, Packed, Plane
from ..portable import e4m3_to_half, fma, narrow, times, widen, zero_extend
from . import folded, tables
from .planes import load_fragments, load_grid, spread


@triton.jit
def row_factors(matrix: Packed, block: Block, DTYPE: tl.constexpr) -> tl.tuple:
    """What the K loop holds, and what each row's sum is multiplied by.

    The loop holds the gain that each row's scales get in fp16, and the expert's `folded.span`.
    """
    gain, factor = 1.0, 1.0
    if matrix.code != 0:
        factor = _times(matrix.scales, False, block, 0, 1, 1, tl.full((block.n, 1), 1.0, tl.float32))
        factor = _times(matrix.outer_scales, False, block, 0, 1, 1, factor)
        if DTYPE == tl.float16 and matrix.grouped:
            gain = (
                load_grid(matrix.gains, block, 0, 1, 1) if matrix.gains.kind != 0 else _gains(matrix, block)
            )
            factor *= (0x7F000000 - gain.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return (gain, folded.span(matrix, block)), factor


@triton.jit
def weights(
    matrix: Packed,
    codes: tl.tensor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    held: tl.tuple,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Columns [k, k + K) of a block, short of `unit`, the rows' factors and any `sum_scales`."""
    HALF: tl.constexpr = tl.float16 if DTYPE == tl.float16 else tl.bfloat16
    UNIT: tl.constexpr = unit(matrix.code, DTYPE == tl.float16)
    if matrix.code_bits == 2:
        codes = folded.low_nibbles(matrix, codes, block, k, K, held[1])
    if matrix.code == E4M3:
        values = e4m3_to_half(codes)
        if HALF == tl.bfloat16:
            values = narrow(widen(values), HALF)
    elif matrix.code == E2M1:
        values = _e2m1(codes, block.n, matrix.split_k, HALF)
    elif matrix.code == LUT:
        values = _looked_up(matrix, codes.to(tl.uint32, bitcast=True), block.n, DTYPE)
    else:
        values = _integers(matrix, codes, block, k, K, held[1], HALF)
    if DTYPE == tl.float32:
        values = widen(values)
    if matrix.grouped and not matrix.scales_sums:
        gain, scales = _scales(matrix, block, k, K, held[0])
        offsets = tl.zeros_like(scales)
        if matrix.mins.per_step:
            offsets = _times(matrix.outer_mins, True, block, k, K, matrix.run, gain * -UNIT)
            offsets = _times(matrix.mins, True, block, k, K, matrix.run, offsets) + scales * (
                matrix.center * UNIT
            )
        values = fma(values, spread(narrow(scales, DTYPE), K), spread(narrow(offsets, DTYPE), K))
    return values


@triton.jit
def sum_scales(matrix: Packed, block: Block, k: tl.tensor, K: tl.constexpr, held: tl.tuple) -> tl.tensor:
    """What `weights` leaves out if the matrix `scales_sums`: [row, 1], or [slice, row, 1]."""
    if matrix.code != 0 and matrix.scales_sums:
        _, scales = _scales(matrix, block, k, K, held[0])
        return tl.trans(spread(scales, matrix.split_k))[:, :, None] if matrix.split_k > 1 else scales
    else:
        return 1.0


@triton.jit
def _scales(matrix: Packed, block: Block, k: tl.tensor, K: tl.constexpr, gains: tl.tensor) -> tl.tuple:
    """For each row and run of columns: its gain, and that times its scales."""
    gain = tl.full((block.n, K // matrix.run), 1.0, tl.float32) * gains
    scales = _times(matrix.outer_scales, True, block, k, K, matrix.run, gain)
    return gain, _times(matrix.scales, True, block, k, K, matrix.run, scales)


@triton.jit
def for_mma(matrix: Packed, x: tl.tensor, w: tl.tensor) -> tl.tuple:
    """The operands as `mma.sync` needs them. Triton gives each of its lanes four columns in a row."""
    if matrix.code_bits < 8:
        x, w = _by_lanes(x), _by_lanes(w)
    # A copy lands in the registers that each mma wants. ptxas would make one for every mma.
    return times(x, 1.0), w


@triton.jit
def _by_lanes(operand: tl.tensor) -> tl.tensor:
    # step, a, t, e -> a, t, step, e
    return operand.reshape(operand.numel // 32, 2, 2, 4, 2).permute(0, 2, 3, 1, 4).reshape(operand.shape)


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
def _times(
    grid: Plane,
    PER_STEP: tl.constexpr,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
    factor: tl.tensor,
) -> tl.tensor:
    if grid.kind != 0 and grid.per_step == PER_STEP:
        factor *= load_grid(grid, block, k, K, RUN)
    return factor


@triton.jit
def _integers(
    matrix: Packed,
    codes: tl.tensor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    span: tl.tuple,
    HALF: tl.constexpr,
) -> tl.tensor:
    SIGN: tl.constexpr = 128 if matrix.code == INT8 or matrix.table != 0 else 0
    SPACING: tl.constexpr = tables.spacing(matrix.table) if matrix.table != 0 else 1.0
    LIFT: tl.constexpr = (2.0**15 if HALF == tl.float16 else 2.0**127) * SPACING
    lift = tl.full((block.n, 1), LIFT, tl.float32)
    if matrix.code_bits == 8:
        tiny = zero_extend(codes, SIGN).to(HALF, bitcast=True)
    elif matrix.table != 0:
        pairs = tables.integers(codes.to(tl.uint32, bitcast=True), matrix.table)
        tiny = _tile(pairs, block.n, matrix.split_k, HALF)
    elif matrix.bits <= 4:  # rows 8 to 15 of a strip stay four bits up, which saves two shifts in three
        MASK: tl.constexpr = 0x10001 * (2**matrix.bits - 1)
        pairs = codes & MASK, codes & MASK * 16, (codes >> 8) & MASK, (codes >> 8) & MASK * 16
        tiny = _tile(pairs, block.n, matrix.split_k, HALF)
        half = tl.full((block.n // 16, 8), LIFT, tl.float32)
        lift = tl.join(half, half * 0.0625).permute(0, 2, 1).reshape(block.n, 1)
    elif matrix.code_bits == 2:
        tiny = _tile(folded.wide_pairs(matrix, codes, block, k, K, span), block.n, matrix.split_k, HALF)
    else:
        tiny = _tile(_with_high_bits(matrix, codes, block, k, K), block.n, matrix.split_k, HALF)
    if matrix.zeros.per_step:
        zeros = load_grid(matrix.zeros, block, k, K, matrix.run)
    else:
        zeros = tl.full((block.n, 1), matrix.zero + SIGN + matrix.center, tl.float32)
    zeros *= -unit(matrix.code, HALF == tl.float16) * SPACING
    return fma(tiny, spread(narrow(lift, HALF), K), spread(narrow(zeros, HALF), K))


@triton.jit
def _with_high_bits(matrix: Packed, low: tl.tensor, block: Block, k: tl.tensor, K: tl.constexpr) -> tl.tuple:
    B: tl.constexpr = matrix.bits - 4
    high = load_fragments(matrix.high, block, k, K, matrix.split_k, 32 * B)
    if B == 1:
        high = tl.join(tl.join(high, high >> 8), tl.join(high >> 4, high >> 12)).reshape(low.shape)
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
def _e2m1(codes: tl.tensor, N: tl.constexpr, SPLIT_K: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    words = codes.to(tl.uint32, bitcast=True)
    pairs = (
        _e2m1_pair(words << 6, HALF),
        _e2m1_pair(words << 2, HALF),
        _e2m1_pair((words >> 4) | (words << 28), HALF),
        _e2m1_pair((words & 0x81808180) | ((words >> 8) & 0x400040), HALF),
    )
    return times(_tile(pairs, N, SPLIT_K, HALF), 2.0**14 if HALF == tl.float16 else 2.0**126)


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

"""Turns a tile of codes into weights, in the registers that the tensor cores read.

No weight goes through a conversion instruction. Its code is masked into the low bits of a 16-bit float,
which makes a subnormal; one FMA lifts that to its exact value less the zero point, and a second scales it.
The reshapes and permutations only rename registers.
"""

import triton
import triton.language as tl

from .bundles import E2M1, E4M3, INT8, Block, Packed, Plane
from .planes import load_grid, load_strips, spread
from .portable import e4m3_to_half, fma, narrow, widen


@triton.jit
def row_factors(matrix: Packed, block: Block, DTYPE: tl.constexpr) -> tl.tuple:
    """For each row: the gain that its scales get in fp16, and what its sum is multiplied by."""
    gain, factor = 1.0, 1.0
    if matrix.code != 0:
        factor = _times(matrix.scales, False, block, 0, 1, 1, tl.full((block.n, 1), 1.0, tl.float32))
        factor = _times(matrix.outer_scales, False, block, 0, 1, 1, factor)
        if DTYPE == tl.float16 and matrix.gains.kind != 0:
            gain = load_grid(matrix.gains, block, 0, 1, 1)
            factor *= (0x7F000000 - gain.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return gain, factor


@triton.jit
def finish(matrix: Packed, sums: tl.tensor, fixed: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    if matrix.code != 0:
        sums = sums * (1 / _unit(matrix.code, DTYPE == tl.float16)) * fixed[1]
    return sums


@triton.jit
def weights(
    matrix: Packed,
    codes: tl.tensor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    fixed: tl.tuple,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Columns [k, k + K) of a block, short of what `finish` applies."""
    HALF: tl.constexpr = tl.float16 if DTYPE == tl.float16 else tl.bfloat16
    UNIT: tl.constexpr = _unit(matrix.code, DTYPE == tl.float16)
    if matrix.code == E4M3:
        values = e4m3_to_half(codes)
        if HALF == tl.bfloat16:
            values = narrow(widen(values), HALF)
    elif matrix.code == E2M1:
        values = _e2m1(codes, block.n, HALF)
    else:
        values = _integers(matrix, codes, block, k, K, HALF)
    if DTYPE == tl.float32:
        values = widen(values)
    if matrix.gains.kind != 0:
        gain = tl.full((block.n, K // matrix.run), 1.0, tl.float32) * fixed[0]
        scales = _times(matrix.outer_scales, True, block, k, K, matrix.run, gain)
        scales = _times(matrix.scales, True, block, k, K, matrix.run, scales)
        offsets = tl.zeros_like(scales)
        if matrix.mins.early:
            offsets = _times(matrix.outer_mins, True, block, k, K, matrix.run, gain * -UNIT)
            offsets = _times(matrix.mins, True, block, k, K, matrix.run, offsets) + scales * (matrix.center * UNIT)
        values = fma(values, spread(narrow(scales, DTYPE), K), spread(narrow(offsets, DTYPE), K))
    return values


@triton.constexpr_function
def _unit(code: int, fp16: bool) -> float:
    """What an integer code's 1 is decoded to: the smallest subnormal times the largest power of two."""
    return 1.0 if code in (E4M3.value, E2M1.value) else 2.0**-9 if fp16 else 2.0**-6


@triton.jit
def _times(
    grid: Plane,
    EARLY: tl.constexpr,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
    factor: tl.tensor,
) -> tl.tensor:
    if grid.kind != 0 and grid.early == EARLY:
        factor *= load_grid(grid, block, k, K, RUN)
    return factor


@triton.jit
def _integers(
    matrix: Packed,
    codes: tl.tensor,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    SIGN: tl.constexpr = 128 if matrix.code == INT8 else 0
    lift = tl.full((block.n, 1), 2.0**15 if HALF == tl.float16 else 2.0**127, tl.float32)
    if matrix.bits == 8:
        tiny = (codes ^ SIGN).to(tl.uint16).to(HALF, bitcast=True)
    elif matrix.bits == 4:  # rows 8 to 15 of a strip stay four bits up, which saves two shifts in three
        upper = codes >> 8
        tiny = _tile(codes & 0xF000F, codes & 0xF000F0, upper & 0xF000F, upper & 0xF000F0, block.n, HALF)
        lift = tl.where(tl.arange(0, block.n)[:, None] % 16 < 8, lift, lift * 0.0625)
    else:
        tiny = _with_high_bits(matrix, codes, block, k, K, HALF)
    if matrix.zeros.early:
        zeros = load_grid(matrix.zeros, block, k, K, matrix.run)
    else:
        zeros = tl.full((block.n, 1), matrix.zero + SIGN + matrix.center, tl.float32)
    zeros *= -_unit(matrix.code, HALF == tl.float16)
    return fma(tiny, spread(narrow(lift, HALF), K), spread(narrow(zeros, HALF), K))


@triton.jit
def _with_high_bits(
    matrix: Packed, low: tl.tensor, block: Block, k: tl.tensor, K: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    B: tl.constexpr = matrix.bits - 4
    high = load_strips(matrix.high, block, k, K, 64, 32 * B)
    if B == 1:
        high = tl.join(tl.join(high, high >> 8), tl.join(high >> 4, high >> 12)).reshape(low.shape)
    else:
        high = tl.join(high, high >> 8).reshape(low.shape)
    return _tile(
        _merge(low, high, 0, B), _merge(low, high, 1, B), _merge(low, high, 2, B), _merge(low, high, 3, B), block.n, HALF
    )


@triton.jit
def _merge(low: tl.tensor, high: tl.tensor, PAIR: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    return ((low >> 4 * PAIR) & 0xF000F) | ((high >> B * PAIR << 4) & (0x100010 if B == 1 else 0x300030))


@triton.jit
def _e2m1(codes: tl.tensor, N: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    words = codes.to(tl.uint32, bitcast=True)
    tiny = _tile(
        _e2m1_pair(words << 6, HALF),
        _e2m1_pair(words << 2, HALF),
        _e2m1_pair((words >> 4) | (words << 28), HALF),
        _e2m1_pair((words & 0x81808180) | ((words >> 8) & 0x400040), HALF),
        N,
        HALF,
    )
    lift = tl.full(tiny.shape, 2.0**14 if HALF == tl.float16 else 2.0**126, tl.float32)
    return fma(tiny, narrow(lift, HALF), narrow(tl.zeros_like(lift), HALF))


@triton.jit
def _e2m1_pair(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    pair = words & 0x81C081C0
    if HALF == tl.float16:  # its exponent ends three bits further up
        pair += (words & 0x1C001C0) * 7
    return pair


@triton.jit
def _tile(
    p0: tl.tensor, p1: tl.tensor, p2: tl.tensor, p3: tl.tensor, N: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """The four pairs that each word [strips, words] holds, as a tile [N, K]."""
    pairs = tl.join(tl.join(p0, p2), tl.join(p1, p3))
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(HALF, bitcast=True)
    # strip, chunk, g, t, step, a, h, e -> strip, h, g, chunk, step, a, t, e
    halves = halves.reshape(N // 16, p0.shape[1] // 128, 8, 4, 4, 2, 2, 2).permute(0, 6, 2, 1, 4, 5, 3, 7)
    return halves.reshape(N, p0.shape[1] // 2)

"""Which lane of `mma.sync` takes which columns. Their order is free, as long as x follows.

In the stored order, each of a row's four lanes has some weights of every group, so all four would work out
every scale. Where groups are small, they divide a warp's slice into `parts` instead, and each reads the words
of its own part from shared memory.
"""

import triton
import triton.language as tl

from ..bundles import Block, Packed
from ..portable import times


@triton.jit
def columns_of_x(COLUMNS: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """The order of a slice of x: eight columns of each part in turn, or Triton would not swizzle it."""
    places = tl.arange(0, COLUMNS)
    if PARTS > 1:
        places = places // 8 % PARTS * (COLUMNS // PARTS) + places // (8 * PARTS) * 8 + places % 8
    return places


@triton.jit
def for_mma(matrix: Packed, x: tl.tensor, w: tl.tensor) -> tl.tuple:
    """The operands as `mma.sync` needs them. Triton gives each of its lanes four columns in a row."""
    if matrix.parts > 1:
        w = _swap(w, matrix.parts, x.shape[2] // matrix.parts // 8, 8)  # as `columns_of_x`
        x, w = _swap(x, 4, matrix.parts // 2, 4), _swap(w, 4, matrix.parts // 2, 4)
    elif matrix.code_bits < 8:  # step, (a, t), e -> (a, t), step, e
        x, w = _swap(x, 2, 8, 2), _swap(w, 2, 8, 2)
    # A copy lands in the registers that each mma wants. ptxas would make one for every mma.
    return times(x, 1.0), w


@triton.jit
def _swap(operand: tl.tensor, A: tl.constexpr, B: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Transpose every A x B runs of columns."""
    runs = operand.reshape(operand.numel // (A * B * RUN), A, B, RUN)
    return runs.permute(0, 2, 1, 3).reshape(operand.shape)


@triton.jit
def sides(matrix: Packed, block: Block) -> tl.tensor:
    """For `both_sides`: [0, 1] if a part is half a fragment, or else a scalar.

    They come from a load that never happens, since an `arange` would keep the tile out of the dot's layout.
    """
    if matrix.code != 0 and matrix.parts > 1 and matrix.step == 32 * matrix.parts * matrix.split_k:
        side = tl.arange(0, 2)
        return tl.load(matrix.ptr + side, block.row < 0, side)
    else:
        return 0


@triton.jit
def both_sides(words: tl.tensor, sides: tl.tensor, APART: tl.constexpr, LEFT: tl.constexpr = 0) -> tl.tensor:
    """Words that serve a whole fragment, shifted for its first and its last 32 columns, on a new axis."""
    if len(tl.cast(sides, tl.int32).shape) == 0:
        return tl.join(_shift(words, LEFT), _shift(words, LEFT - APART))
    else:  # what is joined has to be in one lane
        return _shift(words[:, :, None] >> sides * APART, LEFT)


@triton.jit
def _shift(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return words << LEFT if LEFT >= 0 else words >> -LEFT

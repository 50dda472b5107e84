"""Tiles of 80 tokens, for experts that would overflow 64 by a few and be decoded twice.

Triton's sizes are powers of two. So the K loop multiplies 64 tokens and 16, and all else sees a tile of 128.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def size(tokens: int, padded: int) -> int:
    """How many of a tile's tokens lie beyond half its padded size. 0 if it has no padding."""
    return tokens - padded // 2 if 0 < tokens < padded else 0


@triton.jit
def divide(starts: tl.tensor, live: tl.tensor, REST: tl.constexpr) -> tl.tuple:
    """The row pointers and the mask of a tile's first half, then those of its next REST tokens.

    A tile whose first half is not full runs as a tail. So that mask is constant, and takes no registers.
    """
    HALF: tl.constexpr = live.shape[0] // 2
    first, rest = tl.arange(0, HALF), HALF + tl.arange(0, REST)
    full = tl.full((HALF,), True, tl.int1)
    return _pick(starts, first), full, _pick(starts, rest), tl.gather(live, rest, 0)


@triton.jit
def _pick(starts: tl.tensor, places: tl.tensor) -> tl.tensor:
    """A gather hides the rows' alignment, so the host allows such a tile only where they are aligned."""
    addresses = tl.gather(starts.to(tl.int64, bitcast=True), places, 0)
    return tl.multiple_of(addresses.to(starts.dtype, bitcast=True), 16)


@triton.jit
def append(sums: tl.tensor, rest: tl.tensor) -> tl.tensor:
    """The columns of both, then zeros up to twice those of `sums`."""
    if rest.shape[1] < sums.shape[1]:
        return append(sums, append(rest, tl.zeros_like(rest)))
    else:
        return tl.join(sums, rest).permute(0, 2, 1).reshape(sums.shape[0], 2 * sums.shape[1])

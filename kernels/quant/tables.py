"""Looks codes up in a table that is compiled in. One `prmt` picks four bytes from among eight.

A table travels as one integer, which holds a row of 16 bytes for each byte of its values in each type.
In a word of nibbles, those of a pair of columns
lie side by side, so each half of the word selects for two pairs.
"""

import numpy as np
import triton
import triton.language as tl

from ..portable import INTERPRETED

# The first row of each form. FP32 has four, and the 16-bit floats two. STEP has only `spacing`'s exponent.
FP32, FP16, BF16, SIZES, STEP = map(tl.constexpr, (0, 4, 6, 8, 9))


def encode(table: tuple[float, ...]) -> int:
    """The form in which the kernel takes a table. It is 0 if there is none."""
    values = np.array([*table, *[0] * (16 - len(table))], dtype="<f4")
    bits = values.view("<u4")
    forms = [values, values.astype("<f2"), ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")]
    rows = b"".join(form.view("u1").reshape(16, -1).T.tobytes() for form in forms)
    for exponent in range(4) if len(table) == 16 else ():
        if np.isin(sizes := values * 2**exponent * np.repeat([-1, 1], 8), range(128)).all():
            rows += sizes.astype("u1").tobytes() + bytes([1 + exponent])
            break
    return int.from_bytes(rows, "little")


@triton.constexpr_function
def spacing(table: int) -> float:
    """A power of two that makes the values integers: eight from -127 to 0, then eight from 0 to 127. Or 0."""
    exponent = table >> 128 * STEP.value
    return 2.0 ** (1 - exponent) if exponent else 0.0


@triton.constexpr_function
def _bytes(table: int, row: int, first: int) -> int:
    """Eight bytes of a row."""
    return (table >> 128 * row + 8 * first) % 2**64


@triton.jit
def integers(words: tl.tensor, TABLE: tl.constexpr) -> tl.tuple:
    """The four pairs of each word as 128 + value / `spacing`, in 16 bits each.

    A selector's top bit makes `prmt` give the byte's sign, here 0. So each half of the table gives 0 for the
    other's codes, and a subtraction joins them.
    """
    flipped, pairs = words ^ 0x88888888, ()
    for half in tl.static_range(2):
        below = _pick(_bytes(TABLE, SIZES, 0), words >> 16 * half)
        above = _pick(_bytes(TABLE, SIZES, 8), flipped >> 16 * half)
        four, zero = above + 0x80808080 - below, tl.zeros_like(words)
        pairs += (_permute(four, zero, zero + 0x4140), _permute(four, zero, zero + 0x4342))  # type: ignore[assignment]
    return pairs


@triton.jit
def floats(words: tl.tensor, TABLE: tl.constexpr, BITS: tl.constexpr, ROW: tl.constexpr) -> tl.tuple:
    """The four pairs of each word. Each value's 16 bits come from that row of the table and the next."""
    within, pairs, zero = words & 0x77777777, (), tl.zeros_like(words)
    between = (words >> 1) & 0x44444444 | 0x32103210  # each code's top bit chooses a half of the table
    for half in tl.static_range(2):
        low = _look_up(within >> 16 * half, between >> 16 * half, TABLE, BITS, ROW)
        high = _look_up(within >> 16 * half, between >> 16 * half, TABLE, BITS, ROW + 1)
        pairs += (_permute(low, high, zero + 0x5140), _permute(low, high, zero + 0x7362))  # type: ignore[assignment]
    return pairs


@triton.jit
def _look_up(
    within: tl.tensor,
    between: tl.tensor,
    TABLE: tl.constexpr,
    BITS: tl.constexpr,
    ROW: tl.constexpr,
) -> tl.tensor:
    four = _pick(_bytes(TABLE, ROW, 0), within)
    if BITS == 4:
        four = _permute(four, _pick(_bytes(TABLE, ROW, 8), within), between)
    return four


@triton.jit
def _pick(EIGHT: tl.constexpr, selectors: tl.tensor) -> tl.tensor:
    low = tl.full(selectors.shape, EIGHT % 2**32, tl.uint32)
    return _permute(low, tl.full(selectors.shape, EIGHT // 2**32, tl.uint32), selectors)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """PTX's `prmt`: each of the lowest four nibbles picks one of eight bytes, or from 8 on its sign."""
    if INTERPRETED:
        both, word = low.to(tl.uint64) | high.to(tl.uint64) << 32, tl.zeros_like(low)
        for place in tl.static_range(4):
            selector = selectors >> 4 * place
            byte = (both >> (8 * (selector & 7)).to(tl.uint64)).to(tl.uint32) & 255
            word |= tl.where(selector & 8 != 0, (byte >> 7) * 255, byte) << 8 * place
        return word
    else:
        ASM: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1)

"""Looks codes up in a table that is compiled in. One `prmt` picks four bytes from among eight.

A table travels as one integer, the bytes of its fp32 values. In a word of nibbles, those of a pair of columns
lie side by side, so each half of the word selects for two pairs.
"""

import numpy as np
import triton
import triton.language as tl

from ..portable import INTERPRETED


def encode(table: tuple[float, ...]) -> int:
    """The form in which the kernel takes a table. It is never 0, unless there is no table."""
    return int.from_bytes(np.array(table, dtype="<f4").tobytes(), "little")


@triton.constexpr_function
def _values(table: int) -> np.ndarray:
    return np.frombuffer(table.to_bytes(64, "little"), dtype="<f4")


@triton.constexpr_function
def spacing(table: int) -> float:
    """A power of two that makes the values integers: eight from -127 to 0, then eight from 0 to 127. Or 0."""
    for step in (1.0, 0.5, 0.25, 0.125):
        sizes = _values(table) / step * np.repeat([-1, 1], 8)
        if np.isin(sizes, range(128)).all():
            return step
    return 0.0


@triton.constexpr_function
def _bytes(table: int, form: str, byte: int, first: int) -> int:
    """One byte of each of eight values from `first` on, once they are converted to `form`."""
    values = _values(table)[first : first + 8]
    bits = values.view("<u4")
    if form == "size":
        bits = np.abs(values / spacing(table)).astype("<u4")
    elif form == "fp16":
        bits = values.astype("<f2").view("<u2")
    elif form == "bf16":
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return int.from_bytes((bits >> 8 * byte & 255).astype("u1").tobytes(), "little")


@triton.jit
def integers(words: tl.tensor, TABLE: tl.constexpr) -> tl.tuple:
    """The four pairs of each word as 128 + value / `spacing`, in 16 bits each.

    A selector's top bit makes `prmt` give the byte's sign, here 0. So each half of the table gives 0 for the
    other's codes, and a subtraction joins them.
    """
    flipped, pairs = words ^ 0x88888888, ()
    for half in tl.static_range(2):
        below = _pick(_bytes(TABLE, "size", 0, 0), words >> 16 * half)
        above = _pick(_bytes(TABLE, "size", 0, 8), flipped >> 16 * half)
        four, zero = above + 0x80808080 - below, tl.zeros_like(words)
        pairs += (_permute(four, zero, zero + 0x4140), _permute(four, zero, zero + 0x4342))
    return pairs


@triton.jit
def floats(
    words: tl.tensor, TABLE: tl.constexpr, BITS: tl.constexpr, FORM: tl.constexpr, BYTE: tl.constexpr = 0
) -> tl.tuple:
    """The four pairs of each word. Each holds bytes BYTE and BYTE + 1 of two values, as FORM."""
    within, pairs, zero = words & 0x77777777, (), tl.zeros_like(words)
    between = (words >> 1) & 0x44444444 | 0x32103210  # each code's top bit chooses a half of the table
    for half in tl.static_range(2):
        low = _look_up(within >> 16 * half, between >> 16 * half, TABLE, BITS, FORM, BYTE)
        high = _look_up(within >> 16 * half, between >> 16 * half, TABLE, BITS, FORM, BYTE + 1)
        pairs += (_permute(low, high, zero + 0x5140), _permute(low, high, zero + 0x7362))
    return pairs


@triton.jit
def _look_up(
    within: tl.tensor,
    between: tl.tensor,
    TABLE: tl.constexpr,
    BITS: tl.constexpr,
    FORM: tl.constexpr,
    BYTE: tl.constexpr,
) -> tl.tensor:
    four = _pick(_bytes(TABLE, FORM, BYTE, 0), within)
    if BITS == 4:
        four = _permute(four, _pick(_bytes(TABLE, FORM, BYTE, 8), within), between)
    return four


@triton.jit
def _pick(EIGHT: tl.constexpr, selectors: tl.tensor) -> tl.tensor:
    low = tl.full(selectors.shape, EIGHT % 2**32, tl.uint32)
    return _permute(low, tl.full(selectors.shape, EIGHT // 2**32, tl.uint32), selectors)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """PTX's `prmt`: each of the four lowest nibbles picks a byte of `low` and `high`, or from 8 on its sign."""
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

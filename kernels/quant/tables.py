"""Looks codes up in a table that is compiled in. One `prmt` picks four bytes from among eight.

A table travels as one integer, which holds a row of 16 bytes for each byte of its values in each type.
In a word of nibbles, those of a pair of columns
lie side by side, so each half of the word selects for two pairs.
"""

import numpy as np
import triton
import triton.language as tl

from ..portable import INTERPRETED
from .folded import select

# The first row of each form. FP32 has four, and the 16-bit floats two. STEP has only `spacing`'s exponent.
FP32, FP16, BF16, SIZES, STEP = map(tl.constexpr, (0, 4, 6, 8, 9))


def encode(table: tuple[float, ...]) -> int:
    """The form in which the kernel takes a table. It is 0 if there is none."""
    values = np.array([*table, *[0] * (16 - len(table))], dtype="<f4")
    bits = values.view("<u4")
    forms = [values, values.astype("<f2"), ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")]
    rows = b"".join(form.view("u1").reshape(16, -1).T.tobytes() for form in forms)
    for exponent in range(4) if table else ():
        integers = values * 2**exponent
        sizes, limit = (integers * np.repeat([-1, 1], 8), 128) if len(table) == 16 else (integers + 128, 256)
        if np.isin(sizes, range(limit)).all():
            rows += sizes.astype("u1").tobytes() + bytes([1 + exponent])
            break
    return int.from_bytes(rows, "little")


@triton.constexpr_function
def spacing(table: int) -> float:
    """A power of two that makes the values signed bytes, or 0. Of 16, the negative must come first."""
    exponent = table >> 128 * STEP.value
    return 2.0 ** (1 - exponent) if exponent else 0.0


@triton.constexpr_function
def _bytes(table: int, row: int, first: int) -> int:
    """Eight bytes of a row."""
    return (table >> 128 * row + 8 * first) % 2**64


@triton.jit
def integers(words: tl.tensor, TABLE: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    """The four pairs of each word as 128 + value / `spacing`, in 16 bits each.

    A selector's top bit makes `prmt` give the byte's sign. A table of 16 holds sizes below 128, so each half
    of it gives 0 for the other's codes, and a subtraction joins them.
    """
    pairs, zero = (), tl.zeros_like(words)
    for half in tl.static_range(2):
        if BITS == 3:
            four = _pick(_bytes(TABLE, SIZES, 0), _right(words & 0x77777777, 16 * half))
        else:
            below = _pick(_bytes(TABLE, SIZES, 0), _right(words, 16 * half))
            four = _pick(_bytes(TABLE, SIZES, 8), _right(words ^ 0x88888888, 16 * half)) + 0x80808080 - below
        pairs += (_permute(four, zero, zero + 0x4140), _permute(four, zero, zero + 0x4342))  # type: ignore[assignment]
    return pairs


@triton.jit
def floats(words: tl.tensor, TABLE: tl.constexpr, BITS: tl.constexpr, ROW: tl.constexpr) -> tl.tuple:
    """The four pairs of each word. Each value's 16 bits come from that row of the table and the next."""
    within, pairs, zero = words & 0x77777777, (), tl.zeros_like(words)
    between = select(_right(words, 1), zero + 0x32103210, 0x44444444)  # top bits choose a half of the table
    for half in tl.static_range(2):
        low = _look_up(_right(within, 16 * half), _right(between, 16 * half), TABLE, BITS, ROW)
        high = _look_up(_right(within, 16 * half), _right(between, 16 * half), TABLE, BITS, ROW + 1)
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
def _right(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A shift to the right, as a product. That spares the pipe which `prmt` fills."""
    if INTERPRETED or BITS == 0:
        return words >> BITS
    else:
        factor = tl.full(words.shape, 2 ** (32 - BITS), tl.uint32)
        ASM: tl.constexpr = "mul.hi.u32 $0, $1, $2;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r", [words, factor], tl.uint32, True, 1)


@triton.jit
def _pick(EIGHT: tl.constexpr, selectors: tl.tensor) -> tl.tensor:
    low = _in_a_register(tl.full(selectors.shape, EIGHT % 2**32, tl.uint32))
    return _permute(low, tl.full(selectors.shape, EIGHT // 2**32, tl.uint32), selectors)


@triton.jit
def _in_a_register(constant: tl.tensor) -> tl.tensor:
    """Make it seem to differ by lane. ptxas would keep it in a uniform register, and copy it for each use."""
    if INTERPRETED:
        return constant
    else:
        ASM: tl.constexpr = (
            "{.reg .b32 t; mov.u32 t, %laneid; lop3.b32 t, t, 4, 0x3210, 0xEA; prmt.b32 $0, $1, $1, t;}"
        )
        # Of one tensor Triton would make a scalar, which is neither load nor constant.
        twice = tl.join(constant, constant)
        return tl.split(tl.inline_asm_elementwise(ASM, "=r,r", [twice], tl.uint32, True, 1))[0]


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

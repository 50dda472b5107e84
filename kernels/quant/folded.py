"""Brings folded codes back to words of nibbles, eight codes with each shift and mask.

Experts that differ in width all run the loop of the widest. The bits that one lacks are masked loads, which
give zeros and move no bytes.
"""

import triton
import triton.language as tl

from ..bundles import Block, Packed
from ..portable import INTERPRETED
from .planes import load_fragments


@triton.jit
def span(matrix: Packed, block: Block) -> tl.tuple:
    """Where an expert's bits lie in the pool. Loaded within the K loop, this would halve the loop's depth."""
    if matrix.code != 0 and matrix.spans.kind != 0:
        first = matrix.spans.ptr + tl.cast(block.expert, tl.int64) * matrix.spans.expert
        return tl.load(first), tl.load(first + matrix.spans.col)
    else:
        return 0, 0


@triton.jit
def low_nibbles(
    matrix: Packed, codes: tl.tensor, block: Block, k: tl.tensor, K: tl.constexpr, span: tl.tuple
) -> tl.tensor:
    """The four lowest bits of each code. Those that the format lacks hold anything."""
    words = tl.join(codes, codes >> 2).reshape(codes.shape[0], 128)
    for bit in tl.static_range(2, min(matrix.bits, 4)):
        words = _with_bit(words, matrix, block, k, K, span, bit)
    return words


@triton.jit
def wide_pairs(
    matrix: Packed, low: tl.tensor, block: Block, k: tl.tensor, K: tl.constexpr, span: tl.tuple
) -> tl.tuple:
    """The four pairs of each word of nibbles, with their bits from the fifth on."""
    high = _bit(matrix, block, k, K, span, 4)
    for bit in tl.static_range(5, matrix.bits):
        high = _with_bit(high, matrix, block, k, K, span, bit)
    even, odd = _select(low, high << 4, 0x0F0F0F0F), _select(low >> 4, high, 0x0F0F0F0F)
    MASK: tl.constexpr = 0x10001 * (2**matrix.bits - 1)
    return even & MASK, odd & MASK, (even >> 8) & MASK, (odd >> 8) & MASK


@triton.jit
def _with_bit(
    words: tl.tensor,
    matrix: Packed,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    span: tl.tuple,
    BIT: tl.constexpr,
) -> tl.tensor:
    return _select(words, _bit(matrix, block, k, K, span, BIT), 0x11111111 * (2 ** (BIT % 4) - 1))


@triton.jit
def _bit(
    matrix: Packed, block: Block, k: tl.tensor, K: tl.constexpr, span: tl.tuple, BIT: tl.constexpr
) -> tl.tensor:
    """Words whose nibbles have that bit of each code in its place, among others that mean nothing."""
    if matrix.spans.kind != 0:
        place = span[0] + (BIT - 2)
        folded = load_fragments(
            matrix.high, Block(place, block.row, block.n, block.rows, block.inner),
            k, K, matrix.split_k, 32, place < span[1],
        )  # fmt: skip
    else:
        folded = load_fragments(matrix.high, block, k, K, matrix.split_k, 32)
    TO: tl.constexpr = BIT % 4
    even = tl.join(_shift(folded, TO), _shift(folded, TO - 2))
    return tl.join(even, tl.join(_shift(folded, TO - 1), _shift(folded, TO - 3))).reshape(
        folded.shape[0], 128
    )


@triton.jit
def _shift(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return words << LEFT if LEFT >= 0 else words >> -LEFT


@triton.jit
def _select(ones: tl.tensor, zeros: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Each bit from `ones` where the mask has a one. LLVM would turn this one instruction into two."""
    if INTERPRETED:
        return zeros ^ (ones ^ zeros) & MASK
    else:
        mask = tl.full(ones.shape, MASK, tl.int32)
        ASM: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE4;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [ones, zeros, mask], tl.int32, True, 1)

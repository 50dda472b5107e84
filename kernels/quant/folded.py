"""Brings folded codes back to words of nibbles, eight codes with each shift and mask.

Experts that differ in width share a loop. The bits that one lacks are masked loads, which give zeros and move
no bytes. Only in sliced tiles, where decoding sets the pace, do those of up to four bits have their own.
"""

import triton
import triton.language as tl

from ..bundles import Block, Held, Packed
from ..portable import INTERPRETED
from .lanes import both_sides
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
def is_narrow(matrix: Packed, block: Block) -> tl.tensor:
    """Whether the expert has nothing in the pool beyond its fourth bit."""
    first, end = span(matrix, block)
    return end - first <= 2


@triton.jit
def low_nibbles(
    matrix: Packed, codes: tl.tensor, block: Block, k: tl.tensor, K: tl.constexpr, held: Held
) -> tl.tensor:
    """The four lowest bits of each code. Those that the format lacks hold anything."""
    codes = codes.reshape(codes.shape[0], 8, 2, 4).permute(0, 1, 3, 2)  # g, word, t -> g, t, word
    words = tl.join(codes, codes >> 2).reshape(codes.shape[0], 128)
    for bit in tl.static_range(2, min(matrix.bits, 4)):
        words = _with_bit(words, matrix, block, k, K, held, bit)
    return words


@triton.jit
def wide_pairs(
    matrix: Packed, low: tl.tensor, block: Block, k: tl.tensor, K: tl.constexpr, held: Held
) -> tl.tuple:
    """The four pairs of each word of nibbles, with their bits from the fifth on."""
    high = _bit(matrix, block, k, K, held, 4)
    for bit in tl.static_range(5, matrix.bits):
        high = _with_bit(high, matrix, block, k, K, held, bit)
    even, odd = select(low, high << 4, 0x0F0F0F0F), select(low >> 4, high, 0x0F0F0F0F)
    MASK: tl.constexpr = 0x10001 * (2**matrix.bits - 1)
    return even & MASK, odd & MASK, (even >> 8) & MASK, (odd >> 8) & MASK


@triton.jit
def _with_bit(
    words: tl.tensor,
    matrix: Packed,
    block: Block,
    k: tl.tensor,
    K: tl.constexpr,
    held: Held,
    BIT: tl.constexpr,
) -> tl.tensor:
    return select(words, _bit(matrix, block, k, K, held, BIT), 0x11111111 * (2 ** (BIT % 4) - 1))


@triton.jit
def _bit(
    matrix: Packed, block: Block, k: tl.tensor, K: tl.constexpr, held: Held, BIT: tl.constexpr
) -> tl.tensor:
    """Words whose nibbles have that bit of each code in its place, among others that mean nothing."""
    if matrix.spans.kind != 0:
        place = held.span[0] + (BIT - 2)
        folded = load_fragments(
            matrix.high, Block(place, block.row, block.n, block.rows, block.inner),
            k, K, matrix.split_k, 32, place < held.span[1],
        )  # fmt: skip
    else:
        folded = load_fragments(matrix.high, block, k, K, matrix.split_k, 32)
    TO: tl.constexpr = BIT % 4
    even, odd = both_sides(folded, held.sides, 2, TO), both_sides(folded, held.sides, 2, TO - 1)
    return tl.join(even, odd).reshape(folded.shape[0], 128)


@triton.jit
def select(ones: tl.tensor, zeros: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Each bit from `ones` where the mask has a one. LLVM would turn this one instruction into two."""
    if INTERPRETED:
        return zeros ^ (ones ^ zeros) & MASK
    else:
        mask = tl.full(ones.shape, MASK, ones.dtype)
        ASM: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE4;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [ones, zeros, mask], ones.dtype, True, 1)

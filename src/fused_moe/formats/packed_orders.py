"""The orders of codes and grids on the device, each beside its inverse. `kernels/quant/` reads them.

The tensor cores take an MMA fragment from a warp's registers. Of each 16x16 weights, lane 4g + t holds rows
g + 8h and columns 8a + 2t + e, for h, a and e in (0, 1), with the two values of e in one register. Codes are
stored so that a lane loads just its own, and a mask leaves such a pair in the two halves of a word.
"""

from collections import defaultdict
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

FRAGMENT_ROWS = 16  # rows of a fragment
FRAGMENT_COLS = 64  # its columns, as stored: a lane's nibbles of them fill one 16-byte load
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

# Where the bits of a word's first four e2m1 codes go, so that one rotation and one mask make each a bf16.
_E2M1_PLACES = (0, 1, 2, 9, 4, 5, 6, 13, 10, 11, 12, 19, 14, 7, 8, 15)
_E2M1_MOVES = [(half + bit, (half + to) % 32) for half in (0, 16) for bit, to in enumerate(_E2M1_PLACES)]
# A table is read for four neighbouring nibbles at once, so the two values of e go side by side.
_LUT_MOVES = [(bit, bit % 16 // 4 * 8 + bit // 16 * 4 + bit % 4) for bit in range(32)]
_MOVES = {"e2m1": _E2M1_MOVES, "lut3": _LUT_MOVES, "lut4": _LUT_MOVES}


def to_lanes(fields: Tensor, bits: int) -> Tensor:
    """Fields of 1, 2 or 4 bits, one a byte [..., N, K], as words [..., strips, fragments * 32 * bits].

    The words go by (fragment, g, t, word), and a word's fields, from its lowest, by (e, 16 columns, a, h).
    """
    padded = _pad(fields, FRAGMENT_ROWS, FRAGMENT_COLS)
    strips, fragments = padded.shape[-2] // FRAGMENT_ROWS, padded.shape[-1] // FRAGMENT_COLS
    low, high = padded.reshape(-1, 2, 8 * fragments * FRAGMENT_COLS).unbind(1)
    # With the two values of e in one int16, there is a quarter as much to move.
    pairs = (low | high << bits).view(torch.int16).view(-1, 8, fragments, 8, 4).permute(0, 2, 1, 4, 3)
    first, *others = pairs.reshape(-1, 4 // bits).unbind(-1)
    halves = sum((field << 2 * bits * place for place, field in enumerate(others, 1)), first)
    return _swap_middle_bytes(halves.view(torch.int32)).view(
        *fields.shape[:-2], strips, fragments * 32 * bits
    )


def from_lanes(words: Tensor, bits: int, n: int, k: int) -> Tensor:
    """The inverse of `to_lanes`."""
    strips, fragments = words.shape[-2], words.shape[-1] // (32 * bits)
    halves = _swap_middle_bytes(words.flatten()).view(torch.int16)
    pairs = torch.stack([halves >> shift for shift in range(0, 8, 2 * bits)], -1) if bits < 4 else halves
    both = (
        pairs.view(-1, fragments, 8, 4, 8)
        .permute(0, 2, 1, 4, 3)
        .reshape(-1, 4 * fragments * FRAGMENT_COLS)
        .view(torch.uint8)
    )
    plain = torch.stack((both, both >> bits), 1).bitwise_and_((1 << bits) - 1)
    return plain.view(*words.shape[:-2], strips * FRAGMENT_ROWS, fragments * FRAGMENT_COLS)[..., :n, :k]


def scatter(code: str, words: Tensor) -> Tensor:
    """Words of nibbles, with their bits where this code's decoder wants them."""
    return _move_bits(words, _MOVES[code]) if code in _MOVES else words


def gather(code: str, words: Tensor) -> Tensor:
    """The inverse of `scatter`."""
    return _move_bits(words, [(to, bit) for bit, to in _MOVES[code]]) if code in _MOVES else words


def fold(words: Tensor, first: int, bits: int) -> Tensor:
    """So many `bits` of each nibble, from bit `first`. Those of 4 / bits words share the nibbles of one.

    A shift and a mask thus bring eight of them back to their places. The words go by (fragment, g, word, t),
    so that a lane which takes 32 whole columns finds them side by side.
    """
    fields = (words >> first & 0x11111111 * ((1 << bits) - 1)).unflatten(-1, (-1, 4 // bits)).unbind(-1)
    folded = reduce(torch.bitwise_or, (field << bits * place for place, field in enumerate(fields)))
    return folded.unflatten(-1, (-1, 4, bits)).mT.flatten(-3)


def unfold(words: Tensor, first: int, bits: int) -> Tensor:
    """The inverse of `fold`, with zeros for the other bits."""
    words = words.unflatten(-1, (-1, bits, 4)).mT.flatten(-3)
    fields = torch.stack([words >> shift for shift in range(0, 4, bits)], -1).flatten(-2)
    return fields.bitwise_and_(0x11111111 * ((1 << bits) - 1)).bitwise_left_shift_(first)


def to_strips(values: Tensor, groups: int) -> Tensor:
    """A grid as words [..., strips, 8 * words], each with `groups` values of rows g and g + 8."""
    padded = _pad(values, FRAGMENT_ROWS, groups)
    strips, words = padded.shape[-2] // FRAGMENT_ROWS, padded.shape[-1] // groups
    ordered = padded.reshape(-1, 2, 8, words, groups).permute(0, 3, 2, 4, 1).contiguous()
    return ordered.view(*values.shape[:-2], strips, words * 16 * groups).view(torch.int32)


def from_strips(plane: Tensor, groups: int, n: int, columns: int) -> Tensor:
    """The inverse of `to_strips`."""
    strips, words = plane.shape[-2], plane.shape[-1] // 8
    ordered = plane.contiguous().view(INTEGERS[2 // groups]).view(-1, words, 8, groups, 2)
    plain = ordered.permute(0, 4, 2, 1, 3).reshape(*plane.shape[:-2], strips * FRAGMENT_ROWS, words * groups)
    return plain[..., :n, :columns]


def _pad(matrices: Tensor, rows: int, columns: int) -> Tensor:
    below, right = -matrices.shape[-2] % rows, -matrices.shape[-1] % columns
    return pad(matrices, (0, right, 0, below)) if below or right else matrices


def _swap_middle_bytes(words: Tensor) -> Tensor:
    differ = (words ^ words >> 8) & 0xFF00
    return words ^ differ * 0x101


def _move_bits(words: Tensor, moves: list[tuple[int, int]]) -> Tensor:
    masks: dict[int, int] = defaultdict(int)
    for bit, to in moves:
        masks[to - bit] += -(1 << 31) if to == 31 else 1 << to
    moved = torch.zeros_like(words)
    for shift, mask in masks.items():
        moved |= (words << shift if shift > 0 else words >> -shift) & mask
    return moved

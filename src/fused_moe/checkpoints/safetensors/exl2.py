"""ExLlamaV2's EXL2: reordered columns, in groups that each have a width of their own.

A matrix takes the width of its widest group. A narrower group keeps its codes, and its own zero point.
"""

from itertools import groupby, pairwise
from typing import NamedTuple

import torch

from fused_moe.checkpoints.safetensors.parts import Parts
from fused_moe.checkpoints.safetensors.schemes import Scheme
from fused_moe.checks import require
from fused_moe.core.spec import INTEGERS
from fused_moe.formats.bitstream import fields_of
from fused_moe.formats.plain import WIDTHS, Grid, Quantized

_BLOCK = 32  # groups start at multiples of so many columns, and the rows are padded to such a multiple
_WORD, _SHORT = (torch.int32,), (torch.int16,)


class _Group(NamedTuple):
    bits: int
    word: int  # its first, along the packed axis
    columns: int


def _groups(parts: Parts) -> list[_Group]:
    table, name = parts.flat("group_widths", _SHORT).int() & 0xFFFF, parts.names["group_widths"]
    bits, words = table[::2].tolist(), table[1::2].tolist()
    known = len(bits) == len(words) and words[:1] == [0] and set(bits) <= set(WIDTHS)
    require(known and parts.count == 1, f"{name} must list one matrix's groups, with widths among {WIDTHS}")
    blocks = [(end - start) / width for width, (start, end) in zip(bits, pairwise(words), strict=False)]
    last = parts.k - _BLOCK * sum(blocks)
    whole = all(count > 0 and count.is_integer() for count in blocks) and last > 0
    require(whole, f"{name} does not cut {parts.k} columns into groups of multiples of {_BLOCK}")
    return list(map(_Group, bits, words, [*(_BLOCK * int(count) for count in blocks), int(last)]))


def width(parts: Parts) -> int:
    """That of the matrix's widest group."""
    return max(group.bits for group in _groups(parts))


def exl2(parts: Parts, scheme: Scheme) -> Quantized:
    """Stored transposed, like GPTQ. A scale is the square of a 4-bit code, times a factor of its group."""
    n, groups, padded = parts.n, _groups(parts), -(-parts.n // _BLOCK) * _BLOCK
    parts.transposed = False
    length = groups[-1].word - (-groups[-1].columns * groups[-1].bits // 32)
    words, runs = parts.take("codes", _WORD, length, padded).T[:n], []
    for bits, alike in groupby(groups, lambda group: group.bits):
        run = list(alike)
        columns = sum(group.columns for group in run)
        runs.append(fields_of(words[:, run[0].word :][:, : -(-columns * bits // 32)], bits, columns))
    roots = fields_of(parts.take("scales", _WORD, len(groups), padded // 8), 4, n).T.half() + 1
    # In fp16, as ExLlamaV2 computes it.
    scales = roots.square() * (parts.take("multiplier", (torch.float16,), len(groups)) / 256)
    owners = [place for place, group in enumerate(groups) for _ in range(0, group.columns, _BLOCK)]
    zeros = runs[0].new_tensor([1 << groups[place].bits - 1 for place in owners]).repeat(n, 1)
    places, order = parts.take("places", (*_SHORT, *INTEGERS), parts.k).sort()
    whole = torch.equal(places.long(), torch.arange(parts.k, device=places.device))
    require(whole, f"{parts.names['places']} must name each of the {parts.k} columns once")
    own = max(group.bits for group in groups)
    return Quantized(
        f"uint{max(scheme.widths, default=own)}",
        torch.cat(runs, 1),
        Grid(scales[:, owners], 1, _BLOCK),
        Grid(zeros, 1, _BLOCK),
        order=order.int(),
        widths=(own,) * (len(scheme.widths) > 1),
    )

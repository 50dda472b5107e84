"""ggml's IQ types, as codes that index a table.

IQ4 is stored so. The others pick four or eight weights at a time from a codebook, which no tensor core loop
could look up quickly. But their weights take only 6 or 16 values, so each becomes a code of 3 or 4 bits.
"""

import functools

import torch
from torch import Tensor

from fused_moe.checkpoints.gguf.fields import fields, grid
from fused_moe.formats.plain import Quantized

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# IQ1's weights are -1, 0 or 1, plus an eighth, or in the table's second half less an eighth.
_IQ1 = tuple(level + shift for shift in (0.125, -0.125) for level in (-1, 0, 1, 0))


@functools.cache
def _codebook(kind: str) -> tuple[Tensor, tuple[int, ...]]:
    """Each entry's weights as places among the levels, and those levels."""
    from gguf import quants

    book = getattr(quants, kind)
    book.init_grid()
    entries = torch.from_numpy(book.grid.reshape(book.grid_shape))
    return torch.searchsorted(entries.new_tensor(book.grid_map), entries).byte(), book.grid_map


def _entries(kind: str, indices: Tensor) -> Tensor:
    book = _codebook(kind)[0].to(indices.device)
    return book.index_select(0, indices.flatten().int()).view(len(indices), -1)


def _matrix(codes: Tensor, table: tuple[float, ...], scales: Tensor, outer: Tensor) -> Quantized:
    """`scales` [N, blocks, those of a block] are small integers, and `outer` is each block's fp16."""
    return Quantized(
        "lut3" if len(table) == 8 else "lut4",
        codes,
        grid(scales.byte(), torch.int8, 256 // scales.shape[-1]),
        outer_scales=grid(outer, torch.float16, 256),
        table=table,
    )


def _signed(
    kind: str, indices: Tensor, signs: Tensor, steps: Tensor, outer: Tensor, unit: float
) -> Quantized:
    """Magnitudes from the codebook, a bit of `signs` for each, and scales of 2 * `steps` + 1 units."""
    levels = [level * unit for level in _codebook(kind)[1]]
    levels += [0.0] * (len(levels) % 2)
    codes = _entries(kind, indices).add_(fields(~signs, 1, 1), alpha=len(levels))
    return _matrix(codes, (*(-level for level in levels), *levels), 2 * steps + 1, outer)


def _numbers(data: Tensor, size: int) -> Tensor:
    """Little-endian integers of `size` bytes, as int32."""
    own = data.clone(memory_format=torch.contiguous_format)  # a view might start at an odd byte
    return own.view(torch.int16 if size == 2 else torch.int32).int()


def _cut(numbers: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each number, one after another."""
    shifts = torch.arange(0, bits * count, bits, dtype=numbers.dtype, device=numbers.device)
    return (numbers[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def _with_parity(signs: Tensor) -> Tensor:
    """Of eight signs only seven are stored, since an even number are negative."""
    odd = signs.byte()
    for shift in (4, 2, 1):
        odd = odd ^ odd >> shift
    return signs.byte() | odd << 7


def iq2_xxs(blocks: Tensor) -> Quantized:
    """Indices of 8 bits. A word holds the signs and the scale of 32 weights."""
    outer, rest = blocks.split((2, 64), -1)
    indices, tail = rest.unflatten(-1, (8, 2, 4)).unbind(-2)
    words = _numbers(tail.flatten(-2), 4)
    return _signed("IQ2_XXS", indices, _with_parity(_cut(words, 7, 4)), words >> 28 & 15, outer, 1 / 8)


def iq2_xs(blocks: Tensor) -> Quantized:
    """Indices of 9 bits, each with 7 signs in its word."""
    outer, pairs, steps = blocks.split((2, 64, 8), -1)
    words = _numbers(pairs, 2)
    return _signed("IQ2_XS", words & 511, _with_parity(words >> 9 & 127), _cut(steps, 4, 2), outer, 1 / 8)


def iq2_s(blocks: Tensor) -> Quantized:
    """Indices of 10 bits, and a sign for each weight."""
    outer, low, signs, high, steps = blocks.split((2, 32, 32, 8, 8), -1)
    return _signed("IQ2_S", low | _cut(high, 2, 4).int() << 8, signs, _cut(steps, 4, 2), outer, 1 / 8)


def iq3_xxs(blocks: Tensor) -> Quantized:
    """Indices of 8 bits, with signs and scales as in IQ2_XXS."""
    outer, indices, tail = blocks.split((2, 64, 32), -1)
    words = _numbers(tail, 4)
    return _signed("IQ3_XXS", indices, _with_parity(_cut(words, 7, 4)), words >> 28 & 15, outer, 1 / 4)


def iq3_s(blocks: Tensor) -> Quantized:
    """Indices of 9 bits, and a sign for each weight."""
    outer, low, high, signs, steps = blocks.split((2, 64, 8, 32, 4), -1)
    return _signed("IQ3_S", low | _cut(high, 1, 8).int() << 8, signs, _cut(steps, 4, 2), outer, 1)


def _ternary(indices: Tensor, lowered: Tensor, steps: Tensor, outer: Tensor) -> Quantized:
    """`lowered` marks the runs of weights that are less an eighth."""
    codes = _entries("IQ1_S", indices)
    codes.view(*lowered.shape, -1).add_(lowered.byte()[..., None], alpha=4)
    return _matrix(codes, _IQ1, 2 * steps + 1, outer)


def iq1_s(blocks: Tensor) -> Quantized:
    """Indices of 11 bits, with a scale and a shift for 32 weights."""
    outer, low, tail = blocks.split((2, 32, 16), -1)
    words = _numbers(tail, 2)
    return _ternary(low | _cut(words, 3, 4) << 8, words < 0, words >> 12 & 7, outer)


def iq1_m(blocks: Tensor) -> Quantized:
    """Indices of 11 bits, each with a shift of its own."""
    low, high, tail = blocks.split((32, 16, 8), -1)
    nibbles, tops = _cut(high, 4, 2).int(), tail[..., 1::2] >> 4
    outer = tops[..., ::2] | tops[..., 1::2] << 4  # its fp16 lies in the top nibbles of the scales' words
    return _ternary(low | (nibbles & 7) << 8, nibbles >> 3, _cut(_numbers(tail, 2), 3, 4), outer)


def iq4_nl(blocks: Tensor) -> Quantized:
    """Nibbles, with a scale for 32."""
    scale, nibbles = blocks.split((2, 16), -1)
    return Quantized("lut4", fields(nibbles, 4, 16), grid(scale, torch.float16, 32), table=_IQ4)


def iq4_xs(blocks: Tensor) -> Quantized:
    """Nibbles, with a scale of 6 bits for 32, under one of 16 bits."""
    outer, high, low, nibbles = blocks.split((2, 2, 4, 128), -1)
    return _matrix(fields(nibbles, 4, 16), _IQ4, (_cut(low, 4, 2) | _cut(high, 2, 4) << 4) - 32, outer)

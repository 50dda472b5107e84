"""ggml's tensor types. Each function reads blocks [N, blocks in a row, bytes] into the plain form."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fused_moe.checkpoints.gguf import codebooks
from fused_moe.checkpoints.gguf.fields import fields, grid
from fused_moe.formats.plain import Grid, Quantized


def _joined(nibbles: Tensor, high: Tensor) -> Tensor:
    return nibbles.add_(high, alpha=16)  # in place, since each is a byte for every weight of the matrix


def _q8_0(blocks: Tensor) -> Quantized:
    scale, codes = blocks.split((2, 32), -1)
    return Quantized("int8", codes.flatten(1), grid(scale, torch.float16, 32))


def _q4_0(blocks: Tensor) -> Quantized:
    scale, nibbles = blocks.split((2, 16), -1)
    return Quantized("uint4", fields(nibbles, 4, 16), grid(scale, torch.float16, 32), zeros=8)


def _q5_0(blocks: Tensor) -> Quantized:
    scale, fifth, nibbles = blocks.split((2, 4, 16), -1)
    codes = _joined(fields(nibbles, 4, 16), fields(fifth, 1, 1))
    return Quantized("uint5", codes, grid(scale, torch.float16, 32), zeros=16)


def _with_offset(symmetric: Callable[[Tensor], Quantized]) -> Callable[[Tensor], Quantized]:
    """Q4_1 and Q5_1 are Q4_0 and Q5_0 with an offset after the scale, in place of the zero point."""

    def read(blocks: Tensor) -> Quantized:
        scale, offset, codes = blocks.tensor_split((2, 4), -1)
        mins = Grid(-grid(offset, torch.float16, 32).values, 1, 32)
        return replace(symmetric(torch.cat((scale, codes), -1)), zeros=0, mins=mins)

    return read


def _k_quant(code: str, codes: Tensor, head: Tensor) -> Quantized:
    """Q4_K and Q5_K begin with two halves, then eight scales and eight mins of six bits each."""
    outer_scale, outer_min, scales, mins, nibbles = head.split((2, 2, 4, 4, 4), -1)

    def six_bits(first: Tensor, low: Tensor) -> Grid:
        # The last four keep their high bits above the first four.
        return grid(torch.cat((first & 63, low | first >> 6 << 4), -1), torch.int8, 32)

    return Quantized(
        code,
        codes,
        six_bits(scales, nibbles & 15),
        mins=six_bits(mins, nibbles >> 4),
        outer_scales=grid(outer_scale, torch.float16, 256),
        outer_mins=grid(outer_min, torch.float16, 256),
    )


def _q2_k(blocks: Tensor) -> Quantized:
    both, pairs, outer_scale, outer_min = blocks.split((16, 64, 2, 2), -1)
    return Quantized(
        "uint2",
        fields(pairs, 2, 32),
        grid(both & 15, torch.int8, 16),
        mins=grid(both >> 4, torch.int8, 16),
        outer_scales=grid(outer_scale, torch.float16, 256),
        outer_mins=grid(outer_min, torch.float16, 256),
    )


def _q3_k(blocks: Tensor) -> Quantized:
    third, pairs, low, high, outer_scale = blocks.split((32, 64, 8, 4, 2), -1)
    codes = fields(pairs, 2, 32).add_(fields(third, 1, 32), alpha=4)
    scales = grid(_joined(fields(low, 4, 8), fields(high, 2, 4)) - 32, torch.int8, 16)
    return Quantized("uint3", codes, scales, zeros=4, outer_scales=grid(outer_scale, torch.float16, 256))


def _q4_k(blocks: Tensor) -> Quantized:
    head, nibbles = blocks.split((16, 128), -1)
    return _k_quant("uint4", fields(nibbles, 4, 32), head)


def _q5_k(blocks: Tensor) -> Quantized:
    head, fifth, nibbles = blocks.split((16, 32, 128), -1)
    return _k_quant("uint5", _joined(fields(nibbles, 4, 32), fields(fifth, 1, 32)), head)


def _q6_k(blocks: Tensor) -> Quantized:
    nibbles, high, scales, outer_scale = blocks.split((128, 64, 16, 2), -1)
    codes = _joined(fields(nibbles, 4, 64), fields(high, 2, 32))
    outer = grid(outer_scale, torch.float16, 256)
    return Quantized("uint6", codes, grid(scales, torch.int8, 16), zeros=32, outer_scales=outer)


def _mxfp4(blocks: Tensor) -> Quantized:
    exponent, nibbles = blocks.split((1, 16), -1)
    codes = fields(nibbles, 4, 16)
    if (largest := exponent == 255).any():
        # This is NaN in e8m0, and 2^128 in ggml. Double the codes instead; from 1 up, both overflow.
        doubled = codes & 8 | ((codes & 7) * 2).clamp(max=7)
        codes = doubled.where(largest.flatten(1).repeat_interleave(32, 1), codes)
    return Quantized("e2m1", codes, grid(exponent.clamp(max=254), torch.float8_e8m0fnu, 32))


def _nvfp4(blocks: Tensor) -> Quantized:
    scales, nibbles = blocks.split((4, 32), -1)
    unsigned = (scales & 127).masked_fill_(scales == 127, 0)  # ggml writes no sign, and reads NaN as zero
    return Quantized("e2m1", fields(nibbles, 4, 8), grid(unsigned, torch.float8_e4m3fn, 16))


def _tq2_0(blocks: Tensor) -> Quantized:
    pairs, scale = blocks.split((64, 2), -1)
    return Quantized("uint2", fields(pairs, 2, 32), grid(scale, torch.float16, 256), zeros=1)


def _q1_0(blocks: Tensor) -> Quantized:
    scale, signs = blocks.split((2, 16), -1)
    return Quantized("uint2", fields(signs, 1, 1) * 2, grid(scale, torch.float16, 128), zeros=1)


def _tq1_0(blocks: Tensor) -> Quantized:
    """A byte is a fraction of 256, and its digits in base three are codes."""
    *runs, scale = blocks.split((32, 16, 4, 2), -1)
    shifted = [run * 3**place for run, count in zip(runs, (5, 5, 4), strict=True) for place in range(count)]
    codes = (torch.cat(shifted, -1).short() * 3 >> 8).byte().flatten(1)
    return Quantized("uint2", codes, grid(scale, torch.float16, 256), zeros=1)


@dataclass(frozen=True)
class BlockType:
    """So many values in so many bytes."""

    values: int
    nbytes: int
    read: Callable[[Tensor], Quantized]

    @property
    def sample(self) -> Quantized:
        """One block, which shows the type's code and the widths of its grids."""
        return self.decode(torch.zeros(1, self.nbytes, dtype=torch.uint8, device="cpu"))

    @property
    def spans(self) -> tuple[int, int]:
        """How many values share a scale, and how many an outer one."""
        return self.sample.scales.cols, self.values if self.sample.outer_scales else 1

    def decode(self, rows: Tensor) -> Quantized:
        """The matrix whose rows are these bytes."""
        return self.read(rows.unflatten(-1, (-1, self.nbytes)))


FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, _q8_0),
    "Q4_0": BlockType(32, 18, _q4_0),
    "Q4_1": BlockType(32, 20, _with_offset(_q4_0)),
    "Q5_0": BlockType(32, 22, _q5_0),
    "Q5_1": BlockType(32, 24, _with_offset(_q5_0)),
    "Q2_K": BlockType(256, 84, _q2_k),
    "Q3_K": BlockType(256, 110, _q3_k),
    "Q4_K": BlockType(256, 144, _q4_k),
    "Q5_K": BlockType(256, 176, _q5_k),
    "Q6_K": BlockType(256, 210, _q6_k),
    "MXFP4": BlockType(32, 17, _mxfp4),
    "NVFP4": BlockType(64, 36, _nvfp4),
    "Q1_0": BlockType(128, 18, _q1_0),
    "TQ1_0": BlockType(256, 54, _tq1_0),
    "TQ2_0": BlockType(256, 66, _tq2_0),
    "IQ1_S": BlockType(256, 50, codebooks.iq1_s),
    "IQ1_M": BlockType(256, 56, codebooks.iq1_m),
    "IQ2_XXS": BlockType(256, 66, codebooks.iq2_xxs),
    "IQ2_XS": BlockType(256, 74, codebooks.iq2_xs),
    "IQ2_S": BlockType(256, 82, codebooks.iq2_s),
    "IQ3_XXS": BlockType(256, 98, codebooks.iq3_xxs),
    "IQ3_S": BlockType(256, 110, codebooks.iq3_s),
    "IQ4_NL": BlockType(32, 18, codebooks.iq4_nl),
    "IQ4_XS": BlockType(256, 136, codebooks.iq4_xs),
}

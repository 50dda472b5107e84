"""Rounds matrices to a format, with no calibration data. A format is a function and a row of `FORMATS`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.formats.packed import Packed, blank, format_of
from fused_moe.formats.plain import BITS, Grid, Quantized

_GROUP_SIZES = (128, 64, 32)
# The search tries four ratios of a group's range, so far apart. Clipping buys the rest finer steps.
_CLIP_STEPS = {2: 0.17, 3: 0.1}
_CLIP_STEP = 0.05
# The quantiles of a normal distribution that QLoRA defines, as bitsandbytes rounds them.
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023,
    1.0,
)  # fmt: skip
_NF3 = (-1.0, -0.4786, -0.2171, 0.0, 0.1609, 0.3379, 0.5626, 1.0)  # likewise, for eight codes


def _fp8(matrix: Tensor, search: bool, *, block: int | None) -> Quantized:
    scaled, scales = _normalized(matrix, *((block, block) if block else (1, matrix.shape[-1])), 448)
    return Quantized("e4m3", scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales)


def _int8(matrix: Tensor, search: bool) -> Quantized:
    scaled, scales = _normalized(matrix, 1, matrix.shape[-1], 127)
    return Quantized("int8", scaled.round_().to(torch.int8).view(torch.uint8), scales)


def _normalized(matrix: Tensor, rows: int, cols: int, top: float) -> tuple[Tensor, Grid]:
    """The matrix over the scales that bring each block's largest magnitude to `top`, and those scales."""
    blocks = _blocks(matrix, rows, cols)
    scales = _nonzero(blocks.abs().amax((-3, -1), keepdim=True) / top)
    return _whole((blocks / scales).clamp_(-top, top), matrix), _grid(scales, rows, cols)


def _unsigned(matrix: Tensor, search: bool, *, code: str) -> Quantized:
    cols = next((size for size in _GROUP_SIZES if matrix.shape[-1] % size == 0), _GROUP_SIZES[-1])
    blocks, top = _blocks(matrix, 1, cols), (1 << BITS[code]) - 1
    low, high = blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)
    dtype = torch.float16 if matrix.dtype == torch.float16 else torch.bfloat16

    def candidate(ratio: float) -> tuple[Tensor, Tensor]:
        scales = _nonzero((high * (ratio / top) - low * (ratio / top)).to(dtype)).float()
        return scales, (low * -ratio / scales).round_().clamp_(0, top)

    def rounded(scales: Tensor, zeros: Tensor) -> Tensor:
        return (blocks / scales).round_().add_(zeros).clamp_(0, top)

    def errors(scales: Tensor, zeros: Tensor) -> Tensor:
        return rounded(scales, zeros).sub_(zeros).mul_(scales).sub_(blocks)

    ratios = (round(1 - turn * _CLIP_STEPS.get(BITS[code], _CLIP_STEP), 2) for turn in range(4))
    scales, zeros = _best(map(candidate, ratios), errors) if search else candidate(1)
    codes = _whole(rounded(scales, zeros), matrix).to(torch.uint8)
    return Quantized(code, codes, _grid(scales.to(dtype), 1, cols), _grid(zeros.to(torch.uint8), 1, cols))


def _table(matrix: Tensor, search: bool, *, code: str, table: tuple[float, ...]) -> Quantized:
    """To the nearest value of a sorted table that spans -1 to 1."""
    scaled, scales = _normalized(matrix, 1, 64, 1)
    values = scaled.new_tensor(table)
    codes = torch.bucketize(scaled.contiguous(), (values[1:] + values[:-1]) / 2, out_int32=True)
    return Quantized(code, codes.to(torch.uint8), scales, table=table)


def _mxfp4(matrix: Tensor, search: bool) -> Quantized:
    blocks = _blocks(matrix, 1, 32)
    sizes = blocks.abs()
    # The power of two that puts a block's largest weight from 4 to 8. Above 6 it is clipped.
    exponents = ((_nonzero(sizes.amax(-1, keepdim=True)).view(torch.int32) >> 23) - 2).clamp_(min=1)

    def scaled(exponents: Tensor) -> Tensor:
        return (sizes / (exponents << 23).view(torch.float32)).clamp_(max=6)

    def errors(exponents: Tensor) -> Tensor:
        codes = _nearest_e2m1(scaled(exponents))
        values = torch.maximum(codes / 2, codes - 2).maximum(2 * codes - 8)
        return values.mul_((exponents << 23).view(torch.float32)).sub_(sizes)

    if search:
        (exponents,) = _best([(exponents,), (exponents + 1,)], errors)
    codes = _nearest_e2m1(scaled(exponents)).to(torch.uint8) | blocks.signbit().view(torch.uint8) << 3
    scales = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
    return Quantized("e2m1", _whole(codes, matrix), _grid(scales, 1, 32))


def _nearest_e2m1(sizes: Tensor) -> Tensor:
    """The codes go in steps of 1/2 up to 2, of 1 up to 4, and then of 2."""
    return torch.minimum(2 * sizes, sizes + 2).minimum(sizes / 2 + 4).round_()


def _best(candidates: Iterable[tuple[Tensor, ...]], errors: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    """For each block, the first candidate whose errors have the least norm."""
    fields = list(candidates)
    norms = torch.stack([errors(*each).square_().sum(-1, keepdim=True) for each in fields], -1)
    places = norms.argmin(-1, keepdim=True)
    return tuple(torch.stack(field, -1).gather(-1, places)[..., 0] for field in zip(*fields, strict=True))


def _blocks(matrix: Tensor, rows: int, cols: int) -> Tensor:
    """As fp32 [..., N / rows, rows, K / cols, cols], with zeros to fill the last blocks. It may be a view."""
    below, right = -matrix.shape[-2] % rows, -matrix.shape[-1] % cols
    padded = F.pad(matrix, (0, right, 0, below)) if below or right else matrix
    return padded.float().contiguous().unflatten(-1, (-1, cols)).unflatten(-3, (-1, rows))


def _whole(blocks: Tensor, matrix: Tensor) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : matrix.shape[-2], : matrix.shape[-1]]


def _grid(values: Tensor, rows: int, cols: int) -> Grid:
    return Grid(values[..., 0, :, 0], rows, cols)


def _nonzero(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales == 0, 1)


# Each takes matrices [..., N, K], and whether to search for better scales than those that its extremes give.
FORMATS: dict[str, Callable[[Tensor, bool], Quantized]] = {
    "fp8": functools.partial(_fp8, block=128),
    "fp8-channel": functools.partial(_fp8, block=None),
    "int8": _int8,
    "uint8": functools.partial(_unsigned, code="uint8"),
    "int6": functools.partial(_unsigned, code="uint6"),
    "int5": functools.partial(_unsigned, code="uint5"),
    "int4": functools.partial(_unsigned, code="uint4"),
    "int3": functools.partial(_unsigned, code="uint3"),
    "int2": functools.partial(_unsigned, code="uint2"),
    "mxfp4": _mxfp4,
    "nf4": functools.partial(_table, code="lut4", table=NF4),
    "nf3": functools.partial(_table, code="lut3", table=_NF3),
}
# For each code, the format that stands for it when a shape is tuned or timed.
TYPICAL = {
    "e4m3": "fp8",
    "int8": "int8",
    "uint8": "uint8",
    "uint6": "int6",
    "uint5": "int5",
    "uint4": "int4",
    "uint3": "int3",
    "uint2": "int2",
    "e2m1": "mxfp4",
    "lut4": "nf4",
    "lut3": "nf3",
}


def outline(size: Sequence[int], format: str, dtype: torch.dtype = torch.bfloat16) -> Packed:
    """What rounding makes of matrices [..., N, K], with no memory behind it."""
    *lead, n, k = size
    row = FORMATS[format](torch.zeros(1, k, dtype=dtype, device="cpu"), False)
    return blank(replace(format_of(row), n=n), lead)

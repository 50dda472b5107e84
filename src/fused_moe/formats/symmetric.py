"""Four-bit integers with no zero points, which is the one kind that every server reads in an MoE layer."""

import math

import torch
from torch import Tensor

from fused_moe.formats.plain import Grid, Quantized

_GROUP_SIZES = (128, 64, 32)
# The code that a group's largest magnitude is brought to. Beyond 7 it may be clipped, for finer steps.
_PEAKS = (7.0, 7.7, 8.4, 9.2)


def group_size(*columns: int) -> int:
    """The largest that suits matrices with each of these counts of columns."""
    return next((size for size in _GROUP_SIZES if math.gcd(*columns) % size == 0), _GROUP_SIZES[-1])


def symmetric_int4(matrix: Tensor, search: bool, *, cols: int) -> Quantized:
    """Codes from -8 to 7, and a 16-bit scale for each `cols` weights of a row."""
    k, dtype = matrix.shape[-1], torch.float16 if matrix.dtype == torch.float16 else torch.bfloat16
    groups = torch.nn.functional.pad(matrix.float(), (0, -k % cols)).contiguous().unflatten(-1, (-1, cols))
    largest = groups.abs().amax(-1, keepdim=True)

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-8, 7)

    candidates = torch.stack([largest / peak for peak in _PEAKS[: None if search else 1]]).to(dtype).float()
    candidates.masked_fill_(candidates == 0, 1)
    errors = [rounded(each).mul_(each).sub_(groups).square_().sum(-1, keepdim=True) for each in candidates]
    scales = candidates.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
    codes = rounded(scales).add_(8).flatten(-2)[..., :k].to(torch.uint8)
    return Quantized("uint4", codes, Grid(scales[..., 0].to(dtype), 1, cols), 8)

"""The two things that ggml's blocks [N, blocks in a row, bytes] hold: narrow fields, and scales."""

import torch
from torch import Tensor

from fused_moe.formats.plain import Grid


def fields(data: Tensor, bits: int, run: int) -> Tensor:
    """One field a byte. Each `run` of bytes gives all its lowest fields, then all the next ones."""
    runs = data.unflatten(-1, (-1, 1, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (runs >> shifts).bitwise_and_((1 << bits) - 1).flatten(1)


def grid(data: Tensor, dtype: torch.dtype, cols: int) -> Grid:
    """These bytes as a value for every `cols` columns of a row."""
    return Grid(data.clone(memory_format=torch.contiguous_format).view(dtype).flatten(1), 1, cols)

"""Gate and up as views of one tensor."""

from typing import Any

import torch
from torch import Tensor


def split(both: Tensor, interleaved: bool, dim: int = 1) -> tuple[Tensor, ...]:
    """Gate and up: the halves of `both` along `dim`, or its even and odd places along the second axis."""
    if (
        both.requires_grad
        and torch.is_grad_enabled()
        and both.ndim == 3
        and not torch.compiler.is_compiling()
    ):
        return _Split.apply(both, interleaved)
    return (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, dim)


class _Split(torch.autograd.Function):
    """`split`, whose backward pass copies nothing if the two gradients already lie in one tensor."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
        ctx.interleaved = interleaved
        return split(both, interleaved)

    @staticmethod
    def backward(ctx: Any, gate: Tensor, up: Tensor) -> tuple[Tensor, None]:
        rows = slice(0, None, 2) if ctx.interleaved else slice(gate.shape[1])
        if type(gate) is Tensor and (joined := join(gate, up)) and joined[1] == rows:
            return joined[0], None
        return torch.stack((gate, up), 1 + ctx.interleaved).flatten(1, 2), None


def rows_apart(gate: Tensor, up: Tensor) -> int:
    """How many rows up starts after gate, where both are cut from one tensor; otherwise 0."""
    if not _alike(gate, up) or up.stride(2) != 1 or not up.stride(1):
        return 0
    rows, rest = divmod(int(up.storage_offset() - gate.storage_offset()), up.stride(1))
    return rows if not rest and up.shape[1] <= rows < 1 << 30 else 0  # the kernel counts rows in 32 bits


def _alike(gate: Tensor, up: Tensor) -> bool:
    return gate.stride() == up.stride() and gate.untyped_storage() is up.untyped_storage()


def join(gate: Tensor, up: Tensor) -> tuple[Tensor, slice, slice] | None:
    """The [E, 2I, H] tensor that gate and up were cut from, if there is one, and the rows of each in it."""
    if not _alike(gate, up):
        return None
    (experts, width, hidden), (across, step, along) = up.shape, up.stride()
    gap = int(up.storage_offset() - gate.storage_offset())
    if abs(gap) == width * step:
        first, second = slice(width), slice(width, None)
    elif 2 * abs(gap) == step:
        first, second, step = slice(0, None, 2), slice(1, None, 2), step // 2
    else:
        return None
    both = (gate if gap > 0 else up).as_strided((experts, 2 * width, hidden), (across, step, along))
    return (both, first, second) if gap > 0 else (both, second, first)

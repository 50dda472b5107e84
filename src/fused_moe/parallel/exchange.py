"""Moves rows between ranks, and their gradients back. `spread` and `collect` are each other's transpose."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fused_moe.checks import require

Group = dist.ProcessGroup | None
Move = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_ROW_ALIGNMENT = 32  # bytes: Triton vectorises loads of rows that lie a multiple of 16 elements apart


@dataclass(frozen=True)
class Traffic:
    """One call's rows, by rank. The entry of the rank itself never leaves the device."""

    sent: tuple[int, ...]
    received: tuple[int, ...]
    bytes_out: int  # of a row on its way to the experts
    bytes_back: int  # of its result


def swap(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: Group) -> Tensor:
    """Give the next `sent[rank]` rows to each rank, and return theirs in the order of the ranks."""
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), list(received), list(sent), group=group)
    return arrived


def row_bytes(tensors: Sequence[Tensor]) -> int:
    """Of one row of these matrices as `as_one` sends it, with its padding."""
    size = sum(map(_width, tensors))
    return size + -size % _ROW_ALIGNMENT


def _width(tensor: Tensor) -> int:
    size = tensor.shape[1] * tensor.itemsize
    return size + -size % 4


def as_bytes(tensor: Tensor) -> Tensor:
    """Its bytes, as a view if possible. `contiguous` would leave one element with any stride."""
    flat = tensor.flatten()
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def as_one(tensors: Sequence[Tensor], move: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
    """Move matrices of any types side by side, so that they take one collective. The results are views."""
    if len(tensors) == 1:
        return [move(tensors[0])]
    parts, spans, end = [], [], 0
    for tensor in tensors:
        size = tensor.shape[1] * tensor.itemsize
        data = as_bytes(tensor).view(len(tensor), size)
        parts.append(F.pad(data, (0, -size % 4)) if size % 4 else data)
        spans.append(slice(end, end + size))
        end += _width(tensor)
    parts.append(parts[0].new_empty(len(parts[0]), -end % _ROW_ALIGNMENT))
    moved = move(torch.cat(parts, 1))
    return [moved[:, span].view(tensor.dtype) for tensor, span in zip(tensors, spans, strict=True)]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, move: Move, transpose: Move, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transpose, ctx.floats = transpose, [tensor.is_floating_point() for tensor in tensors]
        return tuple(move(tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        moved = iter(ctx.transpose([each for each, real in zip(gradients, ctx.floats, strict=True) if real]))
        return None, None, *(next(moved) if real else None for real in ctx.floats)


def _trains(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def linear(move: Move, transpose: Move, *tensors: Tensor) -> Sequence[Tensor]:
    """`move(tensors)`. In the backward pass `transpose` gets a gradient for every result that is a float."""
    if _trains(tensors):
        return _Linear.apply(move, transpose, *tensors)
    return move(tensors)


class Exchange(ABC):
    """The trip of one call's tokens, each a row of every matrix."""

    group: Group
    sent: Sequence[int]
    received: Sequence[int]

    def spread(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Send each token's rows out, and return those that came here."""
        return linear(self._spread, self._collect, *tensors)

    def collect(self, results: Tensor) -> Tensor:
        """Send home a row for each that came here, and return each token's sum, taken in fp32."""
        return linear(self._collect, self._spread, results)[0]

    def _spread(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return as_one(tensors, lambda rows: swap(self._copy(rows), self.sent, self.received, self.group))

    def _collect(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        returned = as_one(tensors, lambda rows: swap(rows, self.received, self.sent, self.group))
        with torch.autocast(tensors[0].device.type, enabled=False):
            return [self._add(rows) for rows in returned]

    @abstractmethod
    def _copy(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def _add(self, rows: Tensor) -> Tensor: ...


class Fixed(Exchange):
    """Every rank sends every rank `size` rows: its tokens, then padding. So no routing can overflow it."""

    def __init__(self, tokens: int, size: int, group: Group, ordered: bool = False) -> None:
        """`ordered` adds the ranks' results one by one. The order of torch's own sum follows the sizes."""
        self.group, self.tokens, self.size, self.ordered = group, tokens, size, ordered
        self.sent = self.received = [size] * dist.get_world_size(group)

    def _copy(self, rows: Tensor) -> Tensor:
        if self.tokens < self.size:  # as bytes, integers become -1: no expert
            rows = F.pad(rows, (0, 0, 0, self.size - self.tokens), value=255 * (rows.dtype == torch.uint8))
        return rows.expand(len(self.sent), -1, -1).flatten(0, 1)

    def _add(self, rows: Tensor) -> Tensor:
        parts = rows.unflatten(0, (len(self.sent), self.size))[:, : self.tokens]
        return functools.reduce(torch.add, parts.float()).to(rows.dtype) if self.ordered else parts.sum(0)


class Exact(Exchange):
    """A token goes once to each rank that it names. The ranks first swap counts, which the host waits for."""

    def __init__(self, ranks: Tensor, tensors: Sequence[Tensor], group: Group) -> None:
        """`ranks` is [T, k], with -1 for none. `tensors` are those to be spread."""
        self.group, world = group, dist.get_world_size(group)
        # -1 marks a last row, which is left off.
        goes = ranks.new_zeros(world + 1, len(ranks), dtype=torch.bool).scatter_(
            0, ranks.T % (world + 1), True
        )
        goes = goes[:world]
        header = ranks.new_empty(world, 3).fill_(row_bytes(tensors))
        header[:, 1].fill_(_trains(tensors))
        torch.sum(goes, 1, out=header[:, 2])
        ours, theirs = torch.stack((header, _swap_headers(header, group))).mT.tolist()
        sizes, self.sent, self.received = theirs[0], ours[2], theirs[2]
        if 0 in sizes:
            raise RuntimeError(f"rank {sizes.index(0)} refused its input to this call; see its error")
        require(len(set(sizes)) == 1, f"the ranks differ in their types: their rows have {sizes} bytes")
        self.needs_gradient = any(theirs[1])
        self.tokens = goes.nonzero_static(size=sum(self.sent))[:, 1]
        self.by_token = self.tokens.argsort(stable=True)
        self.bounds = F.pad(goes.sum(0).cumsum(0), (1, 0))

    @staticmethod
    def refuse(device: torch.device, group: Group) -> None:
        """In place of an exchange: makes the other ranks raise, where they would wait for this one."""
        _swap_headers(torch.zeros(dist.get_world_size(group), 3, dtype=torch.int64, device=device), group)

    def spread(self, *tensors: Tensor) -> Sequence[Tensor]:
        # One rank's backward pass needs every other's, even if that one has no use for the result.
        if self.needs_gradient and not _trains(tensors):
            tensors = (tensors[0].clone().requires_grad_(), *tensors[1:])
        return super().spread(*tensors)

    def _copy(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.tokens)

    def _add(self, rows: Tensor) -> Tensor:
        # Unlike index_add_, this adds in a fixed order and rounds once.
        return F.embedding_bag(self.by_token, rows, self.bounds, mode="sum", include_last_offset=True)


def _swap_headers(header: Tensor, group: Group) -> Tensor:
    ones = [1] * len(header)
    return swap(header, ones, ones, group)


def sum_gradients(tensors: dict[str, Tensor], group: Group) -> dict[str, Tensor]:
    """Tensors that are equal on every rank, such that each rank gets the sum of all ranks' gradients."""

    def add(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        flat = torch.cat([gradient.flatten().float() for gradient in gradients])
        dist.all_reduce(flat, group=group)
        parts = flat.split([gradient.numel() for gradient in gradients])
        return [part.view(each.shape).to(each.dtype) for part, each in zip(parts, gradients, strict=True)]

    return in_backward(add, tensors)


def in_backward(change: Move, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, but `change` is applied to their gradients."""
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    return tensors | dict(zip(trained, linear(tuple, change, *trained.values()), strict=True))

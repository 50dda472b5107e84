"""(Token, choice) pairs sorted into one run of rows for each expert, and the products over those runs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe import reference
from fused_moe.formats.packed import Packed, unpack

ALIGNMENT = 8  # the bf16 elements in the 16 bytes that the grouped matmul steps by
_MAX_GROUPS = 1023
_CPU_ROWS = 256  # of a batch: enough to share each elementwise call, and few enough to stay in cache


class Runs(ABC):
    slots: Tensor  # each row's place among the pairs
    experts: Tensor  # of each row
    tokens: Tensor

    def read(self, matrices: Tensor | Packed, dtype: torch.dtype) -> Tensor:
        """The stack [E, N, K] in the form that `times` takes."""
        assert isinstance(matrices, Tensor)
        return matrices

    def from_tokens(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.tokens)

    @abstractmethod
    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row [K] times its expert's matrix [K, N]."""

    @abstractmethod
    def outer(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        """Each expert's `left.T @ right`, as a stack. `total` is the result of the earlier batches."""

    @abstractmethod
    def to_tokens(self, rows: Tensor, total: Tensor) -> None:
        """Add each row to its token's row of `total`."""

    def to_slots(self, values: Tensor, total: Tensor) -> None:
        """Put each row's value in its pair's place of `total` [T, k]."""
        total.view(-1).index_copy_(0, self.slots, values.flatten().to(total.dtype))


class Listed(Runs):
    """The rows of a few experts, counted on the host: one `mm` for each."""

    def __init__(self, batch: reference.Batch, top_k: int, count: int, idle: list[int]) -> None:
        self.slots, self.experts, self.tokens = batch.slots, batch.experts, batch.slots // top_k
        self._counts, self._count, self._idle = batch.counts, count, idle

    def read(self, matrices: Tensor | Packed, dtype: torch.dtype) -> Tensor:
        if isinstance(matrices, Tensor):
            return matrices
        (expert,) = self._counts
        return unpack(matrices[expert]).dequantize().to(dtype).expand(matrices.shape)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        result = rows.new_empty(len(rows), matrices.shape[2])
        for expert, source, target in self._each(rows, result):
            torch.mm(source, matrices[expert], out=target)
        return result

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        if total is None:
            total = left.new_empty(self._count, left.shape[1], right.shape[1])
            total[self._idle] = 0
        for expert, one, other in self._each(left, right):
            torch.mm(one.T, other, out=total[expert])
        return total

    def to_tokens(self, rows: Tensor, total: Tensor) -> None:
        reference.add_rows(total, self.tokens, rows.to(total.dtype))

    def _each(self, first: Tensor, second: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        sizes = list(self._counts.values())
        return zip(self._counts, first.split_with_sizes(sizes), second.split_with_sizes(sizes), strict=True)


class Grouped(Runs):
    """Every row at once, counted on the device, so that the host never waits.

    The empty pairs come last. The grouped matmul leaves their rows uninitialised, so no sum may read them.
    """

    def __init__(self, ids: Tensor, count: int, holes: bool) -> None:
        self._holes = ids < 0 if holes else None
        keys = ids.to(torch.int16).flatten()  # narrow keys halve the passes of a radix sort
        keys, self.slots = (keys.masked_fill(keys < 0, count) if holes else keys).sort(stable=True)
        self.experts, self.tokens = keys.int().clamp_(max=count - 1), self.slots // ids.shape[1]
        every = torch.arange(count, dtype=keys.dtype, device=keys.device)
        self._ends = torch.searchsorted(keys, every, right=True, out_int32=True)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return F.grouped_mm(rows, matrices, offs=self._ends)

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        total = F.grouped_mm(left.T, right, offs=self._ends)
        if _generation(total.device) != 9:  # only Hopper's kernel is known to zero an expert with no rows
            idle = self._ends.diff(prepend=self._ends.new_zeros(1)) == 0
            total.masked_fill_(idle[:, None, None], 0)
        return total

    def to_tokens(self, rows: Tensor, total: Tensor) -> None:
        places = torch.empty_like(self.slots)
        places[self.slots] = torch.arange(len(places), device=places.device)
        rows = rows.index_select(0, places).unflatten(0, (len(total), -1))
        if self._holes is not None:
            rows.masked_fill_(self._holes[..., None], 0)
        total += rows.sum(1)

    def to_slots(self, values: Tensor, total: Tensor) -> None:
        super().to_slots(values, total)
        if self._holes is not None:
            total.masked_fill_(self._holes, 0)


class Whole(Runs):
    """One expert that has every token, such as the shared one."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        self.slots = torch.arange(tokens, device=device)

    def from_tokens(self, values: Tensor) -> Tensor:
        return values

    def read(self, matrices: Tensor | Packed, dtype: torch.dtype) -> Tensor:
        return matrices if isinstance(matrices, Tensor) else unpack(matrices).dequantize().to(dtype)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return rows @ matrices

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        return left.T @ right

    def to_tokens(self, rows: Tensor, total: Tensor) -> None:
        total += rows


def sort_pairs(ids: Tensor, count: int, matrices: Sequence[Tensor | Packed], holes: bool) -> Sequence[Runs]:
    """The pairs of ids [T, k], in batches that share no expert. With `holes`, an id may be -1."""
    if count <= _MAX_GROUPS and all(map(_can_group, matrices)):
        return [Grouped(ids, count, holes)]
    if any(isinstance(matrix, Packed) for matrix in matrices):
        rows = 1  # so that only one expert is decoded at a time
    else:
        rows = _CPU_ROWS if ids.is_cpu else ids.numel()
    batches = list(reference.batches(ids, ids, rows))
    idle = sorted(set(range(count)).difference(*(batch.counts for batch in batches)))
    return [Listed(batch, ids.shape[1], count, idle) for batch in batches]


def _can_group(matrices: Tensor | Packed) -> bool:
    """Whether torch has a kernel for these. Its fallback is a loop like `Listed`'s, but takes fewer sizes."""
    if isinstance(matrices, Packed) or matrices.dtype != torch.bfloat16:
        return False
    across, (unit, step) = matrices.stride(0), sorted(matrices.stride()[1:])
    numbers = (*matrices.shape[1:], across, step, matrices.data_ptr() // 2)
    apart = across > 0 and step >= matrices.shape[1 if matrices.stride(1) == 1 else 2]
    aligned = unit == 1 and not any(number % ALIGNMENT for number in numbers)
    return apart and aligned and _generation(matrices.device) in (9, 10)


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0

"""(Token, choice) pairs sorted into one run of rows for each expert, and the products over those runs."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.spec import Spec
from fused_moe.formats.packed import Packed, unpack
from fused_moe.reference import layer as reference

ALIGNMENT = 8  # the bf16 elements in the 16 bytes that the grouped matmul steps by
_MAX_GROUPS = 1023
_CPU_ROWS = 256  # of a batch: enough to share each elementwise call, and few enough to stay in cache
_DECODED_ELEMENTS = 1 << 31  # of the largest quantised layer that is decoded whole for the grouped matmul
_DECODING_ELEMENTS = 1 << 26  # decoded at once, in fp32


class Runs(ABC):
    pairs: tuple[int, ...]  # T and k
    slots: Tensor  # each row's place among the pairs
    tokens: Tensor

    @property
    def experts(self) -> Tensor:
        """Of each row."""
        raise NotImplementedError

    def read(self, matrices: Tensor | Packed, dtype: torch.dtype) -> Tensor:
        """The stack [E, N, K] in the form that `times` takes."""
        return matrices if isinstance(matrices, Tensor) else self._decode(matrices, dtype)

    @abstractmethod
    def _decode(self, matrices: Packed, dtype: torch.dtype) -> Tensor: ...

    def from_tokens(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.tokens)

    @abstractmethod
    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row [K] times its expert's matrix [K, N]."""

    @abstractmethod
    def outer(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        """Each expert's `left.T @ right`, as a stack. `total` is the result of the earlier batches."""

    @abstractmethod
    def to_tokens(self, rows: Tensor, total: Tensor | None) -> Tensor:
        """The sum of each token's rows, added to `total`."""

    def to_slots(self, values: Tensor, total: Tensor | None) -> Tensor:
        """Each row's value in its pair's place of `total` [T, k]."""
        total = values.new_zeros(self.pairs) if total is None else total
        total.view(-1).index_copy_(0, self.slots, values)
        return total


class Listed(Runs):
    """The rows of a few experts, counted on the host: one `mm` for each."""

    def __init__(self, batch: reference.Batch, pairs: tuple[int, ...], count: int, idle: list[int]) -> None:
        self.pairs, self.slots, self.tokens = pairs, batch.slots, batch.slots // pairs[1]
        self._experts, self._counts, self._count, self._idle = batch.experts, batch.counts, count, idle

    @property
    def experts(self) -> Tensor:
        return self._experts

    def _decode(self, matrices: Packed, dtype: torch.dtype) -> Tensor:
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

    def to_tokens(self, rows: Tensor, total: Tensor | None) -> Tensor:
        if total is None:
            total = rows.new_zeros(self.pairs[0], rows.shape[1], dtype=torch.float32)
        reference.add_rows(total, self.tokens, rows.float())
        return total

    def _each(self, first: Tensor, second: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        sizes = list(self._counts.values())
        return zip(self._counts, first.split_with_sizes(sizes), second.split_with_sizes(sizes), strict=True)


class Grouped(Runs):
    """Every row at once, counted on the device, so that the host never waits.

    The empty pairs come last. The grouped matmul leaves their rows uninitialised, so no sum may read them.
    """

    def __init__(self, ids: Tensor, count: int, holes: bool) -> None:
        self.pairs, self._holes = ids.shape, ids < 0 if holes else None
        keys = ids.to(torch.int16).flatten()  # narrow keys halve the passes of a radix sort
        self._keys, self.slots = (keys.masked_fill(keys < 0, count) if holes else keys).sort(stable=True)
        self.tokens = self.slots // ids.shape[1]
        every = torch.arange(count, dtype=keys.dtype, device=keys.device)
        self._ends = torch.searchsorted(self._keys, every, right=True, out_int32=True)

    @functools.cached_property
    def experts(self) -> Tensor:
        return self._keys.int().clamp_(max=len(self._ends) - 1)

    def _decode(self, matrices: Packed, dtype: torch.dtype) -> Tensor:
        whole = self.slots.new_empty(matrices.shape, dtype=dtype)
        step = max(1, _DECODING_ELEMENTS // matrices.shape[1:].numel())
        for start in range(0, len(whole), step):
            whole[start : start + step] = unpack(matrices[start : start + step]).dequantize()
        return whole

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return F.grouped_mm(rows, matrices, offs=self._ends)

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        total = F.grouped_mm(left.T, right, offs=self._ends)
        if _generation(total.device) != 9:  # only Hopper's kernel is known to zero an expert with no rows
            idle = self._ends.diff(prepend=self._ends.new_zeros(1)) == 0
            total.masked_fill_(idle[:, None, None], 0)
        return total

    def to_tokens(self, rows: Tensor, total: Tensor | None) -> Tensor:
        words = rows.view(torch.int64)  # the copy has a thread for each element
        rows = torch.empty_like(words).index_copy_(0, self.slots, words).view(rows.dtype)
        rows = rows.unflatten(0, self.pairs)
        return (rows if self._holes is None else rows.masked_fill_(self._holes[..., None], 0)).sum(1)

    def to_slots(self, values: Tensor, total: Tensor | None) -> Tensor:
        total = super().to_slots(values, total)
        return total if self._holes is None else total.masked_fill_(self._holes, 0)


class Whole(Runs):
    """One expert that has every token, such as the shared one."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        self.pairs, self.slots = (tokens, 1), torch.arange(tokens, device=device)

    def from_tokens(self, values: Tensor) -> Tensor:
        return values

    def _decode(self, matrices: Packed, dtype: torch.dtype) -> Tensor:
        return unpack(matrices).dequantize().to(dtype)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return rows @ matrices

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        return left.T @ right

    def to_tokens(self, rows: Tensor, total: Tensor | None) -> Tensor:
        return rows if total is None else total.add_(rows)


def sort_pairs(spec: Spec, ids: Tensor, matrices: Sequence[Tensor | Packed]) -> Sequence[Runs]:
    """The pairs of ids [T, k], in batches that share no expert. An id of -1 is an empty pair."""
    count = spec.shape.experts
    # Where torch has no kernel, its grouped matmul is a loop like `Listed`'s that takes fewer sizes.
    has_kernel = spec.dtype == torch.bfloat16 and count <= _MAX_GROUPS and _generation(ids.device) in (9, 10)
    decoded = sum(math.prod(matrix.shape) for matrix in matrices if isinstance(matrix, Packed))
    if has_kernel and decoded <= _DECODED_ELEMENTS and all(map(_is_aligned, matrices)):
        return [Grouped(ids, count, spec.has_holes)]
    rows = _CPU_ROWS if ids.is_cpu else ids.numel()
    batches = list(reference.batches(ids, ids, 1 if decoded else rows))  # decode one expert at a time
    idle = sorted(set(range(count)).difference(*(batch.counts for batch in batches)))
    return [Listed(batch, ids.shape, count, idle) for batch in batches]


def _is_aligned(matrices: Tensor | Packed) -> bool:
    if isinstance(matrices, Packed):
        return not any(size % ALIGNMENT for size in matrices.shape[1:])
    across, (unit, step) = matrices.stride(0), sorted(matrices.stride()[1:])
    numbers = (*matrices.shape[1:], across, step, matrices.data_ptr() // 2)
    apart = across > 0 and step >= matrices.shape[1 if matrices.stride(1) == 1 else 2]
    return apart and unit == 1 and not any(number % ALIGNMENT for number in numbers)


@functools.cache
def _generation(device: torch.device) -> int:
    nvidia = device.type == "cuda" and torch.version.hip is None  # an MI300 reports 9, as Hopper does
    return torch.cuda.get_device_capability(device)[0] if nvidia else 0

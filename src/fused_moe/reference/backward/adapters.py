"""One matrix's adapters on one batch of rows. The slots stand side by side as one wide, masked adapter."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.spec import FACTORS, Tensors
from fused_moe.reference.backward.runs import ALIGNMENT, Runs
from fused_moe.reference.backward.tape import Named
from fused_moe.reference.layer import slot_mask


class Wide(NamedTuple):
    a: Tensor  # [..., slots * rank, inputs], padded for the grouped matmul
    b: Tensor  # [..., outputs, slots * rank]
    scales: Tensor
    rank: int

    @classmethod
    def of(cls, tensors: Tensors, name: str, dtype: torch.dtype) -> "Wide":
        a, b, scales = (tensors[key] for key in FACTORS[name])
        if "adapters" not in tensors:  # no token uses another slot
            a, b, scales = a[..., :1, :, :], b[..., :1, :, :], scales[:1]
        rank, more = a.shape[-2], -a.shape[-2] % ALIGNMENT
        a, b = a.to(dtype), b.to(dtype)
        if more:
            a, b = F.pad(a, (0, 0, 0, more)), F.pad(b, (0, more))
        return cls(
            a.flatten(-3, -2).contiguous(), b.movedim(-3, -2).flatten(-2).contiguous(), scales, rank + more
        )


class Adapter:
    def __init__(self, name: str, wide: Wide, runs: Runs, slots: Tensor | None) -> None:
        self._names, self._wide, self._runs = FACTORS[name], wide, runs
        mask = slot_mask(None if slots is None else runs.from_tokens(slots), wide.scales)
        self._mask = mask[..., None]

    def forward(self, rows: Tensor) -> Tensor:
        return self._runs.times(self._narrow(rows, self._wide.a.mT), self._wide.b.mT)

    def to_rows(self, gradient: Tensor) -> Tensor:
        return self._runs.times(self._narrow(gradient, self._wide.b), self._wide.a)

    def to_parameters(self, gradient: Tensor, rows: Tensor, found: Named) -> None:
        """Add to the gradients of the wide factors."""
        a, b, _ = self._names
        found[a] = self._runs.outer(self._narrow(gradient, self._wide.b), rows, found.get(a))
        found[b] = self._runs.outer(gradient, self._narrow(rows, self._wide.a.mT), found.get(b))

    def _narrow(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """The scaled product with a factor, in each row's own slot."""
        low = self._runs.times(rows, matrices).unflatten(1, (-1, self._wide.rank))
        return (low * self._wide.scales[:, None]).where(self._mask, 0).to(low.dtype).flatten(1)


def by_slot(tensors: Tensors, name: str, wide: Wide, found: Named) -> Named:
    """The gradients of a matrix's wide factors, in the shapes and types of its own."""
    (a, b, scales), rank = FACTORS[name], tensors[FACTORS[name][0]].shape[-2]
    if a not in found:
        return {}
    slots, unused = (-1, wide.rank), len(tensors[scales]) - len(wide.scales)
    used = {
        a: found[a].unflatten(-2, slots)[..., :rank, :].to(tensors[a].dtype),
        b: found[b].unflatten(-1, slots)[..., :rank].movedim(-2, -3).to(tensors[b].dtype),
    }
    if "adapters" in tensors:  # another slot's overflow would leave NaN, as zero times infinity
        present = slot_mask(tensors["adapters"], wide.scales).any(0)[:, None, None]
        used = {key: each.where(present, 0) for key, each in used.items()}
    return {key: F.pad(each, (0, 0, 0, 0, 0, unused)) for key, each in used.items()} if unused else used

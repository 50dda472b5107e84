"""The torch twins of the routing controls. None of them waits for the device."""

import torch
from torch import Tensor

from fused_moe.core.spec import Spec, Tensors, principal


def weighed(spec: Spec, ids: Tensor) -> Tensor:
    """The pairs that have a weight: those that are not empty, and not a null expert's."""
    return (ids >= 0) & (ids < spec.routed - spec.options.null_experts)


def prune(spec: Spec, ids: Tensor, weights: Tensor, protect: Tensor | None) -> Tensor:
    """`ids`, with `-2 - id` for each real expert whose weight is too far below its token's best."""
    sizes = weights.abs().where(weighed(spec, ids), 0)
    weak = sizes < sizes.amax(-1, keepdim=True) * spec.options.prune_below
    weak &= (ids >= 0) & (ids < spec.real)
    return torch.where(weak if protect is None else weak & ~protect, -2 - ids, ids)


def unpruned(ids: Tensor) -> Tensor:
    return torch.where(ids < 0, -2 - ids, ids)


def identity_weights(spec: Spec, ids: Tensor, weights: Tensor) -> Tensor:
    """[..., 1]: each token's total for identity experts."""
    return weights.where(weighed(spec, ids) & (ids >= spec.real), 0).sum(-1, keepdim=True)


class Room:
    """What is left of each expert's capacity, as a call's tokens go by."""

    def __init__(self, left: Tensor) -> None:
        self._left = left  # one more entry takes the pairs that need no room

    def overflow(self, ids: Tensor) -> Tensor:
        """Which pairs of the next tokens find no room. An id that is no expert's needs none."""
        experts = len(self._left) - 1
        known = (ids >= 0) & (ids < experts)
        keys, order = ids.long().where(known, experts).flatten().sort(stable=True)
        ranks = torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)
        over = torch.empty_like(keys, dtype=torch.bool).scatter_(0, order, ranks >= self._left[keys])
        self._left = self._left.index_add(0, keys, torch.ones_like(keys), alpha=-1)
        return over.view(ids.shape) & known

    @property
    def dropped(self) -> Tensor:
        return -self._left[:-1].clamp(max=0).sum(dtype=torch.int32)


def room_for(spec: Spec, tensors: Tensors, experts: int) -> Room | None:
    """The room of so many experts in a call with these inputs, if it has a limit."""
    if not (share := spec.capacity):
        return None
    first = principal(tensors)
    tokens = first.shape[:-1].numel()
    live = tensors["valid"].view(()).long().clamp(0, tokens) if "valid" in tensors else tokens
    limit = -(-live * share.numerator // share.denominator)
    return Room(first.new_zeros(experts + 1, dtype=torch.int64) + limit)

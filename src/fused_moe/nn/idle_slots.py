"""Keeps optimisers from moving the slots that no token used.

One parameter holds all of a matrix's slots, so weight decay and momentum reach them all. Only the device
knows which slots a batch used. So hooks around each optimiser's step put back those that had no gradient.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fused_moe.checks import require
from fused_moe.core.roles import FACTORS
from fused_moe.core.spec import is_reduced

_SLOTS = -3  # their axis in a factor


class _Kept:
    """One matrix's factors as they were before a step."""

    def __init__(self, factors: list[Tensor]) -> None:
        self._factors, self._before = factors, [factor.detach().clone() for factor in factors]
        self.find_used()

    def find_used(self) -> None:
        """A and B count together, because A has no gradient while B is zero."""
        used = [_nonzero_slots(factor.grad) for factor in self._factors if factor.grad is not None]
        self._used = functools.reduce(torch.logical_or, used) if used else None

    @torch.no_grad()
    def restore_idle(self) -> None:
        if self._used is not None:
            for factor, before in zip(self._factors, self._before, strict=True):
                factor.copy_(factor.where(self._used[:, None, None], before))


_layers: WeakSet[nn.Module] = WeakSet()
_kept: WeakKeyDictionary[Optimizer, list[_Kept]] = WeakKeyDictionary()


def protect(layer: nn.Module) -> None:
    """From now on, no optimiser moves the layer's unused slots."""
    _add_hooks()
    _layers.add(layer)


@functools.cache
def _add_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kept = _kept[optimizer] = [_Kept(factors) for factors in _stepped(optimizer)]
    if kept and callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": functools.partial(_evaluate, kwargs["closure"], kept)}
    elif kept and args[1:] and callable(args[1]):  # after `self`
        args = (args[0], functools.partial(_evaluate, args[1], kept), *args[2:])
    return args, kwargs


def _evaluate(closure: Callable[[], Any], kept: list[_Kept]) -> Any:
    """Look at the gradients as soon as a closure has made them, since some optimisers overwrite them."""
    loss = closure()
    for each in kept:
        each.find_used()
    return loss


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for each in _kept.pop(optimizer, ()):
        each.restore_idle()


def _stepped(optimizer: Optimizer) -> Iterator[list[Tensor]]:
    """For each adapted matrix, those of its factors that the optimiser trains."""
    trained = {id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
    for layer in list(_layers):
        held: dict[str, Any] = layer._parameters | layer._buffers
        for name, keys in FACTORS.items():
            factors = [held[key] for key in keys[:2] if id(held.get(key)) in trained]
            if factors and not (name in held and is_reduced(held, name)):  # or else they are the matrix
                for factor in factors:
                    _check_state(factor, optimizer.state.get(factor, {}))
                yield factors


def _check_state(factor: Tensor, state: dict[str, Any]) -> None:
    """Refuse a state of the factor's old shape now. The optimiser would fail halfway through its step."""
    advice = "call reserve_lora before training"
    for each in state.values():
        if isinstance(each, Tensor) and each.ndim == factor.ndim:
            # Adafactor keeps a row and a column of each matrix.
            fits = each.shape in (factor.shape, factor[..., :1].shape, factor[..., :1, :].shape)
            require(fits, f"the adapter slots grew after the optimiser's first step; {advice}")


def _nonzero_slots(gradient: Tensor) -> Tensor:
    others = [axis for axis in range(-gradient.ndim, 0) if axis != _SLOTS]
    return torch.linalg.vector_norm(gradient, math.inf, others) != 0

"""Registers an op with torch's dispatcher: its real, fake, autograd and autocast kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_moe.core.spec import principal
from fused_moe.runtime.autocast import cast_call
from fused_moe.runtime.autograd import differentiable
from fused_moe.runtime.plans import Recipe, execute

Call = tuple[Recipe, Sequence[Tensor]]

_library = torch.library.Library("fused_moe", "DEF")
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset


@functools.cache
def _is_plain(raw_keys: int) -> bool:
    below = torch.DispatchKeySet.from_raw_repr(raw_keys) & _BELOW_AUTOGRAD
    for passing in (torch.DispatchKey.ADInplaceOrView, torch.DispatchKey.BackendSelect):
        below = below.remove(passing)
    return below.highestPriorityTypeId() in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)


def _refuse_tangents(tensors: Sequence[Tensor]) -> None:
    """Left to itself, torch would drop them in silence."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("fused_moe has no forward-mode derivative; use backward")


def define(schema: str, bind: Callable[..., Call], pack: Callable[[list[Tensor]], Any]) -> None:
    """Register an op: `bind` turns its arguments into a call, and `pack` the outputs into its result."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def real(*args: Any) -> Any:
        return pack(execute(*bind(*args)))

    def fake(*args: Any) -> Any:
        recipe, tensors = bind(*args)
        spec, named = recipe.describe(tensors)
        first = principal(named)
        return pack(
            [first.new_empty(size, dtype=dtype) for size, dtype in spec.output_types(first.shape[:-1])]
        )

    def autograd(keys: torch.DispatchKeySet, *args: Any) -> Any:
        recipe, tensors = bind(*args)
        if forward_ad._current_level >= 0:
            _refuse_tangents(tensors)
        if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
            return pack(differentiable(recipe, tensors))
        # With nothing below but the device, a second trip through the dispatcher would only cost time.
        return pack(execute(recipe, tensors)) if _is_plain(keys.raw_repr()) else below_autograd(keys, args)

    def below_autograd(keys: torch.DispatchKeySet, args: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(torch.ops.fused_moe, name).default.redispatch(keys & _BELOW_AUTOGRAD, *args)

    def autocast(device: str, *args: Any) -> Any:
        return pack(cast_call(*bind(*args), device))

    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    for device in ("cpu", "cuda"):
        _library.impl(name, functools.partial(autocast, device), f"Autocast{device.upper()}")
    torch.library.register_fake(f"fused_moe::{name}", fake, lib=_library)

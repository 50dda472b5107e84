"""PEFT's wrappers inside a patched block. Plain LoRA runs in the launch, on views of their parameters."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.layouts import Layout, is_matrix, is_per_expert
from fused_moe.core.factors import Factors, by_matrix, split_rows, unstack
from fused_moe.core.roles import BANKS, FACTORS
from fused_moe.integrations.stock import is_stock
from fused_moe.integrations.transformers.snapshot import hook_problem, is_overridden

Wrapped = list[tuple[Any, tuple[tuple[str, str], ...]]]  # each wrapper, and its module's roles and attributes

# Never dropped, because a CUDA graph may hold one's address.
_scales: dict[tuple[float, torch.device], Tensor] = {}


def inside(module: nn.Module | None) -> nn.Module | None:
    """The module that this one wraps, if it is PEFT's."""
    if module is None or not type(module).__module__.startswith("peft."):
        return None
    return module._modules.get("base_layer", module._modules.get("original_module"))


@contextmanager
def unwrapped(block: nn.Module) -> Iterator[None]:
    """Take the wrappers off for a while."""
    taken, owners = [], [block]
    try:
        for owner in owners:
            for name, child in owner._modules.items():
                taken.append((owner, name, child))
                while (inner := inside(child)) is not None:
                    child = owner._modules[name] = inner
                owners += [] if child is None else [child]
        yield
    finally:
        for owner, name, child in taken:
            owner._modules[name] = child


def adapter_tensors(
    wrapped: Wrapped, layout: Layout, tensors: dict[str, Tensor], dtype: torch.dtype | None
) -> dict[str, Tensor] | None:
    """The active adapters under their names in `roles`, or None if PEFT itself must run the block."""
    found: dict[str, Factors] = {}
    for wrapper, roles in wrapped:
        if reason := _obstacle(wrapper):
            return _decline(reason)
        for name in _active(wrapper):
            if layout.padded:  # its stacks may differ in length, and its router skips a wrapper
                return _decline("an adapter in a LongCat block")
            attribute = getattr(wrapper, "parameter_name", "weight")
            role = next((role for role, own in roles if own == attribute), "")
            if not (role and is_matrix(role)):
                return _decline(f"an adapter on {attribute}")
            factors = _factors(wrapper, name, role, layout, len(tensors["router"]))
            for matrix, each in by_matrix(role, factors, layout.interleaved).items():
                if matrix in found:
                    return _decline("several adapters at once")
                found[matrix] = each
    for gate, up in [(bank.gate, bank.up) for bank in BANKS]:
        if gate in tensors and (gate in found or up in found):
            # The launch takes the two together, so a lone one stands for its twin too, with no weight.
            some = found[gate] if gate in found else found[up]
            idle = Factors(some.a.detach(), some.b.detach(), 0.0)
            if found.setdefault(gate, idle).rank != found.setdefault(up, idle).rank:
                return _decline(f"different ranks on {gate} and {up}")
    named: dict[str, Tensor] = {}
    for matrix, (a, b, scale) in found.items():
        if matrix in tensors:  # an empty shared expert is not
            a, b = (
                each if each.dtype == torch.float32 else each.to(dtype or tensors["up"].dtype)
                for each in (a, b)
            )
            parts = a.unsqueeze(-3), b.unsqueeze(-3), _scale(scale, a.device)
            named.update(zip(FACTORS[matrix], parts, strict=True))
    return named


def _active(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _obstacle(wrapper: Any) -> str | None:
    kind = type(wrapper)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "ParamWrapper"):
        return f"a {kind.__module__}.{kind.__name__}"
    if hook_problem(wrapper):
        return "a hook on an adapter, such as adapter_names sets"
    if _is_replaced(wrapper):
        return "an adapter whose forward was replaced"
    if wrapper.disable_adapters and wrapper.merged:
        return "a disabled adapter that is still merged"
    for name in _active(wrapper):
        dropout = wrapper.lora_dropout[name]
        if name in wrapper.lora_variant or wrapper.lora_bias[name]:
            return "a variant of LoRA"
        if dropout.training and not isinstance(dropout, nn.Identity):
            return "lora_dropout"
        for factor in (wrapper.lora_A[name], wrapper.lora_B[name]):
            if type(factor) is not nn.Linear or hook_problem(factor) or _is_replaced(factor):
                return "a sharded, hooked or replaced factor"
            if factor.weight.is_meta:
                return "an offloaded factor"
    return None


def _is_replaced(module: nn.Module) -> bool:
    return is_overridden(module, "forward") or not is_stock(type(module).forward, type(module).__module__)


def _factors(wrapper: Any, name: str, role: str, layout: Layout, experts: int) -> Factors:
    factors = Factors(wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name])
    if not is_per_expert(role):
        return factors
    factors = (split_rows if layout.flat else unstack)(factors, experts)
    outputs_first = layout.flat or getattr(wrapper, "_did_swap_in_out_features", False)
    return factors.transposed() if (role in layout.transposed) == outputs_first else factors


def _decline(reason: str) -> dict[str, Tensor] | None:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"a patched block runs its stock forward, because of {reason}", RuntimeWarning, stacklevel=1
        )
    return None


def _scale(value: float, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.full((1,), value, dtype=torch.float32, device=device)
    if (value, device) not in _scales:
        with torch.inference_mode(False):  # a later call may save it for its backward pass
            _scales[value, device] = torch.tensor([value], dtype=torch.float32, device=device)
    return _scales[value, device]

"""What autocast does to a call."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fused_moe.core.spec import FACTORS, FLOATS, MATRICES, is_reduced
from fused_moe.reference import layer as reference
from fused_moe.runtime.plans import Recipe

_ROUTERS = ("router", "shared_router")


def cast_call(recipe: Recipe, tensors: Sequence[Tensor], device: str) -> list[Tensor]:
    """Run the experts in 16 bits, and return results of x's type. The routers keep their precision."""
    named = dict(zip(recipe.names, tensors, strict=True))
    x, dtype = named.get("x"), _working_dtype(named, torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        if x is None or dtype is None:
            return recipe.call(tensors)
        for name in named.keys() & ("x", *_experts(named)):
            if named[name].dtype in (torch.float32, x.dtype):
                named[name] = named[name].to(dtype)
        residual = None if x.dtype == dtype else recipe.options.residual
        if residual is not None:  # a wide residual stream must not be rounded
            recipe = replace(recipe, options=replace(recipe.options, residual=None))
        results = dict(zip(recipe.outputs, recipe.call(list(named.values())), strict=True))
        results |= {name: result.to(x.dtype) for name, result in results.items() if result.dtype == dtype}
        if residual is not None:
            kept = x.masked_fill(reference.is_padding(x, named["valid"]), 0) if "valid" in named else x
            results["y"] = kept.add(results["y"], alpha=residual)
        return list(results.values())


def _experts(named: dict[str, Tensor]) -> list[str]:
    """The experts' matrices, and the factors that stand for any of them."""
    names = [name for name in MATRICES if name in named]
    return names + [key for name in names if is_reduced(named, name) for key in FACTORS[name][:2]]


def _working_dtype(named: dict[str, Tensor], lower: torch.dtype) -> torch.dtype | None:
    """None where nothing is cast."""
    x = named.get("x")
    if x is None or x.dtype not in FLOATS:
        return None
    matrices = [named[name] for name in (*MATRICES, *_ROUTERS) if name in named]
    if narrow := [matrix.dtype for matrix in matrices if matrix.dtype in (torch.bfloat16, torch.float16)]:
        return narrow[0]
    if x.dtype != torch.float32:
        return x.dtype
    # Frozen fp32 experts are no master weights, and casting them all would cost a short call far more time.
    return lower if any(named[name].requires_grad for name in _experts(named)) else None

"""What autocast does to a call."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from fused_moe.core.call import Call
from fused_moe.core.options import Options
from fused_moe.core.roles import FACTORS, MATRICES, ROUTERS
from fused_moe.core.spec import FLOATS, is_reduced
from fused_moe.reference import routing
from fused_moe.runtime.dispatch import run


def cast_call(call: Call, device: str) -> list[Tensor]:
    """Run the experts in 16 bits, and return results of x's type. The routers keep their precision."""
    options, named, outputs = call
    x, dtype = named.get("x"), _working_dtype(named, torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        if x is None or dtype is None:
            return run(*call)
        cast = [
            name
            for name in ("x", *_experts(named))
            if name in named and named[name].dtype in (torch.float32, x.dtype)
        ]
        named = named | {name: named[name].to(dtype) for name in cast}
        residual = None if x.dtype == dtype else options.residual
        if residual is not None:  # it is added afterwards, so that an fp32 x is not rounded
            options = _without_residual(options)
        results = dict(zip(outputs, run(options, named, outputs), strict=True))
        results |= {name: result.to(x.dtype) for name, result in results.items() if result.dtype == dtype}
        if residual is not None:
            kept = x.masked_fill(routing.is_padding(x, named["valid"]), 0) if "valid" in named else x
            results["y"] = kept.add(results["y"], alpha=residual)
        return list(results.values())


@functools.lru_cache(maxsize=256)
def _without_residual(options: Options) -> Options:
    return replace(options, residual=None)


def _experts(named: dict[str, Tensor]) -> list[str]:
    """The experts' matrices, and the factors that stand for any of them."""
    names = [name for name in MATRICES if name in named]
    return names + [key for name in names if is_reduced(named, name) for key in FACTORS[name][:2]]


def _working_dtype(named: dict[str, Tensor], lower: torch.dtype) -> torch.dtype | None:
    """The dtype in which the experts run, or None if nothing is cast."""
    x = named.get("x")
    if x is None or x.dtype not in FLOATS:
        return None
    matrices = [named[name] for name in (*MATRICES, *ROUTERS) if name in named]
    if narrow := [matrix.dtype for matrix in matrices if matrix.dtype in (torch.bfloat16, torch.float16)]:
        return narrow[0]
    if x.dtype != torch.float32:
        return x.dtype
    # Only trained experts are cast. For frozen ones, a cast in each call would cost more than it saves.
    return lower if any(named[name].requires_grad for name in _experts(named)) else None

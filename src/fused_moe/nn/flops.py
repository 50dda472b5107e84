"""What a call counts as under torch's `FlopCounterMode`."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from fused_moe.core.call import Call
from fused_moe.core.imports import when_imported
from fused_moe.core.roles import FACTORS, ROLES, ROUTERS
from fused_moe.core.spec import matrix_of, principal
from fused_moe.runtime import ops
from fused_moe.runtime.dispatch import decode


def flops(call: Call) -> int:
    """Of the matrix products, if every token reaches top_k experts here."""
    tensors, spec, total = call.tensors, call.describe(), 0
    for name in FACTORS.keys() & tensors.keys():
        if name == ROUTERS[0] and spec.source != "router":
            continue
        factors = [tensors[factor] for factor in FACTORS[name][:2] if factor in tensors]
        weights = sum(each.shape[-2:].numel() for each in (matrix_of(call.options, tensors, name), *factors))
        total += weights * (spec.shape.top_k if ROLES[name].per_expert else 1)
    return 2 * principal(tensors).shape[:-1].numel() * total


def register() -> None:
    """torch's module imports Triton, so this waits for it."""
    when_imported("torch.utils.flop_counter", _register_in)


def _register_in(counter: ModuleType) -> None:
    for name, bind in ops.BINDERS.items():
        counter.flop_registry[getattr(torch.ops.fused_moe, name)] = partial(_formula, bind)


def _formula(bind: Any, *arguments: Any, out_val: Any = None) -> int:
    return flops(decode(*bind(*arguments)))

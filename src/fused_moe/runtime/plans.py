"""The one implementation behind every op: validate and plan a call once, then only look it up."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_moe.checks import require
from fused_moe.core.call import Call
from fused_moe.core.options import Options
from fused_moe.core.spec import MAX_TOKENS, Spec, describe, principal
from fused_moe.reference import layer as reference
from fused_moe.runtime import dispatch, registry
from fused_moe.runtime.registry import BACKEND_VARIABLE, OVERRIDE

# A plan takes the call's tensors and their addresses.
Plan = Callable[[Sequence[Tensor], list[int]], list[Tensor]]

# Compares the shapes, strides, dtypes and devices of many tensors in C++. A later torch may not have it.
_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)

_MAX_PLANS = 4096
# What calls are looked up by -> each plan of such calls, after a test of whether tensors fit it
_plans: dict[tuple[object, ...], list[tuple[Callable[..., bool], Plan]]] = {}


@dataclass(frozen=True, eq=False)
class Recipe:
    """The earlier form of `Call`."""

    options: Options
    names: tuple[str, ...]
    outputs: tuple[str, ...]

    def describe(self, tensors: Sequence[Tensor]) -> tuple[Spec, dict[str, Tensor]]:
        named = dict(zip(self.names, tensors, strict=True))
        return describe(self.options, named, self.outputs), named

    @functools.cached_property
    def options_json(self) -> str:
        return self.options.to_json()

    def call(self, tensors: Sequence[Tensor], outputs: Sequence[str] = ()) -> list[Tensor]:
        named = dict(zip(self.names, tensors, strict=True))
        return dispatch.run(self.options, named, outputs or self.outputs)


def recipe_of(names: str, options: str, outputs: str) -> Recipe:
    return Recipe(Options.from_json(options), tuple(names.split()), tuple(outputs.split()))


def execute(tensors: Sequence[Tensor], names: str, options: str, outputs: str) -> list[Tensor]:
    """Run a call that is given as `dispatch.encode` leaves it."""
    addresses = [*map(Tensor.data_ptr, tensors)]
    alignment = math.gcd(16, *addresses) == 16 or tuple(address % 16 for address in addresses)
    # With the tensors' layouts, this is all that validation, the registry and the compiler read.
    forced = OVERRIDE.get(), os.environ.get(BACKEND_VARIABLE)
    key = names, options, outputs, len(tensors), tensors[0].shape, alignment, forced
    for fits, plan in _plans.get(key, ()):
        if fits(*tensors):
            return plan(tensors, addresses)
    plan = make(dispatch.decode(tensors, names, options, outputs))
    if sum(map(len, [*_plans.values()])) >= _MAX_PLANS:
        forget()
    _plans[key] = [
        (_Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check, plan),
        *_plans.get(key, ()),
    ]
    return plan(tensors, addresses)


def forget() -> None:
    """Drop every plan, so that later calls ask the registry again. Compiled kernels stay."""
    _plans.clear()


def make(call: Call) -> Plan:
    """Validate a call, and choose its backend and its config."""
    spec, first = call.describe(), principal(call.tensors)
    tokens = math.prod(first.shape[:-1])
    require(tokens <= MAX_TOKENS, f"x has {tokens} tokens; a call takes at most {MAX_TOKENS}")
    choice = registry.choose(spec.shape, tokens, first.device, spec.options.batch_invariant, spec.routed)
    if choice.card is None or choice.config is None or tokens == 0:
        return functools.partial(_run_reference, spec, tuple(call.tensors))
    from fused_moe.runtime import launch  # imports Triton

    return launch.plan(spec, call.tensors, choice.config, choice.card)


def _run_reference(
    spec: Spec, names: tuple[str, ...], tensors: Sequence[Tensor], _: list[int]
) -> list[Tensor]:
    return reference.run(spec, dict(zip(names, tensors, strict=True)))


def lookup(key, tensors, make):  # SHIM
    return make()

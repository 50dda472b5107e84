"""The one implementation behind every op: validate and plan a call once, then only look it up."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice
from fused_moe.core.options import Options
from fused_moe.core.spec import HELD, INPUTS, MAX_TOKENS, Spec, describe, principal
from fused_moe.reference import layer as reference
from fused_moe.runtime import registry
from fused_moe.runtime.registry import OVERRIDE, raw_backend

# A plan takes the call's tensors and their addresses.
Plan = Callable[[Sequence[Tensor], list[int]], list[Tensor]]

# Compares the shapes, strides, dtypes and devices of many tensors in C++. A later torch may not have it.
_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)

_MAX_PLANS = 4096
_plans: dict[tuple[object, ...], Plan] = {}
# A few traits of a call -> the plan of the last such call, and a test of whether other tensors fit it
_recent: dict[tuple[object, ...], tuple[Plan, Callable[..., bool]]] = {}


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to read a call's tensors. Recipes are interned, so that one hashes by its identity."""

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
        """Make this call through the dispatcher, perhaps for other outputs."""
        texts = " ".join(self.names), self.options_json, " ".join(outputs or self.outputs)
        return torch.ops.fused_moe.layer.default(list(tensors), *texts)


@functools.lru_cache(maxsize=1024)
def recipe_of(names: str, options: str, outputs: str) -> Recipe:
    for name in names.split():
        require_choice("a tensor's name", name, (*INPUTS, "valid", *HELD))
    require({"x", "logits"} & set(names.split()), "a call needs x or logits")
    return Recipe(Options.from_json(options), tuple(names.split()), tuple(outputs.split()))


def execute(recipe: Recipe, tensors: Sequence[Tensor]) -> list[Tensor]:
    addresses = [*map(Tensor.data_ptr, tensors)]
    alignment = math.gcd(16, *addresses) == 16 or tuple(address % 16 for address in addresses)
    traits = recipe, len(tensors), tensors[0].shape, alignment, OVERRIDE.get(), raw_backend()
    recent = _recent.get(traits)
    plan = recent[0] if recent and recent[1](*tensors) else _find(traits, recipe, tensors)
    return plan(tensors, addresses)


def _find(traits: tuple[object, ...], recipe: Recipe, tensors: Sequence[Tensor]) -> Plan:
    # The key holds all that validation, the registry and the compiler read.
    key = (traits, *[(each.shape, each.stride(), each.dtype, each.device) for each in tensors])
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MAX_PLANS:
            forget()
        plan = _plans[key] = make(recipe, tensors)
    if _Guards is not None:
        _recent[traits] = plan, _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return plan


def forget() -> None:
    """Drop every plan, so that later calls ask the registry again. Compiled kernels stay."""
    _plans.clear()
    _recent.clear()


def make(recipe: Recipe, tensors: Sequence[Tensor]) -> Plan:
    spec, named = recipe.describe(tensors)
    first = principal(named)
    tokens = math.prod(first.shape[:-1])
    require(tokens <= MAX_TOKENS, f"x has {tokens} tokens; a call takes at most {MAX_TOKENS}")
    choice = registry.choose(spec.shape, tokens, first.device, spec.options.batch_invariant, spec.routed)
    if choice.card is None or choice.config is None or tokens == 0:
        return functools.partial(_run_reference, spec, recipe.names)
    from fused_moe.runtime import launch  # imports Triton

    return launch.plan(spec, named, choice.config, choice.card)


def _run_reference(
    spec: Spec, names: tuple[str, ...], tensors: Sequence[Tensor], _: list[int]
) -> list[Tensor]:
    return reference.run(spec, dict(zip(names, tensors, strict=True)))

"""The one implementation behind every op: validate and plan a call once, then only look it up."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from fused_moe.checks import require
from fused_moe.core.call import Call
from fused_moe.core.spec import MAX_TOKENS, Spec, principal
from fused_moe.reference import layer as reference
from fused_moe.runtime import compat, dispatch, registry
from fused_moe.runtime.registry import OVERRIDE, backend_variable

# A plan takes the call's tensors and their addresses.
Plan = Callable[[Sequence[Tensor], list[int]], list[Tensor]]

_MAX_PLANS = 4096
# By a call's key, and then by the layouts of its tensors: a quick test for those layouts, and the plan
_plans: dict[Hashable, dict[Hashable, tuple[Callable[..., bool], Plan]]] = {}


def execute(tensors: Sequence[Tensor], names: str, options: str, outputs: str) -> list[Tensor]:
    """Run a call that is given as `dispatch.encode` leaves it."""
    addresses = [*map(Tensor.data_ptr, tensors)]
    return _lookup((names, options, outputs), tensors, addresses, _make_encoded)(tensors, addresses)


def lookup(key: Hashable, tensors: Sequence[Tensor], make: Callable[[], Any]) -> Any:
    """The plan for `key` and for tensors laid out as these are. `make` is called if there is none yet."""
    return _lookup(key, tensors, [*map(Tensor.data_ptr, tensors)], lambda *_: make())


def _make_encoded(texts: tuple[str, str, str], tensors: Sequence[Tensor]) -> Plan:
    return make(dispatch.decode(tensors, *texts))


def _lookup(what: Hashable, tensors: Sequence[Tensor], addresses: list[int], make: Callable[..., Any]) -> Any:
    alignment = math.gcd(16, *addresses) == 16 or tuple(address % 16 for address in addresses)
    # Validation, the registry and the compiler depend on nothing but this key and the layouts.
    key = what, len(tensors), tensors[0].shape, alignment, OVERRIDE.get(), backend_variable()
    known = _plans.get(key, {})
    for fits, plan in known.values():
        if fits(*tensors):
            return plan
    layouts = tuple((each.shape, each.stride(), each.dtype, each.device) for each in tensors)
    if layouts not in known and sum(map(len, [*_plans.values()])) >= _MAX_PLANS:
        forget()
    plan = known[layouts][1] if layouts in known else make(what, tensors)
    # A new dict, since another thread may be walking the old one.
    _plans[key] = _plans.get(key, {}) | {layouts: (compat.same_layouts(tensors), plan)}
    return plan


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

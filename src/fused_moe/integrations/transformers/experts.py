"""`experts_implementation="fused_moe"`: the model routes, and one launch runs its experts."""

import gc
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.layouts import Layout
from fused_moe.core.options import Options
from fused_moe.integrations.transformers.probe import identify
from fused_moe.integrations.transformers.snapshot import (
    FUNCTIONS,
    Snapshot,
    check_global_hooks,
    study,
    weight_of,
)
from fused_moe.runtime.dispatch import run

_TENSORS = tuple(f"{role}_proj{bias}" for role in ("gate_up", "up", "down") for bias in ("", "_bias"))
# An older torch.compile cannot pass a module to a function such as `_update_plan`.
_ONLY_CONSTANTS = torch.__version__ < "2.13"


@dataclass(frozen=True)
class _Plan:
    options: Options
    experts: Snapshot
    children: tuple[tuple[str, Snapshot], ...]

    def problem(self, module: nn.Module) -> str | None:
        for name, snapshot in self.children:
            child = module._modules.get(name)
            if problem := "was replaced" if child is None else snapshot.problem(child):
                return f"{type(module).__name__}.{name} {problem}"
        problem = self.experts.problem(module)
        return problem and f"{type(module).__name__} {problem}"


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    check_global_hooks()
    by_id = _ONLY_CONSTANTS and torch.compiler.is_compiling()
    if refusal := _update_plan(id(module) if by_id else module, top_k_index.shape[-1]):
        raise ValueError(f"{refusal}; choose another experts_implementation")
    plan = module._fused_moe_plan
    if torch.compiler.is_compiling():
        plan.problem(module)  # reading the same state makes the graph depend on it
    first = "gate_up" if module.has_gate else "up"
    names = {first: f"{first}_proj", "down": "down_proj"}
    if module.has_bias:
        names |= {f"{role}_bias": f"{name}_bias" for role, name in names.items()}
    layout = Layout("", names, (first, "down") if module.is_transposed else (), not module.is_concatenated)
    # Read on every call: PEFT and offloading put new tensors there.
    stored = {role: weight_of(module, name) for role, name in names.items()}
    weights = layout.views(stored, len(stored["down"]))
    inputs = {"x": hidden_states.to(stored["down"].dtype), "ids": top_k_index, "weights": top_k_weights}
    return run(plan.options, inputs | weights)[0].to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _update_plan(module: Any, top_k: int) -> str | None:
    """Study the module once, and again when it has changed. Returns why it cannot run, if so."""
    if isinstance(module, int):  # only while compiling, so the search may be slow
        module = next(each for each in gc.get_objects() if id(each) == module)
    plan = vars(module).get("_fused_moe_plan")
    if plan is not None and plan.options.top_k == top_k and plan.problem(module) is None:
        return None
    try:
        plan = _make_plan(module, top_k)
    except ValueError as error:
        return str(error)
    module._fused_moe_plan = plan
    return plan.problem(module)  # type: ignore[no-any-return]


@torch.compiler.disable
def _make_plan(module: Any, top_k: int) -> _Plan:
    kind = type(module)
    experts = study(module, kind.__name__, kind, _TENSORS, called=True)
    children = tuple(
        (name, study(child, name, type(child), (), called=False))
        for name, child in module.named_children()
        if name in FUNCTIONS
    )
    options = Options(top_k, activation=identify(module, bool(module.has_gate)))
    # Whatever has become of the module's `forward`, it is what calls us.
    methods = tuple(method for method in experts.methods if method[0] != "forward")
    return _Plan(options, replace(experts, methods=methods), children)

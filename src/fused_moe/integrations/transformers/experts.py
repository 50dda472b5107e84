"""`experts_implementation="fused_moe"`: the model routes, and one launch runs its experts."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.layouts import Layout
from fused_moe.core.options import Options
from fused_moe.integrations.transformers.activation import FUNCTIONS, identify
from fused_moe.integrations.transformers.parts import Part, check_global_hooks, study, weight_of
from fused_moe.runtime.ops import run_layer

_TENSORS = tuple(f"{role}_proj{bias}" for role in ("gate_up", "up", "down") for bias in ("", "_bias"))


@dataclass(frozen=True)
class _Plan:
    top_k: int
    options_json: str
    experts: Part
    children: tuple[tuple[str, Part], ...]

    def problem(self, module: nn.Module) -> str | None:
        for name, part in self.children:
            child = module._modules.get(name)
            if problem := "was replaced" if child is None else part.problem(child):
                return f"{type(module).__name__}.{name} {problem}"
        problem = self.experts.problem(module)
        return problem and f"{type(module).__name__} {problem}"


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    check_global_hooks()
    if refusal := _update_plan(id(module), top_k_index.shape[-1]):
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
    return run_layer({**inputs, **weights}, plan.options_json)[0].to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _update_plan(address: int, top_k: int) -> str | None:
    """Study the module once, and again when it has changed. Returns why it cannot run, if so."""
    # torch 2.11 passes only constants to such a function. The caller keeps the module alive.
    module = ctypes.cast(address, ctypes.py_object).value
    plan = vars(module).get("_fused_moe_plan")
    if plan is not None and plan.top_k == top_k and plan.problem(module) is None:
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
    return _Plan(top_k, options.to_json(), replace(experts, methods=methods), children)

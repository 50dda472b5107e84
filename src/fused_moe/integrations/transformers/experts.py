"""The model routes, and one launch runs its experts: `experts_implementation`, and `patch`'s second way."""

import gc
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.layouts import Layout
from fused_moe.checks import require
from fused_moe.core.call import example_call
from fused_moe.core.options import Options
from fused_moe.integrations.fp8 import BlockFp8
from fused_moe.integrations.transformers.plan import FP8_SETTINGS, SCALES, blocks_of, is_fp8
from fused_moe.integrations.transformers.probe import check_experts, identify
from fused_moe.integrations.transformers.snapshot import (
    FUNCTIONS,
    Snapshot,
    check_global_hooks,
    check_implementation,
    is_overridden,
    study,
    weight_of,
)
from fused_moe.runtime.dispatch import run

_TENSORS = tuple(f"{role}_proj{end}" for role in ("gate_up", "up", "down") for end in ("", "_bias", SCALES))
# An older torch.compile cannot pass a module to a function such as `_update_plan`.
_ONLY_CONSTANTS = torch.__version__ < "2.13"


@dataclass(frozen=True)
class ExpertsPlan:
    """How one launch stands in for an experts module. It refers to no module and no weight."""

    options: Options
    layout: Layout
    experts: Snapshot
    children: tuple[tuple[str, Snapshot], ...]
    fp8: BlockFp8 | None = None
    dtype: torch.dtype | None = None  # of x, where the experts are FP8 and so do not show it

    def problem(self, module: nn.Module, stock: type | None = None) -> str | None:
        """Why the plan no longer holds, if so."""
        for name, snapshot in self.children:
            child = module._modules.get(name)
            if problem := "was replaced" if child is None else snapshot.problem(child):
                return f"{type(module).__name__}.{name} {problem}"
        problem = self.experts.problem(module, stock)
        return problem and f"{type(module).__name__} {problem}"

    def tensors(self, module: nn.Module) -> dict[str, Tensor]:
        """Read on every call: PEFT and offloading put new tensors there."""
        stored = {role: weight_of(module, name) for role, name in self.layout.names.items()}
        views = self.layout.views(stored, len(stored["down"]))
        return views if self.fp8 is None else self.fp8.tensors(views)

    def inputs(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """All of a call's tensors."""
        tensors = self.tensors(module)
        return {"x": x.to(self.dtype or tensors["down"].dtype), "ids": ids, "weights": weights, **tensors}


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="fused_moe"` calls."""
    check_global_hooks()
    by_id = _ONLY_CONSTANTS and torch.compiler.is_compiling()
    if refusal := _update_plan(id(module) if by_id else module, top_k_index.shape[-1]):
        raise ValueError(f"{refusal}; choose another experts_implementation")
    plan = module._fused_moe_plan
    if torch.compiler.is_compiling():
        plan.problem(module)  # reading the same state makes the graph depend on it
    inputs = plan.inputs(module, hidden_states, top_k_index, top_k_weights)
    return run(plan.options, inputs)[0].to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _update_plan(module: Any, top_k: int) -> str | None:
    """Study the module once, and again when it has changed. Returns why it cannot run, if so."""
    if isinstance(module, int):  # only while compiling, so the search may be slow
        module = next(each for each in gc.get_objects() if id(each) == module)
    plan = vars(module).get("_fused_moe_plan")
    if plan is not None and plan.options.top_k == top_k and plan.problem(module) is None:
        return None
    try:
        plan = _study(module, top_k)
    except ValueError as error:
        return str(error)
    # Whatever has become of the module's `forward`, it is what calls us.
    methods = tuple(method for method in plan.experts.methods if method[0] != "forward")
    module._fused_moe_plan = plan = replace(plan, experts=replace(plan.experts, methods=methods))
    return plan.problem(module)  # type: ignore[no-any-return]


@torch.compiler.disable
def _study(module: Any, top_k: int) -> ExpertsPlan:
    kind = type(module)
    experts = study(module, kind.__name__, kind, (*_TENSORS, *FP8_SETTINGS), called=True)
    children = tuple(
        (name, study(child, name, type(child), (), called=False))
        for name, child in module.named_children()
        if name in FUNCTIONS
    )
    # A class that takes no experts_implementation lacks these flags. `check_experts` tests the guess.
    first = "gate_up" if getattr(module, "has_gate", True) else "up"
    names = {first: f"{first}_proj", "down": "down_proj"}
    if getattr(module, "has_bias", False):
        names |= {f"{role}_bias": f"{name}_bias" for role, name in names.items()}
    transposed = (first, "down") if getattr(module, "is_transposed", False) else ()
    layout = Layout("", names, transposed, not getattr(module, "is_concatenated", True))
    return ExpertsPlan(Options(top_k, activation=identify(module, layout.gated)), layout, experts, children)


def plan_experts(module: Any, top_k: int) -> ExpertsPlan:
    """A plan that replaces the module's `forward`, or a ValueError that says why there is none."""
    kind, name = type(module), type(module).__name__
    require(kind.__module__.startswith("transformers."), f"{kind.__module__}.{name} is not transformers' own")
    require("down_proj" in module._parameters, f"{name} does not stack its experts' matrices in a down_proj")
    require(not is_overridden(module, "forward"), f"{name} has had its forward replaced")
    plan = _study(module, top_k)
    if problem := plan.problem(module):
        raise ValueError(problem)
    check_implementation(module)
    layout, options = plan.layout, plan.options
    for attribute in layout.names.values():
        held = type(getattr(module, attribute, None))
        require(held in (nn.Parameter, Tensor), f"{name}.{attribute} is a {held.__name__}, no plain tensor")
    quantized = layout.names if is_fp8(module) and module.down_proj.element_size() == 1 else {}
    plan = replace(
        plan, layout=layout.but(**{f"{role}_scales": quantized[role] + SCALES for role in quantized})
    )
    outline = {key: tensor.detach().to("meta") for key, tensor in plan.tensors(module).items()}
    if quantized:
        blocks = {key: size for role in quantized for key, size in blocks_of(module, role).items()}
        fp8, dtype = BlockFp8(blocks, outline), module.config.dtype or torch.bfloat16
        plan, outline = replace(plan, options=fp8.add_to(options), fp8=fp8, dtype=dtype), fp8.tensors(outline)
    example_call(plan.options, outline, 0, plan.dtype).describe()
    check_experts(module, layout, options)
    return plan

"""How one launch stands in for a transformers experts module, whose model does the routing."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.layouts import Layout
from fused_moe.checks import require
from fused_moe.core.call import example_call
from fused_moe.core.options import Options
from fused_moe.integrations.transformers.fp8 import FP8_SETTINGS, SCALES, BlockFp8, is_fp8, scale_blocks
from fused_moe.integrations.transformers.plan import Planes
from fused_moe.integrations.transformers.probe import check_experts, identify
from fused_moe.integrations.transformers.snapshot import (
    FUNCTIONS,
    Snapshot,
    check_implementation,
    is_overridden,
    study,
    weight_of,
)

_TENSORS = tuple(f"{role}_proj{end}" for role in ("gate_up", "up", "down") for end in ("", "_bias", SCALES))


@dataclass(frozen=True)
class ExpertsPlan:
    """How one launch stands in for an experts module. It refers to no module and no weight."""

    options: Options
    layout: Layout
    experts: Snapshot
    children: tuple[tuple[str, Snapshot], ...]
    fp8: BlockFp8 | None = None
    dtype: torch.dtype | None = None  # of x, where the experts are quantised and so do not show it
    planes: Planes | None = None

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
        packed = self.planes.roles if self.planes else ()
        stored = {
            role: weight_of(module, key) for role, key in self.layout.names.items() if role not in packed
        }
        views = self.layout.views(stored, 0)  # only flat and padded layouts need the count
        if self.planes is not None:
            return views | self.planes.read(self, module)
        return views if self.fp8 is None else self.fp8.tensors(views)

    def inputs(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """All of a call's tensors."""
        tensors = self.tensors(module)
        return {"x": x.to(self.dtype or tensors["down"].dtype), "ids": ids, "weights": weights, **tensors}


def study_experts(module: Any, top_k: int) -> ExpertsPlan:
    """What the module computes, or a ValueError that names what one launch would not."""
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
    plan = study_experts(module, top_k)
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
        blocks = {key: size for role in quantized for key, size in scale_blocks(module, role).items()}
        fp8, dtype = BlockFp8(blocks, outline), module.config.dtype or torch.bfloat16
        plan, outline = replace(plan, options=fp8.add_to(options), fp8=fp8, dtype=dtype), fp8.tensors(outline)
    example_call(plan.options, outline, 0, plan.dtype).describe()
    check_experts(module, layout, options)
    return plan

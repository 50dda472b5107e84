"""`experts_implementation="fused_moe"`: the model routes, and one launch runs its experts.

Its decorators import Dynamo, and so Triton. It is imported only once transformers has been.
"""

import gc
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_moe.integrations.transformers.experts import study_experts
from fused_moe.integrations.transformers.snapshot import check_global_hooks
from fused_moe.runtime.dispatch import run

# An older torch.compile cannot pass a module to a function such as `_update_plan`.
_ONLY_CONSTANTS = torch.__version__ < "2.13"
_study = torch.compiler.disable(study_experts)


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
    # The module's `forward` is the caller and is not skipped, so it may have been replaced.
    methods = tuple(method for method in plan.experts.methods if method[0] != "forward")
    module._fused_moe_plan = plan = replace(plan, experts=replace(plan.experts, methods=methods))
    return plan.problem(module)  # type: ignore[no-any-return]

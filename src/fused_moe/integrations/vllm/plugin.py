"""Hooks into vLLM: its MoE layers get our runner, and a loaded model gets its line in the log."""

import functools
import weakref
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.moe_runner_interface import MoERunnerInterface
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models.interfaces import is_mixture_of_experts

from fused_moe.checks import require
from fused_moe.integrations.serving.host import Outcome
from fused_moe.integrations.serving.known import require_overrides, require_parameters
from fused_moe.integrations.stock import names_in
from fused_moe.integrations.vllm import VLLM
from fused_moe.integrations.vllm.experts import BatchedExperts, FusedExperts
from fused_moe.integrations.vllm.method import FusedMethod
from fused_moe.integrations.vllm.runner import FusedRunner

_reported: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # a reload passes the same way


@functools.cache
def install() -> None:
    """Check every hook, then set them."""
    require_overrides(FusedRunner, MoERunner)
    require_overrides(FusedMethod, FusedMoEMethodBase)
    for experts in (FusedExperts, BatchedExperts):
        require_overrides(experts, type("FusedMoEExpertsModular", FusedExperts.__bases__, {}))
    finalize = loading.finalize_model_weights
    require_parameters(finalize, "model", "target_device")
    last_step = finalize.__name__ in names_in(loading.process_weights_after_loading)
    require(last_step, "process_weights_after_loading does not call finalize_model_weights")

    @functools.wraps(finalize)
    def finalize_and_report(model: nn.Module, target_device: Any = None) -> None:
        finalize(model, target_device)
        if model not in _reported:
            _reported.add(model)
            _report(model)

    MoERunner.register_oot(FusedRunner)
    loading.finalize_model_weights = finalize_and_report


def _report(model: Any) -> None:
    outcomes = [
        layer.outcome
        if isinstance(layer, FusedRunner)
        else Outcome(False, f"its model has a runner of its own, {type(layer).__name__}")
        for layer in model.modules()
        if isinstance(layer, MoERunnerInterface)
    ]
    if not outcomes and is_mixture_of_experts(model):
        outcomes = [Outcome(False, "its model has MoE layers of its own") for _ in model.moe_layers]
    line = VLLM.report(outcomes)
    if any(outcome.taken for outcome in outcomes):
        # The graph around a layer that we took may differ, so it needs its own entry in vLLM's compile cache.
        get_current_vllm_config().additional_config.setdefault("fused_moe", []).append(line)

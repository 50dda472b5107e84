"""A `MoERunner` for vLLM that hands its experts to the kernel. Importing this module registers it."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from fused_moe.checks import require
from fused_moe.core.spec import describe
from fused_moe.integrations.vllm.layers import (
    add_routing,
    check_model,
    check_settings,
    check_supported,
    fp8_scales,
    read_experts,
    read_fp8,
    read_tensors,
    select_bias,
)
from fused_moe.runtime import registry, warming
from fused_moe.runtime.ops import run_layer

# vLLM shows only the loggers under its own name.
_logger = init_logger("vllm.plugins.fused_moe")
_DECLINED = "fused_moe leaves a MoE layer to vLLM: %s"


@MoERunner.register_oot
class FusedRunner(MoERunner):
    """Only the runner sees the router, whose rule may differ from the routing fields of the experts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        try:
            check_model(get_current_vllm_config().model_config)
            check_supported(self.routed_experts)
            method = FusedMethod(self)
            method.check_runs(self.routed_experts)
        except ValueError as reason:
            _logger.info_once(_DECLINED, str(reason))
        else:
            self._replace_quant_method(method)


class FusedMethod(UnquantizedFusedMoEMethod):
    """Repacks nothing, and looks the weights up on each call, since vLLM may reload or offload them."""

    def __init__(self, runner: MoERunner) -> None:
        super().__init__(runner.moe_config)
        # Models look at these to decide whether they may use one of vLLM's backends directly.
        self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.OOT, None
        self.supports_pre_processed_weights = False  # another process may have repacked them
        self._router = weakref.ref(runner.router)  # not a submodule: the runner owns it
        self._records_routes = get_current_vllm_config().aux_output_config.enable_return_routed_experts
        layer = runner.routed_experts
        self._stock = [layer.quant_method]  # until the weights have loaded; a list is no submodule
        self._scales = fp8_scales(layer)
        self._fp8 = read_fp8(layer) if self._scales else None
        self.weight_scale_refine = getattr(layer.quant_method, "weight_scale_refine", None)  # for the loader
        self._read_options(layer)

    def _read_options(self, layer: RoutedExperts) -> None:
        experts = read_experts(layer) if self._fp8 is None else self._fp8.add_to(read_experts(layer))
        apart = self._records_routes or layer.moe_config.require_decomposed_backend
        whole = None if apart else add_routing(experts, self._router())
        self._routes, self._options = whole is not None, whole or experts
        self._options_json = self._options.to_json()

    @property
    def is_monolithic(self) -> bool:
        return self._routes

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def check_runs(self, layer: RoutedExperts) -> None:
        options, tensors, outputs = self._example_calls(layer, 0)[0]
        choice = registry.choose(describe(options, tensors, outputs).shape, 1, torch.device(self.moe.device))
        require(choice.backend == "triton", choice.declined.get("triton", ""))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        # A model may finish a layer after building it.
        if self._stock:
            stock = self._stock.pop()
            try:
                check_settings(layer)
            except ValueError as reason:
                _logger.info_once(_DECLINED, str(reason))
                del layer.quant_method  # torch lets only a module replace a module
                layer._replace_quant_method(stock)
                stock.process_weights_after_loading(layer)
                return
        self._read_options(layer)
        warming.warm([functools.partial(self._example_calls, layer)])
        _logger.info_once(
            "fused_moe runs the MoE layers' %s", "top-k and experts" if self._routes else "experts"
        )

    def apply_monolithic(
        self, layer: RoutedExperts, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        return run_layer(self._tensors(layer, x=x, logits=router_logits), self._options_json)[0]

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """Run routes that vLLM chose. The runner itself runs the shared experts."""
        return run_layer(self._tensors(layer, x=x, ids=topk_ids, weights=topk_weights), self._options_json)[0]

    def _tensors(self, layer: RoutedExperts, **inputs: Tensor) -> dict[str, Any]:
        weights = read_tensors(layer, self._scales)
        bias = select_bias(self._router()) if self._routes else None
        tensors = inputs | (weights if self._fp8 is None else self._fp8.tensors(weights))
        return tensors if bias is None else tensors | {"select_bias": bias}

    def _example_calls(self, layer: RoutedExperts, tokens: int) -> list[warming.Call]:
        def empty(columns: int, dtype: torch.dtype) -> Tensor:
            return layer.w2_weight.new_empty(tokens, columns, dtype=dtype)

        x = empty(self.moe.hidden_dim, self.moe.in_dtype)
        if self._routes:
            # Not every model declares the type of its logits.
            dtypes = dict.fromkeys((self.moe.router_logits_dtype, torch.float32))
            routes = [{"logits": empty(layer.global_num_experts, dtype)} for dtype in dtypes]
        else:
            routes = [{"ids": empty(layer.top_k, torch.int32), "weights": empty(layer.top_k, torch.float32)}]
        return [(self._options, self._tensors(layer, x=x, **route), ("y",)) for route in routes]

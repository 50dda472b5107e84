"""Takes the place of a layer's quantisation method, from the moment that its weights have loaded."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from fused_moe.core.call import Call
from fused_moe.core.options import Options
from fused_moe.integrations.serving.calls import example_calls, require_kernel
from fused_moe.integrations.serving.known import mixed_into
from fused_moe.integrations.serving.weights import HostWeights
from fused_moe.integrations.vllm import layers
from fused_moe.integrations.vllm.experts import make_kernel
from fused_moe.integrations.vllm.padding import count_tokens
from fused_moe.runtime import dispatch, warming


class FusedMethod(FusedMoEMethodBase):
    """Mixed into vLLM's own method, which has made the parameters and still guides their loader."""

    moe_kernel: Any  # vLLM's wrapper around our experts, where tokens travel or adapters apply
    weights: HostWeights
    options: Options  # of a call that brings its routes
    routing: Options | None  # of one that brings logits
    _runner: Any
    _stock: list[Any]  # until the weights have loaded; in a list, it is no submodule
    _keeps_routes: bool

    accepts_quantized_input = False

    @staticmethod
    def replacing(runner: Any) -> "FusedMethod":
        """A method for the runner's experts, or a ValueError that says why they stay with vLLM."""
        layer, config = runner.routed_experts, get_current_vllm_config()
        stock, moe = layer.quant_method, layer.moe_config
        layers.check_supported(layer, config)
        weights = layers.read_weights(layer, config)
        layers.check_settings(layer, stock, weights)
        method = mixed_into(stock, FusedMethod)
        method.experts_cls = None  # by which models decide whether to use one of vLLM's kernels directly
        method.supports_pre_processed_weights = False  # another process may have put them in any order
        method.weights, method._runner, method._stock = weights, weakref.ref(runner), [stock]
        method._keeps_routes = config.aux_output_config.enable_return_routed_experts
        method._read_options(layer)
        require_kernel(method.options, weights.slice, moe.num_experts, moe.in_dtype, torch.device(moe.device))
        return method

    def _read_options(self, layer: RoutedExperts) -> None:
        self.options = self.weights.add_to(layers.read_experts(layer))
        apart = self._keeps_routes or self.moe.require_decomposed_backend or self._is_modular
        self.routing = None if apart else layers.add_routing(self.options, self._runner().router)

    @property
    def _is_modular(self) -> bool:
        return bool(layers.tokens_travel(self.moe) or self.moe.is_lora_enabled)

    @property
    @override
    def is_monolithic(self) -> bool:
        return self.routing is not None

    @property
    @override
    def topk_indices_dtype(self) -> torch.dtype:
        wanted = self.moe_kernel and self.moe_kernel.prepare_finalize.topk_indices_dtype()
        return wanted or torch.int32

    @property
    @override
    def skip_forward_padding(self) -> bool:
        """The kernel needs no padded hidden size, but an all-to-all backend may."""
        return not layers.tokens_travel(self.moe)

    @property
    @override
    def has_unpadded_output(self) -> bool:
        return self.skip_forward_padding

    @override
    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> Any:
        """Tokens reach the kernel unrounded, whatever the weights are."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    @override
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """vLLM calls this after every load and reload."""
        if self._stock:
            stock = self._stock.pop()
            try:  # again, since a model may finish a layer after building it
                layers.check_settings(layer, stock, self.weights)
            except ValueError as reason:
                self._runner().hand_back(stock, str(reason))
                stock.process_weights_after_loading(layer)
                return
        self._read_options(layer)
        self.weights.repack(layer)
        if self._is_modular:
            for stack in ("w13", "w2"):  # vLLM's wrappers count the experts in these
                setattr(layer, f"{stack}_weight", self.weights.codes(layer, stack))
            self.moe_kernel = self.moe_kernel or make_kernel(self, layer)

    @override
    def apply_monolithic(
        self, layer: RoutedExperts, x: Tensor, router_logits: Tensor | None, input_ids: Tensor | None = None
    ) -> Tensor:
        """With no logits, the launch computes them too."""
        runner = self._runner()
        routes = runner.router_weights() if router_logits is None else {"logits": router_logits}
        return self.launch(self.routing, layer, x, routes)

    @override
    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """Run routes that vLLM chose."""
        if self.moe_kernel is None:
            return self.launch(self.options, layer, x, {"ids": topk_ids, "weights": topk_weights})
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=layer.w13_weight,
            w2=layer.w2_weight,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def launch(self, options: Any, layer: RoutedExperts, x: Tensor, others: dict[str, Any]) -> Tensor:
        """One call on the tokens of this rank, or on those that an all-to-all brought in the same form."""
        valid = count_tokens(self, x) if self.sees_padding(len(x)) else None
        return dispatch.run(options, {"x": x, **others, **self.tensors(layer, valid)})[0]

    def warm(
        self, options: Any, layer: RoutedExperts, routes: Callable[[Tensor], list[dict[str, Any]]]
    ) -> None:
        """Compile `launch` for every token bucket, and for each form of its `others` that `routes` gives."""

        def calls(tokens: int) -> list[Call]:
            padded = 0 if self.skip_forward_padding else self.moe.hidden_dim
            x = self.weights.example_tokens(layer, tokens, self.moe.in_dtype, padded)
            valid = x.new_empty((), dtype=torch.int32) if self.sees_padding(tokens) else None
            return example_calls(options, self.tensors(layer, valid), x, routes(x))

        warming.warm([calls])

    def sees_padding(self, tokens: int) -> bool:
        """vLLM's mask describes this rank's own tokens. A single one is no padding, and has a faster path."""
        return tokens > 1 and not layers.tokens_travel(self.moe)

    def tensors(self, layer: RoutedExperts, valid: Tensor | None) -> dict[str, Tensor | None]:
        """Looked up on each call, since vLLM may reload, offload or rebalance them."""
        # GPTQ allocates biases whether or not the checkpoint has any.
        names = ("w13_bias", "w2_bias") if self.moe.has_bias else layer._loaded_expert_biases
        biases = {name.removesuffix("_bias"): getattr(layer, name, None) for name in names}
        bias = layers.select_bias(self._runner().router) if self.routing else None
        others = {"select_bias": bias, "expert_map": layer.expert_map, "valid": valid}
        return {**self.weights.tensors(layer, biases), **others}

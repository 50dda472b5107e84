"""Takes the place of a layer's quantisation method, from the moment that its weights have loaded."""

import weakref
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import BypassedTopKOutput, TopKOutputFormat
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.model_executor.forward_batch_info import enable_num_token_non_padded
from sglang.srt.runtime_context import get_device
from torch import Tensor, nn
from typing_extensions import override

from fused_moe.core.call import Call, example_routes
from fused_moe.core.options import Options
from fused_moe.integrations.serving.calls import example_calls, example_logits, require_kernel
from fused_moe.integrations.serving.known import mixed_into
from fused_moe.integrations.serving.weights import HostWeights
from fused_moe.integrations.sglang import layers
from fused_moe.integrations.sglang.reloads import Reloads
from fused_moe.runtime import dispatch, warming


class FusedMethod(FusedMoEMethodBase):
    """Mixed into SGLang's own method, which has made the parameters and still guides their loader."""

    weights: HostWeights
    reloads: Reloads
    options: Options  # of a call that brings its routes
    routing: Options | None  # of one that brings logits
    _scale: float
    _rule: Any  # the `TopKConfig` behind `routing`

    @staticmethod
    def replacing(model: nn.Module, block: nn.Module, layer: Any) -> "FusedMethod":
        """A method for the layer, or a ValueError that says why it stays with SGLang."""
        layers.check_supported(model, block, layer)
        method = mixed_into(layer.quant_method, FusedMethod)
        method.weights = weights = layers.read_weights(layer)
        method.options = weights.add_to(layers.read_experts(layer))
        method._scale = layers.output_scale(layer, weights)
        device = torch.device(get_device().device)
        require_kernel(method.options, weights.slice, layer.num_experts, layer.params_dtype, device)
        owner: Any = weakref.proxy(layer)
        method.reloads = Reloads(lambda: weights.sources(owner))
        top_k = getattr(block, "topk", None)
        method.routing = layers.add_routing(method.options, top_k, layer, method._scale)
        if method.routing is not None:
            method._rule = top_k.topk_config  # type: ignore[union-attr]
            method._rule.output_format = TopKOutputFormat.BYPASSED  # it now passes the logits on
        return method

    @override
    def restore_weights_before_loading(self, layer: Any) -> None:
        """The parameters have kept their shapes, so there is nothing to restore."""
        self.reloads.begin()

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang calls this after the first load, and after an update."""
        self.reloads.finish(lambda: self.weights.repack(layer))
        layer.dispatcher.prebuild()  # the map from all experts to this rank's
        warming.warm([lambda tokens: self._example_calls(layer, tokens)])

    @override
    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """One launch, from logits if top-k was bypassed, or else from this rank's own ids."""
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        if self.routing is not None and isinstance(routes, BypassedTopKOutput):
            options = self.routing
            others = {
                "logits": routes.router_logits,
                **self._routing_tensors(layer, routes.num_token_non_padded),
            }
        else:
            weights = routes.topk_weights if self._scale == 1 else routes.topk_weights * self._scale
            options, others = self.options, {"ids": routes.topk_ids, "weights": weights}
        return StandardCombineInput(dispatch.run(options, {"x": x, **others, **self._tensors(layer)})[0])

    def _routing_tensors(self, layer: Any, valid: Tensor | None) -> dict[str, Any]:
        bias = self._rule.correction_bias
        bias = None if bias is None else bias.data
        return {"select_bias": bias, "expert_map": layer.dispatcher.local_expert_mapping, "valid": valid}

    def _tensors(self, layer: Any) -> dict[str, Tensor]:
        # MXFP4 allocates biases whether or not the model has any.
        biases = {stack: getattr(layer, f"{stack}_weight_bias", None) for stack in ("w13", "w2")}
        return self.weights.tensors(layer, biases if layer.with_bias else {})

    def _example_calls(self, layer: Any, tokens: int) -> list[Call]:
        x = self.weights.example_tokens(layer, tokens, layer.params_dtype)
        if self.routing is None:
            return example_calls(
                self.options, self._tensors(layer), x, [example_routes(x, self.options.top_k)]
            )
        valid = x.new_empty((), dtype=torch.int32) if enable_num_token_non_padded() else None
        tensors = {**self._routing_tensors(layer, valid), **self._tensors(layer)}
        return example_calls(self.routing, tensors, x, example_logits(x, layer.num_experts, x.dtype))

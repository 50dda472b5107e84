"""A `MoERunner` that hands its experts to the kernel, and its gate and shared expert if it can."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from fused_moe.core.call import example_routes
from fused_moe.core.options import Activation, Options
from fused_moe.integrations.serving.calls import example_logits
from fused_moe.integrations.serving.host import Outcome
from fused_moe.integrations.serving.known import unknown_settings
from fused_moe.integrations.stock import home_of, is_stock, names_in
from fused_moe.integrations.vllm import settings as known
from fused_moe.integrations.vllm.method import FusedMethod


class FusedRunner(MoERunner):
    """Only the runner sees the router, whose rule may differ from the routing fields of the experts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fuses_gate = False
        self._with_shared: Options | None = None  # of a call that covers the shared expert too
        self._adapted = get_current_vllm_config().lora_config is not None  # LoRA may wrap any linear later
        self.outcome = Outcome.of(self._take_experts)

    def _take_experts(self) -> str:
        self._replace_quant_method(FusedMethod.replacing(self))
        return "experts"

    def hand_back(self, stock: Any, reason: str) -> None:
        """Give the layer its own method again, before anything has changed its weights."""
        self.outcome = Outcome(False, reason)
        self._replace_quant_method(stock)

    @override
    def process_weights_after_loading(self) -> None:
        """By now the model is whole, so this settles what the launch covers, and compiles it."""
        super().process_weights_after_loading()
        method, layer = self._quant_method, self.routed_experts
        if not isinstance(method, FusedMethod) or method.moe_kernel is not None:
            return
        if method.routing is None:
            method.warm(method.options, layer, lambda x: [example_routes(x, layer.top_k)])
            return
        self._fuses_gate = self._can_fuse_gate()
        self._with_shared = None
        if self._can_fuse_shared(method.routing):
            self._with_shared = replace(
                method.routing, scale=method.routing.scale * self.routed_scaling_factor
            )
        parts = (
            ["router"] * self._fuses_gate + ["top-k", "experts"] + ["shared expert"] * bool(self._with_shared)
        )
        self.outcome = Outcome(True, " + ".join(parts))

        def routes(x: Tensor) -> list[dict[str, Any]]:
            logits = example_logits(x, layer.global_num_experts, self.moe_config.router_logits_dtype)
            shared = self._shared_weights() if self._with_shared else {}
            return [form | shared for form in ([self.router_weights()] if self._fuses_gate else logits)]

        method.warm(self._with_shared or method.routing, layer, routes)

    @override
    def forward(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """With the shared expert in the launch there is one result, so nothing is left to scale or add."""
        if self._with_shared is None or shared_experts_input is not None:
            return super().forward(hidden_states, router_logits, input_ids, shared_experts_input)
        name = self._encode_layer_name()
        y = torch.ops.vllm.moe_forward(hidden_states, router_logits, None, input_ids, name, 0)
        return self._maybe_reduce_final_output(y, None)

    @override
    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        if self._with_shared is not None and shared_experts_input is None:
            routes = self.router_weights() if self._fuses_gate else {"logits": router_logits}
            others = routes | self._shared_weights()
            return self._quant_method.launch(self._with_shared, self.routed_experts, hidden_states, others)
        if not self._fuses_gate:
            return super()._forward_impl(hidden_states, router_logits, shared_experts_input, input_ids)
        shared = self._shared_experts
        results = self._apply_quant_method(
            hidden_states=hidden_states,
            router_logits=None,
            shared_experts_input=shared_experts_input,
            input_ids=input_ids,
            shared_experts_overlapping=shared is not None
            and shared.maybe_forward_async(shared_experts_input),
        )
        return self._maybe_combine(*results)

    def router_weights(self) -> dict[str, Any]:
        """The gate's, by their names in a call."""
        bias = {} if self.gate.bias is None else {"router_bias": self.gate.bias.data}
        return {"router": self.gate.weight.data, **bias}

    def _shared_weights(self) -> dict[str, Any]:
        expert = self._shared_experts._layer
        gate, up = expert.gate_up_proj.weight.data.chunk(2)
        weights = {"shared_gate": gate, "shared_up": up, "shared_down": expert.down_proj.weight.data}
        router = getattr(expert, "expert_gate", None)
        return weights if router is None else weights | {"shared_router": router.weight.data}

    def _can_fuse_gate(self) -> bool:
        return (
            not (self._adapted or self._fse_fuse_gate)
            and _is_known(MoERunner._forward_impl, "MoERunner._forward_impl")
            and _is_plain(self.gate, GateLinear, ReplicatedLinear)
            and not self.gate.skip_bias_add
            and self.gate.weight.dtype in (self.moe_config.in_dtype, torch.float32)
            and self.gate.weight.shape == (self.moe_config.num_experts, self.moe_config.hidden_dim_unpadded)
        )

    def _can_fuse_shared(self, options: Options) -> bool:
        if self._shared_experts is None or self._adapted or not (self._fuses_gate or self.gate is None):
            return False
        expert, dtype = self._shared_experts._layer, self.moe_config.in_dtype
        kind = type(expert)
        if f"{kind.__module__}.{kind.__name__}" not in known.SHARED_EXPERTS or not _is_untouched(expert):
            return False
        linears = {"gate_up_proj": MergedColumnParallelLinear, "down_proj": RowParallelLinear}
        if getattr(expert, "expert_gate", None) is not None:
            linears["expert_gate"] = ReplicatedLinear
        parts = [(getattr(expert, name), linear) for name, linear in linears.items()]
        # Against overflow in fp16, vLLM may shrink the shared result instead of scaling the routed one.
        guarded = dtype == torch.float16 and self.routed_scaling_factor != 1
        return (
            all(
                _is_known(getattr(MoERunner, name), f"MoERunner.{name}")
                for name in ("forward", "_forward_impl")
            )
            and _is_known(kind.forward, "shared expert")
            and not unknown_settings(expert, known.SHARED)
            and all(
                _is_plain(*each) and each[0].bias is None and each[0].weight.dtype == dtype for each in parts
            )
            and not expert.down_proj.reduce_results
            and type(expert.act_fn) is SiluAndMul
            and options.activation == Activation()
            and self.moe_config.is_act_and_mul
            and not (guarded or options.weight_on_input)
            and self.routed_input_transform is None
            and self.routed_output_transform is None
        )


def _is_known(function: Any, name: str) -> bool:
    return names_in(function) <= set(known.BYPASSED[name])


def _is_untouched(module: Any) -> bool:
    """Whether skipping a module's call skips only its own `forward`."""
    kind = type(module)
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not hooked and is_stock(kind.forward, home_of(kind, "forward"))


def _is_plain(linear: Any, *kinds: type) -> bool:
    return (
        type(linear) in kinds
        and type(linear.quant_method) is UnquantizedLinearMethod
        and _is_untouched(linear)
    )

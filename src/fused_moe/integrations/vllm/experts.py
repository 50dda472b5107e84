"""The kernel as the experts in vLLM's modular kernel: beneath an all-to-all backend, or with LoRA."""

import functools
import weakref
from dataclasses import replace
from typing import Any

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from torch import Tensor
from typing_extensions import override
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from fused_moe.core.call import Call, example_routes
from fused_moe.core.options import Options
from fused_moe.integrations.serving.calls import example_calls
from fused_moe.integrations.vllm.lora import adapter_tensors
from fused_moe.runtime import dispatch, warming


def make_kernel(method: Any, layer: Any) -> mk.FusedMoEKernel:
    """vLLM's own dispatch and combine for a layer, around our experts."""
    moe, unquantized = method.moe, method.get_fused_moe_quant_config(layer)
    tables = layer._expert_routing_tables()
    exchange = maybe_make_prepare_finalize(
        moe, unquantized, tables, allow_new_interface=True, input_dtype=moe.in_dtype
    )
    kind = BatchedExperts if exchange.activation_format.is_batched else FusedExperts
    experts = kind(method, layer, exchange)
    if not moe.is_lora_enabled:  # or its calls have a form that is not known yet
        experts.warm()
    return mk.FusedMoEKernel(exchange, experts)


@functools.lru_cache(maxsize=256)
def _with_top_k(options: Options, top_k: int) -> Options:
    return replace(options, top_k=top_k)


class FusedExperts(LoRAExpertsMixin, mk.FusedMoEExpertsModular):
    """For tokens that arrive as rows, each with its experts' ids and weights."""

    def __init__(self, method: Any, layer: Any, exchange: Any) -> None:
        batched = self.activation_format().is_batched
        sizes = (exchange.max_num_tokens_per_rank(), exchange.num_dispatchers()) if batched else ()
        super().__init__(method.moe, method.get_fused_moe_quant_config(layer), *sizes)
        self._method, self._exchange = method, exchange
        self._layer: Any = weakref.ref(layer)

    @staticmethod
    def _supports(*_: Any) -> bool:
        """vLLM asks these of the kernels that it chooses among. This layer has been checked already."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supports
    _supports_activation = _supports_parallel_config = _supports

    @staticmethod
    @override
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard  # a row whose ids are all negative is skipped

    @override
    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.GEMM1

    @override
    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @override
    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        return len(w1), a1.shape[-2], 0, a1.shape[-1], topk_ids.shape[1]

    @override
    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: Any,
    ) -> tuple[tuple[int, ...], ...]:
        """Only an output: the kernel brings its own workspace."""
        lead = (local_num_experts,) if self.activation_format().is_batched else ()
        return (0,), (0,), (*lead, M, K)

    @override
    def set_lora_context(self, ctx: Any) -> None:
        super().set_lora_context(ctx)
        # vLLM folds alpha into B and zeroes an empty slot. As a buffer, this outlasts the engine's sleep.
        ones = torch.ones(ctx.max_loras, dtype=torch.float32, device=ctx.adapter_enabled.device)
        self._layer().register_buffer("lora_scales", ones, persistent=False)
        self.warm()

    @override
    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        hidden = self._method.weights.slice.hidden
        self._run(
            output[..., :hidden], hidden_states[..., :hidden], topk_ids, topk_weights, expert_tokens_meta
        )
        if hidden < output.shape[-1]:
            output[..., hidden:] = 0

    def _run(self, output: Tensor, x: Tensor, ids: Tensor, weights: Tensor, counts: Any) -> None:
        options = _with_top_k(self._method.options, ids.shape[1])
        others = {"ids": ids, "weights": weights, **self._adapters(len(x))}
        output.copy_(self._method.launch(options, self._layer(), x, others))

    def _adapters(self, tokens: int) -> dict[str, Tensor]:
        if self._lora_context is None:
            return {}
        return adapter_tensors(
            self._lora_context, self._method.weights.slice, self._layer().lora_scales, tokens
        )

    def warm(self) -> None:
        """Compile every token bucket."""
        method = self._method
        top_k = 1 if getattr(self._exchange, "do_expand", False) else method.options.top_k  # a row an expert
        dtype = self._exchange.topk_indices_dtype() or torch.int32

        def routes(x: Tensor) -> list[dict[str, Tensor]]:
            adapters = self._adapters(0)
            if adapters:
                adapters["adapters"] = adapters["adapters"].new_empty(len(x), 1)
            return [example_routes(x, top_k, dtype) | adapters]

        method.warm(_with_top_k(method.options, top_k), self._layer(), routes)


class BatchedExperts(FusedExperts):
    """For the low-latency backends, which bring [experts, room, hidden] and a count for each expert."""

    @staticmethod
    @override
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    @override
    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.PREPARE

    @override
    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()  # the backend weighs the results as it combines them

    def _run(self, output: Tensor, x: Tensor, ids: Tensor, weights: Tensor, counts: Any) -> None:
        """Most of the room is empty, so the call takes only as many rows as could be filled."""
        experts, room = x.shape[:2]
        filled = torch.arange(room, device=x.device) < counts.expert_num_tokens[:experts, None]
        rows = (~filled).flatten().argsort(stable=True)[: self._most_rows(experts * room, ids.shape[1])]
        owners = (rows // room).int()[:, None]
        routes = {"ids": owners, "weights": torch.ones_like(owners, dtype=torch.float32)}
        tensors = self._tensors(filled.sum(dtype=torch.int32))
        y = dispatch.run(self._options, {"x": x.flatten(0, 1)[rows], **routes, **tensors})[0]
        output.view(experts * room, -1)[rows] = y

    def _most_rows(self, room: int, top_k: int) -> int:
        """vLLM pads all ranks alike when it uses graphs, so this holds for each replay too."""
        ranks = get_forward_context().dp_metadata
        if ranks is None or self.moe_config.pcp_size > 1:
            return room
        return min(room, self.num_dispatchers * int(ranks.num_tokens_across_dp_cpu.max()) * top_k)

    @property
    def _options(self) -> Options:
        return _with_top_k(self._method.options, 1)

    def _tensors(self, valid: Tensor) -> dict[str, Tensor | None]:
        return {**self._method.tensors(self._layer(), valid), "expert_map": None}  # these ids are local

    def warm(self) -> None:
        """Compile every token bucket."""

        def calls(tokens: int) -> list[Call]:
            x = self._method.weights.example_tokens(self._layer(), tokens, self.moe_config.in_dtype)
            tensors = self._tensors(x.new_empty((), dtype=torch.int32))
            return example_calls(self._options, tensors, x, [example_routes(x, 1)])

        warming.warm([calls])

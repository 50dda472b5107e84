"""Reads an SGLang MoE layer: its options and weights, or a ValueError that says why it stays with SGLang."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat, is_expert_remapping_enabled
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from torch import nn

from fused_moe.checks import require
from fused_moe.core.options import Activation, Options
from fused_moe.integrations.serving import storage
from fused_moe.integrations.serving.calls import with_routing
from fused_moe.integrations.serving.known import is_known_model, require_known, require_none, unknown_settings
from fused_moe.integrations.serving.weights import HostWeights, Slice
from fused_moe.integrations.sglang import settings as known
from fused_moe.integrations.sglang.formats import owner_of, storage_of
from fused_moe.integrations.stock import home_of, is_stock

_PLAIN = {True: ("silu", "gelu", "gelu_tanh"), False: ("silu", "gelu", "relu2")}  # gated, and not


def check_supported(model: nn.Module, block: nn.Module, layer: Any) -> None:
    """Raise if the server or the layer is set up in a way that the plugin does not serve."""
    for module, homes in ((model, known.MODELS), (block, known.BLOCKS)):
        kind = type(module)
        require(is_known_model(kind, homes), f"{kind.__name__} may reach into SGLang's own expert kernels")
    backend, exchange = layer.runner_backend, get_moe_a2a_backend()
    name = getattr(backend, "value", "unknown")
    require_none(
        {
            f"its all-to-all backend is {exchange.value}": not exchange.is_none(),
            f"it is a {type(layer).__name__}": type(layer) is not FusedMoE,
            "its tokens travel between ranks": type(layer.dispatcher) is not StandardDispatcher,
            "its experts are fetched from other ranks": get_parallel().dwdp_size > 1,
            "it takes LoRA adapters": get_lora().enable_lora or get_lora().lora_paths,
            # The others change the order of gate and up, the ids, or what the model does with the result.
            f"its runner backend is {name}, not triton or marlin": name not in ("triton", "marlin"),
        }
    )


def read_weights(layer: Any) -> HostWeights:
    """Call it while the layer has SGLang's own method."""
    owner, config = owner_of(layer), layer.moe_runner_config
    stored = storage_of(owner)
    require_known((owner, known.METHOD), (config, known.CONFIG))
    interleaved = config.gemm1_alpha is not None and config.gate_up_interleaved
    width = stored.width(layer.intermediate_size_per_partition)
    weights = HostWeights(
        layer, stored, Slice(layer.hidden_size_unpadded, width, config.is_gated, interleaved)
    )
    require_known((layer, {*known.LAYER, *weights.parameters}))
    return weights


def read_experts(layer: Any) -> Options:
    """The options of a call that brings its own routes."""
    config = layer.moe_runner_config
    return Options(
        config.top_k,
        activation=_activation(config, layer.runner_backend.is_triton()),
        weight_on_input=config.apply_router_weight_on_input,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
    )


def _activation(config: Any, on_triton: bool) -> Activation:
    name, alpha, cap, limit = (
        config.activation,
        config.gemm1_alpha,
        config.gemm1_clamp_limit,
        config.swiglu_limit,
    )
    require(name in _PLAIN[config.is_gated], f"the kernel has no {name} activation")
    if alpha is cap is limit is None:
        return Activation(name)
    swiglu = name == "silu" and config.is_gated
    if swiglu and limit is None and None not in (alpha, cap):
        return Activation(alpha=alpha, limit=cap, up_offset=1.0)
    if swiglu and alpha is cap is None:
        return Activation(limit=limit)
    # Marlin ignores a cap with no alpha, so there would be nothing to match.
    require(swiglu and alpha is limit is None and on_triton, f"its {name} has a clamp that the kernel lacks")
    return Activation(limit=cap, clamp_after=True)


def output_scale(layer: Any, weights: HostWeights) -> float:
    """What SGLang's runner would multiply the result by."""
    scale = layer.moe_runner_config.routed_scaling_factor
    if scale is None:
        return 1.0
    in_top_k = layer.runner_backend.is_marlin() and weights.storage == storage.MXFP4
    agreed = scale == 1 or in_top_k == bool(layer.should_fuse_routed_scaling_factor_in_topk)
    require(agreed, "its model and its runner disagree on which applies routed_scaling_factor")
    return 1.0 if in_top_k else scale


def add_routing(options: Options, top_k: Any, layer: Any, scale: float) -> Options | None:
    """`options` with the rule of the block's `TopK`, or None if only that can compute the routes."""
    if type(top_k) is not TopK or not is_stock(TopK.forward_cuda, home_of(TopK, "forward_cuda")):
        return None
    rule, settings = top_k.topk_config, get_exec()
    biased, grouped = rule.correction_bias is not None, rule.use_grouped_topk
    if (
        unknown_settings(rule, known.TOP_K)
        or rule.output_format is not TopKOutputFormat.STANDARD
        or rule.top_k != options.top_k
        or top_k.enable_waterfill
        or layer.num_fused_shared_experts
        # These read or change the routes between top-k and the experts.
        or is_expert_remapping_enabled()
        or settings.moe.ep_dispatch_algorithm is not None
        or settings.moe.expert_distribution_recorder_mode is not None
        or settings.features.enable_return_routed_experts
        or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
        or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
        # SGLang's kernels differ on whether softmax takes a bias.
        or (biased and not grouped and rule.scoring_func == "softmax")
    ):
        return None
    if rule.apply_routed_scaling_factor_on_output and rule.routed_scaling_factor is not None:
        scale *= rule.routed_scaling_factor
    score = "sigmoid" if biased and grouped else rule.scoring_func  # whatever it was told
    groups = (rule.num_expert_group, rule.topk_group) if grouped else None
    return with_routing(options, layer.num_experts, score, rule.renormalize, scale, biased, groups)

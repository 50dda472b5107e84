"""Reads a vLLM MoE layer: its options and weights, or a ValueError that says why it stays with vLLM."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.model_loader.utils import get_model_cls

from fused_moe.checks import require
from fused_moe.core.options import Activation, Options
from fused_moe.integrations.serving.calls import with_routing
from fused_moe.integrations.serving.known import is_known_model, require_known, require_none, unknown_settings
from fused_moe.integrations.serving.weights import HostWeights, Slice
from fused_moe.integrations.stock import home_of, is_stock
from fused_moe.integrations.vllm import settings as known
from fused_moe.integrations.vllm.formats import storage_of

_PLAIN = ("silu", "gelu", "gelu_tanh", "silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul")
_ROUTER_METHODS = ("select_experts", "_select_experts", "_compute_routing", "prepare_monolithic_logits")


def tokens_travel(moe: FusedMoEConfig) -> bool:
    """Whether vLLM sends tokens to other ranks' experts."""
    return max(moe.dp_size, moe.pcp_size, moe.sp_size) > 1


def check_supported(layer: RoutedExperts, config: VllmConfig) -> None:
    """Raise if the engine or the layer is set up in a way that the plugin does not serve."""
    if config.model_config is not None:
        model = get_model_cls(config.model_config)
        require(
            is_known_model(model, known.MODELS), f"{model.__name__} may reach into vLLM's own expert kernels"
        )
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    lora = config.lora_config if moe.is_lora_enabled else None
    exchanges = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    require_none(
        {
            "its experts have a forward pass of their own": any(
                getattr(type(layer), name) is not getattr(RoutedExperts, name)
                for name in ("forward_modular", "forward_monolithic")
            ),
            f"its all-to-all backend is {parallel.all2all_backend}": exchanges
            and parallel.all2all_backend not in known.ALL_TO_ALL,
            "its ranks may change while it serves": config.parallel_config.enable_elastic_ep,
            "its LoRA adapters are fully sharded": lora and lora.fully_sharded_loras and moe.tp_size > 1,
            "its LoRA adapters have another dtype": lora and lora.lora_dtype != moe.in_dtype,
            "it takes LoRA adapters under VLLM_BATCH_INVARIANT": lora and envs.VLLM_BATCH_INVARIANT,
            "its shared experts lie among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
            "additional_config is no dict, so compiled graphs could be confused": not isinstance(
                config.additional_config, dict
            ),
        }
    )


def read_weights(layer: RoutedExperts, config: VllmConfig) -> HostWeights:
    """Call it while the layer has vLLM's own method."""
    moe, stored = layer.moe_config, storage_of(layer.quant_method)
    exact = stored.scheme is not None and envs.VLLM_STRICT_QUANT_SCHEME
    require(not exact, "VLLM_STRICT_QUANT_SCHEME asks for vLLM's own rounding of activations")
    if stored.scheme is not None and (
        stored.scheme.encoding != "bytes" or moe.hidden_dim > moe.hidden_dim_unpadded
    ):
        source = str(config.load_config.load_format)
        require(
            source not in known.PROCESSED, f"--load-format {source} brings weights that are repacked already"
        )
    width = stored.width(moe.intermediate_size // moe.tp_size)
    interleaved = moe.activation.value == "swigluoai"
    return HostWeights(layer, stored, Slice(moe.hidden_dim_unpadded, width, moe.is_act_and_mul, interleaved))


def check_settings(layer: RoutedExperts, method: Any, weights: HostWeights) -> None:
    """Raise if the layer, or vLLM's method for it, has a setting that the plugin does not know."""
    moe = layer.moe_config
    _activation(moe)  # for its clearer reasons
    require_known(
        (moe, known.CONFIG),
        (moe.moe_parallel_config, known.PARALLEL),
        (layer, {*known.EXPERTS, *weights.parameters}),
        (method, known.METHOD),
    )
    for name in ("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta"):  # vLLM's backends read either
        require(getattr(layer, name) == getattr(moe, name), f"it has two values of {name}")


def read_experts(layer: RoutedExperts) -> Options:
    """The options of a call that brings its own routes."""
    return Options(
        layer.top_k,
        activation=_activation(layer.moe_config),
        weight_on_input=layer.apply_router_weight_on_input,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )


def _activation(moe: FusedMoEConfig) -> Activation:
    name, limit, alpha, beta = moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    given = {"limit": limit, "alpha": alpha, "up_offset": beta}
    given = {key: value for key, value in given.items() if value is not None}
    if name == "swigluoai_uninterleave" and limit is not None:
        activation = Activation(**given)
    elif name == "swigluoai":
        activation = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
    elif name == "swiglustep":
        activation = Activation(limit=7.0 if limit is None else limit, clamp_after=True)
    else:
        require(name in _PLAIN, f"the kernel has no {name} activation")
        activation = Activation(name.removesuffix("_no_mul"), limit=limit if name == "silu" else None)
    # Some of vLLM's backends apply such a setting and others ignore it, so there is nothing to match.
    require(given.items() <= vars(activation).items(), f"{name} does not take {given}")
    return activation


def add_routing(options: Options, router: FusedMoERouter) -> Options | None:
    """`options` with the router's rule, or None if only the router itself can compute its routes."""
    kind = type(router)
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    if unknown_settings(router, known.ROUTER) or router.top_k != options.top_k:
        return None
    if not all(is_stock(getattr(kind, name), home_of(kind, name)) for name in _ROUTER_METHODS):
        return None
    return with_routing(
        options,
        router.global_num_experts,
        router.scoring_func,
        router.renormalize,
        getattr(router, "routed_scaling_factor", 1.0),
        biased=select_bias(router) is not None,
        groups=(router.num_expert_group, router.topk_group) if kind is GroupedTopKRouter else None,
    )


def select_bias(router: FusedMoERouter) -> Tensor | None:
    """What the router adds to the scores when it chooses."""
    return getattr(router, "e_score_correction_bias", None)

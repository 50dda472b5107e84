"""Reads a vLLM MoE layer: its options and tensors, or a ValueError that says why it stays with vLLM."""

from dataclasses import replace

from torch import Tensor
from vllm import envs
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader.utils import get_model_cls

from fused_moe.checks import require
from fused_moe.core.options import Activation, Groups, Options
from fused_moe.integrations.fp8 import BlockFp8
from fused_moe.integrations.stock import home_of, is_stock
from fused_moe.integrations.vllm import settings as known

_PLAIN = ("silu", "gelu", "gelu_tanh", "silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul")
# vLLM's methods for FP8 weights, and what follows "w13" and "w2" in the names of their block scales.
_FP8_SCALES = {"Fp8MoEMethod": "_weight_scale_inv", "CompressedTensorsW8A8Fp8MoEMethod": "_weight_scale"}
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_ROUTER_METHODS = ("select_experts", "_select_experts", "_compute_routing")


def fp8_scales(layer: RoutedExperts) -> str:
    """The suffix of a layer's FP8 block scales, or "" if it has none."""
    kind = type(layer.quant_method)
    suffix = _FP8_SCALES.get(kind.__name__, "") if kind.__module__.startswith("vllm.") else ""
    return suffix if suffix and layer.quant_method.block_quant else ""


def check_model(config: ModelConfig | None) -> None:
    if config is not None:
        model = get_model_cls(config)
        require(known.is_known_model(model), f"{model.__name__} may reach into vLLM's own expert kernels")


def check_supported(layer: RoutedExperts) -> None:
    plain, fp8 = type(layer.quant_method) is UnquantizedFusedMoEMethod, bool(fp8_scales(layer))
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    forwards = ("forward_modular", "forward_monolithic")
    obstacles = {
        "its weights are neither unquantised nor FP8 in blocks": not (plain or fp8),
        "its FP8 blocks span gate and up": fp8 and moe.activation.value == "swigluoai",
        "its experts have a forward pass of their own": any(
            getattr(type(layer), name) is not getattr(RoutedExperts, name) for name in forwards
        ),
        "it takes LoRA adapters": moe.is_lora_enabled,
        "its tokens travel between ranks": max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1,
        "its experts move between ranks": parallel.enable_eplb,
        "its shared experts lie among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "its hidden size is padded": moe.hidden_dim != moe.hidden_dim_unpadded,
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
    }
    for reason, present in obstacles.items():
        require(not present, reason)
    check_settings(layer)


def check_settings(layer: RoutedExperts) -> None:
    moe = layer.moe_config
    _activation(moe)  # for its clearer reasons
    unknown = known.unknown_settings(moe, known.CONFIG) + known.unknown_settings(layer, known.EXPERTS)
    unknown += known.unknown_settings(moe.moe_parallel_config, known.PARALLEL)
    require(not unknown, f"it sets {' and '.join(unknown)}, which fused_moe does not reproduce")
    for name in ("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta"):  # vLLM's backends read either
        require(getattr(layer, name) == getattr(moe, name), f"it has two values of {name}")


def read_experts(layer: RoutedExperts) -> Options:
    """The options of a call that brings its own routes."""
    activation = _activation(layer.moe_config)
    options = Options(layer.top_k, activation=activation, weight_on_input=layer.apply_router_weight_on_input)
    return replace(options, batch_invariant=envs.VLLM_BATCH_INVARIANT)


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
    kind, biased = type(router), select_bias(router) is not None
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    if known.unknown_settings(router, known.ROUTER) or router.scoring_func not in _SCORES:
        return None
    if not all(is_stock(getattr(kind, name), home_of(kind, name)) for name in _ROUTER_METHODS):
        return None
    groups = None
    if kind is GroupedTopKRouter:
        size, rest = divmod(router.global_num_experts, router.num_expert_group)
        if rest or size < 2 or router.top_k > size * router.topk_group:
            return None
        groups = Groups(router.num_expert_group, router.topk_group, best=2 if biased else 1)
    return replace(
        options,
        top_k=router.top_k,
        score=_SCORES[router.scoring_func],
        renormalize=bool(router.renormalize),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        groups=groups,
    )


def select_bias(router: FusedMoERouter) -> Tensor | None:
    return getattr(router, "e_score_correction_bias", None)


def read_fp8(layer: RoutedExperts) -> BlockFp8:
    method = layer.quant_method
    # Where a tensor-parallel slice cuts through the checkpoint's blocks, vLLM loads smaller ones.
    rows, cols = getattr(method, "scale_block_size", method.weight_block_size)
    names = ("gate", "up", "down") if layer.moe_config.activation.is_gated else ("up", "down")
    return BlockFp8(dict.fromkeys(names, (rows, cols)), read_tensors(layer, fp8_scales(layer)))


def read_tensors(layer: RoutedExperts, scales: str) -> dict[str, Tensor]:
    """Views of this rank's slice, without the padding that vLLM allocates for its own kernels."""
    moe = layer.moe_config
    width = moe.intermediate_size // moe.tp_size
    stored = layer.w2_weight.shape[-1]
    if not moe.activation.is_gated:
        rows = {"up": slice(width)}
    elif moe.activation.value == "swigluoai":
        rows = {"gate": slice(0, 2 * width, 2), "up": slice(1, 2 * width, 2)}
    else:
        rows = {"gate": slice(width), "up": slice(stored, stored + width)}
    tensors = {name: layer.w13_weight[:, part] for name, part in rows.items()}
    if moe.has_bias:
        tensors |= {f"{name}_bias": layer.w13_bias[:, part] for name, part in rows.items()}
        tensors["down_bias"] = layer.w2_bias
    if scales:
        halves = getattr(layer, f"w13{scales}").chunk(len(rows), dim=1)
        tensors |= {f"{name}_scales": half for name, half in zip(rows, halves, strict=True)}
        tensors["down_scales"] = getattr(layer, f"w2{scales}")
    if layer.expert_map is not None:
        tensors["expert_map"] = layer.expert_map
    return tensors | {"down": layer.w2_weight[..., :width]}

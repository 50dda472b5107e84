"""What the plugin knows of vLLM 0.36: its models, and each setting that is reproduced or does not matter.

Any other setting must be off, so that a feature of a later version stays with vLLM.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import nn

from fused_moe.integrations.stock import is_off

# These call their MoE layers, and ask before they use vLLM's kernels directly. Ergo and Flint do not ask.
_MODELS = (
    "vllm.model_executor.",
    *(
        f"vllm.models.{name}."
        for name in (
            "beam", "common", "deepseek_v32", "deepseek_v4", "deepseek_v41", "dots3_note", "glm5next",
            "hy_v4", "hy_v4_flash", "inkling", "minicpm5_moe", "minimax_m3", "mistral", "nemotron_h",
            "qwen3_5", "qwen4_exp", "step5",
        )
    ),
)  # fmt: skip
CONFIG = (
    "num_experts", "experts_per_token", "hidden_dim", "intermediate_size", "num_local_experts",
    "num_logical_experts", "activation", "device", "routing_method", "moe_parallel_config", "in_dtype",
    "router_logits_dtype", "hidden_dim_unpadded", "intermediate_size_per_partition",
    "intermediate_size_per_partition_unpadded", "intermediate_pad", "max_num_tokens", "max_capture_size",
    "elastic_ep_max_dp_size", "has_bias", "has_hash_routing", "require_decomposed_backend",
    "shared_expert_prefix", "skip_final_all_reduce", "swiglu_limit", "swiglu_alpha", "swiglu_beta",
    "qat_activation_key",
)  # fmt: skip
PARALLEL = (
    "tp_size", "pcp_size", "dp_size", "ep_size", "sp_size", "tp_rank", "pcp_rank", "dp_rank", "ep_rank",
    "use_ep", "all2all_backend",
)  # fmt: skip
_RULE = (
    "top_k", "global_num_experts", "renormalize", "scoring_func", "routed_scaling_factor", "num_expert_group",
    "topk_group", "e_score_correction_bias",
)  # fmt: skip
ROUTER = (*_RULE, "image_sentinel_lo", "num_fused_shared_experts", "shared_expert_weight", "skip_padding")
EXPERTS = (
    *_RULE, "use_grouped_topk", "custom_routing_function", "hash_indices_table", "layer_name", "moe_config",
    "quant_config", "quant_method", "ckpt_gate_proj_name", "ckpt_down_proj_name", "ckpt_up_proj_name",
    "is_fused_checkpoint_transposed", "_loaded_expert_biases", "hidden_size",
    "intermediate_size_per_partition", "local_num_experts", "num_experts", "params_dtype", "orig_dtype",
    "expert_map_manager", "expert_placement_strategy", "_expert_map", "activation", "swiglu_limit",
    "swiglu_alpha", "swiglu_beta", "apply_router_weight_on_input", "weight_block_size",
    *(
        f"{matrix}_{part}"
        for matrix in ("w13", "w2")
        for part in ("weight", "bias", "weight_scale", "weight_scale_inv")
    ),
)  # fmt: skip
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def is_known_model(model: type) -> bool:
    bases = (base for base in model.__mro__ if issubclass(base, nn.Module) and base is not nn.Module)
    return all(f"{base.__module__}.".startswith(_MODELS) for base in bases)


def unknown_settings(owner: Any, known: Collection[str]) -> list[str]:
    """The attributes of a module or a dataclass that are on, and not among `known`."""
    values = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, nn.Module):
        values = {name: values[name] for name in values.keys() - _OF_ANY_MODULE}
        values |= owner._parameters | owner._buffers | owner._modules
    elif dataclasses.is_dataclass(owner):
        for field in dataclasses.fields(owner):
            value = getattr(owner, field.name)
            is_default = type(value) is type(field.default) and value == field.default
            values[field.name] = None if is_default else value
    return sorted(name for name, value in values.items() if name not in known and not is_off(value))

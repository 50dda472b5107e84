"""What the plugin knows of vLLM 0.36: its models, and each setting that is reproduced or does not matter."""

# These call their MoE layers, and ask before they use vLLM's kernels directly. Ergo and Flint do not ask.
MODELS = (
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
    "qat_activation_key", "is_lora_enabled",
)  # fmt: skip
PARALLEL = (
    "tp_size", "pcp_size", "dp_size", "ep_size", "sp_size", "tp_rank", "pcp_rank", "dp_rank", "ep_rank",
    "use_ep", "all2all_backend", "enable_eplb",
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
    "w13_bias", "w2_bias", "num_groups_w13", "num_groups_w2", "expert_global_to_physical",
    "expert_physical_to_global", "expert_local_to_global",
)  # fmt: skip
METHOD = (
    "moe", "quant_config", "weight_quant", "input_quant", "supports_pre_processed_weights",
    # The choice among vLLM's own kernels, and their workings
    "experts_cls", "unquantized_backend", "fp8_backend", "int8_backend", "wna16_backend", "wna16_moe_backend",
    "mxfp4_backend", "nvfp4_backend", "use_marlin", "is_marlin", "max_capture_size", "_cache_permute_indices",
    "_forward_method", "weight_quant_key",
    # Sizes and layouts, which the decoders check against the parameters
    "block_quant", "weight_block_size", "moe_block_shape", "scale_block_size", "weight_scale_name",
    "weight_scale_refine", "symmetric", "num_bits", "packed_factor", "strategy", "group_size", "quant_type",
    "weight_dtype", "num_experts", "intermediate_size", "hidden_size",
    # How vLLM would round the activations. The kernel scales them by their own values, or leaves them wide.
    "activation_key", "per_act_token_quant", "per_token_activation", "static_input_scales", "use_a16",
    "use_global_sf", "uses_input_scales",
)  # fmt: skip
PROCESSED = ("modelexpress", "runai_streamer_sharded", "sharded_state", "tensorizer")  # load formats
ALL_TO_ALL = (
    "allgather_reducescatter", "alltoall_batched", "deepep_high_throughput", "deepep_low_latency",
    "deepep_v2", "flashinfer_all2allv", "flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided",
    "mooncake_ep", "nixl_ep",
)  # fmt: skip

# Shared experts that compute `down_proj(silu(gate) * up)`, and Qwen's `sigmoid(expert_gate(x))` times that.
SHARED_EXPERTS = tuple(
    f"vllm.model_executor.models.{name}"
    for name in ("deepseek_v2.DeepseekV2MLP", "glm4_moe.Glm4MoeMLP", "qwen3_moe.Qwen3MoeMLP")
)
SHARED = ("gate_up_proj", "down_proj", "act_fn", "expert_gate")
# Every name in the code that a wider launch bypasses. If the code has gained one, the launch stays narrower.
BYPASSED = {
    "MoERunner._forward_impl": (
        "routed_experts", "_ensure_moe_quant_config_init", "_shared_experts", "maybe_forward_async", "gate",
        "_fse_fuse_gate", "dispatch_unquantized_gemm", "_combined_gate_weight", "_sequence_parallel_context",
        "_maybe_dispatch", "_apply_quant_method", "_maybe_combine",
    ),
    "MoERunner.forward": (
        "apply_routed_input_transform", "_maybe_pad_hidden_states", "_forward_entry", "_encode_layer_name",
        "moe_config", "hidden_dim_unpadded", "_quant_method", "has_unpadded_output", "_unpack", "cast",
        "torch", "Tensor", "_fused_output_is_reduced", "_maybe_reduce_routed_output_before_transform",
        "_maybe_reduce_shared_expert_output", "_maybe_apply_routed_scale_to_output", "getattr",
        "routed_output_transform", "apply_routed_output_transform", "_maybe_reduce_final_output",
        "_maybe_add_zero_expert_output",
    ),
    "shared expert": (*SHARED, "maybe_fused_act_quant", "F", "sigmoid"),
}  # fmt: skip

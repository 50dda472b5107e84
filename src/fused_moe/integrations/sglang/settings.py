"""What the plugin knows of SGLang 1.0.1: its models, and the settings that are reproduced or harmless."""

# Blocks that only call their experts, and hand them the result of their `topk` unread.
BLOCKS = tuple(
    f"sglang.srt.models.{name}."
    for name in (
        "deepseek_v2", "glm4_moe", "glm4_moe_lite", "gpt_oss", "granitemoe", "minimax_m2",
        "mixtral", "nemotron_h", "olmoe", "phimoe", "qwen2_moe", "qwen3_moe",
    )
)  # fmt: skip
# Models that leave the experts to those blocks.
MODELS = (
    *BLOCKS,
    *(
        f"sglang.srt.models.{name}."
        for name in ("deepseek_nextn", "qwen3_5", "qwen3_next", "qwen3_vl", "qwen3_vl_moe")
    ),
)
# These read a checkpoint. The others bring weights in the order of whichever kernel their source used.
LOAD_FORMATS = (
    "auto", "dummy", "fastsafetensors", "instanttensor", "mistral", "npcache", "pt", "runai_streamer",
    "safetensors",
)  # fmt: skip
CONFIG = (
    "num_experts", "num_local_experts", "hidden_size", "intermediate_size_per_partition", "layer_id", "top_k",
    "num_fused_shared_experts", "params_dtype", "routing_method_type", "runner_backend", "activation",
    "is_gated", "apply_router_weight_on_input", "inplace", "routed_scaling_factor", "gemm1_alpha",
    "gemm1_clamp_limit", "swiglu_limit", "gate_up_interleaved", "layer",
)  # fmt: skip
LAYER = (
    "params_dtype", "serves_fused_mxfp4", "layer_name", "layer_id", "is_draft", "uses_expert_location",
    "top_k", "hidden_size", "hidden_size_unpadded", "num_experts", "with_bias", "num_fused_shared_experts",
    "moe_ep_size", "moe_ep_rank", "moe_tp_size", "moe_tp_rank", "_num_global_routed", "_expert_storage_rank",
    "_num_local_routed", "num_local_experts", "_has_fused_shared", "_pending_fp8_shared_weights",
    "_pending_fp8_shared_scales", "intermediate_size_per_partition", "reduce_results",
    "use_presharded_weights", "quant_config", "moe_runner_config", "quant_method", "scheme", "runner",
    "runner_backend", "dispatcher", "swiglu_alpha", "swiglu_clamp_limit",
    "should_fuse_routed_scaling_factor_in_topk", "routing_method_type", "weight_block_size",
    "w13_weight_bias", "w2_weight_bias",
    # Marlin's workings
    "marlin_state", "_original_shapes", "w13_g_idx_sort_indices", "w2_g_idx_sort_indices",
)  # fmt: skip
METHOD = (
    "quant_config", "weight_quant", "input_quant", "moe_runner_config", "prefix", "with_bias",
    # The choice among SGLang's own kernels, and their workings
    "runner", "kernel", "use_marlin", "cutlass_fp8_supported", "_configured_runner_backend",
    "_moe_runner_backend", "_owns_moe_runner", "_cache_permute_indices", "flashinfer_mxfp4_moe_precision",
    "is_k_full", "num_gpu_experts", "fuse_routed_scaling_factor_in_topk", "_forward_method",
    # Sizes and layouts, which the decoders check against the parameters
    "block_quant", "weight_block_size", "w2_weight_block_size", "num_bits", "packed_factor", "strategy",
    "group_size", "actorder", "sym", "num_experts", "hidden_size", "intermediate_size_per_partition",
    "hidden_pad", "intermediate_pad",
    # How SGLang would round the activations
    "static_input_scales", "has_input_global_scale",
)  # fmt: skip
TOP_K = (
    "top_k", "use_grouped_topk", "topk_group", "num_expert_group", "renormalize", "shared_experts",
    "correction_bias", "routed_scaling_factor", "apply_routed_scaling_factor_on_output", "output_format",
    "runner_backend", "routing_method_type", "scoring_func", "allow_routed_experts_capture", "layer_id",
    "fused_shared_experts_scaling_factor",
)  # fmt: skip

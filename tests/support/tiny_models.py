"""Small random instances of transformers' own classes: the oracle for `load` and `patch`."""

import dataclasses
import importlib
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

transformers = pytest.importorskip("transformers")

# H = 2I, so that a wrong transposition of gate_up fits the shapes and only the values can show it.
HIDDEN, WIDTH, EXPERTS, TOP_K = 32, 16, 8, 2

# Each config takes those of these fields that it has.
_COMMON = dict(
    vocab_size=64, hidden_size=HIDDEN, intermediate_size=WIDTH, moe_intermediate_size=WIDTH,
    num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, head_dim=16,
    max_position_embeddings=64,
    pad_token_id=0, bos_token_id=1, eos_token_id=2, rms_norm_eps=0.01, norm_eps=0.01, layer_norm_epsilon=0.01,
    num_experts=EXPERTS, num_local_experts=EXPERTS, n_routed_experts=EXPERTS, num_experts_per_tok=TOP_K,
    n_group=4, topk_group=2, routed_scaling_factor=2.5, residual_multiplier=0.22, first_k_dense_replace=1,
    n_shared_experts=2, num_shared_experts=2, shared_expert_intermediate_size=24, shared_intermediate_size=24,
    moe_shared_expert_intermediate_size=24, intermediate_size_mlp=24, num_dense_layers=1,
    kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16,
    index_n_heads=2, index_head_dim=16, linear_key_head_dim=8, linear_value_head_dim=8,
    linear_num_key_heads=2, linear_num_value_heads=2, mamba_n_heads=4, mamba_d_state=4,
    moe_num_experts=EXPERTS, moe_k=TOP_K, moe_topk=TOP_K, top_k_experts=TOP_K, moe_num_shared_experts=2,
    share_expert_dim=24, shared_experts_intermediate_size=12, dense_intermediate_size=24, swiglu_limit=3.0,
    route_scale=2.5, router_scaling_factor=2.5, moe_router_scaling_factor=2.5, moe_routed_scaling_factor=2.5,
    o_lora_rank=8, o_groups=2, linear_head_dim=8, linear_num_heads=2, enable_moe_block=True,
    vocab_size_per_layer_input=64, hidden_size_per_layer_input=0,
)  # fmt: skip
_ATTENTION = {"layer_types": ["full_attention"] * 2}
_LATENT = {"head_dim": 8}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_LONGCAT = dict(
    num_layers=2, num_hidden_layers=4, ffn_hidden_size=24, expert_ffn_hidden_size=WIDTH, moe_topk=TOP_K,
    zero_expert_num=4,
)  # fmt: skip
_SPECIAL = {
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": _ATTENTION,
    "qwen3_5_moe_text": _ATTENTION,
    "granitemoehybrid": _ATTENTION,
    "lfm2_moe": _ATTENTION,
    "deepseek_v2": _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT,
    "glm4v_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    },
    "llama4_text": {"num_experts_per_tok": 1},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "longcat_flash": _LATENT | _LONGCAT,
    "jamba": {"attn_layer_period": 1, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "gpt_oss": {"swiglu_limit": 7.0},  # 5.17 ignores the config's
    "deepseek_v4": {
        "mlp_layer_types": ["hash_moe", "moe"],
        "layer_types": ["sliding_attention"] * 2,
        "head_dim": 64,
    },
    "step3p5": _SPARSE | {"sliding_window": 8, "swiglu_limits": [0, 3.0], "swiglu_limits_shared": [0, 3.0]},
    "cohere2_moe": {"shared_expert_combination_strategy": "sum"},
    "axk2": {"n_group": None, "topk_group": None},
    "flint": {"mlp_only_layers": [0]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [WIDTH, 8]},
    **dict.fromkeys(("mistral_large4_text", "beam", "deepseek_ocr2_text", "unlimited_ocr_text"), _SPARSE),
    "glm5_next_text": _SPARSE | {"qk_rope_head_dim": 0},
    "hy_v4_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    },
    "mimo_v2_flash": _ATTENTION | {"head_dim": 24},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 24},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [EXPERTS] * 2, "adapter_in_dim": HIDDEN},
    "kolibri1_1": {"index_num_heads": 1},
    "vitpose_backbone": {"part_features": 8},
    "zaya": {"num_experts_per_tok": 1},
    "dbrx": {
        "d_model": HIDDEN,
        "n_heads": 2,
        "n_layers": 2,
        "attn_config": {"clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": WIDTH, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K},
    },
}
_CLASSES = {
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
    "qwen3_omni_moe_talker_text": "Qwen3OmniMoeTalkerModel",
}


def tiny_config(model_type, **changes):
    """`model_type` may be the class of the config too."""
    kind = transformers.CONFIG_MAPPING[model_type] if isinstance(model_type, str) else model_type
    fields = {field.name for field in dataclasses.fields(kind)}
    common = {name: value for name, value in _COMMON.items() if name in fields}
    return kind(**common | _SPECIAL.get(kind.model_type, {}) | changes)


def tiny_model(model_type, **changes):
    """A two-layer model whose layer 1 is an MoE layer."""
    config = tiny_config(model_type, **changes)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if causal or type(config) in transformers.MODEL_MAPPING:
        build = (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config
    else:
        code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
        build = getattr(
            code, _CLASSES.get(model_type) or type(config).__name__.replace("Config", "Model")
        )._from_config
    return randomized(build(config, experts_implementation="eager"))


def randomized(module):
    """Stock initialisation leaves routers, biases and norms at zero or one, which would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.2 if "attn" in name or "correction" in name else 0.4)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(tensor.shape[1]).indices)
    return module.eval().requires_grad_(False)


def decoder_layer(model, index=1):
    pattern = rf"(?!.*visual).*(layers|blocks)\.{index}"
    return next(module for name, module in model.named_modules() if re.fullmatch(pattern, name))


def block_of(model, index=1):
    return next(child for child in decoder_layer(model, index).children() if hasattr(child, "experts"))


def first(result):
    return result[0] if isinstance(result, tuple) else result


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


class Ops(TorchDispatchMode):
    """Records the ops that do work: not views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.names.append(op.name())
            self.last_arguments = args
        return op(*args, **kwargs or {})

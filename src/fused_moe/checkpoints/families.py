"""One row per model family: its routing rule, its sizes and its tensors' names.

Safetensors, GGUF, adapters and `patch` all read these rows. Most new ones are `like` a row that exists.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fused_moe.checkpoints.family import LATENT, Family, Gguf, InputNorm, Routing, read_activation
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require
from fused_moe.core.options import Activation, Options

_SHARED_LIMIT = "swiglu_limit_shared"  # only GGUF files have one


def _gpt_oss_activation(settings: Settings) -> Activation:
    alpha, limit = settings.number("swiglu_alpha"), settings.number("swiglu_limit")
    return Activation(alpha=alpha, limit=limit, up_offset=1.0)


def _limit(settings: Settings, key: str) -> float | None:
    return settings.number(key) if settings.values.get(key) else None


def _clamped(settings: Settings, key: str = "swiglu_limit") -> Activation:
    return replace(read_activation(settings, "hidden_act"), limit=_limit(settings, key))


def _clamped_shared(settings: Settings) -> Activation:
    return _clamped(settings, _SHARED_LIMIT if _SHARED_LIMIT in settings.values else "swiglu_limit")


def _clamped_silu(settings: Settings) -> Activation:
    """Its routed experts ignore `hidden_act`, and its shared one does not."""
    settings.require_values({"hidden_act": "silu"})
    return _clamped(settings)


def _clamped_after(key: str) -> Callable[[Settings], Activation]:
    def read(settings: Settings) -> Activation:
        limit = _limit(settings, key)
        return replace(read_activation(settings, "hidden_act"), limit=limit, clamp_after=limit is not None)

    return read


def _kimi_activation(settings: Settings) -> Activation:
    if settings["hidden_act"] != "situ":
        return read_activation(settings, "hidden_act")
    softcap, up_softcap = (_limit(settings, f"activation_situ_{key}") for key in ("beta", "linear_beta"))
    return Activation(softcap=softcap or 1.0, up_softcap=up_softcap)


def _mimo_routing(settings: Settings) -> Options:
    """Its released configs have a scale of null."""
    return replace(_V3_ROUTING, scale=1.0 if settings[_SCALE] is None else _SCALE)(settings)


def _cohere_routing(settings: Settings) -> Options:
    score = settings.choice("expert_selection_fn", ("softmax", "sigmoid"))
    only = {"shared_expert_combination_strategy": "sum"} if settings["num_shared_experts"] else {}
    return Routing(score, True if score == "softmax" else _RENORMALIZE, only=only)(settings)


def _dbrx_activation(settings: Settings) -> Activation:
    function = settings.within("ffn_act_fn")
    return read_activation(function, "name") if "name" in function.values else Activation()


def _dbrx_routing(settings: Settings) -> Options:
    return Routing(renormalize=settings.choice("moe_normalize_expert_weights", (1, None)) == 1)(settings)


def _deepseek_v2_routing(settings: Settings) -> Options:
    grouped = settings.choice("topk_method", ("greedy", "group_limited_greedy")) != "greedy"
    return Routing(renormalize=False, scale=_SCALE, grouped=grouped)(settings)


def _linears(module: str, roles: str = "", **names: str) -> dict[str, str]:
    names = names or {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    return {roles + role: f"{module}.{name}.weight".removeprefix(".") for role, name in names.items()}


_RENORMALIZE, _SCALE = "norm_topk_prob", "routed_scaling_factor"
_RENORMALIZED = {_RENORMALIZE: True}
_POST_ATTENTION = "post_attention_norm"
_BIAS = "e_score_correction_bias"
_ROUTER = {"router": "gate.weight"}
_UNGATED = {"up": "up_proj", "down": "down_proj"}
_WEIGHTS = {"gate": "w1", "up": "w3", "down": "w2"}
_SHARED = _linears("shared_experts", "shared_")
_NUMBERED_SHARED = _linears("shared_experts", "shared_", **_WEIGHTS)
_V3_ROUTING = Routing("sigmoid", _RENORMALIZE, _SCALE, 1e-20, grouped=True)
_SCALED_SIGMOID = Routing("sigmoid", scale=_SCALE)
_GREEDY = {"topk_method": "greedy"}
_UNGROUPED = {"n_group": 1, "topk_group": 1}

_STACKED = Layout("mlp", {**_ROUTER, "gate_up": "experts.gate_up_proj", "down": "experts.down_proj"})
_SEPARATE = Layout("mlp", _ROUTER | _linears("experts.{}"))
_NUMBERED = Layout("block_sparse_moe", _ROUTER | _linears("experts.{}", **_WEIGHTS))
_TRANSPOSED = replace(_STACKED, transposed=("gate_up", "down"))
_GPT_OSS = replace(_TRANSPOSED, interleaved=True).but(
    router="router.weight", router_bias="router.bias",
    gate_up_bias="experts.gate_up_proj_bias", down_bias="experts.down_proj_bias",
)  # fmt: skip
_DBRX = Layout(
    "ffn",
    dict(router="router.layer.weight", gate="experts.mlp.w1", up="experts.mlp.v1", down="experts.mlp.w2"),
    transposed=("down",), flat=True,
)  # fmt: skip

# The rows that others are like.
_MIXTRAL = Family("MixtralSparseMoeBlock", Routing(), _STACKED, _NUMBERED, Gguf("llama"), "intermediate_size")
_QWEN3 = Family(
    "Qwen3MoeSparseMoeBlock", Routing(renormalize=_RENORMALIZE), _STACKED, _SEPARATE,
    Gguf("qwen3moe", _RENORMALIZED),
)  # fmt: skip
_QWEN2 = _QWEN3.like(
    "Qwen2MoeSparseMoeBlock", Gguf("qwen2moe"), shared_width=("shared_expert_intermediate_size",)
).naming(**_linears("shared_expert", "shared_"), shared_router="shared_expert_gate.weight")
_GRANITE = _MIXTRAL.like(
    "GraniteMoeMoE", Gguf("granitemoe"),
    memory=_STACKED.but("block_sparse_moe", router="router.weight"),
    disk=Layout(
        "block_sparse_moe",
        dict(router="router.layer.weight", gate_up="input_linear.weight", down="output_linear.weight"),
    ),
    norm=InputNorm(residual="residual_multiplier"), defaults={"residual_multiplier": 1.0},
)  # fmt: skip
_GRANITE_SHARED = _GRANITE.like(
    "GraniteMoeSharedMoE", shared_width=("shared_intermediate_size",),
    beside=_linears("shared_mlp", "shared_", gate_up="input_linear", down="output_linear"),
)  # fmt: skip
_DEEPSEEK_V2 = _QWEN3.like(
    "DeepseekV2Moe", Gguf("deepseek2", _GREEDY), routing=_deepseek_v2_routing,
    shared_width=("n_shared_experts", "moe_intermediate_size"),
    assumes={"scoring_func": "softmax", _RENORMALIZE: False},  # only DeepSeek's own code obeys these
).naming(**_SHARED)  # fmt: skip
_DEEPSEEK_V3 = _DEEPSEEK_V2.like(
    "DeepseekV3MoE", Gguf("deepseek2"), routing=_V3_ROUTING,
    assumes={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
).naming(select_bias=f"gate.{_BIAS}")  # fmt: skip
_GLM = _DEEPSEEK_V3.like("Glm4MoeMoE", Gguf("glm4moe", norm=_POST_ATTENTION), defaults=_UNGROUPED)
_LIMIT_KEYS = {"swiglu_limit": "swiglu_clamp_exp", _SHARED_LIMIT: "swiglu_clamp_shexp"}
_GLM5 = _GLM.like(
    "Glm5NextTextMoE", Gguf("glm5-next", keys=_LIMIT_KEYS), activation=_clamped_silu, norm=None,
    shared_activation=_clamped_shared, defaults=_UNGROUPED | {"swiglu_limit": 10.0},
    per_layer=tuple(_LIMIT_KEYS),
)  # fmt: skip
_HY4 = _GLM5.like(
    "HYV4MoE", Gguf("hy_v4", keys=_LIMIT_KEYS), shared_activation=lambda _: Activation(),
    others=(_GLM.memory.but(shared_gate="shared_experts.linear_gate.weight"),),  # as `save_pretrained` has it
)  # fmt: skip
_MISTRAL4 = _DEEPSEEK_V2.like(
    "Mistral4MoE", Gguf("mistral4"),
    routing=Routing("softmax", _RENORMALIZE, _SCALE, 1e-20, grouped=True, best=2),
    defaults=_UNGROUPED | _RENORMALIZED | {_SCALE: 1.0}, assumes={},
)  # fmt: skip
_KIMI_KEYS = {
    _RENORMALIZE: "moe_renormalize", "n_group": "num_expert_group", "n_shared_experts": "num_shared_experts",
    "num_experts_per_tok": "num_experts_per_token", LATENT: "routed_expert_hidden_size",
}  # fmt: skip
_STEP_LIMITS = {
    "swiglu_limits": "expert_swiglu_limit_list",
    "swiglu_limits_shared": "share_expert_swiglu_limit_list",
}
_STEP_ACTIVATIONS: dict[str, Any] = {
    "activation": _clamped_after("swiglu_limits"),
    "shared_activation": _clamped_after("swiglu_limits_shared"),
    "per_layer": tuple(_STEP_LIMITS),
}
_STEP_KEYS = {"swiglu_limits": "swiglu_clamp_exp", "swiglu_limits_shared": "swiglu_clamp_shexp"}
_KIMI = _GLM.like(
    "KimiLinearMoE", Gguf("kimi-linear", _RENORMALIZED),
    disk=_NUMBERED.but(select_bias=f"gate.{_BIAS}", **_SHARED), activation=_kimi_activation,
    spellings=_KIMI_KEYS, assumes={"moe_router_activation_func": "sigmoid"},
    outside=_linears(
        "", latent_in="routed_expert_down_proj", latent_norm="routed_expert_norm",
        latent_out="routed_expert_up_proj",
    ),
)  # fmt: skip
_KIMI_K3 = Gguf(
    "kimi-k3", {"hidden_act": "situ"},
    keys={f"activation_situ_{key}": f"activation.situ_{key}" for key in ("beta", "linear_beta")},
    names=_linears(
        "", latent_in="ffn_routed_down", latent_norm="ffn_routed_norm", latent_out="ffn_routed_up"
    ),
)  # fmt: skip
_UNGATED_SHARED = _QWEN2.without("shared_router")
_GEMMA = Layout(
    "", {**_STACKED.names, "router": "router.proj.weight", "expert_scale": "router.per_expert_scale"}
)

# By the `model_type` of config.json, or of its `text_config`.
FAMILIES = {
    "mixtral": _MIXTRAL,
    "minimax": _MIXTRAL.like("MiniMaxSparseMoeBlock", norm=None),
    "minimax_m2": _MIXTRAL.like(
        "MiniMaxM2SparseMoeBlock", Gguf("minimax-m2"), routing=Routing("sigmoid"),
        assumes={"scoring_func": "sigmoid"},
    ).naming(select_bias=_BIAS),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN2.like(
        "Qwen3NextSparseMoeBlock", Gguf("qwen3next", _RENORMALIZED, _POST_ATTENTION),
        norm=InputNorm(offset=1.0),
    ),
    "qwen3_5_moe_text": _QWEN2.like(
        "Qwen3_5MoeSparseMoeBlock", Gguf("qwen35moe", norm=_POST_ATTENTION), routing=Routing(),
        norm=InputNorm(offset=1.0), assumes=_RENORMALIZED,
    ),
    "qwen3_vl_moe_text": Family(
        "Qwen3VLMoeTextSparseMoeBlock", Routing(), _STACKED, _TRANSPOSED, Gguf("qwen3vlmoe"),
        assumes=_RENORMALIZED,
    ),
    "olmoe": _QWEN3.like(
        "OlmoeSparseMoeBlock", Gguf("olmoe"), width="intermediate_size", defaults={"rms_norm_eps": 1e-5}
    ),
    "flex_olmo": _QWEN3.like("FlexOlmoSparseMoeBlock", width="intermediate_size", norm=None),
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE_SHARED,
    "granitemoehybrid": _GRANITE_SHARED.like("GraniteMoeHybridMoE", Gguf("granitehybrid")),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3.like("DeepseekV32MoE", Gguf("deepseek32")),
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM.like("Glm4MoeLiteMoE"),
    "glm4v_moe_text": _GLM.like("Glm4vMoeTextMoE"),
    "glm_moe_dsa": _GLM.like("GlmMoeDsaMoE", Gguf("glm-dsa")),
    "dots1": _GLM.like("Dots1MoE", Gguf("dots1"), assumes={}),
    "solar_open": _GLM.like("SolarOpenMoE"),
    "exaone_moe": _GLM.like(
        "ExaoneMoeSparseMoEBlock", Gguf("exaone-moe"), disk=_GLM.disk.but(select_bias=_BIAS),
        shared_width=("num_shared_experts", "moe_intermediate_size"),
    ),
    "gpt_oss": Family(
        "GptOssMLP", Routing(), _GPT_OSS, _GPT_OSS, Gguf("gpt-oss", norm=_POST_ATTENTION),
        "intermediate_size", activation=_gpt_oss_activation, returns=("y", "weights"),
        defaults={"swiglu_alpha": 1.702, "swiglu_limit": 7.0}, declares_transposed=True,
    ),
    "llama4_text": Family(
        "Llama4TextMoe", Routing("sigmoid", False, weight_on_input=True), _TRANSPOSED, _TRANSPOSED,
        Gguf("llama4"), "intermediate_size", ("intermediate_size",), returns=("y", "logits"), flattens=True,
    ).naming("feed_forward", router="router.weight", **_linears("shared_expert", "shared_")),
    "dbrx": Family(
        "DbrxFFN", _dbrx_routing, _DBRX, _DBRX, Gguf("dbrx", norm="attn_output_norm"), "ffn_hidden_size",
        activation=_dbrx_activation, norm=InputNorm("norm_attn_norm.norm_2.weight", 1e-5, "layer"),
        defaults={"moe_normalize_expert_weights": 1.0},
    ),
    "nemotron_h": Family(
        "NemotronHMoE", _V3_ROUTING,
        Layout("mixer", {**_ROUTER, "up": "experts.up_proj", "down": "experts.down_proj"}),
        Layout("mixer", _ROUTER | _linears("experts.{}", **_UNGATED)),
        Gguf(
            "nemotron_h_moe", {"mlp_hidden_act": "relu2"}, "attn_norm",
            names=_linears("", latent_in="ffn_latent_down", latent_out="ffn_latent_up"),
        ),
        shared_width=("moe_shared_expert_intermediate_size",), activation="mlp_hidden_act",
        norm=InputNorm("norm.weight", "layer_norm_epsilon"),
        outside={"latent_in": "fc1_latent_proj.weight", "latent_out": "fc2_latent_proj.weight"},
    ).naming(select_bias=f"gate.{_BIAS}", **_linears("shared_experts", "shared_", **_UNGATED)),
    "jamba": Family(
        "JambaSparseMoeBlock", Routing(renormalize=False), _STACKED, _SEPARATE, Gguf("jamba"),
        "intermediate_size", norm=InputNorm("pre_ff_layernorm.weight"),
    ).naming("feed_forward", router="router.weight"),
    "lfm2_moe": Family(
        "Lfm2MoeSparseMoeBlock", Routing("sigmoid", _RENORMALIZE, _SCALE, 1e-6), _STACKED, _NUMBERED,
        Gguf("lfm2moe", _RENORMALIZED), activation=lambda _: Activation(),
        norm=InputNorm("ffn_norm.weight", "norm_eps"), assumes={"use_expert_bias": True},
    ).naming("feed_forward", select_bias="expert_bias"),
    # transformers 5.17 pads the stack and later versions do not. Unfused, the latter is as released.
    # It ignores the three keys of `assumes`.
    "longcat_flash": Family(
        "LongcatFlashMoE", Routing(renormalize=False, scale=_SCALE, identity_experts="zero_expert_num"),
        replace(_STACKED, padded=True), _STACKED, width="expert_ffn_hidden_size", norm=None,
        assumes={"zero_expert_type": "identity", _RENORMALIZE: False, "router_bias": False},
    ).naming(router="router.classifier.weight", select_bias=f"router.{_BIAS}"),
    "gemma4_text": Family(
        "", Routing(), _GEMMA, _GEMMA,
        Gguf(
            "gemma4", names={"router_norm": "ffn_gate_inp.scale", "expert_scale": "ffn_down_exps.scale"},
            dense=True,
        ),
        activation="hidden_activation", norm=None,
        spellings={"num_experts_per_tok": "top_k_experts"}, outside={"router_norm": "router.scale"},
        defaults={"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
    ),
    # It has one shared expert and renormalises, whatever its config says.
    "deepseek_v4": _DEEPSEEK_V3.like(
        "DeepseekV4SparseMoeBlock",
        Gguf("deepseek4", keys=_LIMIT_KEYS, names={"hash_table": "ffn_gate_tid2eid.weight"}),
        routing=Routing("sqrt_softplus", True, _SCALE, 1e-20),
        disk=Layout("ffn", _NUMBERED.names).but(select_bias="gate.bias", **_NUMBERED_SHARED),
        shared_width=("moe_intermediate_size",), activation=_clamped, norm=None,
        shared_activation=_clamped_shared,
        defaults={"swiglu_limit": 10.0, _SCALE: 1.5},
        assumes={"scoring_func": "sqrtsoftplus"} | _RENORMALIZED,
        per_layer=("mlp_layer_types", *_LIMIT_KEYS), outside={"hash_table": "gate.tid2eid"},
    ),
    "kimi_linear": _KIMI,  # Kimi-K3's `text_config` says so too
    "kimi_k3": _KIMI.like("", _KIMI_K3),
    "minimax_m3_vl_text": Family(
        "MiniMaxM3VLSparseMoeBlock", _SCALED_SIGMOID,
        _STACKED.but(
            select_bias=f"gate.{_BIAS}",
            **_linears("shared_experts", "shared_", gate_up="gate_up_proj", down="down_proj"),
        ),
        _NUMBERED.but(select_bias=_BIAS, **_SHARED), Gguf("minimax-m3"), "intermediate_size",
        ("shared_intermediate_size",), _gpt_oss_activation, InputNorm(offset=1.0),
        assumes={"scoring_func": "sigmoid"},
        defaults={"swiglu_alpha": 1.702, "swiglu_limit": 7.0, _SCALE: 2.0},
    ),
    "mistral4": _MISTRAL4,
    "mistral_large4_text": _MISTRAL4.like(
        "MistralLarge4TextMoE", routing=Routing("softmax", True, _SCALE, 1e-20, grouped=True, best=2),
        defaults=_UNGROUPED | {_SCALE: 1.0},
        others=tuple(Layout("", {**_NUMBERED.names, **shared}) for shared in (_SHARED, _NUMBERED_SHARED)),
        norm=InputNorm(other_name="ffn_norm.weight"),
    ),
    "step3p5": _DEEPSEEK_V3.like(
        "Step3p7SparseMoeBlock", Gguf("step35", keys=_STEP_KEYS), routing=_SCALED_SIGMOID,
        **_STEP_ACTIVATIONS,
        disk=Layout("", _linears("moe") | _linears("share_expert", "shared_")).but(
            router="moe.gate.weight", select_bias="moe.router_bias"
        ),
        shared_width=("share_expert_dim",), norm=InputNorm(offset=1.0),
        spellings={_SCALE: "moe_router_scaling_factor", "share_expert_dim": "share_expert_dims"},
        defaults={"moe_router_scaling_factor": 1.0, "rms_norm_eps": 1e-5},
        assumes={"hidden_act": "silu", "moe_router_activation": "sigmoid", "norm_expert_weight": True},
    ),
    "mimo_v2_flash": _GLM.like(
        "MiMoV2FlashMoE", Gguf("mimo2", _RENORMALIZED), routing=_mimo_routing, shared_width=(),
        defaults=_UNGROUPED | {_SCALE: 1.0}, spellings={"rms_norm_eps": "layernorm_epsilon"},
    ).without(*_SHARED),
    # It divides by max(sum, 1e-12), which is the same but for sums near that.
    "ernie4_5_moe": Family(
        "Ernie4_5_MoeSparseMoeBlock", Routing(epsilon=1e-12, only={"moe_norm_min": 1e-12}),
        replace(_STACKED, rowed=("select_bias",)).but(select_bias=f"gate.moe_statics.{_BIAS}", **_SHARED),
        replace(_SEPARATE, rowed=("select_bias",)).but(select_bias=f"moe_statics.{_BIAS}", **_SHARED),
        Gguf("ernie4_5-moe"), shared_width=("moe_num_shared_experts", "moe_intermediate_size"),
        spellings={"num_experts_per_tok": "moe_k"},
    ),
    "hunyuan_v1_moe": Family(
        "HunYuanMoEV1Moe", Routing(), _STACKED, _SEPARATE, Gguf("hunyuan-moe"), "intermediate_size",
        ("intermediate_size",), per_layer=("num_experts", "moe_topk"), assumes=_RENORMALIZED,
    ).naming(router="gate.wg.weight", **_linears("shared_mlp", "shared_")),
    "hy_v3": Family(
        "HYV3MoE", replace(_SCALED_SIGMOID, epsilon=1e-20), _STACKED.but(select_bias=_BIAS, **_SHARED),
        _SEPARATE.but(
            router="router.gate.weight", select_bias="expert_bias", **_linears("shared_mlp", "shared_")
        ),
        Gguf("hy_v3", names={"select_bias": "exp_probs_b"}),
        shared_width=("num_shared_experts", "moe_intermediate_size"),
        spellings={_SCALE: "router_scaling_factor"}, assumes={"route_norm": True},
    ),
    "hy_v4": _HY4,
    "hy_v4_vl_text": _HY4.like("HYV4VLMoE"),
    "glm5_next_text": _GLM5,
    "afmoe": _DEEPSEEK_V3.like(
        "AfmoeSparseMoeBlock", Gguf("afmoe"), routing=replace(_SCALED_SIGMOID, epsilon=1e-20), norm=None,
        shared_width=("num_shared_experts", "moe_intermediate_size"), spellings={_SCALE: "route_scale"},
        assumes={"score_func": "sigmoid", "route_norm": True},
    ).naming(router="router.gate.weight", select_bias="expert_bias"),
    "aria_text": Family(
        "AriaTextMoELayer", Routing(), _TRANSPOSED,
        _TRANSPOSED.but(gate_up="experts.fc1.weight", down="experts.fc2.weight"), None, "intermediate_size",
        ("moe_num_shared_experts", "intermediate_size"), assumes={"hidden_act": "silu"},
        declares_transposed=True,
    ).naming(router="router.weight", **_SHARED),
    # Its groups would mask scores with zero, and not with minus infinity.
    "axk2": _DEEPSEEK_V3.like(
        "AXK2MoE", routing=replace(_V3_ROUTING, grouped=False, only={"n_group": None}), norm=None
    ),
    "bailing_hybrid": _DEEPSEEK_V3.like(
        "BailingHybridMoE", Gguf("bailingmoe3", keys=_STEP_KEYS),
        disk=_DEEPSEEK_V3.disk.but(select_bias="gate.expert_bias"),
        spellings=_KIMI_KEYS | _STEP_LIMITS, **_STEP_ACTIVATIONS,
    ),
    "beam": _DEEPSEEK_V3.like("BeamMoE", Gguf("beam"), shared_width=(), norm=None).without(*_SHARED),
    "cohere2_moe": Family(
        "Cohere2MoeSparseMoeBlock", _cohere_routing, _STACKED, _SEPARATE,
        Gguf(
            "cohere2moe", {"expert_selection_fn": "sigmoid"},
            keys={"num_shared_experts": "expert_shared_count"},
        ),
        "intermediate_size", ("num_shared_experts", "intermediate_size"), norm=None,
        defaults={"num_shared_experts": 0, "shared_expert_combination_strategy": "average"},
    ).naming(**_SHARED),
    "deepseek_ocr2_text": _DEEPSEEK_V2.like("DeepseekOcr2TextMoe", Gguf("deepseek2-ocr", _GREEDY)),
    "unlimited_ocr_text": _DEEPSEEK_V2.like("UnlimitedOcrTextMoe"),
    "dots3_note_text": _GLM.like(
        "Dots3NoteTextMoE", Gguf("dots3note"),
        shared_width=("n_shared_experts", "shared_experts_intermediate_size"),
        spellings={"shared_experts_intermediate_size": "moe_shared_expert_intermediate_size"},
    ),
    "flint": _UNGATED_SHARED.like(
        "FlintSparseMoeBlock", Gguf("flint"), routing=Routing("sigmoid", _RENORMALIZE)
    ),
    "lara_mini": _UNGATED_SHARED.like("LaraMiniSparseMoeBlock"),
    "granitemoe_swa": _GRANITE_SHARED.like("GraniteMoeSWAMoE"),
    "laguna": _DEEPSEEK_V3.like(
        "LagunaSparseMoeBlock", Gguf("laguna"),
        routing=replace(_SCALED_SIGMOID, only={"moe_router_logit_softcapping": 0.0}),
        disk=_UNGATED_SHARED.disk.but(select_bias=f"experts.{_BIAS}"),
        shared_width=("shared_expert_intermediate_size",), spellings={_SCALE: "moe_routed_scaling_factor"},
        defaults={"moe_routed_scaling_factor": 1.0}, assumes={"moe_apply_router_weight_on_input": False},
    ),
    "mellum": _QWEN3.like("MellumSparseMoeBlock", Gguf("mellum", _RENORMALIZED)),
    "minicpm5_moe": _GLM.like("MiniCPM5MoeMoE"),
    "qwen3_omni_moe_text": _QWEN3.like("Qwen3OmniMoeThinkerTextSparseMoeBlock"),
    "qwen3_omni_moe_talker_text": _QWEN2.like("Qwen3OmniMoeTalkerTextSparseMoeBlock"),
    "qwen4_exp_text": _QWEN2.like(
        "Qwen4ExpTextSparseMoeBlock", Gguf("qwen4exp", _RENORMALIZED), norm=None, defaults=_RENORMALIZED
    ),
    "qwen4_moe_text": _QWEN2.like("Qwen4MoeTextSparseMoeBlock", norm=None, defaults=_RENORMALIZED),
}  # fmt: skip
# What released configs call some of them.
_ALIASES = {
    **dict.fromkeys(("minimax_m3", "minimax_m3_text", "minimax_m3_vl"), "minimax_m3_vl_text"),
    "deepseek_ref": "deepseek_v4",
    "mimo_v2": "mimo_v2_flash",
    "step3p7": "step3p5",
}


def identify(config: Settings) -> tuple[Family, Settings]:
    """A config's family, and the settings of its language model in one flat table."""
    # DBRX's `ffn_config` has a `model_type` and a `hidden_size` of its own, which transformers ignores.
    ffn = {key: value for key, value in config.section("ffn_config").items() if key != "hidden_size"}
    text = config.section("text_config") or config.within("thinker_config").section("text_config")
    settings = replace(config, values={**ffn, **config.values, **text})
    model_type = _ALIASES.get(str(settings["model_type"]), settings["model_type"])
    require(
        model_type in tuple(FAMILIES),
        f"{config.origin} has model_type {model_type!r}; the known MoE families are {', '.join(FAMILIES)}",
    )
    settings = replace(settings, values={**settings.values, "model_type": model_type})
    return FAMILIES[model_type], FAMILIES[model_type].with_defaults(settings)

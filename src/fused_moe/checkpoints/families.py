"""One row per model family: its routing rule, its sizes and its tensors. `load` and `patch` both read it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fused_moe.checkpoints.checks import require_experts
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require, require_choice
from fused_moe.core.options import Activation, Groups, Options
from fused_moe.core.spec import Shape

# Routing rules. `load` gives them config.json, and `patch` the attributes of the live router.


def _softmax(settings: Settings) -> Options:
    return Options(settings.count("num_experts_per_tok", "moe_top_k", "moe_topk"))


def _plain_softmax(settings: Settings) -> Options:
    return replace(_softmax(settings), renormalize=False)


def _flagged_softmax(settings: Settings) -> Options:
    return replace(_softmax(settings), renormalize=settings.flag("norm_topk_prob"))


def _sigmoid(settings: Settings) -> Options:
    return replace(_softmax(settings), score="sigmoid")


def _scaled_sigmoid(settings: Settings, epsilon: float) -> Options:
    renormalize, scale = settings.flag("norm_topk_prob"), settings.number("routed_scaling_factor")
    return replace(_sigmoid(settings), renormalize=renormalize, epsilon=epsilon, scale=scale)


def _groups(settings: Settings, best: int) -> Groups | None:
    count, keep = settings.count("n_group"), settings.count("topk_group")
    return None if keep == count else Groups(count, keep, best)


def _deepseek_v2(settings: Settings) -> Options:
    method = settings["topk_method"]
    require_choice("topk_method", method, ("greedy", "group_limited_greedy"))
    groups = None if method == "greedy" else _groups(settings, best=1)
    return replace(_plain_softmax(settings), scale=settings.number("routed_scaling_factor"), groups=groups)


def _deepseek_v3(settings: Settings) -> Options:
    return replace(_scaled_sigmoid(settings, 1e-20), groups=_groups(settings, best=2))


def _llama4(settings: Settings) -> Options:
    return replace(_sigmoid(settings), renormalize=False, weight_on_input=True)


def _longcat(settings: Settings) -> Options:
    scale, identities = settings.number("routed_scaling_factor"), settings.count_or_zero("zero_expert_num")
    return replace(_plain_softmax(settings), scale=scale, identity_experts=identities)


def _dbrx(settings: Settings) -> Options:
    p = settings["moe_normalize_expert_weights"]
    require_choice("moe_normalize_expert_weights", p, (1, None))
    return replace(_softmax(settings), renormalize=p is not None)


# By transformers' names.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation("gelu_tanh")),
    **{name: Activation(name) for name in ("gelu", "relu", "relu2")},
    "quick_gelu": Activation("silu", alpha=1.702),
}
# transformers' FP8 experts obey these keys in any family.
_GATING = ("swiglu_alpha", "swiglu_limit", "mlp_gate_softcap", "mlp_up_softcap")


def _activation(settings: Settings, key: str = "hidden_act") -> Activation:
    require_choice(f"{key} in {settings.origin}", settings[key], tuple(ACTIVATIONS))
    return ACTIVATIONS[settings[key]]


def _gpt_oss_activation(settings: Settings) -> Activation:
    return Activation(
        alpha=settings.number("swiglu_alpha"), limit=settings.number("swiglu_limit"), up_offset=1.0
    )


def _dbrx_activation(settings: Settings) -> Activation:
    function = settings.within("ffn_act_fn")
    return _activation(function, "name") if "name" in function.values else Activation()


@dataclass(frozen=True)
class InputNorm:
    """The norm before a block. A family has one here only if the block computes `x + r * moe(norm(x))`."""

    name: str = "post_attention_layernorm.weight"
    epsilon: str | float = "rms_norm_eps"  # a key of the config, or the number itself
    kind: str = "rms"
    offset: float = 0.0
    residual: str | float = 1.0

    def add_to(self, options: Options, settings: Settings) -> Options:
        epsilon, residual = (
            settings.number(v) if isinstance(v, str) else v for v in (self.epsilon, self.residual)
        )
        return replace(
            options, norm=self.kind, norm_epsilon=epsilon, norm_offset=self.offset, residual=residual
        )


@dataclass(frozen=True)
class Family:
    block: str  # transformers' class
    routing: Callable[[Settings], Options]
    memory: Layout  # transformers' parameters
    disk: Layout  # the released checkpoints
    width: str = "moe_intermediate_size"
    shared_width: Callable[[Settings], int] = lambda _: 0
    activation: Callable[[Settings], Activation] = _activation
    norm: InputNorm | None = field(default_factory=InputNorm)
    beside: Mapping[str, str] = field(default_factory=dict)  # role -> name outside the block
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for keys that configs omit
    assumes: Mapping[str, Any] = field(default_factory=dict)  # keys that may have no other value
    router: str = "gate"  # the router's module in the block
    returns: tuple[str, ...] = ("y",)  # what the block's `forward` returns
    flattens: bool = False  # it returns [tokens, H], whatever the input's shape
    declares_transposed: bool = False  # its experts have `is_transposed`, which PEFT reads

    def shape(self, settings: Settings) -> Shape:
        experts = settings.count("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
        hidden, width = settings.count("hidden_size", "d_model"), settings.count(self.width)
        top_k = _softmax(settings).top_k
        require_experts(settings.origin, experts, top_k)
        return Shape(hidden, width, experts, top_k, shared_width=self.shared_width(settings))

    def options(self, settings: Settings, block: bool) -> Options:
        unread = {key: None for key in _GATING if key not in self.defaults}
        for key, value in {**unread, **self.assumes}.items():
            found = settings.values.get(key, value)
            require(found == value, f"{settings.origin} sets {key} to {found!r}; only {value!r} is supported")
        options = replace(self.routing(settings), activation=self.activation(settings))
        if not block:
            return options
        if self.norm is None:
            raise ValueError(f"block=True needs x + moe(norm(x)), and {self.block} sits in another formula")
        return self.norm.add_to(options, settings)


def _linears(module: str, roles: str = "", **names: str) -> dict[str, str]:
    names = names or {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    return {roles + role: f"{module}.{name}.weight" for role, name in names.items()}


_ROUTER = {"router": "gate.weight"}
_STACKED = Layout("mlp", {**_ROUTER, "gate_up": "experts.gate_up_proj", "down": "experts.down_proj"})
_SEPARATE = Layout("mlp", _ROUTER | _linears("experts.{}"))
_NUMBERED = Layout("block_sparse_moe", _ROUTER | _linears("experts.{}", gate="w1", up="w3", down="w2"))
_TRANSPOSED = replace(_STACKED, transposed=("gate_up", "down"))
_RENORMALIZED = {"norm_topk_prob": True}
_SELECT_BIAS = "gate.e_score_correction_bias"


def _adding(family: Family, **names: str) -> Family:
    """`family` with more tensors, named alike in memory and on disk."""
    return replace(family, memory=family.memory.but(**names), disk=family.disk.but(**names))


def _shared_experts(key: str) -> Callable[[Settings], int]:
    return lambda settings: settings.count_or_zero(key) * settings.count("moe_intermediate_size")


_MIXTRAL = Family("MixtralSparseMoeBlock", _softmax, _STACKED, _NUMBERED, "intermediate_size")
_QWEN3 = Family("Qwen3MoeSparseMoeBlock", _flagged_softmax, _STACKED, _SEPARATE)
_QWEN2 = replace(
    _adding(_QWEN3, **_linears("shared_expert", "shared_"), shared_router="shared_expert_gate.weight"),
    block="Qwen2MoeSparseMoeBlock",
    shared_width=lambda settings: settings.count_or_zero("shared_expert_intermediate_size"),
)
_QWEN3_NEXT = replace(_QWEN2, block="Qwen3NextSparseMoeBlock", norm=InputNorm(offset=1.0))
_OLMOE = replace(_QWEN3, block="OlmoeSparseMoeBlock", width="intermediate_size")
_GRANITE = Family(
    "GraniteMoeMoE",
    _softmax,
    _STACKED.but("block_sparse_moe", router="router.weight"),
    Layout(
        "block_sparse_moe",
        {"router": "router.layer.weight", "gate_up": "input_linear.weight", "down": "output_linear.weight"},
    ),
    "intermediate_size",
    norm=InputNorm(residual="residual_multiplier"),
    defaults={"residual_multiplier": 1.0},
    router="router",
)
_GRANITE_SHARED = replace(
    _GRANITE,
    block="GraniteMoeSharedMoE",
    shared_width=lambda settings: settings.count_or_zero("shared_intermediate_size"),
    beside=_linears("shared_mlp", "shared_", gate_up="input_linear", down="output_linear"),
)
_DEEPSEEK_V2 = replace(
    _adding(_QWEN3, **_linears("shared_experts", "shared_")),
    block="DeepseekV2Moe",
    routing=_deepseek_v2,
    shared_width=_shared_experts("n_shared_experts"),
    # DeepSeek's own code obeys these two, and transformers ignores them.
    assumes={"scoring_func": "softmax", "norm_topk_prob": False},
)
_DEEPSEEK_V3 = replace(
    _adding(_DEEPSEEK_V2, select_bias=_SELECT_BIAS),
    block="DeepseekV3MoE",
    routing=_deepseek_v3,
    assumes={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
)
_UNGROUPED_V3 = replace(_DEEPSEEK_V3, defaults={"n_group": 1, "topk_group": 1})
_GPT_OSS = replace(_TRANSPOSED, interleaved=True).but(
    router="router.weight",
    router_bias="router.bias",
    gate_up_bias="experts.gate_up_proj_bias",
    down_bias="experts.down_proj_bias",
)
_LLAMA4 = _TRANSPOSED.but("feed_forward", router="router.weight", **_linears("shared_expert", "shared_"))
_DBRX = Layout(
    "ffn",
    {
        "router": "router.layer.weight",
        "gate": "experts.mlp.w1",
        "up": "experts.mlp.v1",
        "down": "experts.mlp.w2",
    },
    transposed=("down",),
    flat=True,
)
_LONGCAT = _STACKED.but(router="router.classifier.weight", select_bias="router.e_score_correction_bias")
_UNGATED = {"up": "up_proj", "down": "down_proj"}
_NEMOTRON = Layout(
    "mixer", {**_ROUTER, "select_bias": _SELECT_BIAS, **_linears("shared_experts", "shared_", **_UNGATED)}
)

# By the `model_type` of config.json, or of its `text_config`.
FAMILIES = {
    "mixtral": _MIXTRAL,
    "minimax": replace(_MIXTRAL, block="MiniMaxSparseMoeBlock", norm=None),
    "minimax_m2": replace(
        _adding(_MIXTRAL, select_bias="e_score_correction_bias"),
        block="MiniMaxM2SparseMoeBlock",
        routing=_sigmoid,
        assumes={"scoring_func": "sigmoid"},
    ),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_moe_text": replace(
        _QWEN3_NEXT, block="Qwen3_5MoeSparseMoeBlock", routing=_softmax, assumes=_RENORMALIZED
    ),
    "qwen3_vl_moe_text": Family(
        "Qwen3VLMoeTextSparseMoeBlock", _softmax, _STACKED, _TRANSPOSED, assumes=_RENORMALIZED
    ),
    "olmoe": replace(_OLMOE, defaults={"rms_norm_eps": 1e-5}),
    "flex_olmo": replace(_OLMOE, block="FlexOlmoSparseMoeBlock", norm=None),
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE_SHARED,
    "granitemoehybrid": replace(_GRANITE_SHARED, block="GraniteMoeHybridMoE"),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": replace(_DEEPSEEK_V3, block="DeepseekV32MoE"),
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": replace(_UNGROUPED_V3, block="Glm4MoeMoE"),
    "glm4_moe_lite": replace(_UNGROUPED_V3, block="Glm4MoeLiteMoE"),
    "glm4v_moe_text": replace(_UNGROUPED_V3, block="Glm4vMoeTextMoE"),
    "glm_moe_dsa": replace(_UNGROUPED_V3, block="GlmMoeDsaMoE"),
    "dots1": replace(_UNGROUPED_V3, block="Dots1MoE", assumes={}),
    "solar_open": replace(_UNGROUPED_V3, block="SolarOpenMoE"),
    "exaone_moe": replace(
        _UNGROUPED_V3,
        block="ExaoneMoeSparseMoEBlock",
        disk=_DEEPSEEK_V3.disk.but(select_bias="e_score_correction_bias"),
        shared_width=_shared_experts("num_shared_experts"),
    ),
    "gpt_oss": Family(
        "GptOssMLP",
        _softmax,
        _GPT_OSS,
        _GPT_OSS,
        "intermediate_size",
        activation=_gpt_oss_activation,
        defaults={"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        router="router",
        returns=("y", "weights"),
        declares_transposed=True,
    ),
    "llama4_text": Family(
        "Llama4TextMoe",
        _llama4,
        _LLAMA4,
        _LLAMA4,
        "intermediate_size",
        shared_width=lambda settings: settings.count("intermediate_size"),
        router="router",
        returns=("y", "logits"),
        flattens=True,
    ),
    "dbrx": Family(
        "DbrxFFN",
        _dbrx,
        _DBRX,
        _DBRX,
        "ffn_hidden_size",
        activation=_dbrx_activation,
        norm=InputNorm("norm_attn_norm.norm_2.weight", 1e-5, "layer"),
        defaults={"moe_normalize_expert_weights": 1.0},
        router="router",
    ),
    "nemotron_h": Family(
        "NemotronHMoE",
        _deepseek_v3,
        _NEMOTRON.but(up="experts.up_proj", down="experts.down_proj"),
        _NEMOTRON.but(**_linears("experts.{}", **_UNGATED)),
        shared_width=lambda settings: settings.count("moe_shared_expert_intermediate_size"),
        activation=lambda settings: _activation(settings, "mlp_hidden_act"),
        norm=InputNorm("norm.weight", "layer_norm_epsilon"),
        assumes={"moe_latent_size": None},
    ),
    "jamba": Family(
        "JambaSparseMoeBlock",
        _plain_softmax,
        _STACKED.but("feed_forward", router="router.weight"),
        _SEPARATE.but("feed_forward", router="router.weight"),
        "intermediate_size",
        norm=InputNorm("pre_ff_layernorm.weight"),
        router="router",
    ),
    "lfm2_moe": Family(
        "Lfm2MoeSparseMoeBlock",
        lambda settings: _scaled_sigmoid(settings, 1e-6),
        _STACKED.but("feed_forward", select_bias="expert_bias"),
        _NUMBERED.but("feed_forward", select_bias="expert_bias"),
        activation=lambda _: Activation(),
        norm=InputNorm("ffn_norm.weight", "norm_eps"),
        assumes={"use_expert_bias": True},
    ),
    "longcat_flash": Family(
        "LongcatFlashMoE",
        _longcat,
        # transformers 5.17 pads the stack and later versions do not. Unfused, the latter is as released.
        replace(_LONGCAT, padded=True),
        _LONGCAT,
        "expert_ffn_hidden_size",
        norm=None,
        # transformers ignores all three.
        assumes={"zero_expert_type": "identity", "norm_topk_prob": False, "router_bias": False},
        router="router",
    ),
}


def identify(config: Settings) -> tuple[Family, Settings]:
    """A config's family, and the settings of its language model in one flat table."""
    # DBRX's `ffn_config` has a `model_type` and a `hidden_size` of its own, which transformers ignores.
    ffn = {key: value for key, value in config.section("ffn_config").items() if key != "hidden_size"}
    settings = replace(config, values={**ffn, **config.values, **config.section("text_config")})
    model_type = settings["model_type"]
    require(
        model_type in tuple(FAMILIES),
        f"{config.origin} has model_type {model_type!r}; the known MoE families are {', '.join(FAMILIES)}",
    )
    family = FAMILIES[model_type]
    return family, replace(settings, values={"hidden_act": "silu", **family.defaults, **settings.values})

"""One row per model family: its routing rule, its sizes and its tensors' names.

Safetensors, GGUF, adapters and `patch` all read these rows. Most new ones are `like` a row that exists.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require
from fused_moe.core.options import Activation, Groups, Options
from fused_moe.core.spec import MAX_EXPERTS, Shape

# By transformers' names.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation("gelu_tanh")),
    **{name: Activation(name) for name in ("gelu", "relu", "relu2")},
    "quick_gelu": Activation("silu", alpha=1.702),
}
# transformers' FP8 experts obey these keys in any family, and its other experts do not.
_CLAMPS = ("swiglu_alpha", "swiglu_limit", "mlp_gate_softcap", "mlp_up_softcap")
_FP8_ACTIVATION = "hidden_activation"
_TOP_K = ("num_experts_per_tok", "moe_top_k", "moe_topk")


def _value(given: Any, read: Callable[[str], Any]) -> Any:
    return read(given) if isinstance(given, str) else given


@dataclass(frozen=True)
class Routing:
    """A routing rule, in the words of `Options`. In place of a number or a flag, a row may name its key."""

    score: str = "softmax"
    renormalize: bool | str = True
    scale: float | str = 1.0
    epsilon: float = 0.0
    grouped: bool = False  # by `n_group` and `topk_group`
    identity_experts: int | str = 0
    weight_on_input: bool = False

    def __call__(self, settings: Settings) -> Options:
        """`load` passes the config, and `patch` the attributes of the live router."""
        return Options(
            settings.count(*_TOP_K),
            score=self.score,
            renormalize=_value(self.renormalize, settings.flag),
            scale=_value(self.scale, settings.number),
            epsilon=self.epsilon,
            groups=read_groups(settings, self.score, "n_group", "topk_group") if self.grouped else None,
            identity_experts=_value(self.identity_experts, settings.count_or_zero),
            weight_on_input=self.weight_on_input,
        )


def read_groups(settings: Settings, score: str, count_key: str, keep_key: str) -> Groups | None:
    """DeepSeek-V2 ranks a group by its best softmax score, and V3 by its best two sigmoid scores."""
    count, keep = settings.count(count_key), settings.count(keep_key)
    return None if keep == count else Groups(count, keep, best=1 if score == "softmax" else 2)


@dataclass(frozen=True)
class InputNorm:
    """The norm before a block that computes `x + residual * moe(norm(x))`. A string names a key."""

    name: str = "post_attention_layernorm.weight"
    epsilon: str | float = "rms_norm_eps"
    kind: str = "rms"
    offset: float = 0.0
    residual: str | float = 1.0


@dataclass(frozen=True)
class Gguf:
    """A family in GGUF files, which leave most of their arithmetic to the name of the architecture."""

    architecture: str
    config: Mapping[str, Any] = field(default_factory=dict)  # what llama.cpp assumes, by transformers' keys
    norm: str = "ffn_norm"  # the tensor of the norm before the block


@dataclass(frozen=True)
class Family:
    """Models whose MoE blocks compute alike and name their tensors alike."""

    block: str  # transformers' class
    routing: Callable[[Settings], Options]
    memory: Layout  # transformers' parameters
    disk: Layout  # the released checkpoints
    gguf: Gguf | None = None
    width: str = "moe_intermediate_size"
    shared_width: tuple[str, ...] = ()  # the product of these keys
    activation: str | Callable[[Settings], Activation] = "hidden_act"  # a key, or a function
    norm: InputNorm | None = field(default_factory=InputNorm)  # None if the block sits in another formula
    beside: Mapping[str, str] = field(default_factory=dict)  # role -> name outside the block
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for keys that configs omit
    assumes: Mapping[str, Any] = field(default_factory=dict)  # keys that may have no other value
    returns: tuple[str, ...] = ("y",)  # what the block's `forward` returns
    flattens: bool = False  # it returns [tokens, H], whatever the input's shape
    declares_transposed: bool = False  # its experts have `is_transposed`, which PEFT reads

    def like(self, block: str, gguf: Gguf | None = None, **changes: Any) -> "Family":
        """The row of another family, which differs from this one only so."""
        return replace(self, block=block, gguf=gguf, **changes)

    def naming(self, prefix: str | None = None, **names: str) -> "Family":
        """With these tensors added or renamed, both in memory and on disk."""
        return replace(self, memory=self.memory.but(prefix, **names), disk=self.disk.but(prefix, **names))

    @property
    def router(self) -> str:
        """The router's module in the block."""
        return self.memory.names["router"].partition(".")[0]

    def shape(self, settings: Settings) -> Shape:
        """The sizes that a config gives."""
        experts = settings.count("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
        hidden, width = settings.count("hidden_size", "d_model"), settings.count(self.width)
        require_experts(settings.origin, experts, top_k := settings.count(*_TOP_K))
        shared = math.prod(map(settings.count_or_zero, self.shared_width)) if self.shared_width else 0
        return Shape(hidden, width, experts, top_k, shared_width=shared)

    def with_defaults(self, settings: Settings) -> Settings:
        """`settings`, with transformers' values for the keys that they omit."""
        return replace(settings, values={"hidden_act": "silu", **self.defaults, **settings.values})

    def options(self, settings: Settings, block: bool) -> Options:
        """The options that a config gives, with the input norm and the residual if `block`."""
        for key, value in {
            **{key: None for key in _CLAMPS if key not in self.defaults},
            **self.assumes,
        }.items():
            found = settings.values.get(key, value)
            require(found == value, f"{settings.origin} sets {key} to {found!r}; only {value!r} is supported")
        given = self.activation
        activation = _activation(settings, given) if isinstance(given, str) else given(settings)
        if settings.values.get(_FP8_ACTIVATION):
            agreed = _activation(settings, _FP8_ACTIVATION) == activation
            require(agreed, f"{_FP8_ACTIVATION} in {settings.origin} is not the activation of its experts")
        options = replace(self.routing(settings), activation=activation)
        if not block:
            return options
        if (norm := self.norm) is None:
            raise ValueError(f"block=True needs x + moe(norm(x)), and {self.block} sits in another formula")
        epsilon, residual = _value(norm.epsilon, settings.number), _value(norm.residual, settings.number)
        return replace(
            options, norm=norm.kind, norm_epsilon=epsilon, norm_offset=norm.offset, residual=residual
        )


def require_experts(source: str, experts: int, top_k: int) -> None:
    """Call it before listing a name for each expert, as a config may claim any number."""
    require(experts <= MAX_EXPERTS, f"{source} has {experts} experts; the most is {MAX_EXPERTS}")
    require(top_k <= experts, f"{source} chooses {top_k} of only {experts} experts")


def _activation(settings: Settings, key: str) -> Activation:
    return ACTIVATIONS[settings.choice(key, ACTIVATIONS)]


def _gpt_oss_activation(settings: Settings) -> Activation:
    alpha, limit = settings.number("swiglu_alpha"), settings.number("swiglu_limit")
    return Activation(alpha=alpha, limit=limit, up_offset=1.0)


def _dbrx_activation(settings: Settings) -> Activation:
    function = settings.within("ffn_act_fn")
    return _activation(function, "name") if "name" in function.values else Activation()


def _dbrx_routing(settings: Settings) -> Options:
    return Routing(renormalize=settings.choice("moe_normalize_expert_weights", (1, None)) == 1)(settings)


def _deepseek_v2_routing(settings: Settings) -> Options:
    grouped = settings.choice("topk_method", ("greedy", "group_limited_greedy")) != "greedy"
    return Routing(renormalize=False, scale=_SCALE, grouped=grouped)(settings)


def _linears(module: str, roles: str = "", **names: str) -> dict[str, str]:
    names = names or {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    return {roles + role: f"{module}.{name}.weight" for role, name in names.items()}


_RENORMALIZE, _SCALE = "norm_topk_prob", "routed_scaling_factor"
_RENORMALIZED = {_RENORMALIZE: True}
_POST_ATTENTION = "post_attention_norm"
_BIAS = "e_score_correction_bias"
_ROUTER = {"router": "gate.weight"}
_UNGATED = {"up": "up_proj", "down": "down_proj"}

_STACKED = Layout("mlp", {**_ROUTER, "gate_up": "experts.gate_up_proj", "down": "experts.down_proj"})
_SEPARATE = Layout("mlp", _ROUTER | _linears("experts.{}"))
_NUMBERED = Layout("block_sparse_moe", _ROUTER | _linears("experts.{}", gate="w1", up="w3", down="w2"))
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
    "DeepseekV2Moe", Gguf("deepseek2", {"topk_method": "greedy"}), routing=_deepseek_v2_routing,
    shared_width=("n_shared_experts", "moe_intermediate_size"),
    assumes={"scoring_func": "softmax", _RENORMALIZE: False},  # only DeepSeek's own code obeys these
).naming(**_linears("shared_experts", "shared_"))  # fmt: skip
_DEEPSEEK_V3 = _DEEPSEEK_V2.like(
    "DeepseekV3MoE", Gguf("deepseek2"), routing=Routing("sigmoid", _RENORMALIZE, _SCALE, 1e-20, grouped=True),
    assumes={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
).naming(select_bias=f"gate.{_BIAS}")  # fmt: skip
_GLM = _DEEPSEEK_V3.like(
    "Glm4MoeMoE", Gguf("glm4moe", norm=_POST_ATTENTION), defaults={"n_group": 1, "topk_group": 1}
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
        "NemotronHMoE", _DEEPSEEK_V3.routing,
        Layout("mixer", {**_ROUTER, "up": "experts.up_proj", "down": "experts.down_proj"}),
        Layout("mixer", _ROUTER | _linears("experts.{}", **_UNGATED)),
        Gguf("nemotron_h_moe", {"mlp_hidden_act": "relu2"}, "attn_norm"),
        shared_width=("moe_shared_expert_intermediate_size",), activation="mlp_hidden_act",
        norm=InputNorm("norm.weight", "layer_norm_epsilon"), assumes={"moe_latent_size": None},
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
}  # fmt: skip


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
    return FAMILIES[model_type], FAMILIES[model_type].with_defaults(settings)

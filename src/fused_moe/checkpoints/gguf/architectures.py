"""One row per GGUF architecture: what llama.cpp knows of a model that its file does not say."""

from dataclasses import dataclass, replace

from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require, require_choice
from fused_moe.core.options import Activation, Groups, Options

# By `expert_gating_func`. The third takes the softmax of the chosen logits, which is to renormalise.
_SCORES = {1: "softmax", 2: "sigmoid", 3: "softmax", 4: "sqrt_softplus"}
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
# Older files lack the group keys. These are DeepSeek-V2's and V3's, by the hidden size and the experts.
_DEEPSEEK_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}


@dataclass(frozen=True)
class Architecture:
    rule: Options  # where the metadata is silent; its `top_k` is a placeholder
    norm: str = "ffn_norm"  # the tensor of the norm before the block
    norm_kind: str = "rms"
    gated: bool = True
    biased_score: str = ""  # the score of a layer with a selection bias, if it differs from the rule's

    def options(self, settings: Settings, biased: bool, block: bool) -> Options:
        """The options of a layer; `biased` says that it has a selection bias."""
        options = replace(self.rule, top_k=settings.count("expert_used_count"))
        if function := settings.values.get("expert_gating_func"):
            require_choice(f"expert_gating_func in {settings.origin}", function, tuple(_SCORES))
            options = replace(options, score=_SCORES[function])
        elif biased and self.biased_score:
            options = replace(options, score=self.biased_score)
        if function == 3:
            options = replace(options, renormalize=True)
        elif "expert_weights_norm" in settings.values:
            options = replace(options, renormalize=settings.flag("expert_weights_norm"))
        scale = _factor(settings, "expert_weights_scale")
        options = replace(options, scale=scale, groups=_groups(settings, options.score))
        if not block:
            return options
        epsilon = settings.number(next((key for key in _EPSILONS if key in settings.values), _EPSILONS[0]))
        residual = _factor(settings, "residual_scale")
        return replace(options, norm=self.norm_kind, norm_epsilon=epsilon, residual=residual)


def _factor(settings: Settings, key: str) -> float:
    """llama.cpp reads a factor of zero as none."""
    return (key in settings.values and settings.number(key)) or 1.0


def _groups(settings: Settings, score: str) -> Groups | None:
    if settings.values.get("expert_group_count", 1) in (0, 1):
        return None
    count, keep = settings.count("expert_group_count"), settings.count("expert_group_used_count")
    # DeepSeek-V2 ranks a group by its best score, though llama.cpp always adds the best two.
    return None if keep == count else Groups(count, keep, best=1 if score == "softmax" else 2)


_RENORMALIZED = Architecture(Options(1))
_PLAIN = Architecture(Options(1, renormalize=False))
_SIGMOID = Architecture(Options(1, "sigmoid", renormalize=False, epsilon=1e-20))
_POST_ATTENTION = "post_attention_norm"

# By `general.architecture`.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "qwen3moe", "qwen3vlmoe", "granitemoe", "granitehybrid"), _RENORMALIZED),
    **dict.fromkeys(("qwen2moe", "olmoe", "jamba"), _PLAIN),
    **dict.fromkeys(("qwen3next", "qwen35moe"), replace(_RENORMALIZED, norm=_POST_ATTENTION)),
    **dict.fromkeys(("deepseek32", "glm-dsa", "dots1", "exaone-moe"), _SIGMOID),
    # Files of DeepSeek-V2 and of GLM-4.7-Flash may both name no gating function.
    "deepseek2": Architecture(replace(_SIGMOID.rule, score="softmax"), biased_score="sigmoid"),
    "glm4moe": replace(_SIGMOID, norm=_POST_ATTENTION),
    "minimax-m2": Architecture(Options(1, "sigmoid")),
    "lfm2moe": Architecture(Options(1, "sigmoid", epsilon=1e-6)),
    "llama4": Architecture(Options(1, "sigmoid", renormalize=False, weight_on_input=True)),
    "dbrx": replace(_RENORMALIZED, norm="attn_output_norm", norm_kind="layer"),
    "nemotron_h_moe": Architecture(
        replace(_SIGMOID.rule, activation=Activation("relu2")), "attn_norm", gated=False
    ),
    "gpt-oss": Architecture(
        Options(1, activation=Activation(alpha=1.702, limit=7.0, up_offset=1.0)), _POST_ATTENTION
    ),
}


def identify(metadata: Settings) -> tuple[Architecture, Settings]:
    """A model's architecture, and the settings that the file keeps under that name."""
    name = metadata["general.architecture"]
    require(
        name in tuple(ARCHITECTURES),
        f"{metadata.origin} has architecture {name!r}; the known MoE ones are {', '.join(ARCHITECTURES)}",
    )
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.values.items()}
    sizes = own.get("embedding_length"), own.get("expert_count")
    if name in ("deepseek2", "deepseek32") and "expert_group_count" not in own and sizes in _DEEPSEEK_GROUPS:
        own["expert_group_count"], own["expert_group_used_count"] = _DEEPSEEK_GROUPS[sizes]
    return ARCHITECTURES[name], replace(metadata, values=own)

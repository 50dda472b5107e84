"""A GGUF model's family and options: the family's row, then whatever the metadata overrides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fused_moe.checkpoints.families import FAMILIES
from fused_moe.checkpoints.family import Family, Gguf, read_groups
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require
from fused_moe.core.options import Options

# What a family's rule reads, where neither its row nor the file says otherwise.
_NEUTRAL = {"norm_topk_prob": False, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
# By `expert_gating_func`. The third takes the softmax of the chosen logits, which is to renormalise.
_SCORES = {1: "softmax", 2: "sigmoid", 3: "softmax", 4: "sqrt_softplus"}
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_GROUP_KEYS = ("expert_group_count", "expert_group_used_count")
# Older files lack the group keys. These are DeepSeek-V2's and V3's, by the hidden size and the experts.
_DEEPSEEK_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}
# Architectures whose MoE layers llama.cpp computes as it does those of a family's row.
ALIKE = {
    **dict.fromkeys(("deepseek", "bailingmoe", "bailingmoe2"), "deepseek2"),
    **{"llada-moe": "olmoe", "mistral3": "llama", "rnd1": "qwen3moe"},
}


def identify(metadata: Settings, biased: bool) -> tuple[Family, Gguf, Settings]:
    """A model's row, and the settings that the file keeps under the name of its architecture.

    DeepSeek-V2 and V3 have one architecture, and V3 shows in a selection bias (`biased`) or a sigmoid.
    """
    name = metadata["general.architecture"]
    rows = [(family, family.gguf) for family in FAMILIES.values() if family.gguf]
    known = tuple(dict.fromkeys([*(gguf.architecture for _, gguf in rows), *ALIKE]))
    require(
        name in known,
        f"{metadata.origin} has architecture {name!r}; the known MoE ones are {', '.join(known)}",
    )
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.values.items()}
    sizes = own.get("embedding_length"), own.get("expert_count")
    if name in ("deepseek2", "deepseek32") and _GROUP_KEYS[0] not in own and sizes in _DEEPSEEK_GROUPS:
        own.update(zip(_GROUP_KEYS, _DEEPSEEK_GROUPS[sizes], strict=True))
    biased = biased or own.get("expert_gating_func") == 2
    rows = [row for row in rows if row[1].architecture == ALIKE.get(name, name)]
    family, gguf = max(rows, key=lambda row: ("select_bias" in row[0].memory.names) == biased)
    return family, gguf, replace(metadata, values=own)


def read_config(
    family: Family, gguf: Gguf, settings: Settings, layer: int, shown: Mapping[str, Any]
) -> Settings:
    """A layer's settings under transformers' keys. `shown` has those that only its tensors show."""
    keys = {"rms_norm_eps": _EPSILONS[0], **gguf.keys}
    config = {**_NEUTRAL, **family.assumes, **gguf.config, **shown}
    config |= {key: settings[own] for key, own in keys.items() if own in settings.values}
    config["num_experts_per_tok"] = settings.count("expert_used_count")
    return family.at(family.with_defaults(replace(settings, values=config)), layer)


def read_options(family: Family, config: Settings, settings: Settings, block: bool) -> Options:
    """The options of a layer, with the input norm and the residual if `block`."""
    if block and family.norm:  # the converter has added the norm's offset to its weight
        epsilon = settings.number(next((key for key in _EPSILONS if key in settings.values), _EPSILONS[0]))
        norm = replace(family.norm, epsilon=epsilon, offset=0.0, residual=_factor(settings, "residual_scale"))
        family = replace(family, norm=norm)
    options = family.options(config, block)
    if function := settings.values.get("expert_gating_func"):
        options = replace(options, score=_SCORES[settings.choice("expert_gating_func", _SCORES)])
    if function == 3 or "expert_weights_norm" in settings.values:
        options = replace(options, renormalize=function == 3 or settings.flag("expert_weights_norm"))
    if settings.values.get(_GROUP_KEYS[0], 1) not in (0, 1):
        best = getattr(family.routing, "best", 0)
        options = replace(options, groups=read_groups(settings, options.score, *_GROUP_KEYS, best))
    return replace(options, scale=_factor(settings, "expert_weights_scale"))


def _factor(settings: Settings, key: str) -> float:
    """llama.cpp reads a factor of zero as none."""
    return (key in settings.values and settings.number(key)) or 1.0

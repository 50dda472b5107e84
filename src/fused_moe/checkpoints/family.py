"""`Family`: what a row of `families` can say, and how it turns a config into options and sizes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fused_moe.checkpoints.layer import Outside
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require
from fused_moe.core.options import Activation, Groups, Options
from fused_moe.core.roles import OUTSIDE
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
LATENT = "moe_latent_size"
_HASHED_LAYERS = 3  # DeepSeek-V4's first ones, unless its config says otherwise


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
    best: int = 0  # how many scores rank a group, if that does not follow from `score`
    only: Mapping[str, Any] = field(default_factory=dict)  # keys at whose other values the rule differs

    def __call__(self, settings: Settings) -> Options:
        """`load` passes the config, and `patch` the attributes of the live router."""
        settings.require_values(self.only)
        keys = ("n_group", "topk_group")
        return Options(
            settings.count(*_TOP_K),
            score=self.score,
            renormalize=_value(self.renormalize, settings.flag),
            scale=_value(self.scale, settings.number),
            epsilon=self.epsilon,
            groups=read_groups(settings, self.score, *keys, self.best) if self.grouped else None,
            identity_experts=_value(self.identity_experts, settings.count_or_zero),
            weight_on_input=self.weight_on_input,
        )


def read_groups(
    settings: Settings, score: str, count_key: str, keep_key: str, best: int = 0
) -> Groups | None:
    """DeepSeek-V2 ranks a group by its best softmax score, and V3 by its best two sigmoid scores."""
    count, keep = settings.count(count_key), settings.count(keep_key)
    return None if keep == count else Groups(count, keep, best or (1 if score == "softmax" else 2))


@dataclass(frozen=True)
class InputNorm:
    """The norm before a block that computes `x + residual * moe(norm(x))`. A string names a key."""

    name: str = "post_attention_layernorm.weight"
    epsilon: str | float = "rms_norm_eps"
    kind: str = "rms"
    offset: float = 0.0
    residual: str | float = 1.0
    other_name: str = ""  # in the checkpoints of a family that has two


@dataclass(frozen=True)
class Gguf:
    """A family in GGUF files, which leave most of their arithmetic to the name of the architecture."""

    architecture: str
    config: Mapping[str, Any] = field(default_factory=dict)  # what llama.cpp assumes, by transformers' keys
    norm: str = "ffn_norm"  # the tensor of the norm before the block
    keys: Mapping[str, str] = field(default_factory=dict)  # transformers' key -> that of the metadata
    names: Mapping[str, str] = field(default_factory=dict)  # role -> tensor, where it is not the usual one
    dense: bool = False  # an MoE layer has a dense MLP too, which is no part of the block


@dataclass(frozen=True)
class Family:
    """Models whose MoE blocks compute alike and name their tensors alike."""

    block: str  # transformers' class; empty if `patch` can never make it one launch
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
    others: tuple[Layout, ...] = ()  # further spellings on disk
    spellings: Mapping[str, str] = field(default_factory=dict)  # a key that rows use -> the family's own
    per_layer: tuple[str, ...] = ()  # keys that may hold a list, with a value for each decoder layer
    shared_activation: Callable[[Settings], Activation] | None = None  # if it is not the routed experts'
    outside: Mapping[str, str] = field(default_factory=dict)  # role of `OUTSIDE` -> name, if a layer has it

    def like(self, block: str, gguf: Gguf | None = None, **changes: Any) -> "Family":
        """The row of another family, which differs from this one only so."""
        return replace(self, block=block, gguf=gguf, **changes)

    def naming(self, prefix: str | None = None, **names: str) -> "Family":
        """With these tensors added or renamed, both in memory and on disk."""
        return self._with_layouts(lambda layout: layout.but(prefix, **names))

    def _with_layouts(self, change: Callable[[Layout], Layout]) -> "Family":
        others = tuple(map(change, self.others))
        return replace(self, memory=change(self.memory), disk=change(self.disk), others=others)

    def without(self, *roles: str) -> "Family":
        """With these tensors neither in memory nor on disk."""
        return self._with_layouts(
            lambda layout: replace(layout, names={k: v for k, v in layout.names.items() if k not in roles})
        )

    @property
    def layouts(self) -> list[Layout]:
        """Every spelling that a checkpoint may have."""
        return [self.disk, *self.others, self.memory]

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
        """`settings`, with transformers' values for the keys that they omit, under the keys that rows use."""
        values = {"hidden_act": "silu", **self.defaults, **settings.values}
        values |= {key: values[own] for key, own in self.spellings.items() if own in values}
        return replace(settings, values=values)

    def at(self, settings: Settings, layer: int) -> Settings:
        """`settings`, with one decoder layer's value in place of each list."""
        values = {key: settings.values.get(key) for key in self.per_layer}
        lists = {key: each for key, each in values.items() if isinstance(each, list | tuple)}
        for key, each in lists.items():
            require(not each or 0 <= layer < len(each), f"{key} in {settings.origin} has no layer {layer}")
        own = {key: each[layer] if each else None for key, each in lists.items()}
        return replace(settings, values={**settings.values, **own})

    def latent(self, settings: Settings) -> int:
        """The hidden size of latent experts, or zero."""
        return settings.count(LATENT) if "latent_in" in self.outside and settings.values.get(LATENT) else 0

    def of_layer(self, settings: Settings, layer: int, block: bool) -> tuple["Family", Outside | None]:
        """The row with all of one layer's tensors, and the settings of what its launch leaves out."""
        values, latent = settings.values, self.latent(settings)
        held = dict.fromkeys(OUTSIDE, True) | dict.fromkeys(("latent_in", "latent_out"), bool(latent))
        held["latent_norm"] = bool(latent and values.get("latent_moe_use_norm"))
        if "hash_table" in self.outside:
            kind = values.get("mlp_layer_types")
            count = settings.typed("num_hash_layers", int) if "num_hash_layers" in values else _HASHED_LAYERS
            held["hash_table"] = kind == "hash_moe" if kind else layer < count
        names = {role: name for role, name in self.outside.items() if held[role]}
        routed = self._activation(settings)
        shared = self.shared_activation(settings) if self.shared_activation else routed
        if not names and shared == routed:
            return self, None
        require(not block, f"block=True needs a block that is one launch, and layer {layer} is more")
        epsilon = settings.number("rms_norm_eps") if names.keys() & {"latent_norm", "router_norm"} else 0.0
        family = self.without("select_bias") if "hash_table" in names else self
        return family.naming(**names), Outside(shared, epsilon)

    def _activation(self, settings: Settings) -> Activation:
        given = self.activation
        return read_activation(settings, given) if isinstance(given, str) else given(settings)

    def options(self, settings: Settings, block: bool) -> Options:
        """The options that a config gives, with the input norm and the residual if `block`."""
        settings.require_values(
            {**{key: None for key in _CLAMPS if key not in self.defaults}, **self.assumes}
        )
        activation = self._activation(settings)
        if settings.values.get(_FP8_ACTIVATION):
            agreed = read_activation(settings, _FP8_ACTIVATION) == activation
            require(agreed, f"{_FP8_ACTIVATION} in {settings.origin} is not the activation of its experts")
        options = replace(self.routing(settings), activation=activation)
        if not block:
            return options
        if (norm := self.norm) is None or settings.values.get("attn_res_block_size"):  # as Kimi-K3 has
            name = self.block or "this block"
            raise ValueError(f"block=True needs x + moe(norm(x)), and {name} sits in another formula")
        epsilon, residual = _value(norm.epsilon, settings.number), _value(norm.residual, settings.number)
        return replace(
            options, norm=norm.kind, norm_epsilon=epsilon, norm_offset=norm.offset, residual=residual
        )


def require_experts(source: str, experts: int, top_k: int) -> None:
    """Call it before listing a name for each expert, as a config may claim any number."""
    require(experts <= MAX_EXPERTS, f"{source} has {experts} experts; the most is {MAX_EXPERTS}")
    require(top_k <= experts, f"{source} chooses {top_k} of only {experts} experts")


def read_activation(settings: Settings, key: str) -> Activation:
    """The one that the config names under `key`."""
    return ACTIVATIONS[settings.choice(key, ACTIVATIONS)]

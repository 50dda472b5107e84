"""What a layer computes, apart from its tensors."""

import json
import math
from dataclasses import MISSING, asdict, dataclass, field, fields
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import msgspec

from fused_moe.checks import require, require_choice, require_count
from fused_moe.core.roles import Stage
from fused_moe.formats.packed import Format

SCORES = ("softmax", "sigmoid", "sqrt_softplus")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
NORMS = ("rms", "layer")
MAX_TOP_K = 16
_SOFTCAPS = ("softcap", "up_softcap")


class Trait(Enum):
    """What an option declares of itself, beside the stages in which it acts."""

    GRADIENT = auto()  # the backward pass accounts for it; any other is refused there
    CONTROL = auto()  # `set_controls` may change it
    MASKS = auto()  # when it is on, a token can have fewer than top_k experts
    INTERNAL = auto()  # it is no keyword of `MoE`


GRADIENT, CONTROL, MASKS, INTERNAL = Trait
ROUTING, EXPERTS, TOKEN = Stage.ROUTING, Stage.EXPERTS, Stage.TOKEN


def _option(default: Any, *traits: Stage | Trait) -> Any:
    """A field of `Options`. A layer that uses one with no stage cannot be split over ranks."""
    return field(default=default, metadata={"traits": traits})


def _check_types(settings: Any) -> None:
    """Check a dataclass's numbers and flags, and give each the type that it is annotated with."""
    for each in fields(settings):
        name, value = each.name, getattr(settings, each.name)
        if each.type is bool:
            require_choice(name, value, (True, False))
            object.__setattr__(settings, name, bool(value))
        elif each.type is float or (each.type == float | None and value is not None):
            finite = isinstance(value, int | float) and math.isfinite(value)
            require(finite, f"{name} must be a finite number; got {value!r}")
            object.__setattr__(settings, name, float(value))


@dataclass(frozen=True)
class Activation:
    """`function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    A layer with no gate matrix computes `function(min(up, limit))`.
    A softcap c turns v into `c * tanh(v / c)`. Kimi's SiTU is silu with both.
    """

    function: str = "silu"
    alpha: float = 1.0  # silu is g * sigmoid(alpha * g)
    limit: float | None = None
    up_offset: float = 0.0
    clamp_after: bool = False  # cap the function's result, not its argument
    softcap: float | None = None  # on silu's factor g, and not on the argument of its sigmoid
    up_softcap: float | None = None  # on up, after its clamp

    def __post_init__(self) -> None:
        require_choice("activation", self.function, ACTIVATIONS)
        _check_types(self)
        require(self.alpha == 1 or self.function == "silu", "alpha applies to the silu activation only")
        require(self.softcap is None or self.function == "silu", "softcap applies to silu only")
        for name in ("limit", *_SOFTCAPS):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be positive; got {value}")


@dataclass(frozen=True)
class Groups:
    """Choose experts only from the `keep` best of `count` equal groups of consecutive experts."""

    count: int
    keep: int
    best: int = 1  # a group ranks by the sum of its best one or two scores

    def __post_init__(self) -> None:
        require_count("groups.count", self.count)
        require_count("groups.keep", self.keep)
        require(self.keep <= self.count, f"groups.keep is {self.keep}, but there are {self.count} groups")
        require_choice("groups.best", self.best, (1, 2))
        object.__setattr__(self, "best", int(self.best))


@dataclass(frozen=True)
class Options:
    """Every setting of a layer that is not a tensor. `MoE` documents the general ones.

    The routing controls, which docs/routing.md describes:

    identity_experts, null_experts  so many further rows of the router, in this order, with no matrices
    prune_below        skip an expert whose weight is below this ratio of the token's best
    prune_renormalize  the remaining experts take over the skipped ones' weight
    capacity_factor    an expert takes this many times an even share of the tokens, and drops later ones
    batch_invariant    a token's output has the same bits whatever else is in the batch
    """

    top_k: int = _option(MISSING, ROUTING, EXPERTS, GRADIENT)
    score: str = _option("softmax", ROUTING, GRADIENT)
    renormalize: bool = _option(True, ROUTING, GRADIENT)
    epsilon: float = _option(0.0, ROUTING, GRADIENT)
    scale: float = _option(1.0, ROUTING, GRADIENT)
    groups: Groups | None = _option(None, ROUTING, GRADIENT)
    activation: Activation = _option(Activation(), EXPERTS, GRADIENT)
    weight_on_input: bool = _option(False, EXPERTS, GRADIENT)
    norm: str | None = _option(None, TOKEN, GRADIENT, INTERNAL)
    norm_epsilon: float = _option(1e-6, TOKEN, GRADIENT, INTERNAL)
    norm_offset: float = _option(0.0, TOKEN, GRADIENT, INTERNAL)
    residual: float | None = _option(None, TOKEN, GRADIENT)
    formats: tuple[tuple[str, Format], ...] = _option((), EXPERTS, GRADIENT, INTERNAL)  # by matrix
    quantize_activations: bool = _option(False, EXPERTS, GRADIENT)
    identity_experts: int = _option(0, TOKEN, GRADIENT, CONTROL, MASKS)
    null_experts: int = _option(0, ROUTING, GRADIENT, CONTROL, MASKS)
    prune_below: float = _option(0.0, ROUTING, GRADIENT, CONTROL, MASKS)
    prune_renormalize: bool = _option(False, ROUTING, GRADIENT, CONTROL)
    capacity_factor: float | None = _option(None, ROUTING, GRADIENT, CONTROL, MASKS)
    batch_invariant: bool = _option(False, EXPERTS, GRADIENT, CONTROL)
    identities_elsewhere: bool = _option(False, GRADIENT, INTERNAL)  # another rank adds their outputs

    if TYPE_CHECKING:
        _json: str = field(init=False)

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        require(self.top_k <= MAX_TOP_K, f"top_k must be at most {MAX_TOP_K}; got {self.top_k}")
        require_choice("score", self.score, SCORES)
        require_choice("norm", self.norm, (None, *NORMS))
        require(isinstance(self.groups, Groups | None), f"groups must be a Groups; got {self.groups!r}")
        _check_types(self)
        require(min(self.epsilon, self.norm_epsilon) >= 0, "epsilon must not be negative")
        self._check_controls()
        object.__setattr__(self, "_json", self._dump(self.in_use()))  # short, since every call hashes it

    def _check_controls(self) -> None:
        for name in ("identity_experts", "null_experts"):
            count = getattr(self, name)
            require(
                type(count) is int and count >= 0, f"{name} must be 0 or a positive integer; got {count!r}"
            )
            require(not (count and self.groups), f"{name} belong to no group, so they cannot go with groups")
        require(0 <= self.prune_below <= 1, f"prune_below must be from 0 to 1; got {self.prune_below}")
        require(self.renormalize or not self.prune_renormalize, "prune_renormalize needs renormalize")
        if (factor := self.capacity_factor) is not None:
            require(factor > 0, f"capacity_factor must be positive, or None to drop nothing; got {factor}")
            cause = "what it drops depends on the other tokens"
            require(not self.batch_invariant, f"capacity_factor cannot go with batch_invariant: {cause}")

    @property
    def weightless(self) -> int:
        """The router's last rows, whose experts have no matrices."""
        return self.identity_experts + self.null_experts

    def in_use(self) -> list[str]:
        """The names of the options that are not at their defaults."""
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]

    def to_json(self) -> str:
        """A text for `torch.ops.fused_moe.layer`, or for a file. Later options are there only if used."""
        return self._dump([*(each.name for each in _FIELDS[:_ALWAYS_WRITTEN]), *self.in_use()])

    def _dump(self, names: list[str]) -> str:
        written = {name: value for name, value in asdict(self).items() if name in names}
        for name in _SOFTCAPS:  # earlier versions refuse a file that names them
            if "activation" in written and written["activation"][name] is None:
                del written["activation"][name]
        return json.dumps(written, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Options":
        """The inverse of `to_json`. It raises a ValueError that names the field at fault."""
        try:
            given = msgspec.json.decode(text)
            if isinstance(given, dict) and isinstance(given.get("residual"), bool):
                given["residual"] = float(given["residual"])  # saved layers hold what their users typed
            options = msgspec.convert(given, cls, strict=False)
        except msgspec.MsgspecError as error:
            raise ValueError(f"invalid options: {error}") from None
        _refuse_unknown(given, msgspec.to_builtins(options))
        return options


def _refuse_unknown(given: Any, read: Any) -> None:
    """msgspec skips a key that a dataclass lacks, which may be an option of a later version."""
    if isinstance(given, dict):
        for name, value in given.items():
            require(name in read, f"invalid options: this version of fused_moe has no {name!r}")
            _refuse_unknown(value, read[name])
    elif isinstance(given, list):
        for pair in zip(given, read, strict=True):
            _refuse_unknown(*pair)


def options_with(*traits: Stage | Trait) -> tuple[str, ...]:
    """The names of the options that declare any of these."""
    return tuple(each.name for each in _FIELDS if set(traits) & set(each.metadata.get("traits", ())))


_FIELDS = fields(Options)
_ALWAYS_WRITTEN = 12  # the options up to `residual`, which earlier versions expect in a file
CONTROLS = options_with(CONTROL)
KEYWORDS = tuple(each.name for each in _FIELDS if each.name not in options_with(INTERNAL))

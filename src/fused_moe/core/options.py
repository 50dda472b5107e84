"""What a layer computes, apart from its tensors."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from fused_moe.checks import require, require_choice, require_count

if TYPE_CHECKING:
    from fused_moe.formats.packed import Format

SCORES = ("softmax", "sigmoid", "sqrt_softplus")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
NORMS = ("rms", "layer")
MAX_TOP_K = 16
CONTROLS = (
    "identity_experts", "null_experts", "prune_below", "prune_renormalize", "capacity_factor",
    "batch_invariant",
)  # fmt: skip


def _require_numbers(**values: object) -> None:
    for name, value in values.items():
        finite = isinstance(value, int | float) and math.isfinite(value)
        require(finite, f"{name} must be a finite number; got {value!r}")


@dataclass(frozen=True)
class Activation:
    """`function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    A layer with no gate matrix computes `function(min(up, limit))`.
    """

    function: str = "silu"
    alpha: float = 1.0  # silu is g * sigmoid(alpha * g)
    limit: float | None = None
    up_offset: float = 0.0
    clamp_after: bool = False  # cap the function's result, not its argument

    def __post_init__(self) -> None:
        require_choice("activation", self.function, ACTIVATIONS)
        _require_numbers(alpha=self.alpha, up_offset=self.up_offset)
        require(self.alpha == 1 or self.function == "silu", "alpha applies to the silu activation only")
        if self.limit is not None:
            _require_numbers(limit=self.limit)
            require(self.limit > 0, f"limit must be positive; got {self.limit}")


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


@dataclass(frozen=True)
class Options:
    """Every setting of a layer that is not a tensor. `MoE` documents them."""

    top_k: int
    score: str = "softmax"
    renormalize: bool = True
    epsilon: float = 0.0
    scale: float = 1.0
    groups: Groups | None = None
    activation: Activation = field(default_factory=Activation)
    weight_on_input: bool = False
    norm: str | None = None
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0
    residual: float | None = None
    formats: "tuple[tuple[str, Format], ...]" = ()  # of each quantised matrix, by name
    quantize_activations: bool = False
    identity_experts: int = 0
    null_experts: int = 0
    prune_below: float = 0.0
    prune_renormalize: bool = False
    capacity_factor: float | None = None
    batch_invariant: bool = False
    identities_elsewhere: bool = False  # another rank adds the identity experts' outputs

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        require(self.top_k <= MAX_TOP_K, f"top_k must be at most {MAX_TOP_K}; got {self.top_k}")
        require_choice("score", self.score, SCORES)
        require_choice("norm", self.norm, (None, *NORMS))
        for name in ("renormalize", "weight_on_input", "quantize_activations"):
            require_choice(name, getattr(self, name), (True, False))
        require(isinstance(self.groups, Groups | None), f"groups must be a Groups; got {self.groups!r}")
        _require_numbers(scale=self.scale, epsilon=self.epsilon, residual=self.residual or 0)
        _require_numbers(norm_epsilon=self.norm_epsilon, norm_offset=self.norm_offset)
        require(min(self.epsilon, self.norm_epsilon) >= 0, "epsilon must not be negative")
        self._check_controls()

    def _check_controls(self) -> None:
        for name in ("identity_experts", "null_experts"):
            count = getattr(self, name)
            require(
                type(count) is int and count >= 0, f"{name} must be 0 or a positive integer; got {count!r}"
            )
            require(not (count and self.groups), f"{name} belong to no group, so they cannot go with groups")
        _require_numbers(prune_below=self.prune_below)
        require(0 <= self.prune_below <= 1, f"prune_below must be from 0 to 1; got {self.prune_below}")
        for name in ("prune_renormalize", "batch_invariant"):
            require_choice(name, getattr(self, name), (True, False))
        require(self.renormalize or not self.prune_renormalize, "prune_renormalize needs renormalize")
        if (factor := self.capacity_factor) is not None:
            _require_numbers(capacity_factor=factor)
            require(factor > 0, f"capacity_factor must be positive, or None to drop nothing; got {factor}")
            cause = "what it drops depends on the other tokens"
            require(not self.batch_invariant, f"capacity_factor cannot go with batch_invariant: {cause}")

    @property
    def weightless(self) -> int:
        """The router's last rows, whose experts have no matrices."""
        return self.identity_experts + self.null_experts

    def to_json(self) -> str:
        # Every call hashes this text, so a layer says nothing of quantisation or controls that it lacks.
        optional = ("formats", "quantize_activations", *CONTROLS, "identities_elsewhere")
        unused = [name for name in optional if not getattr(self, name)]
        fields = {name: value for name, value in asdict(self).items() if name not in unused}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Options":
        from fused_moe.formats.packed import Format  # which imports this module

        fields = json.loads(text)
        fields["formats"] = tuple((name, Format(**values)) for name, values in fields.get("formats", ()))
        fields["activation"] = Activation(**fields["activation"])
        fields["groups"] = fields["groups"] and Groups(**fields["groups"])
        return cls(**fields)

"""A frozen description of one call, and the validation that produces it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_moe.options import Options, require, require_choice

MAX_EXPERTS = 1024
MAX_TOKENS = 1 << 24

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)

# Axes: R routed experts, E experts held here, H hidden size, I expert width, S shared width,
# K experts per token. An input also has the call's leading dimensions.
INPUTS = {"x": "H", "logits": "R", "ids": "K", "weights": "K"}
PARAMETERS = {
    "up": "EIH",
    "gate": "EIH",
    "down": "EHI",
    "router": "RH",
    "router_bias": "R",
    "select_bias": "R",
    "expert_scale": "R",
    "expert_map": "R",
    "gate_bias": "EI",
    "up_bias": "EI",
    "down_bias": "EH",
    "shared_up": "SH",
    "shared_gate": "SH",
    "shared_down": "HS",
    "shared_router": "1H",
    "norm_weight": "H",
    "norm_bias": "H",
}
# Small tables whose rounding would change the routes, so a change of dtype leaves them alone.
EXACT = ("select_bias", "expert_scale", "expert_map")
OUTPUTS = {"y": "H", "logits": "R", "ids": "K", "weights": "K", "normed": "H", "activations": "KI"}

_MATRICES = ("gate", "up", "down", "shared_gate", "shared_up", "shared_down")
_NEEDS = {
    "up": ("x", "down"),
    "down": ("up",),
    "norm_weight": ("up",),
    "expert_map": ("up",),
    "router": ("x",),
    "ids": ("weights",),
    "weights": ("ids",),
    "gate_bias": ("gate",),
    "shared_up": ("shared_down", "up"),
    "shared_down": ("shared_up",),
    "shared_gate": ("shared_up",),
    "shared_router": ("shared_up",),
    "norm_bias": ("norm_weight",),
}

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Shape:
    """The sizes that a config is tuned for. A call that only routes has `width` 0."""

    hidden: int
    width: int
    experts: int
    top_k: int
    dtype: str = "bfloat16"
    shared_width: int = 0


@dataclass(frozen=True)
class Spec:
    """A validated call, whatever its token count."""

    shape: Shape
    routed: int  # experts that the router chooses among; more than are held here under an expert map
    options: Options
    source: str  # where the routes come from: "router", "logits" or "ids"
    names: frozenset[str]  # the tensors present
    outputs: tuple[str, ...]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.shape.dtype)

    @property
    def has_holes(self) -> bool:
        """Whether a (token, choice) slot can be empty."""
        return not self.names.isdisjoint(("ids", "expert_map", "valid"))

    def output_types(self, lead: tuple[int, ...]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        sizes = {"H": self.shape.hidden, "I": self.shape.width, "K": self.shape.top_k, "R": self.routed}
        dtypes = {"logits": torch.float32, "ids": torch.int32, "weights": torch.float32}
        return [
            ((*lead, *(sizes[axis] for axis in OUTPUTS[name])), dtypes.get(name, self.dtype))
            for name in self.outputs
        ]


def principal(tensors: Tensors) -> Tensor:
    """The input that sets a call's device, dtype and leading dimensions."""
    return tensors["x"] if "x" in tensors else tensors["logits"]


def describe(options: Options, tensors: Tensors, outputs: tuple[str, ...]) -> Spec:
    """Validate a call, or raise a ValueError that names the argument."""
    source = _source(options, tensors, outputs)
    _check_types(tensors)
    sizes = _sizes(tensors, options.top_k)
    routed = sizes.get("R", sizes.get("E", 0))
    experts = sizes.get("E", routed)
    for count in (routed, experts):
        require(count <= MAX_EXPERTS, f"a layer may have at most {MAX_EXPERTS} experts; got {count}")
    if source != "ids":
        _check_choice(options, routed)
    dtype = str(principal(tensors).dtype).removeprefix("torch.")
    shape = Shape(sizes.get("H", 0), sizes.get("I", 0), experts, options.top_k, dtype, sizes.get("S", 0))
    return Spec(shape, routed, options, source, frozenset(tensors), outputs)


def _source(options: Options, tensors: Tensors, outputs: tuple[str, ...]) -> str:
    for name, tensor in tensors.items():
        require(isinstance(tensor, Tensor), f"{name} must be a tensor; got {type(tensor).__name__}")
        for needed in _NEEDS.get(name, ()):
            require(needed in tensors, f"{name} was given without {needed}")
    require("ids" not in tensors or "logits" not in tensors, "pass logits or ids, not both")
    sources = [name for name in ("ids", "logits", "router") if name in tensors]
    require(sources, "this layer has no router, so it needs logits, or ids and weights")
    require((options.norm is None) == ("norm_weight" not in tensors), "norm and norm_weight go together")
    available = ["ids", "weights"] + ["logits"] * (sources[0] != "ids")
    if "up" in tensors:
        available += ["y", "activations"] + ["normed"] * (options.norm is not None)
    for name in outputs:
        require_choice("each output of this call", name, available)
    require(len(set(outputs)) == len(outputs), f"outputs may name each result once; got {list(outputs)}")
    require("y" in outputs or "up" not in tensors, "the outputs of a call with experts must include y")
    return sources[0]


def _check_types(tensors: Tensors) -> None:
    first = principal(tensors)
    for name, tensor in tensors.items():
        require(tensor.device == first.device, f"{name} is on {tensor.device}, but x is on {first.device}")
        require(tensor.layout == torch.strided, f"{name} must be a dense tensor; got {tensor.layout}")
        allowed: tuple[torch.dtype, ...] = INTEGERS if name in ("ids", "expert_map", "valid") else FLOATS
        if first.dtype in FLOATS and name in _MATRICES:
            allowed = (first.dtype,)
        elif first.dtype in FLOATS and name in ("router", "shared_router"):
            allowed = tuple(dict.fromkeys((first.dtype, torch.float32)))
        expected = " or ".join(map(str, allowed))
        require(tensor.dtype in allowed, f"{name} must be {expected} in this call; got {tensor.dtype}")


def _sizes(tensors: Tensors, top_k: int) -> dict[str, int]:
    """The size of each axis: the first tensor that has it sets it, and the others must agree."""
    sizes, origins = {"1": 1, "K": top_k}, {"1": "its role", "K": "top_k"}
    first = principal(tensors)
    require(first.ndim >= 1, "x must have at least one dimension")
    for name, axes in (INPUTS | PARAMETERS).items():
        if name not in tensors:
            continue
        shape = tuple(tensors[name].shape)
        lead = tuple(first.shape[:-1]) if name in INPUTS else ()
        layout = f"{name} must be [{', '.join([*map(str, lead), *axes.replace('R', 'E')])}]"
        fits = len(shape) == len(lead) + len(axes) and shape[: len(lead)] == lead
        require(fits, f"{layout}; got {list(shape)}")
        for axis, size in zip(axes, shape[len(lead) :], strict=True):
            if axis == "R" and "expert_map" not in tensors:
                axis = "E"
            require(size > 0, f"{layout} with no empty dimension; got {list(shape)}")
            known, origin = sizes.setdefault(axis, size), origins.setdefault(axis, name)
            require(size == known, f"{layout}, where {origin} sets {axis} = {known}; got {list(shape)}")
    if "valid" in tensors:
        require(tensors["valid"].numel() == 1, f"valid must hold one count; got {tensors['valid'].numel()}")
    return sizes


def _check_choice(options: Options, routed: int) -> None:
    top_k, groups = options.top_k, options.groups
    require(top_k <= routed, f"top_k is {top_k}, but there are only {routed} experts")
    if groups is not None:
        size = routed // groups.count
        require(routed % groups.count == 0, f"groups.count {groups.count} does not divide {routed} experts")
        require(size >= groups.best, f"groups.best is {groups.best}, but a group has {size} expert")
        require(
            top_k <= groups.keep * size, f"top_k is {top_k}, but groups keep {groups.keep * size} experts"
        )

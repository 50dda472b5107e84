"""A frozen description of one call, and the validation that produces it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice
from fused_moe.core.options import MASKS, Options, options_with
from fused_moe.core.roles import (
    BANKS,
    FACTORS,
    INPUTS,
    MATRICES,
    OUTPUTS,
    PARAMETERS,
    PLANE_NAMES,
    RANKS,
    ROLES,
    ROUTED,
    Dtype,
)
from fused_moe.formats.packed import Format, Packed, planes_of
from fused_moe.formats.plain import BITS

MAX_EXPERTS = 1024
MAX_TOKENS = 1 << 24

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOAT_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOATS}  # as `Shape.dtype` has them
INTEGERS = (torch.int32, torch.int64)

EIGHT_BIT = ("e4m3", "int8")  # the codes that activations can be quantised to

_MASKING = options_with(MASKS)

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
    format: str = ""  # the widest code of the routed matrices, then "-a8" if activations are quantised too

    @property
    def code(self) -> str:
        """`format` without "-a8"."""
        return self.format.removesuffix("-a8")

    @property
    def quantizes_activations(self) -> bool:
        """Whether the format has "-a8"."""
        return self.format != self.code


@dataclass(frozen=True)
class Spec:
    """A validated call, whatever its token count."""

    shape: Shape
    routed: int  # experts that the router chooses among; an expert map or weightless ones make it the larger
    options: Options
    source: str  # where the routes come from: "router", "logits" or "ids"
    names: frozenset[str]  # the tensors present
    outputs: tuple[str, ...]
    ranks: tuple[tuple[str, int], ...] = ()  # of each matrix that has adapters
    reduced: frozenset[str] = frozenset()  # the matrices that have nothing else

    @property
    def dtype(self) -> torch.dtype:
        """Of x."""
        return getattr(torch, self.shape.dtype)

    @property
    def formats(self) -> dict[str, Format]:
        """Of the quantised matrices, by name."""
        return dict(self.options.formats)

    @property
    def masked(self) -> bool:
        """Whether a token can have fewer than top_k experts in this call."""
        masked = any(getattr(self.options, name) for name in _MASKING)
        return masked or not self.names.isdisjoint(("ids", "expert_map", "valid"))

    @property
    def real(self) -> int:
        """The routed experts that have matrices, here or elsewhere."""
        return self.routed - self.options.weightless

    @property
    def identities(self) -> bool:
        """Whether this call adds the outputs of identity experts."""
        return self.options.identity_experts > 0 and not self.options.identities_elsewhere

    @property
    def capacity(self) -> Fraction:
        """An expert's capacity divided by the token count, or 0. Exact, so that all backends round alike."""
        if (factor := self.options.capacity_factor) is None:
            return Fraction(0)
        factor = min(max(factor, 1e-6), self.routed)
        return Fraction(factor).limit_denominator(10**6) * self.shape.top_k / self.routed

    def output_types(self, lead: tuple[int, ...]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The size and dtype of each output, for inputs with these leading dimensions."""
        sizes = {"H": self.shape.hidden, "I": self.shape.width, "K": self.shape.top_k, "R": self.routed}
        for axis, bank, width in zip("PQ", BANKS, (self.shape.width, self.shape.shared_width), strict=True):
            sizes[axis] = width * (1 + (bank.gate in self.names))
        dtypes = {"logits": torch.float32, "ids": torch.int32, "weights": torch.float32}
        return [
            ((*lead, *(sizes[axis] for axis in OUTPUTS[name])), dtypes.get(name, self.dtype))
            if name != "dropped"  # one count for the whole call
            else ((), torch.int32)
            for name in self.outputs
        ]


def principal(tensors: Tensors) -> Tensor:
    """The input that sets a call's device, dtype and leading dimensions."""
    return tensors["x"] if "x" in tensors else tensors["logits"]


def matrix_of(options: Options, tensors: Tensors, name: str) -> Tensor | Packed:
    """An expert matrix, with its planes gathered if it is quantised."""
    if (format := dict(options.formats).get(name)) is None:
        return tensors[name]
    return Packed(format, {plane: tensors[key] for plane, key in PLANE_NAMES[name].items() if key in tensors})


def describe(options: Options, tensors: Tensors, outputs: tuple[str, ...]) -> Spec:
    """Validate a call, or raise a ValueError that names the argument."""
    source = _source(options, tensors, outputs)
    planes = _check_planes(options, tensors)
    _check_types(tensors, planes)
    sizes = _sizes(options, tensors)
    real = sizes.get("R", sizes.get("E", 0))
    routed, experts = real + options.weightless, sizes.get("E", real)
    for count in (routed, experts):
        require(count <= MAX_EXPERTS, f"a layer may have at most {MAX_EXPERTS} experts; got {count}")
    if source != "ids":
        _check_choice(options, routed)
    dtype = FLOAT_NAMES[principal(tensors).dtype]
    hidden, width, shared_width = (sizes.get(axis, 0) for axis in "HIS")
    shape = Shape(hidden, width, experts, options.top_k, dtype, shared_width, _label(options))
    return Spec(shape, routed, options, source, frozenset(tensors), outputs, *_adapters(tensors, sizes))


def is_reduced(tensors: Tensors, name: str) -> bool:
    """Whether a matrix is only the product of its factors."""
    return name in MATRICES and FACTORS[name][0] in tensors and tensors[name].shape[-1:] == (0,)


def _adapters(tensors: Tensors, sizes: dict[str, int]) -> tuple[tuple[tuple[str, int], ...], frozenset[str]]:
    ranks = {matrix: sizes[axis] for matrix, axis in RANKS.items() if FACTORS[matrix][0] in tensors}
    reduced = frozenset(matrix for matrix in ranks if is_reduced(tensors, matrix))
    for gate, up, _ in (bank.matrices for bank in BANKS):
        alike = all((gate in group) == (up in group) for group in (ranks, reduced))
        require(alike or gate not in tensors, f"{gate} and {up} must both have factors, or neither")
    require(not reduced or "adapters" not in tensors, "a layer of reduced rank takes no adapters")
    for name in (name for matrix in reduced for name in FACTORS[matrix][:2]):
        dtype = principal(tensors).dtype
        require(
            tensors[name].dtype == dtype, f"{name} must be {dtype} in this call; got {tensors[name].dtype}"
        )
    return tuple(ranks.items()), reduced


def _source(options: Options, tensors: Tensors, outputs: tuple[str, ...]) -> str:
    for name, tensor in tensors.items():
        require(isinstance(tensor, Tensor), f"{name} must be a tensor; got {type(tensor).__name__}")
        for needed in ROLES[name].needs:
            require(needed in tensors, f"{name} was given without {needed}")
    require("ids" not in tensors or "logits" not in tensors, "pass logits or ids, not both")
    sources = [name for name in ("ids", "logits", "router") if name in tensors]
    require(sources, "this layer has no router, so it needs logits, or ids and weights")
    require((options.norm is None) == ("norm_weight" not in tensors), "norm and norm_weight go together")
    available = ["ids", "weights"] + ["logits"] * (sources[0] != "ids")
    if "up" in tensors:
        available += ["y", "activations", "dropped"] + ["normed"] * (options.norm is not None)
    saved = [bank.prefix + "products" for bank in BANKS if bank.up in tensors]
    for name in (name for name in outputs if name not in saved):
        require_choice("each output of this call", name, available)
    require(len(set(outputs)) == len(outputs), f"outputs may name each result once; got {list(outputs)}")
    require("y" in outputs or "up" not in tensors, "the outputs of a call with experts must include y")
    require("up" in tensors or not options.capacity_factor, "capacity_factor needs a call with experts")
    if options.batch_invariant:  # their narrow tiles follow the token count
        factored = [matrix for matrix, names in FACTORS.items() if names[0] in tensors]
        require(not factored, f"batch_invariant cannot go with the low-rank factors of {', '.join(factored)}")
    return sources[0]


def _check_planes(options: Options, tensors: Tensors) -> dict[str, torch.dtype]:
    """The dtype of each plane. The kernel trusts a format's sizes, so the planes must be just those."""
    dtypes = {}
    require(len(dict(options.formats)) == len(options.formats), "formats may name each matrix once")
    for matrix, format in options.formats:
        require_choice("a quantised matrix", matrix, MATRICES)
        require(matrix in tensors, f"{matrix} has a format, but was not given")
        lead = tuple(tensors[matrix].shape[: len(PARAMETERS[matrix]) - 2])
        for plane, (size, dtype) in planes_of(format, lead).items():
            name, what = PLANE_NAMES[matrix][plane], f"{format.code} matrices {[*lead, format.n, format.k]}"
            require(name in tensors, f"{name} is missing, and the format of {matrix} needs it")
            shape = tuple(tensors[name].shape)
            require(shape == size, f"{name} must be {list(size)} for these {what}; got {list(shape)}")
            dtypes[name] = dtype
    for name in tensors:
        stray = ROLES[name].dtype is Dtype.PLANE and name not in dtypes
        require(not stray, f"{name} was given, but {ROLES[name].matrix} has no format with such a plane")
    return dtypes


def widest_code(codes: Iterable[str]) -> str:
    """The one that names a layer's format, or "" if there is none."""
    return max(codes, key=lambda code: (BITS[code], code), default="")


def _label(options: Options) -> str:
    codes = [format.code for name, format in options.formats if name in ROUTED.matrices]
    if options.quantize_activations:
        suits = any(code in EIGHT_BIT for code in codes)
        require(suits, f"quantize_activations needs FP8 or INT8 experts; got {', '.join(codes) or 'floats'}")
    return widest_code(codes) + "-a8" * (options.quantize_activations and not options.batch_invariant)


def _check_types(tensors: Tensors, planes: Mapping[str, torch.dtype]) -> None:
    first = principal(tensors)
    rules: dict[Dtype, tuple[torch.dtype, ...]] = {Dtype.INTEGER: INTEGERS, Dtype.BOOL: (torch.bool,)}
    if first.dtype in FLOATS:
        rules[Dtype.LIKE_X] = (first.dtype,)
        rules[Dtype.LIKE_X_OR_FP32] = tuple(dict.fromkeys((first.dtype, torch.float32)))
    for name, tensor in tensors.items():
        require(tensor.device == first.device, f"{name} is on {tensor.device}, but x is on {first.device}")
        require(tensor.layout == torch.strided, f"{name} must be a dense tensor; got {tensor.layout}")
        rule = Dtype.PLANE if name in planes else ROLES[name].dtype
        allowed = (planes[name],) if name in planes else rules.get(rule, FLOATS)
        if tensor.dtype not in allowed:
            follows = rule in (Dtype.LIKE_X, Dtype.LIKE_X_OR_FP32) and rule in rules
            cause = f"to go with an x of {first.dtype}" if follows else "in this call"
            raise ValueError(f"{name} must be {' or '.join(map(str, allowed))} {cause}; got {tensor.dtype}")


def _sizes(options: Options, tensors: Tensors) -> dict[str, int]:
    """The size of each axis: the first tensor that has it sets it, and the others must agree."""
    sizes, origins = {"1": 1, "K": options.top_k}, {"1": "its role", "K": "top_k"}
    first = principal(tensors)
    require(first.ndim >= 1, "x must have at least one dimension")
    for name, axes in (INPUTS | PARAMETERS).items():
        if name not in tensors:
            continue
        shape = tuple(matrix_of(options, tensors, name).shape)
        if is_reduced(tensors, name):
            shape, axes = shape[:-1], axes[:-1]
        lead = tuple(first.shape[:-1]) if name in INPUTS else ()
        layout = f"{name} must be [{', '.join([*map(str, lead), *axes.replace('R', 'E')])}]"
        fits = len(shape) == len(lead) + len(axes) and shape[: len(lead)] == lead
        require(fits, f"{layout}; got {list(shape)}")
        for axis, size in zip(axes, shape[len(lead) :], strict=True):
            beside = ""
            if axis == "R" and name != "expert_map" and options.weightless:
                size, beside = (
                    size - options.weightless,
                    f", plus {options.weightless} null and identity experts",
                )
            if axis == "R" and "expert_map" not in tensors:
                axis = "E"
            require(size > 0, f"{layout} with no empty dimension{beside}; got {list(shape)}")
            known, origin = sizes.setdefault(axis, size), origins.setdefault(axis, name)
            require(
                size == known, f"{layout}, where {origin} sets {axis} = {known}{beside}; got {list(shape)}"
            )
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

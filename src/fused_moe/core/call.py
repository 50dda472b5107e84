"""`Call`: options, tensors by name, and the outputs wanted. Every way into the layer makes one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fused_moe.checks import blaming, require, require_choice
from fused_moe.core.options import Options
from fused_moe.core.roles import BANKS, HELD, MATRICES, PLANE_NAMES, ROLES, ROUTERS
from fused_moe.core.spec import FLOATS, Spec, describe, is_reduced, matrix_of
from fused_moe.formats.packed import Packed, pack, paired
from fused_moe.formats.plain import Quantized

Matrix = Tensor | Packed | Quantized
_PARTNERS = {one: two for bank in BANKS for one, two in ((bank.gate, bank.up), (bank.up, bank.gate))}


class Call(NamedTuple):
    """`runtime.dispatch.run(*call)` makes it. The tensors' names are those of `roles`."""

    options: Options
    tensors: dict[str, Tensor]
    outputs: tuple[str, ...] = ("y",)

    def describe(self) -> Spec:
        """Validate the call, or raise a ValueError that names the argument."""
        return describe(*self)


def inputs_of(x: Tensor, **others: Tensor | None) -> dict[str, Tensor]:
    """The arguments of a layer's `forward` as a call's tensors."""
    inputs = {"x": x} | {name: tensor for name, tensor in others.items() if tensor is not None}
    for name, tensor in inputs.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a tensor; got {type(tensor).__name__}")
    for name, kind in (("adapters", "integer"), ("protect", "boolean")):
        if name in inputs:
            inputs[name] = by_token(name, kind, inputs[name], x)
    return inputs


def by_token(name: str, kind: str, values: Tensor, x: Tensor) -> Tensor:
    """[..., 1]: a value for each of x's tokens."""
    require(isinstance(values, Tensor), f"{name} must be a tensor")
    lead, given = x.shape[:-1], values.shape
    fits = values.ndim == 0 or (
        len(given) == len(lead) and all(a in (1, b) for a, b in zip(given, lead, strict=True))
    )
    if not fits:
        raise ValueError(
            f"{name} must be one {kind} or {list(lead)}, where any size may be 1; got {list(given)}"
        )
    return values.expand(lead)[..., None]


def flatten(options: Options, tensors: Mapping[str, Matrix | None]) -> tuple[Options, dict[str, Tensor]]:
    """A call's form of a layer: each quantised matrix becomes its planes, and a format among the options."""
    formats = dict(options.formats)
    flat: dict[str, Tensor] = {}
    for name, value in tensors.items():
        if value is None:
            continue
        require_choice("a tensor's name", name, HELD)
        if isinstance(value, Quantized | Packed):
            require(ROLES[name].quantizable, f"{name} cannot be quantised; only the experts' matrices can")
            with blaming(name):
                packed = value if isinstance(value, Packed) else pack(value)
            formats[name] = packed.format
            flat |= {PLANE_NAMES[name][plane]: tensor for plane, tensor in packed.planes.items()}
        else:
            flat[name] = value
    for name, other in _PARTNERS.items():
        if name in formats and formats[name].order:
            orders = (flat.get(PLANE_NAMES[each]["order"]) for each in (name, other))
            formats[name] = paired(formats[name], *orders)
    return replace(options, formats=tuple(sorted(formats.items()))), flat


def example_inputs(
    options: Options, tensors: Mapping[str, Tensor], tokens: int, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Uninitialised inputs of an ordinary call: x, and logits for a layer that has no router."""
    for name in ("up", "down"):
        require(isinstance(tensors.get(name), Tensor), f"{name} must be a tensor")
    up, shape = tensors["up"], matrix_of(options, tensors, "up").shape
    require(len(shape) == 3, f"up must be [E, I, H]; got {list(shape)}")
    if dtype is None:
        router = getattr(tensors.get("router"), "dtype", torch.bfloat16)
        dtype = (implied_dtype(tensors) or router) if options.formats else up.dtype
    hidden = tensors["up_lora_a"].shape[-1] if is_reduced(tensors, "up") else shape[-1]
    inputs = {"x": up.new_empty(tokens, hidden, dtype=dtype)}
    if "router" not in tensors:
        routed = len(tensors.get("expert_map", up)) + options.weightless
        inputs["logits"] = up.new_empty(tokens, routed, dtype=torch.float32)
    return inputs


def example_call(
    options: Options,
    tensors: Mapping[str, Tensor],
    tokens: int = 0,
    dtype: torch.dtype | None = None,
    outputs: tuple[str, ...] = ("y",),
) -> Call:
    """An ordinary call of a layer that holds these tensors, to validate or to compile."""
    known = {name: tensor for name, tensor in tensors.items() if name in ROLES}  # a real call refuses others
    return Call(options, example_inputs(options, known, tokens, dtype) | known, outputs)


def example_routes(
    x: Tensor, top_k: int, ids: torch.dtype = torch.int32, weights: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """Uninitialised ids and weights of these dtypes, for x [T, H]."""
    return {
        "ids": x.new_empty(len(x), top_k, dtype=ids),
        "weights": x.new_empty(len(x), top_k, dtype=weights),
    }


def implied_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype | None:
    """The only dtype that x can have beside these tensors, if they leave no choice."""
    for name in (*MATRICES, *ROUTERS):
        dtype = getattr(tensors.get(name), "dtype", None)
        if dtype in FLOATS and (name in MATRICES or dtype != torch.float32):
            return dtype
    return None

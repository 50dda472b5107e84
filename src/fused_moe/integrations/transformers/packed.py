"""Quantised experts inside a patched module: a whole block, or only its experts.

Their planes are frozen integer parameters of the experts' own module, so whatever moves, offloads or shards
parameters handles them. A tiny stand-in keeps the name of each float parameter, for PEFT to aim at.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.families import identify
from fused_moe.checkpoints.family import Family
from fused_moe.checkpoints.layouts import Layout, is_matrix, is_per_expert
from fused_moe.checkpoints.model import Experts
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require
from fused_moe.core.roles import PLANE_NAMES
from fused_moe.formats.packed import Format, Packed
from fused_moe.integrations.transformers.experts import ExpertsPlan
from fused_moe.integrations.transformers.peft import unwrapped
from fused_moe.integrations.transformers.plan import Plan, Planes
from fused_moe.nn.quantization import decode_into

P = TypeVar("P", Plan, ExpertsPlan)

METHOD = "fused-moe"  # a quantised model's `quantization_method`
_PACKING = "_fused_packing"


@dataclass(frozen=True)
class Packing:
    """What a block's packed experts are. It holds no tensor."""

    layout: Layout  # of the float parameters
    holder: str  # the path of the module that has the parameters
    shapes: Mapping[str, tuple[int, ...]]  # of the float parameters, by attribute
    formats: Mapping[str, Format]
    planes: tuple[tuple[str, str, str], ...]  # matrix, plane, attribute
    quantize_activations: bool

    def path(self, attribute: str) -> str:
        """A parameter's name in the patched module."""
        return f"{self.holder}.{attribute}".removeprefix(".")


class StandIn(nn.Parameter):
    """Has the dtype and the device of a float parameter that is now packed, and none of its values."""

    float_shape: tuple[int, ...]
    holder: str  # as in `Packing`

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "StandIn":
        return super().__new__(cls, data.detach(), False)  # type: ignore[return-value]

    @property
    def ds_shape(self) -> torch.Size:
        """Where PEFT looks for the shape of a parameter that is held elsewhere, as it wraps the module."""
        require(
            self.holder,  # a wrapper around the patched module itself is out of the launch's sight
            "quantised experts that are fused without their router take no adapter; "
            "leave them out of target_parameters, or call fused_moe.dequantize(model) first",
        )
        return torch.Size(self.float_shape)

    # PEFT merges by `data += delta`, on the parameter or on a clone.
    @property
    def data(self) -> Tensor:
        return type(self)(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def clone(self, **options: Any) -> Tensor:  # type: ignore[override]
        return type(self)(self.detach().clone(**options))

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc, override]
        raise ValueError(
            "rounding would lose what is added to quantised experts; call fused_moe.dequantize(model) first"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _stand_in, (self.float_shape, self.holder, self.detach())


@functools.cache
def _stand_in_class(shape: tuple[int, ...], holder: str) -> type[StandIn]:
    # These are in the class, since accelerate keeps only that when it moves a parameter.
    return type("StandIn", (StandIn,), {"float_shape": shape, "holder": holder})


def _stand_in(shape: tuple[int, ...], holder: str, data: Tensor) -> StandIn:
    return _stand_in_class(shape, holder)(data)


def packing_of(block: nn.Module) -> Packing | None:
    """None if its experts are floats."""
    return vars(block).get(_PACKING)


def parameters_of(block: nn.Module, packing: Packing) -> dict[str, Any]:
    """The dict that holds the planes and the stand-ins."""
    with unwrapped(block):
        return block.get_submodule(packing.holder)._parameters


def family_of(block: Any) -> Family:
    """Of a patched module. Experts that are apart from their router show it only in their config."""
    return block._family or identify(Settings("the model's config", block.config.to_dict()))[0]  # type: ignore[no-any-return]


def layout_of(block: Any) -> Layout:
    """The names and shapes of a patched module's float parameters."""
    plan = block._fused_plan
    return plan.layout if isinstance(plan, ExpertsPlan) else block._family.memory  # type: ignore[no-any-return]


def _matrices(layout: Layout) -> dict[str, str]:
    return {role: name for role, name in layout.names.items() if is_per_expert(role) and is_matrix(role)}


@torch.inference_mode(False)
def install(block: nn.Module, layout: Layout, experts: Experts) -> None:
    """Put the packed matrices of `experts` in the place of the block's floats."""
    paths = [name.rpartition(".") for name in _matrices(layout).values()]
    # The code is in the name, or `load_state_dict` would take FP8 for INT8.
    planes = tuple(
        (name, plane, f"{name}_{format.code}_{plane}")
        for name, format in experts.formats.items()
        for plane in experts.tensors[name].planes
    )
    packing = Packing(layout, paths[0][0], {}, experts.formats, planes, experts.quantize_activations)
    held, count = parameters_of(block, packing), experts.tensors["up"].shape[0]
    packing = replace(packing, shapes={attribute: tuple(held[attribute].shape) for *_, attribute in paths})
    for attribute, shape in packing.shapes.items():
        zeros = held[attribute].new_zeros((count, 1, 1)[: len(shape)])
        held[attribute] = _stand_in(shape, packing.holder, zeros)
    for name, plane, attribute in planes:
        held[attribute] = nn.Parameter(experts.tensors[name].planes[plane], requires_grad=False)
    vars(block)[_PACKING] = packing


def restore_stand_ins(block: nn.Module) -> None:
    """transformers loads them as ordinary parameters."""
    if packing := packing_of(block):
        held = parameters_of(block, packing)
        for attribute, shape in packing.shapes.items():
            held[attribute] = _stand_in(shape, packing.holder, held[attribute])


def packed_matrices(packing: Packing, held: Mapping[str, Tensor]) -> dict[str, Packed]:
    """`held` has the planes by their attributes."""
    matrices = {name: Packed(format, {}) for name, format in packing.formats.items()}
    for name, plane, attribute in packing.planes:
        matrices[name].planes[plane] = held[attribute].detach()
    return matrices


def require_present(block: nn.Module) -> None:
    """Raise unless the block's packed experts, if any, can be read here and now."""
    if packing := packing_of(block):
        plane = parameters_of(block, packing)[packing.planes[0][2]]
        require(
            not plane.is_meta and type(plane) is nn.Parameter,
            "quantised experts that are offloaded or sharded cannot become floats",
        )


def _floats(block: nn.Module, packing: Packing, values: bool) -> dict[str, Any]:
    """The holder's parameters as transformers made them. Without `values`, the matrices have no memory."""
    held = parameters_of(block, packing)
    floats = {
        attribute: torch.zeros(
            shape, dtype=held[attribute].dtype, device=held[attribute].device if values else "meta"
        )
        for attribute, shape in packing.shapes.items()
    }
    if values:
        require_present(block)
        matrices = packed_matrices(packing, held)
        stored = {role: floats[name.rpartition(".")[2]] for role, name in _matrices(packing.layout).items()}
        for name, view in packing.layout.views(stored, matrices["up"].shape[0]).items():
            decode_into(matrices[name], view)
    planes = {attribute for *_, attribute in packing.planes}
    rest = {attribute: each for attribute, each in held.items() if attribute not in planes}
    return rest | {attribute: nn.Parameter(each, requires_grad=False) for attribute, each in floats.items()}


@contextmanager
def as_floats(block: nn.Module, values: bool = True) -> Iterator[None]:
    """For a while, the block has the parameters that its own code expects."""
    if (packing := packing_of(block)) is None:
        yield
        return
    held = parameters_of(block, packing)
    before, floats = dict(held), _floats(block, packing, values)
    try:
        held.clear()
        held.update(floats)
        yield
    finally:
        held.clear()
        held.update(before)


@torch.inference_mode(False)
def unpack_all(model: nn.Module, blocks: list[Any]) -> None:
    """Give these patched blocks floats for good, and make `model` an unquantised one."""
    for block in blocks:
        require_present(block)
    for block in blocks:
        if packing := packing_of(block):
            held, floats = parameters_of(block, packing), _floats(block, packing, True)
            held.clear()
            held.update(floats)
            del vars(block)[_PACKING]
            options = replace(block._fused_plan.options, formats=(), quantize_activations=False)
            block._fused_plan = replace(block._fused_plan, options=options, planes=None, dtype=None)
    for module in model.modules():
        if vars(module).get("quantization_method") == METHOD:
            vars(module)["hf_quantizer"].detach(module)


def with_packing(plan: P, block: nn.Module) -> P:
    """From the plan that the module would have with floats."""
    if (packing := packing_of(block)) is None:
        return plan
    paths = [".".join(place.path) for place in plan.places] if isinstance(plan, Plan) else [""]
    names = tuple((PLANE_NAMES[name][plane], own) for name, plane, own in packing.planes)
    planes = Planes(paths.index(packing.holder), names, tuple(_matrices(packing.layout)), min(packing.shapes))
    formats, eight_bit = tuple(sorted(packing.formats.items())), packing.quantize_activations
    options = replace(plan.options, formats=formats, quantize_activations=eight_bit)
    return replace(
        plan, options=options, planes=planes, dtype=parameters_of(block, packing)[planes.stand_in].dtype
    )

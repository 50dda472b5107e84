"""Find a layer's tensors in a GGUF model, hold them against each other, and read them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.checks import require_experts, require_layer
from fused_moe.checkpoints.gguf.architectures import Architecture, identify
from fused_moe.checkpoints.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from fused_moe.checkpoints.gguf.parts import read_model
from fused_moe.checkpoints.gguf.stored import Stored
from fused_moe.checkpoints.layouts import Layout, axes, is_per_expert
from fused_moe.checkpoints.settings import Settings
from fused_moe.checkpoints.subset import Subset, Wanted, choose
from fused_moe.checks import require
from fused_moe.core import pairing
from fused_moe.core.files import Source
from fused_moe.core.options import Options
from fused_moe.core.spec import MATRICES, Shape
from fused_moe.formats.packed import Packed, stack
from fused_moe.formats.plain import BITS
from fused_moe.nn.lora import Origin
from fused_moe.nn.moe import MoE

_PROJECTIONS = ("gate", "up", "gate_up", "down")
# Each role's name after "blk.L.".
_LAYOUT = Layout(
    "",
    {
        "router": "ffn_gate_inp.weight",
        "router_bias": "ffn_gate_inp.bias",
        "select_bias": "exp_probs_b.bias",
        "shared_router": "ffn_gate_inp_shexp.weight",
        "norm_weight": "ffn_norm.weight",
        **{role: f"ffn_{role}_exps.weight" for role in _PROJECTIONS},
        **{f"{role}_bias": f"ffn_{role}_exps.bias" for role in _PROJECTIONS},
        **{f"shared_{role}": f"ffn_{role}_shexp.weight" for role in _PROJECTIONS},
    },
)
_MOE_TENSOR = re.compile(r"blk\.(\d+)\.ffn_(?:gate_inp|down_exps)\.weight")


@dataclass(frozen=True)
class _Entry:
    """A role's tensor, or one for each expert, as in the first Mixtral files."""

    tensors: list[Stored]
    axis: int | None  # the expert axis, if the tensor has one

    def read(
        self, rows: slice, subset: Subset, device: torch.device, dtype: torch.dtype, out: Tensor | None = None
    ) -> Tensor | Packed:
        """These rows of the kept matrices. Floats go into `out`, if it is given."""
        places, count = subset.places, len(subset.places)
        tensors = [self.tensors[place] for place in places] if self.axis is None else self.tensors
        pieces: Iterator[Any] = (
            piece for each in tensors for piece in each.matrices(self.axis, rows, places, device)
        )
        if blocks := BLOCK_TYPES.get(self.tensors[0].kind):
            return stack(pieces, count, device, subset.sharing(blocks.spans) if self.axis == 2 else (1, 1))
        first = next(pieces)
        whole = torch.empty(count, *first.shape, dtype=dtype, device=device) if out is None else out
        for matrix, piece in zip(whole, chain([first], pieces), strict=True):
            matrix.copy_(piece)
        return whole


def load(
    source: Source,
    layer: int | None,
    device: torch.device,
    dtype: torch.dtype | None,
    block: bool,
    experts: Wanted,
) -> MoE:
    """`fused_moe.load` for a source that `claims` accepts."""
    metadata, stored = read_model(source)
    options, shape, entries = _survey(metadata, stored, layer, block)
    dtype = dtype or getattr(torch, shape.dtype)
    subset = choose(experts, shape.experts)
    tensors: dict[str, Tensor | Packed] = {**subset.map_on(device)}
    kinds = [entries[role].tensors[0].kind for role in ("gate_up", *pairing.NAMES) if role in entries]
    paired = entries.keys() & {"gate_up", "gate"} and all(kind in FLOAT_TYPES for kind in kinds)
    pair = pairing.empty((len(subset.places), shape.width, shape.hidden), dtype, device) if paired else {}
    for role, entry in entries.items():
        for name, rows in _halves(role, shape).items():
            if name not in MATRICES:
                small = _small(entry, role, rows, device, dtype)
                tensors[name] = subset.take(small) if is_per_expert(role) else small
            elif name.startswith("shared_"):
                tensors[name] = entry.read(rows, choose(None, 1), device, dtype)[0]
            else:
                tensors[name] = entry.read(rows, subset, device, dtype, pair.get(name))
    return MoE.from_tensors(options, tensors, dtype, Origin(layer))


def read_shape(source: Source) -> Shape:
    """The sizes of the first MoE layer, from the headers alone."""
    metadata, stored = read_model(source)
    return _survey(metadata, stored, min(_moe_layers(stored), default=None), block=False)[1]


def _moe_layers(names: Iterable[str]) -> list[int]:
    return sorted({int(match[1]) for match in map(_MOE_TENSOR.fullmatch, names) if match})


def _survey(
    metadata: Settings, stored: Mapping[str, Stored], layer: int | None, block: bool
) -> tuple[Options, Shape, dict[str, _Entry]]:
    """Everything about a layer that the headers say, checked before any weight is read."""
    source, layers = metadata.origin, _moe_layers(stored)
    require(layers, f"{source} has no MoE layer: no tensor is named like blk.N.{_LAYOUT.names['router']}")
    architecture, settings = identify(metadata)
    prefix = f"blk.{layer}."
    own = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    dense = f", which has no {prefix}{_LAYOUT.names['router']} and so is dense"
    require_layer(source, layers, layer, dense if own else "")
    experts = settings.count("expert_count")
    require_experts(source, experts, settings.count("expert_used_count"))
    found = _find(architecture, settings, prefix, own, block)
    options = architecture.options(settings, "select_bias" in found, block)
    shape = _measure(found, experts, options.top_k)
    return options, shape, {role: _place(role, tensors, shape) for role, tensors in found.items()}


def _find(
    architecture: Architecture, settings: Settings, prefix: str, own: Mapping[str, Stored], block: bool
) -> dict[str, list[Stored]]:
    """The tensors of each role. One that is left over would change the result, so it is an error."""
    names = {role: [name] for role, name in _LAYOUT.names.items()}
    names["norm_weight"] = [f"{architecture.norm}.weight"]
    if "ffn_down.0.weight" in own:
        experts = range(settings.count("expert_count"))
        names |= {role: [f"ffn_{role}.{expert}.weight" for expert in experts] for role in _PROJECTIONS}
    present = [role for role in names if names[role][0] in own]
    shared = settings.values.get("expert_shared_count") or any("shared" in role for role in present)
    roles = ["router", *(role for role in ("router_bias", "select_bias", "shared_router") if role in present)]
    for kind in ("", "shared_") if shared else ("",):
        inputs = ["gate_up"] if f"{kind}gate_up" in present else ["gate", "up"]
        roles += [kind + role for role in (*(inputs if architecture.gated else ["up"]), "down")]
    roles += [f"{role}_bias" for role in roles if role in _PROJECTIONS and f"{role}_bias" in present]
    roles += ["norm_weight"] * bool(block)
    needed = dict.fromkeys(name for role in roles for name in names[role])
    for name in needed:
        require(name in own, f"{settings.origin} lacks {prefix}{name}")
        own[name].check()
    for name in own:
        known = (
            name in needed or not name.startswith(("ffn_", "exp_")) or name == _LAYOUT.names["norm_weight"]
        )
        require(known, f"{settings.origin} holds {prefix}{name}, which its architecture has no place for")
    return {role: [own[name] for name in names[role]] for role in roles}


def _measure(found: Mapping[str, list[Stored]], experts: int, top_k: int) -> Shape:
    """Sizes come from the tensors, since each architecture keeps its widths under other keys."""
    router = found["router"][0]
    fits = len(router.shape) == 2 and experts in router.shape
    require(fits, f"{router.name} is {list(router.shape)}, but expert_count is {experts}")
    sizes = {role: sum(math.prod(tensor.shape) for tensor in tensors) for role, tensors in found.items()}
    hidden = sizes["router"] // experts
    kinds = [found[role][0].kind for role in _PROJECTIONS if role in found]
    codes = [BLOCK_TYPES[kind].sample.code for kind in kinds if kind in BLOCK_TYPES]
    dtype = torch.bfloat16 if codes else reduce(torch.promote_types, map(FLOAT_TYPES.__getitem__, kinds))
    # The median, so that one odd tensor gets the blame and the others do not.
    weights = median_low(
        sizes[role] // (2 if role == "gate_up" else 1) for role in _PROJECTIONS if role in sizes
    )
    width, shared_width = weights // (experts * hidden), sizes.get("shared_down", 0) // hidden
    widest = max(codes, key=lambda code: (BITS[code], code), default="")
    return Shape(hidden, width, experts, top_k, str(dtype).removeprefix("torch."), shared_width, widest)


def _place(role: str, tensors: list[Stored], shape: Shape) -> _Entry:
    """Find the expert axis: the slowest one of `expert_count` that leaves the other sizes in their order."""
    expected = _LAYOUT.stored_shape(role, shape)
    places: Mapping[int | None, list[int]] = {None: expected}
    if len(tensors) > 1 or (role == "shared_router" and len(tensors[0].shape) == 1):
        places = {None: expected[1:]}
    elif axes(role)[0] in "ER":
        experts, *rest = expected
        places = {axis: [*rest[:axis], experts, *rest[axis:]] for axis in range(len(expected))}
    for tensor in tensors:
        require(
            list(tensor.shape) in places.values(),
            f"{tensor.name} is {list(tensor.shape)}, but expert_count and the layer's other tensors "
            f"make it {next(iter(places.values()))}",
        )
        first = tensors[0]
        require(
            tensor.kind == first.kind, f"{tensor.name} is {tensor.kind}, but {first.name} is {first.kind}"
        )
    return _Entry(tensors, next(axis for axis, dims in places.items() if dims == list(tensors[0].shape)))


def _halves(role: str, shape: Shape) -> dict[str, slice]:
    """The layer's tensors that a role holds, and the rows of each."""
    if "gate_up" not in role:
        return {role: slice(None)}
    width = shape.shared_width if role.startswith("shared_") else shape.width
    return {role.replace("gate_up", "gate"): slice(width), role.replace("gate_up", "up"): slice(width, None)}


def _small(entry: _Entry, role: str, rows: slice, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A router, bias or norm. llama.cpp widens them all to fp32, so narrow those that lose nothing by it."""
    exact = entry.tensors[0].floats(device).movedim(entry.axis or 0, 0)[..., rows].contiguous()
    if role == "shared_router":
        exact = exact.view(1, -1)
    narrow = exact.to(dtype)
    return narrow if torch.equal(narrow.float(), exact) else exact

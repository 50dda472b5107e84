"""Finds a layer's tensors in a GGUF model, checks them against each other, and reads them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.family import Gguf, require_experts
from fused_moe.checkpoints.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from fused_moe.checkpoints.gguf.metadata import identify, read_config, read_options
from fused_moe.checkpoints.gguf.parts import read_model
from fused_moe.checkpoints.gguf.stored import Stored
from fused_moe.checkpoints.layer import (
    LayerData,
    Outside,
    Request,
    Unread,
    assemble,
    find_layer,
    moe_layers,
    require_names,
)
from fused_moe.checkpoints.layouts import Layout, is_per_expert, is_shared, stored_names
from fused_moe.checkpoints.settings import Settings
from fused_moe.checkpoints.subset import choose
from fused_moe.checks import require
from fused_moe.core.files import Source
from fused_moe.core.options import Options
from fused_moe.core.origin import Origin
from fused_moe.core.roles import MATRICES, halves_of, role_of
from fused_moe.core.spec import FLOAT_NAMES, Shape, widest_code
from fused_moe.formats.plain import Quantized

_PROJECTIONS = ("gate", "up", "gate_up", "down")
# Each role's name after "blk.L.", in every architecture.
_NAMES = {
    "router": "ffn_gate_inp.weight",
    "router_bias": "ffn_gate_inp.bias",
    "select_bias": "exp_probs_b.bias",
    "shared_router": "ffn_gate_inp_shexp.weight",
    **{role: f"ffn_{role}_exps.weight" for role in _PROJECTIONS},
    **{f"{role}_bias": f"ffn_{role}_exps.bias" for role in _PROJECTIONS},
    **{f"shared_{role}": f"ffn_{role}_shexp.weight" for role in _PROJECTIONS},
}
_MARKS = (_NAMES["router"], _NAMES["down"])

# By role, its tensor and that tensor's expert axis. The first Mixtral files have a tensor for each expert.
Found = dict[str, tuple[list[Stored], int | None]]


def read(source: Source, request: Request) -> LayerData:
    """One layer of a GGUF model."""
    layer, device, dtype, block, experts = request
    options, shape, found, outside = _survey(*read_model(source), layer, block)
    dtype = dtype or getattr(torch, shape.dtype)
    entries = {
        name: _entry(name, role, tensors, axis, shape, dtype)
        for role, (tensors, axis) in found.items()
        for name in halves_of(role)
    }
    tensors = assemble(entries, choose(experts, shape.experts), device)
    return LayerData(options, tensors, dtype, Origin(layer), outside)


def read_shape(source: Source) -> Shape:
    """The sizes of the first MoE layer, from the headers alone."""
    metadata, stored = read_model(source)
    first = min(moe_layers(stored, _MARKS), default=None)
    _, shape, found, _ = _survey(metadata, stored, first, block=False)
    latent = found.get("latent_in")
    return replace(shape, hidden=latent[0][0].shape[0], shared_width=0) if latent else shape


def _survey(
    metadata: Settings, stored: Mapping[str, Stored], layer: int | None, block: bool
) -> tuple[Options, Shape, Found, Outside | None]:
    """Everything about a layer that the headers say, checked before any weight is read."""
    source = metadata.origin
    prefix = find_layer(source, stored, _MARKS, layer)
    family, gguf, settings = identify(metadata, biased=prefix + _NAMES["select_bias"] in stored)
    experts = settings.count("expert_count")
    require_experts(source, experts, settings.count("expert_used_count"))
    shapes = {
        role: stored[prefix + name].shape for role, name in gguf.names.items() if prefix + name in stored
    }
    rows = {role: sizes[0] for role, sizes in shapes.items() if sizes}
    config = read_config(family, gguf, settings, layer or 0, _shown(rows))
    options = read_options(family, config, settings, block)
    family, outside = family.of_layer(config, layer or 0, block)
    shared = bool(settings.values.get("expert_shared_count"))
    layout = _layout(prefix, stored, gguf, family.memory.gated, shared)
    unusual = [role for role in gguf.names if role in family.memory.names and role not in _NAMES]
    layout = layout.but(**{role: prefix + gguf.names[role] for role in unusual})
    layout = replace(layout, latent=rows.get("latent_in", 0), vocabulary=rows.get("hash_table", 0))
    layout = layout.but(norm_weight=f"{prefix}{gguf.norm}.weight") if block else layout
    names = {role: stored_names(template, experts) for role, template in layout.names.items()}
    needed = dict.fromkeys(name for each in names.values() for name in each)
    apart = "norm|res_score" + "|gate|up|down" * gguf.dense  # no part of the block
    own = re.compile(re.escape(prefix) + rf"(ffn_(?!({apart})\.weight$)|exp_)")
    require_names(source, needed, {name: None for name in stored if name in needed or own.match(name)})
    tensors = {role: [stored[name] for name in each] for role, each in names.items()}
    for role, (first, *others) in tensors.items():
        if role == "hash_table":
            require(first.kind == "I32", f"{first.name} is {first.kind}, but a hash table is I32")
            continue
        for each in (first, *others):
            each.check()
        if role in family.memory.rowed and first.shape == (1, experts):
            tensors[role] = [replace(first, shape=(experts,))]
    shape = _measure(tensors, experts, options.top_k, layout.latent)
    found = {role: (each, _axis(layout, role, each, shape)) for role, each in tensors.items()}
    return options, shape, found, outside


def _shown(rows: Mapping[str, int]) -> dict[str, Any]:
    """The keys of transformers' config that follow from the tensors, given the rows of each by its role."""
    return {
        "moe_latent_size": rows.get("latent_in"),
        "latent_moe_use_norm": "latent_norm" in rows,
        "mlp_layer_types": "hash_moe" if "hash_table" in rows else "moe",
    }


def _layout(prefix: str, stored: Mapping[str, Stored], gguf: Gguf, gated: bool, shared: bool) -> Layout:
    """The roles that this layer must have. No key announces the optional ones, so their tensors do."""
    names = _NAMES | {
        role: name for role, name in gguf.names.items() if role in _NAMES and prefix + name in stored
    }
    if f"{prefix}ffn_down.0.weight" in stored:
        names |= {role: f"ffn_{role}.{{}}.weight" for role in _PROJECTIONS}
    present = [role for role, name in names.items() if prefix + name.format(0) in stored]
    shared = shared or any(map(is_shared, present))
    roles = ["router", *(role for role in ("router_bias", "select_bias", "shared_router") if role in present)]
    for kind in ("", "shared_") if shared else ("",):
        inputs = ["gate_up"] if f"{kind}gate_up" in present else ["gate", "up"]
        roles += [kind + role for role in (*(inputs if gated else ["up"]), "down")]
    roles += [f"{role}_bias" for role in roles if role in _PROJECTIONS and f"{role}_bias" in present]
    return Layout(prefix, {role: prefix + names[role] for role in roles})


def _measure(found: Mapping[str, list[Stored]], experts: int, top_k: int, latent: int) -> Shape:
    """Sizes come from the tensors, since each architecture keeps its widths under other keys."""
    router = found["router"][0]
    fits = len(router.shape) == 2 and experts in router.shape
    require(fits, f"{router.name} is {list(router.shape)}, but expert_count is {experts}")
    sizes = {role: sum(math.prod(tensor.shape) for tensor in tensors) for role, tensors in found.items()}
    hidden, routed = sizes["router"] // experts, [role for role in _PROJECTIONS if role in found]
    kinds = [found[role][0].kind for role in routed]
    codes = [BLOCK_TYPES[kind].sample.code for kind in kinds if kind in BLOCK_TYPES]
    dtype = torch.bfloat16 if codes else reduce(torch.promote_types, map(FLOAT_TYPES.__getitem__, kinds))
    # The median, so that one odd tensor gets the blame and the others do not.
    weights = median_low(sizes[role] // len(halves_of(role)) for role in routed)
    width, shared_width = weights // (experts * (latent or hidden)), sizes.get("shared_down", 0) // hidden
    return Shape(hidden, width, experts, top_k, FLOAT_NAMES[dtype], shared_width, widest_code(codes))


def _axis(layout: Layout, role: str, tensors: list[Stored], shape: Shape) -> int | None:
    """The expert axis: the slowest one of `expert_count` that leaves the other sizes in their order."""
    expected, first = layout.stored_shape(role, shape), tensors[0]
    shapes: Mapping[int | None, list[int]] = {None: expected}
    if role == "shared_router" and len(first.shape) == 1:
        shapes = {None: expected[1:]}
    elif role_of(role).axes[0] in "ER" and "{}" not in layout.names[role]:
        experts, *rest = expected
        shapes = {axis: [*rest[:axis], experts, *rest[axis:]] for axis in range(len(expected))}
    for each in tensors:
        cause = f"expert_count and the layer's other tensors make it {next(iter(shapes.values()))}"
        require(list(each.shape) in shapes.values(), f"{each.name} is {list(each.shape)}, but {cause}")
        require(each.kind == first.kind, f"{each.name} is {each.kind}, but {first.name} is {first.kind}")
    return next(axis for axis, dims in shapes.items() if dims == list(first.shape))


def _entry(
    name: str, role: str, tensors: list[Stored], axis: int | None, shape: Shape, dtype: torch.dtype
) -> Unread:
    """The layer's tensor `name`, which is all of a role's rows, or its half of gate and up."""
    first, width = tensors[0], shape.shared_width if is_shared(role) else shape.width
    rows = slice(None) if name == role else slice(width) if name == halves_of(role)[0] else slice(width, None)

    def matrices(places: Sequence[int], device: torch.device) -> Iterator[Tensor | Quantized]:
        for tensor in [tensors[place] for place in places] if axis is None else tensors:
            yield from tensor.matrices(axis, rows, places, device)

    def small(places: Sequence[int], device: torch.device) -> Iterator[Tensor]:
        """llama.cpp widens routers, biases and norms to fp32, so narrow those that lose nothing by it."""
        exact = first.floats(device).movedim(axis or 0, 0)[..., rows]
        whole = narrow if torch.equal((narrow := exact.to(dtype)).float(), exact) else exact
        if is_per_expert(name):
            return (whole[place] for place in places)
        return iter([whole.view(1, -1) if name == "shared_router" else whole])

    if name == "hash_table":
        return Unread(first.name, lambda _, device: iter([first.integers(device)]))
    if name not in MATRICES:
        return Unread(first.name, small)
    blocks = BLOCK_TYPES.get(first.kind)
    return Unread(
        first.name, matrices, dtype, blocks is not None, blocks.spans if blocks and axis == 2 else (1, 1)
    )

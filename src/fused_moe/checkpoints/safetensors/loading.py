"""Finds a layer's tensors in a safetensors checkpoint, checks them against its config, and reads them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import torch

from fused_moe.checkpoints.families import identify
from fused_moe.checkpoints.family import Family
from fused_moe.checkpoints.layer import LayerData, Request, Unread, assemble, find_layer, require_names
from fused_moe.checkpoints.layouts import Layout, is_matrix, is_per_expert, is_shared, stored_names
from fused_moe.checkpoints.safetensors.matrices import Matrices
from fused_moe.checkpoints.safetensors.parts import find_parts
from fused_moe.checkpoints.safetensors.reader import Reader, open_file
from fused_moe.checkpoints.safetensors.schemes import Scheme, read_schemes
from fused_moe.checkpoints.settings import Settings, read_settings
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checkpoints.subset import choose
from fused_moe.checks import require, require_choice
from fused_moe.core.origin import Origin
from fused_moe.core.roles import Dtype, role_of
from fused_moe.core.spec import FLOAT_NAMES, FLOATS, Shape

# By role, the stored tensors of each expert, or of all at once: {"codes": name} alone unless it is quantised.
Contents = Mapping[str, Sequence[Mapping[str, str]]]

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def read_shape(checkpoint: Checkpoint) -> Shape:
    """The sizes that the config gives."""
    family, settings = identify(checkpoint.config())
    try:
        routed = read_schemes(checkpoint, settings)[:1]
    except ValueError:  # weights that `load` refuses still have sizes
        routed = []
    format = "".join(scheme.code + "-a8" * scheme.quantizes_activations for scheme in routed)
    shape = replace(family.shape(family.at(settings, 0)), dtype=_model_dtype(settings), format=format)
    latent = family.latent(settings)
    return replace(shape, hidden=latent, shared_width=0) if latent else shape


def read(checkpoint: Checkpoint, request: Request) -> LayerData:
    """One layer of a model in transformers' format."""
    layer, device, dtype, block, experts = request
    family, settings = identify(checkpoint.config())
    settings = family.at(settings, layer or 0)
    options, shape = family.options(settings, block), family.shape(settings)
    family, outside = family.of_layer(settings, layer or 0, block)
    subset, schemes = choose(experts, shape.experts), read_schemes(checkpoint, settings)
    files, layouts = files_by_tensor(checkpoint), family.layouts
    marks = [each.in_layer({})[role].format(0) for each in layouts for role in ("router", "down")]
    prefix = find_layer(checkpoint.name, files, marks, layer)
    layouts += [layout.unfused() for layout in layouts]
    sizes: dict[str, Any] = {"identities": options.identity_experts, "latent": family.latent(settings)}
    sizes["vocabulary"] = settings.count("vocab_size") if "hash_table" in family.disk.names else 0
    layouts = [replace(layout, **sizes) for layout in layouts]
    layouts = [_in_full(family, layout, prefix, block, shape, files) for layout in layouts]
    layouts, contents = _by_names(checkpoint.name, layouts, shape, files, quantized=bool(schemes))
    reader = Reader({name: checkpoint.path(files[name]) for name in _names(contents)})
    layout, quantized = _by_shapes(settings.origin, layouts, shape, reader, contents, schemes)

    down = contents["down"][0]["codes"]
    own = getattr(torch, _model_dtype(settings)) if "down" in quantized else reader.dtypes[down]
    entries: dict[str, Unread] = {}
    for role in (role for role in layout.names if shape.shared_width or not is_shared(role)):
        if role in quantized:
            entries |= Matrices(reader, layout, role, shape, contents[role]).entries(quantized[role])
        else:
            entries |= reader.entries(layout, role, shape.experts, own, dtype or own)
    eight_bit = any(each.quantizes_activations for role, each in quantized.items() if is_per_expert(role))
    options = replace(options, quantize_activations=eight_bit)
    stem = prefix.rsplit(".", 2)[0].replace("backbone", "model")  # as transformers renames it
    origin = Origin(layer, settings["model_type"], stem)
    return LayerData(options, assemble(entries, subset, device), dtype or own, origin, outside)


def _model_dtype(settings: Settings) -> str:
    dtype = settings.values.get("dtype") or settings.values.get("torch_dtype") or Shape.dtype
    require_choice(f"dtype in {settings.origin}", dtype, FLOAT_NAMES.values())
    return dtype


def files_by_tensor(checkpoint: Checkpoint) -> dict[str, str]:
    """The name of each tensor's file."""
    # As in transformers, a single file wins over an index that an earlier save left behind.
    if single := checkpoint.optional(_SINGLE):
        return dict.fromkeys(open_file(single).keys(), _SINGLE)
    try:
        index = read_settings(checkpoint.path(_INDEX))
    except FileNotFoundError as error:
        message = f"found neither {_SINGLE} nor {_INDEX}, and pickled weights are never read: {error}"
        raise FileNotFoundError(message) from error
    files = index.typed("weight_map", dict[str, str])
    for file in dict.fromkeys(files.values()):
        inside = not PurePath(file).anchor and ".." not in PurePath(file).parts
        require(inside, f"{index.origin} lists {file!r}, which is not a file of the checkpoint")
    return files


def _in_full(
    family: Family, layout: Layout, prefix: str, block: bool, shape: Shape, present: Collection[str]
) -> Layout:
    """`layout` with the full name of each tensor that this layer needs."""
    names = {role: prefix + name for role, name in layout.in_layer(family.beside).items()}
    if block and (norm := family.norm) is not None:
        names["norm_weight"] = prefix + (
            norm.other_name if prefix + norm.other_name in present else norm.name
        )
    if not shape.shared_width:  # transformers stores empty matrices, and others nothing
        names = {role: name for role, name in names.items() if not is_shared(role) or name in present}
    return replace(layout, prefix=f"{prefix}{layout.prefix}.", names=names)


def _contents(layout: Layout, shape: Shape, present: Collection[str], quantized: bool) -> Contents:
    names = {role: _stored_names(layout, role, shape) for role in layout.names}
    others = {name for role in names if not is_matrix(role) for name in names[role]}
    return {
        role: [
            find_parts(name, present, others) if quantized and is_matrix(role) else {"codes": name}
            for name in each
        ]
        for role, each in names.items()
    }


def _stored_names(layout: Layout, role: str, shape: Shape) -> list[str]:
    return stored_names(layout.names[role], layout.count(role, shape.experts))


def _names(contents: Contents) -> list[str]:
    return [name for experts in contents.values() for parts in experts for name in parts.values()]


def _by_names(
    source: str, layouts: list[Layout], shape: Shape, present: Collection[str], quantized: bool
) -> tuple[list[Layout], Contents]:
    """The layouts whose names are exactly those of the block."""
    candidates = [(layout, _contents(layout, shape, present, quantized)) for layout in layouts]
    closest, contents = max(candidates, key=lambda pair: sum(name in present for name in _names(pair[1])))
    # The norm and Granite's shared expert lie outside the block.
    owners = (name.rpartition(".")[0] + "." for name in closest.names.values())
    modules = (closest.prefix, *(owner.partition("{}")[0] for owner in owners))
    held = dict.fromkeys(name for name in present if name.startswith(modules))
    require_names(source, dict.fromkeys(_names(contents)), held)
    return [layout for layout, each in candidates if each == contents], contents


def _by_shapes(
    config: str,
    layouts: list[Layout],
    shape: Shape,
    reader: Reader,
    contents: Contents,
    schemes: list[Scheme],
) -> tuple[Layout, dict[str, Scheme]]:
    """The layout that the tensors fit, and the scheme of each quantised role.

    A layout and its transpose never both fit: that takes H = I = 2I.
    """
    failures = []
    for layout in layouts:
        misfits: list[str] = []
        quantized = {}
        for role in layout.names:
            names = _stored_names(layout, role, shape)
            if contents[role] == [{"codes": name} for name in names]:
                misfits += _misfits(config, names, role, layout.stored_shape(role, shape), reader)
                continue
            try:
                quantized[role] = Matrices(reader, layout, role, shape, contents[role]).scheme_among(schemes)
            except ValueError as error:
                misfits.append(str(error))
        if not misfits:
            return layout, quantized
        failures.append(misfits)
    raise ValueError(min(failures, key=len)[0])


def _misfits(config: str, names: list[str], role: str, expected: list[int], reader: Reader) -> Iterator[str]:
    for name in names:
        if reader.dtypes[name] not in FLOATS and role_of(role).dtype is not Dtype.INTEGER:
            yield f"{name} is {reader.dtypes[name]}, but has no scales"
        elif reader.shapes[name] != expected:
            yield f"{name} is {reader.shapes[name]}, but {config} makes it {expected}"

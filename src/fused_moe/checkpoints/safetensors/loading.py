"""Find a layer's tensors in a safetensors checkpoint, hold them against its config, and read them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from fused_moe.checkpoints.checks import require_layer
from fused_moe.checkpoints.families import Family, identify
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.safetensors.matrices import Matrices
from fused_moe.checkpoints.safetensors.parts import find_parts
from fused_moe.checkpoints.safetensors.reader import Reader, stored_names
from fused_moe.checkpoints.safetensors.schemes import Scheme, read_schemes
from fused_moe.checkpoints.settings import Settings
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checkpoints.subset import Wanted, choose
from fused_moe.checks import require, require_choice
from fused_moe.core.calls import Matrix
from fused_moe.core.spec import FLOATS, MATRICES, Shape
from fused_moe.nn.lora import Origin
from fused_moe.nn.moe import MoE

# By role, the stored tensors of each expert, or of all at once: {"codes": name} alone unless it is quantised.
Contents = Mapping[str, Sequence[Mapping[str, str]]]

_QUANTIZABLE = (*MATRICES, "gate_up", "shared_gate_up", "router", "shared_router")
# A decoder layer of the language model, and so not of a vision tower or a draft head.
LAYER = re.compile(r"(?:(?:model|language_model|backbone|transformer)\.)*(?:layers|blocks)\.(\d+)\.")


def read_shape(checkpoint: Checkpoint) -> Shape:
    family, settings = identify(checkpoint.config())
    try:
        routed = read_schemes(checkpoint, settings)[:1]
    except ValueError:  # weights that `load` refuses still have sizes
        routed = []
    format = "".join(scheme.code + "-a8" * scheme.quantizes_activations for scheme in routed)
    return replace(family.shape(settings), dtype=_model_dtype(settings), format=format)


def load(
    checkpoint: Checkpoint,
    layer: int | None,
    device: torch.device,
    dtype: torch.dtype | None,
    block: bool,
    experts: Wanted,
) -> MoE:
    family, settings = identify(checkpoint.config())
    options, shape = family.options(settings, block), family.shape(settings)
    subset, schemes = choose(experts, shape.experts), read_schemes(checkpoint, settings)
    files = checkpoint.files_by_tensor()
    prefix = _find_layer(checkpoint.name, family, files, layer)
    layouts = [family.disk, family.memory, family.disk.unfused(), family.memory.unfused()]
    layouts = [replace(layout, identities=options.identity_experts) for layout in layouts]
    layouts = [_place(family, layout, prefix, block, shape, files) for layout in layouts]
    layouts, contents = _by_names(checkpoint.name, layouts, shape, files, quantized=bool(schemes))
    reader = Reader({name: checkpoint.path(files[name]) for name in _names(contents)})
    layout, quantized = _by_shapes(settings.origin, layouts, shape, reader, contents, schemes)

    roles = [role for role in layout.names if shape.shared_width or "shared" not in role]
    plain = replace(layout, names={role: layout.names[role] for role in roles if role not in quantized})
    stored_dtype = getattr(torch, _model_dtype(settings)) if "down" in quantized else None
    tensors: dict[str, Matrix] = {**reader.read(plain, subset, device, dtype, stored_dtype)}
    for role, scheme in quantized.items():
        tensors |= Matrices(reader, layout, role, shape, contents[role]).read(scheme, subset.places, device)
    routed = (scheme for role, scheme in quantized.items() if role in ("gate_up", "gate", "up", "down"))
    options = replace(options, quantize_activations=any(scheme.quantizes_activations for scheme in routed))
    stem = prefix.rsplit(".", 2)[0].replace("backbone", "model")  # as transformers renames it
    origin = Origin(layer, settings["model_type"], stem)
    return MoE.from_tensors(options, tensors, dtype or stored_dtype, origin)


def _model_dtype(settings: Settings) -> str:
    dtype = settings.values.get("dtype") or settings.values.get("torch_dtype") or Shape.dtype
    names = [str(kind).removeprefix("torch.") for kind in FLOATS]
    require_choice(f"dtype in {settings.origin}", dtype, names)
    return dtype


def _find_layer(source: str, family: Family, names: Collection[str], layer: int | None) -> str:
    """The prefix of a decoder layer's tensors."""
    marks = tuple(
        f"{layout.prefix}.{layout.names[role].format(0)}"
        for layout in (family.disk, family.memory)
        for role in ("router", "down")
    )
    stems = tuple(mark.removesuffix("weight") for mark in marks)  # quantised tensors have other suffixes
    matches = filter(None, map(LAYER.match, names))
    found = {(int(match[1]), match[0]) for match in matches if match.string.startswith(stems, match.end())}
    require(found, f"{source} has no MoE layer: no tensor is named like model.layers.N.{marks[0]}")
    require_layer(source, {index for index, _ in found}, layer)
    prefixes = sorted(prefix for index, prefix in found if index == layer)
    require(len(prefixes) == 1, f"{source} has layer {layer} more than once: {', '.join(prefixes)}")
    return prefixes[0]


def _place(
    family: Family, layout: Layout, prefix: str, block: bool, shape: Shape, present: Collection[str]
) -> Layout:
    """`layout` with the full name of each tensor that this layer needs."""
    inside = f"{prefix}{layout.prefix}."
    names = {role: inside + name for role, name in layout.names.items()}
    names |= {role: prefix + name for role, name in family.beside.items()}
    if block and family.norm is not None:
        names["norm_weight"] = prefix + family.norm.name
    if not shape.shared_width:  # transformers stores empty matrices, and others nothing
        names = {role: name for role, name in names.items() if "shared" not in role or name in present}
    return replace(layout, prefix=inside, names=names)


def _stored_names(layout: Layout, role: str, shape: Shape) -> list[str]:
    return stored_names(layout.names[role], layout.count(role, shape.experts))


def _contents(layout: Layout, shape: Shape, present: Collection[str], quantized: bool) -> Contents:
    names = {role: _stored_names(layout, role, shape) for role in layout.names}
    biases = {name for role in names if role.endswith("bias") for name in names[role]}
    return {
        role: [
            find_parts(name, present, biases) if quantized and role in _QUANTIZABLE else {"codes": name}
            for name in names[role]
        ]
        for role in names
    }


def _names(contents: Contents) -> list[str]:
    return [name for experts in contents.values() for parts in experts for name in parts.values()]


def _by_names(
    source: str, layouts: list[Layout], shape: Shape, present: Collection[str], quantized: bool
) -> tuple[list[Layout], Contents]:
    """The layouts whose names are exactly those of the block. A tensor left over would change the result."""
    candidates = [(layout, _contents(layout, shape, present, quantized)) for layout in layouts]
    closest, contents = max(candidates, key=lambda pair: sum(name in present for name in _names(pair[1])))
    needed = dict.fromkeys(_names(contents))
    missing = [name for name in needed if name not in present]
    require(not missing, f"{source} lacks {_some(missing)}, which its config calls for")
    # The norm and Granite's shared expert lie outside the block.
    modules = (closest.prefix, *(name.rpartition(".")[0] + "." for name in closest.names.values()))
    extra = [name for name in present if name.startswith(modules) and name not in needed]
    require(not extra, f"{source} holds {_some(extra)}, which its config has no place for")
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
                misfits += _misfits(config, names, layout.stored_shape(role, shape), reader)
                continue
            try:
                quantized[role] = Matrices(reader, layout, role, shape, contents[role]).scheme_among(schemes)
            except ValueError as error:
                misfits.append(str(error))
        if not misfits:
            return layout, quantized
        failures.append(misfits)
    raise ValueError(min(failures, key=len)[0])


def _misfits(config: str, names: list[str], expected: list[int], reader: Reader) -> Iterator[str]:
    for name in names:
        if reader.dtypes[name] not in FLOATS:
            yield f"{name} is {reader.dtypes[name]}, but has no scales"
        elif reader.shapes[name] != expected:
            yield f"{name} is {reader.shapes[name]}, but {config} makes it {expected}"


def _some(names: list[str]) -> str:
    return " and ".join(names[:1] + [f"{len(names) - 1} more"] * (len(names) > 1))

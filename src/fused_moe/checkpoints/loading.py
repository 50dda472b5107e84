"""`load`: find a layer's tensors in a checkpoint, hold them against its config, and read them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from fused_moe.adapters.methods import Origin
from fused_moe.calls import Matrix
from fused_moe.checkpoints import gguf
from fused_moe.checkpoints.families import Family, identify
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.matrices import Matrices
from fused_moe.checkpoints.parts import find_parts
from fused_moe.checkpoints.reader import Reader, stored_names
from fused_moe.checkpoints.saved import load_saved
from fused_moe.checkpoints.schemes import Scheme, read_schemes
from fused_moe.checkpoints.settings import Settings
from fused_moe.checkpoints.sources import Checkpoint, Source, local_path
from fused_moe.checkpoints.subset import Wanted, choose
from fused_moe.module import MoE
from fused_moe.options import require, require_choice
from fused_moe.spec import FLOATS, MATRICES, Shape

# By role, the stored tensors of each expert, or of all at once: {"codes": name} alone unless it is quantised.
Contents = Mapping[str, Sequence[Mapping[str, str]]]

_QUANTIZABLE = (*MATRICES, "gate_up", "shared_gate_up", "router", "shared_router")
# A decoder layer of the language model, and so not of a vision tower or a draft head.
LAYER = re.compile(r"(?:(?:model|language_model|backbone|transformer)\.)*(?:layers|blocks)\.(\d+)\.")


def load(
    source: Source,
    layer: int | None = None,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    block: bool = False,
    revision: str | None = None,
    quantize_activations: bool | None = None,
    experts: Wanted = None,
) -> MoE:
    """Read one MoE layer from a hub id, a folder of safetensors, a GGUF file, or a file that `save` wrote.

    layer     the index of the decoder layer in the model
    dtype     the type of the activations and of unquantised weights; by default the checkpoint's
    block     add the block's input norm and its residual
    revision  a branch, tag or commit on the hub
    quantize_activations  as in `MoE`; by default what the checkpoint asks for
    experts   read only these, in this order, and give the layer an `expert_map`; or a function that
              returns them, given the layer's count of experts
    """
    require_choice("quantize_activations", quantize_activations, (None, True, False))
    require_choice("dtype", dtype, (None, *FLOATS))
    require(layer is None or type(layer) is int, f"layer must be an integer; got {layer!r}")
    device = _usable(device)
    if gguf.claims(source):
        require(revision is None, f"revision applies to hub ids, and {source} is a GGUF file")
        moe = gguf.load(source, layer, device=device, dtype=dtype, block=block, experts=experts)
    elif (path := local_path(source)).is_file():
        require(path.suffix != ".json", f"{source} holds no weights; pass its folder")
        plain = layer is None and not block and revision is None
        require(plain, f"{source} is one file; layer, block and revision need a model's folder or hub id")
        moe = load_saved(path, device, dtype, experts)
    else:
        moe = _load_model(Checkpoint(source, revision), layer, device, dtype, block, experts)
    if quantize_activations is None:
        return moe
    options = replace(moe.options, quantize_activations=quantize_activations)
    return MoE.from_tensors(options, moe.tensors, moe.dtype, moe.origin)


def read_shape(source: Source) -> Shape:
    """A model's MoE sizes from its config alone: a hub id, a folder, or the path of a config.json."""
    if gguf.claims(source):
        return gguf.read_shape(source)
    checkpoint = Checkpoint(source)
    family, settings = identify(checkpoint.config())
    try:
        routed = read_schemes(checkpoint, settings)[:1]
    except ValueError:  # weights that `load` refuses still have sizes
        routed = []
    format = "".join(scheme.code + "-a8" * scheme.quantizes_activations for scheme in routed)
    return replace(family.shape(settings), dtype=_model_dtype(settings), format=format)


def _load_model(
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


def _usable(device: torch.device | str | int) -> torch.device:
    """Fail before a download, not after it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {device!r}: {error}") from error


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
    prefixes = sorted(prefix for index, prefix in found if index == layer)
    listed = ", ".join(map(str, sorted({index for index, _ in found})))
    require(prefixes, f"layer must be one of the MoE layers of {source} ({listed}); got {layer}")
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


def _contents(layout: Layout, shape: Shape, present: Collection[str], quantized: bool) -> Contents:
    names = {role: stored_names(template, shape.experts) for role, template in layout.names.items()}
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
    candidates = ((layout, _contents(layout, shape, present, quantized)) for layout in layouts)
    closest, contents = max(candidates, key=lambda pair: sum(name in present for name in _names(pair[1])))
    needed = dict.fromkeys(_names(contents))
    missing = [name for name in needed if name not in present]
    require(not missing, f"{source} lacks {_some(missing)}, which its config calls for")
    extra = [name for name in present if name.startswith(closest.prefix) and name not in needed]
    require(not extra, f"{source} holds {_some(extra)}, which its config has no place for")
    return [layout for layout in layouts if layout.names == closest.names], contents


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
        for role, template in layout.names.items():
            names = stored_names(template, shape.experts)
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

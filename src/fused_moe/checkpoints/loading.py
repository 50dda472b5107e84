"""`load`: find a layer's tensors in a checkpoint, hold them against its config, and read them."""

import importlib.util
import re
from collections.abc import Collection
from dataclasses import replace
from types import ModuleType

import torch

from fused_moe.checkpoints.families import Family, identify
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.reader import Reader, stored_names
from fused_moe.checkpoints.saved import load_saved
from fused_moe.checkpoints.sources import Checkpoint, Source, local_path
from fused_moe.module import MoE
from fused_moe.options import require, require_choice
from fused_moe.spec import FLOATS, Shape

# A decoder layer of the language model, and so not of a vision tower or a draft head.
_LAYER = re.compile(r"(?:(?:model|language_model|backbone|transformer)\.)*(?:layers|blocks)\.(\d+)\.")


def load(
    source: Source,
    layer: int | None = None,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    block: bool = False,
    revision: str | None = None,
) -> MoE:
    """Read one MoE layer from a hub id, a folder of safetensors, or a file that `checkpoints.save` wrote.

    layer     the index of the decoder layer in the model
    dtype     the type of the weights and activations; by default the checkpoint's
    block     add the block's input norm and its residual
    revision  a branch, tag or commit on the hub
    """
    require_choice("dtype", dtype, (None, *FLOATS))
    require(layer is None or type(layer) is int, f"layer must be an integer; got {layer!r}")
    device = _usable(device)
    if gguf := _gguf_reader(source):
        require(revision is None, f"revision applies to hub ids, and {source} is a GGUF file")
        return gguf.load(source, layer, device=device, dtype=dtype, block=block)
    if (path := local_path(source)).is_file():
        require(path.suffix != ".json", f"{source} holds no weights; pass its folder")
        plain = layer is None and not block and revision is None
        require(plain, f"{source} is one file; layer, block and revision need a model's folder or hub id")
        return load_saved(path, device, dtype)

    checkpoint = Checkpoint(source, revision)
    family, settings = identify(checkpoint.config())
    if quantization := settings.section("quantization_config"):
        method = quantization.get("quant_method", "see its quantization_config")
        raise ValueError(f"{source} is quantised ({method}); only unquantised checkpoints can be read")
    options, shape = family.options(settings, block), family.shape(settings)
    files = checkpoint.files_by_tensor()
    prefix = _find_layer(checkpoint.name, family, files, layer)
    layouts = [_place(family, layout, prefix, block, shape, files) for layout in (family.disk, family.memory)]
    layouts = _by_names(checkpoint.name, layouts, shape, files)
    reader = Reader({name: checkpoint.path(files[name]) for name in _names(layouts[0], shape)})
    layout = _by_shapes(settings.origin, layouts, shape, reader)
    if not shape.shared_width:
        layout = replace(layout, names={r: name for r, name in layout.names.items() if "shared" not in r})
    return MoE.from_tensors(options, reader.read(layout, shape.experts, device, dtype))


def read_shape(source: Source) -> Shape:
    """A model's MoE sizes from its config alone: a hub id, a folder, or the path of a config.json."""
    if gguf := _gguf_reader(source):
        return gguf.read_shape(source)
    family, settings = identify(Checkpoint(source).config())
    dtype = settings.values.get("dtype") or settings.values.get("torch_dtype") or Shape.dtype
    names = [str(kind).removeprefix("torch.") for kind in FLOATS]
    require_choice(f"dtype in {settings.origin}", dtype, names)
    return replace(family.shape(settings), dtype=dtype)


def _gguf_reader(source: Source) -> ModuleType | None:
    if not importlib.util.find_spec("fused_moe.checkpoints.gguf"):
        return None
    gguf = importlib.import_module("fused_moe.checkpoints.gguf")
    return gguf if gguf.claims(source) else None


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
    matches = (_LAYER.match(name) for name in names)
    found = {(int(match[1]), match[0]) for match in matches if match and match.string[match.end() :] in marks}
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


def _names(layout: Layout, shape: Shape) -> list[str]:
    return [name for template in layout.names.values() for name in stored_names(template, shape.experts)]


def _by_names(source: str, layouts: list[Layout], shape: Shape, present: Collection[str]) -> list[Layout]:
    """The layouts whose names are exactly those of the block. A tensor left over would change the result."""
    closest = max(layouts, key=lambda layout: sum(name in present for name in _names(layout, shape)))
    needed = dict.fromkeys(_names(closest, shape))
    missing = [name for name in needed if name not in present]
    require(not missing, f"{source} lacks {_some(missing)}, which its config calls for")
    extra = [name for name in present if name.startswith(closest.prefix) and name not in needed]
    require(not extra, f"{source} holds {_some(extra)}, which its config has no place for")
    return [layout for layout in layouts if layout.names == closest.names]


def _by_shapes(config: str, layouts: list[Layout], shape: Shape, reader: Reader) -> Layout:
    """The layout that the tensors fit. A layout and its transpose never both do: that takes H = I = 2I."""
    for name, dtype in reader.dtypes.items():
        require(dtype in FLOATS, f"{name} is {dtype}; only unquantised checkpoints can be read")
    misfits = [
        [
            f"{name} is {reader.shapes[name]}, but {config} makes it {expected}"
            for role, template in layout.names.items()
            for name in stored_names(template, shape.experts)
            if reader.shapes[name] != (expected := layout.stored_shape(role, shape))
        ]
        for layout in layouts
    ]
    if fewest := min(misfits, key=len):
        raise ValueError(fewest[0])
    return layouts[misfits.index([])]


def _some(names: list[str]) -> str:
    return " and ".join(names[:1] + [f"{len(names) - 1} more"] * (len(names) > 1))

"""A `MoE` in one safetensors file: its `state_dict`, with its options and a format version as metadata."""

from pathlib import Path

import torch

from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.reader import Reader, open_file
from fused_moe.checkpoints.sources import Source, local_path
from fused_moe.files import replacing
from fused_moe.module import MoE
from fused_moe.options import Options, require
from fused_moe.spec import PARAMETERS

VERSION = "1"


def save(layer: MoE, path: Source) -> None:
    """Write a layer for `load(path)`. The file at `path` is replaced only by a complete one."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    require(isinstance(layer, MoE), f"save takes a fused_moe.MoE; got {type(layer).__name__}")
    target = local_path(path).resolve()
    require(not target.is_dir(), f"{path} is a folder; name a file")
    require(target.parent.is_dir(), f"cannot save {path}: {target.parent} is no folder")
    # safetensors refuses strided tensors, and tensors that share memory.
    tensors, storages = {}, set()
    for name, tensor in layer.tensors.items():
        tensor = tensor.detach().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    metadata = {"format": "pt", "fused_moe_version": VERSION, "fused_moe_options": layer.options.to_json()}
    with replacing(target) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot save {path}: {error}") from error


def load_saved(path: Path, device: torch.device, dtype: torch.dtype | None) -> MoE:
    file = open_file(path)
    metadata, names = file.metadata() or {}, file.keys()
    version = metadata.get("fused_moe_version")
    require(version, f"{path} is not a layer saved by fused_moe; for a model's checkpoint, pass its folder")
    require(version == VERSION, f"{path} has format version {version}; upgrade fused_moe to read it")
    reader = Reader(dict.fromkeys(names, path))
    try:
        options = Options.from_json(metadata["fused_moe_options"])
        outline = {
            name: torch.empty(reader.shapes[name], dtype=reader.dtypes[name], device="meta") for name in names
        }
        experts = MoE.from_tensors(options, outline).spec.shape.experts
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid layer: {error}") from error
    layout = Layout("", {name: name for name in PARAMETERS if name in names})
    return MoE.from_tensors(options, reader.read(layout, experts, device, dtype))

"""A `MoE` in one safetensors file: its tensors, with its options and a format version as metadata.

Version 2 adds quantised matrices, in the plain order. Each row of codes is a little-endian stream of bits,
each grid is a tensor of its own, and the metadata describes the rest. A grid that a run of experts shares
is stored once for the run.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.safetensors.reader import Reader, open_file
from fused_moe.checkpoints.subset import Subset, Wanted, choose
from fused_moe.checks import require, require_choice, require_count
from fused_moe.core.files import Kind, Source, replacing, require_writable
from fused_moe.core.options import Options
from fused_moe.core.spec import FLOATS, MATRICES, PARAMETERS, PLANE_NAMES
from fused_moe.formats import bitstream
from fused_moe.formats.packed import Packed, format_of, pack, stack, unpack
from fused_moe.formats.plain import BITS, Grid, Quantized
from fused_moe.nn.lora import Origin
from fused_moe.nn.moe import MoE
from fused_moe.nn.quantization import blank

VERSIONS = ("1", "2")
_FLOATS = {str(dtype): dtype for dtype in FLOATS}
_E8M0 = torch.float8_e8m0fnu  # stored as uint8, which no other scale is
_LAYER = Kind("saved layer", lambda path: "fused_moe_version" in (open_file(path).metadata() or {}))


def save(layer: MoE, path: Source) -> None:
    """Write a layer for `load(path)`. It replaces only a saved layer, and only by a complete one."""
    from safetensors.torch import save_file

    require(isinstance(layer, MoE), f"save takes a fused_moe.MoE; got {type(layer).__name__}")
    require_writable(path, _LAYER)
    held = {name: tensor for name, tensor in layer.tensors.items() if name in PARAMETERS} | layer.matrices
    tensors: dict[str, Tensor] = {}
    storages, quantized = set(), {}
    for name, tensor in held.items():
        if isinstance(tensor, Packed):
            quantized[name] = _store(name, tensor, tensors)
            continue
        # safetensors refuses strided tensors, and tensors that share memory.
        tensor = tensor.detach().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    options = replace(layer.options, formats=())  # those describe the device's order
    metadata = {"format": "pt", "fused_moe_version": "1", "fused_moe_options": options.to_json()}
    if layer.origin != Origin():
        metadata["fused_moe_origin"] = json.dumps(asdict(layer.origin))
    if quantized:
        metadata["fused_moe_version"], metadata["fused_moe_dtype"] = "2", str(layer.dtype)
        metadata["fused_moe_quantized"] = json.dumps(quantized)
    with replacing(path, _LAYER) as draft:
        save_file(tensors, draft, metadata)


def _store(name: str, matrices: Packed, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Add a quantised matrix to `tensors`, an expert at a time, and return its description."""
    lead, format = matrices.shape[:-2], matrices.format
    for expert in range(lead.numel()):
        plain = unpack(matrices[expert] if lead else matrices)
        parts = {plane: grid.values for plane, grid in plain.grids.items()}
        for plane, part in (parts | {"codes": bitstream.squeeze(plain.codes, format.bits)}).items():
            key = PLANE_NAMES[name][plane]
            part = part.view(torch.uint8) if part.dtype == _E8M0 else part
            if key not in tensors:
                tensors[key] = part.new_empty(*matrices.planes[plane].shape[:-2], *part.shape, device="cpu")
            tensors[key].view(-1, *part.shape)[expert // format.sharing(plane)] = part
    blocks = {key: [grid.rows, grid.cols] for key, grid in plain.grids.items()}
    entry = {"code": format.code, "columns": format.k, "zero": format.zero, "blocks": blocks}
    return entry | {"sharing": [format.experts, format.outer_experts]}


def load_saved(path: Path, device: torch.device, dtype: torch.dtype | None, experts: Wanted) -> MoE:
    file = open_file(path)
    metadata, names = file.metadata() or {}, file.keys()
    version = metadata.get("fused_moe_version")
    require(version, f"{path} is not a layer saved by fused_moe; for a model's checkpoint, pass its folder")
    require(version in VERSIONS, f"{path} has format version {version}; upgrade fused_moe to read it")
    reader = Reader(dict.fromkeys(names, path))
    try:
        options = Options.from_json(metadata["fused_moe_options"])
        origin = Origin(**json.loads(metadata.get("fused_moe_origin", "{}")))
        quantized = json.loads(metadata.get("fused_moe_quantized", "{}"))
        outline: dict[str, Any] = {
            name: torch.empty(reader.shapes[name], dtype=reader.dtypes[name], device="meta") for name in names
        }
        for name, entry in quantized.items():
            outline[name] = _outline(name, entry, outline)
        stored = _FLOATS[metadata["fused_moe_dtype"]] if quantized else None
        spec = MoE.from_tensors(options, outline, stored).spec
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid layer: {error}") from error
    subset = choose(
        experts, spec.shape.experts, reader.piece("expert_map") if "expert_map" in names else None
    )
    layout = Layout("", {name: name for name in PARAMETERS if name in outline and name not in quantized})
    tensors: dict[str, Any] = reader.read(layout, subset, device, dtype, stored)
    tensors |= {name: _read(reader, name, entry, subset, device) for name, entry in quantized.items()}
    return MoE.from_tensors(options, tensors, dtype or stored, origin)


def _runs(name: str, entry: dict[str, Any]) -> dict[str, int]:
    """The tensors of a quantised matrix, and how many experts share each matrix of one."""
    require_choice("a quantised matrix", name, MATRICES)
    inner, outer = entry["sharing"]
    for run in (inner, outer):
        require_count(f"the sharing of {name}", run)
    return {name: 1} | {f"{name}_{grid}": outer if "outer" in grid else inner for grid in entry["blocks"]}


def _outline(name: str, entry: dict[str, Any], tensors: dict[str, Tensor]) -> Packed:
    """Take a matrix's tensors out of `tensors`, which have no memory, and check them."""
    lead, parts = tensors[name].shape[:-2], {}
    for key, run in _runs(name, entry).items():
        part, expected = tensors.pop(key), tuple(-(-count // run) for count in lead)
        require(
            part.shape[:-2] == expected, f"{key} must start with {list(expected)}; got {list(part.shape)}"
        )
        parts[key] = part.new_empty(lead + part.shape[-2:])
    return blank(format_of(_plain(name, entry, parts)), lead)


def _read(reader: Reader, name: str, entry: dict[str, Any], subset: Subset, device: torch.device) -> Packed:
    lead, runs = reader.shapes[name][:-2], _runs(name, entry)

    def part(key: str, index: int) -> Tensor:
        stored = reader.piece(key, index, reader.shapes[key][0])[0] if lead else reader.piece(key)
        return stored.to(device, copy=True)

    def matrix(expert: int) -> Quantized:
        return _plain(name, entry, {key: part(key, expert // run) for key, run in runs.items()})

    if not lead:
        return pack(matrix(0))
    return stack(map(matrix, subset.places), len(subset.places), device, subset.sharing(entry["sharing"]))


def _plain(name: str, entry: dict[str, Any], parts: dict[str, Tensor]) -> Quantized:
    try:
        require_choice("code", entry["code"], BITS)
        fields = {"zeros": entry["zero"]}
        for key, block in entry["blocks"].items():
            values = parts[f"{name}_{key}"]
            fields[key] = Grid(
                values.view(_E8M0) if values.dtype == torch.uint8 and key != "zeros" else values, *block
            )
        return Quantized(
            entry["code"], bitstream.widen(parts[name], BITS[entry["code"]], entry["columns"]), **fields
        )
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None

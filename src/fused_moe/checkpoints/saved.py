"""A layer in one safetensors file: its tensors, with its options and a format version as metadata.

Version 2 adds quantised matrices, as in `Quantized`. Each row of codes is a little-endian stream of bits,
each grid is a tensor of its own, and the metadata describes the rest. A grid that a run of experts shares
is stored once for the run.

Version 3 adds codes of 2 and 3 bits, tables, column orders and widths. Where experts differ in width, their
codes are one tensor [sum of the widths, N, ceil(K / 8)]: an expert has a matrix for each of the bytes that
hold eight codes. A layer gets the lowest version that can hold it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.checkpoints.layer import LayerData, Request, Unread, assemble
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.safetensors.reader import Reader, open_file
from fused_moe.checkpoints.settings import Count, Settings
from fused_moe.checkpoints.subset import choose
from fused_moe.checks import blaming, require, require_choice
from fused_moe.core.call import example_call, flatten
from fused_moe.core.files import Kind, Source, replacing, require_writable
from fused_moe.core.options import Options
from fused_moe.core.origin import Origin
from fused_moe.core.roles import MATRICES, PARAMETERS, PLANE_NAMES, ROUTED
from fused_moe.core.spec import FLOATS
from fused_moe.formats import bitstream
from fused_moe.formats.packed import GRIDS, Packed, blank, format_of, unpack
from fused_moe.formats.plain import BITS, Grid, Quantized, check_widths

VERSIONS = ("1", "2", "3")
_FLOATS = {str(dtype): dtype for dtype in FLOATS}
_E8M0 = torch.float8_e8m0fnu  # stored as uint8, which no other scale is
_LAYER = Kind("saved layer", lambda path: "fused_moe_version" in (open_file(path).metadata() or {}))


class StoredMatrix(msgspec.Struct, omit_defaults=True):
    """What the metadata says of a quantised matrix."""

    code: str
    columns: Count
    zero: int
    blocks: dict[str, tuple[Count, Count]]  # by grid: the rows and columns that share a value
    sharing: tuple[Count, Count]  # `Format.experts` and `outer_experts`
    table: tuple[float, ...] = ()
    widths: tuple[int, ...] = ()
    ordered: bool = False

    def __post_init__(self) -> None:
        require_choice("code", self.code, BITS)
        require("scales" in self.blocks, "blocks lacks the scales")
        for grid in self.blocks:
            require_choice("a grid", grid, GRIDS)
        check_widths(self.code, self.widths)

    @property
    def version(self) -> str:
        """The lowest that can hold it."""
        return "3" if BITS[self.code] < 4 or self.table or self.widths or self.ordered else "2"

    def tensors(self, name: str) -> dict[str, int]:
        """The names of its tensors, and how many experts share each matrix of one."""
        grids = {PLANE_NAMES[name][grid]: self.sharing[grid.startswith("outer")] for grid in self.blocks}
        return {name: 1} | grids | ({PLANE_NAMES[name]["order"]: 1} if self.ordered else {})

    def decode(self, name: str, tensors: dict[str, Tensor], widths: tuple[int, ...]) -> Quantized:
        """`widths` are those of the experts in `tensors`, whose streams all have the bits of the first."""
        fields: dict[str, Any] = {"zeros": self.zero, "table": self.table, "widths": widths}
        if self.ordered:
            fields["order"] = tensors[PLANE_NAMES[name]["order"]].squeeze(-2)
        for grid, block in self.blocks.items():
            values = tensors[PLANE_NAMES[name][grid]]
            exponents = values.dtype == torch.uint8 and grid != "zeros"
            fields[grid] = Grid(values.view(_E8M0) if exponents else values, *block)
        codes = bitstream.widen(tensors[name], widths[0] if widths else BITS[self.code], self.columns)
        return Quantized(self.code, codes, **fields)


def write(layer: LayerData, path: Source) -> None:
    """It replaces only a saved layer, and only by a complete one."""
    from safetensors.torch import save_file

    require_writable(path, _LAYER)
    tensors: dict[str, Tensor] = {}
    storages, quantized = set(), {}
    for name, tensor in layer.tensors.items():
        if isinstance(tensor, Packed):
            quantized[name] = store_matrix(name, tensor, tensors)
            continue
        # safetensors refuses strided tensors, and tensors that share memory.
        tensor = tensor.detach().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    options = replace(layer.options, formats=())  # those describe the device's order
    metadata = {"format": "pt", "fused_moe_version": "1", "fused_moe_options": options.to_json()}
    if layer.origin != Origin():
        metadata["fused_moe_origin"] = msgspec.json.encode(layer.origin).decode()
    if quantized:
        metadata["fused_moe_version"] = max(each.version for each in quantized.values())
        metadata["fused_moe_dtype"] = str(layer.dtype)
        metadata["fused_moe_quantized"] = msgspec.json.encode(quantized).decode()
    with replacing(path, _LAYER) as draft:
        save_file(tensors, draft, metadata)


def store_matrix(name: str, matrices: Packed, tensors: dict[str, Tensor]) -> StoredMatrix:
    """Add a quantised matrix to `tensors`, an expert at a time."""
    lead, format = matrices.shape[:-2], matrices.format
    if format.widths:
        size = sum(format.widths), format.n, -(-format.k // 8)
        tensors[name] = torch.empty(size, dtype=torch.uint8, device="cpu")
        pool = tensors[name].split(list(format.widths))
    for expert in range(lead.numel()):
        plain = unpack(matrices[expert] if lead else matrices)
        parts = {plane: grid.values for plane, grid in plain.grids.items()}
        if plain.order is not None:
            parts["order"] = plain.order[None]
        if plain.widths:
            stream = bitstream.squeeze(plain.codes, *plain.widths)
            stream = F.pad(stream, (0, -stream.shape[1] % plain.widths[0]))
            pool[expert].copy_(stream.unflatten(1, (-1, *plain.widths)).permute(2, 0, 1))
        else:
            parts["codes"] = bitstream.squeeze(plain.codes, format.bits)
        for plane, part in parts.items():
            key = PLANE_NAMES[name][plane]
            part = part.view(torch.uint8) if part.dtype == _E8M0 else part
            if key not in tensors:
                tensors[key] = part.new_empty(*matrices.planes[plane].shape[:-2], *part.shape, device="cpu")
            tensors[key].view(-1, *part.shape)[expert // format.sharing(plane)] = part
    blocks = {key: (grid.rows, grid.cols) for key, grid in plain.grids.items()}
    sharing, ordered = (format.experts, format.outer_experts), bool(format.order)
    return StoredMatrix(
        format.code, format.k, format.zero, blocks, sharing, format.table, format.widths, ordered
    )


def read(path: Path, request: Request) -> LayerData:
    """A layer of any version. All of it is checked before any weight is read."""
    file = open_file(path)
    metadata, names = Settings("its metadata", file.metadata() or {}), file.keys()
    version = metadata.values.get("fused_moe_version")
    require(version, f"{path} is not a layer saved by fused_moe; for a model's checkpoint, pass its folder")
    require(version in VERSIONS, f"{path} has format version {version}; upgrade fused_moe to read it")
    reader = Reader(dict.fromkeys(names, path))
    try:
        options = Options.from_json(metadata["fused_moe_options"])
        origin = metadata.decoded("fused_moe_origin", Origin)
        quantized = metadata.decoded("fused_moe_quantized", dict[str, StoredMatrix])
        own = _FLOATS[metadata.choice("fused_moe_dtype", _FLOATS)] if quantized else None
        outline: dict[str, Any] = {
            name: torch.empty(reader.shapes[name], dtype=reader.dtypes[name], device="meta") for name in names
        }
        for name, matrix in quantized.items():
            outline[name] = _outline(name, matrix, outline)
        spec = example_call(*flatten(options, outline), dtype=own).describe()
    except (IndexError, KeyError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid layer: {error}") from error
    stored, dtype = spec.shape.experts, request.dtype or spec.dtype
    subset = choose(request.experts, stored, reader.piece("expert_map") if "expert_map" in names else None)
    layout, entries = Layout("", {name: name for name in PARAMETERS if name in outline}), {}
    for name in layout.names:
        if described := quantized.get(name):
            pieces = partial(read_pieces, reader, name, described)
            entries[name] = Unread(name, pieces, quantized=True, sharing=described.sharing)
        else:
            entries |= reader.entries(layout, name, stored, spec.dtype, dtype)
    return LayerData(options, assemble(entries, subset, request.device), dtype, origin)


def _outline(name: str, matrix: StoredMatrix, tensors: dict[str, Tensor]) -> Packed:
    """Take a matrix's tensors out of `tensors`, which have no memory, and check them."""
    require_choice("a quantised matrix", name, MATRICES)
    if widths := matrix.widths:  # for the checks, the first expert's stream stands for all
        pool, expected = tensors[name], [sum(widths), -(-matrix.columns // 8)]
        fits = pool.ndim == 3 and [*pool.shape[::2]] == expected
        require(fits, f"{name} must be [{expected[0]}, N, {expected[1]}]; got {list(pool.shape)}")
        size = matrix.columns if widths[0] == 8 else expected[1] * widths[0]
        tensors[name] = pool.new_empty(*[len(widths)] * (name in ROUTED.matrices), pool.shape[1], size)
    lead, parts = tensors[name].shape[:-2], {}
    for key, run in matrix.tensors(name).items():
        part, expected = tensors.pop(key), [-(-count // run) for count in lead]
        require(
            list(part.shape[:-2]) == expected, f"{key} must start with {expected}; got {list(part.shape)}"
        )
        parts[key] = part.new_empty(lead + part.shape[-2:])
    with blaming(name):
        return blank(format_of(matrix.decode(name, parts, widths)), lead)


def read_pieces(
    reader: Reader, name: str, matrix: StoredMatrix, experts: Sequence[int], device: torch.device
) -> Iterator[Quantized]:
    """These experts' matrices, one at a time."""

    def part(key: str, index: int) -> Tensor:
        stacked = len(shape := reader.shapes[key]) > 2
        return (reader.piece(key, index, shape[0])[0] if stacked else reader.piece(key)).to(device, copy=True)

    starts, keys = list(accumulate(matrix.widths, initial=0)), matrix.tensors(name)
    for expert in experts:
        widths = matrix.widths[expert : expert + 1]
        parts = {key: part(key, expert // run) for key, run in keys.items() if key != name or not widths}
        if widths:
            stream = torch.stack(
                [part(name, row) for row in range(*starts[expert : expert + 2])], -1
            ).flatten(1)
            parts[name] = stream[:, : matrix.columns] if widths == (8,) else stream
        yield matrix.decode(name, parts, widths)

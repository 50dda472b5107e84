"""Quantised matrices in the order that the kernel reads. The order may change, so never save it.

A matrix is held in several tensors, its planes. 8-bit codes are one row-major plane. Narrower ones are a
plane of nibbles and a plane of any further bits, in the orders of `packed_orders`. Each grid of block scales
or zero points is a plane of 32-bit words, since Triton prefetches nothing narrower.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice, require_count
from fused_moe.formats import packed_orders as orders
from fused_moe.formats.packed_orders import CHUNK, INTEGERS, STRIP
from fused_moe.formats.plain import BITS, SCALE_DTYPES, Grid, Quantized

ORDER = 1  # of the planes; a change to it gets a new number
GRIDS = ("scales", "zeros", "mins", "outer_scales", "outer_mins")
# "high" has the codes' bits above the fourth. "gains" is derived: for each row, the power of two that brings
# its scales into fp16's range.
PLANES = ("codes", "high", *GRIDS, "gains")
_SCALE_DTYPES = tuple(str(dtype).removeprefix("torch.") for dtype in SCALE_DTYPES)
_CODES_AT_ONCE = 1 << 21
_LARGEST_SCALE = 7  # as a power of two, after the gain: times 448, the largest code, it still fits fp16


@dataclass(frozen=True)
class GridLayout:
    """How one grid is stored."""

    rows: int  # of a block of weights that share a value
    cols: int
    size: tuple[int, int]  # of the grid
    dtype: torch.dtype

    @property
    def groups(self) -> int:
        """How many of a row's values one word holds, in `to_strips`; 0 if the grid stays row-major."""
        if self.rows > 1 or self.size[1] == 1 or self.dtype.itemsize == 4 or self.cols % 16:
            return 0
        return 2 if self.dtype.itemsize == 1 and 2 * self.cols <= CHUNK else 1

    @property
    def container(self) -> torch.dtype:
        """The integer type that holds a value. Very small blocks have too many values to widen them."""
        if self.groups:
            return INTEGERS[2 // self.groups]
        return INTEGERS[self.dtype.itemsize] if self.cols < 16 and self.size[1] > 1 else torch.int32

    def plane(self) -> tuple[tuple[int, int], torch.dtype]:
        if not self.groups:
            return self.size, self.container
        return (_blocks(self.size[0], STRIP), 8 * _blocks(self.size[1], self.groups)), torch.int32

    def pack(self, values: Tensor) -> Tensor:
        bits = values.view(INTEGERS[self.dtype.itemsize]).to(self.container)
        return orders.to_strips(bits, self.groups) if self.groups else bits

    def unpack(self, plane: Tensor) -> Tensor:
        bits = orders.from_strips(plane, self.groups, *self.size) if self.groups else plane
        return bits.to(INTEGERS[self.dtype.itemsize]).view(self.dtype)


@dataclass(frozen=True)
class Format:
    """How to decode the planes of matrices [n, k]. A grid's type is a dtype's name, or "" if it is absent."""

    code: str
    n: int
    k: int
    rows: int  # of a block of the scales, zeros and mins
    cols: int
    scales: str
    zero: int = 0  # of every code, where there is no grid of zeros
    zeros: str = ""
    mins: str = ""
    outer_rows: int = 0
    outer_cols: int = 0
    outer_scales: str = ""
    outer_mins: str = ""
    experts: int = 1  # so many consecutive experts share each grid, where a file's blocks run across them
    outer_experts: int = 1

    def __post_init__(self) -> None:
        require_choice("code", self.code, BITS)
        outer = ("outer_rows", "outer_cols") if self.outer_scales or self.outer_mins else ()
        for name in ("n", "k", "rows", "cols", "experts", "outer_experts", *outer):
            require_count(name, getattr(self, name))
        require_choice("zero", self.zero, range(256))
        require_choice("the type of zeros", self.zeros, ("", "uint8"))
        require_choice("the type of scales", self.scales, _SCALE_DTYPES)
        for name in ("mins", "outer_scales", "outer_mins"):
            require_choice(f"the type of {name}", getattr(self, name), ("", *_SCALE_DTYPES))
        require(self.mins or not self.outer_mins, "outer_mins was given without mins")
        unsigned = self.code.startswith("uint")
        require(unsigned or not (self.zero or self.zeros), f"{self.code} codes cannot have zero points")

    @property
    def bits(self) -> int:
        return BITS[self.code]

    def sharing(self, plane: str) -> int:
        """How many experts use each matrix of a plane."""
        return self.outer_experts if plane.startswith("outer") else self.experts if plane in GRIDS else 1

    def early(self) -> list[str]:
        """The grids that the kernel applies in its K loop. A whole row's scale can wait until after it."""
        layouts = self.layouts().items()
        return [name for name, layout in layouts if self.mins or name == "zeros" or layout.size[1] > 1]

    @property
    def grouped(self) -> bool:
        """Whether the K loop applies any scale or offset."""
        return any(name != "zeros" for name in self.early())

    @property
    def has_gains(self) -> bool:
        """Whether gains are stored. Large blocks have so few scales that the kernel derives them."""
        few = self.early() == ["scales"] and self.rows >= 64 and self.cols % 64 == 0
        return self.grouped and not few

    def layouts(self) -> dict[str, GridLayout]:
        """Of each grid that is present."""

        def layout(name: str) -> GridLayout:
            outer = name.startswith("outer")
            rows, cols = (self.outer_rows, self.outer_cols) if outer else (self.rows, self.cols)
            size = (_blocks(self.n, rows), _blocks(self.k, cols))
            return GridLayout(rows, cols, size, getattr(torch, getattr(self, name)))

        return {name: layout(name) for name in GRIDS if getattr(self, name)}


@dataclass(frozen=True)
class Packed:
    """Matrices [..., N, K]. Every plane has their leading dimensions, and an integer dtype."""

    format: Format
    planes: dict[str, Tensor]

    @property
    def shape(self) -> torch.Size:
        """That of the weights, not of a packed tensor."""
        return torch.Size((*self.planes["codes"].shape[:-2], self.format.n, self.format.k))

    @property
    def nbytes(self) -> int:
        """The memory of the codes and of all their scales."""
        return sum(plane.nbytes for plane in self.planes.values())

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        format, codes = self.format, self.planes["codes"]
        if format.experts == format.outer_experts == 1:
            return Packed(format, {name: plane[index] for name, plane in self.planes.items()})
        chosen = torch.arange(len(codes), device=codes.device)[index]
        planes = {name: plane[chosen // format.sharing(name)] for name, plane in self.planes.items()}
        return Packed(replace(format, experts=1, outer_experts=1), planes)

    def to(self, device: Any) -> "Packed":
        """The same matrix on that device."""
        return Packed(self.format, {name: plane.to(device) for name, plane in self.planes.items()})


def planes_of(format: Format, lead: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each plane of matrices [*lead, n, k]."""

    def lanes(bits: int) -> tuple[tuple[int, int], torch.dtype]:
        return (_blocks(format.n, STRIP), _blocks(format.k, CHUNK) * 32 * bits), torch.int32

    planes = {"codes": ((format.n, format.k), torch.uint8) if format.bits == 8 else lanes(4)}
    if 4 < format.bits < 8:
        planes["high"] = lanes(format.bits - 4)
    planes |= {name: layout.plane() for name, layout in format.layouts().items()}
    if format.has_gains:
        planes["gains"] = ((format.n, 1), torch.int32)
    return {
        name: ((*(_blocks(count, format.sharing(name)) for count in lead), *size), dtype)
        for name, (size, dtype) in planes.items()
    }


def blank(format: Format, lead: Sequence[int], device: Any = "meta") -> Packed:
    """Uninitialised matrices [*lead, n, k]. On the meta device they have no memory."""
    planes = planes_of(format, tuple(lead)).items()
    return Packed(
        format, {name: torch.empty(size, dtype=kind, device=device) for name, (size, kind) in planes}
    )


def format_of(quantized: Quantized) -> Format:
    grids, (n, k) = quantized.grids, quantized.shape[-2:]
    outer = [(grid.rows, grid.cols) for name, grid in grids.items() if name.startswith("outer")]
    require(len(set(outer)) <= 1, f"outer_scales and outer_mins must have the same blocks; got {outer}")
    zeros = quantized.zeros
    fields: dict[str, Any] = {name: str(g.values.dtype).removeprefix("torch.") for name, g in grids.items()}
    if outer:
        fields["outer_rows"], fields["outer_cols"] = outer[0]
    blocks = quantized.scales.rows, quantized.scales.cols
    return Format(quantized.code, n, k, *blocks, zero=0 if isinstance(zeros, Grid) else zeros, **fields)


def pack(quantized: Quantized) -> Packed:
    """Reorder matrices for the kernel, without loss."""
    format, codes = format_of(quantized), quantized.codes
    planes = {"codes": codes}
    if format.bits < 8:
        largest = 0 if codes.is_meta or not codes.numel() else int(codes.max())
        require(largest >> format.bits == 0, f"{format.code} codes have {format.bits} bits; got {largest}")
        planes = _narrow(format, codes)
    planes |= {name: layout.pack(quantized.grids[name].values) for name, layout in format.layouts().items()}
    if format.has_gains:
        planes["gains"] = _gains({name: quantized.grids[name] for name in format.early()}, format.n)
    return Packed(format, planes)


def _narrow(format: Format, codes: Tensor) -> dict[str, Tensor]:
    """The planes of codes under 8 bits, made a few strips at a time so that the temporaries stay small."""
    sizes = planes_of(format, tuple(codes.shape[:-2]))
    planes = {
        name: codes.new_empty(size, dtype=dtype)
        for name, (size, dtype) in sizes.items()
        if name in ("codes", "high")
    }
    strips = max(1, _CODES_AT_ONCE // (STRIP * format.k))
    for band, *parts in zip(
        codes.split(strips * STRIP, -2), *(plane.split(strips, -2) for plane in planes.values()), strict=True
    ):
        words = orders.to_lanes(band if format.bits == 4 else band & 15, 4)
        parts[0].copy_(orders.scatter_e2m1(words) if format.code == "e2m1" else words)
        if format.bits > 4:
            parts[1].copy_(orders.to_lanes(band >> 4, format.bits - 4))
    return planes


def unpack(packed: Packed) -> Quantized:
    """The inverse of `pack`."""
    packed = packed[:]  # each expert gets grids of its own
    format, planes, codes = packed.format, packed.planes, packed.planes["codes"]
    if format.bits < 8:
        words = orders.gather_e2m1(codes) if format.code == "e2m1" else codes
        codes = orders.from_lanes(words, 4, format.n, format.k)
    if "high" in planes:
        codes = codes | orders.from_lanes(planes["high"], format.bits - 4, format.n, format.k) << 4
    fields: dict[str, Any] = {"zeros": format.zero}
    for name, layout in format.layouts().items():
        fields[name] = Grid(layout.unpack(planes[name]), layout.rows, layout.cols)
    return Quantized(format.code, codes, **fields)


def stack(pieces: Iterable[Quantized], count: int, device: Any, sharing: tuple[int, int] = (1, 1)) -> Packed:
    """Pack `count` matrices, one at a time, so that they are never all held unpacked.

    `sharing` is `Format.experts` and `outer_experts`: runs of pieces that have the same grids.
    """
    whole, filled = None, 0
    for piece in pieces:
        packed = pack(piece.map(lambda tensor: tensor.to(device)))
        format = replace(packed.format, experts=sharing[0], outer_experts=sharing[1])
        if whole is None:
            whole = blank(format, (count,), device)
        require(format == whole.format, f"expert {filled} is {format}, unlike {whole.format}")
        require(filled < count, f"expected {count} experts; got more")
        for name, plane in packed.planes.items():
            whole.planes[name][filled // format.sharing(name)] = plane
        filled += 1
        del piece, packed  # or they would stay while the next is read
    if whole is None or filled < count:
        raise ValueError(f"expected {count} experts; got {filled}")
    return whole


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _gains(grids: dict[str, Grid], n: int) -> Tensor:
    """For each row, a power of two as the bits of an fp32."""

    def largest(grid: Grid) -> Tensor:
        peaks = grid.values.float().nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
        return Grid(peaks, grid.rows, 1).spread(n, 1)

    levels = ([largest(grids[name]) for name in grids if name.endswith(kind)] for kind in ("scales", "mins"))
    peak = reduce(torch.maximum, (reduce(torch.mul, factors) for factors in levels if factors))
    exponent = (peak.view(torch.int32) >> 23) - 126  # peak < 2 ** exponent
    return (127 + (_LARGEST_SCALE - exponent).clamp(-126, 126) * (peak > 0)) << 23

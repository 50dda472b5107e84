"""Quantised matrices in the order that the kernel reads. The order may change, so never save it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_moe.formats.plain import Grid, Quantized

PLANES = ("codes", "high", "scales", "zeros", "mins", "outer_scales", "outer_mins")
BITS = {"uint4": 4, "e2m1": 4, "uint5": 5, "uint6": 6, "uint8": 8, "int8": 8, "e4m3": 8}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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

    @property
    def bits(self) -> int:
        return BITS[self.code]

    def grids(self) -> dict[str, tuple[int, int, torch.dtype]]:
        """The block and the dtype of each grid that is present."""
        inner, outer = (self.rows, self.cols), (self.outer_rows, self.outer_cols)
        return {
            name: (*(outer if name.startswith("outer") else inner), getattr(torch, getattr(self, name)))
            for name in PLANES[2:]
            if getattr(self, name)
        }


@dataclass(frozen=True)
class Packed:
    """Matrices [..., N, K]. Every plane has their leading dimensions, and an integer dtype."""

    format: Format
    planes: dict[str, Tensor]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.planes["codes"].shape[:-2], self.format.n, self.format.k))

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.values())

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        return Packed(self.format, {name: plane[index] for name, plane in self.planes.items()})

    def to(self, device: Any) -> "Packed":
        return Packed(self.format, {name: plane.to(device) for name, plane in self.planes.items()})


def planes_of(format: Format, lead: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    planes = {"codes": ((*lead, format.n, format.k), torch.uint8)}
    for name, (rows, cols, dtype) in format.grids().items():
        size = (math.ceil(format.n / rows), math.ceil(format.k / cols))
        planes[name] = ((*lead, *size), _INTEGERS[dtype.itemsize])
    return planes


def format_of(quantized: Quantized) -> Format:
    grids = _grids(quantized)
    outer = grids.get("outer_scales") or grids.get("outer_mins")
    return Format(
        quantized.code,
        *quantized.codes.shape[-2:],
        quantized.scales.rows,
        quantized.scales.cols,
        zero=0 if "zeros" in grids else quantized.zeros,
        outer_rows=outer.rows if outer else 0,
        outer_cols=outer.cols if outer else 0,
        **{name: str(grid.values.dtype).removeprefix("torch.") for name, grid in grids.items()},
    )


def pack(quantized: Quantized) -> Packed:
    planes = {name: g.values.view(_INTEGERS[g.values.itemsize]) for name, g in _grids(quantized).items()}
    return Packed(format_of(quantized), {"codes": quantized.codes} | planes)


def unpack(packed: Packed) -> Quantized:
    format, planes = packed.format, packed.planes
    grids = {name: Grid(planes[name].view(dtype), *block) for name, (*block, dtype) in format.grids().items()}
    return Quantized(format.code, planes["codes"], **({"zeros": format.zero} | grids))


def stack(pieces: Iterable[Quantized], count: int, device: Any) -> Packed:
    """Pack `count` matrices, one at a time, so that they are never all held unpacked."""
    whole, filled = None, 0
    for piece in map(pack, pieces):
        if whole is None:
            sizes = planes_of(piece.format, (count,)).items()
            planes = {name: torch.empty(size, dtype=dtype, device=device) for name, (size, dtype) in sizes}
            whole = Packed(piece.format, planes)
        if piece.format != whole.format:
            raise ValueError(f"expert {filled} is {piece.format}, but expert 0 is {whole.format}")
        if filled < count:
            for name, plane in piece.planes.items():
                whole.planes[name][filled] = plane
        filled += 1
    if whole is None or filled != count:
        raise ValueError(f"expected {count} experts; got {filled}")
    return whole


def _grids(quantized: Quantized) -> dict[str, Grid]:
    return {name: grid for name in PLANES[2:] if isinstance(grid := getattr(quantized, name), Grid)}

"""Reads the quantised matrices of one role, an expert at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fused_moe.checkpoints.layer import Unread
from fused_moe.checkpoints.layouts import Layout
from fused_moe.checkpoints.safetensors.encodings import decode, first_fit, surveyed
from fused_moe.checkpoints.safetensors.parts import Parts
from fused_moe.checkpoints.safetensors.reader import Reader
from fused_moe.checkpoints.safetensors.schemes import Scheme
from fused_moe.checks import require
from fused_moe.core.roles import GATE_UP, halves_of, role_of
from fused_moe.core.spec import Shape
from fused_moe.formats.plain import Grid, Quantized


@dataclass(frozen=True)
class Matrices:
    """The stored tensors of one quantised role."""

    reader: Reader
    layout: Layout
    role: str
    shape: Shape
    names: Sequence[Mapping[str, str]]  # the parts of each expert, or of all at once

    def scheme_among(self, schemes: Sequence[Scheme]) -> Scheme:
        """The first that the first expert fits."""
        return first_fit(schemes, lambda scheme: self._decode(0, scheme, torch.device("cpu")))[0]

    def entries(self, scheme: Scheme) -> dict[str, Unread]:
        """By their names in a layer. A router is dequantised, as a layer holds none in codes."""
        quantized, stored = role_of(self.role).quantizable, self.layout.names[self.role].format("*")
        scheme = surveyed(scheme, (self._parts(expert, torch.device("cpu")) for expert in range(self._count)))

        def piece(half: int, expert: int, device: torch.device) -> Tensor | Quantized:
            matrix = self._decode(expert, scheme, device)
            if self.role in GATE_UP:
                return _half(matrix, half, self.layout.interleaved)
            return matrix if quantized else matrix.dequantize()

        def pieces(half: int, experts: Sequence[int], device: torch.device) -> Iterator[Tensor | Quantized]:
            return (piece(half, expert, device) for expert in experts)

        names = enumerate(halves_of(self.role))
        return {name: Unread(stored, partial(pieces, half), quantized=quantized) for half, name in names}

    @property
    def _count(self) -> int:
        return self.layout.count(self.role, self.shape.experts)

    def _parts(self, expert: int, device: torch.device) -> Parts:
        count = self._count // len(self.names)
        names, (n, k) = self.names[expert // count], self.layout.dims(self.role, self.shape)[-2:]
        transposed = self.role in self.layout.transposed
        return Parts(self.reader, names, n, k, device, expert % count, count, transposed)

    def _decode(self, expert: int, scheme: Scheme, device: torch.device) -> Quantized:
        parts = self._parts(expert, device)
        # Gate and up may each have kept the one scale that they had as matrices of their own.
        two = (
            "scales" in parts.names
            and math.prod(self.reader.shapes[parts.names["scales"]]) == 2 * parts.count
        )
        if two and self.role in GATE_UP and not (self.layout.interleaved or scheme.rows):
            scheme = replace(scheme, rows=parts.n // 2)
        return decode(parts, scheme)


def _half(matrix: Quantized, half: int, interleaved: bool) -> Quantized:
    """The rows of gate (0) or of up (1)."""
    n = len(matrix.codes) // 2

    def rows(values: Tensor) -> Tensor:
        return values[half::2] if interleaved else values.chunk(2)[half]

    def cut(grid: Grid) -> Grid:
        if grid.rows >= 2 * n:
            return replace(grid, rows=n)
        if grid.rows == 1 or not (interleaved or n % grid.rows):
            return replace(grid, values=rows(grid.values))
        clear = interleaved or len(grid.values) != 2 * -(-n // grid.rows)
        require(clear, f"its scales do not show whether a block of {grid.rows} rows spans gate and up")
        # A block spans both, so each row gets a scale of its own.
        blocks = torch.arange(2 * n, device=grid.values.device) // grid.rows
        return Grid(grid.values[rows(blocks)], 1, grid.cols)

    grids = {name: cut(grid) for name, grid in matrix.grids.items()}
    return replace(matrix, codes=rows(matrix.codes), **grids)  # type: ignore[arg-type]

"""Reads the quantised matrices of one role, packing each expert before it reads the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fused_moe.checkpoints.layouts import Layout, is_per_expert
from fused_moe.checkpoints.safetensors.encodings import decode
from fused_moe.checkpoints.safetensors.parts import Parts
from fused_moe.checkpoints.safetensors.reader import Reader
from fused_moe.checkpoints.safetensors.schemes import Scheme
from fused_moe.checks import require
from fused_moe.core.spec import Shape
from fused_moe.formats.packed import Packed, stack
from fused_moe.formats.plain import Grid, Quantized


@dataclass(frozen=True)
class Matrices:
    reader: Reader
    layout: Layout
    role: str
    shape: Shape
    names: Sequence[Mapping[str, str]]  # the parts of each expert, or of all at once

    def scheme_among(self, schemes: Sequence[Scheme]) -> Scheme:
        """The first that the first expert fits. If none does, the error is that of the likeliest."""
        errors = []
        for scheme in schemes:
            try:
                self._decode(0, scheme, torch.device("cpu"))
                return scheme
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def read(
        self, scheme: Scheme, experts: Sequence[int], device: torch.device
    ) -> dict[str, Tensor | Packed]:
        """By their names in `spec`."""
        if "router" in self.role:
            return {self.role: self._decode(0, scheme, device).dequantize()}
        places = experts if is_per_expert(self.role) else [0]
        if "gate_up" not in self.role:
            return {self.role: self._stack(scheme, places, device)}
        halves = enumerate(self.role.replace("gate_up", name) for name in ("gate", "up"))
        return {name: self._stack(scheme, places, device, half) for half, name in halves}

    def _stack(
        self, scheme: Scheme, places: Sequence[int], device: torch.device, half: int | None = None
    ) -> Packed:
        pieces = (self._decode(expert, scheme, device) for expert in places)
        if half is not None:
            pieces = (_half(piece, half, self.layout.interleaved) for piece in pieces)
        try:
            packed = stack(pieces, len(places), device)
        except ValueError as error:
            raise ValueError(f"cannot load {self.layout.names[self.role].format('*')}: {error}") from None
        return packed if is_per_expert(self.role) else packed[0]

    def _decode(self, expert: int, scheme: Scheme, device: torch.device) -> Quantized:
        count = self.layout.count(self.role, self.shape.experts) // len(self.names)
        names, (n, k) = self.names[expert // count], self.layout.dims(self.role, self.shape)[-2:]
        # Gate and up may each have kept the one scale that they had as matrices of their own.
        two = "scales" in names and math.prod(self.reader.shapes[names["scales"]]) == 2 * count
        if two and "gate_up" in self.role and not (self.layout.interleaved or scheme.rows):
            scheme = replace(scheme, rows=n // 2)
        transposed = self.role in self.layout.transposed
        return decode(Parts(self.reader, names, n, k, device, expert % count, count, transposed), scheme)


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

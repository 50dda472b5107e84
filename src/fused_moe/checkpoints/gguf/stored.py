"""A tensor in a GGUF file, and its experts one at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from fused_moe.checks import require
from fused_moe.formats.plain import Grid, Quantized

MAGIC = b"GGUF"
# To bound memory where blocks run across experts: passes over a tensor, and weights decoded at a time.
_PASSES, _WEIGHTS_AT_ONCE = 4, 1 << 20


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies in its file."""

    name: str
    kind: str  # ggml's name for its type
    shape: tuple[int, ...]  # slowest axis first, the reverse of the file's order
    path: Path
    offset: int
    nbytes: int

    def check(self) -> None:
        """Raise a ValueError unless it can be decoded."""
        known = [*FLOAT_TYPES, *BLOCK_TYPES]
        place = f"{self.name} in {self.path}"
        require(self.kind in known, f"{place} is {self.kind}; the supported types are {', '.join(known)}")
        require(self.shape and all(self.shape), f"{place} is empty")
        if blocks := BLOCK_TYPES.get(self.kind):
            require(
                self.shape[-1] % blocks.values == 0,
                f"{place} has rows of {self.shape[-1]} values, but a {self.kind} block holds {blocks.values}",
            )

    def floats(self, device: torch.device) -> Tensor:
        """The whole tensor in fp32, which holds every type's values as ggml computes them."""
        whole = self._decode(self._rows(device))
        return (whole.float() if isinstance(whole, Tensor) else whole.dequantize()).view(self.shape)

    def integers(self, device: torch.device) -> Tensor:
        """The whole of an I32 tensor."""
        return self._rows(device).view(torch.int32).view(self.shape)

    def matrices(
        self, axis: int | None, rows: slice, experts: Sequence[int], device: torch.device
    ) -> Iterator[Tensor | Quantized]:
        """These rows of these experts along `axis`, or of the only matrix."""
        if axis is None:
            yield self._decode(self._rows(device)[rows])
        elif axis < 2:
            inner, end = self.shape[1], math.prod(self.shape[:2])
            for expert in experts:
                own = range(expert, end, inner) if axis else range(expert * inner, (expert + 1) * inner)
                yield self._decode(self._rows(device, own[rows]))
        elif self.kind in FLOAT_TYPES:
            values = self._rows(device).view(FLOAT_TYPES[self.kind]).view(self.shape)
            yield from (values[rows, :, expert] for expert in experts)
        else:
            step = -(-self.shape[2] // _PASSES)
            for start in range(0, len(experts), step):
                yield from self._across(rows, experts[start : start + step], device)

    def _across(self, rows: slice, experts: Sequence[int], device: torch.device) -> Iterator[Quantized]:
        """The file has a line for each (n, k) and a column for each expert. Turn it, a band at a time."""
        blocks, own, (k, width) = BLOCK_TYPES[self.kind], range(self.shape[0])[rows], self.shape[1:]
        lines, height = range(own.start * k, own.stop * k), max(1, _WEIGHTS_AT_ONCE // width)
        first, last = min(experts) // blocks.values, max(experts) // blocks.values
        columns = [expert - first * blocks.values for expert in experts]
        turned: dict[str, Tensor] = {}
        for start in range(0, len(lines), height):
            data = self._rows(device, lines[start : start + height])
            band = blocks.decode(data[:, first * blocks.nbytes : (last + 1) * blocks.nbytes])
            parts = {name: grid.values.T for name, grid in band.grids.items()}
            for name, part in (parts | {"codes": band.codes.T[columns]}).items():
                if not start:
                    turned[name] = part.new_empty(len(part), len(lines))
                turned[name][:, start : start + height] = part
        for column, codes in zip(columns, turned["codes"], strict=True):
            fields: dict[str, Any] = {"codes": codes.view(-1, k)}
            for name, grid in band.grids.items():
                fields[name] = Grid(turned[name][column // grid.cols].view(-1, k), 1, 1)
            yield replace(band, **fields)

    def _decode(self, rows: Tensor) -> Tensor | Quantized:
        if self.kind in FLOAT_TYPES:
            return rows.view(FLOAT_TYPES[self.kind])
        return BLOCK_TYPES[self.kind].decode(rows)

    def _rows(self, device: torch.device, chosen: range | None = None) -> Tensor:
        """The bytes of some or all rows, counted over every axis but the fastest.

        The file is read and not mapped, since mapped pages count as memory and outlive their use.
        """
        count = math.prod(self.shape[:-1])
        chosen, size = chosen or range(count), self.nbytes // count
        data = torch.empty(len(chosen), size, dtype=torch.uint8, device="cpu")
        runs = [(chosen.start, data.numpy())] if chosen.step == 1 else zip(chosen, data.numpy(), strict=True)
        with self.path.open("rb") as file:
            for row, run in runs:
                file.seek(self.offset + row * size)
                if file.readinto(run.data) != run.nbytes:
                    raise ValueError(f"{self.path} is truncated within {self.name}")
        return data.to(device)

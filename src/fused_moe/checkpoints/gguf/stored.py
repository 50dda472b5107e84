"""A tensor in a GGUF file, and its experts one at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from fused_moe.checkpoints.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from fused_moe.formats.plain import Grid, Quantized
from fused_moe.options import require


@dataclass(frozen=True)
class Stored:
    name: str
    kind: str  # ggml's name for its type
    shape: tuple[int, ...]  # slowest axis first, the reverse of the file's order
    path: Path
    offset: int
    nbytes: int

    def check(self) -> None:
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
        else:
            data = self._rows(device).unflatten(0, self.shape[:2])[rows]
            if self.kind in FLOAT_TYPES:
                yield from (data.view(FLOAT_TYPES[self.kind])[..., expert] for expert in experts)
            else:
                blocks = BLOCK_TYPES[self.kind]
                groups = data.flatten(0, 1).split(blocks.nbytes, 1)
                for group, run in groupby(experts, lambda expert: expert // blocks.values):
                    columns = [expert % blocks.values for expert in run]
                    yield from _across(blocks.decode(groups[group]), len(data), columns)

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


def _across(block: Quantized, n: int, experts: list[int]) -> Iterator[Quantized]:
    """Turn a matrix with a row for each (n, k) and a column for each expert into these experts' matrices."""
    for expert, codes in zip(experts, block.codes.T[experts].contiguous(), strict=True):
        own = {name: Grid(g.values[:, expert // g.cols].view(n, -1), 1, 1) for name, g in block.grids.items()}
        yield replace(block, codes=codes.view(n, -1), **own)  # type: ignore[arg-type]

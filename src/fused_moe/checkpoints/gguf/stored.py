"""A tensor in a GGUF file, and its experts one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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
        whole = self._decode(self._bytes(device).flatten(0, -2))
        return (whole.float() if isinstance(whole, Tensor) else whole.dequantize()).view(self.shape)

    def matrices(self, axis: int | None, rows: slice, device: torch.device) -> Iterator[Tensor | Quantized]:
        """These rows of each matrix along `axis`, or of the only one."""
        if axis is None:
            yield self._decode(self._bytes(device)[0, rows])
        elif axis == 0:
            for index in range(self.shape[0]):
                yield self._decode(self._bytes(device, index)[0, rows])
        elif axis == 1:
            yield from map(self._decode, self._bytes(device)[0, rows].unbind(1))
        elif self.kind in FLOAT_TYPES:
            yield from self._bytes(device)[0, rows].view(FLOAT_TYPES[self.kind]).unbind(2)
        else:
            blocks = BLOCK_TYPES[self.kind]
            for group in self._bytes(device)[0, rows].split(blocks.nbytes, 2):
                yield from _across(blocks.decode(group.flatten(0, 1)), len(group))

    def _decode(self, rows: Tensor) -> Tensor | Quantized:
        if self.kind in FLOAT_TYPES:
            return rows.view(FLOAT_TYPES[self.kind])
        return BLOCK_TYPES[self.kind].decode(rows)

    def _bytes(self, device: torch.device, index: int | None = None) -> Tensor:
        """[1, *shape[:-1], bytes in a row], or one place on the slowest axis.

        The file is read and not mapped, since mapped pages count as memory and outlive their use.
        """
        size = self.nbytes if index is None else self.nbytes // self.shape[0]
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + size * (index or 0))
            require(file.readinto(data.numpy().data) == size, f"{self.path} is truncated within {self.name}")
        return data.to(device).view(1, *self.shape[index is not None : -1], -1)


def _across(block: Quantized, n: int) -> Iterator[Quantized]:
    """Turn a matrix with a row for each (n, k) and a column for each expert into those experts' matrices."""
    grids = block.grids
    for expert, codes in enumerate(block.codes.T.contiguous()):
        own = {name: Grid(g.values[:, expert // g.cols].view(n, -1), 1, 1) for name, g in grids.items()}
        yield replace(block, codes=codes.view(n, -1), **own)  # type: ignore[arg-type]

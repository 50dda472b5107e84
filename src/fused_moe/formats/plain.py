"""Quantised matrices in a plain order: what every file format is read into, and what is saved."""

from dataclasses import dataclass

import torch
from torch import Tensor

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Grid:
    """One value for each block of a matrix. The last block along either axis may be partial."""

    values: Tensor  # [..., ceil(N / rows), ceil(K / cols)]
    rows: int
    cols: int

    def spread(self, n: int, k: int) -> Tensor:
        """Each weight's value, as fp32 [..., n, k]."""
        rows, cols = (torch.arange(size, device=self.values.device) for size in (n, k))
        return self.values.float()[..., rows // self.rows, :][..., cols // self.cols]


@dataclass(frozen=True)
class Quantized:
    """Matrices [..., N, K] worth `(value(codes) - zeros) * outer_scales * scales - outer_mins * mins`."""

    code: str  # "e4m3", "int8", "e2m1", "uint4", "uint5", "uint6" or "uint8"
    codes: Tensor  # [..., N, K] uint8, one code a byte
    scales: Grid  # a 16-bit or 32-bit float, e4m3, e8m0 or int8
    zeros: Grid | int = 0  # uint8, on the blocks of `scales`
    mins: Grid | None = None  # on the blocks of `scales`
    outer_scales: Grid | None = None
    outer_mins: Grid | None = None

    def dequantize(self) -> Tensor:
        size = self.codes.shape[-2:]

        def product(inner: Grid, outer: Grid | None) -> Tensor:
            return inner.spread(*size) if outer is None else outer.spread(*size) * inner.spread(*size)

        zeros = self.zeros.spread(*size) if isinstance(self.zeros, Grid) else self.zeros
        weights = (self._values() - zeros) * product(self.scales, self.outer_scales)
        return weights if self.mins is None else weights - product(self.mins, self.outer_mins)

    def _values(self) -> Tensor:
        if self.code == "e2m1":
            magnitudes = torch.tensor(_E2M1, device=self.codes.device)
            return torch.cat((magnitudes, -magnitudes))[self.codes.long()]
        views = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}
        return self.codes.view(views.get(self.code, torch.uint8)).float()

"""Quantised matrices in a plain order: what every file format is read into, and what is saved."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice, require_count

# A "lut" code is an index into a table of values.
BITS = {
    "uint2": 2, "uint3": 3, "lut3": 3, "e2m1": 4, "uint4": 4, "lut4": 4, "uint5": 5, "uint6": 6, "uint8": 8,
    "int8": 8, "e4m3": 8,
}  # fmt: skip
WIDTHS = (2, 3, 4, 5, 6, 8)  # of the unsigned codes

SCALE_DTYPES = (
    torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8,
)  # fmt: skip


@dataclass(frozen=True)
class Grid:
    """One value for each block of a matrix. The last block along either axis may be partial."""

    values: Tensor  # [..., ceil(N / rows), ceil(K / cols)]
    rows: int
    cols: int

    def __post_init__(self) -> None:
        require(isinstance(self.values, Tensor), f"a Grid holds a tensor; got {type(self.values).__name__}")
        require_count("a block's rows", self.rows)
        require_count("a block's columns", self.cols)

    def spread(self, n: int, k: int, step: int = 1) -> Tensor:
        """The value of every `step`th weight of each row, as fp32 [..., n, ceil(k / step)]."""
        values, device = self.values.float(), self.values.device
        if self.cols != step:
            values = values.index_select(-1, torch.arange(0, k, step, device=device) // self.cols)
        if self.rows != 1:
            values = values.index_select(-2, torch.arange(n, device=device) // self.rows)
        return values


@dataclass(frozen=True)
class Quantized:
    """Matrices [..., N, K] worth `(value(codes) - zeros) * outer_scales * scales - outer_mins * mins`."""

    code: str  # a key of BITS
    codes: Tensor  # [..., N, K] uint8, one code a byte
    scales: Grid  # a 16-bit or 32-bit float, e4m3, e8m0 or int8
    zeros: Grid | int = 0  # uint8, on the blocks of `scales`
    mins: Grid | None = None  # on the blocks of `scales`
    outer_scales: Grid | None = None
    outer_mins: Grid | None = None
    table: tuple[float, ...] = ()  # the value of each "lut" code
    order: Tensor | None = None  # [..., K] int32: column j of the codes and grids is column order[j]
    widths: tuple[int, ...] = ()  # of each matrix's unsigned codes, if some need fewer bits than `code` has

    def __post_init__(self) -> None:
        require_choice("code", self.code, BITS)
        codes = self.codes
        require(isinstance(codes, Tensor), f"codes must be a tensor; got {type(codes).__name__}")
        require(codes.dtype == torch.uint8, f"codes must be viewed as torch.uint8; got {codes.dtype}")
        require(codes.ndim >= 2, f"codes must be [..., N, K]; got {list(codes.shape)}")
        require(isinstance(self.scales, Grid), f"scales must be a Grid; got {type(self.scales).__name__}")
        for name in ("mins", "outer_scales", "outer_mins"):
            require(isinstance(getattr(self, name), Grid | None), f"{name} must be a Grid or None")
        whole = type(self.zeros) is int and 0 <= self.zeros <= 255
        require(whole or isinstance(self.zeros, Grid), "zeros must be a Grid, or an integer from 0 to 255")
        require(self.mins is not None or self.outer_mins is None, "outer_mins was given without mins")
        for name, grid in self.grids.items():
            self._check(name, grid)
        check_table(self.code, self.table)
        check_widths(self.code, self.widths, self.shape[:-2])
        if (order := self.order) is not None:
            expected = (*self.shape[:-2], self.shape[-1]), torch.int32, codes.device
            fits = isinstance(order, Tensor) and (order.shape, order.dtype, order.device) == expected
            require(fits, f"order must be int32 {list(expected[0])}, on the device of the codes")

    def _check(self, name: str, grid: Grid) -> None:
        values, (*lead, n, k) = grid.values, self.shape
        expected = [*lead, -(-n // grid.rows), -(-k // grid.cols)]
        require(
            list(values.shape) == expected,
            f"{name} must be {expected}, one for each {grid.rows}x{grid.cols} block of {list(self.shape)};"
            f" got {list(values.shape)}",
        )
        dtypes = (torch.uint8,) if name == "zeros" else SCALE_DTYPES
        require_choice(f"the dtype of {name}", values.dtype, dtypes)
        device = self.codes.device
        require(values.device == device, f"{name} is on {values.device}, but the codes are on {device}")
        blocks = [(min(each.rows, n), min(each.cols, k)) for each in (grid, self.scales)]
        require(name.startswith("outer") or blocks[0] == blocks[1], f"{name} must have the blocks of scales")

    @property
    def shape(self) -> torch.Size:
        """That of the weights: [E, N, K], or [N, K]."""
        return self.codes.shape

    @property
    def grids(self) -> dict[str, Grid]:
        """The fields that hold a `Grid`, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Grid)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        """Apply `function`, which may move them or change their leading dimensions, to all the tensors."""
        grids = {name: replace(grid, values=function(grid.values)) for name, grid in self.grids.items()}
        order = None if self.order is None else function(self.order)
        return replace(self, codes=function(self.codes), order=order, **grids)  # type: ignore[arg-type]

    def dequantize(self) -> Tensor:
        """The weights in fp32."""
        n, k = self.shape[-2:]
        # The longest run of columns that shares every factor: these are spread over runs, not weights.
        step = math.gcd(k, *(grid.cols for grid in self.grids.values() if grid.cols < k))

        def factor(inner: Grid, outer: Grid | None = None) -> Tensor:
            values = inner.spread(n, k, step)
            return (values if outer is None else outer.spread(n, k, step) * values)[..., None]

        weights = _values(self.code, self.codes, self.table).unflatten(-1, (-1, step))
        if self.zeros:
            weights -= factor(self.zeros) if isinstance(self.zeros, Grid) else self.zeros
        weights *= factor(self.scales, self.outer_scales)
        if self.mins is not None:
            weights -= factor(self.mins, self.outer_mins)
        weights = weights.flatten(-2)
        if self.order is None:
            return weights
        return weights.gather(-1, self.order.argsort()[..., None, :].expand(self.shape))


def check_table(code: str, table: tuple[float, ...]) -> None:
    """Raise a ValueError unless `table` suits the code. The kernel holds its values in 16-bit floats."""
    count = 1 << BITS[code] if code.startswith("lut") else 0
    numbers = isinstance(table, tuple) and all(type(value) in (int, float) for value in table)
    require(numbers and len(table) == count, f"{code} codes need a table that is a tuple of {count} numbers")
    in_range = all(abs(value) <= 448 for value in table) and max(map(abs, table), default=1) >= 1 / 16
    require(in_range, f"a table's largest magnitude must be from 1/16 to 448; got {table}")


def check_widths(code: str, widths: tuple[int, ...], lead: Sequence[int] | None = None) -> None:
    """Raise a ValueError unless `widths` is empty, or suits matrices of this code and leading dimensions."""
    require(isinstance(widths, tuple), f"widths must be a tuple; got {type(widths).__name__}")
    if widths:
        require(code.startswith("uint"), f"{code} codes cannot have widths")
        allowed = [width for width in WIDTHS if width <= BITS[code]]
        known = all(type(width) is int and width in allowed for width in widths)
        require(known, f"each width of {code} codes must be one of {allowed}; got {widths}")
        count = len(widths) if lead is None else math.prod(lead)
        require(len(widths) == count, f"widths must have one for each of {count} matrices; got {len(widths)}")


def _values(code: str, codes: Tensor, table: tuple[float, ...]) -> Tensor:
    """A small float's bits, moved to their places in an fp16, are its value times a power of two."""
    if table:
        values = codes.new_tensor(table, dtype=torch.float32)
        return values.index_select(0, codes.flatten().int()).view(codes.shape)
    if code == "e2m1":
        wide = codes.to(torch.int16)
        return ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16).float().mul_(2**14)
    if code == "e4m3" and codes.is_cpu and codes.numel() and (codes & 127).max() < 127:  # 127 is NaN
        # Ten times as fast as torch's own conversion.
        wide = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return wide.view(torch.float16).float().mul_(2**8)
    return codes.view({"e4m3": torch.float8_e4m3fn, "int8": torch.int8}.get(code, torch.uint8)).float()

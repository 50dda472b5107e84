"""Quantised matrices in the order that the kernel reads. The order may change, so never save it.

A matrix is held in several tensors, its planes. 8-bit codes are one row-major plane. Codes of 4 to 6 bits
are a plane of nibbles and a plane of any further bits, in the orders of `packed_orders`. Each grid of block
scales or zero points is a plane of 32-bit words, since Triton prefetches nothing narrower.

Narrower codes are folded: a plane of their two lowest bits, and one of the third. So are those of experts
that differ in width. Their "high" plane is then a pool, with a matrix for each further bit of each expert.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice, require_count
from fused_moe.formats import packed_orders as orders
from fused_moe.formats.packed_orders import FRAGMENT_COLS, FRAGMENT_ROWS, INTEGERS
from fused_moe.formats.plain import BITS, SCALE_DTYPES, Grid, Quantized, check_table, check_widths

ORDER = 1  # of the planes; a change to it gets a new number
GRIDS = ("scales", "zeros", "mins", "outer_scales", "outer_mins")
# "high" has the bits that "codes" has no room for. "gains" is derived: for each row, the power of two that
# brings its scales into fp16's range. So is "spans": where each expert's part of the pool starts and ends.
PLANES = ("codes", "high", *GRIDS, "gains", "order", "spans")
_SCALE_DTYPES = tuple(str(dtype).removeprefix("torch.") for dtype in SCALE_DTYPES)
_EXPONENTS = {"int8": 7, "float8_e4m3fn": 9, "float16": 16}  # of the types of scales that have little range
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
        return 2 if self.dtype.itemsize == 1 and 2 * self.cols <= FRAGMENT_COLS else 1

    @property
    def container(self) -> torch.dtype:
        """The integer type that holds a value. Very small blocks have too many values to widen them."""
        if self.groups:
            return INTEGERS[2 // self.groups]
        return INTEGERS[self.dtype.itemsize] if self.cols < 16 and self.size[1] > 1 else torch.int32

    def plane(self) -> tuple[tuple[int, int], torch.dtype]:
        if not self.groups:
            return self.size, self.container
        return (_blocks(self.size[0], FRAGMENT_ROWS), 8 * _blocks(self.size[1], self.groups)), torch.int32

    def pack(self, values: Tensor) -> Tensor:
        bits = values.view(INTEGERS[self.dtype.itemsize]).to(self.container)
        return orders.to_strips(bits, self.groups) if self.groups else bits

    def unpack(self, plane: Tensor) -> Tensor:
        bits = orders.from_strips(plane, self.groups, *self.size) if self.groups else plane
        return bits.to(INTEGERS[self.dtype.itemsize]).view(self.dtype)


@dataclass(frozen=True, repr=False)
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
    table: tuple[float, ...] = ()  # as in `Quantized`
    widths: tuple[int, ...] = ()
    order: str = ""  # "own" if the columns are reordered; "shared" if gate's and up's orders are equal

    def __repr__(self) -> str:
        # A state_dict holds this text, so a format that lacks the last three fields does not name them.
        names = [each.name for each in fields(self)]
        shown = [*names[:-3], *(name for name in names[-3:] if getattr(self, name))]
        return f"Format({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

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
        check_table(self.code, self.table)
        check_widths(self.code, self.widths)
        require_choice("order", self.order, ("", "own", "shared"))
        alone = self.experts == self.outer_experts == 1
        require(alone or not self.widths, "experts that share their grids cannot differ in width")

    @property
    def bits(self) -> int:
        return BITS[self.code]

    @property
    def code_bits(self) -> int:
        """The bits of each code that the plane "codes" holds."""
        return 2 if self.bits < 4 or self.widths else 8 if self.bits == 8 else 4

    def spans(self) -> list[tuple[int, int]]:
        """Each expert's part of the pool, if there are `widths`."""
        return list(pairwise(accumulate((width - 2 for width in self.widths), initial=0)))

    def sharing(self, plane: str) -> int:
        """How many experts use each matrix of a plane."""
        return self.outer_experts if plane.startswith("outer") else self.experts if plane in GRIDS else 1

    def per_step(self) -> list[str]:
        """The grids that the kernel applies in its K loop. A whole row's scale can wait until after it."""
        layouts = self.layouts().items()
        return [name for name, layout in layouts if self.mins or name == "zeros" or layout.size[1] > 1]

    @property
    def grouped(self) -> bool:
        """Whether the K loop applies any scale or offset."""
        return any(name != "zeros" for name in self.per_step())

    @property
    def has_gains(self) -> bool:
        """Whether gains are stored. Large blocks have so few scales that the kernel derives them."""
        few = self.per_step() == ["scales"] and self.rows >= 64 and self.cols % 64 == 0
        return self.grouped and not few

    @property
    def headroom(self) -> int:
        """An exponent that the K loop's scales stay below, if they can join the FMA that decodes. Or 0.

        That FMA rounds as two would only if the zero point times a scale is exact.
        """
        exponents = [_EXPONENTS.get(getattr(self, name), 0) for name in self.per_step()]
        exact = not (self.mins or self.zeros) and self.zero.bit_count() <= 1
        return sum(exponents) if exact and all(exponents) else 0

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
    """Matrices [..., N, K]. Every plane but a pool has their leading dimensions. All hold integers."""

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
        if format.widths:
            return self._of_widths(index)
        if format.experts == format.outer_experts == 1:
            return Packed(format, {name: plane[index] for name, plane in self.planes.items()})
        chosen = torch.arange(len(codes), device=codes.device)[index]
        planes = {name: plane[chosen // format.sharing(name)] for name, plane in self.planes.items()}
        return Packed(replace(format, experts=1, outer_experts=1), planes)

    def _of_widths(self, index: int | slice | Tensor) -> "Packed":
        old, pool = self.format, self.planes["high"]
        places = torch.arange(len(old.widths), device="cpu").view(self.shape[:-2])
        chosen = places[index.cpu() if isinstance(index, Tensor) else index].flatten().tolist()
        require(chosen, "experts that differ in width cannot be cut down to none")
        format, spans = replace(old, widths=tuple(old.widths[place] for place in chosen)), old.spans()
        planes = {name: plane[index] for name, plane in self.planes.items() if name != "high"}
        parts = [pool[slice(*spans[place])] for place in chosen]
        planes["high"] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return Packed(format, planes | {"spans": _spans(format, planes["codes"])})

    def to(self, device: Any) -> "Packed":
        """The same matrix on that device."""
        return Packed(self.format, {name: plane.to(device) for name, plane in self.planes.items()})


def planes_of(format: Format, lead: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each plane of matrices [*lead, n, k]."""

    def lanes(bits: int) -> tuple[tuple[int, int], torch.dtype]:
        return (_blocks(format.n, FRAGMENT_ROWS), _blocks(format.k, FRAGMENT_COLS) * 32 * bits), torch.int32

    low = format.code_bits
    planes = {"codes": ((format.n, format.k), torch.uint8) if low == 8 else lanes(low)}
    if format.bits > low:
        planes["high"] = lanes(format.bits - low)
    planes |= {name: layout.plane() for name, layout in format.layouts().items()}
    if format.has_gains:
        planes["gains"] = ((format.n, 1), torch.int32)
    if format.order:
        planes["order"] = ((1, format.k), torch.int32)
    if format.widths:
        planes["spans"] = ((1, 2), torch.int32)
    sizes = {
        name: ((*(_blocks(count, format.sharing(name)) for count in lead), *size), dtype)
        for name, (size, dtype) in planes.items()
    }
    if format.widths:
        check_widths(format.code, format.widths, lead)
        sizes["high"] = ((format.spans()[-1][1], *lanes(1)[0]), torch.int32)
    return sizes


def blank(format: Format, lead: Sequence[int], device: Any = "meta") -> Packed:
    """Uninitialised matrices [*lead, n, k]. On the meta device they have no memory."""
    planes = planes_of(format, tuple(lead)).items()
    return Packed(
        format, {name: torch.empty(size, dtype=kind, device=device) for name, (size, kind) in planes}
    )


def format_of(quantized: Quantized) -> Format:
    """The format that `pack` gives this matrix."""
    grids, (n, k) = quantized.grids, quantized.shape[-2:]
    outer = [(grid.rows, grid.cols) for name, grid in grids.items() if name.startswith("outer")]
    require(len(set(outer)) <= 1, f"outer_scales and outer_mins must have the same blocks; got {outer}")
    zeros = quantized.zeros
    given: dict[str, Any] = {name: str(g.values.dtype).removeprefix("torch.") for name, g in grids.items()}
    if outer:
        given["outer_rows"], given["outer_cols"] = outer[0]
    if quantized.table:  # torch.compile cannot trace this, and meets no table
        given["table"] = tuple(torch.tensor(quantized.table, dtype=torch.float32, device="cpu").tolist())
    given |= {"widths": quantized.widths, "order": "" if quantized.order is None else "own"}
    blocks = quantized.scales.rows, quantized.scales.cols
    return Format(quantized.code, n, k, *blocks, zero=0 if isinstance(zeros, Grid) else zeros, **given)


def pack(quantized: Quantized) -> Packed:
    """Reorder matrices for the kernel, without loss."""
    format, codes = format_of(quantized), quantized.codes
    planes = {"codes": codes}
    if format.widths:
        planes = _pooled(format, codes)
    elif format.bits < 8:
        _require_bits(f"{format.code} codes", codes, format.bits)
        planes = _narrow(format, codes)
    planes |= {name: layout.pack(quantized.grids[name].values) for name, layout in format.layouts().items()}
    if format.has_gains:
        planes["gains"] = _gains({name: quantized.grids[name] for name in format.per_step()}, format.n)
    if (order := quantized.order) is not None:  # the kernel reads x at these columns, unchecked
        whole = order.is_meta or (order.sort().values == torch.arange(format.k, device=order.device)).all()
        require(whole, f"order must name each of the {format.k} columns once")
        planes["order"] = order[..., None, :].clone(memory_format=torch.contiguous_format)
    return Packed(format, planes)


def _require_bits(what: str, codes: Tensor, bits: int) -> None:
    largest = 0 if codes.is_meta or not codes.numel() else int(codes.max())
    require(largest >> bits == 0, f"{what} have {bits} bits; got {largest}")


def _narrow(format: Format, codes: Tensor) -> dict[str, Tensor]:
    """The planes of codes under 8 bits, made a few strips at a time so that the temporaries stay small."""
    sizes = planes_of(format, tuple(codes.shape[:-2]))
    planes = {
        name: codes.new_empty(size, dtype=dtype)
        for name, (size, dtype) in sizes.items()
        if name in ("codes", "high")
    }
    strips = max(1, _CODES_AT_ONCE // (FRAGMENT_ROWS * format.k))
    for band, *parts in zip(
        codes.split(strips * FRAGMENT_ROWS, -2),
        *(plane.split(strips, -2) for plane in planes.values()),
        strict=True,
    ):
        words = orders.scatter(format.code, orders.to_lanes(band if format.bits <= 4 else band & 15, 4))
        parts[0].copy_(orders.fold(words, 0, 2) if format.bits < 4 else words)
        if format.bits == 3:
            parts[1].copy_(orders.fold(words, 2, 1))
        elif format.bits > 4:
            parts[1].copy_(orders.to_lanes(band >> 4, format.bits - 4))
    return planes


def _pooled(format: Format, codes: Tensor) -> dict[str, Tensor]:
    """The planes of codes that differ in width."""
    held = blank(format, codes.shape[:-2], codes.device).planes
    low, pool = held["codes"], iter(held["high"])
    matrices = zip(codes.reshape(-1, format.n, format.k), low.view(-1, *low.shape[-2:]), strict=True)
    for width, (matrix, target) in zip(format.widths, matrices, strict=True):
        _require_bits(f"codes of width {width}", matrix, width)
        nibbles = [orders.to_lanes(matrix >> first & 15, 4) for first in range(0, width, 4)]
        target.copy_(orders.fold(nibbles[0], 0, 2))
        for bit in range(2, width):
            next(pool).copy_(orders.fold(nibbles[bit // 4], bit % 4, 1))
    return {"codes": low, "high": held["high"], "spans": _spans(format, low)}


def _spans(format: Format, codes: Tensor) -> Tensor:
    return codes.new_tensor(format.spans()).view(*codes.shape[:-2], 1, 2)


def unpack(packed: Packed) -> Quantized:
    """The inverse of `pack`."""
    if max(packed.format.experts, packed.format.outer_experts) > 1:
        packed = packed[:]  # each expert gets grids of its own
    format, planes = packed.format, packed.planes
    given: dict[str, Any] = {"zeros": format.zero, "table": format.table, "widths": format.widths}
    for name, layout in format.layouts().items():
        given[name] = Grid(layout.unpack(planes[name]), layout.rows, layout.cols)
    if format.order:
        given["order"] = planes["order"][..., 0, :]
    return Quantized(format.code, _plain_codes(format, planes), **given)


def _plain_codes(format: Format, planes: dict[str, Tensor]) -> Tensor:
    def plain(words: Tensor, bits: int = 4) -> Tensor:
        return orders.from_lanes(words, bits, format.n, format.k)

    if format.code_bits == 8:
        return planes["codes"]
    words = planes["codes"] if format.code_bits == 4 else orders.unfold(planes["codes"], 0, 2)
    if format.widths:
        nibbles = [words, *(torch.zeros_like(words) for _ in range(4, max(format.widths), 4))]
        for place, span in enumerate(format.spans()):
            for bit, plane in enumerate(planes["high"][slice(*span)], 2):
                nibbles[bit // 4].view(-1, *words.shape[-2:])[place] |= orders.unfold(plane, bit % 4, 1)
        return plain(words) | plain(nibbles[1]) << 4 if len(nibbles) > 1 else plain(words)
    if format.bits == 3:
        words |= orders.unfold(planes["high"], 2, 1)
    codes = plain(orders.gather(format.code, words))
    return codes | plain(planes["high"], format.bits - 4) << 4 if format.bits > 4 else codes


def stack(pieces: Iterable[Quantized], count: int, device: Any, sharing: tuple[int, int] = (1, 1)) -> Packed:
    """Pack `count` matrices, one at a time, so that they are never all held unpacked.

    `sharing` is `Format.experts` and `outer_experts`: runs of pieces that have the same grids.
    """
    whole, filled = None, 0
    widths: list[int] = []
    pool: list[Tensor] = []  # its size is known only at the end
    for piece in pieces:
        packed = pack(piece.map(lambda tensor: tensor.to(device)))
        narrowest = (2,) * count if piece.widths else ()
        format = replace(packed.format, experts=sharing[0], outer_experts=sharing[1], widths=narrowest)
        if whole is None:
            whole = blank(format, (count,), device)
        if format != whole.format:
            raise ValueError(f"expert {filled} is {format}, unlike {whole.format}")
        require(filled < count, f"expected {count} experts; got more")
        if piece.widths:
            widths += piece.widths
            pool.append(packed.planes.pop("high"))
        for name, plane in packed.planes.items():
            whole.planes[name][filled // format.sharing(name)] = plane
        filled += 1
        del piece, packed  # or they would stay while the next is read
    if whole is None or filled < count:
        raise ValueError(f"expected {count} experts; got {filled}")
    if not widths:
        return whole
    format = replace(whole.format, widths=tuple(widths))
    pooled = {"high": torch.cat(pool), "spans": _spans(format, whole.planes["codes"])}
    return Packed(format, whole.planes | pooled)


def paired(format: Format, own: Tensor | None, other: Tensor | None) -> Format:
    """The format of gate or up, given its plane "order" and the other's. Equal ones gather x once."""
    if own is None or own.is_meta:
        return format
    equal = other is not None and other.device == own.device and torch.equal(own, other)
    return replace(format, order="shared" if equal else "own")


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

"""A few rows times quantised matrices on a CPU, without dequantising the matrices.

With few rows, the time goes into passes over the weights. So the codes are only converted to fp32, in the
order that they are stored in. The rows are permuted to match, and each scale multiplies the sum over its
block of columns rather than every weight. `formats/packed_orders.py` describes the stored order.
"""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.formats.packed import Format, GridLayout, Packed
from fused_moe.formats.packed_orders import FRAGMENT_COLS, FRAGMENT_ROWS, INTEGERS, gather
from fused_moe.reference import workspace

_SUMS_AT_ONCE = 1 << 20

# For a small float at the top of a sign-extended byte: the factor that moves its exponent to an fp16's place,
# the bits to keep, and the factor that corrects for fp16's larger exponent bias.
_FLOATS = {"e4m3": (1 << 7, ~0x407F, 2.0**8), "e2m1": (1 << 5, ~0x71FF, 2.0**14)}


def most_rows(format: Format) -> int:
    """The rows of an expert up to which `blockwise_linear` is faster than dequantising its matrix."""
    return 0 if format.widths else min(32, _columns(format)[1] // (4 if format.bits == 8 else 2))


@functools.lru_cache(maxsize=256)
def _columns(format: Format) -> tuple[int, int]:
    """The columns of a block, which share every scale and offset, and of a step, which one sum covers."""
    cols = [layout.cols for layout in format.layouts().values() if layout.size[1] > 1]
    stored = format.k if format.bits == 8 else format.k + -format.k % FRAGMENT_COLS
    block = math.gcd(stored, *cols)
    return block, block if format.bits == 8 else math.gcd(block, FRAGMENT_COLS)


def blockwise_linear(x: Tensor, banks: Sequence[Packed], experts: list[int]) -> Tensor:
    """fp32 x [experts, rows, K] times those experts' transposed matrices, as [banks, experts, rows, N].

    The banks have one format. They go together because many small steps come before and after the products.
    """
    format, (block, step) = banks[0].format, _columns(banks[0].format)
    most = max(1, _SUMS_AT_ONCE * step // (len(banks) * x.shape[1] * format.n * format.k))
    if len(experts) > most:
        parts = [slice(start, start + most) for start in range(0, len(experts), most)]
        return torch.cat([blockwise_linear(x[part], banks, experts[part]) for part in parts], 1)
    x, count = torch.cat([x] * len(banks)), math.ceil(format.k / block)
    if format.order:
        x = x.gather(-1, _chosen(banks, "order", experts).long().expand(x.shape))
    if format.bits < 8 and format.k % FRAGMENT_COLS:
        x = F.pad(x, (0, -format.k % FRAGMENT_COLS))
    sums = _sums(x.unflatten(-1, (-1, step)), banks, experts)
    sums = sums[:, :count] if block == step else sums.unflatten(1, (count, -1)).sum(2)
    scales, offsets = _scales_and_offsets(banks, experts, count, block)
    y = sums.mul_(scales[:, :, None]).sum(1)
    if offsets is not None:
        y.baddbmm_(x.unflatten(-1, (-1, block))[:, :, :count].sum(-1), offsets, alpha=-1)
    return y.unflatten(0, (len(banks), -1))


def _chosen(banks: Sequence[Packed], plane: str, experts: list[int]) -> Tensor:
    """A copy of these experts' parts of a plane, bank after bank."""
    owners = torch.tensor([expert // banks[0].format.sharing(plane) for expert in experts], device="cpu")
    return torch.cat([bank.planes[plane].index_select(0, owners) for bank in banks])


def _sums(steps: Tensor, banks: Sequence[Packed], experts: list[int]) -> Tensor:
    """[matrices, steps, rows, N]: x [matrices, rows, steps, columns] times the codes, step by step."""
    format, (_, rows, count, step) = banks[0].format, steps.shape
    planes = [[bank.planes[name] for name in ("codes", "high") if name in bank.planes] for bank in banks]
    strip = 1 if format.bits == 8 else FRAGMENT_ROWS  # the rows of a matrix in one row of its plane
    height = planes[0][0].shape[1]
    band = math.ceil(height / math.ceil(height * strip * format.k / workspace.BAND_WEIGHTS))
    decoder = _Decoder(format, band * strip, step)
    steps = steps * decoder.unit
    operands = steps.transpose(1, 2).contiguous() if format.bits == 8 else _in_stored_order(steps)
    sums = steps.new_empty(*operands.shape[:-1], height * strip)
    # `bmm` is slower when its result is not contiguous.
    part = sums if band == height else steps.new_empty(*operands.shape[:-1], band * strip)
    for start in range(0, height, band):
        start = min(start, height - band)  # the last band overlaps the one before, to have the same size
        bands = [[plane[:, start : start + band] for plane in bank] for bank in planes]
        codes = [[plane[expert] for plane in bank] for bank in bands for expert in experts]
        for words, operand, target in zip(codes, operands.unbind(), part.unbind(), strict=True):
            torch.bmm(operand, decoder(*words), out=target)
        if part is not sums:
            sums[..., start * strip : (start + band) * strip] = part
    return sums.view(-1, count, rows, height * strip)[..., : format.n]


def _in_stored_order(steps: Tensor) -> Tensor:
    """x as [matrices, fragments, steps of a fragment * rows, 64], with its columns in their stored order.

    That order interleaves the steps of a fragment, so each step gets a copy of x that is zero outside it.
    """
    matrices, rows, _, step = steps.shape
    columns, in_step = _stored_columns(step)
    fragments = steps.reshape(matrices, rows, -1, FRAGMENT_COLS).transpose(1, 2)
    ordered = fragments.gather(-1, columns.expand(fragments.shape))
    return ordered if step == FRAGMENT_COLS else ordered[:, :, None].where(in_step, 0).flatten(2, 3)


@functools.cache
def _stored_columns(step: int) -> tuple[Tensor, Tensor]:
    """The column of each byte of a fragment's row, and a mask [steps, 1, 64] of the bytes of each step."""
    columns = torch.arange(FRAGMENT_COLS, device="cpu").view(4, 2, 4, 2).permute(2, 0, 3, 1).flatten()
    return columns, columns // step == torch.arange(FRAGMENT_COLS // step, device="cpu")[:, None, None]


class _Decoder:
    """Converts bands of codes to fp32, in the workspace. A result times `unit` is its code's value.

    Each code is first moved to the top bits of an int8. An unsigned one has its top bit flipped, which
    centres it on zero, so that its offset cancels little of a sum. A table's codes are looked up instead.
    """

    def __init__(self, format: Format, rows: int, step: int) -> None:
        self._code, self._bits, self._table = format.code, format.bits, format.table
        self.unit = 1.0 if format.table else 2.0 ** (format.bits - 8)
        if format.bits == 8:
            self._floats = workspace.buffer((rows, format.k), torch.float32)
            self._bytes = workspace.buffer((rows, format.k), torch.int8)
            self._result = self._floats.view(rows, -1, step).permute(1, 2, 0)
        else:
            strips, fragments = rows // FRAGMENT_ROWS, math.ceil(format.k / FRAGMENT_COLS)
            self._floats = workspace.buffer((fragments, strips, 1024), torch.float32)
            self._result = self._floats.view(fragments, rows, FRAGMENT_COLS).mT
            # The bytes keep the stored order of fragments, so that a plane is read from start to end.
            codes = workspace.buffer((strips, fragments, 2, 256 if format.table else 512), torch.int8)
            self._bytes, self._words = codes.flatten(2).transpose(0, 1), codes.view(torch.int32)
            self._halves = (codes if format.table else self._words).unbind(2)  # 8 rows of a fragment each
        if format.code in _FLOATS:
            self.unit = _FLOATS[format.code][2]
        if format.code in _FLOATS or format.table:
            self._wide = workspace.buffer(self._floats.shape, torch.int16)

    def __call__(self, low: Tensor, high: Tensor | None = None) -> Tensor:
        """[steps, their columns, rows] for 8-bit codes, and [fragments, 64, rows] for narrower ones."""
        codes = self._bytes
        if self._bits < 4:
            low, high = _unfolded(low, high), None
        if self._table:
            self._look_up(low)
            return self._result
        if high is not None:
            self._join_planes(low, high)
        elif self._bits <= 4:
            self._split_nibbles(low)
        elif self._code == "uint8":
            torch.bitwise_xor(low.view(torch.int8), _word(-0x80, torch.int8), out=codes)
        else:
            codes = low.view(torch.int8)
        self._floats.copy_(self._small_floats(codes) if self._code in _FLOATS else codes)
        return self._result

    def _split_nibbles(self, words: Tensor) -> None:
        """A stored byte holds one column of two rows: one from each half of the strip."""
        (first, second), bits = self._halves, self._bits
        if self._code == "e2m1":
            second.copy_(gather("e2m1", words).view_as(second))
        else:
            torch.bitwise_xor(words.view_as(second), _every_byte(0x11 << bits - 1), out=second)
        torch.bitwise_left_shift(second, _word(8 - bits), out=first)
        if bits < 4:
            second.bitwise_left_shift_(_word(4 - bits))
        if self._code != "e2m1":  # `_small_floats` has a mask of its own
            self._words.bitwise_and_(_every_byte(0xFF00 >> bits & 0xFF))

    def _join_planes(self, low: Tensor, high: Tensor) -> None:
        """Put each code's bits from the high plane above its nibble."""
        (first, second), extra = self._halves, self._bits - 4
        torch.bitwise_left_shift(low.view_as(first), _word(4 - extra), out=first)
        torch.bitwise_right_shift(low.view_as(first), _word(extra), out=second)
        self._words.bitwise_and_(_every_byte(0xF0 >> extra))
        # Spread the high plane, until each of its bytes goes with one byte of nibbles.
        high = _spread(high ^ _every_byte(0xAA if extra == 2 else 0xFF), *(8, 4)[: 3 - extra]).view_as(first)
        high.bitwise_and_(_word(((1 << 4 * extra) - 1) * 0x10001)).bitwise_or_(high << _word(8 - 2 * extra))
        for half, shift in ((first, 8 - extra), (second, 8 - 2 * extra)):
            half.bitwise_or_((high << _word(shift)).bitwise_and_(_every_byte(0xFF00 >> extra & 0xFF)))

    def _look_up(self, words: Tensor) -> None:
        """Torch looks up one index at a time, so make each index hold four codes of a row."""
        first, second = self._halves
        pairs = words.contiguous().view(torch.int16).view_as(first)  # a byte for each half of the strip
        first.copy_(pairs)
        second.copy_(pairs >> _word(8, torch.int16))
        places = self._wide.view(torch.int64).copy_(self._bytes.view(torch.uint16))
        table = _by_fours(self._table).expand(*places.shape[:-1], -1)
        torch.gather(table, -1, places, out=self._floats.view(table.dtype))

    def _small_floats(self, codes: Tensor) -> Tensor:
        """A small float's bits, moved to their places in an fp16, are its value times a power of two."""
        factor, mask, _ = _FLOATS[self._code]
        wide = self._wide.copy_(codes)
        if self._code == "e4m3" and (int(codes.amax()) == 127 or int(codes.view(torch.uint8).amax()) == 255):
            return codes.view(torch.float8_e4m3fn).float() / self.unit  # much slower, but it keeps these NaNs
        wide.mul_(_word(factor, torch.int16)).bitwise_and_(_word(mask, torch.int16))
        return wide.view(torch.float16)


@functools.lru_cache(maxsize=8)
def _by_fours(table: tuple[float, ...]) -> Tensor:
    """For any 16 bits, the fp32 values of their four codes in the order of x, as one 16-byte element."""
    codes = torch.arange(1 << 16, device="cpu")[:, None] >> torch.tensor([0, 8, 4, 12], device="cpu")
    values = torch.tensor(table, dtype=torch.float32, device="cpu")
    return values[codes % len(table)].view(torch.complex128).flatten()


def _unfolded(low: Tensor, high: Tensor | None) -> Tensor:
    """The planes of 2-bit or 3-bit codes as words of nibbles. Any bits above a code are undefined."""
    if high is None:
        return _spread(low, 2)
    third = _spread(high, 2, 1).bitwise_and_(_every_byte(0x11))
    return _spread(low, 2).bitwise_and_(_every_byte(0x33)).add_(third, alpha=4)


def _spread(words: Tensor, *shifts: int) -> Tensor:
    """For each shift, follow every word by itself shifted right. So many of its top bits are lost."""
    for shift in shifts:
        wide = words.contiguous().view(torch.uint32).to(torch.int64)
        words = wide.bitwise_or_(wide << _word(32 - shift, torch.int64)).view(torch.int32)
    return words


@functools.cache
def _word(value: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """An integer operand. Torch would convert a Python number again on every call."""
    return torch.tensor(value, dtype=dtype, device="cpu")


@functools.cache
def _every_byte(byte: int) -> Tensor:
    return _word(int.from_bytes(bytes([byte] * 4), signed=True))


def _scales_and_offsets(
    banks: Sequence[Packed], experts: list[int], count: int, block: int
) -> tuple[Tensor, Tensor | None]:
    """Each [matrices, blocks, N], such that a weight is its centred code times the scale, less the offset."""
    format, grids = banks[0].format, {}
    for name, layout in format.layouts().items():
        grid = _transposed(_chosen(banks, name, experts), layout, format.n)
        if (repeats := count if layout.size[1] == 1 else layout.cols // block) > 1:
            grid = grid.repeat_interleave(repeats, 1)
        grids[name] = grid[:, :count]
    for name in ("scales", "mins"):
        if f"outer_{name}" in grids:
            grids[name] *= grids[f"outer_{name}"]
    scales, offsets = grids["scales"], grids.get("mins")
    centre = 1 << format.bits - 1 if format.code.startswith("uint") else 0
    if "zeros" in grids:
        zeros = grids["zeros"].sub_(centre).mul_(scales)
        return scales, zeros if offsets is None else offsets.add_(zeros)
    if zero := format.zero - centre:
        return scales, scales * zero if offsets is None else offsets.add_(scales, alpha=zero)
    return scales, offsets


def _transposed(plane: Tensor, layout: GridLayout, n: int) -> Tensor:
    """A copy of a grid's plane as fp32 [experts, blocks of columns, N]."""
    if not layout.groups:
        grid = layout.unpack(plane).mT.float()
        return (grid if layout.rows == 1 else grid.repeat_interleave(layout.rows, -1)[..., :n]).contiguous()
    experts, strips = plane.shape[:2]
    values = plane.view(layout.container).to(INTEGERS[layout.dtype.itemsize]).view(layout.dtype).float()
    values = values.view(experts, strips, -1, 8, layout.groups, 2).permute(5, 0, 2, 4, 1, 3)
    grid = values.new_empty(*values.shape[1:-1], 2, 8)
    for half, source in enumerate(values):  # one copy for both halves would run in much shorter loops
        grid[..., half, :] = source
    return grid.view(experts, -1, strips * FRAGMENT_ROWS)[..., :n]

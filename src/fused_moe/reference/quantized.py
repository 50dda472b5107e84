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
    return min(32, _columns(format)[1] // (4 if format.code_bits == 8 else 2))


@functools.lru_cache(maxsize=256)
def _columns(format: Format) -> tuple[int, int]:
    """The columns of a block, which share every scale and offset, and of a step, which one sum covers."""
    cols = [layout.cols for layout in format.layouts().values() if layout.size[1] > 1]
    stored = format.k if format.code_bits == 8 else format.k + -format.k % FRAGMENT_COLS
    block = math.gcd(stored, *cols)
    return block, block if format.code_bits == 8 else math.gcd(block, FRAGMENT_COLS)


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
    if format.code_bits < 8 and format.k % FRAGMENT_COLS:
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
    matrices = [planes for bank in banks for planes in _code_planes(bank, experts)]
    strip = 1 if format.code_bits == 8 else FRAGMENT_ROWS  # the rows of a matrix in one row of its plane
    height = len(matrices[0][0])
    band = math.ceil(height / math.ceil(height * strip * format.k / workspace.BAND_WEIGHTS))
    decoder = _Decoder(format, band * strip, step)
    steps = steps * decoder.unit
    operands = _in_stored_order(steps, format.code_bits)
    sums = steps.new_empty(*operands.shape[:-1], height * strip)
    # `bmm` is slower when its result is not contiguous.
    part = sums if band == height else steps.new_empty(*operands.shape[:-1], band * strip)
    for start in range(0, height, band):
        start = min(start, height - band)  # the last band overlaps the one before, to have the same size
        for planes, operand, target in zip(matrices, operands.unbind(), part.unbind(), strict=True):
            torch.bmm(operand, decoder(*(plane[start : start + band] for plane in planes)), out=target)
        if part is not sums:
            sums[..., start * strip : (start + band) * strip] = part
    return sums.view(-1, count, rows, height * strip)[..., : format.n]


def _code_planes(bank: Packed, experts: list[int]) -> list[list[Tensor]]:
    """For each expert, the planes that hold its codes, from their lowest bits."""
    codes, high = bank.planes["codes"], bank.planes.get("high")
    if high is None:
        return [[codes[expert]] for expert in experts]
    if spans := bank.format.spans():
        return [[codes[expert], *high[slice(*spans[expert])]] for expert in experts]
    return [[codes[expert], high[expert]] for expert in experts]


def _in_stored_order(steps: Tensor, code_bits: int) -> Tensor:
    """x as [matrices, fragments, steps of a fragment * rows, 64], with its columns in their stored order.

    That order interleaves the steps of a fragment, so each step gets a copy of x that is zero outside it.
    """
    if code_bits == 8:  # these are stored row by row
        return steps.transpose(1, 2).contiguous()
    matrices, rows, _, step = steps.shape
    columns, in_step = _stored_columns(step, code_bits == 2)
    fragments = steps.reshape(matrices, rows, -1, FRAGMENT_COLS).transpose(1, 2)
    ordered = fragments.gather(-1, columns.expand(fragments.shape))
    return ordered if step == FRAGMENT_COLS else ordered[:, :, None].where(in_step, 0).flatten(2, 3)


@functools.cache
def _stored_columns(step: int, folded: bool) -> tuple[Tensor, Tensor]:
    """The column of each byte of a fragment's row, and a mask [steps, 1, 64] of the bytes of each step."""
    columns = torch.arange(FRAGMENT_COLS, device="cpu").view(2, 2, 2, 4, 2)  # word, 16 columns, a, t, e
    columns = columns.permute(*((0, 3) if folded else (3, 0)), 1, 4, 2).flatten()
    return columns, columns // step == torch.arange(FRAGMENT_COLS // step, device="cpu")[:, None, None]


class _Decoder:
    """Converts bands of codes to fp32, in the workspace. A result times `unit` is its code's value.

    Each code is first moved to the top bits of an int8. An unsigned one has its top bit flipped, which
    centres it on zero, so that its offset cancels little of a sum. A table's codes are looked up instead.
    """

    def __init__(self, format: Format, rows: int, step: int) -> None:
        self._code, self._bits, self._table = format.code, format.bits, format.table
        self._pooled = bool(format.widths)
        self.unit = 1.0 if format.table or format.widths else 2.0 ** (format.bits - 8)
        if format.code_bits == 8:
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

    def __call__(self, low: Tensor, *high: Tensor) -> Tensor:
        """[steps, their columns, rows] for 8-bit codes, and [fragments, 64, rows] for narrower ones."""
        codes = self._bytes
        if self._bits < 4 and not self._pooled:
            low, high = _unfolded(low, high, self._bits), ()
        if self._table:
            self._look_up(low)
            return self._result
        if self._pooled:
            self._join_pool(low, high)
        elif high:
            self._join_planes(low, *high)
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

    def _join_pool(self, folded: Tensor, planes: Sequence[Tensor]) -> None:
        """The codes of an expert with these planes of a pool, centred for its own width."""
        (first, second), lower = self._halves, _every_byte(0x0F)
        low = _unfolded(folded, planes[:2], 4)
        torch.bitwise_and(low.view_as(first), lower, out=first)
        torch.bitwise_right_shift(low.view_as(first), _word(4), out=second).bitwise_and_(lower)
        for bit, plane in enumerate(planes[2:]):
            ones = _unfolded_bit(plane).view_as(first)
            first.add_(ones & lower, alpha=16 << bit)
            second.add_(ones.bitwise_and_(_every_byte(0xF0)), alpha=1 << bit)
        self._words.view(torch.uint8).sub_(_word(2 << len(planes), torch.uint8))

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


def _unfolded(low: Tensor, planes: Sequence[Tensor], bits: int) -> Tensor:
    """Two folded bits, and one from each further plane, as nibbles. Any above `bits` are undefined."""
    words = _spread(low, 2)
    if bits > 2:
        words.bitwise_and_(_every_byte(0x33))
    for bit, plane in enumerate(planes, 2):
        words.add_(_unfolded_bit(plane), alpha=1 << bit)
    return words


def _unfolded_bit(plane: Tensor) -> Tensor:
    """A plane of one bit as nibbles of 0 or 1. A row's four words move as one element, which is quicker."""
    rows = [words.contiguous().flatten().view(torch.complex128) for words in (plane, plane >> _word(2))]
    words = torch.stack(rows, -1).view(torch.int32).view(len(plane), -1)
    return _spread(words, 1).bitwise_and_(_every_byte(0x11))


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
    if format.widths:
        centres = [1 << format.widths[expert] - 1 for expert in experts] * len(banks)
        grids["zeros"] = grids.get("zeros", format.zero) - scales.new_tensor(centres)[:, None, None]
    elif "zeros" in grids:
        grids["zeros"].sub_(centre)
    if "zeros" in grids:
        zeros = grids["zeros"] * scales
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

"""A few rows times quantised matrices on a CPU, without dequantising the matrices.

With few rows, the time goes into passes over the weights. So the codes are only converted to fp32, in the
order that they are stored in. The rows are permuted to match, and each scale multiplies the sum over its
block of columns rather than every weight. `formats/packed_orders.py` describes the stored order.
"""

import functools
import math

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
    if format.code_bits == 2 or format.table or format.order:
        return 0
    return min(32, _block_columns(format) // (4 if format.bits == 8 else 2))


@functools.lru_cache(maxsize=256)
def _block_columns(format: Format) -> int:
    """The longest run of columns that shares every scale and offset, and that one sum can cover."""
    cols = [layout.cols for layout in format.layouts().values() if layout.size[1] > 1]
    return math.gcd(format.k if format.bits == 8 else FRAGMENT_COLS, *cols)


def blockwise_linear(x: Tensor, matrices: Packed, experts: list[int]) -> Tensor:
    """fp32 x [experts, rows, K] times those experts' transposed matrices, as [experts, rows, N]."""
    format, step = matrices.format, _block_columns(matrices.format)
    most = max(1, _SUMS_AT_ONCE * step // (x.shape[1] * format.n * format.k))
    if len(experts) > most:
        parts = [slice(start, start + most) for start in range(0, len(experts), most)]
        return torch.cat([blockwise_linear(x[part], matrices, experts[part]) for part in parts])
    if format.bits < 8 and format.k % FRAGMENT_COLS:
        x = F.pad(x, (0, -format.k % FRAGMENT_COLS))
    blocks, count = x.unflatten(-1, (-1, step)), math.ceil(format.k / step)
    sums = _sums(blocks, matrices, experts)[:, :count]
    scales, offsets = _scales_and_offsets(matrices, experts, count, step)
    y = sums.mul_(scales[:, :, None]).sum(1)
    return y if offsets is None else y.baddbmm_(blocks[:, :, :count].sum(-1), offsets, alpha=-1)


def _sums(blocks: Tensor, matrices: Packed, experts: list[int]) -> Tensor:
    """[experts, blocks, rows, N]: x [experts, rows, blocks, columns] times the codes, block by block."""
    format, (_, rows, count, step) = matrices.format, blocks.shape
    planes = [matrices.planes[name] for name in ("codes", "high") if name in matrices.planes]
    height, strip = (
        planes[0].shape[1],
        1 if format.bits == 8 else FRAGMENT_ROWS,
    )  # a plane's row holds a strip
    band = math.ceil(height / math.ceil(height * strip * format.k / workspace.BAND_WEIGHTS))
    decoder = _Decoder(format, band * strip, step)
    blocks = blocks * decoder.unit
    operands = blocks.transpose(1, 2).contiguous() if format.bits == 8 else _in_stored_order(blocks)
    sums = blocks.new_empty(*operands.shape[:-1], height * strip)
    # `bmm` is slower when its result is not contiguous.
    part = sums if band == height else blocks.new_empty(*operands.shape[:-1], band * strip)
    for start in range(0, height, band):
        start = min(start, height - band)  # the last band overlaps the one before, to have the same size
        bands = [plane[:, start : start + band] for plane in planes]
        for expert, operand, target in zip(experts, operands.unbind(), part.unbind(), strict=True):
            torch.bmm(operand, decoder(*[each[expert] for each in bands]), out=target)
        if part is not sums:
            sums[..., start * strip : (start + band) * strip] = part
    return sums.view(len(experts), count, rows, -1)[..., : format.n]


def _in_stored_order(blocks: Tensor) -> Tensor:
    """x as [experts, fragments, blocks of a fragment * rows, 64], with its columns in their stored order.

    That order interleaves the blocks of a fragment, so each block gets a copy of x that is zero outside it.
    """
    columns, in_block = _stored_columns(blocks.shape[-1])
    fragments = blocks.view(*blocks.shape[:2], -1, 1, FRAGMENT_COLS).permute(0, 2, 3, 1, 4)
    return fragments[..., columns].where(in_block, 0).flatten(2, 3).contiguous()


@functools.cache
def _stored_columns(step: int) -> tuple[Tensor, Tensor]:
    """The column of each byte of a fragment's row, and a mask [blocks, 1, 64] of the bytes of each block."""
    columns = torch.arange(FRAGMENT_COLS, device="cpu").view(4, 2, 4, 2).permute(2, 0, 3, 1).flatten()
    return columns, columns // step == torch.arange(FRAGMENT_COLS // step, device="cpu")[:, None, None]


class _Decoder:
    """Converts bands of codes to fp32, in the workspace. A result times `unit` is its code's value.

    Each code is first moved to the top bits of an int8. An unsigned one has its top bit flipped, which
    centres it on zero, so that its offset cancels little of a sum.
    """

    def __init__(self, format: Format, rows: int, step: int) -> None:
        self._code, self._bits = format.code, format.bits
        self.unit = _FLOATS[format.code][2] if format.code in _FLOATS else 2.0 ** (format.bits - 8)
        size = (
            (rows, format.k)
            if format.bits == 8
            else (math.ceil(format.k / FRAGMENT_COLS), rows, FRAGMENT_COLS)
        )
        self._bytes = workspace.buffer(size, torch.int8)
        self._wide = workspace.buffer(size if format.code in _FLOATS else (0,), torch.int16)
        self._floats = workspace.buffer(size, torch.float32)
        if format.bits == 8:
            self._result = self._floats.view(rows, -1, step).permute(1, 2, 0)
        else:
            self._result = self._floats.mT
            # The words of each half of a strip, as [strips, fragments, 128] like the stored ones.
            self._halves = self._bytes.view(torch.int32).view(size[0], -1, 2, 128).transpose(0, 1).unbind(2)

    def __call__(self, low: Tensor, high: Tensor | None = None) -> Tensor:
        """[blocks, their columns, rows] for 8-bit codes, and [fragments, 64, rows] for narrower ones."""
        codes = self._bytes
        if high is not None:
            self._join_planes(low, high)
        elif self._bits == 4:
            self._split_nibbles(low)
        elif self._code == "uint8":
            torch.bitwise_xor(low.view(torch.int8), -0x80, out=codes)
        else:
            codes = low.view(torch.int8)
        self._floats.copy_(self._small_floats(codes) if self._code in _FLOATS else codes)
        return self._result

    def _split_nibbles(self, low: Tensor) -> None:
        """A stored byte holds one column of two rows: one from each half of the strip."""
        first, second = self._halves
        words = (gather("e2m1", low) if self._code == "e2m1" else low ^ _every_byte(0x88)).view(first.shape)
        torch.bitwise_and(words, _every_byte(0xF0), out=second)
        torch.bitwise_and(words.bitwise_left_shift_(_word(4)), _every_byte(0xF0), out=first)

    def _join_planes(self, low: Tensor, high: Tensor) -> None:
        """Put each code's bits from the high plane above its nibble."""
        extra, size = self._bits - 4, self._halves[0].shape
        high = _beside_nibbles(high ^ _every_byte(0xAA if extra == 2 else 0xFF), extra).view(size)
        for half, target in enumerate(self._halves):
            nibbles = (low >> _word(extra) if half else low << _word(4 - extra)).view(size)
            nibbles &= _every_byte(0xF0 >> extra)
            top = high << _word(8 - extra - extra * half)
            top &= _every_byte(0xFF00 >> extra & 0xFF)
            torch.bitwise_or(nibbles, top, out=target)

    def _small_floats(self, codes: Tensor) -> Tensor:
        """A small float's bits, moved to their places in an fp16, are its value times a power of two."""
        factor, mask, _ = _FLOATS[self._code]
        wide = self._wide.copy_(codes)
        if self._code == "e4m3" and _has_nan(codes):
            return codes.view(torch.float8_e4m3fn).float() / self.unit  # much slower, but it keeps the NaN
        return wide.mul_(factor).bitwise_and_(mask).view(torch.float16)


def _has_nan(e4m3: Tensor) -> bool:
    return int(e4m3.amax()) == 0x7F or int(e4m3.view(torch.uint8).amax()) == 0xFF


def _beside_nibbles(words: Tensor, bits: int) -> Tensor:
    """A high plane of 1 or 2 `bits` a code, spread so that each byte goes with one byte of nibbles."""
    for width in (8, 4)[: 3 - bits]:  # each round moves the upper fields of a word to a word of their own
        wide = words.contiguous().view(torch.uint32).to(torch.int64)
        words = wide.bitwise_or_(wide << 32 - width).view(torch.int32)
        words &= _word(((1 << width) - 1) * 0x10001)
    return words.bitwise_or_(words << _word(8 - 2 * bits))


@functools.cache
def _word(value: int) -> Tensor:
    """An int32 operand. Torch would convert a Python number again on every call."""
    return torch.tensor(value, dtype=torch.int32, device="cpu")


@functools.cache
def _every_byte(byte: int) -> Tensor:
    return _word(int.from_bytes(bytes([byte] * 4), signed=True))


def _scales_and_offsets(
    matrices: Packed, experts: list[int], count: int, step: int
) -> tuple[Tensor, Tensor | None]:
    """Each [experts, blocks, N], such that a weight is its centred code times the scale, less the offset."""
    format, grids = matrices.format, {}
    for name, layout in format.layouts().items():
        owners = torch.tensor([expert // format.sharing(name) for expert in experts], device="cpu")
        grid = _transposed(matrices.planes[name].index_select(0, owners), layout, format.n)
        if (repeats := count if layout.size[1] == 1 else layout.cols // step) > 1:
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

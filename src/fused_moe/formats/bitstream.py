"""Rows of codes as little-endian streams of bits, padded to a whole number of eight codes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.checks import require, require_count

_WORDS_AT_ONCE, _BYTES_AT_ONCE = 1 << 16, 1 << 21  # so that a large matrix has small temporaries


def squeeze(codes: Tensor, bits: int) -> Tensor:
    """From one code a byte to `bits` bytes for every eight codes."""
    if bits == 8:
        return codes
    return _respaced(F.pad(codes, (0, -codes.shape[-1] % 8)) if codes.shape[-1] % 8 else codes, 8, bits)


def widen(stream: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `squeeze`, for rows of `count` codes."""
    require_count("the number of columns", count)
    size = count if bits == 8 else -(-count // 8) * bits
    fits = stream.dtype == torch.uint8 and stream.shape[-1:] == (size,)
    require(fits, f"{count} codes of {bits} bits take {size} bytes; got {stream.dtype} {list(stream.shape)}")
    if bits == 8:
        return stream
    if stream.is_meta:  # where only the shape is wanted, and ops are slow to start
        return stream.new_empty(*stream.shape[:-1], count)
    return _respaced(stream, bits, 8)[..., :count]


def fields_of(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row of any integer type, however the rows are padded."""
    if bits == 4:
        return _nibbles(packed)[:, :count]
    stream = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return stream[:, :count]
    return widen(F.pad(stream, (0, -(-count // 8) * bits - stream.shape[1])), bits, count)


def _nibbles(packed: Tensor) -> Tensor:
    pairs = packed.new_empty(len(packed), packed[0].nbytes, dtype=torch.int16)
    rows = max(1, _BYTES_AT_ONCE // packed[0].nbytes)
    for some, source in zip(pairs.split(rows), packed.split(rows), strict=True):
        some.view(-1).copy_(source.contiguous().flatten().view(torch.uint8))
        some.bitwise_or_(some << 4).bitwise_and_(0x0F0F)
    return pairs.view(torch.uint8)


def _respaced(rows: Tensor, old: int, new: int) -> Tensor:
    """Each `old` bytes hold eight codes, `old` bits apart. Large temporaries would take most of the time."""
    groups = rows.reshape(-1, old)
    result = groups.new_empty(len(groups), new)
    for source, target in zip(groups.split(_WORDS_AT_ONCE), result.split(_WORDS_AT_ONCE), strict=True):
        words = F.pad(source, (0, 8 - old)).contiguous().view(torch.int64)
        moved = torch.zeros_like(words)
        for place in range(8):
            moved |= (words >> old * place & (1 << min(old, new)) - 1) << new * place
        target.copy_(moved.view(torch.uint8)[:, :new])
    return result.view(*rows.shape[:-1], rows.shape[-1] // old * new)

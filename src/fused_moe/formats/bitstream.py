"""Rows of codes as little-endian streams of bits, padded to a whole number of eight codes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.options import require, require_count


def squeeze(codes: Tensor, bits: int) -> Tensor:
    """From one code a byte to `bits` bytes for every eight codes."""
    if bits == 8:
        return codes
    words = F.pad(codes, (0, -codes.shape[-1] % 8)).contiguous().view(torch.int64)
    packed = torch.zeros_like(words)
    for place in range(8):
        packed |= (words >> 8 * place & 255) << bits * place
    return packed[..., None].view(torch.uint8)[..., :bits].flatten(-2)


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
    packed = F.pad(stream.unflatten(-1, (-1, bits)), (0, 8 - bits)).flatten(-2).view(torch.int64)
    words = torch.zeros_like(packed)
    for place in range(8):
        words |= (packed >> bits * place & (1 << bits) - 1) << 8 * place
    return words.view(torch.uint8)[..., :count]

"""bitsandbytes' NF4 and FP4: nibbles that index a stored table, in blocks of the flattened tensor."""

import math

import msgspec
import torch
from torch import Tensor

from fused_moe.checkpoints.safetensors.parts import Parts
from fused_moe.checkpoints.safetensors.schemes import Scheme
from fused_moe.checkpoints.settings import Count
from fused_moe.checks import blaming, require
from fused_moe.core.spec import FLOATS
from fused_moe.formats.plain import Grid, Quantized, check_table

_BYTE = (torch.uint8,)
_MAX_STATE = 4096  # bytes; a real one has about 200


class _State(msgspec.Struct):
    blocksize: Count
    shape: list[int]
    nested_blocksize: Count | None = None  # under double quantisation, of the scales' own blocks
    nested_offset: float = 0.0


def bitsandbytes(parts: Parts, scheme: Scheme) -> Quantized:
    """The state that is stored with the matrix decides, as in bitsandbytes, and not the config."""
    n, k, state = parts.n, parts.k, _state(parts)
    total, first = parts.count * n * k, parts.index * n * k
    stored = parts.flat("codes", (*_BYTE, *FLOATS), -(-total // 2))  # for FSDP, the bytes pose as floats
    pairs = stored.view(torch.uint8)[first // 2 : -(-(first + n * k) // 2)].to(parts.device)
    codes = torch.stack((pairs >> 4, pairs & 15), -1).flatten()[first % 2 :][: n * k].view(n, k)
    # Where blocks run on into the next row, each of their pieces gets a copy of the scale.
    cols = math.gcd(k, state.blocksize)
    blocks = torch.arange(first, first + n * k, cols, device="cpu") // state.blocksize
    scales = _scales(parts, state, blocks, -(-total // state.blocksize)).view(n, -1).to(parts.device)
    table = tuple(parts.flat("table", (torch.float32,), 4 * 16).tolist())
    with blaming(parts.names["table"]):
        check_table("lut4", table)
    return Quantized("lut4", codes, Grid(scales, 1, cols), table=table)


def _state(parts: Parts) -> _State:
    text, name = parts.flat("state", _BYTE), parts.names["state"]
    require(len(text) <= _MAX_STATE, f"{name} has {len(text):,} bytes, and the limit is {_MAX_STATE:,}")
    try:
        state = msgspec.json.decode(text.numpy().tobytes(), type=_State)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is no state of bitsandbytes: {error}") from None
    require(not parts.transposed, f"{name} quantises a transposed matrix, which is not supported")
    expected = [parts.count] * (parts.count > 1) + [parts.n, parts.k]
    fits = state.shape in (expected, [parts.count, parts.n, parts.k])
    require(fits, f"{name} gives the shape {state.shape}, but the config makes it {expected}")
    return state


def _scales(parts: Parts, state: _State, blocks: Tensor, count: int) -> Tensor:
    """Those of these blocks, of `count` in all, in fp32."""
    if state.nested_blocksize is None:
        return parts.flat("scales", (torch.float32,), 4 * count)[blocks]
    codes, table = parts.flat("scales", _BYTE, count), parts.flat("nested_table", (torch.float32,), 4 * 256)
    outer = parts.flat("nested_scales", (torch.float32,), 4 * -(-count // state.nested_blocksize))
    return table[codes[blocks].int()] * outer[blocks // state.nested_blocksize] + state.nested_offset

"""One function per way of storing a quantised matrix in safetensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fused_moe.checkpoints.safetensors.parts import Parts
from fused_moe.checkpoints.safetensors.schemes import Scheme
from fused_moe.checks import require
from fused_moe.core.spec import FLOATS, INTEGERS
from fused_moe.formats.plain import BITS, Grid, Quantized

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_WORD, _BYTE, _SIGNED = (torch.int32,), (torch.uint8,), (torch.int8,)
_EXPONENTS = (_E8M0, torch.uint8)
_BYTES_AT_ONCE = 1 << 21  # so that a large matrix has small temporaries
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the field that holds each of a word's eight rows


def decode(parts: Parts, scheme: Scheme) -> Quantized:
    name = parts.names["codes"]
    require(scheme.encoding in ENCODINGS, f"{name} is quantised as {scheme.encoding}, which is not supported")
    matrix = ENCODINGS[scheme.encoding](parts, scheme)
    if "groups" in parts.names:
        groups = parts.read("groups", INTEGERS, parts.k)
        # compressed-tensors writes -1 where it has not reordered.
        in_order = (groups == torch.arange(parts.k, device="cpu") // matrix.scales.cols) | (groups == -1)
        cause = "reorders the columns (act-order), which is not supported"
        require(in_order.all(), f"{parts.names['groups']} {cause}; use a checkpoint with desc_act=False")
    if "bias" in parts.names:  # AutoGPTQ gives every matrix one, of zeros
        unused = not parts.read("bias", FLOATS, parts.n).any()
        require(unused, f"{parts.names['bias']} is not zero, and this family has no place for it")
    parts.finish()
    return matrix


def _bytes(parts: Parts, scheme: Scheme) -> Quantized:
    """FP8 or INT8, a weight to a byte."""
    floats = scheme.code == "e4m3"
    codes = parts.take("codes", (_E4M3,) if floats else _SIGNED, parts.n, parts.k).view(torch.uint8)
    scales = _scales(parts, scheme, (*FLOATS, *_EXPONENTS) if floats else FLOATS)
    if not scheme.symmetric:
        zeros = parts.take("zeros", _SIGNED, *scales.values.shape).view(torch.uint8)
        return Quantized(scheme.code, codes ^ 128, scales, replace(scales, values=zeros ^ 128))
    _skip_zeros(parts, scales)
    return Quantized(scheme.code, codes, scales)


def _words(parts: Parts, scheme: Scheme) -> Quantized:
    """compressed-tensors' integers: codes packed along K, and zeros along N."""
    bits, n, k = BITS[scheme.code], parts.n, parts.k
    codes = _along_columns(parts.take("codes", _WORD, n, _word_count(k, bits)), bits, k)
    scales = _scales(parts, scheme, FLOATS)
    if scheme.symmetric:
        _skip_zeros(parts, scales)
        return _integers(scheme, codes, scales)
    rows, cols = scales.values.shape
    if parts.dtype("zeros") == torch.int8:  # one for the whole matrix, or from an early release
        zeros = parts.take("zeros", _SIGNED, rows, cols).view(torch.uint8) + (1 << bits - 1)
    else:
        zeros = _along_rows(parts.take("zeros", _WORD, _word_count(rows, bits), cols), bits, rows)
    return _integers(scheme, codes, scales, zeros)


def _gptq(parts: Parts, scheme: Scheme) -> Quantized:
    """As compressed-tensors, but transposed. The first version stores each zero less one, and wraps round."""
    bits, n, k = BITS[scheme.code], parts.n, parts.k
    parts.transposed = True
    codes = _along_columns(parts.take("codes", _WORD, n, _word_count(k, bits)), bits, k)
    scales = _scales(parts, scheme, FLOATS)
    zeros = _along_rows(parts.read("zeros", _WORD, _word_count(n, bits), scales.values.shape[1]), bits, n)
    if scheme.encoding == "gptq":
        zeros = (zeros + 1) & (1 << bits) - 1
    if not scheme.symmetric:
        return _integers(scheme, codes, scales, zeros.to(parts.device))
    centred = (zeros == 1 << bits - 1).all()
    require(centred, f"{parts.names['zeros']} is off centre, but the config says sym and {scheme.encoding}")
    return _integers(scheme, codes, scales)


def _awq(parts: Parts, scheme: Scheme) -> Quantized:
    """Transposed, with codes and zeros both packed along N."""

    def unpacked(part: str, cols: int) -> Tensor:
        return _along_rows(parts.take(part, _WORD, _word_count(parts.n, 4), cols), 4, parts.n, _AWQ_ORDER)

    parts.transposed = True
    codes, scales = unpacked("codes", parts.k), _scales(parts, scheme, FLOATS)
    return _integers(scheme, codes, scales, unpacked("zeros", scales.values.shape[1]))


def _mxfp4(parts: Parts, scheme: Scheme) -> Quantized:
    return Quantized("e2m1", _nibbles(parts), _scales(parts, scheme, _EXPONENTS))


def _gpt_oss(parts: Parts, scheme: Scheme) -> Quantized:
    """MXFP4 with an axis for its blocks. Unlike that family's 16-bit tensors, it is not transposed."""
    parts.transposed = False
    blocks = parts.take("codes", _BYTE, parts.n, -(-parts.k // 32), 16)
    return Quantized(
        "e2m1", _along_columns(blocks.flatten(1), 4, parts.k), _scales(parts, scheme, _EXPONENTS)
    )


def _nvfp4(parts: Parts, scheme: Scheme) -> Quantized:
    """ModelOpt multiplies by the whole matrix's scale, and compressed-tensors divides by it."""
    codes, scales = _nibbles(parts), _scales(parts, scheme, (_E4M3,))
    part = "divisor" if "divisor" in parts.names else "multiplier"
    outer = parts.take(part, FLOATS, 1, 1).float()
    whole = Grid(1 / outer if part == "divisor" else outer, parts.n, parts.k)
    return Quantized("e2m1", codes, scales, outer_scales=whole)


ENCODINGS: dict[str, Callable[[Parts, Scheme], Quantized]] = {
    "bytes": _bytes,
    "words": _words,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq_gemm": _awq,
    "mxfp4": _mxfp4,
    "gpt_oss": _gpt_oss,
    "nvfp4": _nvfp4,
}


def _scales(parts: Parts, scheme: Scheme, dtypes: Sequence[torch.dtype]) -> Grid:
    rows, cols = scheme.rows or parts.n, scheme.cols or parts.k
    values = parts.take("scales", dtypes, -(-parts.n // rows), -(-parts.k // cols))
    return Grid(values.view(_E8M0) if values.dtype == torch.uint8 else values, rows, cols)


def _skip_zeros(parts: Parts, scales: Grid) -> None:
    """Early releases of compressed-tensors write the zeros of a symmetric matrix too."""
    if "zeros" in parts.names:
        zeros = parts.read("zeros", (torch.int8, _E4M3), *scales.values.shape)
        require(not zeros.float().any(), f"{parts.names['zeros']} is not zero, but the config says symmetric")


def _integers(scheme: Scheme, codes: Tensor, scales: Grid, zeros: Tensor | None = None) -> Quantized:
    """From unsigned codes, which lie around the middle of their range unless there are `zeros`."""
    if zeros is not None:
        return Quantized(scheme.code, codes, scales, replace(scales, values=zeros))
    return (
        Quantized("int8", codes ^ 128, scales)
        if scheme.code == "int8"
        else Quantized("uint4", codes, scales, 8)
    )


def _nibbles(parts: Parts) -> Tensor:
    return _along_columns(parts.take("codes", _BYTE, parts.n, -(-parts.k // 2)), 4, parts.k)


def _word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def _along_columns(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, low bits first, a byte each."""
    if bits == 8:
        return packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)[:, :count]
    pairs = packed.new_empty(len(packed), packed[0].nbytes, dtype=torch.int16)
    rows = max(1, _BYTES_AT_ONCE // packed[0].nbytes)
    for some, source in zip(pairs.split(rows), packed.split(rows), strict=True):
        some.view(-1).copy_(source.contiguous().flatten().view(torch.uint8))
        some.bitwise_or_(some << 4).bitwise_and_(0x0F0F)
    return pairs.view(torch.uint8)[:, :count]


def _along_rows(words: Tensor, bits: int, count: int, order: Sequence[int] = range(8)) -> Tensor:
    """The first `count` fields of each column, a byte each."""
    words = words.contiguous()
    fields = words.new_empty(len(words), 32 // bits, words.shape[1], dtype=torch.uint8)
    for row, place in enumerate(order[: 32 // bits]):
        fields[:, row] = words >> bits * place
    return fields.bitwise_and_((1 << bits) - 1).flatten(0, 1)[:count]

"""One function per way of storing a quantised matrix in safetensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fused_moe.checkpoints.safetensors import exl2
from fused_moe.checkpoints.safetensors.bitsandbytes import bitsandbytes
from fused_moe.checkpoints.safetensors.parts import Parts
from fused_moe.checkpoints.safetensors.schemes import Scheme
from fused_moe.checks import require
from fused_moe.core.spec import FLOATS, INTEGERS
from fused_moe.formats.bitstream import fields_of
from fused_moe.formats.plain import BITS, Grid, Quantized

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_WORD, _BYTE, _SIGNED = (torch.int32,), (torch.uint8,), (torch.int8,)
_EXPONENTS = (_E8M0, torch.uint8)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the field that holds each of a word's eight rows


def surveyed(scheme: Scheme, experts: Iterable[Parts]) -> Scheme:
    """With what only all the experts' tensors show, so that each decodes to the same format."""
    if scheme.encoding == "exl2":
        return replace(scheme, widths=tuple(sorted(set(map(exl2.width, experts)))))
    groups = (each.read("groups", INTEGERS, each.k) for each in experts if "groups" in each.names)
    return replace(scheme, reordered=scheme.act_order and any((each.diff() < 0).any() for each in groups))


def decode(parts: Parts, scheme: Scheme) -> Quantized:
    """One matrix. Its tensors are checked against the scheme."""
    name = parts.names["codes"]
    require(scheme.encoding in ENCODINGS, f"{name} is quantised as {scheme.encoding}, which is not supported")
    matrix = ENCODINGS[scheme.encoding](parts, scheme)
    if "groups" in parts.names or scheme.reordered:
        matrix = _in_groups(parts, scheme, matrix)
    if "bias" in parts.names:  # AutoGPTQ gives every matrix one, of zeros
        unused = not parts.read("bias", FLOATS, parts.n).any()
        require(unused, f"{parts.names['bias']} is not zero, and this family has no place for it")
    parts.finish()
    return matrix


def first_fit(schemes: Iterable[Scheme], read: Callable[[Scheme], Quantized]) -> tuple[Scheme, Quantized]:
    """The first scheme that `read` takes, and its result. If none fits, the error is that of the first."""
    errors = []
    for scheme in schemes:
        try:
            return scheme, read(scheme)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _in_groups(parts: Parts, scheme: Scheme, matrix: Quantized) -> Quantized:
    """Under act-order, any column may be in any group. Sort them, so that each group lies together."""
    usual = torch.arange(parts.k, device="cpu") // matrix.scales.cols
    groups = parts.read("groups", INTEGERS, parts.k) if "groups" in parts.names else usual
    if not scheme.act_order or (groups <= 0).all():  # 0 or -1 throughout stands for no reordering
        groups = usual
    if not torch.equal((both := groups.long().sort(stable=True)).values, usual):
        raise ValueError(f"{parts.names['groups']} does not put {matrix.scales.cols} columns in each group")
    order = both.indices.int().to(parts.device)
    return (
        replace(matrix, codes=matrix.codes.index_select(1, order), order=order)
        if scheme.reordered
        else matrix
    )


def _bytes(parts: Parts, scheme: Scheme) -> Quantized:
    """FP8 or INT8, a weight to a byte."""
    floats = scheme.code == "e4m3"
    codes = parts.take("codes", (_E4M3,) if floats else _SIGNED, parts.n, parts.k).view(torch.uint8)
    scales = _scales(parts, scheme, (*FLOATS, *_EXPONENTS) if floats else FLOATS)
    if not scheme.symmetric:
        zeros = parts.take("zeros", _SIGNED, *scales.values.shape).view(torch.uint8)
        return Quantized(scheme.code, codes ^ 128, scales, replace(scales, values=zeros ^ 128))
    _skip_zeros(parts)
    return Quantized(scheme.code, codes, scales)


def _words(parts: Parts, scheme: Scheme) -> Quantized:
    """compressed-tensors' integers: codes packed along K, and zeros along N."""
    bits, n, k = BITS[scheme.code], parts.n, parts.k
    codes = fields_of(parts.take("codes", _WORD, n, _word_count(k, bits)), bits, k)
    scales = _scales(parts, scheme, FLOATS)
    if scheme.symmetric:
        _skip_zeros(parts)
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
    codes = fields_of(parts.take("codes", _WORD, n, _word_count(k, bits)), bits, k)
    scales = _scales(parts, scheme, FLOATS)
    zeros = _along_rows(parts.read("zeros", _WORD, _word_count(n, bits), scales.values.shape[1]), bits, n)
    if scheme.encoding == "gptq":
        zeros = (zeros + 1) & (1 << bits) - 1
    # Writers disagree on the zeros of a symmetric matrix, and vLLM never reads them.
    return _integers(scheme, codes, scales, None if scheme.symmetric else zeros.to(parts.device))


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
    return Quantized("e2m1", fields_of(blocks.flatten(1), 4, parts.k), _scales(parts, scheme, _EXPONENTS))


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
    "bitsandbytes": bitsandbytes,
    "exl2": exl2.exl2,
}


def _scales(parts: Parts, scheme: Scheme, dtypes: Sequence[torch.dtype]) -> Grid:
    rows, cols = scheme.rows or parts.n, scheme.cols or parts.k
    values = parts.take("scales", dtypes, -(-parts.n // rows), -(-parts.k // cols))
    return Grid(values.view(_E8M0) if values.dtype == torch.uint8 else values, rows, cols)


def _skip_zeros(parts: Parts) -> None:
    """Early releases of compressed-tensors write zeros for a symmetric matrix too. vLLM never reads them."""
    if "zeros" in parts.names:
        parts.flat("zeros", (torch.int8, torch.int32, _E4M3))


def _integers(scheme: Scheme, codes: Tensor, scales: Grid, zeros: Tensor | None = None) -> Quantized:
    """From unsigned codes, which lie around the middle of their range unless there are `zeros`."""
    if zeros is not None:
        return Quantized(scheme.code, codes, scales, replace(scales, values=zeros))
    if scheme.code == "int8":
        return Quantized("int8", codes ^ 128, scales)
    return Quantized(scheme.code, codes, scales, 1 << BITS[scheme.code] - 1)


def _nibbles(parts: Parts) -> Tensor:
    return fields_of(parts.take("codes", _BYTE + _SIGNED, parts.n, -(-parts.k // 2)), 4, parts.k)


def _word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def _along_rows(words: Tensor, bits: int, count: int, order: Sequence[int] = range(16)) -> Tensor:
    """The first `count` fields of each column, a byte each."""
    if 32 % bits:  # some fields span two words
        return fields_of(words.T, bits, count).T
    words = words.contiguous()
    fields = words.new_empty(len(words), 32 // bits, words.shape[1], dtype=torch.uint8)
    for row, place in enumerate(order[: 32 // bits]):
        fields[:, row] = words >> bits * place
    return fields.bitwise_and_((1 << bits) - 1).flatten(0, 1)[:count]

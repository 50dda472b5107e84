"""The reference's matrix products, each in the form that torch runs fastest. None keeps a matrix's copy."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.formats.packed import Packed, unpack
from fused_moe.reference import workspace
from fused_moe.reference.quantized import blockwise_linear, most_rows

_HAS_MKL = torch.backends.mkl.is_available()  # as torch's x86 builds do
_PARTS = 4
_WIDEN_ROWS = 4  # from so many rows, an fp32 product repays the conversion of its matrix
# The CPU features, on x86 and Arm, with which torch multiplies 16-bit floats quickly.
_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
# The values of ONEDNN_MAX_CPU_ISA that forbid them.
_OLDER_ISAS = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


def exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    """An fp32 product that `set_float32_matmul_precision` cannot turn into tf32 or bf16."""
    # torch.compile cannot read the setting. It traces only noisy gating's logits, which need not be exact.
    wide = torch.float32 if torch.compiler.is_compiling() or _fp32_is_exact(x) else torch.float64
    return F.linear(x.to(wide), weight.to(wide)).float()


def _fp32_is_exact(x: Tensor) -> bool:
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("ieee", "none")


def grouped_linear(rows: Tensor, matrices: Tensor | Packed, counts: dict[int, int]) -> Tensor:
    """`F.linear` of each row [K] with its expert's matrix in [E, N, K], as fp32.

    The rows are sorted by expert, and `counts` gives each expert's number of them, in that order.
    The matrices may have any strides, so `matrices.mT` gives the backward product.
    """
    if isinstance(matrices, Packed):
        return _quantized_linear(rows.float(), matrices, counts)
    if not matrices.shape[2]:  # only its low-rank factors are left
        return rows.new_zeros(len(rows), matrices.shape[1], dtype=torch.float32)
    # Without instructions for a dtype, torch is quick only at a few dot products along contiguous rows.
    least = _WIDEN_ROWS if matrices.stride(2) == 1 else 1
    if _is_emulated(matrices) and max(counts.values()) >= least and _fp32_is_exact(rows):
        result = _widened_linear(rows.float(), matrices, counts, least)
    else:
        result = _native_linear(rows.to(matrices.dtype), matrices, counts).float()
    if matrices.dtype == torch.float16 and not math.isfinite(result.sum()):
        _mend_overflow(result, rows, matrices, counts)
    return result


def _native_linear(rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> Tensor:
    """In the matrices' own dtype."""
    sizes, transposed, forms = list(counts.values()), matrices.mT, _faster_forms(matrices)
    result = rows.new_empty(rows.shape[0], matrices.shape[1])
    sources, targets = rows.split_with_sizes(sizes), result.split_with_sizes(sizes)
    for expert, size, source, target in zip(counts, sizes, sources, targets, strict=True):
        if size in forms:
            forms[size](source, matrices[expert], target)
        else:
            torch.mm(source, transposed[expert], out=target)
    return result


def _faster_forms(matrices: Tensor) -> dict[int, Callable[[Tensor, Tensor, Tensor], None]]:
    """By number of rows, the forms of the product that beat `mm` on a CPU.

    For one row, MKL and oneDNN read several neighbouring rows of the matrix at once. Those are short, so
    the CPU prefetches them badly. Both forms for one row make them read long runs of memory instead.
    """
    if not matrices.is_cpu or matrices.stride(2) != 1:
        return {}
    regroups = _HAS_MKL and matrices.shape[1] % _PARTS == 0 and matrices.stride(1) == matrices.shape[2]
    if matrices.dtype == torch.float32:
        return dict.fromkeys((2, 3, 4), _swapped) | ({1: _far_rows_together} if regroups else {})
    if matrices.dtype == torch.bfloat16 and regroups and not _is_emulated(matrices):
        return {1: _rows_end_to_end}
    return {}


def _swapped(rows: Tensor, matrix: Tensor, out: Tensor) -> None:
    """`mm` repacks its right operand, so make that the small one."""
    out.copy_(F.linear(matrix, rows).T)


def _far_rows_together(row: Tensor, matrix: Tensor, out: Tensor) -> None:
    """Many small products, each with one row from every part of the matrix."""
    parts = matrix.unflatten(0, (_PARTS, -1)).permute(1, 2, 0)
    products = torch.bmm(row.expand(parts.shape[0], 1, -1), parts)
    out.view(_PARTS, 1, -1).copy_(products.permute(2, 1, 0))


def _rows_end_to_end(row: Tensor, matrix: Tensor, out: Tensor) -> None:
    """A few rows of the matrix as one long row, times a block-diagonal operand. The zeros cost no time."""
    diagonal = row.new_zeros(_PARTS, _PARTS * row.shape[1])
    diagonal.as_strided((_PARTS, row.shape[1]), ((_PARTS + 1) * row.shape[1], 1)).copy_(row)
    out.view(-1, _PARTS).copy_(F.linear(diagonal, matrix.view(-1, diagonal.shape[1])).T)


def _widened_linear(rows: Tensor, matrices: Tensor, counts: dict[int, int], least: int) -> Tensor:
    """In fp32 for the experts with at least `least` rows, converting a band of a matrix at a time."""
    sizes, (n, k) = list(counts.values()), matrices.shape[1:]
    # `mm` repacks the rows for each band, so many rows call for wide bands.
    band = min(n, max(workspace.BAND_WEIGHTS // k, *sizes))
    buffer = workspace.buffer((band, k), torch.float32)
    if matrices.stride(2) > matrices.stride(1):  # converting is quick only in the order of memory
        buffer = buffer.view(k, band).T
    result = rows.new_empty(len(rows), n)
    sources, targets = rows.split_with_sizes(sizes), result.split_with_sizes(sizes)
    for expert, size, source, target in zip(counts, sizes, sources, targets, strict=True):
        if size < least:
            target.copy_(F.linear(source.to(matrices.dtype), matrices[expert]))
            continue
        for start in range(0, n, band):
            wide = buffer[: n - start].copy_(matrices[expert, start : start + band])
            torch.mm(source, wide.T, out=target[:, start : start + band])
    return result


def _is_emulated(matrices: Tensor) -> bool:
    """Whether torch multiplies these 16-bit matrices without instructions for their dtype."""
    if not matrices.is_cpu or matrices.dtype not in _FEATURES:
        return False
    return not (_has_instructions(matrices.dtype) and torch.backends.mkldnn.enabled)


@functools.cache
def _has_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for a 16-bit dtype's products, and oneDNN may use them."""
    features = torch.cpu.get_capabilities()
    allowed = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() not in _OLDER_ISAS
    return allowed and any(features.get(name) for name in _FEATURES[dtype])


def _quantized_linear(rows: Tensor, matrices: Packed, counts: dict[int, int]) -> Tensor:
    """In fp32. On a CPU, the experts with the same small number of rows go together."""
    runs = dict(zip(counts, rows.split_with_sizes(list(counts.values())), strict=True))
    most = most_rows(matrices.format) if rows.is_cpu and _fp32_is_exact(rows) else 0
    results, by_size = {}, defaultdict(list)
    for expert, size in counts.items():
        if 0 < size <= most:
            by_size[size].append(expert)
        else:
            results[expert] = exact_linear(runs[expert], unpack(matrices[expert]).dequantize())
    for experts in by_size.values():
        products = blockwise_linear(torch.stack([runs[expert] for expert in experts]), matrices, experts)
        results.update(zip(experts, products, strict=True))
    return torch.cat([results[expert] for expert in counts])


def _mend_overflow(result: Tensor, rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> None:
    """Redo in fp32 the rows that left fp16's range: a clamp or a routing weight may yet bring them back."""
    overflowed = rows.isfinite().all(-1) & ~result.isfinite().all(-1)
    owners = torch.tensor(
        [expert for expert, size in counts.items() for _ in range(size)], device=rows.device
    )
    for expert in owners[overflowed].unique().tolist():
        redo = overflowed & (owners == expert)
        result[redo] = exact_linear(rows[redo], matrices[expert])

"""The reference's matrix products, each in the form that torch runs fastest. None keeps a matrix's copy."""

import functools
import math
import os
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.formats.packed import Packed, unpack
from fused_moe.reference import workspace
from fused_moe.reference.quantized import block_columns, blockwise_linear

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
    sizes, transposed = list(counts.values()), matrices.mT
    # A CPU's fp32 `mm` repacks its right operand, which a few rows do not repay.
    swaps = matrices.is_cpu and matrices.dtype == torch.float32 and matrices.stride(2) == 1
    result = rows.new_empty(len(rows), matrices.shape[1])
    sources, targets = rows.split_with_sizes(sizes), result.split_with_sizes(sizes)
    for expert, size, source, target in zip(counts, sizes, sources, targets, strict=True):
        if swaps and 2 <= size <= 4:
            target.copy_((matrices[expert] @ source.T).T)
        else:
            torch.mm(source, transposed[expert], out=target)
    return result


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
    return matrices.is_cpu and matrices.dtype in _FEATURES and not _has_instructions(matrices.dtype)


@functools.cache
def _has_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for a 16-bit dtype's products, and oneDNN may use them."""
    features = torch.cpu.get_capabilities()
    allowed = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() not in _OLDER_ISAS
    return allowed and any(features.get(name) for name in _FEATURES[dtype])


def _quantized_linear(rows: Tensor, matrices: Packed, counts: dict[int, int]) -> Tensor:
    """In fp32. On a CPU, the experts with the same small number of rows go together."""
    runs = dict(zip(counts, rows.split_with_sizes(list(counts.values())), strict=True))
    # With more rows, scaling their sums would cost more than scaling the weights.
    most = block_columns(matrices.format) // 2 if rows.is_cpu and _fp32_is_exact(rows) else 0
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

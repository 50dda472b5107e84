"""The reference's matrix products, each in the form that torch runs fastest. None keeps a matrix's copy."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.views import join
from fused_moe.formats.packed import Packed, unpack
from fused_moe.reference import workspace
from fused_moe.reference.quantized import blockwise_linear, most_rows

_HAS_MKL = torch.backends.mkl.is_available()  # as torch's x86 builds do
_PARTS = 4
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
        return _quantized_linear(rows.float(), [matrices], counts)[0]
    if not matrices.shape[2]:  # only its low-rank factors are left
        return rows.new_zeros(len(rows), matrices.shape[1], dtype=torch.float32)
    emulated, few = _is_emulated(matrices), rows.shape[0] <= 3 * len(counts)
    # Without instructions for a dtype, torch is quick only at a few dot products along contiguous rows.
    # From `least` rows, an fp32 product repays the conversion of its matrix. Long dot products lose less.
    least = min(6, 4 + matrices.shape[2] // 1024) if matrices.stride(2) == 1 else 1
    if emulated and max(counts.values()) >= least and _fp32_is_exact(rows):
        result = _by_kind(
            rows,
            counts,
            lambda size: size >= least,
            lambda wide, part, sizes: (_widened_linear if wide else _native_linear)(part, matrices, sizes),
        )
    elif few and not emulated and matrices.dtype == torch.bfloat16 and _regroups(matrices):
        result = _end_to_end_linear(rows, matrices, counts)
    else:
        result = _native_linear(rows, matrices, counts)
    if matrices.dtype == torch.float16 and not math.isfinite(result.sum()):
        _mend_overflow(result, rows, matrices, counts)
    return result


def paired_linear(
    rows: Tensor, gate: Tensor | Packed, up: Tensor | Packed, counts: dict[int, int]
) -> Sequence[Tensor]:
    """`grouped_linear` with gate and with up, as one product where their storage allows it."""
    if isinstance(gate, Packed) and isinstance(up, Packed) and gate.format == up.format:
        return _quantized_linear(rows.float(), [gate, up], counts).unbind()
    if isinstance(gate, Tensor) and isinstance(up, Tensor) and (joined := join(gate, up)):
        both = grouped_linear(rows, joined[0], counts)
        return both[:, joined[1]], both[:, joined[2]]
    return grouped_linear(rows, gate, counts), grouped_linear(rows, up, counts)


def _by_kind(
    rows: Tensor,
    counts: dict[int, int],
    kind_of: Callable[[int], int],
    linear: Callable[[int, Tensor, dict[int, int]], Tensor],
) -> Tensor:
    """[..., rows, N], from one call of `linear(kind, rows, counts)` for each kind of count."""
    if len(kinds := set(map(kind_of, counts.values()))) == 1:
        return linear(kinds.pop(), rows, counts)
    groups: dict[int, dict[int, int]] = defaultdict(dict)
    places: dict[int, list[int]] = defaultdict(list)
    for (expert, size), end in zip(counts.items(), accumulate(counts.values()), strict=True):
        groups[kind_of(size)][expert] = size
        places[kind_of(size)] += range(end - size, end)
    order = torch.tensor([place for each in places.values() for place in each], device=rows.device)
    parts = rows.index_select(0, order).split_with_sizes([len(each) for each in places.values()])
    results = [linear(kind, part, groups[kind]) for kind, part in zip(groups, parts, strict=True)]
    return torch.cat(results, -2).index_select(-2, order.argsort())


def _native_linear(rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> Tensor:
    """In the matrices' own dtype."""
    sizes, transposed, forms = list(counts.values()), matrices.mT, _faster_forms(matrices)
    result = matrices.new_empty(rows.shape[0], matrices.shape[1])
    sources, targets = rows.to(matrices.dtype).split_with_sizes(sizes), result.split_with_sizes(sizes)
    for expert, size, source, target in zip(counts, sizes, sources, targets, strict=True):
        if size in forms:
            forms[size](source, matrices[expert], target)
        else:
            torch.mm(source, transposed[expert], out=target)
    return result.float()


def _faster_forms(matrices: Tensor) -> dict[int, Callable[[Tensor, Tensor, Tensor], None]]:
    """By number of rows, the forms of an fp32 product that beat `mm` on a CPU."""
    if matrices.dtype != torch.float32 or not matrices.is_cpu or matrices.stride(2) != 1:
        return {}
    return dict.fromkeys((2, 3, 4), _swapped) | ({1: _far_rows_together} if _regroups(matrices) else {})


def _regroups(matrices: Tensor) -> bool:
    """Whether to regroup a matrix's rows, so that a product with few rows reads long runs of memory.

    MKL and oneDNN read several neighbouring rows at once. Those are short, so the CPU prefetches them badly.
    """
    dense = matrices.stride()[1:] == (matrices.shape[2], 1)
    return _HAS_MKL and matrices.is_cpu and dense and matrices.shape[1] % _PARTS == 0


def _swapped(rows: Tensor, matrix: Tensor, out: Tensor) -> None:
    """`mm` repacks its right operand, so make that the small one."""
    out.copy_(F.linear(matrix, rows).T)


def _far_rows_together(row: Tensor, matrix: Tensor, out: Tensor) -> None:
    """Many small products, each with one row from every part of the matrix."""
    parts = matrix.unflatten(0, (_PARTS, -1)).permute(1, 2, 0)
    products = torch.bmm(row.expand(parts.shape[0], 1, -1), parts)
    out.view(_PARTS, 1, -1).copy_(products.permute(2, 1, 0))


def _end_to_end_linear(rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> Tensor:
    """A few rows of a matrix as one long row, times a block-diagonal operand. The zeros cost little time."""
    parts, (experts, n, k) = _PARTS if rows.shape[0] <= 1.5 * len(counts) else 2, matrices.shape
    diagonals = rows.new_zeros(rows.shape[0], parts, parts, k, dtype=matrices.dtype)
    diagonals.diagonal(0, 1, 2).copy_(rows[..., None])
    counts = {expert: size * parts for expert, size in counts.items()}
    result = _native_linear(diagonals.view(-1, parts * k), matrices.view(experts, -1, parts * k), counts)
    return torch.stack(result.view(len(rows), parts, n // parts).unbind(1), -1).flatten(1)


def _widened_linear(rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> Tensor:
    """In fp32, converting a band of a matrix at a time."""
    sizes, (n, k) = list(counts.values()), matrices.shape[1:]
    # `mm` repacks the rows for each band, so many rows call for wide bands.
    band = min(n, max(workspace.BAND_WEIGHTS // k, *sizes))
    buffer = workspace.buffer((band, k), torch.float32)
    if matrices.stride(2) > matrices.stride(1):  # converting is quick only in the order of memory
        buffer = buffer.view(k, band).T
    result, sources = buffer.new_empty(len(rows), n), rows.float().split_with_sizes(sizes)
    for start in range(0, n, band):
        wide, bands = buffer[: n - start].T, matrices[:, start : start + band].mT
        targets = result[:, start : start + band].split_with_sizes(sizes)
        for expert, source, target in zip(counts, sources, targets, strict=True):
            torch.mm(source, wide.copy_(bands[expert]), out=target)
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


def _quantized_linear(rows: Tensor, banks: list[Packed], counts: dict[int, int]) -> Tensor:
    """fp32 [banks, rows, N]. On a CPU, the experts with the same small number of rows go together."""
    most = most_rows(banks[0].format) if rows.is_cpu and _fp32_is_exact(rows) else 0

    def linear(size: int, part: Tensor, sizes: dict[int, int]) -> Tensor:
        if size:
            return blockwise_linear(part.unflatten(0, (-1, size)), banks, list(sizes)).flatten(1, 2)
        runs = list(zip(sizes, part.split_with_sizes(list(sizes.values())), strict=True))
        products = [exact_linear(run, unpack(bank[at]).dequantize()) for bank in banks for at, run in runs]
        return torch.cat(products).unflatten(0, (len(banks), len(part)))

    return _by_kind(rows, counts, lambda size: size if size <= most else 0, linear)


def _mend_overflow(result: Tensor, rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> None:
    """Redo in fp32 the rows that left fp16's range: a clamp or a routing weight may yet bring them back."""
    overflowed = rows.isfinite().all(-1) & ~result.isfinite().all(-1)
    owners = torch.tensor(
        [expert for expert, size in counts.items() for _ in range(size)], device=rows.device
    )
    for expert in owners[overflowed].unique().tolist():
        redo = overflowed & (owners == expert)
        result[redo] = exact_linear(rows[redo], matrices[expert])

"""The reference's matrix products, each in the form that torch runs fastest without copying the weights."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.formats.packed import Packed, unpack


def exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    """An fp32 product that `set_float32_matmul_precision` cannot turn into tf32 or bf16."""
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    # torch.compile cannot read the setting. It traces only noisy gating's logits, which need not be exact.
    lowered = not torch.compiler.is_compiling() and backend.matmul.fp32_precision not in ("ieee", "none")
    wide = torch.float64 if lowered else torch.float32
    return F.linear(x.to(wide), weight.to(wide)).float()


def grouped_linear(rows: Tensor, matrices: Tensor | Packed, counts: dict[int, int]) -> Tensor:
    """`F.linear` of each row [K] with its expert's matrix in [E, N, K], as fp32.

    The rows are sorted by expert, and `counts` gives each expert's number of them, in that order.
    The matrices may have any strides, so `matrices.mT` gives the backward product.
    """
    if isinstance(matrices, Packed):
        runs = zip(counts, rows.float().split_with_sizes(list(counts.values())), strict=True)
        return torch.cat([exact_linear(run, unpack(matrices[expert]).dequantize()) for expert, run in runs])
    if not matrices.shape[2]:  # only its factors are left
        return rows.new_zeros(len(rows), matrices.shape[1], dtype=torch.float32)
    sizes, transposed = list(counts.values()), matrices.mT
    forms = _CPU_FORMS.get(matrices.dtype, {}) if matrices.is_cpu and matrices.stride(2) == 1 else {}
    result = matrices.new_empty(rows.shape[0], matrices.shape[1])
    sources, targets = rows.to(matrices.dtype).split_with_sizes(sizes), result.split_with_sizes(sizes)
    for expert, size, source, target in zip(counts, sizes, sources, targets, strict=True):
        if size in forms:
            target.copy_(forms[size](source, matrices[expert]))
        else:
            torch.mm(source, transposed[expert], out=target)
    result = result.float()
    if matrices.dtype == torch.float16 and not math.isfinite(result.sum()):
        _mend_overflow(result, rows, matrices, counts)
    return result


def _mend_overflow(result: Tensor, rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> None:
    """Redo in fp32 the rows that left fp16's range: a clamp or a routing weight may yet bring them back."""
    overflowed = rows.isfinite().all(-1) & ~result.isfinite().all(-1)
    owners = torch.tensor(
        [expert for expert, size in counts.items() for _ in range(size)], device=rows.device
    )
    for expert in owners[overflowed].unique().tolist():
        redo = overflowed & (owners == expert)
        result[redo] = exact_linear(rows[redo], matrices[expert])


def _one_row(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.mv(matrix, x[0])


# On a CPU `mm` repacks its right operand on every call. At these row counts another form is faster.
_CPU_FORMS: dict[torch.dtype, dict[int, Callable[[Tensor, Tensor], Tensor]]] = {
    torch.bfloat16: {1: _one_row},
    torch.float32: {1: _one_row} | dict.fromkeys((2, 3, 4), lambda x, matrix: (matrix @ x.T).T),
}

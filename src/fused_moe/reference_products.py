"""The reference's matrix products, each in the form that torch runs fastest without copying the weights."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Form = Callable[[Tensor, Tensor], Tensor]


def exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    """An fp32 product that `set_float32_matmul_precision` cannot turn into tf32 or bf16."""
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    lowered = backend.matmul.fp32_precision not in ("ieee", "none")
    wide = torch.float64 if lowered else torch.float32
    return F.linear(x.to(wide), weight.to(wide)).float()


def project(rows: Tensor, matrices: Tensor, counts: dict[int, int]) -> Tensor:
    """Each row times its expert's transposed matrix, in fp32. `counts` gives each expert's run of rows."""
    sizes, transposed, forms = list(counts.values()), matrices.mT, _faster_forms(matrices)
    result = matrices.new_empty(rows.shape[0], matrices.shape[1])
    sources, targets = rows.to(matrices.dtype).split_with_sizes(sizes), result.split_with_sizes(sizes)
    for expert, size, source, target in zip(counts, sizes, sources, targets, strict=True):
        if size in forms:
            target.copy_(forms[size](source, matrices[expert]))
        else:
            torch.mm(source, transposed[expert], out=target)
    result = result.float()
    if matrices.dtype == torch.float16 and not result.sum().isfinite():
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


def _faster_forms(matrices: Tensor) -> dict[int, Form]:
    """The row counts at which a plain `mm` loses on a CPU, because it repacks the matrix on every call."""
    if not matrices.is_cpu or matrices.stride(2) != 1:
        return {}
    if matrices.dtype == torch.bfloat16:
        return _LONG_BF16_FORMS if matrices.shape[2] >= 2048 else _BF16_FORMS
    return _FP32_FORMS if matrices.dtype == torch.float32 else {}


def _row_by_row(x: Tensor, matrix: Tensor) -> Tensor:
    """This op takes one dot product for each listed row of a matrix. `mv` would repack the matrix too."""
    places, zeros = _every_row(matrix.shape[0])
    return torch.ops.aten._embedding_bag_per_sample_weights_backward.default(
        x, matrix, places, zeros, zeros, 0
    )


@functools.cache
def _every_row(count: int) -> tuple[Tensor, Tensor]:
    places = torch.arange(count, device="cpu")
    return places, torch.zeros_like(places)


def _matrix_first(x: Tensor, matrix: Tensor, multiple: int = 1) -> Tensor:
    """Only the right operand is repacked. It must fill whole vector registers to be quick."""
    rows = x.shape[0]
    return (matrix @ F.pad(x, (0, 0, 0, -rows % multiple)).T).T[:rows]


_FP32_FORMS: dict[int, Form] = dict.fromkeys((2, 3, 4), _matrix_first)
_BF16_FORMS: dict[int, Form] = {1: _row_by_row}
_LONG_BF16_FORMS = _BF16_FORMS | {
    rows: functools.partial(_matrix_first, multiple=16)
    for rows in (*range(22, 33), *range(44, 49), *range(58, 65))
}


def join(gate: Tensor, up: Tensor) -> tuple[Tensor, slice, slice] | None:
    """The [E, 2I, H] tensor that gate and up were cut from, if there is one, and the rows of each in it."""
    if gate.stride() != up.stride() or gate.untyped_storage().data_ptr() != up.untyped_storage().data_ptr():
        return None
    (experts, width, hidden), (across, step, along) = up.shape, up.stride()
    gap = int(up.storage_offset() - gate.storage_offset())
    if abs(gap) == width * step:
        first, second = slice(width), slice(width, None)
    elif 2 * abs(gap) == step:
        first, second, step = slice(0, None, 2), slice(1, None, 2), step // 2
    else:
        return None
    both = (gate if gap > 0 else up).as_strided((experts, 2 * width, hidden), (across, step, along))
    return (both, first, second) if gap > 0 else (both, second, first)

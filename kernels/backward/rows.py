"""Loads and stores of `Rows`."""

import triton
import triton.language as tl

from ..portable import narrow, widen
from .bundles import Rows


@triton.jit
def starts(rows: Rows, pairs: tl.tensor) -> tl.tensor:
    """A pointer to each pair's row."""
    return rows.ptr + (pairs.to(tl.uint32) // rows.pairs).to(tl.int64) * rows.row


@triton.jit
def load(rows: Rows, pairs: tl.tensor, live: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """[pairs, columns] in the tensor's own type, with zeros outside it."""
    return tl.load(_pointers(rows, pairs, columns), _mask(rows, live, columns), 0.0)


@triton.jit
def store(rows: Rows, pairs: tl.tensor, live: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    """Round and write fp32 `values`, unless `rows` is None."""
    if rows is not None:
        values = narrow(values, rows.ptr.dtype.element_ty)
        tl.store(_pointers(rows, pairs, columns), values, _mask(rows, live, columns))


@triton.jit
def load_column(rows: Rows, pairs: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The first, in fp32."""
    return widen(tl.load(starts(rows, pairs), live, 0.0))


@triton.jit
def _pointers(rows: Rows, pairs: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return starts(rows, pairs)[:, None] + columns[None, :] * rows.col


@triton.jit
def _mask(rows: Rows, live: tl.tensor, columns: tl.tensor) -> tl.tensor:
    if rows.columns % columns.shape[0] == 0:
        return live[:, None]
    else:
        return live[:, None] & (columns < rows.columns)[None, :]

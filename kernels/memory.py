"""Addresses. An offset has 64 bits where the strides are the caller's, and 32 within a chunk."""

import triton
import triton.language as tl

from .bundles import Chunk, Job, Matrix, Tokens
from .portable import narrow, widen


@triton.jit
def token_rows(view: Tokens, chunk: Chunk, tokens: tl.tensor) -> tl.tensor:
    rest = (chunk.first + tokens).to(tl.int64)
    offset = tl.zeros_like(rest)
    for axis in tl.static_range(view.ndim - 1):
        offset += rest % view.sizes[axis] * view.strides[axis]
        rest //= view.sizes[axis]
    return view.ptr + (offset + rest * view.strides[view.ndim - 1])


@triton.jit
def load_tokens(
    view: Tokens, chunk: Chunk, tokens: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(token_rows(view, chunk, tokens) + columns.to(tl.int64) * view.col, mask, 0)


@triton.jit
def layer_input(job: Job, chunk: Chunk, tokens: tl.tensor) -> tl.tuple:
    """The rows that the router and the experts read, and their column stride."""
    if job.layer.norm.weight is None:
        return token_rows(job.inputs.x, chunk, tokens), job.inputs.x.col
    else:
        return job.outputs.normed + (chunk.first + tokens).to(tl.int64) * job.layer.hidden, 1


@triton.jit
def load_vector(vector: Matrix, expert: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    offsets = tl.cast(expert, tl.int64) * vector.expert + places.to(tl.int64) * vector.row
    return widen(tl.load(vector.ptr + offsets, mask, 0))


@triton.jit
def store_rows(
    base: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, N: tl.constexpr, values: tl.tensor
) -> None:
    """Write `values` [rows, columns] into a chunk's contiguous matrix of N columns, in that matrix's type."""
    pointers = base + (rows[:, None] * N + columns[None, :])
    if values.dtype == tl.float32:
        values = narrow(values, base.dtype.element_ty)
    tl.store(pointers, values, live[:, None] & (columns < N)[None, :])


@triton.jit
def output_rows(output: tl.tensor, chunk: Chunk, N: tl.constexpr) -> tl.tensor:
    """Where a chunk starts in an output that has N elements for each token."""
    return output + tl.cast(chunk.first, tl.int64) * N


@triton.jit
def store_tokens(base: tl.tensor, chunk: Chunk, start: tl.tensor, N: tl.constexpr, values: tl.tensor) -> None:
    """Write whole rows of N columns, one for each token from `start`."""
    tokens = start + tl.arange(0, values.shape[0])
    store_rows(base, tokens, tokens < chunk.tokens, tl.arange(0, values.shape[1]), N, values)

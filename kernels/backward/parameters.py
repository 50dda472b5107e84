"""The gradients of the experts' parameters.

An item loops over all of one expert's pairs, so its block of the gradient has one writer and one order of
additions. An expert with no pairs runs one empty step, and so gets zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import adapters
from ..bundles import Chunk, Item, Job
from ..portable import dot, narrow, uses_wgmma
from .bundles import Outer, Rows, Several


class Operand(NamedTuple):
    """`Rows`, chosen at run time."""

    ptr: tl.tensor
    row: tl.tensor
    columns: tl.tensor
    by_token: tl.tensor


class Sweep(NamedTuple):
    """One item: some blocks of one expert's gradient."""

    expert: tl.tensor
    slot: tl.tensor
    first: tl.tensor
    blocks: tl.tensor
    left: Operand
    right: Operand
    gradient: tl.tensor  # a pointer to the expert's, and its strides
    row: tl.tensor
    col: tl.tensor


@triton.jit
def items(outers: Several) -> tl.tensor:
    total = 0
    for index in tl.static_range(outers.length):
        total += outers.each[index].items
    return total


@triton.jit
def gradient(job: Job, chunk: Chunk, item: Item, outers: Several, counter: tl.tensor) -> tl.tensor:
    """An item of one of `outers`. They differ only in what a `Sweep` holds, so they share one loop."""
    index = item.index
    sweep = _sweep(outers.each[0], index)
    for member in tl.static_range(1, outers.length):
        index -= outers.each[member - 1].items
        if index >= 0:
            sweep = _sweep(outers.each[member], index)
    _run(job, chunk, outers.each[0], sweep)
    if counter is not None:
        return counter


@triton.jit
def _sweep(outer: Outer, index: tl.tensor) -> Sweep:
    SWEEPS: tl.constexpr = triton.cdiv(outer.blocks, outer.sweep)
    expert, slot = index // SWEEPS // outer.slots, index // SWEEPS % outer.slots
    first = index % SWEEPS * outer.sweep
    return Sweep(
        expert,
        slot,
        first,
        tl.minimum(first + outer.sweep, outer.blocks) - first,
        _operand(outer.left, outer.left.columns),
        _operand(outer.left if outer.right is None else outer.right, outer.columns),
        outer.gradient.ptr + (expert.to(tl.int64) * outer.gradient.expert + slot.to(tl.int64) * outer.slot),
        tl.full((), outer.gradient.row, tl.int64),
        tl.full((), outer.gradient.col, tl.int64),
    )


@triton.jit
def _operand(rows: Rows, COLUMNS: tl.constexpr) -> Operand:
    row, columns = tl.full((), rows.row, tl.int32), tl.full((), COLUMNS, tl.int32)
    return Operand(rows.ptr, row, columns, tl.full((), rows.pairs > 1, tl.int1))


@triton.jit
def _run(job: Job, chunk: Chunk, outer: Outer, sweep: Sweep) -> None:
    """The loop is flat, so it loads the next block's rows while it stores a block."""
    if outer.experts:
        start = tl.load(job.scratch.expert_starts + sweep.expert)
        size = tl.load(job.scratch.expert_sizes + sweep.expert)
    else:
        start, size = 0, chunk.live
    steps = tl.maximum(tl.cdiv(size, outer.tile.k), 1)
    # Triton shares the stages out among the loads that depend on each other: pairs, slots, then rows.
    SLOTS: tl.constexpr = outer.adapter is not None and job.inputs.adapters is not None
    LOADS: tl.constexpr = 1 + (outer.experts != 0) + SLOTS
    sums = tl.zeros((outer.m, outer.tile.n), tl.float32)
    for index in tl.range(sweep.blocks * steps, num_stages=1 + LOADS * (outer.tile.stages - 1)):
        # Carried from step to step, these two would keep Triton from loading ahead.
        block, step = sweep.first + index // steps, index % steps
        left, right = _columns(outer, sweep, block)
        places = step * outer.tile.k + tl.arange(0, outer.tile.k)
        sums = _step(job, chunk, outer, sweep, start, places, places < size, left, right, sums)
        if step == steps - 1:
            _store(outer, sweep, left, right, sums)
            sums = tl.zeros_like(sums)


@triton.jit
def _columns(outer: Outer, sweep: Sweep, block: tl.tensor) -> tl.tuple:
    """Blocks walk the narrower operand first, so that it stays in L2 and the wider is read once."""
    if outer.columns <= outer.left.columns:
        across = tl.cdiv(sweep.right.columns, outer.tile.n)
        left, right = block // across, block % across
    else:
        down = tl.cdiv(sweep.left.columns, outer.m)
        left, right = block % down, block // down
    return left * outer.m + tl.arange(0, outer.m), right * outer.tile.n + tl.arange(0, outer.tile.n)


@triton.jit
def _step(
    job: Job,
    chunk: Chunk,
    outer: Outer,
    sweep: Sweep,
    start: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    pairs = tl.load(job.scratch.tile_pairs + start + places, live, 0) if outer.experts else places
    tokens = (pairs.to(tl.uint32) // outer.choices).to(tl.int32)
    if outer.adapter is not None:
        live &= adapters.choose(job, chunk, outer.adapter, tokens, live) == sweep.slot
    if uses_wgmma(outer.m):
        one = tl.trans(_load(sweep.left, outer.left.col, outer.ragged, pairs, tokens, live, left))
    else:  # with a transpose between the load and the product, Triton would load ahead into registers
        one = _load(sweep.left, outer.left.col, outer.ragged, pairs, tokens, live, left, 0)
    if outer.right is None:
        other = narrow(tl.full((pairs.shape[0], outer.tile.n), 1.0, tl.float32), one.dtype)
    else:
        other = _load(sweep.right, outer.right.col, outer.ragged, pairs, tokens, live, right)
        if other.dtype != one.dtype:  # the routing weights
            other = narrow(other, one.dtype)
    return dot(one, other, sums)


@triton.jit
def _load(
    operand: Operand,
    COL: tl.constexpr,
    RAGGED: tl.constexpr,
    pairs: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    AXIS: tl.constexpr = 1,
) -> tl.tensor:
    """The pairs' rows, with their columns along AXIS."""
    starts = operand.ptr + tl.where(operand.by_token, tokens, pairs).to(tl.int64) * operand.row
    mask = tl.expand_dims(live, AXIS)
    if RAGGED:
        mask &= tl.expand_dims(columns < operand.columns, 1 - AXIS)
    return tl.load(tl.expand_dims(starts, AXIS) + tl.expand_dims(columns, 1 - AXIS) * COL, mask, 0.0)


@triton.jit
def _store(outer: Outer, sweep: Sweep, left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> None:
    pointers = sweep.gradient + (left[:, None] * sweep.row + right[None, :] * sweep.col)
    values = narrow(sums, sweep.gradient.dtype.element_ty)
    if outer.ragged:
        tl.store(
            pointers, values, (left < sweep.left.columns)[:, None] & (right < sweep.right.columns)[None, :]
        )
    else:
        tl.store(pointers, values)

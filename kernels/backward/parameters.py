"""The gradients of the experts' parameters.

An item loops over all of one expert's pairs, so its block of the gradient has one writer and one order of
additions. An expert with no pairs runs one empty step, and so gets zeros.
"""

import triton
import triton.language as tl

from .. import adapters
from ..bundles import Chunk, Item, Job
from ..portable import dot, narrow
from . import rows
from .bundles import Outer


@triton.jit
def items(outer: Outer) -> tl.constexpr:
    """Of the whole gradient."""
    return max(outer.experts, 1) * outer.slots * triton.cdiv(outer.blocks, outer.sweep)


@triton.jit
def gradient(job: Job, chunk: Chunk, item: Item, outer: Outer, counter: tl.tensor) -> tl.tensor:
    """A sweep over blocks of one expert's gradient. The flat loop loads the next while it stores one."""
    SWEEPS: tl.constexpr = triton.cdiv(outer.blocks, outer.sweep)
    first = item.index % SWEEPS * outer.sweep
    expert, slot = item.index // SWEEPS // outer.slots, item.index // SWEEPS % outer.slots
    if outer.experts:
        start, size = tl.load(job.scratch.expert_starts + expert), tl.load(job.scratch.expert_sizes + expert)
    else:
        start, size = 0, chunk.live
    steps = tl.maximum(tl.cdiv(size, outer.tile.k), 1)
    # Triton shares the stages out among the loads that depend on each other: pairs, slots, then rows.
    LOADS: tl.constexpr = (
        1 + (outer.experts != 0) + (outer.adapter is not None and job.inputs.adapters is not None)
    )
    sums = tl.zeros((outer.m, outer.tile.n), tl.float32)
    blocks = tl.minimum(first + outer.sweep, outer.blocks) - first
    for index in tl.range(blocks * steps, num_stages=1 + LOADS * (outer.tile.stages - 1)):
        # Carried from step to step, these two would keep Triton from loading ahead.
        block, step = first + index // steps, index % steps
        left, right = _columns(outer, block)
        places = step * outer.tile.k + tl.arange(0, outer.tile.k)
        sums = _step(job, chunk, outer, slot, start, places, places < size, left, right, sums)
        if step == steps - 1:
            _store(outer, expert, slot, left, right, sums)
            sums = tl.zeros_like(sums)
    if counter is not None:
        return counter


@triton.jit
def _columns(outer: Outer, block: tl.tensor) -> tl.tuple:
    """Blocks walk the narrower operand first, so that it stays in L2 and the wider is read once."""
    if outer.columns <= outer.left.columns:
        ACROSS: tl.constexpr = triton.cdiv(outer.columns, outer.tile.n)
        left, right = block // ACROSS, block % ACROSS
    else:
        DOWN: tl.constexpr = triton.cdiv(outer.left.columns, outer.m)
        left, right = block % DOWN, block // DOWN
    return left * outer.m + tl.arange(0, outer.m), right * outer.tile.n + tl.arange(0, outer.tile.n)


@triton.jit
def _step(
    job: Job,
    chunk: Chunk,
    outer: Outer,
    slot: tl.tensor,
    start: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    pairs = tl.load(job.scratch.tile_pairs + start + places, live, 0) if outer.experts else places
    if outer.adapter is not None:
        live &= adapters.choose(job, chunk, outer.adapter, pairs // outer.choices, live) == slot
    one = rows.load(outer.left, pairs, live, left)
    if outer.right is None:
        other = narrow(tl.full((pairs.shape[0], outer.tile.n), 1.0, tl.float32), one.dtype)
    else:
        other = rows.load(outer.right, pairs, live, right)
        if other.dtype != one.dtype:  # the routing weights
            other = narrow(other, one.dtype)
    return dot(tl.trans(one), other, sums)


@triton.jit
def _store(
    outer: Outer, expert: tl.tensor, slot: tl.tensor, left: tl.tensor, right: tl.tensor, sums: tl.tensor
) -> None:
    start = outer.gradient.ptr + (
        expert.to(tl.int64) * outer.gradient.expert + slot.to(tl.int64) * outer.slot
    )
    offsets = (
        left.to(tl.int64)[:, None] * outer.gradient.row + right.to(tl.int64)[None, :] * outer.gradient.col
    )
    values = narrow(sums, start.dtype.element_ty)
    if outer.left.columns % outer.m == 0 and outer.columns % outer.tile.n == 0:
        tl.store(start + offsets, values)
    else:
        tl.store(
            start + offsets, values, (left < outer.left.columns)[:, None] & (right < outer.columns)[None, :]
        )

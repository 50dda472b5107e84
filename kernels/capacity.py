"""Limits the pairs of each expert. Those beyond the limit, in the order of the call's tokens, are dropped.

Behind each chunk's counters lie the pairs that each expert was offered in the chunks before it.
"""

import triton
import triton.language as tl

from . import sync
from .bundles import Chunk, Item, Job
from .portable import only_if


@triton.jit
def carried(job: Job) -> tl.constexpr:
    """The words that one chunk hands to the next."""
    return triton.next_power_of_2(job.layer.routed.experts) if job.layer.controls.capacity else 0


@triton.jit
def limit(job: Job, chunk: Chunk) -> tl.tensor:
    shares = chunk.all_live.to(tl.int64) * job.layer.controls.capacity
    return tl.cdiv(shares, job.layer.controls.capacity_tokens).to(tl.int32)


@triton.jit
def admit(job: Job, chunk: Chunk, item: Item, offered: tl.tensor) -> tl.tensor:
    """How many of the pairs that this chunk offers each expert find room."""
    places, most = tl.arange(0, offered.shape[0]) + sync.COUNTERS, limit(job, chunk)
    before = 0
    if job.tiling.chunked:
        before = tl.load(chunk.counters + places, only_if(places >= 0, chunk.first > 0), 0)
    if item.index == 0:
        if job.tiling.chunked:
            tl.store(chunk.next_counters + places, before + offered)
        report(job, tl.maximum(before + offered - most, 0))
    return tl.minimum(offered, tl.maximum(most - before, 0))


@triton.jit
def drop(job: Job, chunk: Chunk, pairs: tl.tensor, over: tl.tensor) -> None:
    """Take back what `select` wrote for the pairs that found no room."""
    tl.debug_barrier()  # their ids have just been read
    tl.store(job.scratch.ids + pairs, -1, over)
    if job.outputs.weights is not None:
        tl.store(job.outputs.weights + chunk.first * job.layer.routed.choices + pairs, 0.0, over)


@triton.jit
def report(job: Job, dropped: tl.tensor) -> None:
    if job.outputs.dropped is not None:
        tl.store(job.outputs.dropped, tl.sum(dropped.to(tl.int32)))

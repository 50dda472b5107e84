"""The launched kernel: the phases of a layer, in the order of their tickets.

    norm -> logits -> select -> assign -> gate/up -> down -> combine

A program takes part in each phase that it holds a ticket of, and walks past the others.
"""

import triton
import triton.language as tl

from . import assign, capacity, combine, direct, logits, norm, phases, prefetch, route, schedule, sync
from .bundles import Chunk, Descriptors, Inputs, Job, Layer, Outputs, Routes, Scratch, Tiling
from .portable import condition
from .quant import w8a8
from .sync import drain


@triton.jit(do_not_specialize=["tokens", "chunk_tokens", "private"])
def moe_layer(
    inputs: Inputs,
    outputs: Outputs,
    scratch: Scratch,
    semaphores: tl.tensor,
    private: tl.int32,
    tokens: tl.int32,
    chunk_tokens: tl.int32,
    layer: Layer,
    tiling: Tiling,
    gate_tma: tl.tensor_descriptor,  # Triton's launcher finds descriptors at the top level only
    up_tma: tl.tensor_descriptor,
    down_tma: tl.tensor_descriptor,
) -> None:
    tma = Descriptors(gate_tma, up_tma, down_tma)
    TRACED: tl.constexpr = outputs.trace is not None
    _run(Job(inputs, outputs, scratch, layer, tiling, tma, semaphores, TRACED), private, tokens, chunk_tokens)


@triton.jit
def _run(job: Job, private: tl.tensor, tokens: tl.tensor, chunk_tokens: tl.tensor) -> None:
    if job.tiling.prefetch:
        prefetch.router(job)
    ticket, counters = sync.enter(job, private)
    cursor = (ticket, tl.zeros_like(ticket))
    live = tokens
    if job.inputs.padded:
        live = tl.minimum(tl.maximum(tl.load(job.inputs.valid.ptr), 0), tokens).to(tl.int32)
    if job.tiling.few_tokens:
        cursor = _few_tokens(job, Chunk(0, tokens, live, counters, None, live), cursor)
    elif not job.tiling.chunked:
        cursor, _, _ = _many_tokens(job, Chunk(0, tokens, live, counters, None, live), cursor)
    else:
        first, later = tl.zeros_like(tokens), job.scratch.counters
        # Hoisting each phase's invariants out of this loop would keep them all in registers at once.
        while condition(first < tokens, disable_licm=True):
            size = tl.minimum(tokens - first, chunk_tokens)
            chunk = Chunk(first, size, tl.minimum(tl.maximum(live - first, 0), size), counters, later, live)
            cursor, last, needed = _many_tokens(job, chunk, cursor)
            first, counters, later = first + size, later, later + (sync.COUNTERS + capacity.carried(job))
            if first < tokens:  # the next chunk reuses the scratch
                sync.wait(last, needed)
    sync.leave(job, cursor)


@triton.jit
def _few_tokens(job: Job, chunk: Chunk, cursor: tl.tuple) -> tl.tuple:
    """The shortest chain of waits: once the logits exist, every program works out all the routes itself."""
    cursor, scored = _score(job, chunk, cursor)
    cursor = _shared_gate_up(job, chunk, cursor)
    if job.layer.router.matrix is not None:
        schedule.prefetch_guess(job, chunk, cursor)
        if not job.tiling.fma_n:
            sync.wait(chunk.counters + sync.SCORED, scored)
    ids, weights = route.choose(job, chunk, 0)
    REPORTS: tl.constexpr = not (
        job.outputs.logits is None and job.outputs.ids is None and job.outputs.weights is None
    )
    if REPORTS or job.layer.masked:
        cursor = drain(job, chunk, cursor, phases.SELECT, 1, assign.record_few, (ids, weights))
    if job.layer.routed.width:
        local = tl.ravel(assign.admit_few(job, chunk, route.localize(job, ids)))
        tiles, places = assign.place_few(job, local)
        routes = Routes(tiles, chunk.counters + sync.COUNTERS, local, tl.ravel(weights), places)
        cursor = _experts(job, chunk, cursor, routes)
    return cursor


@triton.jit
def _many_tokens(job: Job, chunk: Chunk, cursor: tl.tuple) -> tl.tuple:
    """Also returns the counter and the count that mark the chunk's end."""
    cursor, scored = _score(job, chunk, cursor)
    spans = assign.spans(job, chunk)
    cursor = drain(job, chunk, cursor, phases.SELECT, spans, assign.select, (scored,))
    if job.layer.scale_group:  # by the programs that top-k leaves idle
        cursor = drain(job, chunk, cursor, phases.QUANTIZE, w8a8.items(job, chunk), w8a8.quantize_input, ())
    if not job.layer.routed.width:
        return cursor, chunk.counters + sync.SELECTED, spans
    else:
        cursor = drain(job, chunk, cursor, phases.ASSIGN, spans, assign.assign, ())
        if job.layer.scale_group:
            sync.wait(chunk.counters + sync.QUANTIZED, w8a8.items(job, chunk))
        cursor = _shared_gate_up(job, chunk, cursor)
        schedule.prefetch_guess(job, chunk, cursor)
        sync.wait(chunk.counters + sync.ASSIGNED, spans)
        tiles = tl.load(chunk.counters + sync.TILES)
        cursor = _experts(job, chunk, cursor, Routes(tiles, job.scratch.tile_ready, 0, 0, 0))
        return cursor, chunk.counters + sync.COMBINED, combine.items(job, chunk)


@triton.jit
def _score(job: Job, chunk: Chunk, cursor: tl.tuple) -> tl.tuple:
    if job.layer.norm.weight is not None:
        cursor = drain(job, chunk, cursor, phases.NORM, norm.items(job, chunk), norm.normalize, ())
        sync.wait(chunk.counters + sync.NORMED, norm.items(job, chunk))
    scored = logits.items(job, chunk)
    if job.tiling.fma_n:
        cursor = drain(job, chunk, cursor, phases.LOGITS, scored, logits.post, (), prepare=logits.start)
    elif job.layer.router.matrix is not None:
        cursor = drain(job, chunk, cursor, phases.LOGITS, scored, logits.score, ())
    if job.layer.shared_router is not None:
        cursor = drain(
            job, chunk, cursor, phases.LOGITS, logits.shared_items(job, chunk), logits.score_shared, ()
        )
    return cursor, scored


@triton.jit
def _shared_gate_up(job: Job, chunk: Chunk, cursor: tl.tuple) -> tl.tuple:
    """The shared expert needs no routes, so it keeps the memory busy while they are found."""
    if job.layer.shared.width:
        cursor = schedule.prepare(job, chunk, cursor, job.layer.shared, None, False)
        cursor = schedule.gate_up(job, chunk, cursor, phases.SHARED_GATE_UP, job.layer.shared, None)
    return cursor


@triton.jit
def _experts(job: Job, chunk: Chunk, cursor: tl.tuple, routes: Routes) -> tl.tuple:
    cursor = schedule.prepare(job, chunk, cursor, job.layer.routed, routes, False)
    first = cursor[1]
    cursor = schedule.gate_up(
        job,
        chunk,
        cursor,
        phases.CHAIN if job.layer.routed.chained else phases.GATE_UP,
        job.layer.routed,
        routes,
    )
    chains = cursor[1] - first if job.layer.routed.chained else 0
    cursor = schedule.prepare(job, chunk, cursor, job.layer.shared, None, True)
    cursor = schedule.prepare(job, chunk, cursor, job.layer.routed, routes, True)
    first_down = cursor[1]
    if job.layer.shared.width:
        cursor = schedule.down(job, chunk, cursor, phases.SHARED_DOWN, job.layer.shared, None)
    if job.tiling.direct_n:
        shared = cursor[1] - first_down
        return drain(
            job,
            chunk,
            cursor,
            phases.DOWN,
            direct.items(job),
            direct.project,
            (job.layer.routed, routes, shared),
            prepare=direct.prepare,
        )
    else:
        if not job.layer.routed.chained:
            cursor = schedule.down(job, chunk, cursor, phases.DOWN, job.layer.routed, routes)
        downs = chains + cursor[1] - first_down
        return drain(
            job,
            chunk,
            cursor,
            phases.COMBINE,
            combine.items(job, chunk),
            combine.add_up,
            (downs,),
            prepare=combine.wait,
        )

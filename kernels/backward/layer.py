"""The backward kernel: its phases, in the order of their tickets.

    select -> assign -> through down -> parameters -> through gate and up -> combine

Select, assign and combine are the forward pass's. They see a layer that is given its routes, and whose
output is d_x. Adapters add a phase of narrow products on either side of "through down".

Every phase needs all of an earlier one, so a program waits once between two phases and never within an item.
Triton's compile time grows with the cube of a kernel's loops, so products that are alike share one.
"""

import triton
import triton.language as tl

from .. import assign, combine, schedule, sync
from ..bundles import Chunk, Descriptors, Inputs, Item, Job, Layer, Outputs, Routes, Scratch, Tiling
from ..sync import drain
from . import experts, parameters
from .bundles import Bank, Several

PHASES = (
    "select", "assign", "first shrink", "through down", "second shrink", "parameters", "through gate/up",
    "combine",
)  # fmt: skip
SELECT, ASSIGN, FIRST_SHRINK, DOWN, SECOND_SHRINK, PARAMETERS, GATE_UP, COMBINE = map(
    tl.constexpr, range(len(PHASES))
)
_APART = tl.constexpr(16)  # words between the counters of two phases, which follow the forward pass's


@triton.jit(do_not_specialize=["tokens", "private"])
def moe_backward(
    inputs: Inputs,
    outputs: Outputs,
    scratch: Scratch,
    semaphores: tl.tensor,
    private: tl.int32,
    tokens: tl.int32,
    layer: Layer,
    tiling: Tiling,
    routed: Bank,
    shared: Bank,
    early: Several,  # each is `Several` `Outer`s that share a loop; these read the intermediate
    late: Several,  # and these do not
    gate_tma: tl.tensor_descriptor,
    up_tma: tl.tensor_descriptor,
    down_tma: tl.tensor_descriptor,
) -> None:
    tma = Descriptors(gate_tma, up_tma, down_tma)
    TRACED: tl.constexpr = outputs.trace is not None
    _run(
        Job(inputs, outputs, scratch, layer, tiling, tma, semaphores, TRACED),
        private, tokens, routed, shared, early, late,
    )  # fmt: skip


@triton.jit
def _run(
    job: Job, private: tl.tensor, tokens: tl.tensor, routed: Bank, shared: Bank, early: Several, late: Several
) -> None:
    ticket, counters = sync.enter(job, private)
    cursor = (ticket, tl.zeros_like(ticket))
    sync.leave(
        job,
        _phases(job, Chunk(0, tokens, tokens, counters, None, tokens), cursor, routed, shared, early, late),
    )


@triton.jit
def _phases(
    job: Job, chunk: Chunk, cursor: tl.tuple, routed: Bank, shared: Bank, early: Several, late: Several
) -> tl.tuple:
    spans = assign.spans(job, chunk)
    cursor = drain(job, chunk, cursor, SELECT, spans, assign.select, (0,))
    cursor = drain(job, chunk, cursor, ASSIGN, spans, assign.assign, ())
    sync.wait(chunk.counters + sync.ASSIGNED, spans)
    routes = Routes(tl.load(chunk.counters + sync.TILES), 0, 0, 0, 0)

    if routed.first_shrinks.length + shared.first_shrinks.length:
        first = cursor[1]
        cursor = _shrinks(job, chunk, cursor, FIRST_SHRINK, routed.first_shrinks, routes)
        cursor = _shrinks(job, chunk, cursor, FIRST_SHRINK, shared.first_shrinks, None)
        sync.wait(_counter(chunk, FIRST_SHRINK), cursor[1] - first)

    first = cursor[1]
    cursor = _through_down(job, chunk, cursor, routed, routes)
    cursor = _through_down(job, chunk, cursor, shared, None)
    sync.wait(_counter(chunk, DOWN), cursor[1] - first)

    if routed.second_shrinks.length + shared.second_shrinks.length:
        first = cursor[1]
        cursor = _shrinks(job, chunk, cursor, SECOND_SHRINK, routed.second_shrinks, routes)
        cursor = _shrinks(job, chunk, cursor, SECOND_SHRINK, shared.second_shrinks, None)
        sync.wait(_counter(chunk, SECOND_SHRINK), cursor[1] - first)

    first = cursor[1]
    cursor = _parameters(job, chunk, cursor, early, _counter(chunk, PARAMETERS))
    readers = cursor[1] - first
    cursor = _parameters(job, chunk, cursor, late, None)

    if job.outputs.y is not None:
        if early.length:  # the partial sums take the intermediate's memory
            sync.wait(_counter(chunk, PARAMETERS), readers)
        first = cursor[1]
        cursor = _through_gate_up(job, chunk, cursor, routed, routes)
        cursor = _through_gate_up(job, chunk, cursor, shared, None)
        items, partials = combine.items(job, chunk), cursor[1] - first
        cursor = drain(job, chunk, cursor, COMBINE, items, combine.add_up, (partials,), prepare=combine.wait)
    return cursor


@triton.jit
def _counter(chunk: Chunk, phase: tl.constexpr) -> tl.tensor:
    """A phase's finished items."""
    return chunk.counters + (sync.PROJECTED if phase == GATE_UP else sync.COUNTERS + _APART * phase)


@triton.jit
def _shrinks(
    job: Job, chunk: Chunk, cursor: tl.tuple, phase: tl.constexpr, shrinks: Several, routes: Routes
) -> tl.tuple:
    for index in tl.static_range(shrinks.length):
        items = assign.tile_count(job, chunk, routes) * _shrink_items(shrinks.each[index])
        cursor = drain(job, chunk, cursor, phase, items, _shrink_item, (phase, shrinks.each[index], routes))
    return cursor


@triton.jit
def _shrink_items(alike: Several) -> tl.constexpr:
    return alike.length * triton.cdiv(alike.each[0].rank, alike.each[0].adapter.tile.n)


@triton.jit
def _shrink_item(
    job: Job, chunk: Chunk, item: Item, phase: tl.constexpr, alike: Several, routes: Routes
) -> tl.tensor:
    experts.shrink(job, chunk, item.index, alike, routes)
    return _counter(chunk, phase)


@triton.jit
def _through_down(job: Job, chunk: Chunk, cursor: tl.tuple, bank: Bank, routes: Routes) -> tl.tuple:
    if bank.width:
        cursor = _by_tiles(
            job, chunk, cursor, DOWN, experts.through_down, bank, routes, bank.width, bank.down.tile.n
        )
        if bank.down_bias is not None:
            cursor = _by_tiles(job, chunk, cursor, DOWN, experts.through_down_bias, bank, routes, 1, 1)
    return cursor


@triton.jit
def _through_gate_up(job: Job, chunk: Chunk, cursor: tl.tuple, bank: Bank, routes: Routes) -> tl.tuple:
    if bank.width:
        cursor = _by_tiles(
            job,
            chunk,
            cursor,
            GATE_UP,
            experts.through_gate_up,
            bank,
            routes,
            job.layer.hidden,
            bank.gate_up.tile.n,
        )
    return cursor


@triton.jit
def _parameters(job: Job, chunk: Chunk, cursor: tl.tuple, outers: Several, counter: tl.tensor) -> tl.tuple:
    for index in tl.static_range(outers.length):
        cursor = drain(
            job, chunk, cursor, PARAMETERS, parameters.items(outers.each[index]), parameters.gradient,
            (outers.each[index], counter), job.tiling.draw_ahead, True,
        )  # fmt: skip
    return cursor


@triton.jit
def _by_tiles(
    job: Job,
    chunk: Chunk,
    cursor: tl.tuple,
    phase: tl.constexpr,
    body: tl.constexpr,
    what: tl.tuple,
    routes: Routes,
    COLUMNS: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """An item for each tile of pairs and each N of the result's columns."""
    items = assign.tile_count(job, chunk, routes) * triton.cdiv(COLUMNS, N)
    return drain(
        job, chunk, cursor, phase, items, _tile_item, (phase, body, what, routes, COLUMNS, N),
        job.tiling.draw_ahead, True,
    )  # fmt: skip


@triton.jit
def _tile_item(
    job: Job,
    chunk: Chunk,
    item: Item,
    phase: tl.constexpr,
    body: tl.constexpr,
    what: tl.tuple,
    routes: Routes,
    COLUMNS: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    tile, column = schedule.locate(job, item.index, assign.tile_count(job, chunk, routes), COLUMNS, N)
    schedule.run_tile(job, chunk, item, what, routes, tile, column, body)
    return _counter(chunk, phase)

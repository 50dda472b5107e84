"""Gives each (token, choice) pair its place: a row of a tile, whose pairs all chose one expert.

With many tokens, `select` counts each span of tokens, and `assign` sums the counts into tables. With
few, every program works the places out in registers. In both, an expert's pairs keep their order.
"""

import triton
import triton.language as tl

from . import capacity, route, sync
from .bundles import Chunk, Item, Job, Routes
from .memory import store_tokens
from .portable import condition, load_barrier, uniform


@triton.jit
def spans(job: Job, chunk: Chunk) -> tl.tensor:
    return tl.cdiv(chunk.tokens, _span_tokens(job, chunk))


@triton.jit
def select(job: Job, chunk: Chunk, item: Item, scored: tl.tensor) -> tl.tensor:
    """Top-k for a span of tokens, and how many of its pairs each expert gets."""
    if job.layer.routed.width:
        E: tl.constexpr = job.layer.routed.experts
        counts = job.scratch.counts + item.index * E
        experts = tl.arange(0, triton.next_power_of_2(E))
        tl.store(counts + experts, 0, experts < E)
        _clear_tiles(job, chunk, item)
    if job.tiling.chunked and item.index == 0:
        tl.store(chunk.next_counters + tl.arange(0, sync.COUNTERS), 0)
    if job.layer.router.matrix is not None:
        sync.wait(chunk.counters + sync.SCORED, scored, item.record)

    first, end = _span(job, chunk, item)
    start = first
    while condition(start < end, disable_licm=True):
        ids, weights = route.choose(job, chunk, start)
        route.report(job, chunk, start, ids, weights)
        if job.layer.routed.width:
            ids = route.localize(job, ids)
            flat = tl.ravel(ids)
            tl.debug_barrier()  # the counts so far come from other threads
            counted = tl.where(start > first, flat, -1)  # the first step saves itself the round trip
            positions = _positions(flat) + tl.load(counts + counted, counted >= 0, 0)
            tl.debug_barrier()
            tl.atomic_add(counts + flat, 1, mask=flat >= 0, sem="relaxed")
            _store_pairs(job, chunk, job.scratch.ids, start, ids)
            _store_pairs(job, chunk, job.scratch.weights, start, weights)
            _store_pairs(job, chunk, job.scratch.positions, start, positions.reshape(ids.shape))
        start += job.tiling.select_m
    return chunk.counters + sync.SELECTED


@triton.jit
def assign(job: Job, chunk: Chunk, item: Item) -> tl.tensor:
    """The prefix sums over spans and experts, and the tables' entries for one span's pairs."""
    ROWS: tl.constexpr = job.tiling.block_m
    sync.wait(chunk.counters + sync.SELECTED, spans(job, chunk), item.record)
    earlier, totals = _count_spans(job, chunk, item.index)
    if job.layer.controls.capacity:
        totals = capacity.admit(job, chunk, item, totals)
    tiles = tl.cdiv(totals, ROWS)
    starts = (tl.cumsum(tiles, 0) - tiles) * ROWS
    if item.index == 0:
        tl.store(chunk.counters + sync.TILES, tl.sum(tiles))
        if job.scratch.expert_starts is not None:
            experts = tl.arange(0, totals.shape[0])
            tl.store(job.scratch.expert_starts + experts, starts, experts < job.layer.routed.experts)
            tl.store(job.scratch.expert_sizes + experts, totals, experts < job.layer.routed.experts)

    first, end = _span(job, chunk, item)
    start, end = first * job.layer.routed.choices, end * job.layer.routed.choices
    while start < end:
        pairs = start + tl.arange(0, job.tiling.threads)
        ids = tl.load(job.scratch.ids + pairs, pairs < end, -1)
        positions = tl.load(job.scratch.positions + pairs, pairs < end, 0)
        known = tl.maximum(ids, 0)
        if job.layer.controls.capacity:
            over = (ids >= 0) & (positions >= tl.gather(totals - earlier, known, 0))
            capacity.drop(job, chunk, pairs, over)
            ids = tl.where(over, -1, ids)
        places = tl.gather(starts + earlier, known, 0) + positions
        tl.store(job.scratch.tile_pairs + places, pairs, ids >= 0)
        # The pair in a tile's first row describes the tile.
        tile, leads = places // ROWS, (ids >= 0) & (places % ROWS == 0)
        sizes = tl.minimum(tl.gather(starts + totals, known, 0) - places, ROWS)
        tl.store(job.scratch.tile_experts + tile, ids, leads)
        tl.store(job.scratch.tile_sizes + tile, sizes, leads)
        tl.store(job.scratch.tile_ready + tile, 0, leads)
        start += job.tiling.threads
    return chunk.counters + sync.ASSIGNED


@triton.jit
def admit_few(job: Job, chunk: Chunk, ids: tl.tensor) -> tl.tensor:
    """Local ids, with -1 for each pair that finds no room."""
    if job.layer.controls.capacity:
        positions = _positions(tl.ravel(ids)).reshape(ids.shape)
        ids = tl.where((ids >= 0) & (positions >= capacity.limit(job, chunk)), -1, ids)
    return ids


@triton.jit
def place_few(job: Job, ids: tl.tensor) -> tl.tuple:
    """The number of tiles. For each flat pair: its place among all experts' rows, and the tile that it leads.

    Tiles are in the order of their first pairs. No memory is accessed.
    """
    PAIRS: tl.constexpr = ids.shape[0]
    if job.tiling.single_token:
        return job.layer.routed.choices, (ids * PAIRS, tl.arange(0, PAIRS))
    else:
        positions = _positions(ids)
        leads = ((ids >= 0) & (positions % job.tiling.block_m == 0)).to(tl.int32)
        places = tl.where(ids >= 0, ids * max(PAIRS, job.tiling.block_m) + positions, -1)
        return uniform(tl.sum(leads)), (places, tl.where(leads == 1, tl.cumsum(leads, 0) - 1, -1))


@triton.jit
def record_few(job: Job, chunk: Chunk, item: Item, ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Write what the caller and the combine need of routes that are otherwise only in registers."""
    if job.layer.controls.capacity:
        local = route.localize(job, ids)
        over = admit_few(job, chunk, local) != local
        capacity.report(job, over)
        weights = tl.where(over, 0.0, weights)
    route.report(job, chunk, 0, ids, weights)
    if job.scratch.weights is not None:
        _store_pairs(job, chunk, job.scratch.weights, 0, weights)
    if job.scratch.ids is not None:
        _store_pairs(job, chunk, job.scratch.ids, 0, admit_few(job, chunk, route.localize(job, ids)))
        return chunk.counters + sync.SELECTED


@triton.jit
def tile_count(job: Job, chunk: Chunk, routes: Routes) -> tl.tensor:
    return tl.cdiv(chunk.live, job.tiling.block_m) if routes is None else routes.tiles


@triton.jit
def tile_head(job: Job, chunk: Chunk, routes: Routes, tile: tl.tensor) -> tl.tuple:
    """A tile's expert, and its number of pairs or, with few tokens, its first place."""
    ROWS: tl.constexpr = job.tiling.block_m
    if routes is None:
        return 0, tl.minimum(chunk.live - tile * ROWS, ROWS)
    elif job.tiling.few_tokens:
        first = tl.max(tl.where(routes.places[1] == tile, routes.places[0], 0))
        return first // (
            routes.ids.shape[0] if job.tiling.single_token else max(routes.ids.shape[0], ROWS)
        ), first
    else:
        return tl.load(job.scratch.tile_experts + tile), tl.load(job.scratch.tile_sizes + tile)


@triton.jit
def tile_pairs(job: Job, routes: Routes, tile: tl.tensor, size: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's first ROWS pairs, which of them exist, and their routing weights, padded to a power of two."""
    rows = tl.arange(0, triton.next_power_of_2(ROWS))
    places = tile * job.tiling.block_m + rows
    if routes is None:
        return places, rows < size, 1.0
    elif job.tiling.single_token:
        weight = tl.sum(tl.where(routes.places[1] == tile, routes.weights, 0.0))
        return tl.full((ROWS,), tile, tl.int32), rows == 0, tl.full((ROWS,), weight, tl.float32)
    elif job.tiling.few_tokens:
        K: tl.constexpr = job.layer.routed.choices
        PADDED: tl.constexpr = triton.next_power_of_2(K)
        flat = tl.arange(0, routes.ids.shape[0])
        match = routes.places[0][None, :] == (size + rows)[:, None]
        pairs = tl.max(tl.where(match, (flat // PADDED * K + flat % PADDED)[None, :], -1), 1)
        return tl.maximum(pairs, 0), pairs >= 0, tl.sum(tl.where(match, routes.weights[None, :], 0.0), 1)
    else:
        table = job.scratch.tile_pairs + places
        pairs = tl.load(table) if rows.shape[0] == ROWS else tl.load(table, rows < ROWS, -1)
        return tl.maximum(pairs, 0), pairs >= 0, tl.load(job.scratch.weights + pairs, pairs >= 0, 0)


@triton.jit
def _clear_tiles(job: Job, chunk: Chunk, item: Item) -> None:
    """Mark a span's share of the tiles' rows as empty, so that reading a tile needs no size first."""
    STEP: tl.constexpr = 4 * job.tiling.threads
    pairs = chunk.tokens * job.layer.routed.choices
    end = tl.minimum(pairs, pairs // job.tiling.block_m + job.layer.routed.experts) * job.tiling.block_m
    start = item.index * STEP
    while start < end:
        places = start + tl.arange(0, STEP)
        tl.store(job.scratch.tile_pairs + places, -1, places < end)
        start += spans(job, chunk) * STEP


@triton.jit
def _positions(ids: tl.tensor) -> tl.tensor:
    """How many earlier entries hold the same id."""
    index = tl.arange(0, ids.shape[0])
    keys = ids * ids.shape[0] + index
    # Those entries, and no others, have a key between 1 and `index` below this one's.
    gaps = (keys[None, :] - 1 - keys[:, None]).to(tl.uint32, bitcast=True)
    return tl.sum((gaps < index.to(tl.uint32)[None, :]).to(tl.int32), 0)


@triton.jit
def _span_tokens(job: Job, chunk: Chunk) -> tl.tensor:
    return tl.cdiv(chunk.tokens, job.tiling.spans * job.tiling.select_m) * job.tiling.select_m


@triton.jit
def _span(job: Job, chunk: Chunk, item: Item) -> tl.tuple:
    size = _span_tokens(job, chunk)
    return item.index * size, tl.minimum((item.index + 1) * size, chunk.tokens)


@triton.jit
def _count_spans(job: Job, chunk: Chunk, own: tl.tensor) -> tl.tuple:
    """Each expert's pairs in the spans before `own`, and in all spans."""
    E: tl.constexpr = job.layer.routed.experts
    PADDED: tl.constexpr = triton.next_power_of_2(E)
    STEP: tl.constexpr = min(16 * job.tiling.threads // PADDED, job.tiling.spans)
    PARTS: tl.constexpr = 4 if STEP <= 8 else 1  # with many experts, a step would hold too few spans
    experts = tl.arange(0, PADDED)[None, :]
    earlier = tl.zeros((STEP, PADDED), tl.int32)
    totals = earlier
    start, end = 0, spans(job, chunk)
    while start < end:
        first = tl.arange(0, STEP)[:, None] + start
        loaded: tl.tuple = ()
        for part in tl.static_range(PARTS):
            span = first + part * STEP
            loaded += (tl.load(job.scratch.counts + span * E + experts, (span < end) & (experts < E), 0),)
        zero = load_barrier()
        for part in tl.static_range(PARTS):
            counts = loaded[part] + zero
            earlier += tl.where(first + part * STEP < own, counts, 0)
            totals += counts
        start += PARTS * STEP
    return tl.sum(earlier, 0), tl.sum(totals, 0)


@triton.jit
def _store_pairs(job: Job, chunk: Chunk, table: tl.tensor, start: tl.tensor, values: tl.tensor) -> None:
    store_tokens(table, chunk, start, job.layer.router.top_k, values)

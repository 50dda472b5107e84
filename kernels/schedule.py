"""Cuts the expert phases into items, and turns a ticket into its tile of pairs and its weight rows.

An item takes one block of rows. A bank that comes with no routes is the shared expert.
"""

import triton
import triton.language as tl

from . import assign, chain, experts, phases, prefetch, sync
from .bundles import Bank, Chunk, Item, Job, Routes
from .experts import Task, progress


@triton.jit
def gate_up(
    job: Job, chunk: Chunk, cursor: tl.tuple, phase: tl.constexpr, bank: Bank, routes: Routes
) -> tl.tuple:
    items = assign.tile_count(job, chunk, routes) * triton.cdiv(bank.width, job.tiling.gate_up.n)
    return sync.drain(
        job, chunk, cursor, phase, items, _gate_up_item, (bank, routes), job.tiling.draw_ahead, bank.chained
    )


@triton.jit
def down(
    job: Job, chunk: Chunk, cursor: tl.tuple, phase: tl.constexpr, bank: Bank, routes: Routes
) -> tl.tuple:
    items = assign.tile_count(job, chunk, routes) * triton.cdiv(job.layer.hidden, job.tiling.down.n)
    return sync.drain(
        job, chunk, cursor, phase, items, _down_item, (bank, routes), job.tiling.draw_ahead, True
    )


@triton.jit
def prepare(
    job: Job,
    chunk: Chunk,
    cursor: tl.tuple,
    bank: Bank,
    routes: Routes,
    DOWN: tl.constexpr,
) -> tl.tuple:
    """What gate and up, or down, need of their input: products with the adapters' A, and reordered copies."""
    SHRINKS: tl.constexpr = bank.down_shrinks if DOWN else bank.up_shrinks
    COPIES: tl.constexpr = bank.down_copies if DOWN else bank.up_copies
    if SHRINKS:
        items = assign.tile_count(job, chunk, routes) * SHRINKS
        cursor = sync.drain(
            job,
            chunk,
            cursor,
            phases.SHRINK,
            items,
            _shrink_down_item if DOWN else _shrink_up_item,
            (bank, routes),
        )
    if COPIES:
        items = assign.tile_count(job, chunk, routes) * COPIES
        cursor = sync.drain(
            job,
            chunk,
            cursor,
            phases.REORDER,
            items,
            _reorder_down_item if DOWN else _reorder_up_item,
            (bank, routes),
        )
    return cursor


@triton.jit
def prefetch_guess(job: Job, chunk: Chunk, cursor: tl.tuple) -> None:
    """Before the routes are known: take the ticket in hand for a gate/up item, and each expert for a tile."""
    if job.tiling.prefetch and job.layer.routed.width:
        E: tl.constexpr = job.layer.routed.experts
        N: tl.constexpr = job.tiling.gate_up.n
        index = cursor[0] - cursor[1]
        if index < E * triton.cdiv(job.layer.routed.width, N):
            expert, row = locate(job, index, tl.full((), E, tl.int32), job.layer.routed.width, N)
            prefetch.guess(job, chunk, job.layer.routed, expert, row)


@triton.jit
def locate(job: Job, index: tl.tensor, tiles: tl.tensor, ROWS: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    """An item's tile and first weight row. A group of tiles walks the rows together, to share them in L2."""
    GROUP: tl.constexpr = job.tiling.group_m
    BLOCKS: tl.constexpr = triton.cdiv(ROWS, N)
    if GROUP == 1:
        return index // BLOCKS, index % BLOCKS * N
    else:
        first, within = index // (GROUP * BLOCKS) * GROUP, index % (GROUP * BLOCKS)
        size = tl.minimum(tiles - first, GROUP)
        return first + within % size, within // size * N


@triton.jit
def _gate_up_item(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes) -> tl.tensor:
    tiles = assign.tile_count(job, chunk, routes)
    tile, row = locate(job, item.index, tiles, bank.width, job.tiling.gate_up.n)
    run_tile(job, chunk, item, bank, routes, tile, row, chain.tile if bank.chained else experts.gate_up_tile)
    return chunk.counters + sync.PROJECTED if bank.chained else progress(job, chunk, routes, tile, 0)[0]


@triton.jit
def _down_item(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes) -> tl.tensor:
    tiles = assign.tile_count(job, chunk, routes)
    tile, row = locate(job, item.index, tiles, job.layer.hidden, job.tiling.down.n)
    run_tile(job, chunk, item, bank, routes, tile, row, experts.down_tile)
    return chunk.counters + sync.PROJECTED


@triton.jit
def _shrink_up_item(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes) -> tl.tensor:
    tile, block = item.index // bank.up_shrinks, item.index % bank.up_shrinks // bank.up_adapter.parts
    row = block * bank.up_adapter.tile.n
    run_tile(job, chunk, item, bank, routes, tile, row, experts.shrink_up_tile)
    return progress(job, chunk, routes, tile, 0)[0]


@triton.jit
def _shrink_down_item(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes) -> tl.tensor:
    tile, row = item.index // bank.down_shrinks, item.index % bank.down_shrinks * bank.down_adapter.tile.n
    run_tile(job, chunk, item, bank, routes, tile, row, experts.shrink_down_tile)
    return progress(job, chunk, routes, tile, 0)[0]


@triton.jit
def _reorder_up_item(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes) -> tl.tensor:
    tile, row = item.index // bank.up_copies, item.index % bank.up_copies
    run_tile(job, chunk, item, bank, routes, tile, row, experts.reorder_up_tile)
    return progress(job, chunk, routes, tile, 0)[0]


@triton.jit
def _reorder_down_item(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes) -> tl.tensor:
    tile, row = item.index // bank.down_copies, item.index % bank.down_copies
    run_tile(job, chunk, item, bank, routes, tile, row, experts.reorder_down_tile)
    return progress(job, chunk, routes, tile, 0)[0]


@triton.jit
def run_tile(
    job: Job,
    chunk: Chunk,
    item: Item,
    bank: Bank,
    routes: Routes,
    tile: tl.tensor,
    row: tl.tensor,
    body: tl.constexpr,
) -> None:
    """Run `body` on a tile's `Task`. `bank` is only passed on, so it can be any bundle."""
    expert, size = assign.tile_head(job, chunk, routes, tile)
    # The tables are read before the branches, in one round trip.
    full = assign.tile_pairs(job, routes, tile, size, job.tiling.block_m)
    if job.tiling.tail_m != 0:
        tail = assign.tile_pairs(job, routes, tile, size, job.tiling.tail_m)
        if size <= job.tiling.tail_m:
            body(job, chunk, item, bank, routes, Task(tile, expert, row, *tail))
    # Under an `else`, the arms' shared memory would add up.
    if job.tiling.tail_m == 0 or size > job.tiling.tail_m:
        body(job, chunk, item, bank, routes, Task(tile, expert, row, *full))

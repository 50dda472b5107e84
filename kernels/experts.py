"""The expert GEMMs: one tile of pairs times blocks of its expert's weight rows.

A tile's items all release one counter, in this order: shrink and reorder, gate/up, the same for down.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import adapters, assign, logits, prefetch, reorder, sync
from .activations import activate
from .bundles import Bank, Block, Chunk, Item, Job, Matrix, Routes
from .gemm import multiply
from .memory import layer_input, load_vector, output_rows, store_rows
from .quant import w8a8


class Task(NamedTuple):
    """One item's operands."""

    tile: tl.tensor
    expert: tl.tensor
    row: tl.tensor  # the first weight row, or the number of a reordering item
    pairs: tl.tensor
    live: tl.tensor
    weights: tl.tensor


@triton.jit
def prepared(bank: Bank) -> tl.constexpr:
    """The items of each tile that come before its gate/up items."""
    return bank.up_shrinks + bank.up_copies


@triton.jit
def activated(job: Job, bank: Bank) -> tl.constexpr:
    """The items of each tile up to its last gate/up item."""
    return prepared(bank) + triton.cdiv(bank.width, job.tiling.gate_up.n)


@triton.jit
def prepared_down(job: Job, bank: Bank) -> tl.constexpr:
    """The items of each tile that come before its down items."""
    return activated(job, bank) + bank.down_shrinks + bank.down_copies


@triton.jit
def progress(job: Job, chunk: Chunk, routes: Routes, tile: tl.tensor, ITEMS: tl.constexpr) -> tl.tuple:
    """A tile's counter, and its value once the tile's first ITEMS items are done."""
    if routes is None:
        return chunk.counters + sync.SHARED_READY, assign.tile_count(job, chunk, None) * ITEMS
    elif job.tiling.direct_n:  # a direct item needs every tile
        return routes.ready, routes.tiles * ITEMS
    elif job.tiling.few_tokens:  # all programs poll at once
        return routes.ready + (tile % sync.TILE_LINES * sync.LINE + tile // sync.TILE_LINES), ITEMS
    else:
        return routes.ready + tile, ITEMS


@triton.jit
def gate_up_tile(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    SHARED: tl.constexpr = routes is None
    values = intermediate(job, chunk, bank, routes, task)
    columns = task.row + tl.arange(0, job.tiling.gate_up.n)
    buffer = job.scratch.shared_intermediate if SHARED else job.scratch.intermediate
    if bank.scale_group:
        scales = job.scratch.shared_intermediate_scales if SHARED else job.scratch.intermediate_scales
        w8a8.store(buffer, scales, task.pairs, task.live, task.row, bank.width, bank.scale_group, values)
        if bank.down_adapter is not None:
            adapters.store(low_rows(job, bank, task.pairs, SHARED), task.live, columns, bank.width, values)
    else:
        store_rows(buffer, task.pairs, task.live, columns, bank.width, values)


@triton.jit
def intermediate(job: Job, chunk: Chunk, bank: Bank, routes: Routes, task: Task) -> tl.tensor:
    """The task's columns of the activated product with gate and up, in fp32."""
    N: tl.constexpr = job.tiling.gate_up.n
    BOTH: tl.constexpr = 2 if bank.interleaved else 1
    SHARED: tl.constexpr = routes is None
    slots = adapters.choose(job, chunk, bank.up_adapter, task.pairs // bank.choices, task.live)
    prefetch.factor(job, bank.gate_adapter, Block(task.expert, task.row, N, bank.width, 0))
    prefetch.factor(job, bank.up_adapter, Block(task.expert, task.row, N, bank.width, 0))
    if bank.up_copies:
        sync.wait(*progress(job, chunk, routes, task.tile, prepared(bank)))
    up, gate = multiply(
        _gate_up_input(job, chunk, bank, task.pairs // bank.choices),
        task.live,
        Block(task.expert, task.row * BOTH, N * BOTH, bank.width * BOTH, job.layer.hidden, bank.gate_to_up),
        job.tiling.gate_up,
        bank.up,
        None if SHARED else job.tma.up,
        bank.gate,
        None if SHARED else job.tma.gate,
        low=low_rows(job, bank, task.pairs, SHARED) if bank.up_copies else None,
    )
    # With more items, the memory is busy anyway.
    IDLES: tl.constexpr = job.tiling.few_tokens == 1 or job.tiling.direct_n or bank.chained
    if job.tiling.prefetch and job.tiling.few_tokens and IDLES and not SHARED:
        prefetch.hand_over(job, bank, task.tile, task.expert, task.row)
    if bank.interleaved:
        gate, up = tl.split(up.reshape(up.shape[0], N, 2))
    if bank.up_adapter is not None:
        up, gate = adapters.expand(
            job, slots, low_rows(job, bank, task.pairs, SHARED),
            progress(job, chunk, routes, task.tile, prepared(bank)),
            Block(task.expert, task.row, N, bank.width, bank.up_adapter.rank), job.tiling.gate_up,
            up, bank.up_adapter, gate, bank.gate_adapter,
        )  # fmt: skip
    GATED: tl.constexpr = bank.gate is not None or bank.interleaved or bank.gate_adapter is not None
    columns = task.row + tl.arange(0, N)
    products = job.outputs.shared_products if SHARED else job.outputs.products
    if products is not None:
        PARTS: tl.constexpr = 2 if GATED else 1
        products = output_rows(products, chunk, bank.choices * PARTS * bank.width)
        if GATED:
            store_rows(products, task.pairs * 2, task.live, columns, bank.width, gate)
        store_rows(products, task.pairs * PARTS + (PARTS - 1), task.live, columns, bank.width, up)
    if job.layer.weight_on_input and not SHARED:
        gate, up = gate * task.weights[:, None], up * task.weights[:, None]
    gate = add_bias(gate, bank.gate_bias, task.expert, columns, bank.width)
    up = add_bias(up, bank.up_bias, task.expert, columns, bank.width)
    values = activate(job.layer.activation, gate if GATED else None, up)
    if job.outputs.activations is not None and not SHARED:
        activations = output_rows(job.outputs.activations, chunk, bank.choices * bank.width)
        store_rows(activations, task.pairs, task.live, columns, bank.width, values)
    return values


@triton.jit
def down_tile(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    H: tl.constexpr = job.layer.hidden
    N: tl.constexpr = job.tiling.down.n
    SHARED: tl.constexpr = routes is None
    WAITS_FIRST: tl.constexpr = bank.down_adapter is not None and bank.down_adapter.waits_first
    if job.tiling.prefetch and job.tiling.few_tokens == 1 and SHARED:
        prefetch.rows(job, bank.down, Block(task.expert, task.row, N, H, bank.width), prefetch.HEAD)
    slots = adapters.choose(job, chunk, bank.down_adapter, task.pairs // bank.choices, task.live)
    prefetch.factor(job, bank.down_adapter, Block(task.expert, task.row, N, H, 0))
    weights = tl.full((), 1.0, tl.float32) if job.layer.weight_on_input else task.weights
    if SHARED and job.layer.shared_router is not None:
        sync.wait(chunk.counters + sync.SHARED_SCORED, logits.shared_items(job, chunk))
        weights = tl.sigmoid(tl.load(job.scratch.shared_logits + task.pairs, task.live, 0))
    needed = prepared_down(job, bank) if WAITS_FIRST or bank.down_copies else activated(job, bank)
    sync.wait(*progress(job, chunk, routes, task.tile, needed), item.record)
    out, _ = multiply(
        _down_input(job, bank, task.pairs, SHARED),
        task.live,
        Block(task.expert, task.row, N, H, bank.width),
        job.tiling.down,
        bank.down,
        None if SHARED else job.tma.down,
        low=low_rows(job, bank, task.pairs, SHARED) if bank.down_copies else None,
    )
    if bank.down_adapter is not None:
        out, _ = adapters.expand(
            job, slots, low_rows(job, bank, task.pairs, SHARED),
            progress(job, chunk, routes, task.tile, prepared_down(job, bank)),
            Block(task.expert, task.row, N, H, bank.down_adapter.rank), job.tiling.down,
            out, bank.down_adapter, out,
        )  # fmt: skip
    columns = task.row + tl.arange(0, N)
    out = add_bias(out, bank.down_bias, task.expert, columns, H)
    if len(weights.shape) == 1:
        out *= weights[:, None]
    partial = job.scratch.shared_partial if SHARED else job.scratch.partial
    store_rows(partial, task.pairs, task.live, columns, H, out)


@triton.jit
def shrink_up_tile(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    tokens = task.pairs // bank.choices
    adapters.shrink(
        job,
        layer_input(job, chunk, tokens),
        adapters.choose(job, chunk, bank.up_adapter, tokens, task.live),
        low_rows(job, bank, task.pairs, routes is None),
        Block(
            task.expert,
            task.row,
            bank.up_adapter.tile.n,
            bank.up_adapter.rank,
            job.layer.hidden,
            rounded=True,
        ),
        bank.up_adapter,
        bank.gate_adapter,
        item.index % bank.up_adapter.parts,
    )


@triton.jit
def shrink_down_tile(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    SHARED: tl.constexpr = routes is None
    slots = adapters.choose(job, chunk, bank.down_adapter, task.pairs // bank.choices, task.live)
    low = low_rows(job, bank, task.pairs, SHARED)
    sync.wait(*progress(job, chunk, routes, task.tile, activated(job, bank)), item.record)
    adapters.shrink(
        job,
        (low, 1) if bank.scale_group else _down_input(job, bank, task.pairs, SHARED),
        slots,
        low,
        Block(
            task.expert, task.row, bank.down_adapter.tile.n, bank.down_adapter.rank, bank.width, rounded=True
        ),
        bank.down_adapter,
        None,
    )


@triton.jit
def reorder_up_tile(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    H: tl.constexpr = job.layer.hidden
    PAIRS: tl.constexpr = job.tiling.block_m // bank.up_copies
    for first in range(0, PAIRS, reorder.step(PAIRS, H)):
        pairs = reorder.pick(task.pairs, task.live, task.row * PAIRS + first, reorder.step(PAIRS, H))
        x, stride = layer_input(job, chunk, tl.maximum(pairs, 0) // bank.choices)
        low = low_rows(job, bank, pairs, routes is None)
        reorder.copy((x, stride), pairs >= 0, low, bank.up, Block(task.expert, 0, 0, 0, H))
        if bank.gate is not None and bank.gate.code != 0 and not bank.gate.shared_order:  # type: ignore[attr-defined]
            reorder.copy((x, stride), pairs >= 0, low, bank.gate, Block(task.expert, 0, 0, 0, H))


@triton.jit
def reorder_down_tile(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    SHARED: tl.constexpr = routes is None
    sync.wait(*progress(job, chunk, routes, task.tile, activated(job, bank)), item.record)
    PAIRS: tl.constexpr = job.tiling.block_m // bank.down_copies
    for first in range(0, PAIRS, reorder.step(PAIRS, bank.width)):
        pairs = reorder.pick(task.pairs, task.live, task.row * PAIRS + first, reorder.step(PAIRS, bank.width))
        reorder.copy(
            _down_input(job, bank, pairs, SHARED),
            pairs >= 0,
            low_rows(job, bank, pairs, SHARED),
            bank.down,
            Block(task.expert, 0, 0, 0, bank.width),
        )


@triton.jit
def low_rows(job: Job, bank: Bank, pairs: tl.tensor, SHARED: tl.constexpr) -> tl.tensor:
    return (job.scratch.shared_low if SHARED else job.scratch.low) + pairs.to(tl.int64) * bank.low_columns


@triton.jit
def _gate_up_input(job: Job, chunk: Chunk, bank: Bank, tokens: tl.tensor) -> tl.tuple:
    if bank.scale_group:
        H: tl.constexpr = job.layer.hidden
        return w8a8.operand(job.scratch.x_codes, job.scratch.x_scales, tokens, H, job.layer.scale_group)
    else:
        return layer_input(job, chunk, tokens)


@triton.jit
def _down_input(job: Job, bank: Bank, pairs: tl.tensor, SHARED: tl.constexpr) -> tl.tuple:
    intermediate = job.scratch.shared_intermediate if SHARED else job.scratch.intermediate
    if bank.scale_group:
        scales = job.scratch.shared_intermediate_scales if SHARED else job.scratch.intermediate_scales
        return w8a8.operand(intermediate, scales, pairs, bank.width, bank.scale_group)
    else:
        return intermediate + pairs.to(tl.int64) * bank.width, 1


@triton.jit
def add_bias(x: tl.tensor, bias: Matrix, expert: tl.tensor, columns: tl.tensor, N: tl.constexpr) -> tl.tensor:
    if bias is not None:
        x += load_vector(bias, expert, columns, columns < N)[None, :]
    return x

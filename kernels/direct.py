"""The down product and the combine in one item, for a handful of pairs. That saves a wait.

An item owns a few output columns. It stacks those rows of each pair's expert into one block, multiplies the
block by every pair's intermediate, and keeps the products that belong together.
"""

import triton
import triton.language as tl

from . import adapters, combine, controls, sync
from .bundles import Bank, Block, Chunk, Item, Job, Routes
from .experts import activated, low_rows, prepared_down, progress
from .gemm import multiply
from .memory import load_vector


@triton.jit
def items(job: Job) -> tl.tensor:
    return triton.cdiv(job.layer.hidden, job.tiling.direct_n)


@triton.jit
def prepare(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, shared: tl.tensor) -> tl.tuple:
    """Each row's expert, routing weight and adapter, and the pairs that exist. Then the wait."""
    N: tl.constexpr = job.tiling.down.n
    PADDED: tl.constexpr = triton.next_power_of_2(bank.choices)
    owners, flat = tl.arange(0, N) // job.tiling.direct_n, tl.arange(0, max(N // job.tiling.direct_n, 16))
    experts, weights = tl.gather(routes.ids, owners, 0), tl.gather(routes.weights, owners, 0)
    live = (flat // PADDED < chunk.live) & (flat % PADDED < bank.choices)
    if job.layer.masked:
        live &= tl.gather(routes.ids, tl.minimum(flat, routes.ids.shape[0] - 1), 0) >= 0
    slots = adapters.choose(job, chunk, bank.down_adapter, owners // PADDED, experts >= 0)
    sync.wait(*progress(job, chunk, routes, 0, activated(job, bank)), item.record)
    return item.index * job.tiling.direct_n, experts, weights, slots, live


@triton.jit
def project(
    job: Job, chunk: Chunk, prepared: tl.tuple, bank: Bank, routes: Routes, shared: tl.tensor
) -> None:
    """`shared` is the number of the shared expert's down items."""
    H: tl.constexpr = job.layer.hidden
    N: tl.constexpr = job.tiling.down.n
    COLUMNS: tl.constexpr = job.tiling.direct_n
    PADDED: tl.constexpr = triton.next_power_of_2(bank.choices)
    first, experts, weights, slots, live = prepared
    owners, columns = tl.arange(0, N) // COLUMNS, first + tl.arange(0, N) % COLUMNS
    flat = tl.arange(0, live.shape[0])
    pairs = flat // PADDED * bank.choices + flat % PADDED
    intermediate = (job.scratch.intermediate + pairs.to(tl.int64) * bank.width, 1)
    out, _ = multiply(
        intermediate,
        live,
        Block(experts[:, None], first, N, H, bank.width, stacked=COLUMNS),
        job.tiling.down,
        bank.down,
    )
    out = tl.sum(tl.where(flat[:, None] == owners[None, :], out, 0.0), 0)
    if bank.down_adapter is not None:
        low = low_rows(job, bank, owners // PADDED * bank.choices + owners % PADDED, False)
        shrunk = progress(job, chunk, routes, 0, prepared_down(job, bank))
        out += adapters.expand_each(bank.down_adapter, slots, low, shrunk, experts, columns, H)
    if bank.down_bias is not None:
        out += load_vector(bank.down_bias, experts, columns, (experts >= 0) & (columns < H))
    if not job.layer.weight_on_input:
        out *= weights
    y = tl.sum(tl.where(experts >= 0, out, 0.0).reshape(job.tiling.few_tokens, PADDED, COLUMNS), 1)
    if job.layer.shared.width:
        sync.wait(chunk.counters + sync.PROJECTED, shared)
    if job.layer.controls.identities:
        copied = tl.where(experts == controls.IDENTITY, weights, 0.0)
        copied = tl.sum(copied.reshape(job.tiling.few_tokens, PADDED, COLUMNS), 1)
        tokens = tl.arange(0, job.tiling.few_tokens)[:, None]
        y = controls.add_identities(job, chunk, tokens, first + tl.arange(0, COLUMNS)[None, :], copied, y)
    combine.finish(
        job, chunk, tl.arange(0, job.tiling.few_tokens), chunk.tokens, first + tl.arange(0, COLUMNS), y
    )

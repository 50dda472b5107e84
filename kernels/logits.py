"""The router product, cut by tokens, experts and inner dimension so that many programs share it."""

import triton
import triton.language as tl

from . import adapters, sync
from .bundles import Chunk, Item, Job
from .gemm import Block, multiply
from .memory import layer_input, store_rows
from .portable import widen


@triton.jit
def items(job: Job, chunk: Chunk) -> tl.tensor:
    BLOCKS: tl.constexpr = triton.cdiv(job.layer.router.experts, job.tiling.router.n)
    if job.tiling.fma_n:
        return chunk.tokens * triton.cdiv(job.layer.router.experts, job.tiling.fma_n)
    else:
        return tl.cdiv(chunk.tokens, job.tiling.router_m) * (BLOCKS * job.tiling.router_split)


@triton.jit
def score(job: Job, chunk: Chunk, item: Item) -> tl.tensor:
    E: tl.constexpr = job.layer.router.experts
    N: tl.constexpr = job.tiling.router.n
    SPLIT: tl.constexpr = job.tiling.router_split
    BLOCKS: tl.constexpr = triton.cdiv(E, N)
    part, row = item.index % SPLIT, item.index // SPLIT % BLOCKS * N
    tokens = item.index // (SPLIT * BLOCKS) * job.tiling.router_m + tl.arange(0, job.tiling.router_m)
    live, experts = tokens < chunk.tokens, row + tl.arange(0, N)
    PARTS: tl.constexpr = SPLIT if job.layer.router.adapter is None else SPLIT // 2
    if PARTS == SPLIT or part < PARTS:
        logits, _ = multiply(
            layer_input(job, chunk, tokens),
            live,
            Block(0, row, N, E, job.layer.hidden),
            job.tiling.router,
            job.layer.router.matrix,
            part=part,
            PARTS=PARTS,
        )
        store_rows(job.scratch.logits, tokens * SPLIT + part, live, experts, E, logits)
    if PARTS != SPLIT and part >= PARTS:
        update = adapters.logits(
            job, chunk, job.layer.router.adapter, tokens, live,
            Block(0, row, N, E, job.layer.hidden), part - PARTS, PARTS,
        )  # fmt: skip
        store_rows(job.scratch.logits, tokens * SPLIT + part, live, experts, E, update)
    return chunk.counters + sync.SCORED


@triton.jit
def post(job: Job, chunk: Chunk, index: tl.tensor) -> None:
    """Whole logits of one token, on the FMA units. The loads start sooner, and go straight to registers."""
    E: tl.constexpr = job.layer.router.experts
    H: tl.constexpr = job.layer.hidden
    N: tl.constexpr = job.tiling.fma_n
    K: tl.constexpr = min(triton.next_power_of_2(H), 128 * job.tiling.threads // max(N, 2))
    token, experts = index // triton.cdiv(E, N), index % triton.cdiv(E, N) * N + tl.arange(0, N)
    x, stride = layer_input(job, chunk, token)
    rows = job.layer.router.matrix.ptr + tl.minimum(experts, E - 1).to(tl.int64) * job.layer.router.matrix.row
    sums = tl.zeros((N,), tl.float32)
    for k in range(0, H, K):
        inner = (k + tl.arange(0, K)).to(tl.int64)[None, :]
        weights = tl.load(rows[:, None] + inner * job.layer.router.matrix.col, inner < H, 0)
        sums += tl.sum(widen(weights) * widen(tl.load(x + inner * stride, inner < H, 0)), 1)
    sync.post(chunk, token * E + experts, sums, experts < E)


@triton.jit
def start(job: Job, chunk: Chunk, item: Item) -> tl.tensor:
    """There is nothing to wait for, so `drain` can draw the next ticket at once."""
    return item.index


@triton.jit
def shared_items(job: Job, chunk: Chunk) -> tl.tensor:
    return tl.cdiv(chunk.live, job.tiling.router_m)


@triton.jit
def score_shared(job: Job, chunk: Chunk, item: Item) -> tl.tensor:
    tokens = item.index * job.tiling.router_m + tl.arange(0, job.tiling.router_m)
    live = tokens < chunk.live
    logits, _ = multiply(
        layer_input(job, chunk, tokens),
        live,
        Block(0, 0, 16, 1, job.layer.hidden),
        job.tiling.router,
        job.layer.shared_router,
    )
    if job.layer.shared_router_adapter is not None:
        logits += adapters.logits(
            job, chunk, job.layer.shared_router_adapter, tokens, live, Block(0, 0, 16, 1, job.layer.hidden)
        )
    store_rows(job.scratch.shared_logits, tokens, live, tl.arange(0, 16), 1, logits)
    return chunk.counters + sync.SHARED_SCORED

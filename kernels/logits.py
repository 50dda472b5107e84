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
        if job.tiling.fma:
            sums = _one_token(job, chunk, experts, part, PARTS)
            tl.store(job.scratch.logits + part * E + experts, sums, experts < E)
        else:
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
def _one_token(job: Job, chunk: Chunk, experts: tl.tensor, part: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """A part of its logits, on the FMA units. Its loads start sooner, and go straight to registers."""
    H: tl.constexpr = job.layer.hidden
    K: tl.constexpr = job.tiling.router.k
    STEPS: tl.constexpr = triton.cdiv(H, K * PARTS)
    x, stride = layer_input(job, chunk, tl.zeros_like(part))
    rows = job.layer.router.matrix.ptr + experts.to(tl.int64)[:, None] * job.layer.router.matrix.row
    sums = tl.zeros((experts.shape[0], K), tl.float32)
    for step in range(STEPS):
        inner = ((part * STEPS + step) * K + tl.arange(0, K)[None, :]).to(tl.int64)
        mask = (experts < job.layer.router.experts)[:, None] & (inner < H)
        weights = tl.load(rows + inner * job.layer.router.matrix.col, mask, 0)
        token = tl.load(tl.broadcast_to(x + inner * stride, mask.shape), mask, 0)  # in the weights' layout
        sums += widen(weights) * widen(token)
    return tl.sum(sums, 1)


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

"""The router product, cut by tokens, experts and inner dimension so that many programs share it."""

import triton
import triton.language as tl

from . import adapters, sync
from .bundles import Item, Job, Wave
from .gemm import Block, multiply
from .memory import layer_input, store_rows


@triton.jit
def items(job: Job, wave: Wave) -> tl.tensor:
    BLOCKS: tl.constexpr = triton.cdiv(job.layer.router.experts, job.tiling.router.n)
    return tl.cdiv(wave.tokens, job.tiling.router_rows) * (BLOCKS * job.tiling.router_split)


@triton.jit
def score(job: Job, wave: Wave, item: Item) -> tl.tensor:
    E: tl.constexpr = job.layer.router.experts
    N: tl.constexpr = job.tiling.router.n
    SPLIT: tl.constexpr = job.tiling.router_split
    BLOCKS: tl.constexpr = triton.cdiv(E, N)
    part, row = item.index % SPLIT, item.index // SPLIT % BLOCKS * N
    tokens = item.index // (SPLIT * BLOCKS) * job.tiling.router_rows + tl.arange(0, job.tiling.router_rows)
    live = tokens < wave.tokens
    PARTS: tl.constexpr = SPLIT if job.layer.router.adapter is None else SPLIT // 2
    if PARTS == SPLIT or part < PARTS:
        logits, _ = multiply(
            layer_input(job, wave, tokens),
            live,
            Block(0, row, N, E, job.layer.hidden),
            job.tiling.router,
            job.layer.router.matrix,
            part=part,
            PARTS=PARTS,
        )
        store_rows(job.scratch.logits, tokens * SPLIT + part, live, row + tl.arange(0, N), E, logits)
    if PARTS != SPLIT and part >= PARTS:
        update = adapters.logits(
            job, wave, job.layer.router.adapter, tokens, live,
            Block(0, row, N, E, job.layer.hidden), part - PARTS, PARTS,
        )  # fmt: skip
        store_rows(job.scratch.logits, tokens * SPLIT + part, live, row + tl.arange(0, N), E, update)
    return wave.counters + sync.SCORED


@triton.jit
def shared_items(job: Job, wave: Wave) -> tl.tensor:
    return tl.cdiv(wave.live, job.tiling.router_rows)


@triton.jit
def score_shared(job: Job, wave: Wave, item: Item) -> tl.tensor:
    tokens = item.index * job.tiling.router_rows + tl.arange(0, job.tiling.router_rows)
    live = tokens < wave.live
    logits, _ = multiply(
        layer_input(job, wave, tokens),
        live,
        Block(0, 0, 16, 1, job.layer.hidden),
        job.tiling.router,
        job.layer.shared_router,
    )
    if job.layer.shared_router_adapter is not None:
        logits += adapters.logits(
            job, wave, job.layer.shared_router_adapter, tokens, live, Block(0, 0, 16, 1, job.layer.hidden)
        )
    store_rows(job.scratch.shared_logits, tokens, live, tl.arange(0, 16), 1, logits)
    return wave.counters + sync.SHARED_SCORED

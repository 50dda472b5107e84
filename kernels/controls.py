"""Pairs that read no weights: those of null and identity experts, and those that are pruned.

The router's rows are the real experts, then the identity experts, then the null ones.
"""

import triton
import triton.language as tl

from .bundles import Chunk, Job
from .memory import layer_input, load_tokens
from .portable import widen

IDENTITY = tl.constexpr(-2)  # among local ids, where it is one more kind of empty pair


@triton.jit
def without_nulls(job: Job, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if job.layer.controls.null_experts:
        mask &= ids < job.layer.router.experts - job.layer.controls.null_experts
    return mask


@triton.jit
def pruned(job: Job, chunk: Chunk, tokens: tl.tensor, ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    sizes = tl.abs(weights)
    weak = sizes < tl.max(sizes, 1, keep_dims=True) * job.layer.controls.prune_below
    if job.inputs.protect is not None:
        weak &= (
            load_tokens(job.inputs.protect, chunk, tokens, tl.zeros_like(tokens), tokens < chunk.live) == 0
        )
    return weak & (ids < job.layer.controls.real)


@triton.jit
def mark_identities(job: Job, ids: tl.tensor, local: tl.tensor) -> tl.tensor:
    if job.layer.controls.identities:
        local = tl.where(without_nulls(job, ids, ids >= job.layer.controls.real), IDENTITY, local)
    return local


@triton.jit
def add_identities(
    job: Job, chunk: Chunk, tokens: tl.tensor, columns: tl.tensor, weights: tl.tensor, y: tl.tensor
) -> tl.tensor:
    """`weights` is each token's total for identity experts."""
    starts, stride = layer_input(job, chunk, tokens)
    mask = (weights != 0) & (columns < job.layer.hidden)
    y += weights * widen(tl.load(starts + columns.to(tl.int64) * stride, mask, 0))
    if job.layer.norm.weight is not None:
        tl.debug_barrier()  # the output may take the place of what was just read
    return y


@triton.jit
def identity_weights(job: Job, chunk: Chunk, tokens: tl.tensor) -> tl.tensor:
    total = tl.zeros(tokens.shape, tl.float32)
    for choice in tl.static_range(job.layer.router.top_k):
        pairs, live = tokens * job.layer.router.top_k + choice, tokens < chunk.live
        weights = tl.load(job.scratch.weights + pairs, live, 0)
        total += tl.where(tl.load(job.scratch.ids + pairs, live, -1) == IDENTITY, weights, 0.0)
    return total

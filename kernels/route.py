"""Top-k and routing weights for a few rows, each row within one warp."""

import triton
import triton.language as tl

from . import controls, prefetch, sync
from .activations import log_score
from .bundles import Chunk, Job, Router
from .memory import load_tokens, load_vector, output_rows, store_tokens
from .portable import load_barrier, uniform, widen
from .sums import row_sums

TAKEN = tl.constexpr(-(2**31))  # the key of what cannot be chosen; a NaN's is the next above


@triton.jit
def choose(job: Job, chunk: Chunk, start: tl.tensor) -> tl.tuple:
    """Ids and weights of `select_rows` tokens from `start`. An empty pair has id -1 and weight 0."""
    K: tl.constexpr = job.layer.router.top_k
    tokens = start + tl.arange(0, job.tiling.select_m)[:, None]
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    filled = (tokens < chunk.live) & (choices < K)
    if job.inputs.ids is not None:
        ids = load_tokens(job.inputs.ids, chunk, tokens, choices, filled)
        filled &= (ids >= 0) & (ids < job.layer.router.experts)
        weights = widen(load_tokens(job.inputs.weights, chunk, tokens, choices, filled))
    else:
        ids, logits, log_total = _top_k(
            job, job.layer.router, _logits(job, chunk, start), tokens < chunk.live
        )
        weights = _weigh(job, job.layer.router, ids, logits, log_total, choices < K)
    weighed = controls.without_nulls(job, ids, filled)
    if job.layer.controls.prune_below > 0:
        pruned = controls.pruned(job, chunk, tokens, ids, tl.where(weighed, weights, 0.0))
        weighed &= ~pruned
        if job.inputs.ids is None and job.layer.controls.prune_renormalize:
            weights = _weigh(job, job.layer.router, ids, logits, log_total, weighed)
        ids = tl.where(pruned, -2 - ids, ids)  # negative, but the backward pass can still tell the expert
    return tl.where(filled, ids.to(tl.int32), -1), tl.where(weighed, weights, 0.0)


@triton.jit
def localize(job: Job, ids: tl.tensor) -> tl.tensor:
    """Each id's place among the experts held here, or a negative number."""
    local = ids
    if job.layer.controls.real < job.layer.router.experts:
        local = tl.where((ids >= 0) & (ids < job.layer.controls.real), ids, -1)
    if job.layer.router.expert_map is not None:
        offsets = local.to(tl.int64) * job.layer.router.expert_map.row
        local = tl.load(job.layer.router.expert_map.ptr + offsets, local >= 0, -1)
        local = tl.where((local >= 0) & (local < job.layer.routed.experts), local.to(tl.int32), -1)
    return controls.mark_identities(job, ids, local)


@triton.jit
def report(job: Job, chunk: Chunk, start: tl.tensor, ids: tl.tensor, weights: tl.tensor) -> None:
    """Write the routing outputs that the caller asked for."""
    if job.outputs.logits is not None:
        _report(job.outputs.logits, chunk, start, job.layer.router.experts, _logits(job, chunk, start))
    if job.outputs.ids is not None:
        _report(job.outputs.ids, chunk, start, job.layer.router.top_k, ids)
    if job.outputs.weights is not None:
        _report(job.outputs.weights, chunk, start, job.layer.router.top_k, weights)


@triton.jit
def _report(output: tl.tensor, chunk: Chunk, start: tl.tensor, N: tl.constexpr, values: tl.tensor) -> None:
    store_tokens(output_rows(output, chunk, N), chunk, start, N, values)


@triton.jit
def _load_places(ROWS: tl.constexpr, E: tl.constexpr) -> tl.tuple:
    """Rows and experts to load at. This shape spreads each row over one warp; `_by_row` then restores it.

    Triton gives all loads of a shape one layout, so this one has four axes, which no other has.
    """
    PADDED: tl.constexpr = triton.next_power_of_2(E)
    VECTOR: tl.constexpr = max(1, min(PADDED // 32, E & -E, 4))
    COLUMNS: tl.constexpr = min(PADDED, 32 * VECTOR)
    line = tl.arange(0, PADDED // COLUMNS * ROWS)[None, None, :, None]
    experts = line // ROWS * COLUMNS + tl.arange(0, COLUMNS)[None, None, None, :]
    return line % ROWS, tl.multiple_of(experts, [1, 1, 1, VECTOR])  # which keeps the vectors that short


@triton.jit
def _by_row(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    PIECES: tl.constexpr = x.shape[2] // ROWS
    return x.reshape(PIECES, ROWS, x.shape[3]).permute(1, 0, 2).reshape(ROWS, PIECES * x.shape[3])


@triton.jit
def _logits(job: Job, chunk: Chunk, start: tl.tensor) -> tl.tensor:
    E: tl.constexpr = job.layer.router.experts
    SPLIT: tl.constexpr = job.tiling.router_split
    rows, experts = _load_places(job.tiling.select_m, E)
    tokens = start + rows
    mask = (tokens < chunk.tokens) & (experts < E)
    if job.inputs.logits is not None:
        logits = widen(load_tokens(job.inputs.logits, chunk, tokens, experts, mask))
    else:
        if job.tiling.fma_n:
            logits = sync.collect(chunk, tokens * E + experts, mask)
        else:
            parts = job.scratch.logits + tokens * (SPLIT * E) + experts
            loaded = ()
            for part in tl.static_range(SPLIT):
                loaded += (tl.load(parts + part * E, mask, 0),)
            logits = tl.cast(load_barrier(), tl.float32, bitcast=True)
            for part in tl.static_range(SPLIT):
                logits += loaded[part]
        if job.layer.router.bias is not None:
            logits += load_vector(job.layer.router.bias, 0, experts, experts < E)
    return _by_row(logits, job.tiling.select_m)


@triton.jit
def _top_k(job: Job, router: Router, logits: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The chosen experts, their logits, and the logarithm of a softmax's denominator."""
    ROWS: tl.constexpr = logits.shape[0]
    experts = tl.arange(0, logits.shape[1])[None, :]
    real = experts < router.experts
    log_total = tl.zeros((ROWS, 1), tl.float32)
    if router.score == "softmax":
        log_total = _log_sum_exp(job, logits, real)
    # The compiler deletes these where nothing reads them.
    scores = tl.exp(log_score(router.score, logits) - log_total)

    # Logits rank as their scores do, and neither underflow nor saturate.
    ranking, summand = logits, scores
    if router.select_bias is not None:
        _, places = _load_places(ROWS, router.experts)
        ranking = scores + _by_row(load_vector(router.select_bias, 0, places, places < router.experts), ROWS)
        summand = ranking
    keys = tl.where(real, _key(ranking), TAKEN)
    if router.groups is not None:
        keys = _keep_groups(router, keys, summand)

    ids, doubtful = _rank_quickly(job, keys, live)
    if uniform(tl.max((doubtful & live).to(tl.int32))) != 0:
        ids = _rank_exactly(keys, router.top_k)
    # A flat gather goes through shared memory. One along the rows would shuffle each register in turn.
    places = tl.ravel(tl.arange(0, ROWS)[:, None] * logits.shape[1] + ids)
    return ids, tl.gather(tl.ravel(logits), places, 0).reshape(ids.shape), log_total


@triton.jit
def _rank_quickly(job: Job, keys: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Where each row's K largest keys are, and the rows whose order is in doubt.

    Each key's low bits make way for its place, so a round is one reduction and changes no key.
    """
    K: tl.constexpr = job.layer.router.top_k
    LOW: tl.constexpr = keys.shape[1] - 1
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    labelled = ((keys | LOW) - tl.arange(0, LOW + 1)[None, :]).to(tl.uint32, bitcast=True)
    last = tl.full((keys.shape[0], 1), 2**31, tl.uint32)
    ids, close = tl.zeros((keys.shape[0], choices.shape[1]), tl.int32), last == 0
    for choice in tl.static_range(K + 1):
        best = last + tl.max(labelled - last, 1, keep_dims=True)  # the next below `last` wraps to the top
        ranked = labelled.to(tl.int32, bitcast=True) >= best.to(tl.int32, bitcast=True)
        prefetch.favourites(job, live & ranked, choice + 1)
        if choice > 0:
            close |= (best ^ last) <= LOW
        ids, last = tl.where(choices == choice, LOW - (best & LOW).to(tl.int32), ids), best
    return ids, close & (tl.max(keys & LOW, 1, keep_dims=True) != 0)  # 16-bit logits lose nothing


@triton.jit
def _rank_exactly(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    experts, choices = tl.arange(0, keys.shape[1])[None, :], tl.arange(0, triton.next_power_of_2(K))[None, :]
    ids = tl.zeros((keys.shape[0], choices.shape[1]), tl.int32)
    for choice in range(K):
        _, expert = _best(keys, experts)
        keys, ids = tl.where(experts == expert, TAKEN, keys), tl.where(choices == choice, expert, ids)
    return ids


@triton.jit
def _weigh(
    job: Job, router: Router, ids: tl.tensor, logits: tl.tensor, log_total: tl.tensor, real: tl.tensor
) -> tl.tensor:
    real = controls.without_nulls(job, ids, real)
    log_scores = log_score(router.score, logits)
    if router.renormalize and router.epsilon == 0:
        weights, _ = _exp_from_peak(log_scores, real)
    else:
        weights = tl.where(real, tl.exp(log_scores - log_total), 0.0)
    if router.renormalize:
        weights /= row_sums(job, weights) + router.epsilon
    if router.expert_scale is not None:
        weights *= load_vector(router.expert_scale, 0, ids, real)
    return weights * router.scale


@triton.jit
def _keep_groups(router: Router, keys: tl.tensor, summand: tl.tensor) -> tl.tensor:
    experts = tl.arange(0, keys.shape[1])[None, :]
    groups = experts // (router.experts // router.groups)
    merits = tl.full(keys.shape, TAKEN, tl.int32)  # each expert holds its group's
    if router.groups_best == 2:
        members = _key(summand)
    else:
        members = keys
    for group in range(router.groups):
        inside = tl.where(groups == group, members, TAKEN)
        merit, expert = _best(inside, experts)
        if router.groups_best == 2:
            second = tl.max(tl.where(experts == expert, TAKEN, inside), 1, keep_dims=True)
            merit = _key(_value(merit) + _value(second))
        merits = tl.where(groups == group, merit, merits)
    for _ in range(router.groups_kept):
        merits = tl.where(groups == _best(merits, groups)[1], TAKEN, merits)
    return tl.where(merits == TAKEN, keys, TAKEN)


@triton.jit
def _best(keys: tl.tensor, labels: tl.tensor) -> tl.tuple:
    """Each row's largest key, and the lowest label that holds it: one REDUX instruction each."""
    key = tl.max(keys, 1, keep_dims=True)
    return key, tl.min(tl.where(keys == key, labels, 2**31 - 1), 1, keep_dims=True)


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    """An integer in the order of `x`, with both zeros equal and NaN last."""
    bits = x.to(tl.int32, bitcast=True)
    size, sign = bits & 0x7FFFFFFF, bits >> 31
    return tl.where(size <= 0x7F800000, (size ^ sign) - sign, TAKEN + 1)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, -key | TAKEN, key).to(tl.float32, bitcast=True)


@triton.jit
def _exp_from_peak(x: tl.tensor, real: tl.tensor) -> tl.tuple:
    peak = _value(tl.max(tl.where(real, _key(x), TAKEN), 1, keep_dims=True))
    return tl.where(real, tl.exp(x - peak), 0.0), peak


@triton.jit
def _log_sum_exp(job: Job, x: tl.tensor, real: tl.tensor) -> tl.tensor:
    terms, peak = _exp_from_peak(x, real)
    return peak + tl.log(row_sums(job, terms))

"""Routing in plain torch: the norm, the router, the choice of experts and the controls on that choice.

Nothing here waits for the device. The backward pass differentiates these functions, so they change no input.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.options import Groups
from fused_moe.core.roles import FACTORS
from fused_moe.core.spec import Spec, Tensors, principal
from fused_moe.reference.products import exact_linear

# Logarithms, so that renormalising is exact however small the scores are.
LOG_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.log_softmax(-1),
    "sigmoid": F.logsigmoid,
    # The clamp keeps log(0) from the unused branch, whose gradient would be NaN.
    "sqrt_softplus": lambda logits: 0.5 * logits.where(logits < -20, F.softplus(logits.clamp(-20)).log()),
}


def normalize(spec: Spec, tensors: Tensors) -> Tensor:
    """x after the layer's RMS or layer norm, in its own dtype."""
    options, x = spec.options, tensors["x"].float()
    if options.norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + options.norm_epsilon).rsqrt()
    x = x * (tensors["norm_weight"].float() + options.norm_offset)
    return (x + tensors["norm_bias"] if "norm_bias" in tensors else x).to(tensors["x"].dtype)


def logits_of(spec: Spec, x: Tensor, tensors: Tensors) -> Tensor:
    """The router's logits in fp32, or those that the call gives."""
    if spec.source == "logits":
        return tensors["logits"].float()
    logits = router_product(x, tensors, "router")
    return logits + tensors["router_bias"] if "router_bias" in tensors else logits


def router_product(x: Tensor, tensors: Tensors, name: str) -> Tensor:
    """x times the "router" or the "shared_router", with its adapters, in fp32."""
    logits = exact_linear(x, tensors[name])
    if FACTORS[name][0] not in tensors:
        return logits
    a, b, scales = (tensors[key] for key in FACTORS[name])
    low = exact_linear(x, a.flatten(0, 1)).unflatten(-1, a.shape[:2])
    low = low.where(slot_mask(tensors.get("adapters"), scales)[..., None], 0) * scales[:, None]
    return logits + exact_linear(low.flatten(-2), b.transpose(0, 1).flatten(1))


def slot_mask(slots: Tensor | None, scales: Tensor) -> Tensor:
    """[rows, slots]: which adapter each row uses. Without `slots` [rows, 1], all use the first."""
    return torch.arange(len(scales), device=scales.device)[None] == (0 if slots is None else slots)


def _top(values: Tensor, count: int) -> Tensor:
    """The places of the `count` largest values, best first. Ties go to the lower place; NaN comes last."""
    selects = values.is_cpu and values.dtype == torch.float32 and values.numel() >= 4096
    # `topk` below compares bits, and a GPU's sort may. So give them one kind of zero and one kind of NaN.
    plain = values.is_cpu and not selects
    keys = -values if plain else (0 - values).nan_to_num_(math.nan, math.inf, -math.inf)
    if not selects or values.shape[-1] < 8 * count:
        return keys.argsort(stable=True)[..., :count]
    # On a CPU `topk` is faster, but it keeps no order among ties. So make integers that end in their place.
    bits = keys.view(torch.int32)
    ranks = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32 | torch.arange(keys.shape[-1], device="cpu")
    return ranks.topk(count, largest=False).indices


def _candidates(groups: Groups, merits: Tensor) -> Tensor:
    """The experts of each token's best groups, in rising order."""
    grouped = merits.unflatten(-1, (groups.count, -1))
    size = grouped.shape[-1]
    kept = _top(grouped.gather(-1, _top(grouped, groups.best)).sum(-1), groups.keep).sort().values
    return (kept[..., None] * size + torch.arange(size, device=kept.device)).flatten(1)


def choose(spec: Spec, logits: Tensor, tensors: Tensors) -> Tensor:
    """The ids [T, k] of each token's experts, best first."""
    options, groups = spec.options, spec.options.groups
    log_score = LOG_SCORES[options.score]
    ranking = logits
    if "select_bias" in tensors:
        ranking = log_score(logits).exp() + tensors["select_bias"]
    if groups is None:
        return _top(ranking, options.top_k)
    sums_scores = groups.best == 2 and "select_bias" not in tensors
    candidates = _candidates(groups, log_score(logits).exp() if sums_scores else ranking)
    return candidates.gather(-1, _top(ranking.gather(-1, candidates), options.top_k))


def weigh(spec: Spec, logits: Tensor, ids: Tensor, tensors: Tensors) -> Tensor:
    """The routing weights of the chosen experts. The caller zeroes those that are not `weighed`."""
    options = spec.options
    log_score = LOG_SCORES[options.score]
    absent = None
    if options.prune_below and not options.prune_renormalize:
        ids = unpruned(ids)
    if options.null_experts or options.prune_renormalize:
        counted = weighed(spec, ids)
        absent = ~counted & counted.any(-1, keepdim=True)  # with none counted, a gradient would get 0 / 0
    ids = ids.clamp(min=0) if spec.masked else ids
    exact = options.renormalize and not options.epsilon
    logs = log_score(logits.gather(-1, ids)) if exact else log_score(logits).gather(-1, ids)
    logs = logs if absent is None else logs.masked_fill(absent, -math.inf)
    weights = logs.softmax(-1) if exact else logs.exp()
    if options.renormalize and not exact:
        weights = weights / (weights.sum(-1, keepdim=True) + options.epsilon)
    if "expert_scale" in tensors:
        weights = weights * tensors["expert_scale"][ids]
    return weights if options.scale == 1 else weights * options.scale


def given_ids(spec: Spec, ids: Tensor) -> Tensor:
    """The caller's ids, with -1 for any that names no expert."""
    return ids.where((ids >= 0) & (ids < spec.routed), -1)


def local_ids(spec: Spec, ids: Tensor, tensors: Tensors) -> Tensor:
    """Each id's place among the experts held here, or -1."""
    if spec.options.weightless or spec.options.prune_below:
        ids = ids.where((ids >= 0) & (ids < spec.real), -1)
    if "expert_map" not in tensors:
        return ids
    local = tensors["expert_map"][ids]
    return local.where((ids >= 0) & (local >= 0) & (local < spec.shape.experts), -1)


def is_padding(x: Tensor, valid: Tensor, start: int = 0) -> Tensor:
    """A mask [..., 1] of the padding tokens in x [..., H], whose first row is token `start`."""
    places = torch.arange(start, start + x.shape[:-1].numel(), device=x.device)
    return places.view(*x.shape[:-1], 1) >= valid.view(())


def weighed(spec: Spec, ids: Tensor) -> Tensor:
    """A mask of the ids that get a routing weight: neither masked nor a null expert's."""
    return (ids >= 0) & (ids < spec.routed - spec.options.null_experts)


def prune(spec: Spec, ids: Tensor, weights: Tensor, protect: Tensor | None) -> Tensor:
    """`ids`, with `-2 - id` for each real expert whose weight is too far below its token's best."""
    sizes = weights.abs().where(weighed(spec, ids), 0)
    weak = sizes < sizes.amax(-1, keepdim=True) * spec.options.prune_below
    weak &= (ids >= 0) & (ids < spec.real)
    return torch.where(weak if protect is None else weak & ~protect, -2 - ids, ids)


def unpruned(ids: Tensor) -> Tensor:
    """The inverse of `prune`."""
    return torch.where(ids < 0, -2 - ids, ids)


def identity_weights(spec: Spec, ids: Tensor, weights: Tensor) -> Tensor:
    """[..., 1]: the sum of each token's weights for identity experts."""
    return weights.where(weighed(spec, ids) & (ids >= spec.real), 0).sum(-1, keepdim=True)


class Room:
    """What is left of each expert's capacity, as a call's tokens go by."""

    def __init__(self, left: Tensor) -> None:
        self._left = left  # the last entry collects the ids that name no expert

    def overflow(self, ids: Tensor) -> Tensor:
        """Which assignments of the next tokens find their expert full."""
        experts = len(self._left) - 1
        known = (ids >= 0) & (ids < experts)
        keys, order = ids.long().where(known, experts).flatten().sort(stable=True)
        ranks = torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)
        over = torch.empty_like(keys, dtype=torch.bool).scatter_(0, order, ranks >= self._left[keys])
        self._left = self._left.index_add(0, keys, torch.ones_like(keys), alpha=-1)
        return over.view(ids.shape) & known

    @property
    def dropped(self) -> Tensor:
        """How many assignments have overflowed so far."""
        return -self._left[:-1].clamp(max=0).sum(dtype=torch.int32)


def room_for(spec: Spec, tensors: Tensors, experts: int) -> Room | None:
    """The capacity of so many experts in a call with these inputs, if it has a limit."""
    if spec.options.capacity_factor is None:
        return None
    first, share = principal(tensors), spec.capacity
    tokens = first.shape[:-1].numel()
    live = tensors["valid"].view(()).long().clamp(0, tokens) if "valid" in tensors else tokens
    limit = -(-live * share.numerator // share.denominator)
    return Room(first.new_zeros(experts + 1, dtype=torch.int64) + limit)

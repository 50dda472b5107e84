"""The torch twin of each phase. It runs anywhere, reads only the chosen experts and copies no 16-bit one.

The backward pass differentiates the public functions, so those with a result must change no tensor in place.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.options import Activation, Groups
from fused_moe.core.spec import FACTORS, INPUTS, Spec, Tensors, matrix_of, principal
from fused_moe.core.views import join
from fused_moe.reference.controls import Room, identity_weights, prune, room_for, unpruned, weighed
from fused_moe.reference.products import exact_linear, project

# Logarithms, so that renormalising is exact however small the scores are.
LOG_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.log_softmax(-1),
    "sigmoid": F.logsigmoid,
    # The clamp keeps log(0) from the unused branch, whose gradient would be NaN.
    "sqrt_softplus": lambda logits: 0.5 * logits.where(logits < -20, F.softplus(logits.clamp(-20)).log()),
}
_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda g, alpha: F.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g),
    "gelu": lambda g, _: F.gelu(g),
    "gelu_tanh": lambda g, _: F.gelu(g, approximate="tanh"),
    "relu": lambda g, _: F.relu(g),
    "relu2": lambda g, _: F.relu(g).square(),
}
_WAVE_BYTES = 1 << 28
_BATCH_ROWS = 256


def run(spec: Spec, tensors: Tensors) -> list[Tensor]:
    first = principal(tensors)
    if first.is_cuda and "y" in spec.outputs and torch.cuda.is_current_stream_capturing():
        raise ValueError("the torch backend reads the routes on the host, so no CUDA graph can capture it")
    lead, shape = tuple(first.shape[:-1]), spec.shape
    tokens = first.numel() // first.shape[-1]
    inputs = {
        name: tensors[name].reshape(tokens, tensors[name].shape[-1]) for name in INPUTS if name in tensors
    }
    outputs = [first.new_empty(size, dtype=dtype) for size, dtype in spec.output_types(lead)]
    wave = max(1, _WAVE_BYTES // (8 * (shape.hidden + shape.width + spec.routed)))
    if alone := spec.options.batch_invariant:  # torch picks its kernels by size, stride and alignment
        wave = 1
    by_token = dict(zip(spec.outputs, outputs, strict=True))
    dropped = by_token.pop("dropped", None)
    with torch.inference_mode(), torch.autocast(first.device.type, enabled=False):
        room = room_for(spec, tensors, shape.experts)
        for start in range(0, tokens, wave):
            part = {name: tensor[start : start + wave] for name, tensor in inputs.items()}
            if alone:
                part = {name: row.new_empty(row.shape).copy_(row) for name, row in part.items()}
            results = _layer(spec, {**tensors, **part}, start, room)
            for name, output in by_token.items():
                output.view(tokens, -1)[start : start + wave] = results[name].flatten(1)
        if dropped is not None:
            dropped.fill_(room.dropped if room else 0)
    return outputs


def _layer(spec: Spec, tensors: Tensors, start: int, room: Room | None) -> dict[str, Tensor]:
    options, x = spec.options, principal(tensors)
    results = {"normed": x if options.norm is None else normalize(spec, tensors)}
    if spec.source == "ids":
        ids, weights = given_ids(spec, tensors["ids"]), tensors["weights"].float()
    else:
        logits = results["logits"] = logits_of(spec, results["normed"], tensors)
        ids = _choose(spec, logits, tensors)
        weights = weigh(spec, logits, ids, tensors)
    if options.prune_below:
        ids = prune(spec, ids, weights, tensors.get("protect"))
        if spec.source != "ids" and options.prune_renormalize:
            weights = weigh(spec, logits, ids, tensors)
    padding = None
    if "valid" in tensors:
        padding = is_padding(x, tensors["valid"], start)
        ids = ids.masked_fill(padding, -1)
    if spec.has_holes:
        weights = weights.where(weighed(spec, ids), 0)
    results |= {"ids": ids, "weights": weights}
    if "up" not in tensors:
        return results

    ids = local_ids(spec, ids, tensors)
    if room is not None:
        over = room.overflow(ids)
        ids, results["weights"] = ids.masked_fill(over, -1), weights.masked_fill(over, 0)
    if "activations" in spec.outputs:
        results["activations"] = x.new_zeros(ids.numel(), spec.shape.width).view(*ids.shape, -1)
    y = _experts(spec, results["normed"], ids, weights, tensors, results.get("activations"))
    if spec.identities:
        y += identity_weights(spec, results["ids"], weights) * results["normed"]
    if "shared_up" in tensors:
        y += _shared(spec, results["normed"], tensors)
    if options.residual is not None:
        y = x.float().add(y, alpha=options.residual)
    return results | {"y": y if padding is None else y.masked_fill_(padding, 0)}


def given_ids(spec: Spec, ids: Tensor) -> Tensor:
    return ids.where((ids >= 0) & (ids < spec.routed), -1)


def local_ids(spec: Spec, ids: Tensor, tensors: Tensors) -> Tensor:
    """Each pair's place among the experts held here, or -1."""
    if spec.options.weightless or spec.options.prune_below:
        ids = ids.where((ids >= 0) & (ids < spec.real), -1)
    if "expert_map" not in tensors:
        return ids
    local = tensors["expert_map"][ids]
    return local.where((ids >= 0) & (local >= 0) & (local < spec.shape.experts), -1)


def is_padding(x: Tensor, valid: Tensor, start: int = 0) -> Tensor:
    """A mask [..., 1] for x [..., H], whose first row is token `start`."""
    places = torch.arange(start, start + x.shape[:-1].numel(), device=x.device)
    return places.view(*x.shape[:-1], 1) >= valid.view(())


def normalize(spec: Spec, tensors: Tensors) -> Tensor:
    options, x = spec.options, tensors["x"].float()
    if options.norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + options.norm_epsilon).rsqrt()
    x = x * (tensors["norm_weight"].float() + options.norm_offset)
    return (x + tensors["norm_bias"] if "norm_bias" in tensors else x).to(tensors["x"].dtype)


def logits_of(spec: Spec, x: Tensor, tensors: Tensors) -> Tensor:
    if spec.source == "logits":
        return tensors["logits"].float()
    logits = router_product(x, tensors, "router")
    return logits + tensors["router_bias"] if "router_bias" in tensors else logits


def router_product(x: Tensor, tensors: Tensors, name: str) -> Tensor:
    """Of the "router" or the "shared_router", with its adapters, in fp32."""
    logits = exact_linear(x, tensors[name])
    if FACTORS[name][0] not in tensors:
        return logits
    a, b, scales = (tensors[key] for key in FACTORS[name])
    low = exact_linear(x, a.flatten(0, 1)).unflatten(-1, a.shape[:2])
    low = low.where(slot_mask(tensors.get("adapters"), scales)[..., None], 0) * scales[:, None]
    return logits + exact_linear(low.flatten(-2), b.transpose(0, 1).flatten(1))


def slot_mask(slots: Tensor | None, scales: Tensor) -> Tensor:
    """For each row's slot [rows, 1], by default the first: which adapters it uses."""
    return torch.arange(len(scales), device=scales.device)[None] == (0 if slots is None else slots)


def _top(values: Tensor, count: int) -> Tensor:
    """The places of the `count` largest values, best first. Ties go to the lower place; NaN comes last."""
    # One zero and one NaN, for sorts that compare bits.
    keys = (0 - values).nan_to_num_(math.nan, math.inf, -math.inf)
    return keys.argsort(stable=True)[..., :count]


def _candidates(groups: Groups, merits: Tensor) -> Tensor:
    """The experts of each token's best groups, in rising order."""
    grouped = merits.unflatten(-1, (groups.count, -1))
    size = grouped.shape[-1]
    kept = _top(grouped.gather(-1, _top(grouped, groups.best)).sum(-1), groups.keep).sort().values
    return (kept[..., None] * size + torch.arange(size, device=kept.device)).flatten(1)


def _choose(spec: Spec, logits: Tensor, tensors: Tensors) -> Tensor:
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
    """The routing weights of the chosen experts. The caller zeroes those of pairs that are not `weighed`."""
    options = spec.options
    log_score = LOG_SCORES[options.score]
    absent = None
    if options.prune_below and not options.prune_renormalize:
        ids = unpruned(ids)
    if options.null_experts or options.prune_renormalize:
        counted = weighed(spec, ids)
        absent = ~counted & counted.any(-1, keepdim=True)  # with no pair left, 0 / 0 would reach a gradient
    ids = ids.clamp(min=0) if spec.has_holes else ids
    exact = options.renormalize and not options.epsilon
    logs = log_score(logits.gather(-1, ids)) if exact else log_score(logits).gather(-1, ids)
    logs = logs if absent is None else logs.masked_fill(absent, -math.inf)
    weights = logs.softmax(-1) if exact else logs.exp()
    if options.renormalize and not exact:
        weights = weights / (weights.sum(-1, keepdim=True) + options.epsilon)
    if "expert_scale" in tensors:
        weights = weights * tensors["expert_scale"][ids]
    return weights if options.scale == 1 else weights * options.scale


def activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    limit, after = activation.limit, activation.clamp_after
    value = up if gate is None else gate
    if limit is not None and not after:
        value = value.clamp(max=limit)
    value = _FUNCTIONS[activation.function](value, activation.alpha)
    if limit is not None and after:
        value = value.clamp(max=limit)
    if gate is None:
        return value
    if limit is not None:
        up = up.clamp(-limit, limit)
    return value * (up + activation.up_offset if activation.up_offset else up)


class Batch(NamedTuple):
    """The rows of a few experts: enough to share each elementwise call, and few enough to stay in cache."""

    counts: dict[int, int]  # expert -> its number of rows
    slots: Tensor  # each row's place among the (token, choice) pairs
    experts: Tensor
    weights: Tensor
    adapters: Tensor | None = None  # each row's slot


def batches(ids: Tensor, weights: Tensor, rows: int = _BATCH_ROWS) -> Iterator[Batch]:
    experts, slots = ids.flatten().sort(stable=True)
    weights = weights.take(slots)[:, None]
    counts: dict[int, int] = {}
    start = end = 0
    for expert, size in Counter(experts.tolist()).items():
        end += size
        if expert < 0:
            start = end
            continue
        counts[expert] = size
        if end - start >= rows or end == ids.numel():
            yield Batch(counts, slots[start:end], experts[start:end], weights[start:end])
            counts, start = {}, end


def _experts(
    spec: Spec, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, activations: Tensor | None
) -> Tensor:
    y = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for batch in batches(ids, weights):
        tokens = batch.slots // ids.shape[1]
        if "adapters" in tensors:
            batch = batch._replace(adapters=tensors["adapters"][tokens])
        hidden = _gate_up(spec, x.index_select(0, tokens), batch, tensors)
        if activations is not None:
            activations.flatten(0, 1)[batch.slots] = hidden.to(x.dtype)
        add_rows(y, tokens, _down(spec, hidden, batch, tensors))
    return y


def add_rows(total: Tensor, places: Tensor, rows: Tensor) -> None:
    if total.is_cpu:
        total.index_add_(0, places, rows)
    else:  # where index_add_ adds in no fixed order
        total.index_put_((places,), rows, accumulate=True)


def _gate_up(spec: Spec, rows: Tensor, batch: Batch, tensors: Tensors) -> Tensor:
    if "gate" in tensors and not spec.options.formats and (joined := join(tensors["gate"], tensors["up"])):
        matrices, gate_rows, up_rows = joined
        both = project(rows, matrices, batch.counts)
        products = {"gate": both[:, gate_rows], "up": both[:, up_rows]}
    else:
        products = {
            name: project(rows, matrix_of(spec.options, tensors, name), batch.counts)
            for name in {"gate", "up"} & spec.names
        }
    for name, product in products.items():
        _adapt(product, rows, tensors, name, batch.counts, batch.adapters)
        if spec.options.weight_on_input:
            product *= batch.weights
        if f"{name}_bias" in tensors:
            product += tensors[f"{name}_bias"][batch.experts]
    return activate(spec.options.activation, products.get("gate"), products["up"])


def _down(spec: Spec, hidden: Tensor, batch: Batch, tensors: Tensors) -> Tensor:
    out = project(hidden, matrix_of(spec.options, tensors, "down"), batch.counts)
    _adapt(out, hidden, tensors, "down", batch.counts, batch.adapters)
    if "down_bias" in tensors:
        out += tensors["down_bias"][batch.experts]
    return out if spec.options.weight_on_input else out.mul_(batch.weights)


def _shared(spec: Spec, x: Tensor, tensors: Tensors) -> Tensor:
    def times(rows: Tensor, name: str) -> Tensor:
        matrix: Any = matrix_of(spec.options, tensors, name)
        product = project(rows, matrix[None], {0: len(rows)})
        _adapt(product, rows, tensors, name, {0: len(rows)}, tensors.get("adapters"))
        return product

    gate = times(x, "shared_gate") if "shared_gate" in tensors else None
    out = times(activate(spec.options.activation, gate, times(x, "shared_up")), "shared_down")
    return out * router_product(x, tensors, "shared_router").sigmoid() if "shared_router" in tensors else out


def _adapt(
    product: Tensor, rows: Tensor, tensors: Tensors, name: str, counts: dict[int, int], slots: Tensor | None
) -> None:
    """Add to a matrix's product those of each row's adapter."""
    if FACTORS[name][0] not in tensors:
        return
    a, b, scales = (tensors[key] for key in FACTORS[name])
    a, b, mask = *(each if each.ndim == 4 else each[None] for each in (a, b)), slot_mask(slots, scales)
    for slot in mask.any(0).nonzero().flatten().tolist():
        low = project(rows, a[:, slot], counts).where(mask[:, slot, None], 0)
        product += project(low * scales[slot], b[:, slot], counts)

"""The torch twin of each phase. It runs anywhere, reads only the chosen experts and copies no weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.options import Activation, Groups
from fused_moe.spec import INPUTS, Spec, Tensors, principal

# Logarithms, so that renormalising is exact however small the scores are.
_LOG_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.log_softmax(-1),
    "sigmoid": F.logsigmoid,
    "sqrt_softplus": lambda logits: 0.5 * torch.where(logits < -20, logits, F.softplus(logits).log()),
}
_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda g, alpha: F.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g),
    "gelu": lambda g, _: F.gelu(g),
    "gelu_tanh": lambda g, _: F.gelu(g, approximate="tanh"),
    "relu": lambda g, _: F.relu(g),
    "relu2": lambda g, _: F.relu(g).square(),
}
_WAVE_BYTES = 1 << 28
_LAST = -(1 << 31)


def run(spec: Spec, tensors: Tensors) -> list[Tensor]:
    first = principal(tensors)
    if first.is_cuda and "y" in spec.outputs and torch.cuda.is_current_stream_capturing():
        raise ValueError("the torch backend reads the routes on the host, so no CUDA graph can capture it")
    lead, shape = tuple(first.shape[:-1]), spec.shape
    tokens = first.numel() // first.shape[-1]
    inputs = {name: tensors[name].reshape(tokens, tensors[name].shape[-1]) for name in INPUTS if name in tensors}
    outputs = [first.new_empty(size, dtype=dtype) for size, dtype in spec.output_types(lead)]
    wave = max(1, _WAVE_BYTES // (8 * (shape.hidden + shape.width + spec.routed)))
    with torch.autocast(first.device.type, enabled=False):
        for start in range(0, tokens, wave):
            part = {name: tensor[start : start + wave] for name, tensor in inputs.items()}
            results = _layer(spec, {**tensors, **part}, start)
            for name, output in zip(spec.outputs, outputs, strict=True):
                output.view(tokens, -1)[start : start + wave] = results[name].flatten(1)
    return outputs


def _layer(spec: Spec, tensors: Tensors, start: int) -> dict[str, Tensor]:
    options, x = spec.options, principal(tensors)
    results = {"normed": x if options.norm is None else _normalize(spec, tensors)}
    if spec.source == "ids":
        ids, weights = tensors["ids"], tensors["weights"].float()
        ids = ids.where((ids >= 0) & (ids < spec.routed), -1)
    else:
        logits = tensors["logits"].float() if spec.source == "logits" else _logits(results["normed"], tensors)
        results["logits"] = logits
        ids, weights = _choose(spec, logits, tensors)
    padding = None
    if "valid" in tensors:
        padding = torch.arange(start, start + len(x), device=x.device)[:, None] >= tensors["valid"].view(())
        ids = ids.masked_fill(padding, -1)
    if spec.has_holes:
        weights = weights.masked_fill(ids < 0, 0)
    results |= {"ids": ids, "weights": weights}
    if "up" not in tensors:
        return results

    if "expert_map" in tensors:
        local = tensors["expert_map"][ids]
        ids = local.where((ids >= 0) & (local >= 0) & (local < spec.shape.experts), -1)
    if "activations" in spec.outputs:
        results["activations"] = x.new_zeros(ids.numel(), spec.shape.width).view(*ids.shape, -1)
    y = _experts(spec, results["normed"], ids, weights, tensors, results.get("activations"))
    if "shared_up" in tensors:
        y += _shared(spec, results["normed"], tensors)
    if options.residual is not None:
        y = x.float().add(y, alpha=options.residual)
    return results | {"y": y if padding is None else y.masked_fill_(padding, 0)}


def _normalize(spec: Spec, tensors: Tensors) -> Tensor:
    options, x = spec.options, tensors["x"].float()
    if options.norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + options.norm_epsilon).rsqrt()
    x = x * (tensors["norm_weight"].float() + options.norm_offset)
    return (x + tensors["norm_bias"] if "norm_bias" in tensors else x).to(spec.dtype)


def _exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    """An fp32 product that `set_float32_matmul_precision` cannot turn into tf32 or bf16."""
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    lowered = backend.matmul.fp32_precision not in ("ieee", "none")
    wide = torch.float64 if lowered else torch.float32
    return F.linear(x.to(wide), weight.to(wide)).float()


def _logits(x: Tensor, tensors: Tensors) -> Tensor:
    logits = _exact_linear(x, tensors["router"])
    return logits + tensors["router_bias"] if "router_bias" in tensors else logits


def _keys(values: Tensor) -> Tensor:
    """Integers in the order of fp32 `values`, with NaN below -inf."""
    bits = (values + 0.0).view(torch.int32)
    return torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).masked_fill_(values.isnan(), _LAST + 1)


def _top(keys: Tensor, count: int) -> Tensor:
    """The places of the `count` largest keys, best first; a tie goes to the lower place."""
    size = keys.shape[-1]
    return (keys.long() * size - torch.arange(size, device=keys.device)).topk(count).indices


def _outside_groups(groups: Groups, ranking: Tensor) -> Tensor:
    grouped = ranking.unflatten(-1, (groups.count, -1))
    merit = grouped.gather(-1, _top(_keys(grouped), groups.best)).sum(-1)
    outside = torch.ones_like(merit, dtype=torch.bool).scatter_(-1, _top(_keys(merit), groups.keep), False)
    return outside.repeat_interleave(grouped.shape[-1], -1)


def _choose(spec: Spec, logits: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
    options, groups = spec.options, spec.options.groups
    log_score = _LOG_SCORES[options.score]
    ranking = logits
    if "select_bias" in tensors:
        ranking = log_score(logits).exp() + tensors["select_bias"]
    keys = _keys(ranking)
    if groups is not None:
        summed_logits = groups.best == 2 and "select_bias" not in tensors
        keys.masked_fill_(_outside_groups(groups, log_score(logits).exp() if summed_logits else ranking), _LAST)
    ids = _top(keys, options.top_k)

    if options.renormalize and not options.epsilon:
        weights = log_score(logits.gather(-1, ids)).softmax(-1)
    else:
        weights = log_score(logits).gather(-1, ids).exp()
        if options.renormalize:
            weights /= weights.sum(-1, keepdim=True) + options.epsilon
    if "expert_scale" in tensors:
        weights *= tensors["expert_scale"][ids]
    return ids, weights if options.scale == 1 else weights * options.scale


def _activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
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


def _experts(
    spec: Spec, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, activations: Tensor | None
) -> Tensor:
    on_input = spec.options.weight_on_input
    y = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    sorted_ids, order = ids.flatten().sort(stable=True)
    experts, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, pairs in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
        if expert < 0:
            continue
        tokens, weight = pairs // ids.shape[1], weights.flatten()[pairs, None]
        products: dict[str, Tensor] = {}
        for name in {"gate", "up"} & spec.names:
            product = F.linear(x[tokens], tensors[name][expert]).float()
            product = product * weight if on_input else product
            bias = tensors.get(f"{name}_bias")
            products[name] = product if bias is None else product + bias[expert]
        hidden = _activate(spec.options.activation, products.get("gate"), products["up"])
        if activations is not None:
            activations.flatten(0, 1)[pairs] = hidden.to(x.dtype)
        # Weighting before the product keeps an fp16 result finite whenever the weighted one fits.
        out = F.linear((hidden if on_input else hidden * weight).to(x.dtype), tensors["down"][expert]).float()
        if "down_bias" in tensors:
            out += tensors["down_bias"][expert] * (1 if on_input else weight)
        y.index_add_(0, tokens, out)
    return y


def _shared(spec: Spec, x: Tensor, tensors: Tensors) -> Tensor:
    gate = F.linear(x, tensors["shared_gate"]).float() if "shared_gate" in tensors else None
    hidden = _activate(spec.options.activation, gate, F.linear(x, tensors["shared_up"]).float())
    if "shared_router" in tensors:
        hidden *= _exact_linear(x, tensors["shared_router"]).sigmoid()
    return F.linear(hidden.to(x.dtype), tensors["shared_down"])

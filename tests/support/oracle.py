"""A float64 MoE layer in NumPy, one token at a time. It shares no code with the package."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np

SCORES = {
    "softmax": lambda z: np.exp(z - z.max()) / np.exp(z - z.max()).sum(),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "sqrt_softplus": lambda z: np.sqrt(np.logaddexp(0, z)),
}
FUNCTIONS = {
    "silu": lambda g, alpha: g / (1 + np.exp(-alpha * g)),
    "gelu": lambda g, _: g * (1 + np.array([math.erf(v / math.sqrt(2)) for v in g])) / 2,
    "gelu_tanh": lambda g, _: g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
    "relu": lambda g, _: np.maximum(g, 0),
    "relu2": lambda g, _: np.maximum(g, 0) ** 2,
}


def wide(tensor):
    return tensor.detach().cpu().double().numpy()


def error(actual, expected):
    """The worst row's error, relative to that row's norm or a tenth of the typical one. NaN is infinite."""
    actual = wide(actual).reshape(expected.shape[0], -1)
    expected = expected.reshape(actual.shape)
    norms = np.linalg.norm(expected, axis=1)
    scale = np.maximum(norms, max(0.1 * np.sqrt(np.mean(norms**2)), 1e-300))
    return float(np.nan_to_num(np.linalg.norm(actual - expected, axis=1) / scale, nan=np.inf).max())


def best(values, count, among):
    return sorted(among, key=lambda i: (math.isnan(values[i]), -np.nan_to_num(values[i]), i))[:count]


def route(
    logits, top_k, score="softmax", renormalize=True, epsilon=0, select_bias=None, scale=1, groups=None,
    without=(),
):  # fmt: skip
    scores = SCORES[score](logits)
    biased = scores if select_bias is None else scores + wide(select_bias)
    among = range(len(logits))
    if groups is not None:
        members = np.arange(len(logits)).reshape(groups.count, -1)
        merits = [sum(sorted(biased[group])[-groups.best :]) for group in members]
        among = [int(e) for group in best(merits, groups.keep, range(groups.count)) for e in members[group]]
    ids = best(logits if select_bias is None else biased, top_k, among)
    weights = np.array([0 if e in without else scores[e] for e in ids])
    if renormalize and weights.any():
        weights = weights / (weights.sum() + epsilon)
    return ids, weights * (wide(scale)[ids] if hasattr(scale, "shape") else scale)


def activate(gate, up, activation):
    fields = {"function": activation} if isinstance(activation, str) else vars(activation)
    function, alpha = FUNCTIONS[fields["function"]], fields.get("alpha", 1)
    limit = fields.get("limit") or math.inf
    g = up if gate is None else gate
    if fields.get("clamp_after"):
        value = np.minimum(function(g, alpha), limit)
    else:
        value = function(np.minimum(g, limit), alpha)
    return value if gate is None else value * (np.clip(up, -limit, limit) + fields.get("up_offset", 0))


def normalize(x, norm):
    x = x - x.mean() if norm.kind == "layer" else x
    x = x / math.sqrt(np.mean(x**2) + norm.epsilon) * (wide(norm.weight) + norm.offset)
    return x if norm.bias is None else x + wide(norm.bias)


def layer(
    x, router, gate, up, down, top_k, *, activation="silu", weight_on_input=False, biases=None, shared=None,
    norm=None, residual=None, expert_map=None, logits=None, ids=None, weights=None, valid=None,
    identity_experts=0, null_experts=0, prune_below=0, protect=None, capacity_factor=None,
    prune_renormalize=False, batch_invariant=False, **routing,
):  # fmt: skip
    """Takes the arguments of `MoE` and of its call. Returns every output by name, one row a token."""
    dtype, rows = x.dtype, wide(x).reshape(-1, x.shape[-1])
    given = {"logits": logits, "ids": ids, "weights": weights}
    given = {name: wide(t).reshape(len(rows), -1) for name, t in given.items() if t is not None}
    matrices = {"gate": gate, "up": up, "down": down}
    cache = {}
    real = len(up if expert_map is None else expert_map)
    count = real + identity_experts + null_experts
    nulls = range(count - null_experts, count)
    live = len(rows) if valid is None else min(max(int(valid), 0), len(rows))
    room = math.ceil(Fraction(str(capacity_factor)) * live * top_k / count) if capacity_factor else math.inf
    offered = Counter()

    def project(name, expert, vector):
        if matrices[name] is None:
            return None
        if (name, expert) not in cache:
            cache[name, expert] = wide(matrices[name][expert])
        bias = getattr(biases, name, None)
        return cache[name, expert] @ vector + (0 if bias is None else wide(bias[expert]))

    results = {name: [] for name in ("y", "logits", "ids", "weights", "normed", "activations")}
    for token, raw in enumerate(rows):
        # The normalised input is a tensor of x's type, so its rounding is part of the layer's meaning.
        h = raw if norm is None else wide(x.new_tensor(normalize(raw, norm), dtype=dtype))
        z = np.zeros(1)
        if ids is not None:
            chosen = [int(e) if 0 <= e < count else -1 for e in given["ids"][token]]
            factors = [
                w if 0 <= e < nulls.start else 0 for e, w in zip(chosen, given["weights"][token], strict=True)
            ]
        else:
            z = given["logits"][token] if logits is not None else wide(router) @ h
            if logits is None and getattr(biases, "router", None) is not None:
                z = z + wide(biases.router)
            chosen, factors = route(z, top_k, **routing, without=nulls)
        if prune_below and (protect is None or not protect.flatten()[token]):
            least = prune_below * max(map(abs, factors))
            pairs = zip(chosen, factors, strict=True)
            kept = [-2 - e if 0 <= e < real and abs(w) < least else e for e, w in pairs]
            if ids is None and prune_renormalize:
                factors = route(z, top_k, **routing, without={*nulls, *(set(chosen) - set(kept))})[1]
            chosen, factors = kept, [w * (e >= 0) for e, w in zip(kept, factors, strict=True)]
        padding = valid is not None and token >= int(valid)
        if padding:
            chosen, factors = [-1] * top_k, [0] * top_k

        y, hidden = np.zeros_like(raw), np.zeros((top_k, up.shape[1]))
        for choice, (expert, factor) in enumerate(zip(chosen, factors, strict=True)):
            if expert >= real:
                y += factor * h
                continue
            expert = int(expert_map[expert]) if expert_map is not None and expert >= 0 else expert
            offered[expert] += expert >= 0
            if offered[expert] > room:
                factors[choice] = 0
            elif expert >= 0:
                source = h * factor if weight_on_input else h
                hidden[choice] = activate(
                    project("gate", expert, source), project("up", expert, source), activation
                )
                y += project("down", expert, hidden[choice]) * (1 if weight_on_input else factor)
        if shared is not None:
            g = None if shared.gate is None else wide(shared.gate) @ h
            out = wide(shared.down) @ activate(g, wide(shared.up) @ h, activation)
            y += out if shared.router is None else out * SCORES["sigmoid"](wide(shared.router) @ h)
        y = y if residual is None else raw + residual * y
        values = (np.zeros_like(y) if padding else y, z, chosen, factors, h, hidden)
        for name, value in zip(results, values, strict=True):
            results[name].append(value)
    results["dropped"] = sum(max(pairs - room, 0) for pairs in offered.values())
    return {name: np.array(values, dtype=float) for name, values in results.items()}

"""A layer in float64 under torch's own autograd, and random layers to compare with it.

It shares no arithmetic with the package. It takes the routes from the forward pass, which has its own tests.
"""

import random
from dataclasses import replace

import torch
import torch.nn.functional as F

import fused_moe
from fused_moe import Activation
from fused_moe.config.backward import BackwardConfig
from fused_moe.config.config import Tile
from fused_moe.core.options import ACTIVATIONS, SCORES
from fused_moe.core.views import split
from fused_moe.formats.packed import unpack
from tests.support import adapted, cases, schemes

SMALL = BackwardConfig(32, *[Tile(16, 16, 2)] * 3, 16, sweep=2, tail=16, group=2)
_SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: F.softplus(z).sqrt(),
}
_FUNCTIONS = {
    "silu": lambda g, alpha: g * torch.sigmoid(alpha * g),
    "gelu": lambda g, _: F.gelu(g),
    "gelu_tanh": lambda g, _: F.gelu(g, approximate="tanh"),
    "relu": lambda g, _: g.relu(),
    "relu2": lambda g, _: g.relu() ** 2,
}


def _rounded(value, dtype):
    """What the layer stores in its own type. Near a kink, that decides the side."""
    return value + (value.detach().to(dtype).double() - value.detach())


def _activate(activation, gate, up):
    limit, g = activation.limit or torch.inf, up if gate is None else gate

    def soft(value, cap):
        return value if cap is None else cap * torch.tanh(value / cap)

    def function(g, alpha):
        if activation.softcap is None:
            return _FUNCTIONS[activation.function](g, alpha)
        return soft(g, activation.softcap) * torch.sigmoid(alpha * g)

    if activation.clamp_after:
        value = function(g, activation.alpha).clamp(max=limit)
    else:
        value = function(g.clamp(max=limit), activation.alpha)
    return (
        value
        if gate is None
        else value * (soft(up.clamp(-limit, limit), activation.up_softcap) + activation.up_offset)
    )


def exact(options, t, ids, dropped, dtype):
    """y, weights and activations, from float64 tensors `t` by name. `dropped` pairs found no room."""
    x, k = t["x"], ids.shape[1]
    live = torch.arange(len(x)) < t.get("valid", len(x))
    h = x = x.where(live[:, None], 0)
    slots = t.get("adapters", torch.zeros(len(x), dtype=torch.int64))
    if options.norm:
        h = h - h.mean(-1, keepdim=True) * (options.norm == "layer")
        h = h / (h.square().mean(-1, keepdim=True) + options.norm_epsilon).sqrt()
        h = _rounded(h * (t["norm_weight"] + options.norm_offset) + t.get("norm_bias", 0), dtype)

    def linear(name, rows, tokens, expert=...):
        result = rows @ t[name][expert].T if t[name].numel() else 0
        for slot, scale in enumerate(t.get(f"{name}_lora_scale", ())):
            a, b = (t[f"{name}_lora_{part}"][expert][slot] for part in "ab")
            result = result + (slots[tokens] == slot)[:, None] * scale * (rows @ a.T @ b.T)
        return result

    def run(prefix, tokens, before, expert=...):
        def product(name):
            if name in t:
                bias = t[f"{name}_bias"][expert] if f"{name}_bias" in t else 0
                return _rounded(linear(name, h[tokens], tokens, expert), dtype) * before + bias

        activations = _activate(options.activation, product(prefix + "gate"), product(prefix + "up"))
        bias = t["down_bias"][expert] if prefix + "down_bias" in t else 0
        return activations, linear(prefix + "down", activations, tokens, expert) + bias

    everyone, real = torch.arange(len(x)), len(t.get("expert_map", t["up"]))
    nulls = real + options.identity_experts
    if "weights" in t:
        weights = t["weights"]
    else:
        logits = t["logits"] if "logits" in t else linear("router", h, everyone) + t.get("router_bias", 0)
        chosen = ids if options.prune_renormalize else torch.where(ids < -1, -2 - ids, ids)
        weights = _SCORES[options.score](logits).gather(1, chosen.clamp(min=0)) * (
            (chosen >= 0) & (chosen < nulls)
        )
        if options.renormalize:
            total = weights.sum(-1, keepdim=True) + options.epsilon
            weights = weights / total.where(total > 0, 1)
        weights = (
            weights * options.scale * (t["expert_scale"][ids.clamp(min=0)] if "expert_scale" in t else 1)
        )
    weights = weights * ((ids >= 0) & (ids < nulls) & ~dropped)

    y = h * (weights * (ids >= real)).sum(-1, keepdim=True)
    activations = x.new_zeros(len(x), k, t["up"].shape[1])
    for expert in range(real):
        local = int(t["expert_map"][expert]) if "expert_map" in t else expert
        tokens, choices = ((ids == expert) & ~dropped).nonzero().T
        if local >= 0 and len(tokens):
            weight = weights[tokens, choices, None]
            hidden, out = run("", tokens, weight if options.weight_on_input else 1, local)
            activations = activations.index_put((tokens, choices), hidden)
            y = y.index_add(0, tokens, out if options.weight_on_input else out * weight)
    if "shared_up" in t:
        gate = linear("shared_router", h, everyone).sigmoid() if "shared_router" in t else 1
        y = y + run("shared_", everyone, 1)[1] * gate
    y = y if options.residual is None else x + options.residual * y
    return {"y": y * live[:, None], "weights": weights, "activations": activations}


class Problem:
    """A call of a layer under a random loss. `frozen` names the tensors that get no gradient."""

    def __init__(self, layer, x, outputs=(), frozen=(), **call):
        self.layer, self.outputs, self.call = layer.requires_grad_(), list(outputs), call | {"x": x}
        every = dict(layer.named_parameters()) | {n: t for n, t in self.call.items() if t.is_floating_point()}
        for name, tensor in every.items():
            tensor.requires_grad_(name not in frozen and tensor.numel() > 0)
        self.leaves = {name: tensor for name, tensor in every.items() if tensor.requires_grad}

    def forward(self):
        """Runs the forward pass, on the current backend."""
        names = ["y", *self.outputs]
        *ends, ids, weights = self.layer(
            **self.call, outputs=[*(n for n in self.outputs if n != "weights"), "ids", "weights"]
        )
        self.ends = dict(zip([n for n in names if n != "weights"], ends, strict=True))
        self.ends |= {"weights": weights} if "weights" in names else {}
        generator = torch.Generator("cpu").manual_seed(0)
        self.seeds = {
            name: torch.randn(end.shape, generator=generator, device="cpu").to(end)
            for name, end in self.ends.items()
        }
        capacity = self.layer.options.capacity_factor is not None
        self.ids, self.dropped = ids.long().cpu(), (weights == 0).cpu() & capacity
        return self

    def gradients(self):
        """Of that forward pass. It may be asked again."""
        return self._pull(self.ends, self.leaves)

    def expected(self):
        matrices = {
            n: m if isinstance(m, torch.Tensor) else unpack(m).dequantize()
            for n, m in self.layer.matrices.items()
        }
        given = self.layer.tensors | matrices | self.call
        with torch.device("cpu"):
            wide = {
                name: t.detach().cpu().double().requires_grad_(name in self.leaves)
                if t.is_floating_point()
                else t.cpu()
                for name, t in given.items()
            }
            results = exact(self.layer.options, wide, self.ids, self.dropped, self.call["x"].dtype)
            return self._pull(results, {name: wide[name] for name in self.leaves})

    def _pull(self, results, leaves):
        loss = sum((results[name] * seed.to(results[name])).sum() for name, seed in self.seeds.items())
        found = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True, materialize_grads=True)
        return dict(zip(leaves, found, strict=True))

    def check(self, found=None):
        """Each expert's gradient is judged by itself, so that a wrong one cannot hide among the others."""
        found = self.gradients() if found is None else found
        # In fp32 the router's gradient can be a small difference of large terms.
        tolerance, errors = max(2 * cases.TOLERANCE[self.call["x"].dtype], 2e-4), {}
        for name, expected in self.expected().items():
            assert found[name].dtype == self.leaves[name].dtype, name
            actual, expected = (
                each.cpu().double().reshape(len(each), -1) for each in (found[name], expected)
            )
            norms = expected.norm(dim=1)
            scales = norms.clamp(min=max(float(norms.square().mean().sqrt()), 0.05))
            errors[name] = float(((actual - expected).norm(dim=1) / scales).nan_to_num(torch.inf).max())
            idle = name.startswith(("gate", "up", "down")) and actual[norms == 0].any()
            assert not idle, f"{name} is not zero for an expert with no tokens"
        wrong = {name: error for name, error in errors.items() if not error < tolerance}
        assert not wrong, f"{wrong}, with a tolerance of {tolerance}"
        return found


def stored(layout, gate, up, down):
    """The same matrices, laid out as some family's checkpoints have them."""
    if layout == "apart":
        return gate, up, down
    interleaved = layout != "halves"
    both = torch.stack((gate, up), 1 + interleaved).flatten(1, 2)
    if layout == "transposed":
        both, down = (each.mT.contiguous().mT for each in (both, down))
    return *split(both, interleaved), down


def everything(
    dtype=torch.float32, tokens=20, sizes=(32, 24, 4, 2), rank=0, scheme="", layout="halves", **changes
):
    """A layer with every option but the routing controls, a token of padding, and adapters in two slots."""
    hidden, width, experts, top_k = sizes
    router, *matrices = cases.weights(hidden, width, experts, dtype)
    matrices = [schemes.random(scheme, *m.shape) for m in matrices] if scheme else stored(layout, *matrices)
    options = cases.every_option(hidden, width, experts, dtype) | {
        "activation": Activation("silu", 1.702, up_offset=1.0)
    }
    layer = fused_moe.MoE(router, *matrices, top_k, **options | changes)
    call = {"valid": torch.tensor(tokens - 1)} if tokens > 1 else {}
    if rank:
        layer, call["adapters"] = adapted.with_factors(layer, rank, 2), torch.arange(tokens) % 3
    return Problem(layer, torch.randn(tokens, hidden).to(dtype), ["activations"], **call)


def plain(dtype, tokens, sizes, scheme="", rank=0, layout="halves"):
    """A layer with no option, and perhaps one adapter on its experts."""
    hidden, width, experts, top_k = sizes
    router, *matrices = cases.weights(hidden, width, experts, dtype)
    matrices = [schemes.random(scheme, *m.shape) for m in matrices] if scheme else stored(layout, *matrices)
    layer = fused_moe.MoE(router, *matrices, top_k)
    layer = adapted.with_factors(layer, rank, 1, adapted.EXPERTS) if rank else layer
    return Problem(layer, torch.randn(tokens, hidden).to(dtype))


def drawn(seed):
    """A random problem and config. Kinks come only in fp32, where rounding hardly ever crosses one."""
    draw, half = random.Random(seed), lambda: draw.random() < 0.5
    torch.manual_seed(seed)
    dtype = [torch.float32, torch.float32, torch.bfloat16, torch.float16][seed % 4]
    hidden, width, experts = draw.randint(8, 70), draw.randint(8, 70), draw.choice([4, 6, 10])
    tokens, top_k = (
        draw.choice([1, draw.randint(2, 9), draw.randint(30, 70)]),
        draw.randint(1, min(3, experts // 2)),
    )
    controls = {name: value for name, value in cases.EVERY_CONTROL.items() if half() and seed % 3 == 0}
    weightless = cases.weightless(controls)
    options = cases.every_option(hidden, width, experts, dtype, weightless)
    options |= {"expert_map": torch.randint(-1, experts, (experts,)), "weight_on_input": True}
    options = {name: value for name, value in options.items() if half()} | controls
    smooth = dtype != torch.float32
    function = draw.choice([name for name in ACTIVATIONS if not (smooth and name == "relu")])
    limit = None if smooth or half() else 0.8
    options["activation"] = Activation(
        function, 1.7 if function == "silu" else 1, limit, draw.choice([0, 1]), half()
    )
    options["score"] = draw.choice(SCORES)

    router, *matrices = cases.weights(hidden, width, experts, dtype, weightless)
    gate, up, down = stored(draw.choice(["apart", "halves", "interleaved", "transposed"]), *matrices)
    if draw.random() < 0.2:
        gate = None
        options |= {"biases": replace(options["biases"], gate=None)} if "biases" in options else {}
    layer = fused_moe.MoE(router, gate, up, down, top_k, **options)
    routes = {"ids": torch.randint(-1, experts, (tokens, top_k)), "weights": torch.rand(tokens, top_k) + 0.1}
    call = draw.choice([{}, {}, {"logits": torch.randn(tokens, experts + weightless)}, routes])
    call |= {"valid": torch.tensor(draw.randint(0, tokens))} if draw.random() < 0.3 else {}
    if (kind := draw.choice(["", "", "adapters", "adapters", "reduced"])) == "adapters":
        targets = [name for name in adapted.EVERY if "gate" not in name and half()]
        targets += [name.replace("up", "gate") for name in targets if "up" in name]
        layer = adapted.with_factors(
            layer, draw.randint(1, 40), draw.randint(1, 3), targets, draw.choice([None, torch.float32])
        )
        call |= {"adapters": torch.randint(-1, 3, (tokens,))} if half() and targets else {}
    elif kind and min(hidden, width) > 16:
        layer = fused_moe.reduce_rank(layer, 3)[0]
    names = ["x", *call, *(name for name, _ in layer.named_parameters())]
    frozen = [name for name in names if half() and name != draw.choice(names)] if seed % 5 < 2 else []
    frozen = [] if {"x", "down"} <= set(frozen) else frozen
    outputs = [name for name in ("activations", "weights") if draw.random() < 0.3]

    tiles = [Tile(draw.choice([16, 32, 64, 128]), draw.choice([16, 32, 64]), 2) for _ in range(3)]
    rows = draw.choice([32, 64, 128])
    choices = {
        "sweep": [1, 2, 4],
        "tail": [0, rows // 2],
        "warps": [4, 8],
        "group": [1, 4],
        "ahead": [False, True],
    }
    config = BackwardConfig(
        rows, *tiles, draw.choice([16, 64]), **{name: draw.choice(each) for name, each in choices.items()}
    )
    return Problem(layer, torch.randn(tokens, hidden).to(dtype), outputs, frozen, **call), config

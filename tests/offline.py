"""Compiles the kernel for GPUs that are not here. It runs in a worker, with Triton's interpreter off."""

import collections
import re
from dataclasses import replace

import torch

import cases
import fused_moe
from fused_moe import compiled, registry, timeline
from fused_moe.config import CARDS, heuristic
from fused_moe.options import Options
from fused_moe.spec import describe


def variant(name, shape, tokens):
    """The options, tensors and outputs of a kind of call."""
    options, tensors, outputs = Options(shape.top_k), compiled.plain_tensors(shape, tokens), ("y",)
    x, sizes = tensors["x"], (shape.hidden, shape.width, shape.experts)
    if name == "every option":
        with torch.device("meta"):
            parameters = [tensors[part] for part in ("router", "gate", "up", "down")]
            layer = fused_moe.MoE(*parameters, shape.top_k, **cases.every_option(*sizes, x.dtype))
        tensors = {"x": x, "valid": x.new_empty((), dtype=torch.int32), **layer.tensors}
        options, outputs = layer.options, ("y", "logits", "ids", "weights", "normed", "activations")
    elif name == "fp32 router":
        tensors["router"] = tensors["router"].float()
    elif name == "ids":
        tensors["ids"] = x.new_empty(tokens, shape.top_k, dtype=torch.int64)
        tensors |= {"weights": x.new_empty(tokens, shape.top_k), "valid": x.new_empty(1, dtype=torch.int64)}
    elif name == "logits and map":
        tensors["logits"] = x.new_empty(tokens, 2 * shape.experts)
        tensors["expert_map"] = x.new_empty(2 * shape.experts, dtype=torch.int32)
        del tensors["router"]
    elif name == "route":
        tensors, outputs = {"x": x, "router": tensors["router"]}, ("ids", "weights")
    elif name == "route logits":
        tensors, outputs = {"logits": x.new_empty(tokens, shape.experts)}, ("ids", "weights")
    elif name == "interleaved":
        both = x.new_empty(shape.experts, shape.hidden, 2 * shape.width).mT
        tensors |= {"gate": both[:, ::2], "up": both[:, 1::2], "down": tensors["down"].mT.contiguous().mT}
    elif name == "ungated, strided x":
        del tensors["gate"]
        tensors["x"] = x.new_empty(shape.hidden, 2, max(1, tokens // 2)).permute(2, 1, 0)
        options = Options(shape.top_k, "sqrt_softplus", False, activation=fused_moe.Activation("relu2"))
    elif name == "unused settings":
        options = replace(options, norm_epsilon=0.5, norm_offset=1.0)
    else:
        assert name in ("plain", "traced", "prefetch")
    return options, tensors, outputs


def audit(card, shape, tokens, name="plain"):
    card = CARDS[card] if isinstance(card, str) else card
    options, tensors, outputs = variant(name, shape, tokens)
    config = heuristic(card, describe(options, tensors, outputs).shape, tokens)
    config = replace(config, prefetch=name == "prefetch" and card.capability >= 90)
    with registry.override(timeline=timeline.Timeline() if name == "traced" else None):
        kernel = compiled.compile_call(card, config, options, tensors, outputs)
    code = compiled.instructions(kernel)
    return {
        "config": config,
        "resources": compiled.resources(kernel, card),
        "tensor memory": kernel.metadata.tmem_size,
        "code": code,
        "counts": collections.Counter(re.sub(r"^@\S+ ", "", line).split()[0] for line in code),
        "async dots": len(re.findall(r"warp_group_dot_wait.*pendings = [1-9]", kernel.asm["ttgir"])),
        "pointers": re.findall(
            r"%[\w.]+(?=: !tt.ptr)", re.search(r"tt.func public.*", kernel.asm["ttir"])[0]
        ),
        "ptx": kernel.asm["ptx"],
    }

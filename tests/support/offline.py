"""Compiles the kernel for GPUs that are not here. It runs in a worker, with Triton's interpreter off."""

import collections
import re
from dataclasses import replace

import torch

import fused_moe
from fused_moe import timeline
from fused_moe.config.config import CARDS
from fused_moe.config.heuristics import heuristic
from fused_moe.config.limits import fit
from fused_moe.config.resolve import pin
from fused_moe.core import pairing
from fused_moe.core.call import flatten
from fused_moe.core.options import Options
from fused_moe.core.roles import FACTORS, MATRICES, RANKS
from fused_moe.core.spec import describe, matrix_of
from fused_moe.formats.packed import Packed, format_of, planes_of
from fused_moe.runtime import offline as compiled
from fused_moe.runtime import registry
from tests.support import cases, hazards, schemes


def variant(name, shape, tokens):
    """The options, tensors and outputs of a kind of call."""
    (options, tensors), outputs = compiled.plain_call(shape, tokens), ("y",)
    x, sizes = tensors["x"], (shape.hidden, shape.width, shape.experts)
    if name == "every option":
        with torch.device("meta"):
            parameters = [matrix_of(options, tensors, part) for part in ("router", "gate", "up", "down")]
            more = cases.every_option(*sizes, x.dtype) | {
                "quantize_activations": options.quantize_activations
            }
            layer = fused_moe.MoE(*parameters, shape.top_k, **more)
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
    elif name in schemes.SCHEMES:
        for role in ("gate", "up", "down"):
            *lead, n, k = matrix_of(options, tensors, role).shape
            format = replace(format_of(schemes.random(name, n, k)), widths=schemes.widths(name, *lead))
            format = replace(format, order=schemes.SCHEMES[name][3].get("order", ""))
            planes = {
                plane: x.new_empty(size, dtype=kind)
                for plane, (size, kind) in planes_of(format, lead).items()
            }
            options, flat = flatten(options, {role: Packed(format, planes)})
            tensors |= flat
    elif name == "loaded":
        tensors |= pairing.empty(tensors["up"].shape, x.dtype, x.device)
    elif name == "separate":
        tensors["gate"] = x.new_empty(tensors["gate"].shape)
    elif name == "controls":
        options, outputs = replace(options, **cases.EVERY_CONTROL), ("y", "weights", "dropped")
        tensors["router"] = x.new_empty(shape.experts + options.weightless, shape.hidden)
        tensors["protect"] = x.new_empty(tokens, 1, dtype=torch.bool)
    elif name == "invariant":
        options = replace(options, batch_invariant=True, norm="rms")
        tensors["norm_weight"] = x.new_empty(shape.hidden)
    elif name.startswith(("adapters", "reduced")):
        rank, slots = (256, 1) if name == "reduced" else (16, 4 if "mixed" in name else 1)
        for role in tensors.keys() & (RANKS if "mixed" in name else MATRICES):
            *lead, n, k = matrix_of(options, tensors, role).shape
            sizes = (*lead, slots, rank, k), (*lead, slots, n, rank), (slots,)
            dtypes = [torch.float32 if "fp32" in name else x.dtype] * 2 + [torch.float32]
            tensors |= {
                key: x.new_empty(size, dtype=dtype)
                for key, size, dtype in zip(FACTORS[role], sizes, dtypes, strict=True)
            }
            if name == "reduced":
                tensors[role] = x.new_empty(*lead, n, 0)
        if "mixed" in name:
            tensors["adapters"] = x.new_empty(tokens, 1, dtype=torch.int64)
    elif name == "unused settings":
        options = replace(options, norm_epsilon=0.5, norm_offset=1.0)
    else:
        assert name in ("plain", "traced", "prefetch")
    return options, tensors, outputs


def opcodes(code):
    return collections.Counter(re.sub(r"^@\S+ ", "", line).split()[0] for line in code)


def k_loops(code, product=r"[A-Z]MMA"):
    """The innermost loops with such an opcode, in order. An instruction has 16 bytes.

    The default is the tensor cores'. HFMA2.MMA is not theirs: ptxas sets registers with it.
    """
    loops, end = [], 0
    for place, line in enumerate(code):
        start = int(target[1], 16) // 16 if (target := re.search(r"BRA.* (0x\w+)", line)) else place
        if end <= start < place and any(re.search(product, line) for line in code[start:place]):
            loops.append(code[start : place + 1])
            end = place
    return loops


def audit(card, shape, tokens, name="plain", changes=None):
    card = CARDS[card] if isinstance(card, str) else card
    options, tensors, outputs = variant(name, shape, tokens)
    shape = describe(options, tensors, outputs).shape
    config = heuristic(card, shape, tokens)
    config = fit(replace(config, **changes), card, shape) if changes else config
    config = pin(config, card, shape) if options.batch_invariant else config
    config = replace(config, prefetch=(config.prefetch or name == "prefetch") and card.capability >= 90)
    with registry.override(timeline=timeline.Timeline() if name == "traced" else None):
        kernel = compiled.compile_call(card, config, options, tensors, outputs)
    code = compiled.instructions(kernel)
    return {
        "config": config,
        "resources": compiled.resources(kernel, card),
        "tensor memory": kernel.metadata.tmem_size,
        "code": code,
        "counts": opcodes(code),
        "clobbers": hazards.clobbers(code),
        "loops": [{"counts": opcodes(loop)} for loop in k_loops(code)],
        "async dots": len(re.findall(r"warp_group_dot_wait.*pendings = [1-9]", kernel.asm["ttgir"])),
        "pointers": re.findall(
            r"%[\w.]+(?=: !tt.ptr)", re.search(r"tt.func public.*", kernel.asm["ttir"])[0]
        ),
        "ttgir": re.sub(r"(?m)^#loc.*\n| loc\(.*?\)+", "", kernel.asm["ttgir"]),
        "ptx": kernel.asm["ptx"],
    }

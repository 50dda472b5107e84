"""The gradients of one call, from its inputs and the routes that its forward pass chose."""

import dataclasses
from collections.abc import Collection

import torch
from torch import Tensor

from fused_moe.core.options import CONTROLS, Options
from fused_moe.core.spec import ADAPTERS, FACTORS, INPUTS, OUTPUTS, PLANE_NAMES, Spec, Tensors, principal
from fused_moe.reference import layer as reference
from fused_moe.reference.backward import experts
from fused_moe.reference.backward.tape import Named, Tape
from fused_moe.reference.controls import Room, identity_weights, prune, room_for, weighed

# What this pass accounts for. Spelled out, so that whatever the forward pass learns next is refused here.
_HEAD = (
    "x", "logits", "weights", "router", "router_bias", "expert_scale", "shared_router", "norm_weight",
    "norm_bias", *FACTORS["router"], *FACTORS["shared_router"],
)  # fmt: skip
_TENSORS = {
    *_HEAD, "ids", "valid", "protect", "select_bias", "expert_map", "gate_bias", "up_bias", "down_bias",
    "adapters", *ADAPTERS, *(name for planes in PLANE_NAMES.values() for name in planes.values()),
}  # fmt: skip
_OPTIONS = {
    "top_k", "score", "renormalize", "epsilon", "scale", "groups", "activation", "weight_on_input", "norm",
    "norm_epsilon", "norm_offset", "residual", "formats", "quantize_activations", *CONTROLS,
    "identities_elsewhere",
}  # fmt: skip
_OUTPUTS = {"y", "logits", "weights", "normed", "activations"}

_WAVE_ELEMENTS = 1 << 29  # of T * k * (H + I); longer inputs go in waves, whose gradients are added


def gradients(spec: Spec, tensors: Tensors, ids: Tensor, seeds: Named, wanted: Collection[str]) -> Named:
    """The gradient of each wanted tensor, given `seeds`, those of some outputs."""
    _refuse_unknown(spec, seeds)
    if scales := [name for name in wanted if name.endswith("_lora_scale")]:
        raise NotImplementedError(f"{scales[0]} is a constant, and has no gradient")
    first, shape = principal(tensors), spec.shape
    tokens = first.shape[:-1].numel()
    inputs = {name: _by_token(tensors[name], 1) for name in INPUTS if name in tensors}
    seeds = {name: _by_token(seed, len(OUTPUTS[name])) for name, seed in seeds.items()}
    ids = _by_token(ids, 1)
    elements = shape.top_k * (shape.hidden + shape.width) + shape.shared_width + spec.routed
    wave = max(1, _WAVE_ELEMENTS // elements)
    room = room_for(spec, tensors, spec.shape.experts)
    totals: Named = {}
    pieces: dict[str, list[Tensor]] = {name: [] for name in inputs if name in wanted}
    for start in range(0, tokens, wave):
        span = slice(start, start + wave)
        part = {**tensors, **{name: tensor[span] for name, tensor in inputs.items()}}
        part_seeds = {name: seed[span] for name, seed in seeds.items()}
        found = _wave(spec, part, ids[span], part_seeds, wanted, start, room)
        for name, piece in pieces.items():
            piece.append(found.pop(name) if name in found else torch.zeros_like(part[name]))
        while found:
            name, gradient = found.popitem()
            totals[name] = totals[name].add_(gradient) if name in totals else gradient
    totals |= {
        name: (torch.cat(piece) if piece[1:] else piece[0]).reshape(tensors[name].shape)
        for name, piece in pieces.items()
        if piece
    }
    return {name: totals[name] if name in totals else torch.zeros_like(tensors[name]) for name in wanted}


def _by_token(tensor: Tensor, axes: int) -> Tensor:
    return tensor.reshape(tensor.shape[:-axes].numel(), *tensor.shape[-axes:])


def _refuse_unknown(spec: Spec, seeds: Named) -> None:
    others = {field.name for field in dataclasses.fields(Options)} - _OPTIONS
    unknown = [name for name in others if getattr(spec.options, name) != getattr(Options(1), name)]
    if unknown := [*unknown, *(spec.names - _TENSORS), *(seeds.keys() - _OUTPUTS)]:
        raise NotImplementedError(f"fused_moe has no backward pass for a call with {', '.join(unknown)}")


def _wave(
    spec: Spec,
    tensors: Named,
    ids: Tensor,
    seeds: Named,
    wanted: Collection[str],
    start: int,
    room: Room | None,
) -> Named:
    ids = reference.given_ids(spec, ids.long()) if spec.source == "ids" else ids.long()
    if spec.source == "ids" and spec.options.prune_below:
        ids = prune(spec, ids, tensors["weights"].float(), tensors.get("protect"))
    if "valid" in tensors:
        padding = reference.is_padding(ids, tensors["valid"], start)
        ids = ids.masked_fill(padding, -1)
        tensors, seeds = _without_padding(tensors, seeds, padding)
    kept = (
        ids if room is None else ids.masked_fill(room.overflow(reference.local_ids(spec, ids, tensors)), -1)
    )
    head = Tape(lambda inputs: _head(spec, inputs, ids, kept), tensors, [n for n in _HEAD if n in wanted])
    d_head = dict(seeds)
    found: Named = {}
    if "y" in seeds or "activations" in seeds:
        d_sum = seeds["y"] if "y" in seeds else torch.zeros_like(tensors["x"])
        d_sum = d_sum if spec.options.residual is None else d_sum * spec.options.residual
        found, d_inputs = experts.backward(spec, tensors, kept, head, seeds | {"y": d_sum}, wanted)
        d_head |= {name: d.add_(d_head[name]) if name in d_head else d for name, d in d_inputs.items()}
        d_head["identities"] = d_sum
    if spec.options.residual is not None and "y" in seeds:
        d_head["x"] = seeds["y"]
    return found | head.pull(d_head)


def _without_padding(tensors: Named, seeds: Named, padding: Tensor) -> tuple[Named, Named]:
    """Padding may hold NaN, which a zero gradient would not cancel. Its logits and its norm still exist."""
    unused = padding
    for name in seeds.keys() & {"logits", "normed"}:
        unused = unused & (seeds[name] == 0).all(-1, keepdim=True)
    zeroed = {name: tensors[name].masked_fill(unused, 0) for name in ("x", "logits") if name in tensors}
    return tensors | zeroed, seeds | ({"y": seeds["y"].masked_fill(padding, 0)} if "y" in seeds else {})


def _head(spec: Spec, tensors: Named, ids: Tensor, kept: Tensor) -> Named:
    """All that needs no expert's matrices, with the routes fixed. `kept` is `ids` less the dropped pairs."""
    x = principal(tensors)
    normed = x if spec.options.norm is None else reference.normalize(spec, tensors)
    results = {"x": x, "normed": normed}
    if spec.source == "ids":
        weights = tensors["weights"].float()
    else:
        results["logits"] = reference.logits_of(spec, normed, tensors)
        weights = reference.weigh(spec, results["logits"], ids, tensors)
    results["weights"] = weights.where(weighed(spec, kept), 0) if spec.has_holes else weights
    if spec.identities and "up" in tensors:
        results["identities"] = (identity_weights(spec, ids, weights) * normed).to(normed.dtype)
    if "shared_router" in tensors:
        results["shared_weights"] = reference.router_product(normed, tensors, "shared_router").sigmoid()
    return results

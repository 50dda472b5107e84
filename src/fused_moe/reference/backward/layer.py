"""The gradients of one call, from its inputs and what its forward pass saved.

They flow back through the experts, the routing weights, the router and the norm. The experts' part is a
backend's. The others are a few small torch ops, none of which waits for the device.
"""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from fused_moe.core.options import GRADIENT, options_with
from fused_moe.core.roles import FACTORS, INPUTS, OUTPUTS, ROLES, ROUTERS, SAVED, role_of
from fused_moe.core.spec import Spec, Tensors, principal
from fused_moe.core.views import join
from fused_moe.reference import routing
from fused_moe.reference.backward.experts import BOTH
from fused_moe.reference.backward.tape import Named, Tape

Experts = Callable[[Spec, Tensors, Collection[str]], Named]  # as `experts.gradients`

_NORM = ("x", "norm_weight", "norm_bias")
_ROUTER = ("router", "router_bias", *FACTORS["router"])
_SHARED_ROUTER = ("shared_router", *FACTORS["shared_router"])
_OF_EXPERTS = {name for name, role in ROLES.items() if role.bank and (role.matrix or name) not in ROUTERS}
_ELEMENTS = (1 << 31) - 1  # of a chunk's largest tensor, which the kernel indexes in 32 bits


def saved_outputs(names: Collection[str]) -> list[str]:
    """The outputs that the backward pass reads, for a call with these tensors."""
    routed = "router" in names and not {"ids", "logits"} & set(names)
    present = {
        "ids": True,
        "logits": routed,
        "weights": "up" in names,
        "normed": "norm_weight" in names,
        "products": "up" in names,
        "shared_products": "shared_up" in names,
    }
    return [name for name, needed in present.items() if needed]


def idle(names: Collection[str]) -> tuple[str, ...]:
    """What has no gradient and is not needed for one. A training loop may then update it at any time."""
    router = _ROUTER if "ids" in names or "logits" in names else ()
    return ("select_bias", *router, *(("expert_scale",) if "ids" in names else ()))


def wanted_of(tensors: Tensors, names: Collection[str]) -> list[str]:
    """What the backward pass differentiates, if these of a call's tensors need a gradient.

    Gate and up that were cut from one parameter get the halves of one gradient, for `views.split`.
    """
    wanted = [name for name in tensors if name in names and name not in idle(tensors)]
    halves = [tensors[name] for name in wanted if name in ("gate", "up")]
    if len(halves) < 2 or any(type(half) is not Tensor or half.is_leaf for half in halves):
        return wanted
    if not join(tensors["gate"], tensors["up"]):
        return wanted
    return [BOTH, *(name for name in wanted if name not in ("gate", "up"))]


def gradients(
    spec: Spec,
    tensors: Tensors,
    saved: Tensors,
    seeds: Tensors,
    wanted: Collection[str],
    experts: Experts,
    chunk: int | None = None,
) -> Named:
    """The gradient of each wanted tensor, given `seeds`, those of some outputs.

    Inputs of more than `chunk` tokens go in parts, whose gradients are added.
    """
    _refuse_unknown(spec, seeds, wanted)
    tokens, shape = principal(tensors).shape[:-1].numel(), spec.shape
    widest = max(shape.top_k * max(shape.hidden, 2 * shape.width), 2 * shape.shared_width, spec.routed)
    chunk = chunk or max(1, _ELEMENTS // widest)
    inputs = {name: _by_token(tensors[name], 1) for name in INPUTS if name in tensors}
    saved, seeds = (
        {name: _by_token(each[name], len(OUTPUTS[name])) for name in each} for each in (saved, seeds)
    )
    room = routing.room_for(spec, tensors, shape.experts)
    totals: Named = {}
    pieces: dict[str, list[Tensor]] = {name: [] for name in inputs if name in wanted}
    for start in range(0, tokens, chunk):
        part, part_saved, part_seeds = (
            {
                name: tensor[start : start + chunk] if chunk < tokens else tensor
                for name, tensor in each.items()
            }
            for each in (inputs, saved, seeds)
        )
        part = {**tensors, **part}
        if "valid" in tensors:
            _clear_padding(part, part_saved, part_seeds, start)
        found = _chunk(spec, part, part_saved, part_seeds, wanted, experts, room)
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


def of_experts(spec: Spec, wanted: Collection[str]) -> list[str]:
    """What the experts must differentiate, for these gradients of the call."""
    reaches = {
        "x": _NORM,
        "weights": {
            "ids": ("weights",),
            "logits": ("logits", "expert_scale"),
            "router": ("expert_scale", *_ROUTER, *_NORM),
        }[spec.source],
        "shared_weights": (*_SHARED_ROUTER, *_NORM) if "shared_router" in spec.names else (),
    }
    own = [name for name in wanted if role_of(name).name in _OF_EXPERTS]
    return own + [name for name, sources in reaches.items() if any(each in wanted for each in sources)]


def _by_token(tensor: Tensor, axes: int) -> Tensor:
    if tensor.ndim == axes + 1:
        return tensor
    return tensor.reshape(tensor.shape[:-axes].numel(), *tensor.shape[-axes:])


def _refuse_unknown(spec: Spec, seeds: Tensors, wanted: Collection[str]) -> None:
    unknown = [name for name in spec.options.in_use() if name not in options_with(GRADIENT)]
    if unknown := [*unknown, *(name for name in seeds if name in SAVED)]:
        raise NotImplementedError(f"fused_moe has no backward pass for a call with {', '.join(unknown)}")
    if scales := [name for name in wanted if role_of(name).part == "scale"]:
        raise NotImplementedError(f"{scales[0]} is a constant, and has no gradient")


def _clear_padding(tensors: Named, saved: Named, seeds: Named, start: int) -> None:
    """Padding may hold NaN, which a zero gradient would not cancel. Its logits and its norm still exist."""
    padding = unused = routing.is_padding(saved["ids"], tensors["valid"], start)
    for name in seeds.keys() & {"logits", "normed"}:
        unused = unused & (seeds[name] == 0).all(-1, keepdim=True)
    for named, names, mask in (
        (tensors, {"x", "logits"}, unused),
        (saved, {"normed", "logits"}, unused),
        (saved, {"shared_products"}, padding),
        (seeds, {"y"}, padding),
    ):
        named |= {name: named[name].masked_fill(mask, 0) for name in names & named.keys()}


def _chunk(
    spec: Spec,
    tensors: Named,
    saved: Named,
    seeds: Named,
    wanted: Collection[str],
    experts: Experts,
    room: routing.Room | None,
) -> Named:
    ids = kept = saved["ids"]
    if room is not None:
        kept = ids.masked_fill(room.overflow(routing.local_ids(spec, ids, tensors)), -1)
    values = tensors | {name: saved[name] for name in ("logits", "normed") if name in saved}
    values.setdefault("normed", principal(tensors))
    # `d` has the gradients of what one step hands to the next.
    d: Named = {name: seeds[name] for name in ("logits", "normed", "weights") if name in seeds}
    found: Named = {}
    if "y" in seeds or "activations" in seeds:
        d_sum = seeds["y"] if "y" in seeds else torch.zeros_like(tensors["x"])
        d["identities"] = d_sum if spec.options.residual in (None, 1) else d_sum * spec.options.residual
        if asked := of_experts(spec, wanted):
            given = {name: saved[name] for name in ("weights", *SAVED) if name in saved}
            given |= {"x": values["normed"], "ids": kept, "d_y": d["identities"]}
            if "activations" in seeds:
                given["d_activations"] = seeds["activations"]
            if "shared_router" in tensors:
                given["shared_weights"] = _shared_weights(values)
            found = experts(spec, tensors | given, asked)
            handed = {"normed": "x", "weights": "weights", "shared_weights": "shared_weights"}
            _add(d, {name: found.pop(key) for name, key in handed.items() if key in found})

    to_normed = ["normed"] if any(name in wanted for name in _NORM) else []
    to_logits = ["logits"] if any(name in wanted for name in ("logits", *_ROUTER)) or to_normed else []
    if d.keys() & {"weights", "shared_weights"} or (spec.identities and "identities" in d):
        leaves = [
            *to_normed,
            *to_logits,
            *(n for n in ("weights", "expert_scale", *_SHARED_ROUTER) if n in wanted),
        ]
        more = Tape(lambda inputs: _weights(spec, inputs, ids.long(), kept), values, leaves).pull(d)
        _add(d, {name: more.pop(name) for name in ("normed", "logits") if name in more})
        found |= more
    if "logits" in d and spec.source == "router":
        found |= _router(spec, values, d, [*to_normed, *(name for name in _ROUTER if name in wanted)])
    elif "logits" in d and "logits" in wanted:
        found["logits"] = d["logits"].to(tensors["logits"].dtype)
    if to_normed and "normed" in d and spec.options.norm is None:
        found["x"] = d["normed"]
    elif to_normed and "normed" in d:
        leaves = [name for name in _NORM if name in wanted]
        found |= Tape(lambda inputs: {"normed": routing.normalize(spec, inputs)}, tensors, leaves).pull(d)
    if spec.options.residual is not None and "y" in seeds and "x" in wanted:
        _add(found, {"x": seeds["y"]})
    return found


def _add(totals: Named, more: Mapping[str, Tensor]) -> None:
    totals |= {name: totals[name] + each if name in totals else each for name, each in more.items()}


def _shared_weights(values: Tensors) -> Tensor:
    return routing.router_product(values["normed"], values, "shared_router").sigmoid()


def _weights(spec: Spec, values: Named, ids: Tensor, kept: Tensor) -> Named:
    """What multiplies each expert, with the routes fixed. `kept` is `ids` less the dropped pairs."""
    if spec.source == "ids":
        weights = values["weights"].float()
    else:
        weights = routing.weigh(spec, values["logits"].float(), ids, values)
    results = {"weights": weights.where(routing.weighed(spec, kept), 0) if spec.masked else weights}
    if spec.identities and "up" in values:
        normed = values["normed"]
        results["identities"] = (routing.identity_weights(spec, ids, weights) * normed).to(normed.dtype)
    if "shared_router" in values:
        results["shared_weights"] = _shared_weights(values)
    return results


def _router(spec: Spec, values: Named, d: Named, wanted: list[str]) -> Named:
    """The gradients of the router's tensors. It adds to that of its input, in `d`."""
    x, router = values["normed"], values["router"]
    if router.dtype != x.dtype or x.dtype == torch.float32 or FACTORS["router"][0] in values:
        tape = Tape(
            lambda inputs: {"logits": routing.logits_of(spec, inputs["normed"], inputs)}, values, wanted
        )
        found = tape.pull(d)
    else:  # in fp32, off the tensor cores, these products would take a tenth of a long step
        d_logits, found = d["logits"].to(x.dtype), {}
        if "router" in wanted:
            found["router"] = d_logits.T @ x
        if "router_bias" in wanted:
            found["router_bias"] = d["logits"].sum(0).to(values["router_bias"].dtype)
        if "normed" in wanted:
            d["normed"] = torch.addmm(d["normed"], d_logits, router) if "normed" in d else d_logits @ router
    if "normed" in found:
        _add(d, {"normed": found.pop("normed")})
    return found

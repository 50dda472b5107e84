"""One call of the layer in plain torch, from its inputs to its outputs, a chunk of tokens at a time."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fused_moe.core.roles import INPUTS, ROUTED, SAVED, SHARED
from fused_moe.core.spec import Spec, Tensors, principal
from fused_moe.reference import routing
from fused_moe.reference.experts import routed_experts, shared_expert

_CHUNK_BYTES = 1 << 28  # roughly, of the temporaries of one chunk of tokens


def run(spec: Spec, tensors: Tensors) -> list[Tensor]:
    """The outputs that `spec` names."""
    first = principal(tensors)
    if first.is_cuda and "y" in spec.outputs and torch.cuda.is_current_stream_capturing():
        raise ValueError("the torch backend reads the routes on the host, so no CUDA graph can capture it")
    lead, shape = tuple(first.shape[:-1]), spec.shape
    tokens = first.numel() // first.shape[-1]
    inputs = {
        name: tensors[name].reshape(tokens, tensors[name].shape[-1]) for name in INPUTS if name in tensors
    }
    outputs = [first.new_empty(size, dtype=dtype) for size, dtype in spec.output_types(lead)]
    chunk = max(1, _CHUNK_BYTES // (8 * (shape.hidden + shape.width + spec.routed)))
    if alone := spec.options.batch_invariant:  # torch picks its kernels by size, stride and alignment
        chunk = 1
    by_token = dict(zip(spec.outputs, outputs, strict=True))
    dropped = by_token.pop("dropped", None)
    with torch.inference_mode(), _without_autocast(first.device.type):
        room = routing.room_for(spec, tensors, shape.experts)
        for start in range(0, tokens, chunk):
            part = {name: tensor[start : start + chunk] for name, tensor in inputs.items()}
            if alone:
                part = {name: row.new_empty(row.shape).copy_(row) for name, row in part.items()}
            results = _layer(spec, {**tensors, **part}, start, room)
            for name, output in by_token.items():
                output.view(tokens, -1)[start : start + chunk] = results[name].flatten(1)
        if dropped is not None:
            dropped.fill_(room.dropped if room else 0)
    return outputs


def _without_autocast(device: str) -> AbstractContextManager[object]:
    # Entering `autocast` takes a few percent of a one-token call, so do it only where it is on.
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def _layer(spec: Spec, tensors: Tensors, start: int, room: routing.Room | None) -> dict[str, Tensor]:
    options, x = spec.options, principal(tensors)
    results = {"normed": x if options.norm is None else routing.normalize(spec, tensors)}
    if spec.source == "ids":
        ids, weights = routing.given_ids(spec, tensors["ids"]), tensors["weights"].float()
    else:
        logits = results["logits"] = routing.logits_of(spec, results["normed"], tensors)
        ids = routing.choose(spec, logits, tensors)
        weights = routing.weigh(spec, logits, ids, tensors)
    if options.prune_below:
        ids = routing.prune(spec, ids, weights, tensors.get("protect"))
        if spec.source != "ids" and options.prune_renormalize:
            weights = routing.weigh(spec, logits, ids, tensors)
    padding = None
    if "valid" in tensors:
        padding = routing.is_padding(x, tensors["valid"], start)
        ids = ids.masked_fill(padding, -1)
    if spec.masked:
        weights = weights.where(routing.weighed(spec, ids), 0)
    results |= {"ids": ids, "weights": weights}
    if ROUTED.up not in tensors:
        return results

    ids = routing.local_ids(spec, ids, tensors)
    if room is not None:
        over = room.overflow(ids)
        ids, results["weights"] = ids.masked_fill(over, -1), weights.masked_fill(over, 0)
    for name, (size, _) in zip(spec.outputs, spec.output_types((len(x),)), strict=True):
        if name in ("activations", *SAVED):
            results[name] = x.new_zeros(size)
    y = routed_experts(spec, results["normed"], ids, weights, tensors, results)
    if spec.identities:
        y += routing.identity_weights(spec, results["ids"], weights) * results["normed"]
    if SHARED.up in tensors:
        y += shared_expert(spec, results["normed"], tensors, results.get("shared_products"))
    if options.residual is not None:
        y = x.float().add(y, alpha=options.residual)
    return results | {"y": y if padding is None else y.masked_fill_(padding, 0)}

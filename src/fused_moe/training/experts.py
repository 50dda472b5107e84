"""The backward pass of the routed experts, and of the shared one.

Gate and up are recomputed. Down is not: the routing weight can as well multiply its input, and then no
gradient depends on its result.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_moe import reference
from fused_moe.spec import Spec, Tensors
from fused_moe.training.adapters import by_slot
from fused_moe.training.projection import Job, Projection, Stack
from fused_moe.training.runs import Runs, Whole, sort_pairs
from fused_moe.training.tape import Named, Tape


def backward(
    spec: Spec, tensors: Tensors, ids: Tensor, head: Tape, seeds: Named, wanted: Collection[str]
) -> tuple[Named, Named]:
    """The gradients of the experts' own tensors, and of what they take from `head`.

    `seeds` holds the gradient of the sum of the experts' outputs as "y", and perhaps that of "activations".
    """
    inputs, seeds = head.results, {name: seed.contiguous() for name, seed in seeds.items()}
    normed = inputs["normed"] = inputs["normed"].contiguous()
    needed = filter(head.needs, ("normed", "weights", "shared_weights"))
    totals = {name: normed.new_zeros(inputs[name].shape, dtype=torch.float32) for name in needed}
    job = Job(spec, tensors, wanted)
    stacks, ids = job.stacks(), reference.local_ids(spec, ids, tensors)
    for runs in sort_pairs(ids, spec.shape.experts, [stack.matrices for stack in stacks], spec.has_holes):
        _batch(job, runs, stacks, inputs, seeds, totals, spec.options.weight_on_input)
    if "shared_up" in tensors:
        runs, stacks = Whole(len(normed), normed.device), job.stacks("shared_")
        _batch(job, runs, stacks, _as_shared(inputs), {"y": seeds["y"]}, _as_shared(totals), False)
    biases = {name: d[..., 0].to(tensors[name].dtype) for name, d in job.found.items() if "_bias" in name}
    for name in job.adapters:
        job.found |= by_slot(tensors, name, job.found)
    return job.found | biases, totals


def _as_shared(named: Named) -> Named:
    return _unprefixed({name: named[name] for name in ("normed", "shared_weights") if name in named})


def _unprefixed(named: Named) -> Named:
    return {name.removeprefix("shared_"): tensor for name, tensor in named.items()}


def _batch(
    job: Job, runs: Runs, stacks: list[Stack], inputs: Named, seeds: Named, totals: Named, on_input: bool
) -> None:
    """Add one batch's share to the job's gradients, and to `totals`, those of the inputs that need one."""
    *firsts, down = (Projection(job, runs, stack) for stack in stacks)
    weights = inputs["weights"].take(runs.slots).to(job.spec.dtype)[:, None] if "weights" in inputs else None
    early, late = (weights, None) if on_input else (None, weights)

    def activate(products: Named) -> Named:
        named = _unprefixed(products)
        return {"hidden": reference.activate(job.spec.options.activation, named.get("gate"), named["up"])}

    source = runs.from_tokens(inputs["normed"])
    rows = source if early is None else source * early
    tape = Tape(activate, {name: each for first in firsts for name, each in first.forward(rows).items()})
    d_products = tape.pull({"hidden": _down(down, tape.results["hidden"], late, seeds, totals)})

    d_firsts = [first.gather(d_products) for first in firsts]
    for first, gradient in zip(firsts, d_firsts, strict=True):
        first.to_parameters(gradient, rows)
    if early is None:
        del source, rows  # as large as all the pairs
    if "normed" not in totals and (early is None or "weights" not in totals):
        return
    d_rows = firsts.pop().to_rows(d_firsts.pop())
    if firsts:
        d_rows += firsts.pop().to_rows(d_firsts.pop())
    if early is not None:
        if "weights" in totals:
            runs.to_slots(_dots(d_rows, source), totals["weights"])
        d_rows *= early
    if "normed" in totals:
        runs.to_tokens(d_rows, totals["normed"])


def _down(down: Projection, hidden: Tensor, weights: Tensor | None, seeds: Named, totals: Named) -> Tensor:
    """The gradient of the activations."""
    runs = down.runs
    d_out = runs.from_tokens(seeds["y"])
    down.to_parameters(d_out, hidden if weights is None else hidden * weights, weights)
    d_hidden = down.to_rows(d_out)
    if weights is not None:
        if "weights" in totals:
            d_weights, bias = _dots(d_hidden, hidden), down.bias(down.stack.name)
            runs.to_slots(d_weights if bias is None else d_weights + _dots(d_out, bias), totals["weights"])
        d_hidden *= weights
    if "activations" in seeds:
        d_hidden += seeds["activations"].flatten(0, 1).index_select(0, runs.slots)
    return d_hidden


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, dtype=torch.float32)

"""The backward pass of the routed experts, and of the shared one.

Gate and up are recomputed. Down is not: the routing weight can as well multiply its input, and then no
gradient depends on its result.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_moe.core.spec import Spec, Tensors
from fused_moe.reference import layer as reference
from fused_moe.reference.backward.adapters import by_slot
from fused_moe.reference.backward.projection import Job, Projection, Stack
from fused_moe.reference.backward.runs import Runs, Whole, sort_pairs
from fused_moe.reference.backward.tape import Named, Tape


@dataclass(frozen=True)
class Feed:
    """What experts take from the head, and the sums of its gradients.

    The head is asked as late as possible, so that a GPU has a product to run while the host issues its steps.
    """

    head: Tape
    normed: Tensor
    name: str  # of the weights
    totals: Named

    def weights(self, runs: Runs) -> Tensor | None:
        if not self.head.has(self.name):
            return None
        return self.head.result(self.name).take(runs.slots).to(self.normed.dtype)[:, None]

    @property
    def weights_train(self) -> bool:
        return self.head.needs(self.name)

    def to_weights(self, runs: Runs, gradient: Tensor) -> None:
        self.totals[self.name] = runs.to_slots(gradient, self.totals.get(self.name))


def backward(
    spec: Spec, tensors: Tensors, ids: Tensor, head: Tape, seeds: Named, wanted: Collection[str]
) -> tuple[Named, Named]:
    """The gradients of the experts' own tensors, and of what they take from `head`.

    `seeds` holds the gradient of the sum of the experts' outputs as "y", and perhaps that of "activations".
    """
    seeds = {name: seed.contiguous() for name, seed in seeds.items()}
    normed = (tensors["x"] if spec.options.norm is None else head.result("normed")).contiguous()
    job, totals = Job(spec, tensors, wanted), Named()
    stacks, feed = job.stacks(), Feed(head, normed, "weights", totals)
    for runs in sort_pairs(spec, reference.local_ids(spec, ids, tensors), [each.matrices for each in stacks]):
        _batch(job, runs, stacks, feed, seeds, spec.options.weight_on_input)
    if "shared_up" in tensors:
        runs, feed = Whole(len(normed), normed.device), Feed(head, normed, "shared_weights", totals)
        _batch(job, runs, job.stacks("shared_"), feed, {"y": seeds["y"]}, False)
    biases = {name: d[..., 0].to(tensors[name].dtype) for name, d in job.found.items() if "_bias" in name}
    for name, wide in job.adapters.items():
        job.found |= by_slot(tensors, name, wide, job.found)
    return job.found | biases, totals


def _batch(job: Job, runs: Runs, stacks: list[Stack], feed: Feed, seeds: Named, on_input: bool) -> None:
    """Add one batch's share to the gradients of the job and of the feed."""

    def activate(products: Named) -> Named:
        named = {name.removeprefix("shared_"): product for name, product in products.items()}
        return {"hidden": reference.activate(job.spec.options.activation, named.get("gate"), named["up"])}

    *firsts, down = (Projection(job, runs, stack) for stack in stacks)
    source, weights = runs.from_tokens(feed.normed), feed.weights(runs) if on_input else None
    rows = source if weights is None else source * weights
    tape = Tape(activate, {name: each for first in firsts for name, each in first.forward(rows).items()})
    d_products = tape.pull({"hidden": _down(down, tape.result("hidden"), feed, seeds, on_input)})

    d_firsts = [first.gather(d_products) for first in firsts]
    for first, gradient in zip(firsts, d_firsts, strict=True):
        first.to_parameters(gradient, rows)
    if weights is None:
        del source, rows  # as large as all the pairs
    to_normed, to_weights = feed.head.needs("normed"), on_input and feed.weights_train
    if not to_normed and not to_weights:
        return
    d_rows = firsts.pop().to_rows(d_firsts.pop())
    if firsts:
        d_rows += firsts.pop().to_rows(d_firsts.pop())
    if to_weights:
        feed.to_weights(runs, _dots(d_rows, source))
    if to_normed:
        d_rows = d_rows if weights is None else d_rows.mul_(weights)
        feed.totals["normed"] = runs.to_tokens(d_rows, feed.totals.get("normed"))


def _down(down: Projection, hidden: Tensor, feed: Feed, seeds: Named, on_input: bool) -> Tensor:
    """The gradient of the activations."""
    runs = down.runs
    d_out = runs.from_tokens(seeds["y"])
    d_hidden = down.to_rows(d_out)
    weights = None if on_input else feed.weights(runs)
    down.to_parameters(d_out, hidden if weights is None else hidden * weights, weights)
    if weights is not None:
        if feed.weights_train:
            d_weights, bias = _dots(d_hidden, hidden), down.bias(down.stack.name)
            feed.to_weights(runs, d_weights if bias is None else d_weights + _dots(d_out, bias))
        d_hidden *= weights
    if "activations" in seeds:
        d_hidden += seeds["activations"].flatten(0, 1).index_select(0, runs.slots)
    return d_hidden


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, dtype=torch.float32)

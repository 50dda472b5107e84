"""The backward pass of the routed experts, and of the shared one.

Gate and up are recomputed. Down is not: the routing weight can as well multiply its input, and then no
gradient depends on its result.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fused_moe import reference
from fused_moe.spec import Spec, Tensors, matrix_of
from fused_moe.training.runs import Runs
from fused_moe.training.tape import Named, Tape

_BIAS_COLUMNS = 8  # the narrowest right operand that the grouped matmul takes


@dataclass
class Job:
    spec: Spec
    tensors: Tensors
    wanted: Collection[str]
    found: Named = field(default_factory=dict)  # the gradients of the experts' own tensors


class Projection:
    """One of the experts' linear maps, on one batch of rows."""

    def __init__(self, job: Job, runs: Runs, name: str) -> None:
        self.job, self.runs, self.name = job, runs, name
        self.matrices = runs.read(matrix_of(job.spec.options, job.tensors, name), job.spec.dtype)

    def bias(self) -> Tensor | None:
        """Of each row."""
        bias = self.job.tensors.get(f"{self.name}_bias")
        return None if bias is None else bias.index_select(0, self.runs.experts)

    def forward(self, rows: Tensor) -> Tensor:
        result, bias = self.runs.times(rows, self.matrices.mT), self.bias()
        return result if bias is None else result.add_(bias)

    def to_rows(self, gradient: Tensor) -> Tensor:
        return self.runs.times(gradient, self.matrices)

    def to_parameters(self, gradient: Tensor, rows: Tensor, bias_factors: Tensor | None = None) -> None:
        self._sum_outer(self.name, gradient, rows)
        if (name := f"{self.name}_bias") in self.job.wanted:
            # A product, because index_add_ on a GPU adds in no fixed order.
            factors = gradient.new_ones(()) if bias_factors is None else bias_factors
            self._sum_outer(name, gradient, factors.expand(len(rows), _BIAS_COLUMNS).contiguous())

    def _sum_outer(self, name: str, left: Tensor, right: Tensor) -> None:
        if name not in self.job.wanted:
            return
        found, tensor = self.job.found, self.job.tensors[name]
        if name.endswith("_bias"):
            found[name] = self.runs.outer(left, right, found.get(name))
        elif tensor.stride(-2) < tensor.stride(-1):  # a gradient in its matrix's layout needs no copy later
            found[name] = self.runs.outer(right, left, found[name].mT if name in found else None).mT
        else:
            found[name] = self.runs.outer(left, right, found.get(name))


def backward(job: Job, runs: Runs, prefix: str, inputs: Named, seeds: Named, totals: Named) -> None:
    """One batch of the experts whose matrices' names start with `prefix`.

    `inputs` are "normed" and perhaps "weights", and the gradients of those in `totals` are added there.
    `seeds` are the gradients of "y" and perhaps "activations".
    """
    options, dtype = job.spec.options, job.spec.dtype
    firsts = {
        name: Projection(job, runs, prefix + name) for name in ("gate", "up") if prefix + name in job.tensors
    }
    down = Projection(job, runs, prefix + "down")
    weights = inputs["weights"].take(runs.slots).to(dtype)[:, None] if "weights" in inputs else None
    early, late = (weights, None) if options.weight_on_input and not prefix else (None, weights)

    source = inputs["normed"][runs.tokens]
    rows = source if early is None else source * early
    tape = Tape(
        lambda products: {
            "hidden": reference.activate(options.activation, products.get("gate"), products["up"])
        },
        {name: first.forward(rows) for name, first in firsts.items()},
        firsts,
    )
    hidden, d_out = tape.results["hidden"], seeds["y"][runs.tokens]
    down.to_parameters(d_out, hidden if late is None else hidden * late, late)
    d_hidden = down.to_rows(d_out)
    if late is not None:
        if "weights" in totals:
            d_late, bias = _dots(d_hidden, hidden), down.bias()
            runs.to_slots(d_late if bias is None else d_late + _dots(d_out, bias), totals["weights"])
        d_hidden *= late
    if "activations" in seeds:
        d_hidden += seeds["activations"].flatten(0, 1)[runs.slots]
    del hidden, d_out  # each is as large as all the pairs

    d_products = tape.pull({"hidden": d_hidden})
    del d_hidden
    for name, first in firsts.items():
        first.to_parameters(d_products[name], rows)
    del rows
    if "normed" not in totals and (early is None or "weights" not in totals):
        return
    d_rows = firsts["up"].to_rows(d_products.pop("up"))
    if "gate" in firsts:
        d_rows += firsts["gate"].to_rows(d_products.pop("gate"))
    if early is not None:
        if "weights" in totals:
            runs.to_slots(_dots(d_rows, source), totals["weights"])
        d_rows *= early
    if "normed" in totals:
        runs.to_tokens(d_rows, totals["normed"])


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, dtype=torch.float32)

"""One of the experts' linear maps, and its derivatives."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fused_moe.core.spec import FACTORS, Spec, Tensors, matrix_of
from fused_moe.core.views import join
from fused_moe.formats.packed import Packed
from fused_moe.reference.backward.adapters import Adapter, Wide
from fused_moe.reference.backward.runs import ALIGNMENT, Runs
from fused_moe.reference.backward.tape import Named

BOTH = "gate_up"  # as a wanted name: the tensor that gate and up are views of


@dataclass(frozen=True)
class Stack:
    """The matrices of one product. Gate and up share it where they are views of one tensor."""

    name: str
    matrices: Tensor | Packed
    parts: dict[str, slice]  # a matrix's name -> its rows


@dataclass
class Job:
    spec: Spec
    tensors: Tensors
    wanted: Collection[str]
    found: Named = field(default_factory=dict)  # the gradients of the experts' own tensors

    @functools.cached_property
    def adapters(self) -> dict[str, Wide]:
        names = (name for name, _ in self.spec.ranks if "router" not in name)
        return {name: Wide.of(self.tensors, name, self.spec.dtype) for name in names}

    def stacks(self, prefix: str = "") -> list[Stack]:
        """Of the routed experts, or of the "shared_" one. Down is the last."""
        names = [prefix + name for name in ("gate", "up", "down") if prefix + name in self.tensors]
        apart = [Stack(n, matrix_of(self.spec.options, self.tensors, n), {n: slice(None)}) for n in names]
        floats = [stack.matrices for stack in apart[:2] if isinstance(stack.matrices, Tensor)]
        if "gate" in names and len(floats) == 2 and (joined := join(*floats)):
            return [Stack(BOTH, joined[0], {"gate": joined[1], "up": joined[2]}), apart[-1]]
        return apart


class Projection:
    """A stack on one batch of rows. Products and their gradients go by the names of their matrices."""

    def __init__(self, job: Job, runs: Runs, stack: Stack) -> None:
        self.job, self.runs, self.stack = job, runs, stack
        self.matrices = runs.read(stack.matrices, job.spec.dtype)
        self.reduced = stack.name in job.spec.reduced
        self.adapters = {
            name: Adapter(name, job.adapters[name], runs, job.tensors.get("adapters"))
            for name in stack.parts
            if name in job.adapters
        }

    def bias(self, name: str) -> Tensor | None:
        """Of each row."""
        bias = self.job.tensors.get(f"{name}_bias")
        return None if bias is None else bias.index_select(0, self.runs.experts)

    def forward(self, rows: Tensor) -> Named:
        size = len(rows), self.matrices.shape[-2]
        whole = rows.new_zeros(size) if self.reduced else self.runs.times(rows, self.matrices.mT)
        products = {name: whole[:, part] for name, part in self.stack.parts.items()}
        for name, product in products.items():
            if name in self.adapters:
                product += self.adapters[name].forward(rows)
            if (bias := self.bias(name)) is not None:
                product += bias
        return products

    def gather(self, gradients: Named) -> Tensor:
        """Take this stack's gradients out of `gradients`, side by side."""
        parts = sorted(self.stack.parts.items(), key=lambda part: part[1].start or 0)
        halves, interleaved = [gradients.pop(name) for name, _ in parts], parts[0][1].step == 2
        return torch.stack(halves, 1 + interleaved).flatten(1) if halves[1:] else halves[0]

    def to_rows(self, gradient: Tensor) -> Tensor:
        if self.reduced:
            return self.adapters[self.stack.name].to_rows(gradient)
        total = self.runs.times(gradient, self.matrices)
        for name, adapter in self.adapters.items():
            total += adapter.to_rows(gradient[:, self.stack.parts[name]].contiguous())
        return total

    def to_parameters(self, gradient: Tensor, rows: Tensor, bias_factors: Tensor | None = None) -> None:
        wanted = self.job.wanted
        if self.stack.name == BOTH and BOTH in wanted:
            self._to_matrices(BOTH, gradient, rows)
        for name, part in self.stack.parts.items():
            if any(key in wanted for key in FACTORS[name]):
                self.adapters[name].to_parameters(gradient[:, part].contiguous(), rows, self.job.found)
            if name in wanted and not self.reduced:
                self._to_matrices(name, gradient[:, part].contiguous(), rows)
            if f"{name}_bias" in wanted:
                self._to_bias(f"{name}_bias", gradient[:, part].contiguous(), bias_factors)

    def _to_matrices(self, name: str, gradient: Tensor, rows: Tensor) -> None:
        found = self.job.found
        if self.matrices.stride(-2) < self.matrices.stride(-1):  # in their layout, it needs no copy later
            found[name] = self.runs.outer(rows, gradient, found[name].mT if name in found else None).mT
        else:
            found[name] = self.runs.outer(gradient, rows, found.get(name))

    def _to_bias(self, name: str, gradient: Tensor, factors: Tensor | None) -> None:
        """A product with equal columns, because `index_add_` on a GPU adds in no fixed order."""
        found, size = self.job.found, (len(gradient), ALIGNMENT)
        columns = gradient.new_ones(size) if factors is None else factors.expand(size).contiguous()
        found[name] = self.runs.outer(gradient, columns, found.get(name))

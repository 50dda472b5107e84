"""The experts' backward pass in plain torch: the twin of `kernels/backward`.

Down's result is never needed. The routing weight can as well multiply down's input.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fused_moe.core.roles import BANKS, FACTORS, ROUTED, Bank
from fused_moe.core.spec import Spec, Tensors, matrix_of
from fused_moe.core.views import join
from fused_moe.formats.packed import Packed, unpack
from fused_moe.reference.backward.tape import Named, Tape
from fused_moe.reference.experts import Batch, activate, add_rows, batches
from fused_moe.reference.products import exact_linear, grouped_linear
from fused_moe.reference.routing import local_ids, slot_mask

BOTH = "gate_up"  # as a wanted name: the tensor that gate and up are views of
_BATCH_ROWS = 256


def gradients(spec: Spec, tensors: Tensors, wanted: Collection[str]) -> Named:
    """Of the experts' own tensors, and of x, weights and shared_weights.

    Beside the layer's tensors, `tensors` has these, each with a row for every token: x, as the experts saw
    it; ids, with no pair that was dropped; weights; products; d_y, the gradient of the sum of the experts'
    outputs; and where the call has them, shared_weights, shared_products, d_activations and adapters.
    """
    found = {
        name: torch.zeros_like(tensors[name], dtype=torch.float32 if name == "x" else None) for name in wanted
    }
    targets = dict(found)
    if BOTH in found and (joined := join(tensors["gate"], tensors["up"])):
        targets |= {"gate": found[BOTH][:, joined[1]], "up": found[BOTH][:, joined[2]]}
    for bank in (bank for bank in BANKS if bank.up in tensors):
        ids = local_ids(spec, tensors["ids"], tensors) if bank is ROUTED else tensors["ids"][:, :1] * 0
        weights = tensors.get(bank.prefix + "weights", torch.ones_like(ids))
        for batch in batches(ids, weights, _BATCH_ROWS):
            _Batch(spec, tensors, targets, bank, batch, ids.shape[1]).run()
    return {name: gradient.to(tensors[name].dtype) for name, gradient in found.items()}


class _Batch:
    """All the pairs of a few experts. It writes their share of each gradient in `found`."""

    def __init__(
        self, spec: Spec, tensors: Tensors, found: Named, bank: Bank, batch: Batch, choices: int
    ) -> None:
        self.spec, self.tensors, self.found, self.bank, self.batch = spec, tensors, found, bank, batch
        self.choices, self.tokens = choices, batch.slots // choices
        self.on_input = bank is ROUTED and spec.options.weight_on_input

    def run(self) -> None:
        bank, batch, found = self.bank, self.batch, self.found
        x, d_y = (self.tensors[name].index_select(0, self.tokens) for name in ("x", "d_y"))
        firsts = [name for name in (bank.gate, bank.up) if name in self.tensors]
        inputs = dict(zip(firsts, self._by_pair(bank.prefix + "products").chunk(len(firsts), 1), strict=True))
        inputs |= {name: self.tensors[name][batch.experts].float() for name in self._biases()}
        inputs["weights"] = batch.weights.float()
        tape = Tape(self._between, inputs, inputs)

        seeds = {"intermediate": self._linear(bank.down, tape.results["intermediate"].detach(), d_y, True)}
        if bank is ROUTED and "d_activations" in self.tensors:
            seeds["activations"] = self._by_pair("d_activations")
        d = tape.pull(seeds | {"bias": d_y.float()})

        for name in found.keys() & self._biases():
            for expert, rows in zip(batch.counts, self._runs(d[name]), strict=True):
                found[name][expert] = rows.sum(0)
        if bank.prefix + "weights" in found:
            found[bank.prefix + "weights"].view(-1)[batch.slots] = d["weights"][:, 0]
        for name in firsts:
            d_x = self._linear(name, x, d[name], "x" in found)
            if "x" in found:
                add_rows(found["x"], self.tokens, d_x)

    def _biases(self) -> list[str]:
        return [f"{name}_bias" for name in self.bank.matrices if f"{name}_bias" in self.tensors]

    def _by_pair(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return tensor.reshape(len(tensor) * self.choices, -1).index_select(0, self.batch.slots).float()

    def _runs(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(list(self.batch.counts.values()))

    def _between(self, inputs: Named) -> Named:
        """All that an expert does beside its matrices."""
        weights = inputs["weights"]

        def before(name: str) -> Any:
            if name not in inputs:
                return None
            product = inputs[name] * weights if self.on_input else inputs[name]
            return product + inputs[f"{name}_bias"] if f"{name}_bias" in inputs else product

        activations = activate(self.spec.options.activation, before(self.bank.gate), before(self.bank.up))
        results = {"intermediate": activations} | (
            {"bias": inputs["down_bias"]} if "down_bias" in inputs else {}
        )
        weighted = results if self.on_input else {name: each * weights for name, each in results.items()}
        return weighted | {"activations": activations}

    def _linear(self, name: str, rows: Tensor, d_product: Tensor, to_rows: bool) -> Tensor:
        """Write the gradients of a matrix and its factors. Returns that of `rows`, if `to_rows`."""
        counts, d_rows = self.batch.counts, d_product.new_zeros((), dtype=torch.float32)
        if name not in self.spec.reduced:
            self._outer(name, d_product, rows)
            if to_rows:
                d_rows = self._times(d_product, self._stack(matrix_of(self.spec.options, self.tensors, name)))
        if FACTORS[name][0] not in self.tensors:
            return d_rows
        a_name, b_name, scales_name = FACTORS[name]
        a, b, scales = (
            self._stack(self.tensors[a_name]),
            self._stack(self.tensors[b_name]),
            self.tensors[scales_name],
        )
        mask = slot_mask(
            self.tensors["adapters"][self.tokens] if "adapters" in self.tensors else None, scales
        )
        for slot in mask.any(0).nonzero().flatten().tolist():
            # Another slot's rows are left out, not multiplied by zero, in case they are not finite.
            own, d_own = (each.where(mask[:, slot, None], 0) for each in (rows, d_product))
            d_low = (self._times(d_own, b[:, slot]) * scales[slot]).where(mask[:, slot, None], 0)
            self._outer(a_name, d_low, own, slot)
            if b_name in self.found:
                self._outer(b_name, d_own, grouped_linear(own, a[:, slot], counts) * scales[slot], slot)
            if to_rows:
                d_rows = d_rows + self._times(d_low, a[:, slot]).where(mask[:, slot, None], 0)
        return d_rows

    def _stack(self, matrices: Any) -> Any:
        """The shared expert is a stack of one."""
        return matrices if self.bank is ROUTED else matrices[None]

    def _times(self, rows: Tensor, matrices: Tensor | Packed) -> Tensor:
        """Each row [N] times its expert's matrix [N, K], as fp32."""
        if isinstance(matrices, Tensor):
            return grouped_linear(rows, matrices.mT, self.batch.counts)
        runs = zip(self.batch.counts, self._runs(rows), strict=True)
        return torch.cat([exact_linear(run, unpack(matrices[expert]).dequantize().T) for expert, run in runs])

    def _outer(self, name: str, left: Tensor, right: Tensor, slot: int | None = None) -> None:
        """Each expert's `left.T @ right` is the gradient of `name`, or of one of its slots."""
        if name not in self.found:
            return
        stack = self._stack(self.found[name])
        runs = (self._runs(each.to(stack.dtype)) for each in (left, right))
        for expert, one, other in zip(self.batch.counts, *runs, strict=True):
            torch.mm(one.T, other, out=stack[expert] if slot is None else stack[expert, slot])

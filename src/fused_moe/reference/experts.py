"""The routed and shared experts in plain torch: gate and up, the activation, down and the combine."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.options import Activation
from fused_moe.core.roles import FACTORS, ROUTED, SHARED
from fused_moe.core.spec import Spec, Tensors, matrix_of
from fused_moe.reference.products import grouped_linear, paired_linear
from fused_moe.reference.routing import router_product, slot_mask

_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda g, alpha: F.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g),
    "gelu": lambda g, _: F.gelu(g),
    "gelu_tanh": lambda g, _: F.gelu(g, approximate="tanh"),
    "relu": lambda g, _: F.relu(g),
    "relu2": lambda g, _: F.relu(g).square(),
}
_BIASES = {ROUTED.gate: "gate_bias", ROUTED.up: "up_bias", ROUTED.down: "down_bias"}
_BATCH_ROWS = 256


def activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """The activation of gate times up, or of up alone. It changes neither, so autograd can follow it."""
    limit, after = activation.limit, activation.clamp_after
    value = up if gate is None else gate
    if limit is not None and not after:
        value = value.clamp(max=limit)
    if (cap := activation.softcap) is None:
        value = _FUNCTIONS[activation.function](value, activation.alpha)
    else:
        value = cap * torch.tanh(value / cap) * torch.sigmoid(activation.alpha * value)
    if limit is not None and after:
        value = value.clamp(max=limit)
    if gate is None:
        return value
    if limit is not None:
        up = up.clamp(-limit, limit)
    if (cap := activation.up_softcap) is not None:
        up = cap * torch.tanh(up / cap)
    return value * (up + activation.up_offset if activation.up_offset else up)


class Batch(NamedTuple):
    """The rows of a few experts: enough to share each elementwise call, and few enough to stay in cache."""

    counts: dict[int, int]  # expert -> its number of rows
    slots: Tensor  # each row's place among the token-expert assignments
    experts: Tensor
    weights: Tensor


class _Rows(NamedTuple):
    """What the products need to know of their rows."""

    counts: dict[int, int]
    experts: Tensor
    weights: Tensor
    adapters: Tensor | None  # each row's adapter slot


def batches(ids: Tensor, weights: Tensor, rows: int) -> Iterator[Batch]:
    """The assignments sorted by expert, in batches of at least `rows` rows. It skips ids of -1."""
    experts, slots = ids.flatten().sort(stable=True)
    weights = weights.take(slots)[:, None]
    counts: dict[int, int] = {}
    start = end = 0
    for expert, size in Counter(experts.tolist()).items():
        end += size
        if expert < 0:
            start = end
            continue
        counts[expert] = size
        if end - start >= rows or end == ids.numel():
            yield Batch(counts, slots[start:end], experts[start:end], weights[start:end])
            counts, start = {}, end


def routed_experts(
    spec: Spec, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, outputs: Tensors
) -> Tensor:
    """The weighted sum of each token's experts, in fp32. It fills `outputs`' activations and products."""
    activations, products = outputs.get("activations"), outputs.get("products")
    # One token with distinct experts needs no sort, gather or scatter.
    chosen = ids.tolist()[0] if x.shape[0] == 1 and activations is None and products is None else []
    if chosen and min(chosen) >= 0 and len(counts := dict.fromkeys(chosen, 1)) == len(chosen):
        rows = _Rows(counts, ids[0], weights.T, tensors.get("adapters"))
        activated = _gate_up(spec, x.expand(len(chosen), -1), rows, tensors)
        return _down(spec, activated, rows, tensors).sum(0, keepdim=True)
    y = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for batch in batches(ids, weights, _BATCH_ROWS):
        tokens = batch.slots // ids.shape[1]
        adapters = tensors["adapters"][tokens] if "adapters" in tensors else None
        rows = _Rows(batch.counts, batch.experts, batch.weights, adapters)
        saved = None if products is None else x.new_empty(len(tokens), products.shape[-1])
        activated = _gate_up(spec, x.index_select(0, tokens), rows, tensors, saved)
        if products is not None and saved is not None:
            products.flatten(0, 1).index_copy_(0, batch.slots, saved)
        if activations is not None:
            activations.flatten(0, 1)[batch.slots] = activated.to(x.dtype)
        add_rows(y, tokens, _down(spec, activated, rows, tensors))
    return y


def add_rows(total: Tensor, places: Tensor, rows: Tensor) -> None:
    """Add each row to its place in `total`, in the same order on every run."""
    if total.is_cpu:
        total.index_add_(0, places, rows)
    else:  # on a GPU, index_add_ adds in no fixed order
        total.index_put_((places,), rows, accumulate=True)


def _gate_up(spec: Spec, rows: Tensor, batch: _Rows, tensors: Tensors, saved: Tensor | None = None) -> Tensor:
    gate, up = ROUTED.gate, ROUTED.up
    matrices = matrix_of(spec.options, tensors, up)
    if gate in spec.names:
        pair = paired_linear(rows, matrix_of(spec.options, tensors, gate), matrices, batch.counts)
        products = dict(zip((gate, up), pair, strict=True))
    else:
        products = {up: grouped_linear(rows, matrices, batch.counts)}
    for name, product in products.items():
        _adapt(product, rows, tensors, name, batch.counts, batch.adapters)
        _save(saved, name, product)
        if spec.options.weight_on_input:
            product *= batch.weights
        if (bias := tensors.get(_BIASES[name])) is not None:
            product += bias[batch.experts]
    return activate(spec.options.activation, products.get(gate), products[up])


def _save(saved: Tensor | None, name: str, product: Tensor) -> None:
    """Copy gate's product to the first columns of `saved`, and up's to the last."""
    if saved is not None and name in (ROUTED.gate, SHARED.gate):
        saved[:, : product.shape[1]] = product
    elif saved is not None and name in (ROUTED.up, SHARED.up):
        saved[:, -product.shape[1] :] = product


def _down(spec: Spec, activated: Tensor, batch: _Rows, tensors: Tensors) -> Tensor:
    out = grouped_linear(activated, matrix_of(spec.options, tensors, ROUTED.down), batch.counts)
    _adapt(out, activated, tensors, ROUTED.down, batch.counts, batch.adapters)
    if (bias := tensors.get(_BIASES[ROUTED.down])) is not None:
        out += bias[batch.experts]
    return out if spec.options.weight_on_input else out.mul_(batch.weights)


def shared_expert(spec: Spec, x: Tensor, tensors: Tensors, saved: Tensor | None = None) -> Tensor:
    """The shared expert's output in fp32, times its gate if it has one. Its products go to `saved`."""

    def times(rows: Tensor, name: str) -> Tensor:
        matrix: Any = matrix_of(spec.options, tensors, name)
        product = grouped_linear(rows, matrix[None], {0: len(rows)})
        _adapt(product, rows, tensors, name, {0: len(rows)}, tensors.get("adapters"))
        _save(saved, name, product)
        return product

    gate = times(x, SHARED.gate) if SHARED.gate in tensors else None
    out = times(activate(spec.options.activation, gate, times(x, SHARED.up)), SHARED.down)
    return out * router_product(x, tensors, "shared_router").sigmoid() if "shared_router" in tensors else out


def _adapt(
    product: Tensor, rows: Tensor, tensors: Tensors, name: str, counts: dict[int, int], slots: Tensor | None
) -> None:
    """Add to a matrix's product those of each row's adapter."""
    if FACTORS[name][0] not in tensors:
        return
    a, b, scales = (tensors[key] for key in FACTORS[name])
    a, b, mask = *(each if each.ndim == 4 else each[None] for each in (a, b)), slot_mask(slots, scales)
    for slot in mask.any(0).nonzero().flatten().tolist():
        low = grouped_linear(rows, a[:, slot], counts).where(mask[:, slot, None], 0)
        product += grouped_linear(low * scales[slot], b[:, slot], counts)

"""Quantises layers to an average number of bits, spent where sample inputs show that it matters most.

A matrix's cost at some width is the squared error that rounding it adds to the layer's output, summed over
the tokens that chose its expert. So it grows with the expert's frequency, with the square of its routing
weights, and with its reconstruction error, as in MC-MoE.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fused_moe.checks import require
from fused_moe.core.call import Call
from fused_moe.core.roles import BANKS, ROUTED, Bank
from fused_moe.formats.allocation import allocate
from fused_moe.formats.compensation import compensated, rounded
from fused_moe.formats.packed import Packed, pack, stack
from fused_moe.formats.plain import WIDTHS, Quantized
from fused_moe.formats.rounding import TYPICAL, outline
from fused_moe.nn.moe import MoE
from fused_moe.nn.quantization import copy_of_the_rest, require_floats
from fused_moe.reference.experts import activate

_SPAN_BYTES = 8  # what a matrix's place in the pool takes
# Of the mean cost, what every expert gets: one that the sample never chose may be chosen later.
_UNSEEN = 0.05
_DAMPING = 0.03

Held = MoE | Call  # options, and the tensors of float experts


class Sample(NamedTuple):
    """The tokens that reached a layer's experts."""

    x: Tensor  # [T, H]
    ids: Tensor  # [T, K] the experts' places in the layer; any other number is none
    weights: Tensor  # [T, K]
    importance: Tensor  # [T] the cost of a unit of squared error in each token's output


@torch.no_grad()
def quantize(layer: MoE, bits: float, calibration: Iterable[Tensor | Mapping[str, Tensor]]) -> MoE:
    """A copy of `layer` whose expert matrices, the shared expert's too, hold `bits` a weight on average."""
    require_floats(layer)
    require(not layer.tensors["up"].is_meta, "a layer on the meta device has no values to calibrate")
    choices([layer], bits)  # it refuses a wrong number before any batch runs
    (matrices,) = calibrated([layer], [sample(layer, batches_of(calibration))], bits)
    return MoE.from_tensors(layer.options, copy_of_the_rest(layer) | matrices, layer.dtype, layer.origin)


def batches_of(calibration: Any) -> Iterator[Any]:
    """One tensor or one mapping is one batch."""
    require(
        isinstance(calibration, Iterable), f"calibration must be batches; got {type(calibration).__name__}"
    )
    for batch in [calibration] if isinstance(calibration, Tensor | Mapping) else calibration:
        known = isinstance(batch, Tensor | Mapping)
        require(known, f"a batch must be a tensor, or keywords by name; got {type(batch).__name__}")
        yield batch


def sample(layer: MoE, batches: Iterable[Tensor | Mapping[str, Tensor]]) -> Sample:
    """Route the batches, each x or the keywords of `forward`. All tokens are equally important."""
    parts = []
    for batch in batches:
        call: dict[str, Any] = dict(batch) if isinstance(batch, Mapping) else {"x": batch}
        _, ids, weights, *normed = layer(
            **call, outputs=["ids", "weights", *["normed"] * bool(layer.options.norm)]
        )
        parts.append([each.reshape(-1, each.shape[-1]) for each in (*(normed or [call["x"]]), ids, weights)])
    require(any(len(x) for x, _, _ in parts), "calibration holds no tokens")
    x, ids, weights = map(torch.cat, zip(*parts, strict=True))
    require(x.isfinite().all() and weights.isfinite().all(), "calibration holds NaN or infinity")
    if (places := layer.tensors.get("expert_map")) is not None:
        ids = places[ids.clamp(0, len(places) - 1)].where((ids >= 0) & (ids < len(places)), -1)
    return Sample(x, ids, weights, torch.ones_like(weights[:, 0]))


def choices(layers: Sequence[Held], bits: float) -> list[int]:
    """The bit widths to choose among. None is far above `bits`, since the widest expert sets the speed."""
    number = isinstance(bits, int | float) and not isinstance(bits, bool) and math.isfinite(bits)
    require(number, f"bits must be a number; got {bits!r}")
    spent = _sizes(layers, WIDTHS).sum(0) * 8 / _weights(layers)
    least = math.ceil(spent[0] * 100) / 100
    require(bits >= spent[0], f"bits must be at least {least} for these experts, scales included; got {bits}")
    return list(WIDTHS[: int((spent <= bits + 0.5).sum()) + 1])


def calibrated(layers: Sequence[Held], samples: Sequence[Sample], bits: float) -> Iterator[dict[str, Packed]]:
    """Each layer's quantised matrices. Together they hold at most `bits` a weight, scales included."""
    widths = choices(layers, bits)
    errors = np.concatenate([_errors(*pair, widths) for pair in zip(layers, samples, strict=True)])
    chosen = iter(allocate(errors, _sizes(layers, widths), bits * _weights(layers) / 8))
    for layer, tokens in zip(layers, samples, strict=True):
        plan = {name: [widths[next(chosen)] for _ in stacked] for name, stacked in _stacks(layer).items()}
        yield _quantized(layer, tokens, plan)


def _stacks(layer: Held) -> dict[str, Tensor]:
    """Each matrix as [experts, N, K], in the order of the rows of `_errors` and `_sizes`."""
    held = layer.tensors
    names = [name for bank in BANKS for name in bank.matrices if name in held]
    return {name: held[name].detach()[(None,) * (3 - held[name].ndim)] for name in names}


def _weights(layers: Sequence[Held]) -> int:
    return sum(stacked.numel() for layer in layers for stacked in _stacks(layer).values())


def _sizes(layers: Sequence[Held], widths: Sequence[int]) -> np.ndarray:
    """The bytes [matrices, widths] that the device would hold. In a pool, even 8-bit codes are padded."""

    def size(stacked: Tensor, width: int) -> int:
        narrowest = outline(stacked.shape[1:], TYPICAL["uint2"], stacked.dtype)
        return narrowest.nbytes + (width - 2) * narrowest.planes["codes"].nbytes // 2 + _SPAN_BYTES

    stacks = [stacked for layer in layers for stacked in _stacks(layer).values()]
    rows = [[size(stacked, width) for width in widths] for stacked in stacks]
    return np.repeat(np.array(rows, dtype=np.float64), [len(stacked) for stacked in stacks], 0)


class _Use(NamedTuple):
    """How the sample uses one or two matrices of an expert, which share their inputs."""

    matrices: dict[str, Tensor]  # fp32
    inputs: Tensor  # [tokens, K]
    costs: dict[str, Tensor]  # [tokens, N or 1]: of a unit of squared error in each product


def _uses(layer: Held, tokens: Sample, bank: Bank, expert: int) -> tuple[_Use, _Use]:
    """Those of gate and up, and of down."""
    held, options, stacks = layer.tensors, layer.options, _stacks(layer)
    matrices = {name: stacks[name][expert].float() for name in bank.matrices if name in stacks}
    for name, matrix in matrices.items():
        where = f"{name}[{expert}]" if bank is ROUTED else name
        require(matrix.isfinite().all(), f"{where} holds NaN or infinity, which cannot be quantised")
    x, cost, down = tokens.x, tokens.importance[:, None], matrices.pop(bank.down)
    if bank is ROUTED:
        rows, choices = (tokens.ids == expert).nonzero(as_tuple=True)
        x, cost, weights = x[rows].float(), cost[rows], tokens.weights[rows, choices, None]
        x, cost = (x * weights, cost) if options.weight_on_input else (x, cost * weights.square())
    else:
        x = x.float()
        if "shared_router" in held:
            cost = cost * (x @ held["shared_router"].float().T).sigmoid().square()
    products = {name: x @ matrix.T for name, matrix in matrices.items()}
    for name, product in products.items():
        if (bias := held.get(f"{name}_bias")) is not None:
            product += bias[expert]
    with torch.inference_mode(False), torch.enable_grad():
        leaves = {name: product.clone().requires_grad_() for name, product in products.items()}
        activated = activate(options.activation, leaves.get(bank.gate), leaves[bank.up])
        slopes = torch.autograd.grad(activated.sum(), list(leaves.values()))
    reach = down.square().sum(0)  # of each intermediate column, into the output
    costs = {name: slope.square().mul_(cost).mul_(reach) for name, slope in zip(leaves, slopes, strict=True)}
    return _Use(matrices, x, costs), _Use({bank.down: down}, activated.detach(), {bank.down: cost})


def _experts(layer: Held) -> list[tuple[Bank, int]]:
    stacks = _stacks(layer)
    return [(bank, expert) for bank in BANKS if bank.up in stacks for expert in range(len(stacks[bank.up]))]


def _errors(layer: Held, tokens: Sample, widths: Sequence[int]) -> np.ndarray:
    """[matrices, widths]. The errors of different weights are taken to be independent."""
    found: dict[str, list[Tensor]] = {name: [] for name in _stacks(layer)}
    for bank, expert in _experts(layer):
        for matrices, inputs, costs in _uses(layer, tokens, bank, expert):
            for name, matrix in matrices.items():
                # The cost of a weight's error, as the product of its row's share and its column's cost.
                rows, columns = costs[name].sum(0), costs[name].sum(1) @ inputs.square()
                rows = (rows / rows.sum()).nan_to_num_().expand(len(matrix))
                squares = (
                    rounded(matrix, width, False).dequantize().sub_(matrix).square_() for width in widths
                )
                found[name].append(torch.stack([rows @ each @ columns for each in squares]))
    errors = [torch.stack(each).double() for each in found.values()]
    whole = torch.cat([each + _UNSEEN * each.quantile(0.5, 0).maximum(each.mean(0) / 10) for each in errors])
    require(whole.isfinite().all(), "calibration overflows fp32 in this layer's experts")
    return whole.cpu().numpy()


def _moments(inputs: Tensor, costs: Tensor) -> Tensor:
    """The inputs' second moments, each token weighted by its cost, with a mean of 1 on the diagonal."""
    weighted = inputs * (costs / costs.sum()).nan_to_num_().sqrt_()[:, None]
    moments = weighted.T @ weighted
    return moments.div_(moments.diagonal().mean()).nan_to_num_()


def _blended(use: _Use, prior: Tensor | None) -> Tensor:
    """Few tokens show few directions, so their moments move towards a prior: by default, their diagonal."""
    # The root keeps a few costly tokens from drowning out the rest, which would fit unseen text worse.
    costs = torch.stack([each.sum(1) for each in use.costs.values()]).sum(0).sqrt_()
    own, shares = _moments(use.inputs, costs), (costs / costs.sum()).nan_to_num_()
    tokens = float(shares.sum() / shares.square().sum().clamp(min=1e-30))  # as many equal ones would weigh
    moments = own.lerp_(own.diagonal().diag() if prior is None else prior, len(own) / (len(own) + 8 * tokens))
    moments.diagonal().add_(_DAMPING)
    return moments


def _quantized(layer: Held, tokens: Sample, plan: dict[str, list[int]]) -> dict[str, Packed]:
    """With `plan`'s width for each expert's matrix."""
    stacks, everyone = _stacks(layer), _moments(tokens.x.float(), torch.ones_like(tokens.importance))
    pieces: dict[str, list[Quantized]] = {name: [] for name in plan}
    for bank, expert in _experts(layer):
        for use, prior in zip(_uses(layer, tokens, bank, expert), (everyone, None), strict=True):
            names = list(use.matrices)
            widths = [plan[name][expert] for name in names]
            results = compensated([stacks[name][expert] for name in names], widths, _blended(use, prior))
            for name, width, matrix in zip(names, widths, results, strict=True):
                mixed = len(set(plan[name])) > 1
                pieces[name].append(replace(matrix, code=f"uint{max(plan[name])}", widths=(width,) * mixed))
    device = tokens.x.device
    return {
        name: stack(each, len(each), device) if name in ROUTED.matrices else pack(each[0])
        for name, each in pieces.items()
    }

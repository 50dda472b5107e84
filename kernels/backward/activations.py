"""The derivatives of `kernels.activations`, in fp32. At a kink each takes the side that torch takes."""

import triton
import triton.language as tl

from ..activations import activate, relu, sigmoid, softcap
from ..bundles import Activation


@triton.jit
def _softcap_slope(capped: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    return 1 - capped * capped * (1 / (cap * cap))


@triton.jit
def _derivative(activation: Activation, x: tl.tensor) -> tl.tensor:
    if activation.softcap is not None:
        share, capped = sigmoid(x, activation.alpha), softcap(x, activation.softcap)
        return share * (_softcap_slope(capped, activation.softcap) + capped * (1 - share) * activation.alpha)
    elif activation.function == "silu":
        share = sigmoid(x, activation.alpha)
        return share + x * share * (1 - share) * activation.alpha
    elif activation.function == "gelu":
        return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476) + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)
    elif activation.function == "gelu_tanh":
        share = sigmoid(x * (1 + 0.044715 * x * x), 1.5957691216057308)
        return share + x * share * (1 - share) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    elif activation.function == "relu":
        return tl.where(x > 0, 1.0, 0.0)
    else:
        tl.static_assert(activation.function == "relu2")
        return 2 * relu(x)


@triton.jit
def slope(activation: Activation, x: tl.tensor) -> tl.tensor:
    """The derivative of `activate(activation, None, x)`."""
    result = _derivative(activation, x)
    if activation.limit is not None and activation.clamp_after:
        uncapped = activate(Activation(activation.function, activation.alpha, None, *activation[3:]), None, x)
        result = tl.where(uncapped > activation.limit, 0.0, result)
    elif activation.limit is not None:
        result = tl.where(x > activation.limit, 0.0, result)
    return result


@triton.jit
def gated_slopes(activation: Activation, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    """The derivatives of `activate(activation, gate, up)` in gate and in up."""
    by_up = activate(activation, None, gate)
    if activation.limit is not None:
        by_up = tl.where(tl.abs(up) > activation.limit, 0.0, by_up)
        up = tl.clamp(up, -activation.limit, activation.limit, propagate_nan=tl.PropagateNan.ALL)
    if activation.up_softcap is not None:
        up = softcap(up, activation.up_softcap)
        by_up *= _softcap_slope(up, activation.up_softcap)
    if activation.up_offset != 0:
        up += activation.up_offset
    return slope(activation, gate) * up, by_up

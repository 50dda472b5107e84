"""Gating functions and router scores, in fp32. A new one is a function and a row of `_function`.

They are chosen by name, because Triton 3.6 cannot pass a function argument to a host's compile hooks.
"""

import triton
import triton.language as tl

from .bundles import Activation


@triton.jit
def sigmoid(x: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * (-1.4426950408889634 * alpha)))  # a division costs four more instructions
    return root * root


@triton.jit
def silu(x: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return x * sigmoid(x, alpha)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x * (1 + 0.044715 * x * x), 1.5957691216057308)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def softcap(x: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """cap * tanh(x / cap). Near zero the sigmoid's form would cancel, so a series takes over."""
    square = x * x * (1 / (cap * cap))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 0.02, series, 2 * cap * sigmoid(x, 2 / cap) - cap)


@triton.jit
def _function(activation: Activation, x: tl.tensor) -> tl.tensor:
    if activation.softcap is not None:
        return softcap(x, activation.softcap) * sigmoid(x, activation.alpha)
    elif activation.function == "silu":
        return silu(x, activation.alpha)
    elif activation.function == "gelu":
        return gelu(x)
    elif activation.function == "gelu_tanh":
        return gelu_tanh(x)
    elif activation.function == "relu":
        return relu(x)
    else:
        tl.static_assert(activation.function == "relu2")
        return relu(x) * relu(x)


@triton.jit
def activate(activation: Activation, gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    if gate is None:
        return _capped(activation, up)
    else:
        if activation.limit is not None:
            up = tl.clamp(up, -activation.limit, activation.limit, propagate_nan=tl.PropagateNan.ALL)
        if activation.up_softcap is not None:
            up = softcap(up, activation.up_softcap)
        if activation.up_offset != 0:
            up += activation.up_offset
        return _capped(activation, gate) * up


@triton.jit
def _capped(activation: Activation, x: tl.tensor) -> tl.tensor:
    if activation.limit is not None and not activation.clamp_after:
        x = tl.where(x > activation.limit, activation.limit, x)
    x = _function(activation, x)
    if activation.limit is not None and activation.clamp_after:
        x = tl.where(x > activation.limit, activation.limit, x)
    return x


@triton.jit
def log_score(name: tl.constexpr, logits: tl.tensor) -> tl.tensor:
    """A logarithm, so that renormalising is exact however small the scores are. Softmax's lacks its total."""
    if name == "softmax":
        return logits
    elif name == "sigmoid":
        return -_softplus(-logits)
    else:
        tl.static_assert(name == "sqrt_softplus")
        return 0.5 * tl.where(logits < -20, logits, tl.log(_softplus(logits)))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-0.5 + small * (1 / 3 - small * 0.25)))  # 1 + small would lose its digits
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))

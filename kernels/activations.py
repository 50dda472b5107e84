"""Gating functions and router scores, in fp32. A new one is a function and a table row."""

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
def gelu(x: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return x * sigmoid(x * (1 + 0.044715 * x * x), 1.5957691216057308)


@triton.jit
def relu(x: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def relu2(x: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)


ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh, "relu": relu, "relu2": relu2}


@triton.jit
def activate(activation: Activation, gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    if gate is None:
        return _capped(activation, up)
    else:
        if activation.limit is not None:
            up = tl.clamp(up, -activation.limit, activation.limit, propagate_nan=tl.PropagateNan.ALL)
        if activation.up_offset != 0:
            up += activation.up_offset
        return _capped(activation, gate) * up


@triton.jit
def _capped(activation: Activation, x: tl.tensor) -> tl.tensor:
    if activation.limit is not None and not activation.clamp_after:
        x = tl.where(x > activation.limit, activation.limit, x)
    x = activation.function(x, activation.alpha)
    if activation.limit is not None and activation.clamp_after:
        x = tl.where(x > activation.limit, activation.limit, x)
    return x


# Scores are kept as logarithms, so that renormalising is exact however small they are.
@triton.jit
def log_exp(logits: tl.tensor) -> tl.tensor:
    return logits


@triton.jit
def log_sigmoid(logits: tl.tensor) -> tl.tensor:
    return -_softplus(-logits)


@triton.jit
def log_sqrt_softplus(logits: tl.tensor) -> tl.tensor:
    return 0.5 * tl.where(logits < -20, logits, tl.log(_softplus(logits)))


LOG_SCORES = {"softmax": log_exp, "sigmoid": log_sigmoid, "sqrt_softplus": log_sqrt_softplus}


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-0.5 + small * (1 / 3 - small * 0.25)))  # 1 + small would lose its digits
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))

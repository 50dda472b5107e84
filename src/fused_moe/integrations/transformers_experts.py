"""`experts_implementation="fused_moe"`: the model routes, and one launch runs its experts."""

import ctypes

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.layouts import Layout
from fused_moe.integrations.transformers_activation import ALPHAS, FUNCTIONS, LIMITS, identify
from fused_moe.ops import run_layer
from fused_moe.options import Options


def experts_forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = "gate_up" if module.has_gate else "up"
    names = {first: f"{first}_proj", "down": "down_proj"}
    if module.has_bias:
        names |= {f"{role}_bias": f"{name}_bias" for role, name in names.items()}
    layout = Layout("", names, (first, "down") if module.is_transposed else (), not module.is_concatenated)
    # Read on every call: PEFT and offloading put new tensors there.
    stored = {role: getattr(module, name) for role, name in names.items()}
    weights = layout.views(stored, len(stored["down"]))
    numbers = tuple(getattr(module, name, None) for name in (*LIMITS, *ALPHAS))
    options = _options(id(module), top_k_index.shape[-1], numbers)
    inputs = {"x": hidden_states.to(stored["down"].dtype), "ids": top_k_index, "weights": top_k_weights}
    return run_layer({**inputs, **weights}, options)[0].to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _options(address: int, top_k: int, numbers: tuple[object, ...]) -> str:
    """Probe the activation once, and again when something that it reads has changed."""
    # torch 2.11 passes only constants to such a function. The caller keeps the module alive.
    module = ctypes.cast(address, ctypes.py_object).value
    gate = getattr(module, "_apply_gate", None)
    key = top_k, numbers, getattr(gate, "__func__", gate), [getattr(module, name, None) for name in FUNCTIONS]
    known = module.__dict__.get("_fused_moe_options")
    if known is None or known[0] != key:
        options = Options(top_k, activation=identify(module, bool(module.has_gate)))
        known = module.__dict__["_fused_moe_options"] = key, options.to_json()
    return known[1]

"""Compiles ahead of serving."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from fused_moe.checks import require
from fused_moe.config.config import BUCKETS
from fused_moe.core.call import Call
from fused_moe.runtime import plans, registry
from fused_moe.runtime.autograd import recording
from fused_moe.runtime.backward.examples import example

ExampleCalls = Callable[[int], list[Call]]


def warmup(model: nn.Module, backward: bool = False) -> None:
    """Compile every token bucket of each MoE layer in `model`, in parallel. It launches nothing.

    Afterwards no token count compiles anything, for contiguous inputs and the layer's ordinary call.
    With `backward` that holds for training too, as long as the same tensors need gradients.
    """
    require(isinstance(model, nn.Module), f"warmup takes a layer or a model; got {type(model).__name__}")
    sources = [found for module in model.modules() if (found := getattr(module, "example_calls", None))]
    require(sources, f"{type(model).__name__} holds no fused_moe layer; call fused_moe.patch(model) first")
    with torch.set_grad_enabled(backward or torch.is_grad_enabled()):
        warm(sources, backward)


def warm(sources: Iterable[ExampleCalls], backward: bool = False) -> None:
    """As `warmup`, for functions that give a layer's calls at a token count."""
    launches: dict[object, Any] = {}  # one for each kernel, however many layers share it
    for source in sources:
        # Short token chunks stand in for a call that is long enough to need several.
        for tokens, chunk in [*((tokens, None) for tokens in BUCKETS), (BUCKETS[-1], BUCKETS[-2])]:
            for call in map(Call._make, source(tokens)):
                with registry.override(chunk=chunk):
                    found = [plans.make(call), *(_training_plans(call) if backward else ())]
                for plan in (plan for plan in found if hasattr(plan, "kernel_key")):
                    launches[plan.kernel_key(call.tensors)] = (plan, call.tensors)
    if launches:
        from fused_moe.runtime.launch import compile_all  # imports Triton

        compile_all(list(launches.values()))


def _training_plans(call: Call) -> list[Any]:
    """The forward pass that saves for the backward pass, and that of any experts."""
    trained = [name for name, tensor in call.tensors.items() if tensor.requires_grad]
    return [plans.make(recording(call)), *([example(call, trained).plan()] if "up" in call.tensors else [])]

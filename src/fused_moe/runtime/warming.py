"""Compiles ahead of serving."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fused_moe.checks import require
from fused_moe.config.config import BUCKETS
from fused_moe.core.call import Call
from fused_moe.runtime import plans, registry

ExampleCalls = Callable[[int], list[Call]]


def warmup(model: nn.Module) -> None:
    """Compile every token bucket of each MoE layer in `model`, in parallel. It launches nothing.

    Afterwards no token count compiles anything, for contiguous inputs and the layer's ordinary call.
    """
    require(isinstance(model, nn.Module), f"warmup takes a layer or a model; got {type(model).__name__}")
    sources = [found for module in model.modules() if (found := getattr(module, "example_calls", None))]
    require(sources, f"{type(model).__name__} holds no fused_moe layer; call fused_moe.patch(model) first")
    warm(sources)


def warm(sources: Iterable[ExampleCalls]) -> None:
    """As `warmup`, for functions that give a layer's calls at a token count."""
    launches: dict[object, Any] = {}  # one for each kernel, however many layers share it
    for source in sources:
        # Short token chunks stand in for a call that is long enough to need several.
        for tokens, wave in [*((tokens, None) for tokens in BUCKETS), (BUCKETS[-1], BUCKETS[-2])]:
            for call in map(Call._make, source(tokens)):
                with registry.override(wave=wave):
                    plan = plans.make(call)
                if hasattr(plan, "kernel_key"):
                    launches[plan.kernel_key(call.tensors)] = (plan, call.tensors)
    if launches:
        from fused_moe.runtime.launch import compile_all  # imports Triton

        compile_all(list(launches.values()))

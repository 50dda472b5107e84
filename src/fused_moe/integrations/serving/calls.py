"""The calls that a plugin makes: their routing rule, and examples to check and compile before serving."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fused_moe.checks import require
from fused_moe.core.call import Call
from fused_moe.core.options import Groups, Options
from fused_moe.core.spec import FLOAT_NAMES, MAX_EXPERTS, Shape
from fused_moe.integrations.serving.weights import Slice
from fused_moe.runtime import registry

_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def with_routing(
    options: Options,
    experts: int,
    score: str,
    renormalize: bool,
    scale: float,
    biased: bool,
    groups: tuple[int, int] | None,
) -> Options | None:
    """`options` with a host's top-k rule, or None if the kernel has no such rule.

    `groups` is their count and how many are kept. With a bias, both hosts rank a group by its best two.
    """
    grouping = None
    if groups is not None:
        size, rest = divmod(experts, groups[0])
        if rest or size < 2 or options.top_k > size * groups[1]:
            return None
        grouping = Groups(*groups, best=2 if biased else 1)
    if score not in _SCORES:
        return None
    return replace(options, score=_SCORES[score], renormalize=bool(renormalize), scale=scale, groups=grouping)


def require_kernel(
    options: Options, part: Slice, experts: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise unless the kernel can run here. The torch fallback would be slower than any host's own path."""
    require(experts <= MAX_EXPERTS, f"it has {experts} experts, and the kernel takes at most {MAX_EXPERTS}")
    require(dtype in FLOAT_NAMES, f"its activations are {dtype}")
    shape = Shape(part.hidden, part.width, experts, options.top_k, FLOAT_NAMES[dtype])
    choice = registry.choose(shape, 1, device)
    require(choice.backend == "triton", choice.declined.get("triton", ""))


def example_calls(
    options: Options, tensors: Mapping[str, Tensor | None], x: Tensor, routes: Iterable[dict[str, Tensor]]
) -> list[Call]:
    """A call for each form of routes, with the tensors in the order in which serving passes them."""
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    calls = [Call(options, {"x": x, **route, **present}) for route in routes]
    # Weights that are offloaded now will be elsewhere then, so their first call compiles.
    return [call for call in calls if all(tensor.device == x.device for tensor in call.tensors.values())]


def example_logits(x: Tensor, experts: int, dtype: torch.dtype) -> list[dict[str, Tensor]]:
    """In fp32 too, since not every model declares the type of its logits."""
    return [{"logits": x.new_empty(len(x), experts, dtype=each)} for each in {dtype, torch.float32}]

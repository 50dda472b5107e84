"""Turns vLLM's mask of a graph's padding rows into the count that the kernel takes."""

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask


def count_tokens(layer: object, x: Tensor) -> Tensor:
    """The rows up to the last real one, on the device, so that a graph's replay counts afresh.

    The first layer of each forward pass computes it, and the later ones reuse it.
    """
    shared, tokens = get_forward_context().additional_kwargs, len(x)
    key = f"fused_moe_valid_{tokens}"
    first, count = shared.get(key, (layer, None))
    if first is layer:
        if (padding := get_moe_padding_mask(tokens)) is None:
            count = x.new_full((), tokens, dtype=torch.int32)  # so that one compiled form serves both
        else:
            rows = torch.arange(1, tokens + 1, dtype=torch.int32, device=x.device)
            count = rows.masked_fill_(padding, 0).max()
        shared[key] = layer, count
    return count

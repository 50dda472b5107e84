"""vLLM's stacks of LoRA adapters as a call's tensors. They are views, so loading an adapter needs nothing."""

from typing import Any

from torch import Tensor

from fused_moe.core.roles import FACTORS
from fused_moe.integrations.serving.weights import Slice


def adapter_tensors(context: Any, part: Slice, scale: Tensor, tokens: int) -> dict[str, Tensor]:
    """Each token's slot and every matrix's factors, from a `MoELoRAContext`."""
    slots = context.local_token_lora_mapping  # where an all-gather has brought other ranks' tokens
    if slots is None:
        slots = context.punica_wrapper.token_mapping_meta.token_lora_mapping
    tensors = {"adapters": slots[:tokens, None]}
    for stack, names in part.stacks.items():
        lefts, rights = (getattr(context, f"{stack}_lora_{factor}_stacked") for factor in "ab")
        if len(lefts) < len(names):  # one adapter for gate and up together
            lefts, rights = lefts * 2, part.split(stack, rights[0], 2).values()
        n, k = part.size(stack)
        for name, a, b in zip(names, lefts, rights, strict=True):
            # vLLM puts the slot first, and may keep one factor for all experts.
            a, b = (each.transpose(0, 1).expand(context.local_num_experts, -1, -1, -1) for each in (a, b))
            tensors |= dict(zip(FACTORS[name], (a[..., :k], b[:, :, :n], scale), strict=True))
    return tensors

"""What a model must satisfy, whether it is stored as safetensors or as GGUF."""

from collections.abc import Collection

from fused_moe.checks import require
from fused_moe.core.spec import MAX_EXPERTS


def require_layer(source: str, layers: Collection[int], layer: int | None, remark: str = "") -> None:
    ordered = sorted(layers)
    unbroken = len(ordered) == ordered[-1] - ordered[0] + 1 > 2
    listed = f"{ordered[0]} to {ordered[-1]}" if unbroken else ", ".join(map(str, ordered))
    message = f"layer must be one of the MoE layers of {source} ({listed}); got {layer}{remark}"
    require(layer in layers, message)


def require_experts(source: str, experts: int, top_k: int) -> None:
    require(experts <= MAX_EXPERTS, f"{source} has {experts} experts; the most is {MAX_EXPERTS}")
    require(top_k <= experts, f"{source} chooses {top_k} of only {experts} experts")

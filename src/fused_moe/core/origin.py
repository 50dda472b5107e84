"""What ties a layer to an adapter's file: where the layer came from, and the sizes of its matrices."""

from dataclasses import dataclass

from fused_moe.core.roles import RANKS, ROLES
from fused_moe.core.spec import Spec


@dataclass(frozen=True)
class Origin:
    """A layer's place in its model, as far as it is known."""

    index: int | None = None  # of the decoder layer
    family: str | None = None  # a `model_type`
    prefix: str = "model.layers"  # what comes before the index in its tensors' names


def matrix_sizes(spec: Spec, experts: int | None = None) -> dict[str, tuple[int, ...]]:
    """Of each matrix that can take an adapter, with the layer's own count of experts or with another."""
    shape = spec.shape
    sizes = dict(
        E=experts or shape.experts, R=spec.routed, H=shape.hidden, I=shape.width, S=shape.shared_width
    )
    return {
        name: tuple(sizes.get(axis, 1) for axis in ROLES[name].axes) for name in RANKS if name in spec.names
    }

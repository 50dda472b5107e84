"""Where a layer came from. Adapter files name their tensors by it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """A layer's place in its model, as far as it is known."""

    index: int | None = None  # of the decoder layer
    family: str | None = None  # a `model_type`
    prefix: str = "model.layers"  # what comes before the index in its tensors' names

"""A quantised layer's formats in its `state_dict`.

The planes of two formats can have equal names and shapes, and torch would copy one into the other in silence.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fused_moe.checks import require
from fused_moe.formats.packed import ORDER, Format

NAME = "packing"  # of the buffer that holds them as text, and of their entry in the state's metadata
Formats = Iterable[tuple[str, Format]]


def lines(formats: Formats) -> list[str]:
    """One for each quantised matrix."""
    return [f"{name}: {format} in order {ORDER}" for name, format in formats]


def as_tensor(formats: Formats, device: torch.device) -> Tensor:
    """The buffer's contents."""
    return torch.tensor(list("\n".join(lines(formats)).encode()), dtype=torch.uint8, device=device)


def check(formats: Formats, buffer: Any, noted: list[str] | None = None, prefix: str = "") -> None:
    """Refuse a state whose buffer, or else whose metadata, gives other formats."""
    if buffer is not None and not buffer.is_meta:
        noted = bytes(buffer.tolist()).decode().splitlines()
    problem = f"{prefix}up: this state_dict's experts are not quantised as the layer's are"
    advice = "fused_moe.save and fused_moe.load carry a layer with its formats"
    require(noted in (None, lines(formats)), f"{problem}; {advice}")

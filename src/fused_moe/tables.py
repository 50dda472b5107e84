"""Tuned tables."""

from pathlib import Path

from fused_moe.config import Card, Config
from fused_moe.spec import Shape


def lookup(card: Card, shape: Shape, tokens: int) -> tuple[Config, Path] | None:
    """The tuned config for the bucket `tokens`, and the file that holds it."""
    return None

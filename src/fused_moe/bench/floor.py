"""The least time that a layer can take on this device, from ceilings measured on the spot."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fused_moe.bench import timing
from fused_moe.spec import Shape

# The bytes to stream, and the side of the matrices to multiply.
_SIZES = {"cuda": (1 << 30, 8192), "cpu": (1 << 27, 768)}


@dataclass(frozen=True)
class Ceilings:
    bandwidth: float  # bytes a second
    rate: float  # floating-point operations a second

    def floor(self, nbytes: float, flops: float) -> float:
        """In µs."""
        return 1e6 * max(nbytes / self.bandwidth, flops / self.rate)


def flops(shape: Shape, tokens: int) -> int:
    """Of the experts' three products."""
    return 6 * tokens * shape.hidden * (shape.top_k * shape.width + shape.shared_width)


@functools.cache
def ceilings(device: torch.device, dtype: str) -> Ceilings:
    nbytes, side = _SIZES[device.type]

    def seconds(call: Callable[[], object]) -> float:
        # Several calls a round hide the cost of starting the first.
        calls = [call] * (8 if device.type == "cuda" else 1)
        return timing.eager(calls, device).median / 1e6

    source = torch.rand(nbytes // 4, device=device)
    target = torch.empty_like(source)
    # A layer only reads, and on some devices that is faster than copying.
    bandwidth = nbytes / min(seconds(lambda: target.copy_(source)) / 2, seconds(source.sum))
    a, b = torch.randn(2, side, side, device=device, dtype=getattr(torch, dtype))
    return Ceilings(bandwidth, 2 * side**3 / seconds(lambda: a @ b.T))

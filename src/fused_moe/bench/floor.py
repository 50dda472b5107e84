"""The least time that a layer can take on this device, from ceilings measured on the spot."""

import functools
from dataclasses import dataclass

import torch

from fused_moe.bench import timing
from fused_moe.spec import Shape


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
    nbytes, side = (1 << 30, 8192) if device.type == "cuda" else (1 << 27, 768)

    def seconds(*call: object) -> float:
        # Several calls a round hide the cost of starting the first.
        calls = [functools.partial(*call)] * (4 if device.type == "cuda" else 1)  # type: ignore[arg-type]
        return timing.measure(calls, device).median / 1e6

    source = torch.rand(nbytes // 4, device=device)
    # A layer only reads, and on some devices that is faster than copying.
    bandwidth = nbytes / min(seconds(torch.empty_like(source).copy_, source) / 2, seconds(source.sum))
    a, b = torch.randn(2, side, side, device=device, dtype=getattr(torch, dtype))
    return Ceilings(bandwidth, 2 * side**3 / seconds(torch.mm, a, b.T))

"""The least time that a layer can take on this device, from ceilings measured on the spot."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from fused_moe.bench import timing
from fused_moe.core.spec import EIGHT_BIT, Shape
from fused_moe.runtime import compat

Timer = Callable[[timing.Calls, torch.device], timing.Timing]

# The bytes to stream, and the side of the matrices to multiply.
_SIZES = {"cuda": (1 << 30, 8192), "cpu": (1 << 27, 768)}


@dataclass(frozen=True)
class Ceilings:
    """The fastest that a device reads and multiplies."""

    bandwidth: float  # bytes a second
    rate: float  # floating-point operations a second

    def floor(self, nbytes: float, flops: float) -> float:
        """In µs."""
        return 1e6 * max(nbytes / self.bandwidth, flops / self.rate)


def flops(shape: Shape, tokens: int) -> int:
    """Of the experts' three products."""
    return 6 * tokens * shape.hidden * (shape.top_k * shape.width + shape.shared_width)


def operands(shape: Shape) -> str:
    """What the tensor cores multiply: the layer's dtype, or its 8-bit code if it quantises activations."""
    return shape.code if shape.quantizes_activations else shape.dtype


@functools.cache
def ceilings(device: torch.device, operands: str, timer: Timer = timing.eager) -> Ceilings:
    """Measure them, once for each device and kind of `operands`."""
    nbytes, side = _SIZES[device.type]

    def seconds(call: Callable[[], object]) -> float:
        # Several calls a round hide the cost of starting the first.
        calls = [call] * (8 if device.type == "cuda" else 1)
        return timer(calls, device).median / 1e6

    source = torch.rand(nbytes // 4, device=device)
    target = torch.empty_like(source)
    # A layer only reads, and on some devices that is faster than copying.
    bandwidth = nbytes / min(seconds(lambda: target.copy_(source)) / 2, seconds(source.sum))
    return Ceilings(bandwidth, 2 * side**3 / min(map(seconds, _products(device, operands, side))))


def _products(device: torch.device, operands: str, side: int) -> Iterator[Callable[[], object]]:
    """Square products. Where the device has none of 8 bits, or a slow one, that of 16 bits counts."""
    dtype = torch.bfloat16 if operands in EIGHT_BIT else getattr(torch, operands)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    yield lambda: a @ b.T
    if operands == "int8" and device.type == "cuda":
        c, d = ((matrix * 16).to(torch.int8) for matrix in (a, b))
        yield lambda: compat.int8_product(c, d.T)
    if operands == "e4m3" and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
        c, d, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=device)
        yield lambda: compat.fp8_product(c, d.T, one)

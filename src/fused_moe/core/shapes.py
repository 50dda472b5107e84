"""The plain layer of a shape, which is what gets tuned and timed, and the names that users see for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from fused_moe.core.call import flatten
from fused_moe.core.options import Options
from fused_moe.core.roles import ROUTED, SHARED
from fused_moe.core.spec import EIGHT_BIT, Shape
from fused_moe.formats.packed import Packed
from fused_moe.formats.rounding import TYPICAL, outline

# A format's name on the command line -> `Shape.format`.
FORMATS = {"none": ""} | {name: code for code, name in TYPICAL.items()}
FORMATS |= {f"{TYPICAL[code]}-a8": f"{code}-a8" for code in EIGHT_BIT}


def format_name(shape: Shape) -> str:
    """What the command line calls the shape's format."""
    return next((name for name, format in FORMATS.items() if format == shape.format), shape.format)


def summary(shape: Shape) -> str:
    """The shape on one line."""
    text = f"H={shape.hidden} I={shape.width} E={shape.experts} k={shape.top_k} {shape.dtype}"
    if shape.format:
        text += f" {format_name(shape)}"
    return f"{text} shared={shape.shared_width}" if shape.shared_width else text


def plain_matrices(
    shape: Shape, floats: Callable[..., Tensor], quantized: Callable[..., Packed]
) -> dict[str, Tensor | Packed]:
    """The experts' matrices, each made by `floats(*size)` or `quantized(*size)`.

    Gate and up of floats are the halves of one tensor, as in a loaded layer.
    """
    matrices: dict[str, Tensor | Packed] = {}
    for bank, lead, width in ((ROUTED, (shape.experts,), shape.width), (SHARED, (), shape.shared_width)):
        if not width:
            continue
        if shape.format:
            matrices |= {name: quantized(*lead, width, shape.hidden) for name in (bank.gate, bank.up)}
        else:
            gate_up = floats(*lead, 2 * width, shape.hidden)
            matrices[bank.gate], matrices[bank.up] = gate_up.chunk(2, -2)
        matrices[bank.down] = (quantized if shape.format else floats)(*lead, shape.hidden, width)
    return matrices


def plain_call(shape: Shape, tokens: int) -> tuple[Options, dict[str, Tensor]]:
    """An ordinary call of the plain layer, with no memory behind its tensors."""
    dtype = getattr(torch, shape.dtype)

    def floats(*size: int) -> Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    matrices = plain_matrices(shape, floats, lambda *size: outline(size, TYPICAL[shape.code], dtype))
    options = Options(shape.top_k, quantize_activations=shape.quantizes_activations)
    options, flat = flatten(options, {"router": floats(shape.experts, shape.hidden), **matrices})
    return options, {"x": floats(tokens, shape.hidden), **flat}

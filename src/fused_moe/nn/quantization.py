"""Turns a layer of floats into a quantised one, and back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice
from fused_moe.core import pairing
from fused_moe.core.roles import MATRICES, PARAMETERS, ROUTED
from fused_moe.core.spec import EIGHT_BIT
from fused_moe.formats.packed import Packed, pack, stack, unpack
from fused_moe.formats.plain import Quantized
from fused_moe.formats.rounding import FORMATS, outline
from fused_moe.formats.symmetric import group_size, symmetric_int4
from fused_moe.nn.moe import MoE


@torch.no_grad()
def quantize(layer: MoE, format: str, *, quantize_activations: bool = False) -> MoE:
    """A copy of `layer` whose expert matrices, the shared expert's too, are rounded to `format`.

    format                "fp8", "fp8-channel", "int8", "uint8", "int6", "int5", "int4" or "mxfp4"
    quantize_activations  with many tokens, round the inputs of FP8 or INT8 experts to 8 bits too
    """
    require(isinstance(layer, MoE), f"quantize takes a fused_moe.MoE; got {type(layer).__name__}")
    check_format(format, quantize_activations)
    require_floats(layer)
    options, tensors = replace(layer.options, quantize_activations=quantize_activations), layer.tensors
    matrices = {name: _quantized(name, tensors[name], format) for name in MATRICES if name in tensors}
    return MoE.from_tensors(options, copy_of_the_rest(layer) | matrices, layer.dtype, layer.origin)


@torch.no_grad()
def dequantize(layer: MoE) -> MoE:
    """A copy of `layer` whose expert matrices are floats of its dtype."""
    require(isinstance(layer, MoE), f"dequantize takes a fused_moe.MoE; got {type(layer).__name__}")
    options = replace(layer.options, formats=(), quantize_activations=False)
    held, dtype, device = layer.matrices, layer.dtype, layer.tensors["up"].device
    matrices = pairing.empty(held["up"].shape, dtype, device) if "gate" in held else {}
    for name, matrix in held.items():
        if name not in matrices:
            matrices[name] = torch.empty(matrix.shape, dtype=dtype, device=device)
        decode_into(matrix, matrices[name])
    return MoE.from_tensors(options, copy_of_the_rest(layer) | matrices, origin=layer.origin)


def require_floats(layer: MoE) -> None:
    """Raise a ValueError unless the layer has whole matrices of floats to round."""
    require(not layer.options.formats, "this layer is quantised already; pass fused_moe.dequantize(layer)")
    require(not layer.spec.reduced, "a layer of reduced rank cannot be quantised")


def check_format(format: str, quantize_activations: bool) -> None:
    """Raise a ValueError unless these arguments of `quantize` go together."""
    require_choice("format", format, tuple(FORMATS))
    suits = not quantize_activations or outline((1, 1), format).format.code in EIGHT_BIT
    require(suits, f"quantize_activations needs FP8 or INT8 experts; got {format}")


@torch.no_grad()
def round_experts(tensors: Mapping[str, Tensor], format: str) -> dict[str, Packed]:
    """The routed matrices of one layer of a model, in the variety of `format` that servers read.

    For "int4" that has no zero points, and one group size for all three matrices.
    """
    rounding = FORMATS[format]
    if format == "int4":
        rounding = partial(symmetric_int4, cols=group_size(*tensors["up"].shape[1:]))
    return {name: _rounded(name, tensors[name], rounding) for name in ROUTED.matrices if name in tensors}


def copy_of_the_rest(layer: MoE) -> dict[str, Tensor]:
    """Copies of all but the experts' matrices. Shared, they would let `.to()` change both layers."""
    names = PARAMETERS.keys() - MATRICES
    return {name: tensor.detach().clone() for name, tensor in layer.tensors.items() if name in names}


def _quantized(name: str, matrices: Tensor, format: str) -> Packed:
    if matrices.is_meta:
        return outline(matrices.shape, format, matrices.dtype)
    return _rounded(name, matrices, FORMATS[format])


def _rounded(name: str, matrices: Tensor, rounding: Callable[[Tensor, bool], Quantized]) -> Packed:
    def pieces() -> Iterator[Quantized]:
        for expert, matrix in enumerate(matrices if matrices.ndim == 3 else [matrices]):
            finite = torch.stack(matrix.aminmax()).isfinite().all()
            where = f"{name}[{expert}]" if matrices.ndim == 3 else name
            require(finite, f"{where} holds NaN or infinity, which cannot be quantised")
            yield rounding(matrix, True)

    return stack(pieces(), len(matrices), matrices.device) if matrices.ndim == 3 else pack(next(pieces()))


def decode_into(matrices: Tensor | Packed, floats: Tensor) -> None:
    """Write the matrices' values to `floats`, an expert at a time."""
    if isinstance(matrices, Tensor):
        floats.copy_(matrices)
    elif floats.ndim == 2:
        floats.copy_(unpack(matrices).dequantize())
    else:
        for expert, matrix in enumerate(floats):
            decode_into(matrices[expert], matrix)

"""`quantize` and `dequantize`, of one layer or of a whole transformers model."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fused_moe.checkpoints.layer import LAYER
from fused_moe.checkpoints.model import Experts
from fused_moe.checks import require
from fused_moe.core.call import Call
from fused_moe.core.roles import ROUTED, role_of
from fused_moe.integrations.transformers import packed
from fused_moe.integrations.transformers.calibration import samples
from fused_moe.integrations.transformers.patch import Fused, FusedBlock, patch
from fused_moe.nn import calibration
from fused_moe.nn import quantization as layers
from fused_moe.nn.moe import MoE

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


def quantize(
    layer: M,
    format: str | None = None,
    *,
    quantize_activations: bool = False,
    bits: float | None = None,
    calibration: Iterable[Any] | None = None,
) -> M:
    """Round the experts of a `MoE` or of a transformers model to `format`, or to an average of `bits`.

    A layer is copied. A model is patched, changed in place and returned: only its routed experts are rounded.

    format                "int4", "fp8", "int8", or another that docs/quantization.md lists
    quantize_activations  with many tokens, round the inputs of FP8 or INT8 experts to 8 bits too
    bits                  a weight, scales included; each expert's matrix gets a width of its own
    calibration           with `bits`: batches of a layer's inputs, or of a model's token ids
    """
    require((format is None) != (bits is None), "quantize takes either a format or bits")
    require((bits is None) == (calibration is None), "bits and calibration go together")
    if format is None:
        require(not quantize_activations, "quantize_activations needs FP8 or INT8 experts; got bits")
        return _to_bits(layer, bits, calibration)
    if isinstance(layer, MoE):
        return layers.quantize(layer, format, quantize_activations=quantize_activations)  # type: ignore[return-value]
    layers.check_format(format, quantize_activations)
    for block in progress(float_blocks(layer).values(), f"Quantising to {format}"):
        replace_experts(
            layer, block, Experts(layers.round_experts(block._fused_tensors(), format), quantize_activations)
        )
    return layer


def _to_bits(layer: Any, bits: Any, batches: Any) -> Any:
    if isinstance(layer, MoE):
        return calibration.quantize(layer, bits, batches)
    blocks = list(float_blocks(layer).values())
    routed = [
        {name: each for name, each in block._fused_tensors().items() if role_of(name).bank is ROUTED}
        for block in blocks
    ]
    held = [Call(block._fused_plan.options, tensors) for block, tensors in zip(blocks, routed, strict=True)]
    calibration.choices(held, bits)  # it refuses a wrong number before any batch runs
    seen = samples(layer, blocks, progress(calibration.batches_of(batches), "Calibrating", "batch"))
    results = calibration.calibrated(held, seen, bits)
    for block in progress(blocks, f"Quantising to {bits} bits"):
        replace_experts(layer, block, Experts(next(results), False))
    return layer


def dequantize(layer: M) -> M:
    """A copy of a `MoE` whose expert matrices are floats of its dtype, or the same for a model, in place."""
    if isinstance(layer, MoE):
        return layers.dequantize(layer)  # type: ignore[return-value]
    _require_model("dequantize", layer)
    packed.unpack_all(layer, list(blocks_of(layer).values()))
    return layer


def blocks_of(model: nn.Module) -> dict[str, Fused]:
    """The patched modules, by name: whole blocks, or only their experts."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Fused)}


def patched(model: nn.Module) -> dict[str, Fused]:
    """`blocks_of` a model whose experts are to be packed. An earlier patch stays as it is."""
    require(blocks_of(model) or patch(model), f"{type(model).__name__} has no MoE block")
    for name, block in blocks_of(model).items():
        if not isinstance(block, FusedBlock):  # only a family's row says how to save it
            packed.family_of(block)
            require(LAYER.match(f"{name}."), f"{name} is in no decoder layer of the language model")
    return blocks_of(model)


@torch.no_grad()
def float_blocks(model: nn.Module) -> dict[str, Fused]:
    """Patch the model, and check that all its experts can be rounded before any is."""
    _require_model("quantize", model)
    quantized = any(vars(module).get("is_quantized") for module in model.modules())
    require(not quantized, "this model is quantised already; quantise the float one")
    for name, block in patched(model).items():
        tensors = block._fused_tensors()
        advice = "use fused_moe.from_pretrained(..., quantize=..., device_map=...)"
        require(not tensors["up"].is_meta, f"{name} is offloaded or has no values; {advice}")
        for matrix in tensors.keys() & ROUTED.matrices:
            finite = torch.stack([tensors[matrix].amin(), tensors[matrix].amax()]).isfinite().all()
            require(finite, f"{matrix} of {name} holds NaN or infinity, which cannot be quantised")
    return blocks_of(model)


def replace_experts(model: nn.Module, block: Fused, experts: Experts) -> None:
    """Give one of `float_blocks` packed matrices. The model runs and saves after each such step."""
    from fused_moe.integrations.transformers.quantizer import attach

    attach(model)
    packed.install(block, packed.layout_of(block), experts)
    block._fused_plan = packed.with_packing(block._fused_plan, block)


def progress(items: Iterable[T], what: str, unit: str = "layer") -> Iterable[T]:
    """Shows a bar once the layers have taken a second."""
    from tqdm.auto import tqdm

    return tqdm(items, what, unit=unit, delay=1)


def _require_model(function: str, model: Any) -> None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    known = any(hasattr(type(module), "save_pretrained") for module in modules)
    require(known, f"{function} takes a fused_moe.MoE or a transformers model; got {type(model).__name__}")

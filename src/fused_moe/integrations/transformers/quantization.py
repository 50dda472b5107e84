"""`quantize` and `dequantize`, of one layer or of a whole transformers model."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.safetensors.model import Experts
from fused_moe.checks import require
from fused_moe.core.roles import ROUTED
from fused_moe.integrations.transformers import packed
from fused_moe.integrations.transformers.patch import FusedBlock, patch
from fused_moe.nn import quantization as layers
from fused_moe.nn.moe import MoE

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


def quantize(layer: M, format: str, *, quantize_activations: bool = False) -> M:
    """Round the experts of a `MoE` or of a transformers model to `format`.

    A layer is copied. A model is patched, changed in place and returned: only its routed experts are rounded.

    format                "int4", "fp8", "int8", or another that docs/quantization.md lists
    quantize_activations  with many tokens, round the inputs of FP8 or INT8 experts to 8 bits too
    """
    if isinstance(layer, MoE):
        return layers.quantize(layer, format, quantize_activations=quantize_activations)  # type: ignore[return-value]
    layers.check_format(format, quantize_activations)
    for block in progress(float_blocks(layer).values(), f"Quantising to {format}"):
        replace_experts(
            layer, block, Experts(layers.round_experts(tensors_of(block), format), quantize_activations)
        )
    return layer


def dequantize(layer: M) -> M:
    """A copy of a `MoE` whose expert matrices are floats of its dtype, or the same for a model, in place."""
    if isinstance(layer, MoE):
        return layers.dequantize(layer)  # type: ignore[return-value]
    _require_model("dequantize", layer)
    packed.unpack_all(layer, list(blocks_of(layer).values()))
    return layer


def blocks_of(model: nn.Module) -> dict[str, FusedBlock]:
    """The patched blocks, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, FusedBlock)}


def tensors_of(block: FusedBlock) -> dict[str, Tensor]:
    """A block's tensors, by their names in a layer."""
    plan = block._fused_plan
    return plan.tensors(block._family, plan.modules(block, []))


@torch.no_grad()
def float_blocks(model: nn.Module) -> dict[str, FusedBlock]:
    """Patch the model, and check that all its experts can be rounded before any is."""
    _require_model("quantize", model)
    quantized = any(vars(module).get("is_quantized") for module in model.modules())
    require(not quantized, "this model is quantised already; quantise the float one")
    require(blocks_of(model) or patch(model), f"{type(model).__name__} has no MoE block")
    for name, block in blocks_of(model).items():
        tensors = tensors_of(block)
        advice = "use fused_moe.from_pretrained(..., quantize=..., device_map=...)"
        require(not tensors["up"].is_meta, f"{name} is offloaded or has no values; {advice}")
        for matrix in tensors.keys() & ROUTED.matrices:
            finite = torch.stack([tensors[matrix].amin(), tensors[matrix].amax()]).isfinite().all()
            require(finite, f"{matrix} of {name} holds NaN or infinity, which cannot be quantised")
    return blocks_of(model)


def replace_experts(model: nn.Module, block: FusedBlock, experts: Experts) -> None:
    """Give one of `float_blocks` packed matrices. The model runs and saves after each such step."""
    from fused_moe.integrations.transformers.quantizer import attach

    attach(model)
    packed.install(block, block._family, experts)
    block._fused_plan = packed.with_packing(block._fused_plan, block)


def progress(items: Iterable[T], what: str) -> Iterable[T]:
    """Shows a bar once the layers have taken a second."""
    from tqdm.auto import tqdm

    return tqdm(items, what, unit="layer", delay=1)


def _require_model(function: str, model: Any) -> None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    known = any(hasattr(type(module), "save_pretrained") for module in modules)
    require(known, f"{function} takes a fused_moe.MoE or a transformers model; got {type(model).__name__}")

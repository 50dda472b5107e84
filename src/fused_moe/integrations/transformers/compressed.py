"""Models that transformers itself loaded from compressed-tensors.

Their experts are floats already. Their Linears become floats in the first forward pass, which also wraps the
`forward` of every module. `patch` does the first part ahead of time, and so spares the model the second.
"""

from typing import Any

from torch import nn

from fused_moe.checks import require


def decompress(model: nn.Module) -> None:
    """Make each such model a plain one of floats, with the weights that it would compute with."""
    owners: list[Any] = [
        each for each in model.modules() if vars(each).get("quantization_method") == "compressed-tensors"
    ]
    for owner in owners:
        _decompress(owner)


def _decompress(model: Any) -> None:
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.offload.dispatch import remove_dispatch
    from compressed_tensors.quantization import QuantizationMetadata, QuantizationStatus

    advice = "load it with fused_moe.from_pretrained"
    spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    require(not spread, f"compressed-tensors would take over this model's device_map; {advice}")
    remove_dispatch(model, onload_tensors=True)
    compressor = model.hf_quantizer.compressor
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            if vars(module).get("quantization_status") == QuantizationStatus.COMPRESSED:
                decompress_module(module, compressor.force_compression_format)
            QuantizationMetadata.clear_quantization(module)
            vars(module).pop("quantization_status", None)
            if isinstance(module, nn.Linear):
                module.to(model.config.dtype)
    compressor.remove_decompression_hook(model)
    model.hf_quantizer.remove_quantization_config(model)
    vars(model).pop("_weight_conversions", None)  # they would have `save_pretrained` write packed names

"""The quantiser that transformers calls while it loads, saves and trains a model with packed experts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fused_moe.checkpoints.layer import LAYER
from fused_moe.checkpoints.layouts import Layout, is_per_expert
from fused_moe.checkpoints.model import Experts, ExpertWriter, prefixes, spelled, unreadable
from fused_moe.checks import require
from fused_moe.integrations.transformers import packed
from fused_moe.integrations.transformers.peft import unwrapped


@register_quantization_config(packed.METHOD)
class PackedConfig(QuantizationConfigMixin):
    """`outlines` has the layout and the packed experts, with no memory, of each block to load."""

    def __init__(self, outlines: Mapping[str, tuple[Layout, Experts]] | None = None) -> None:
        self.quant_method, self.outlines = packed.METHOD, dict(outlines or {})
        self.saved: dict[str, Any] | None = None  # describes the tensors that are being saved

    def to_dict(self) -> dict[str, Any]:
        return self.saved or unreadable()


@register_quantizer(packed.METHOD)
class PackedQuantizer(HfQuantizer):
    """The planes reach it as ordinary tensors, which transformers places as `device_map` says."""

    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for name, (layout, experts) in self.quantization_config.outlines.items():
            packed.install(model.get_submodule(name), layout, experts)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for name in self.quantization_config.outlines:
            packed.restore_stand_ins(model.get_submodule(name))
        self.quantization_config.outlines.clear()
        attach(model, self)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        packed.unpack_all(model, [module for module in model.modules() if packed.packing_of(module)])
        return model if dtype is None else model.to(dtype)

    def detach(self, model: Any) -> None:
        """Make it an unquantised model again."""
        self.remove_quantization_config(model)
        vars(model.config).pop("_is_quantized", None)
        vars(model).pop("_weight_conversions", None)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Every tensor under its final name, which leaves transformers nothing to rename."""
        if getattr(model, "_hf_peft_config_loaded", False):  # it saves the adapter alone
            return None, {}
        with unwrapped(model):
            state = remove_tied_weights_from_state_dict(model.state_dict(), model)
            blocks = {name: each for name, each in model.named_modules() if hasattr(each, "_fused_plan")}
            for name, tensor in state.items():
                require(
                    type(tensor) is Tensor, f"cannot save {name}, which is sharded; save the adapter alone"
                )
                state[name] = load_offloaded_parameter(model, name) if tensor.is_meta else tensor
        layers = {layer_index(name): _take_experts(state, name, block) for name, block in blocks.items()}
        first, block = next(iter(blocks.items()))
        family, state = packed.family_of(block), released_names(model, state)
        places = prefixes("the model", family, state)
        # transformers lacks the renamings of some language models, and the experts must match the rest.
        writer = ExpertWriter(spelled(family, places[min(layers)], state), layers.values())
        for index, experts in layers.items():
            state.update(writer.tensors(index, places[index], experts))
        # Only its own conversions show whether transformers stores this model's experts one by one.
        down = f"{first}.{packed.layout_of(block).names['down']}"
        sample = torch.empty(next(iter(layers.values())).tensors["down"].shape, device="meta")
        self.quantization_config.saved = writer.config(released_names(model, {down: sample}))
        return state, {}


def attach(model: nn.Module, quantizer: PackedQuantizer | None = None) -> None:
    """Mark the model as quantised, and each model within it that holds the experts and could be saved."""
    owners = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if quantizer is None and isinstance(vars(owners[0]).get("hf_quantizer"), PackedQuantizer):
        return
    quantizer = quantizer or PackedQuantizer(PackedConfig())
    for owner in owners:
        if owner.config is owners[0].config:
            owner.hf_quantizer, owner.is_quantized, owner.quantization_method = quantizer, True, packed.METHOD
            owner.config.quantization_config = quantizer.quantization_config


def released_names(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as the family's own checkpoints name and shape them, whatever the model was loaded from."""
    model._weight_conversions = None
    try:
        return revert_weight_conversion(model, state)
    finally:
        model._weight_conversions = []


def layer_index(block: str) -> int:
    """From a block's name in the model."""
    if (match := LAYER.match(f"{block}.")) is None:
        raise ValueError(f"{block} is in no decoder layer of the language model")
    return int(match[1])


def _take_experts(state: dict[str, Tensor], name: str, block: Any) -> Experts:
    layout, packing = packed.layout_of(block), packed.packing_of(block)
    stored = {role: state.pop(f"{name}.{key}") for role, key in layout.names.items() if is_per_expert(role)}
    count = block._route_sizes()[0]
    if packing is None:
        return Experts(layout.views(stored, count))
    planes = {attribute: state.pop(f"{name}.{packing.path(attribute)}") for *_, attribute in packing.planes}
    biases = {
        role: each
        for role, each in stored.items()
        if layout.names[role].rpartition(".")[2] not in packing.shapes
    }
    return Experts(
        layout.views(biases, count) | packed.packed_matrices(packing, planes), packing.quantize_activations
    )

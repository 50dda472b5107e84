"""`load`, `save` and `save_lora`: between a `MoE` and the files that `checkpoints` reads and writes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from fused_moe.checkpoints import read_layer, saved
from fused_moe.checkpoints.layer import LayerData, Request
from fused_moe.checkpoints.peft.writing import write_adapter
from fused_moe.checkpoints.subset import Wanted
from fused_moe.checks import require, require_choice
from fused_moe.core.files import Source
from fused_moe.core.roles import PARAMETERS
from fused_moe.core.spec import FLOATS
from fused_moe.nn.block import Block
from fused_moe.nn.moe import MoE


def load(
    source: Source,
    layer: int | None = None,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    block: bool = False,
    revision: str | None = None,
    quantize_activations: bool | None = None,
    experts: Wanted = None,
) -> MoE | Block:
    """Read one MoE layer from a hub id, a folder of safetensors, a GGUF file, or a file that `save` wrote.

    The result is a `MoE`, or a `Block` around one where the model's block is more than one launch.

    layer     the index of the decoder layer in the model
    dtype     the type of the activations and of unquantised weights; by default the checkpoint's
    block     add the block's input norm and its residual
    revision  a branch, tag or commit on the hub
    quantize_activations  as in `MoE`; by default what the checkpoint asks for
    experts   read only these, in this order, and give the layer an `expert_map`; or a function that
              returns them, given the layer's count of experts
    """
    require_choice("quantize_activations", quantize_activations, (None, True, False))
    require_choice("dtype", dtype, (None, *FLOATS))
    require(layer is None or type(layer) is int, f"layer must be an integer; got {layer!r}")
    device = usable_device(device)  # before a download, not after it
    data = read_layer(source, revision, Request(layer, device, dtype, block, experts))
    if quantize_activations is not None:
        data = data._replace(options=replace(data.options, quantize_activations=quantize_activations))
    if data.outside is not None:
        return Block(data.options, data.tensors, data.dtype, data.outside)
    return MoE.from_tensors(data.options, data.tensors, data.dtype, data.origin)


def usable_device(device: torch.device | str | int) -> torch.device:
    """Or a ValueError that says why not."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {device!r}: {error}") from error


def save(layer: MoE, path: Source) -> None:
    """Write a layer for `load(path)`. It replaces only a saved layer, and only by a complete one."""
    require(isinstance(layer, MoE), f"save takes a fused_moe.MoE; got {type(layer).__name__}")
    tensors = {name: tensor for name, tensor in layer.tensors.items() if name in PARAMETERS} | layer.matrices
    saved.write(LayerData(layer.options, tensors, layer.dtype, layer.origin), path)


def save_lora(
    layers: MoE | Iterable[MoE] | Mapping[int, MoE],
    folder: Source,
    slot: int = 0,
    *,
    family: str | None = None,
) -> None:
    """Write one slot of some layers as an adapter that `MoE.load_lora` and PEFT read.

    layers  from `fused_moe.load`, or else by their indices in the model
    family  the `model_type`, for layers that do not know theirs
    """
    listed, adapters = layers if isinstance(layers, Iterable) else [layers], {}
    for index, layer in listed.items() if isinstance(listed, Mapping) else ((None, each) for each in listed):
        require(isinstance(layer, MoE), f"save_lora takes fused_moe.MoE layers; got {type(layer).__name__}")
        require(not layer.spec.reduced, "a layer of reduced rank has no adapter; fused_moe.save writes it")
        index = layer.origin.index if index is None else index
        require(type(index) is int, "a layer does not know its index in the model; pass {index: layer}")
        require(index not in adapters, f"layer {index} was given twice")
        require(
            "expert_map" not in layer.tensors, f"layer {index} has an expert_map, so its adapter is not whole"
        )
        origin = replace(layer.origin, index=index, family=family or layer.origin.family)
        adapters[index] = origin, layer.lora(slot)
    require(any(factors for _, factors in adapters.values()), f"slot {slot} is empty in every layer")
    write_adapter(adapters.values(), folder)

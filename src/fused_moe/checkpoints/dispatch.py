"""`load` and `read_shape`: check the arguments, and choose the reader for a source."""

from dataclasses import replace

import torch

from fused_moe.checkpoints import gguf
from fused_moe.checkpoints.safetensors import loading
from fused_moe.checkpoints.saved import load_saved
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checkpoints.subset import Wanted
from fused_moe.checks import require, require_choice
from fused_moe.core.files import Source, local_path
from fused_moe.core.spec import FLOATS, Shape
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
) -> MoE:
    """Read one MoE layer from a hub id, a folder of safetensors, a GGUF file, or a file that `save` wrote.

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
    device = _usable(device)
    if gguf.claims(source):
        require(revision is None, f"revision applies to hub ids, and {source} is a GGUF file")
        moe = gguf.load(source, layer, device, dtype, block, experts)
    elif (path := local_path(source)).is_file():
        require(path.suffix != ".json", f"{source} holds no weights; pass its folder")
        plain = layer is None and not block and revision is None
        require(plain, f"{source} is one file; layer, block and revision need a model's folder or hub id")
        moe = load_saved(path, device, dtype, experts)
    else:
        moe = loading.load(Checkpoint(source, revision), layer, device, dtype, block, experts)
    if quantize_activations is None:
        return moe
    options = replace(moe.options, quantize_activations=quantize_activations)
    return MoE.from_tensors(options, moe.tensors, moe.dtype, moe.origin)


def read_shape(source: Source) -> Shape:
    """A model's MoE sizes from its config alone: a hub id, a folder, or the path of a config.json."""
    return gguf.read_shape(source) if gguf.claims(source) else loading.read_shape(Checkpoint(source))


def _usable(device: torch.device | str | int) -> torch.device:
    """Fail before a download, not after it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {device!r}: {error}") from error

"""Reads a layer's options and tensors from files, and writes them. None of this needs transformers."""

from fused_moe.checkpoints import saved
from fused_moe.checkpoints.gguf import loading as gguf_model
from fused_moe.checkpoints.gguf.parts import is_gguf
from fused_moe.checkpoints.layer import LayerData, Request
from fused_moe.checkpoints.safetensors import loading as safetensors_model
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checks import require
from fused_moe.core.files import Source, local_path
from fused_moe.core.spec import Shape

__all__ = ["read_layer", "read_shape"]


def read_layer(source: Source, revision: str | None, request: Request) -> LayerData:
    """One layer, by the reader that suits `source`."""
    if is_gguf(source):
        require(revision is None, f"revision applies to hub ids, and {source} is a GGUF file")
        return gguf_model.read(source, request)
    if not (path := local_path(source)).is_file():
        return safetensors_model.read(Checkpoint(source, revision), request)
    require(path.suffix != ".json", f"{source} holds no weights; pass its folder")
    plain = request.layer is None and not request.block and revision is None
    require(plain, f"{source} is one file; layer, block and revision need a model's folder or hub id")
    return saved.read(path, request)


def read_shape(source: Source) -> Shape:
    """A model's MoE sizes, with no weight read: from a hub id, a folder, a config.json or a GGUF file."""
    if is_gguf(source):
        return gguf_model.read_shape(source)
    return safetensors_model.read_shape(Checkpoint(source))

"""Read one MoE layer from a GGUF model. The `gguf` package is imported only when a file is opened."""

from fused_moe.checkpoints.gguf.loading import load, read_shape
from fused_moe.checkpoints.gguf.parts import claims

__all__ = ["claims", "load", "read_shape"]

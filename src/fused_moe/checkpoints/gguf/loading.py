"""`load` and `read_shape` for GGUF."""

import torch

from fused_moe.checkpoints.sources import Source
from fused_moe.module import MoE
from fused_moe.spec import Shape


def load(
    source: Source, layer: int | None, *, device: torch.device, dtype: torch.dtype | None, block: bool
) -> MoE:
    raise ValueError(f"{source} is a GGUF file; only unquantised safetensors can be read")


def read_shape(source: Source) -> Shape:
    raise ValueError(f"{source} is a GGUF file; only unquantised safetensors can be read")

"""A whole Mixture-of-Experts layer in one Triton launch. Importing it registers `torch.ops.fused_moe`."""

from fused_moe import timeline
from fused_moe.core.options import Activation, Groups
from fused_moe.formats.plain import Grid, Quantized
from fused_moe.integrations.transformers import register as _register_with_transformers
from fused_moe.integrations.transformers.patch import patch, unpatch
from fused_moe.integrations.transformers.pretrained import from_pretrained
from fused_moe.integrations.transformers.quantization import dequantize, quantize
from fused_moe.nn.balance import GlobalBalance, balance_loss
from fused_moe.nn.block import Block
from fused_moe.nn.flops import register as _register_with_flop_counter
from fused_moe.nn.io import load, save, save_lora
from fused_moe.nn.moe import Biases, MoE, Norm, Shared
from fused_moe.nn.noise import NoisyTopK
from fused_moe.nn.reduction import reduce_rank
from fused_moe.parallel import ExpertParallel, Placement, Recorder, Recording, TensorParallel
from fused_moe.runtime import ops  # noqa: F401  # registers them
from fused_moe.runtime.registry import backend
from fused_moe.runtime.warming import warmup

__all__ = [
    "Activation",
    "Biases",
    "Block",
    "ExpertParallel",
    "GlobalBalance",
    "Grid",
    "Groups",
    "MoE",
    "NoisyTopK",
    "Norm",
    "Placement",
    "Quantized",
    "Recorder",
    "Recording",
    "Shared",
    "TensorParallel",
    "backend",
    "balance_loss",
    "dequantize",
    "from_pretrained",
    "load",
    "patch",
    "quantize",
    "reduce_rank",
    "save",
    "save_lora",
    "timeline",
    "unpatch",
    "warmup",
]

_register_with_transformers()
_register_with_flop_counter()

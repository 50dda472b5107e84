"""A layer over several ranks of torch.distributed, and where its experts go."""

from fused_moe.parallel.exchange import Traffic
from fused_moe.parallel.experts import ExpertParallel
from fused_moe.parallel.placement import Placement, load_placements, save_placements
from fused_moe.parallel.recorder import Recorder
from fused_moe.parallel.recording import Recording
from fused_moe.parallel.shards import clip_grad_norm_
from fused_moe.parallel.tensors import TensorParallel

__all__ = [
    "ExpertParallel",
    "Placement",
    "Recorder",
    "Recording",
    "TensorParallel",
    "Traffic",
    "clip_grad_norm_",
    "load_placements",
    "save_placements",
]

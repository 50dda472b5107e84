"""The tensors of a new layer, and their starting values."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fused_moe.checks import require
from fused_moe.core import pairing
from fused_moe.core.roles import MATRICES, PARAMETERS, ROUTERS


def parameter(*size: int, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """Uninitialised, and trainable."""
    return nn.Parameter(torch.empty(size, dtype=dtype, device=device))


def gate_and_up(
    *size: int, gated: bool, dtype: torch.dtype, device: torch.device
) -> tuple[nn.Parameter | None, nn.Parameter]:
    """In one allocation, if they are those of routed experts."""
    if gated and len(size) == 3:
        gate, up = pairing.empty(size, dtype, device).values()
        return nn.Parameter(gate), nn.Parameter(up)
    up = parameter(*size, dtype=dtype, device=device)
    return parameter(*size, dtype=dtype, device=device) if gated else None, up


@torch.no_grad()
def reset(tensors: Mapping[str, Tensor], norm_offset: float) -> None:
    """Each matrix starts as an `nn.Linear` does, by its own inputs. The rest starts with no effect."""
    floats = all(tensors[name].is_floating_point() for name in MATRICES if name in tensors)
    require(floats, "a quantised layer cannot be initialised; quantise a new one")
    for name in PARAMETERS:
        if (tensor := tensors.get(name)) is None:
            continue
        if name in (*MATRICES, *ROUTERS):
            bound = max(tensor.shape[-1], 1) ** -0.5
            tensor.uniform_(-bound, bound)
        elif name.endswith("_bias"):
            tensor.zero_()
        elif name in ("norm_weight", "expert_scale"):
            tensor.fill_(1 - norm_offset if name == "norm_weight" else 1)

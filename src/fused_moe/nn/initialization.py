"""The tensors of a new layer, and their starting values."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fused_moe.checks import require, require_choice, require_count
from fused_moe.core import pairing
from fused_moe.core.roles import MATRICES, PARAMETERS, ROUTED, ROUTERS, SHARED
from fused_moe.core.spec import FLOATS


def new_tensors(
    hidden: int,
    width: int,
    experts: int,
    weightless: int,
    shared_width: int,
    gated: bool,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
) -> dict[str, nn.Parameter]:
    """The router and the matrices of `MoE.from_sizes`, initialised and trainable."""
    for name, size in dict(
        hidden=hidden, width=width, experts=experts, shared_width=shared_width or 1
    ).items():
        require_count(name, size)
    require_choice("dtype", dtype, (None, *FLOATS))
    like = torch.empty(0, device=device, dtype=dtype)
    sizes = {"R": experts + weightless, "E": experts, "H": hidden, "I": width, "S": shared_width}
    tensors = pairing.empty((experts, width, hidden), like.dtype, like.device) if gated else {}
    for name in ("router", *ROUTED.matrices, *(SHARED.matrices if shared_width else ())):
        if name not in tensors and (gated or name not in (ROUTED.gate, SHARED.gate)):
            tensors[name] = like.new_empty([sizes[axis] for axis in PARAMETERS[name]])
    reset(tensors, 0)
    return {name: nn.Parameter(tensor) for name, tensor in tensors.items()}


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

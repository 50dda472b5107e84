"""Runs a block's own code on a few small weights, to see that it computes what its family's row says."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.families import Family
from fused_moe.checks import require
from fused_moe.core.options import Options
from fused_moe.core.spec import Shape
from fused_moe.integrations.transformers.activation import plain_torch
from fused_moe.integrations.transformers.parts import HIDDEN_SIZES
from fused_moe.runtime.ops import run_layer

_TOKENS, _HIDDEN, _WIDTH = 4, 8, 4
_SIZES = dict.fromkeys(HIDDEN_SIZES, _HIDDEN) | {"ffn_hidden_size": _WIDTH}
_TOLERANCE = 1e-2  # torch may be set to multiply fp32 matrices in bf16


def check_arithmetic(
    block: nn.Module, stock: type, family: Family, options: Options, experts: int, shared: bool
) -> None:
    generator = torch.Generator().manual_seed(0)

    def draw(*size: int) -> Tensor:
        # Exact in bf16, so that both sides choose the same experts.
        return torch.randn(size, generator=generator, dtype=torch.bfloat16).float()

    layout = replace(family.memory, identities=options.identity_experts)
    shape = Shape(_HIDDEN, _WIDTH, experts, options.top_k, shared_width=_WIDTH * shared)
    with plain_torch():
        x = draw(1, _TOKENS, _HIDDEN)
        stored = {role: draw(*layout.stored_shape(role, shape)) / 2 for role in layout.names}
        if "shared_down" in stored:
            stored["shared_down"] /= 8  # or it would drown experts with small routing weights
        used = {role: tensor for role, tensor in stored.items() if shared or "shared" not in role}
        ours = run_layer({"x": x, **layout.views(used, experts)}, options.to_json())[0]
        small = _miniature(block, stock, {layout.names[role]: each for role, each in stored.items()}, experts)
        try:
            theirs = small(x)
        except (RuntimeError, AttributeError, IndexError, TypeError) as error:
            raise ValueError(f"the forward of {stock.__name__} fails on small weights: {error}") from error
        theirs = theirs if len(family.returns) == 1 else theirs[0]
        same = (
            theirs.numel() == ours.numel()
            and theirs.flatten().dist(ours.flatten()) < _TOLERANCE * ours.norm()
        )
    require(
        same, f"the forward of {stock.__name__} computes something else than fused_moe does for its family"
    )


def _miniature(module: nn.Module, kind: Any, tensors: Mapping[str, Tensor], experts: int) -> nn.Module:
    """A module with the same code and settings, but no hooks, and these tensors."""
    small = object.__new__(kind)
    nn.Module.__init__(small)
    small.training = False
    state = vars(module) | _SIZES | {"config": SimpleNamespace(_experts_implementation="eager")}
    own = (key for key in vars(module) if not hasattr(nn.Module, key) and key not in vars(small))
    vars(small).update({key: state[key] for key in own})
    for name, tensor in (module._parameters | module._buffers).items():
        # The others are FP8 scales, which transformers ignores beside floats.
        vars(small)[name] = None if tensor is None else tensors.get(name, torch.ones(experts))
    for name, child in module._modules.items():
        if child is None:
            continue
        inner = {
            key.removeprefix(f"{name}."): each for key, each in tensors.items() if key.startswith(f"{name}.")
        }
        small._modules[name] = _miniature(child, type(child), inner, experts)
    return small

"""Works out which `Activation` a transformers module computes, by running it. Its name proves nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.families import ACTIVATIONS
from fused_moe.core.options import Activation, Options
from fused_moe.runtime.ops import run_layer
from fused_moe.runtime.registry import backend

# The attributes that an experts module's activation reads.
FUNCTIONS = ("act_fn", "activation_fn")
LIMITS = ("limit", "swiglu_limit")
ALPHAS = ("alpha", "swiglu_alpha")


def function_of(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    return next((getattr(module, name) for name in FUNCTIONS if hasattr(module, name)), None)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Compute on the CPU, whatever the caller has set up."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), backend("torch"):
        yield


def identify(module: nn.Module, gated: bool) -> Activation:
    """The activation of an experts module or an MLP, or a ValueError."""
    with plain_torch():
        # Dense where the functions bend, and far past any clamp.
        far = torch.logspace(0.7, 4, 12, dtype=torch.float32)
        points = torch.cat([-far, torch.linspace(-4, 4, 17, dtype=torch.float32), far])
        pairs = torch.cartesian_prod(points, points[::4])
        theirs = _theirs(module, pairs, gated)
        if theirs is not None and len(theirs) == len(pairs):
            tolerance = 1e-5 * (theirs.abs() + pairs[:, 1:].abs() * gated + 1)
            for candidate in _candidates(module):
                if ((theirs - _ours(candidate, pairs, gated)).abs() < tolerance).all():
                    return candidate
    function = function_of(module)
    name = getattr(function, "__name__", type(function).__name__) if function else "_apply_gate"
    raise ValueError(f"the activation of {type(module).__name__} ({name}) is none that fused_moe computes")


def _theirs(module: nn.Module, pairs: Tensor, gated: bool) -> Tensor | None:
    function, apply_gate = function_of(module), getattr(module, "_apply_gate", None)
    if isinstance(function, nn.Module) and (function.state_dict() or function._modules):
        return None  # it learns, or has parts that may change, so today's values prove nothing
    if gated and apply_gate is not None:
        # As one wide row, so that a wrong order or any mixing of columns shows.
        row = pairs.T if getattr(module, "is_concatenated", True) else pairs
        return apply_gate(row.reshape(1, -1).clone()).reshape(-1, 1)
    if function is None:
        return None
    values = function(pairs[:, :1].T.clone()).reshape(-1, 1)
    return values * pairs[:, 1:] if gated else values


def _ours(activation: Activation, pairs: Tensor, gated: bool) -> Tensor:
    """Run one expert whose projections just pick the columns of `pairs`."""
    first, second = torch.eye(2, dtype=pairs.dtype).view(2, 1, 1, 2)
    tensors = {"x": pairs, "logits": pairs[:, :1], "down": first.mT}
    matrices = {"gate": first, "up": second} if gated else {"up": first}
    return run_layer({**tensors, **matrices}, Options(1, activation=activation).to_json())[0][:, :1]


def _candidates(module: nn.Module) -> Iterator[Activation]:
    def numbers(names: tuple[str, ...]) -> list[float]:
        values = (getattr(module, name, None) for name in names)
        return [float(value) for value in values if isinstance(value, int | float) and 0 < value < torch.inf]

    plain = dict.fromkeys([*ACTIVATIONS.values(), *(Activation(alpha=alpha) for alpha in numbers(ALPHAS))])
    for limit in (*numbers(LIMITS), None):
        for up_offset in (0.0, 1.0):
            for after in (False, True)[: 1 if limit is None else 2]:
                yield from (
                    replace(one, limit=limit, up_offset=up_offset, clamp_after=after) for one in plain
                )

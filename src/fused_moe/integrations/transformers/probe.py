"""Finds out what a transformers module computes by running it on the CPU. Its name proves nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.family import ACTIVATIONS, Family
from fused_moe.checkpoints.layouts import Layout, is_shared
from fused_moe.checks import require
from fused_moe.core.options import Activation, Options
from fused_moe.core.spec import Shape
from fused_moe.integrations.transformers.snapshot import FUNCTIONS, HIDDEN_SIZES
from fused_moe.nn.hashing import HashRouter
from fused_moe.runtime.dispatch import run
from fused_moe.runtime.registry import backend

# The attributes that an activation may read
LIMITS = ("limit", "swiglu_limit")
ALPHAS = ("alpha", "swiglu_alpha")

_TOKENS, _HIDDEN, _WIDTH = 4, 8, 4
_SIZES = dict.fromkeys(HIDDEN_SIZES, _HIDDEN) | {"ffn_hidden_size": _WIDTH}
_TOLERANCE = 1e-2  # torch may be set to multiply fp32 matrices in bf16


def function_of(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """The module's activation function, if it holds one."""
    return next((getattr(module, name) for name in FUNCTIONS if hasattr(module, name)), None)


def is_clamped_mlp(module: nn.Module) -> bool:
    """Whether it is a shared expert whose `forward` clamps, so that its `act_fn` is not all there is."""
    return "down_proj" in module._modules and any(getattr(module, name, None) for name in LIMITS)


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Compute on the CPU, whatever the caller has set up."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), backend("torch"):
        yield


def identify(module: nn.Module, gated: bool) -> Activation:
    """The activation of an experts module or an MLP, or a ValueError."""
    with _plain_torch():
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
        return None  # it has parameters or submodules, so it may compute something else later
    if is_clamped_mlp(module):
        both = torch.eye(2, dtype=pairs.dtype)
        picks = {"gate_up": both, "gate": both[:1], "up": both[1:], "down": both[:1, :1]}
        tensors = {f"{name}_proj.weight": pick for name, pick in picks.items()}
        return _run_small(_miniature(module, type(module), tensors, 1), pairs)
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
    return run(Options(1, activation=activation), tensors | matrices)[0][:, :1]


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


def check_arithmetic(
    block: nn.Module, stock: type, family: Family, options: Options, experts: int, shared: bool
) -> None:
    """Run a block's own code on a few small weights, to see that it computes what its family's row says."""
    draw, layout = _drawer(), replace(family.memory, identities=options.identity_experts, vocabulary=_TOKENS)
    shape = Shape(_HIDDEN, _WIDTH, experts, options.top_k, shared_width=_WIDTH * shared)
    with _plain_torch():
        x = draw(1, _TOKENS, _HIDDEN)
        stored = {role: draw(*layout.stored_shape(role, shape)) / 2 for role in layout.names}
        if "shared_down" in stored:
            stored["shared_down"] /= 8  # or it would drown experts with small routing weights
        used = {role: tensor for role, tensor in stored.items() if shared or not is_shared(role)}
        tensors, inputs = {"x": x, **layout.views(used, experts)}, [x]
        if tensors.pop("hash_table", None) is not None:
            stored["hash_table"] = draw(_TOKENS, experts).topk(options.top_k).indices
            inputs.append(torch.arange(_TOKENS)[None])
            tensors |= HashRouter.of(options)(x @ tensors["router"].T, stored["hash_table"], inputs[1])
        ours = run(options, tensors)[0]
        small = _miniature(block, stock, {layout.names[role]: each for role, each in stored.items()}, experts)
        theirs = _run_small(small, *inputs)
        _require_same(stock, theirs if len(family.returns) == 1 else theirs[0], ours)


def check_experts(module: nn.Module, layout: Layout, options: Options) -> None:
    """The same for an experts module, which is given its routes."""
    draw, experts = _drawer(), len(module.get_parameter("down_proj"))
    shape = Shape(_HIDDEN, _WIDTH, experts, options.top_k)
    with _plain_torch():
        stored = {role: draw(*layout.stored_shape(role, shape)) / 2 for role in layout.names}
        x, (weights, ids) = draw(_TOKENS, _HIDDEN), draw(_TOKENS, experts).topk(options.top_k)
        ours = run(options, {"x": x, "ids": ids, "weights": weights, **layout.views(stored, experts)})[0]
        tensors = {layout.names[role]: each for role, each in stored.items()}
        small = _miniature(module, type(module), tensors, experts)
        _require_same(type(module), _run_small(small, x, ids, weights), ours)


def _drawer() -> Callable[..., Tensor]:
    """Its numbers are exact in bf16, so that both sides choose the same experts."""
    generator = torch.Generator().manual_seed(0)
    return lambda *size: torch.randn(size, generator=generator, dtype=torch.bfloat16).float()


def _run_small(small: nn.Module, *inputs: Tensor) -> Any:
    try:
        return small(*inputs)
    except (RuntimeError, AttributeError, IndexError, TypeError) as error:
        raise ValueError(f"the forward of {type(small).__name__} fails on small weights: {error}") from error


def _require_same(stock: type, theirs: Tensor, ours: Tensor) -> None:
    same = theirs.numel() == ours.numel() and theirs.flatten().dist(ours.flatten()) < _TOLERANCE * ours.norm()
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

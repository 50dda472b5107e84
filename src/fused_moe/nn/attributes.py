"""What may be assigned to a layer, and the tensors that torch's own tools compute for it."""

import dataclasses
import difflib
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fused_moe.core.options import CONTROLS, Options
from fused_moe.core.roles import HELD

_HELD = frozenset(HELD)
_OPTIONS = (*(field.name for field in dataclasses.fields(Options)), "biases", "shared")
_KNOWN = (*HELD, *_OPTIONS)
_SOURCES = ("orig", "mask", "g", "v", "u")  # pruning keeps `gate_orig` and `gate_mask`, and so on


def check_assignment(layer: nn.Module, name: str, value: Any, extended: bool) -> None:
    """Refuse what a call would ignore. An `extended` layer has a `forward` of its own, which may read it."""
    if name in CONTROLS:
        raise AttributeError(f"{name} cannot be assigned; call layer.set_controls({name}=...)")
    if name in _OPTIONS:
        advice = "MoE.from_tensors(dataclasses.replace(layer.options, ...), layer.tensors) shares its tensors"
        raise AttributeError(f"{name} is fixed when a layer is built, so build another: {advice}")
    if extended or name in _HELD or name.startswith("_") or _is_source(name) or hasattr(layer, name):
        return
    near = difflib.get_close_matches(name, _KNOWN, 1, 0.8)
    if near or isinstance(value, Tensor):
        advice = f"did you mean {near[0]}?" if near else "start a name of your own with an underscore"
        raise AttributeError(f"a layer has no {name}, and a call would ignore it; {advice}")


def computes(layer: nn.Module) -> bool:
    """Whether a tensor is neither a parameter nor a buffer: parametrised, pruned, or set by a wrapper."""
    return "parametrizations" in vars(layer).get("_modules", ()) or not _HELD.isdisjoint(vars(layer))


def with_computed(layer: nn.Module, stored: dict[str, Any]) -> dict[str, Any]:
    """`stored`, with each computed tensor in place of those that it is computed from."""
    parametrized: Any = layer._modules.get("parametrizations", ())
    names = [*parametrized, *(name for name in HELD if name in layer.__dict__)]
    kept = {name: tensor for name, tensor in stored.items() if not _is_source(name)}
    return kept | {name: getattr(layer, name) for name in names}


def recompute(layer: nn.Module) -> None:
    """Run the hooks of pruning and weight norms, whose results a step, a move or a load leaves stale."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod | WeightNorm):
            hook(layer, ())
        elif isinstance(hook, SpectralNorm):
            setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))


def _is_source(name: str) -> bool:
    stem, _, suffix = name.rpartition("_")
    return stem in _HELD and suffix in _SOURCES

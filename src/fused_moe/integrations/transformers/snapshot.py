"""The modules whose code a launch stands in for: what that code reads, and whether it may still be skipped.

A module is accepted only if its code is stock, and every attribute that the code reads is known or off.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from fused_moe.checks import require
from fused_moe.integrations.stock import home_of, is_off, is_stock, names_in, optional_names_in
from fused_moe.runtime import compat

Function = Callable[..., Any]

FUNCTIONS = ("act_fn", "activation_fn")  # the attributes that hold an activation
HIDDEN_SIZES = ("hidden_dim", "hidden_size", "input_size")
_COUNTS = ("num_experts", "n_routed_experts", "num_routed_experts", "total_experts")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_is_expert_parallel")
_KNOWN = frozenset((*HIDDEN_SIZES, *_COUNTS, *_FLAGS, *FUNCTIONS))
_JITTERS = ("jitter_noise", "moe_jitter_eps")
_GATE = "_apply_gate"
_IGNORED = {_GATE, "_deepgemm_disabled"}
# transformers' ways to compute the same experts.
_IMPLEMENTATIONS = (
    None, "eager", "auto", "grouped_mm", "batched_mm", "deepgemm", "deepgemm_megamoe", "sonicmoe",
    "fused_moe",
)  # fmt: skip
_GLOBAL_HOOKS = compat.global_hooks()
_REPLACED = "has had its {} replaced, as router replay, tensor parallelism and hub kernels do"
_SKIPPED = "has a {}, which one launch would skip"


@dataclass(frozen=True)
class Snapshot:
    """One module, as it was found."""

    kind: type | None  # None for the module that is called, whose hooks run
    methods: tuple[tuple[str, str], ...]  # name, and the Python module that it must come from
    settings: tuple[tuple[str, Any], ...]
    unset: tuple[str, ...]  # empty places for a parameter, such as a bias
    gate: Function | None  # its `_apply_gate`
    jitters: bool
    records: bool  # it may have the hook behind `output_router_logits`

    def problem(self, module: Any, stock: type | None = None) -> str | None:
        """Why a launch may no longer stand in for the module. This runs on every call."""
        kind, state = stock or type(module), module.__dict__
        if self.kind is not None:
            if kind is not self.kind:
                if "parametrizations" in module._modules:
                    return f"has a parametrization of {', '.join(module.parametrizations.keys())}"
                return "was replaced"
            if problem := hook_problem(module, self.records):
                return problem
        for name, home in self.methods:
            if not is_stock(getattr(kind, name), home):
                return _REPLACED.format(name)
            # The module that is called has run its own `forward` by now.
            if (self.kind or name != "forward") and is_overridden(module, name):
                return _REPLACED.format(name)
        for name, value in self.settings:
            if (now := getattr(module, name, None)) is not value and _unbound(now) != _unbound(value):
                return f"has a new {name}"
        for name in self.unset:
            if state["_parameters"].get(name, True) is not None:
                return f"has a new {name}"
        if self.gate is not None and _gate(module) is not self.gate:
            return f"has a new {_GATE}"
        if self.jitters and module.training:
            return "adds noise to its input in training, so call model.eval()"
        return None


def study(
    module: nn.Module, name: str, kind: Any, known: Collection[str], called: bool, records: bool = False
) -> Snapshot:
    """`known` has the attributes that the caller reproduces. `kind` is the module's stock class."""
    methods, code = _reached(kind, "forward", kind.forward)
    if hasattr(module, "has_gate"):  # any of transformers' implementations may run instead of that code
        from transformers.integrations import moe

        code += [moe.grouped_mm_experts_forward, moe.batched_mm_experts_forward]
    # An activation is judged by what it computes, so what it reads need only stay as it is.
    judged = _attributes(module, code) if name.rpartition(".")[2] in FUNCTIONS else set()
    gate = _gate(module) if hasattr(module, _GATE) else None
    if gate is not None:
        helpers, gating = _reached(kind, _GATE, gate)
        methods, judged = methods | helpers - {_GATE}, _attributes(module, gating)
    read = _attributes(module, code) | judged | vars(module).keys() & _FLAGS
    values = {key: getattr(module, key, None) for key in sorted(read - methods - _IGNORED)}
    if any(key in values for key in _JITTERS):
        values.pop("training", None)
    allowed = {*_KNOWN, *_JITTERS, *known, *judged}
    unknown = [key for key, value in values.items() if key not in allowed and not is_off(value)]
    require(not unknown, f"{name} uses {' and '.join(unknown)}, which fused_moe does not reproduce")
    unset = tuple(key for key, value in module._parameters.items() if key in values and value is None)
    settings = tuple(
        (key, value)
        for key, value in values.items()
        # Children have snapshots of their own, and weights are read on each call.
        if key not in (*unset, *module._modules) and not (isinstance(value, Tensor) and key in known)
    )
    for key, value in settings:
        require(not isinstance(value, Tensor), f"{name} has a tensor as its {key}")
    homes = tuple((method, home_of(kind, method)) for method in sorted(methods))
    jitters = any(values.get(key) for key in _JITTERS)
    return Snapshot(None if called else kind, homes, settings, unset, gate, jitters, records)


def _reached(kind: type, name: str, entry: Function) -> tuple[set[str], list[Function]]:
    """The names and the functions of a method, and of the others that it calls."""
    methods, code = {name}, [entry]
    for function in code:
        for key in names_in(function) - methods - {_GATE}:
            if not hasattr(nn.Module, key) and inspect.isfunction(getattr(kind, key, None)):
                methods.add(key)
                code.append(getattr(kind, key))
    return methods, code


def _attributes(module: nn.Module, code: list[Function]) -> set[str]:
    """Those of the module's attributes that the code may read, even if it lacks them for now."""
    names = {key for function in code for key in names_in(function) if hasattr(module, key)}
    names.update(*map(optional_names_in, code))
    return {key for key in names if not hasattr(nn.Module, key)}


def _unbound(value: Any) -> Any:
    """What to compare in its place: under torch.compile, no two partials or methods are equal."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return value.__func__ if isinstance(value, MethodType) else value


def _gate(module: Any) -> Any:
    gate = module._apply_gate  # read in any case, as in `is_overridden`
    return gate if _GATE in vars(module) else type(module)._apply_gate


def hook_problem(module: nn.Module, records: bool = False) -> str | None:
    """Why the module may not be skipped, if a hook is the reason."""
    hooks = module._forward_hooks
    if module._forward_pre_hooks or (hooks and not (records and all(map(_is_recorder, hooks.values())))):
        return _SKIPPED.format("forward hook")
    if module._backward_hooks or module._backward_pre_hooks:
        return _SKIPPED.format("backward hook")
    if "_hf_hook" in module.__dict__ and not _only_moves(module._hf_hook):
        return _SKIPPED.format(f"{type(module._hf_hook).__name__} hook")
    if type(module).__call__ is not nn.Module.__call__:
        return _SKIPPED.format("__call__ of its own")
    return None


def _is_recorder(hook: Function) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _only_moves(hook: Any) -> bool:
    """Whether one of accelerate's hooks does nothing but move tensors between devices."""
    kind = type(hook)
    if kind.__module__ != "accelerate.hooks":
        return False
    if kind.__name__ == "SequentialHook":
        return all(_only_moves(each) for each in hook.hooks)
    return kind.__name__ in ("AlignDevicesHook", "CpuOffload")


def is_overridden(module: nn.Module, name: str) -> bool:
    """Whether the instance has another method than its class."""
    method = getattr(module, name)  # torch.compile guards this, but no look into `vars`
    if name not in module.__dict__:
        return False
    # accelerate wraps `forward`, and keeps the one that it found.
    if getattr(getattr(method, "func", None), "__module__", None) == "accelerate.hooks":
        method = module._old_forward
    own = getattr(method, "__func__", None) is getattr(type(module), name)
    return not own or method.__self__ is not module


def check_global_hooks() -> None:
    """Refuse hooks on all modules, except torch's own, such as the flop counter's, which only watch."""
    for hooks in _GLOBAL_HOOKS:
        if hooks and not all(getattr(hook, "__module__", "").startswith("torch.") for hook in hooks.values()):
            raise ValueError("a global module hook is registered, which one launch would skip in a block")


def check_implementation(experts: Any) -> None:
    """Raise unless the experts run on one of transformers' own implementations."""
    name = experts.config._experts_implementation if hasattr(experts, "config") else None
    if name not in _IMPLEMENTATIONS:
        raise ValueError(f"the experts_implementation is {name!r}, whose code one launch would skip")


def weight_of(module: nn.Module, name: str) -> Tensor:
    """A parameter or buffer, or a ValueError if it is of a foreign class."""
    tensor: Any = module._parameters.get(name)  # a module's own `__getattr__` costs each call a microsecond
    if type(tensor) is nn.Parameter:
        return tensor
    tensor = getattr(module, name)
    kind = type(tensor)
    # torch's own subclasses are those of tracing. Another may redefine the product.
    if kind not in (Tensor, nn.Buffer) and not kind.__module__.startswith("torch."):
        raise ValueError(f"{type(module).__name__}.{name} is a {kind.__name__}, not a plain tensor")
    return tensor  # type: ignore[no-any-return]

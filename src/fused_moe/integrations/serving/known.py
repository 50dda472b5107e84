"""Checks that a host's classes and settings are those that a plugin knows.

A plugin lists what it reproduces and what does not matter. Anything else must be off, so that a feature of a
later version stays with the host instead of being skipped.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from fused_moe.checks import require
from fused_moe.integrations.stock import is_off

_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def unknown_settings(owner: Any, known: Collection[str]) -> list[str]:
    """The attributes of a module, a dataclass or a plain object that are on, and not among `known`."""
    values = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, nn.Module):
        values = {name: values[name] for name in values.keys() - _OF_ANY_MODULE}
        values |= owner._parameters | owner._buffers | owner._modules
    elif dataclasses.is_dataclass(owner):
        for field in dataclasses.fields(owner):
            value = getattr(owner, field.name)
            is_default = type(value) is type(field.default) and value == field.default
            values[field.name] = None if is_default else value
    return sorted(name for name, value in values.items() if name not in known and not is_off(value))


def require_known(*owners: tuple[Any, Collection[str]]) -> None:
    """Raise if any of these objects has a setting that is not among its known ones."""
    unknown = [name for owner, known in owners for name in unknown_settings(owner, known)]
    require(not unknown, f"it sets {' and '.join(unknown)}, which fused_moe does not reproduce")


def require_none(obstacles: Mapping[str, object]) -> None:
    """Raise with the first reason that holds."""
    for reason, holds in obstacles.items():
        require(not holds, reason)


def is_known_model(model: type, homes: tuple[str, ...]) -> bool:
    """Whether a class and all its base modules come from modules or packages that start with `homes`."""
    bases = (base for base in model.__mro__ if issubclass(base, nn.Module) and base is not nn.Module)
    return all(f"{base.__module__}.".startswith(homes) for base in bases)


def require_parameters(hook: Callable[..., Any], *names: str) -> None:
    """Raise unless a host's function takes just these parameters."""
    actual = tuple(inspect.signature(hook).parameters)
    require(actual == names, f"{hook.__qualname__} takes ({', '.join(actual)}), not ({', '.join(names)})")


def require_overrides(ours: type, theirs: type) -> None:
    """Raise unless each method that `ours` marks with `@override` is in `theirs`, with the same parameters.

    A method that the host has renamed would otherwise go uncalled, and the host's own would run.
    """
    for name, member in vars(ours).items():
        function: Any = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if getattr(function, "__override__", False):
            require(hasattr(theirs, name), f"{theirs.__name__} has no {name}")
            hook = getattr(theirs, name)
            kinds = [isinstance(each, property) for each in (member, hook)]
            require(kinds[0] == kinds[1], f"{theirs.__name__}.{name} is another kind of attribute")
            if not kinds[0]:
                require_parameters(hook, *inspect.signature(function).parameters)


def mixed_into(stock: Any, mixin: type) -> Any:
    """A copy of a host's object in which `mixin` comes first. Weight loaders go by its class's name."""
    kind: Any = type(stock)
    mixed: Any = object.__new__(_subclass(mixin, kind))
    vars(mixed).update(vars(stock))
    return mixed


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": mixin.__module__})

"""Tells a host's own code from a replacement, and lists the names that it uses."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from fused_moe.runtime import compat

# The modules of the decorators that hosts put on their methods.
_DECORATORS = ("transformers.integrations.moe", "torch.utils._contextlib")


@compat.assume_constant_result
def is_stock(function: Callable[..., Any], home: str) -> bool:
    """Whether a function was written in the module `home`, with no stranger's wrapper around it."""
    return _is_stock(function, home)


@functools.lru_cache(maxsize=1024)
def _is_stock(function: Any, home: str) -> bool:
    while inspect.isfunction(function):
        module = function.__globals__.get("__name__")  # `functools.wraps` copies `__module__`, but not this
        if not hasattr(function, "__wrapped__"):
            return bool(module == home)
        if module not in (home, *_DECORATORS):
            break
        function = function.__wrapped__
    return False


def home_of(kind: type, method: str) -> str:
    """The module of the class that defines a method."""
    return next(base.__module__ for base in kind.__mro__ if method in vars(base))


def names_in(function: Callable[..., Any]) -> set[str]:
    """Every attribute and global that a function mentions, on whichever object."""
    return {name for code in _codes(function) for name in code.co_names}


def optional_names_in(function: Callable[..., Any]) -> set[str]:
    """The strings that it may give to `getattr` or `hasattr`."""
    codes = (code for code in _codes(function) if {"getattr", "hasattr"} & set(code.co_names))
    return {
        text for code in codes for text in code.co_consts if isinstance(text, str) and text.isidentifier()
    }


def _codes(function: Callable[..., Any]) -> list[CodeType]:
    outermost = getattr(inspect.unwrap(function), "__code__", None)
    codes = [outermost] if outermost else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def is_off(value: object) -> bool:
    """Whether a setting is None or False, which is how a host's new features start."""
    return value is None or value is False

"""Triton's own launcher, built for a flat list of a kernel's run-time arguments.

The one that comes with a kernel takes the bundles whole, and walks their hundreds of constants in each call.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_moe.runtime import compat


class Launcher(NamedTuple):
    """`run(*grid, stream, *handles, *flatten(arguments))` launches the kernel."""

    run: Any
    handles: tuple[Any, ...]


def flatten(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """The run-time values in nested arguments. Tensors become addresses, so that none is kept alive."""
    return tuple(_address(leaf) for leaf in _leaves(arguments) if _at_run_time(leaf))


def launcher_of(kernel: Any, arguments: tuple[Any, ...]) -> Launcher:
    """Load a kernel that was compiled for these arguments onto the current device."""

    def run_time_types(signature: Iterable[Any]) -> tuple[str, ...]:
        pairs = zip(_leaves(signature), _leaves(arguments), strict=True)
        return tuple(kind for kind, leaf in pairs if _at_run_time(leaf))

    if flat := compat.flat_launcher(kernel, run_time_types):
        return Launcher(*flat)
    outline = _nest(arguments, itertools.repeat(0))  # which keeps no tensor alive

    def run(x: int, y: int, z: int, stream: int, *values: Any) -> None:
        kernel[x, y, z](*_nest(outline, iter(values)), stream=stream)

    return Launcher(run, ())


def _nest(outline: Any, values: Iterator[Any]) -> Any:
    """The inverse of `flatten`."""
    if isinstance(outline, tuple):
        return tuple(_nest(each, values) for each in outline)
    return next(values) if _at_run_time(outline) else outline


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple) else (value,)


def _at_run_time(leaf: Any) -> bool:
    """True also for an integer that Triton compiled in because it is 1. The launcher skips that one."""
    return leaf is not None and not isinstance(leaf, tl.constexpr)


class _Address(NamedTuple):
    """Stands for a descriptor's tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _address(leaf: Any) -> Any:
    if isinstance(leaf, TensorDescriptor):
        return dataclasses.replace(leaf, base=_Address(leaf.base.data_ptr(), leaf.base.dtype))
    return leaf.data_ptr() if isinstance(leaf, Tensor) else leaf

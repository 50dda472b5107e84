"""Triton's own launcher, built for a flat list of a kernel's run-time arguments.

The one that comes with a kernel takes the bundles whole, and walks their hundreds of constants in each call.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.tools.tensor_descriptor import TensorDescriptor


class Launcher(NamedTuple):
    """`run(*grid, stream, *handles, *flatten(arguments))` launches the kernel."""

    run: Any
    handles: tuple[Any, ...]


def flatten(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """The run-time values in nested arguments. Tensors become addresses, so that none is kept alive."""
    return tuple(_address(leaf) for leaf in _leaves(arguments) if _at_run_time(leaf))


def specialization(arguments: tuple[Any, ...]) -> Hashable:
    """What Triton compiles in of nested arguments, by its own rules: constants, types and alignments."""
    return native_specialize_impl(BaseBackend, arguments, False, True, True)


def launcher_of(kernel: Any, arguments: Iterable[Any]) -> Launcher:
    """Load a kernel that was compiled for these arguments onto the current device."""
    pairs = zip(_leaves(kernel.src.signature.values()), _leaves(arguments), strict=True)
    return _build(kernel, tuple(kind for kind, leaf in pairs if _at_run_time(leaf)))


@functools.cache
def _build(kernel: Any, kinds: tuple[str, ...]) -> Launcher:
    kernel._init_handles()  # reading `run` would load it too, but would not try again after a failure
    if isinstance(kernel.run, functools.partial):
        kernel.run()  # Triton has refused this kernel before, and this raises the reason again
    source = SimpleNamespace(signature=dict(enumerate(kinds)))
    run = type(kernel.run)(source, kernel.metadata)
    return Launcher(run, (kernel.function, kernel.packed_metadata, None, None, None))  # no launch hooks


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

"""Picks a backend and a config for a call, and says why. It never tunes."""

import ctypes
import functools
import importlib.util
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fused_moe.checks import require, require_choice
from fused_moe.config import resolve
from fused_moe.config.backward import BackwardConfig
from fused_moe.config.config import INTERPRETER, Card, Config
from fused_moe.core.spec import Shape
from fused_moe.runtime import cuda

BACKENDS = ("triton", "torch")
BACKEND_VARIABLE = "FUSED_MOE_BACKEND"
_OLDEST_TRITON = (3, 6)
# Older ones put no fence between `cp.async` and the `tcgen05.mma` that reads its bytes (triton#10537).
_OLDEST_FOR_TCGEN05 = (3, 7, 1)


class Override(NamedTuple):
    """What the calls of the current thread must use, in place of the registry's own choice."""

    backend: str | None = None
    config: Config | None = None
    grid: int | None = None  # programs in the launch
    chunk: int | None = None  # most tokens that share the scratch
    backward: BackwardConfig | None = None
    timeline: Any = None  # receives the trace of each launch


OVERRIDE: ContextVar[Override] = ContextVar("fused_moe_override", default=Override())  # noqa: B039


def _variable_reader() -> Callable[[], object]:
    """Every call reads the variable. C's getenv takes a sixth of the time that `os.environ.get` does."""
    if os.name != "posix":
        return functools.partial(os.environ.get, BACKEND_VARIABLE)
    getenv = ctypes.PyDLL(None).getenv  # it keeps the GIL, so no thread writes to `os.environ` meanwhile
    getenv.restype = ctypes.c_char_p
    return functools.partial(getenv, BACKEND_VARIABLE.encode())


backend_variable = _variable_reader()


@contextmanager
def override(**fields: Any) -> Iterator[None]:
    """Set some fields of this thread's `Override`."""
    token = OVERRIDE.set(OVERRIDE.get()._replace(**fields))
    try:
        yield
    finally:
        OVERRIDE.reset(token)


def backend(name: str) -> AbstractContextManager[None]:
    """Force "triton" or "torch" for this thread's calls. A forced backend that cannot run raises."""
    require_choice("backend", name, BACKENDS)
    return override(backend=name)


@dataclass(frozen=True)
class Choice:
    """What runs a call."""

    backend: str
    declined: dict[str, str]  # backend -> why it does not run
    card: Card | None = None
    config: Config | None = None
    origin: str | None = None  # "heuristic", "override" or a table's path


def choose(
    shape: Shape, tokens: int, device: torch.device, invariant: bool = False, routed: int = 0
) -> Choice:
    """The backend and, for the kernel, the config. The arguments are as for `pick_config`."""
    forced = OVERRIDE.get().backend or os.environ.get(BACKEND_VARIABLE) or None
    if forced is not None:
        require_choice(BACKEND_VARIABLE, forced, BACKENDS)
    if forced == "torch":
        return Choice("torch", {"triton": "the torch backend is forced"})
    reason = _triton_declines(device, forced == "triton")
    if reason is None:
        card = INTERPRETER if interpreting() else card_of(device)
        return Choice("triton", {}, card, *pick_config(card, shape, tokens, invariant, routed))
    require(forced is None, f"the triton backend is forced, but cannot run: {reason}")
    if device.type != "cpu":
        _warn_once(f"fused_moe runs on its slow torch reference: {reason}")
    return Choice("torch", {"triton": reason})


def pick_config(
    card: Card, shape: Shape, tokens: int, invariant: bool = False, routed: int = 0
) -> tuple[Config, str]:
    """The config for a call, and where it came from. `routed` is as in `Spec`."""
    return resolve.choose(card, shape, tokens, invariant, routed, OVERRIDE.get().config)


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter."""
    import triton

    return triton.knobs.runtime.interpret


def card_of(device: torch.device) -> Card:
    """What configs need to know of a GPU."""
    return Card(*cuda.properties(device))


def _triton_declines(device: torch.device, forced: bool) -> str | None:
    on_gpu = cuda.index_of(device) is not None
    if not on_gpu and not (forced and device.type == "cpu"):
        return f"the tensors are on {device.type}, and the kernel needs a CUDA GPU"
    if on_gpu and (reason := cuda.unusable()):
        return reason
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if reason := _too_old(_OLDEST_TRITON):
        return reason
    if not on_gpu:
        return None if interpreting() else "the tensors are on cpu, and TRITON_INTERPRET=1 is not set"
    if interpreting():
        return "TRITON_INTERPRET=1 is set, and the interpreter takes cpu tensors only"
    if (card := card_of(device)).capability < 80:
        return f"the kernel needs sm_80 or later, and {card.name} is sm_{card.capability}"
    if 100 <= card.capability < 120 and (reason := _too_old(_OLDEST_FOR_TCGEN05)):
        return f"on sm_{card.capability} {reason}, whose tensor-core products can read unfinished copies"
    return None


def _too_old(oldest: tuple[int, ...]) -> str | None:
    import triton

    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:3])) >= oldest:
        return None
    return f"the kernel needs Triton {'.'.join(map(str, oldest))} or later, and this is {triton.__version__}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)

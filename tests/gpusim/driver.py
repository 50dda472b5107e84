"""A Triton driver whose launches run in the simulator, on CPU tensors. For Triton 3.6 to 3.8."""

import itertools
import math
import struct
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import make_tensordesc_arg

from . import native
from .cards import CARDS, Card
from .code import Code, Fault, Run

_indices = itertools.count()  # no two cards share one, so that no cache takes one for another
_data_ptr = torch.Tensor.data_ptr


class _Thread(threading.local):
    """What CUDA keeps for each thread."""

    has_context = False
    device: int | None = None


thread = _Thread()


class Gpu:
    """`with Gpu("h200") as gpu:` sends Triton's launches here. `gpu.runs` has a `Run` for each.

    `jitter_ns` delays warps at random, from `seed`, to bring out races; times then mean nothing.
    After `flop_budget`, wgmma and TMA loads are only timed, so the output is wrong and the run is quick.
    Other keywords replace fields of the card.
    """

    def __init__(
        self,
        card: str | Card = "h200",
        jitter_ns: float = 0,
        seed: int = 0,
        flop_budget: float = math.inf,
        **changes: Any,
    ) -> None:
        self.settings = {"jitter_ns": jitter_ns, "seed": seed, "flop_budget": flop_budget}
        self.cards: dict[int, Card] = {}
        self.first = self.plug_in(card, **changes)
        self.runs: list[Run] = []
        self.codes: dict[str, Code] = {}
        self.storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.utils, self.launcher_cls = self, Launcher

    def __enter__(self) -> "Gpu":
        if triton.knobs.runtime.interpret:
            raise RuntimeError("the simulator runs compiled kernels; unset TRITON_INTERPRET")
        self._undo = ExitStack()
        self._undo.enter_context(mock.patch.object(triton.runtime.driver, "_active", self))
        self._undo.enter_context(mock.patch.object(torch.Tensor, "data_ptr", lambda t: self._address(t)))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @property
    def card(self) -> Card:
        """The current thread's."""
        return self.cards[self.get_current_device()]

    def plug_in(self, card: str | Card, **changes: Any) -> int:
        """Add a card, and return its index. From now on, tensors count as lying on it."""
        self.home = next(_indices)
        self.cards[self.home] = replace(CARDS[card] if isinstance(card, str) else card, **changes)
        return self.home

    @contextmanager
    def selected(self, index: int) -> Iterator[None]:
        previous, thread.device = thread.device, index
        try:
            yield
        finally:
            thread.device = previous

    def _address(self, tensor: torch.Tensor) -> int:
        """A launch may get a tensor as a bare address, so note the storage behind each one that is taken."""
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
            storage = tensor.untyped_storage()
            self.storages[storage.data_ptr()] = weakref.ref(storage)
        return _data_ptr(tensor)

    def reachable(self, addresses: list[int]) -> numpy.ndarray:
        """The live storages that these point into, as sorted ranges that do not overlap."""
        ranges: list[list[int]] = []
        for begin, reference in sorted(self.storages.items()):
            storage = reference()
            end = begin if storage is None else begin + storage.nbytes()
            if not any(begin <= address < end for address in addresses):
                continue
            if ranges and begin < ranges[-1][1]:
                ranges[-1][1] = max(ranges[-1][1], end)
            else:
                ranges.append([begin, end])
        return numpy.array(ranges, "u8")

    # What Triton asks of a driver.

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.card.capability, 32)

    def get_current_device(self) -> int:
        return thread.device if thread.device in self.cards else self.first

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.cards[device].shared, "multiprocessor_count": self.cards[device].sms}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[object, ...]:
        """A function's handle is its device. There is no module, so that Triton never unloads one."""
        thread.has_context = True
        return None, device, 0, 0, 1024

    def fill_tma_descriptor(
        self,
        base: int,
        swizzle: int,
        element: int,
        _: int,
        box: list[int],
        shape: list[int],
        strides: list[int],
        nan: int,
    ) -> bytes:
        """With the rules of cuTensorMapEncodeTiled."""
        if not thread.has_context:
            raise Fault("a tensor map is encoded in a thread that has no context")
        span, row = swizzle and 16 << swizzle, box[-1] * element
        steps = [element * each for each in strides]
        aligned = all(each % 16 == 0 for each in (base, row, *steps[:-1]))
        near = all(0 <= step < 2**40 for step in steps[:-1])
        if not aligned or not near or max(box) > 256 or row > (span or row) or min(shape) < 1 or nan:
            raise Fault(f"an invalid tensor map: box {box}, shape {shape}, strides {strides}")
        axes = [each for values in (shape, box, steps) for each in [*reversed(values), 0, 0, 0, 0][:5]]
        return struct.pack(native.TENSOR_MAP, base, len(box), element, span, nan, *axes).ljust(128, b"\0")

    fill_tma_descriptor_tiled = fill_tma_descriptor  # its name from Triton 3.7 on


class Launcher:
    """Takes the calls of Triton's CudaLauncher."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self.gpu, self.kinds = triton.runtime.driver.active, list(_leaves(source.signature.values()))
        if metadata.hash not in self.gpu.codes:  # the first launcher is Triton's, which has the whole source
            self.gpu.codes[metadata.hash] = Code(source, metadata)
        self.code = self.gpu.codes[metadata.hash]

    def __call__(self, x: int, y: int, z: int, stream: int, function: int, *rest: Any) -> None:
        gpu = self.gpu
        values, addresses = self._parameters(rest[4:])  # after the metadata and the hooks
        thread.has_context = True
        if function != gpu.get_current_device():
            raise Fault(f"GPU {gpu.get_current_device()} is given a function that was loaded on {function}")
        gpu.runs.append(self.code.run(gpu.card, (x, y, z), values, gpu.reachable(addresses), **gpu.settings))

    def _parameters(self, arguments: Iterable[Any]) -> tuple[list[Any], list[int]]:
        """The kernel's parameters, and the addresses that they hold."""
        maps = iter(getattr(self.code.metadata, "tensordesc_meta", None) or ())
        values, addresses = [], []
        for kind, argument in zip(self.kinds, _leaves(arguments), strict=True):
            if kind.startswith("tensordesc"):
                addresses.append(argument.base.data_ptr())
                values += map(_plain, _expand(argument, next(maps, None)))
            elif kind == "fp32":
                values.append(struct.pack("f", argument))
            elif kind != "constexpr":
                values.append(_plain(argument))
                addresses += values[-1:] if kind.startswith("*") else ()
        return [*values, 0, 0], addresses  # the last are Triton's global and profile scratch


def _plain(value: Any) -> int | bytes:
    return value.data_ptr() if hasattr(value, "data_ptr") else value or 0


def _expand(descriptor: Any, metadata: Any) -> list[Any]:
    """Triton 3.8 has a third parameter, which it does not use."""
    return make_tensordesc_arg(*(descriptor, metadata, None)[: make_tensordesc_arg.__code__.co_argcount])


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple) else (value,)

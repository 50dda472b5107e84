"""Plans for the Triton backend: allocate a call's memory and launch the kernel, once."""

import functools
import itertools
import math
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_moe.checks import require
from fused_moe.config.config import Card, Config, bucket
from fused_moe.config.limits import register_limit
from fused_moe.config.resolve import adapt
from fused_moe.core.roles import HELD
from fused_moe.core.spec import Spec, Tensors, principal
from fused_moe.kernels import bundles, sync
from fused_moe.kernels.layer import moe_layer
from fused_moe.runtime import arguments, compat, cuda, registry, scratch, semaphores
from fused_moe.runtime.launcher import Launcher, flatten, launcher_of
from fused_moe.runtime.tickets import most_tickets

_MAX_BOUND = 1024


class _Bound(dict[object, tuple[Launcher, tuple[Any, ...]]]):
    """The addresses of a layer's parameters -> its launcher and its flat static arguments."""


# Plans with one `Compiled.key` share these, whatever their token counts.
_bound: WeakValueDictionary[tuple[object, ...], _Bound] = WeakValueDictionary()
compile_lock = threading.Lock()
_interpreter_lock = threading.Lock()  # the interpreter keeps its state in globals


class _Thread(threading.local):
    attached = False


_thread = _Thread()
_interpreter_semaphores = torch.zeros(sync.SEMAPHORE_WORDS, dtype=torch.int32, device="cpu")


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Triton launches on the thread's current device, not the tensors'."""
    with cuda.selected(index):
        if not _thread.attached:
            cuda.attach_thread(index)
            _thread.attached = True
        yield


def interpret(kernel: Any, grid: int, arguments: Callable[[Tensor], Sequence[Any]]) -> None:
    """Run a kernel in Triton's interpreter. `arguments` is given the semaphore buffer."""
    with _interpreter_lock, numpy.errstate(all="ignore"):
        try:
            kernel[(grid,)](*arguments(_interpreter_semaphores))
        except BaseException:
            _interpreter_semaphores.zero_()
            raise


def compile_kernel(
    kernel: Any, outline: tuple[Any, ...], config: Config, depth: float, fuses: bool = True
) -> Any:
    """Compile for the current device and these arguments.

    Each tile keeps the share `depth` of its stages. `fuses` allows fused multiply-adds.
    """
    return kernel.warmup(
        *(outline if depth == 1 else _shallower(outline, depth)),
        grid=(1,),
        num_warps=config.warps,
        maxnreg=register_limit(config),
        num_stages=1,  # each K loop names its own
        enable_fp_fusion=fuses,
        launch_pdl=config.pdl,
    )


def _shallower(value: Any, depth: float) -> Any:
    if isinstance(value, bundles.Tile):
        return value._replace(stages=tl.constexpr(max(1, math.ceil(value.stages.value * depth))))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_shallower(each, depth) for each in value)
    return value


def load_kernel(compile: Callable[[float], Any], outline: tuple[Any, ...], card: Card) -> Launcher:
    """Load the deepest kernel that fits the card onto the current device. `compile` is given a depth.

    Configs only estimate shared memory. Fewer stages need less, and change no result and no other argument.
    """
    with compile_lock:
        for depth in (1, 2 / 3, 1 / 3, 0):
            if (kernel := compile(depth)).metadata.shared <= card.shared:
                break
        return launcher_of(kernel, outline)


class Launch:
    """What calls of one layout, token count and config have in common."""

    def __init__(self, spec: Spec, tensors: Tensors, config: Config, card: Card) -> None:
        first, override = principal(tensors), registry.OVERRIDE.get()
        lead = tuple(first.shape[:-1])
        self.spec, self.names, self.device, self.tokens = spec, tuple(tensors), first.device, math.prod(lead)
        self.config = config = adapt(spec, tensors, self.tokens, card, config)[0]
        self.workspace = scratch.workspace(spec, config, self.tokens, override.chunk)
        self.setup = config, bucket(self.tokens), self.workspace.chunked
        self.tickets = most_tickets(spec, config, self.workspace)
        self.grid = override.grid or min(card.sms * config.programs, self.tickets)
        require(
            self.tickets + self.grid <= sync.TICKET_MASK.value,
            f"{self.tokens} tokens are too many for this layer",
        )
        self.timeline = override.timeline
        # A masked choice writes no activations, and only a capacity counts what it drops.
        unwritten = {"activations": spec.masked, "dropped": not spec.capacity}
        self.allocations = [
            (torch.zeros if unwritten.get(name) else torch.empty, size, dtype)
            for name, (size, dtype) in zip(spec.outputs, spec.output_types(lead), strict=True)
        ]
        places = {name: place for place, name in enumerate(spec.outputs)}
        if spec.options.norm is not None:
            places.setdefault("normed", places["y"])  # y is written only after "normed" was last read
        if self.timeline is not None:
            places["trace"] = len(self.allocations)
            self.allocations.append((torch.zeros, (self.tickets + self.grid, sync.RECORD.value), torch.int64))
        self.output_places = [places.get(name) for name in bundles.Outputs._fields]

    def allocate(self, device: torch.device) -> tuple[list[Tensor], Tensor]:
        """The outputs, and the scratch as bytes."""
        outputs = [make(size, dtype=dtype, device=device) for make, size, dtype in self.allocations]
        return outputs, torch.empty(self.workspace.size, dtype=torch.uint8, device=device)

    def operands(self, tensors: Tensors, outputs: list[Tensor], memory: Tensor) -> tuple[Any, ...]:
        """The kernel's first arguments, whose addresses change from call to call."""
        views = {
            name: memory[region.offset : region.offset + region.count * region.dtype.itemsize].view(
                region.dtype
            )
            for name, region in self.workspace.regions.items()
        }
        return (
            arguments.inputs(tensors),
            bundles.Outputs(*(None if place is None else outputs[place] for place in self.output_places)),
            bundles.Scratch(*map(views.get, bundles.Scratch._fields)),
        )

    def static(self, tensors: Tensors) -> tuple[Any, ...]:
        """The kernel's last arguments. They are made from nothing but what `Compiled.key` holds."""
        return arguments.static(self.spec, _held(tensors), *self.setup)

    def arguments(
        self, tensors: Tensors, outputs: list[Tensor], memory: Tensor, buffer: Tensor
    ) -> tuple[Any, ...]:
        """The kernel's arguments as tensors, the form that Triton compiles and interprets."""
        scalars = 0, self.tokens, self.workspace.chunk  # 0: other launches use the semaphore buffer too
        return *self.operands(tensors, outputs, memory), buffer, *scalars, *self.static(tensors)

    def outline(self, tensors: Tensors) -> tuple[Any, ...]:
        """The arguments, with no memory behind the outputs, the scratch and the semaphores."""
        meta = torch.device("meta")
        buffer = torch.empty(sync.SEMAPHORE_WORDS, dtype=torch.int32, device=meta)
        return self.arguments(tensors, *self.allocate(meta), buffer)

    def compile(self, tensors: Tensors, depth: float = 1) -> Any:
        """The kernel for the current device, from Triton's cache if it is there."""
        fuses = not self.spec.options.batch_invariant  # what is fused varies with the tiles
        return compile_kernel(moe_layer, self.outline(tensors), self.config, depth, fuses)

    def finish(self, outputs: list[Tensor]) -> list[Tensor]:
        """Hand any trace to its timeline, and return the other outputs."""
        if self.timeline is not None:
            self.timeline.add(outputs.pop())
        return outputs


class Interpreted(Launch):
    """Runs the kernel in Triton's interpreter."""

    def __call__(self, tensors: Sequence[Tensor], _: list[int]) -> list[Tensor]:
        named = dict(zip(self.names, tensors, strict=True))
        outputs, memory = self.allocate(self.device)
        memory.fill_(255)  # NaN or -1, so that a read of unwritten scratch shows
        interpret(moe_layer, self.grid, lambda buffer: self.arguments(named, outputs, memory, buffer))
        return self.finish(outputs)


class Compiled(Launch):
    """Launches with integer addresses, to skip Triton's argument binder and its query for each tensor."""

    def __init__(self, spec: Spec, tensors: Tensors, config: Config, card: Card) -> None:
        super().__init__(spec, tensors, config, card)
        self.card = card
        self.index: Any = cuda.index_of(self.device)
        views = zip(bundles.Inputs._fields, arguments.inputs(tensors), strict=True)
        self.inputs = [(self.names.index(name), flatten(view[1:])) for name, view in views if name in tensors]
        places = [place for place, name in enumerate(self.names) if name in HELD]
        self.pick_held: Any = operator.itemgetter(*places) if places else lambda _: ()
        self.counts = self.tokens, self.workspace.chunk
        self.written = [place for place in self.output_places if place is not None]
        regions = self.workspace.regions
        self.offsets = [regions[name].offset for name in bundles.Scratch._fields if name in regions]
        outputs, memory = self.allocate(torch.device("meta"))
        self.forms = [(tuple(each.shape), each.stride(), each.dtype) for each in (*outputs, memory)]
        self.zeroed = [place for place, (make, *_) in enumerate(self.allocations) if make is torch.zeros]
        held = [(name, each.shape, each.stride(), each.dtype) for name, each in _held(tensors).items()]
        operands = compat.specialization(self.operands(tensors, outputs, memory))
        self.key = (self.index, spec, *self.setup, *held, operands)
        self.bound = _bound.setdefault(self.key, _Bound())

    def __call__(self, tensors: Sequence[Tensor], addresses: list[int]) -> list[Tensor]:
        if cuda.current_device() != self.index or not _thread.attached:
            with on_device(self.index):
                return self(tensors, addresses)
        held = self.pick_held(addresses)
        (run, handles), static = self.bound.get(held) or self._bind(held, tensors)
        if compat.deterministic():  # that mode fills new memory with NaN, which the tuner relies on
            outputs, memory = self.allocate(self.device)
        else:
            outputs = [*itertools.starmap(cuda.empty_strided, self.forms)]
            memory = outputs.pop()
            for place in self.zeroed:
                outputs[place].zero_()
        base, stream = memory.data_ptr(), cuda.current_stream(self.index)
        values = [self.grid, 1, 1, stream, *handles]  # then what `self.arguments` gives, flattened
        for place, strides in self.inputs:
            values.append(addresses[place])
            values += strides
        for place in self.written:
            values.append(outputs[place].data_ptr())
        for offset in self.offsets:
            values.append(base + offset)
        values += semaphores.buffer_for(self.index, stream)
        values += self.counts
        values += static
        run(*values)
        return outputs if self.timeline is None else self.finish(outputs)

    def load(self, tensors: Tensors) -> Launcher:
        """Compile the kernel, and load it onto the current device."""
        return load_kernel(functools.partial(self.compile, tensors), self.outline(tensors), self.card)

    def kernel_key(self, tensors: Tensors) -> tuple[object, ...]:
        """Equal for two calls only if they run the same kernel on the same GPU."""
        return self.key, compat.specialization(self.static(tensors))

    def _bind(self, addresses: object, tensors: Sequence[Tensor]) -> tuple[Launcher, tuple[Any, ...]]:
        named = dict(zip(self.names, tensors, strict=True))
        launcher = self.load(named)
        if len(self.bound) >= _MAX_BOUND:
            self.bound.clear()
        self.bound[addresses] = found = launcher, flatten(self.static(named))
        return found


def _held(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name in HELD}


def compile_all(calls: list[tuple[Compiled, Tensors]]) -> None:
    """Compile in threads, since Triton's passes and ptxas release the GIL, then load each kernel.

    The GPUs take turns. Within one AsyncCompileMode, two of a kind would be given one loaded function.
    """
    for index in dict.fromkeys(launch.index for launch, _ in calls):
        here = [(launch, tensors) for launch, tensors in calls if launch.index == index]
        # The kernel's source asks which card the compiling thread has.
        pool = ThreadPoolExecutor(os.cpu_count(), initializer=cuda.attach_thread, initargs=(index,))
        with cuda.selected(index):
            with compile_lock, pool, triton.AsyncCompileMode(pool):
                for launch, tensors in here:
                    launch.compile(tensors)
            for launch, tensors in here:
                launch.load(tensors)


def plan(spec: Spec, tensors: Tensors, config: Config, card: Card) -> Interpreted | Compiled:
    """The plan for calls like this one."""
    return (Interpreted if registry.interpreting() else Compiled)(spec, tensors, config, card)

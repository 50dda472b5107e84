"""Runs the kernel's programs interleaved in Triton's interpreter, and checks every memory access.

Each program is a thread. One runs at a time, and a seeded, uneven draw picks the next at every atomic.
Vector clocks follow the PTX memory model: an access is ordered after another only through a barrier,
then a release, then an acquire. Within one program, a barrier alone is enough.

A value in the mailbox is written and polled with no fence. It orders one thing: its writer's earlier reads,
which it was computed from, are over. So each kind of access has a clock of its own.
"""

import contextlib
import random
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from fused_moe.runtime import launch

READ, WRITE, ATOMIC = range(3)
CONFLICTS = {READ: [WRITE, ATOMIC], WRITE: [READ, WRITE, ATOMIC], ATOMIC: [READ, WRITE]}
KERNELS = Path(launch.sync.__file__).parent
BUILDER = interpreter.interpreter_builder


class Fault(BaseException):
    """Not an Exception, which the interpreter would wrap."""


def leaves(value, name=""):
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for field, child in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from leaves(child, f"{name}.{field}")


def kernel_frames():
    frame = sys._getframe()
    while frame is not None:
        if KERNELS in Path(frame.f_code.co_filename).parents:
            yield frame
        frame = frame.f_back


def site(frame):
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class Buffer:
    def __init__(self, name, tensor, programs, writable, initialised):
        self.name, self.start, self.size = name, tensor.data_ptr(), tensor.element_size()
        count = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        self.end, self.initialised = self.start + count * self.size, initialised
        self.epochs = np.zeros((3, programs, count), np.int32) if writable else None  # of each last access


class Race:
    """Stands in for the kernel. `removed` names one wait, release or barrier to leave out."""

    def __init__(self, seed, resident=None, removed=None):
        self.random, self.resident, self.removed = random.Random(seed), resident, removed
        self.seen = set()  # every name that `removed` could take

    @contextlib.contextmanager
    def installed(self):
        self.kernel = launch.moe_layer
        with mock.patch.object(launch, "moe_layer", self):
            yield self

    def __getitem__(self, grid):
        return lambda *args: self.run(grid[0], args)

    def groups(self, args):
        """The tensors that the launch may touch: a name, some of them, and if they are writable and set."""
        inputs, outputs, scratch, slot, *_ = args
        groups = [
            ("output", outputs, True, False),
            ("scratch", scratch, True, False),
            ("slot", slot, True, True),
        ]
        return [*groups, ("input", (inputs, *args[7:]), False, True)]

    def run(self, programs, args):
        self.buffers = [
            Buffer(name, tensor, programs, *flags)
            for group, tree, *flags in self.groups(args)
            for name, tensor in leaves(tree, group)
        ]
        # [p, kind, q]: the epochs of q's accesses of that kind that p is ordered after
        self.clocks, self.posted = np.zeros((programs, 3, programs), np.int32), {}
        self.released, self.polls, self.blocked, self.fault = {}, {}, {}, None
        self.turns = [threading.Semaphore(0) for _ in range(programs)]
        self.speeds = [self.random.expovariate(1) ** 3 for _ in range(programs)]
        self.queue = self.random.sample(range(programs), programs)  # the first `resident` of these may run

        function = self.kernel.rewrite()
        hooks = {"create_masked_load": self.load, "create_masked_store": self.store}
        hooks |= {"create_atomic_rmw": self.atomic, "create_barrier": self.barrier}
        self.real = {name: getattr(BUILDER, name) for name in hooks}
        scope = interpreter._patch_lang(function)
        try:
            values = [interpreter._implicit_cvt(arg) for arg in args]
            BUILDER.set_grid_dim(programs, 1, 1)
            threads = [
                threading.Thread(target=self.program, args=(p, function, values)) for p in range(programs)
            ]
            with mock.patch.multiple(BUILDER, **hooks):
                for thread in threads:
                    thread.start()
                self.pass_turn()
                for thread in threads:
                    thread.join()
        finally:
            scope.restore()
        if self.fault is not None:
            raise self.fault

    def program(self, me, function, values):
        try:
            self.await_turn(me)
            with np.errstate(all="ignore"):
                function(*values)
            self.queue.remove(me)
            self.pass_turn()
        except BaseException as fault:
            self.fault = self.fault or fault
            for turn in self.turns:
                turn.release()

    def pass_turn(self):
        ready = [p for p in self.queue[: self.resident] if p not in self.blocked]
        if ready:
            self.turns[self.random.choices(ready, [self.speeds[p] for p in ready])[0]].release()
        elif self.queue:
            raise Fault("deadlock: every resident program is waiting")

    def await_turn(self, me):
        self.turns[me].acquire()
        if self.fault is not None:
            raise self.fault
        self.me = me
        BUILDER.set_grid_idx(me, 0, 0)

    def present(self, name):
        self.seen.add(name)
        return name != self.removed

    def access(self, kind, pointers, mask, releases=False):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(
            np.int64
        )
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        buffer = next((b for b in self.buffers if b.start <= low and high < b.end), None)
        if buffer is None or (buffer.epochs is None and kind != READ):
            self.fail("an access outside the tensors that it may touch")
        if buffer.epochs is None:
            return
        places = (addresses - buffer.start) // buffer.size
        epochs = buffer.epochs[:, :, places]
        if kind != WRITE and not buffer.initialised and not epochs[WRITE].any(0).all():
            self.fail(f"a read of unwritten {buffer.name}")
        if (epochs[CONFLICTS[kind]] > self.clocks[self.me, CONFLICTS[kind], :, None]).any():
            self.fail(f"a race on {buffer.name}")
        # A release is itself ordered before whatever acquires it.
        buffer.epochs[kind, self.me, places] = self.clocks[self.me, kind, self.me] + (not releases)

    def fail(self, what):
        raise Fault(f"{what}, at {' < '.join(map(site, kernel_frames()))}")

    def load(self, pointers, mask, *args, **kwargs):
        if next(kernel_frames()).f_code.co_name == "collect":
            return self.collect(pointers, mask, *args, **kwargs)
        self.access(READ, pointers, mask)
        return self.real["create_masked_load"](pointers, mask, *args, **kwargs)

    def collect(self, pointers, mask, *args, **kwargs):
        """Sleeps until all is posted. Without the wait, it takes whatever is there."""
        me, frames = self.me, kernel_frames()
        next(frames)
        wanted, waits = (
            set(pointers.data[mask.data.astype(bool)].tolist()),
            self.present(f"wait {site(next(frames))}"),
        )
        if not waits and not wanted <= self.posted.keys():
            self.fail("a read of the mailbox before its value was posted")
        if not wanted <= self.posted.keys():
            self.blocked[me] = min(wanted - self.posted.keys())
        values = self.real["create_masked_load"](pointers, mask, *args, **kwargs)
        for address in wanted & self.posted.keys():
            self.clocks[me, READ] = np.maximum(self.clocks[me, READ], self.posted[address])
        self.pass_turn()
        self.await_turn(me)
        self.access(ATOMIC, pointers, mask)
        return values

    def post(self, pointers, mask):
        reads = self.clocks[self.me, READ].copy()
        reads[self.me] += 1
        for address in pointers.data[mask.data.astype(bool)].tolist():
            if address in self.posted:
                self.fail("a second value in one place of the mailbox")
            self.posted[address] = reads
        self.blocked = {p: watched for p, watched in self.blocked.items() if watched not in self.posted}

    def store(self, pointers, value, mask, *args, **kwargs):
        self.access(WRITE, pointers, mask)
        return self.real["create_masked_store"](pointers, value, mask, *args, **kwargs)

    def barrier(self):
        if self.present(f"barrier {site(next(kernel_frames()))}"):
            self.clocks[self.me, :, self.me] += 1

    def atomic(self, operation, pointers, value, mask, semantic, scope):
        me, address, frames = self.me, int(pointers.data.flat[0]), kernel_frames()
        frame = next(frames)
        if semantic.name == "ACQUIRE":
            if not self.present(f"wait {site(next(frames))}"):
                return interpreter.TensorHandle(np.full_like(value.data, 2**30), value.dtype)
            if self.polls.get(me) is frame:  # a second poll: sleep until the counter moves
                self.blocked[me] = address
            self.polls[me] = frame
        self.pass_turn()
        self.await_turn(me)

        self.access(ATOMIC, pointers, mask, semantic.name == "RELEASE")
        if semantic.name == "ACQUIRE":
            self.clocks[me] = np.maximum(self.clocks[me], self.released.get(address, 0))
        else:
            self.blocked = {p: watched for p, watched in self.blocked.items() if watched != address}
        if frame.f_code.co_name == "post":
            self.post(pointers, mask)
        if semantic.name == "RELEASE":
            work, phase = frame.f_locals["work"].__name__, frame.f_locals["phase"].value
            if self.present(f"release {work} {phase}"):
                self.released[address] = np.maximum(self.clocks[me], self.released.get(address, 0))
        return self.real["create_atomic_rmw"](operation, pointers, value, mask, semantic, scope)

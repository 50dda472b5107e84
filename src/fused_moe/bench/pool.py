"""Processes that may crash or hang, and cost only the job that they were running."""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

# A fork of a server that has imported torch starts in milliseconds, and holds no CUDA state.
_CONTEXT = multiprocessing.get_context("forkserver")
PATIENCE = 300  # seconds that a job may take outside `watched`

_to_parent: ContextVar[connection.Connection] = ContextVar("pipe")


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a job that raised, crashed or hung."""

    reason: str


@dataclass(frozen=True)
class _Allowance:
    """A job's message to the parent: how long it may take from now on."""

    seconds: float


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    """Within a job: it counts as hung unless this block ends in time."""
    _to_parent.get().send(_Allowance(seconds))
    yield
    _to_parent.get().send(_Allowance(PATIENCE))


class _Worker:
    """Runs one job at a time. A failure ends its process, because a CUDA fault poisons all later calls."""

    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self.label: Any = None  # names the job in flight; None when idle
        self.deadline = 0.0
        self._process: BaseProcess | None = None

    def is_alive(self) -> bool:
        return self._process is not None and self._process.is_alive()

    def submit(self, label: Any, function: Callable[..., Any], arguments: tuple) -> None:
        if not self.is_alive():
            self.stop()
            _CONTEXT.set_forkserver_preload(["fused_moe.bench.workload", "triton"])
            self.pipe, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, self._niceness), daemon=True)
            process.start()
            self._process = process
            theirs.close()
        self.pipe.send((function, arguments))
        self.label = label
        self._allow(PATIENCE)

    def poll(self) -> tuple[Any, Any] | None:
        """The label and the result or `Failure` of a job that has ended."""
        try:
            if not self.pipe.poll():
                if time.monotonic() < self.deadline:
                    return None
                result: Any = Failure(f"hung for {self._seconds:g} s")
            elif isinstance(result := self.pipe.recv(), _Allowance):
                self._allow(result.seconds)
                return None
        except (EOFError, OSError):
            result = Failure(f"crashed with exit code {self._exit_code()}")
        label, self.label = self.label, None
        if isinstance(result, Failure):
            self.stop()
        return label, result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._exit_code()  # its GPU memory is free only once it has gone
            self.pipe.close()
        self._process = self.label = None

    def _allow(self, seconds: float) -> None:
        self._seconds, self.deadline = seconds, time.monotonic() + seconds

    def _exit_code(self) -> int | None:
        assert self._process is not None
        self._process.join(30)
        return self._process.exitcode


class Pool(AbstractContextManager["Pool"]):
    """Up to `size` processes, which start as jobs need them and end with the `with` block."""

    def __init__(self, size: int, niceness: int = 0) -> None:
        self._workers = [_Worker(niceness) for _ in range(size)]

    def __len__(self) -> int:
        return len(self._workers)

    def __exit__(self, *_: object) -> None:
        self.stop()

    def running(self) -> list[Any]:
        """The labels of the jobs in flight."""
        return [worker.label for worker in self._workers if worker.label is not None]

    def has_room(self) -> bool:
        """Whether `submit` may be called."""
        return len(self.running()) < len(self)

    def is_fresh(self) -> bool:
        """Whether the next job starts a new process, which holds nothing from earlier jobs."""
        return not any(worker.is_alive() for worker in self._workers)

    def submit(self, label: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """Start a job. `wait` gives back its label, which may be anything but None."""
        next(worker for worker in self._workers if worker.label is None).submit(label, function, arguments)

    def wait(self, seconds: float = math.inf) -> list[tuple[Any, Any]]:
        """The label, and the result or `Failure`, of each job that has ended. It waits `seconds` for one."""
        busy = [worker for worker in self._workers if worker.label is not None]
        end = time.monotonic() + seconds
        while busy:
            until = min(end, *(worker.deadline for worker in busy))
            connection.wait([worker.pipe for worker in busy], min(max(until - time.monotonic(), 0), PATIENCE))
            ended = [result for worker in busy if (result := worker.poll()) is not None]
            if ended or time.monotonic() >= end:
                return ended
        return []

    def map(self, jobs: Mapping[Any, tuple]) -> Iterator[tuple[Any, Any]]:
        """Run each job, a function and its arguments, and yield what `wait` gives as they end."""
        queue = list(jobs)
        while queue or self.running():
            while queue and self.has_room():
                self.submit(queue[0], *jobs[queue.pop(0)])
            yield from self.wait()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result or `Failure` of one job, in a pool that runs no other."""
        return dict(self.map({0: (function, *arguments)}))[0]

    def stop(self) -> None:
        """End every process, and with it any job in flight. A later job starts a new one."""
        for worker in self._workers:
            worker.stop()


def _serve(pipe: connection.Connection, niceness: int) -> None:
    os.nice(niceness)
    torch.set_num_threads(1)  # every core is taken, so more threads would only wait for each other
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_follow_parent, daemon=True).start()
    _to_parent.set(pipe)
    try:
        while True:
            function, arguments = pipe.recv()
            try:
                result = function(*arguments)
            except Exception as error:
                result = Failure(_one_line(error))
            pipe.send(result)
    except (EOFError, OSError):
        pass


def _follow_parent() -> None:
    """A hung kernel must not hold the GPU after the tuner is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _one_line(error: BaseException) -> str:
    while error.__cause__ is not None:  # Triton wraps the cause once for each enclosing function
        error = error.__cause__
    message = str(getattr(error, "error_message", None) or error).strip()
    return f"{type(error).__name__}: {' '.join(message.split())}"[:200]

"""Processes that may crash or hang, and cost only the job that they were running."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

# A fork of a server that has imported torch starts in milliseconds, and holds no CUDA state.
_CONTEXT = multiprocessing.get_context("forkserver")
_PATIENCE = 300  # seconds that a job may take outside `watched`


class Failure(NamedTuple):
    """Stands for the result of a job that raised, crashed or hung."""

    reason: str


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    """Within a job: it counts as hung unless this block ends in time.

    The alarm has no handler, so the system ends the process, even in a CUDA call that never returns.
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    before, _ = signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e6))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, before)


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: connection.Connection

    def stop(self) -> None:
        self.process.kill()
        self.process.join(30)  # its GPU memory is free only once it has gone
        self.pipe.close()


class Pool(AbstractContextManager["Pool"]):
    """Up to `size` processes, which start as jobs need them and end with the `with` block.

    A job that fails ends its process, because after a CUDA fault every later call would fail too.
    """

    def __init__(self, size: int, niceness: int = 0) -> None:
        self.size, self._niceness = size, niceness
        self.idle: list[_Worker] = []
        self.running: dict[Any, _Worker] = {}  # by the job's label

    def __exit__(self, *_: object) -> None:
        self.stop()

    def has_room(self) -> bool:
        """Whether another job may start."""
        return len(self.running) < self.size

    def submit(self, label: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """Start a job."""
        self.idle = [worker for worker in self.idle if worker.process.is_alive()]
        self.running[label] = worker = self.idle.pop() if self.idle else self._start()
        with suppress(OSError):  # `wait` reports a process that has died
            worker.pipe.send((function, arguments))

    def wait(self, seconds: float | None = None) -> dict[Any, Any]:
        """By label, the result or `Failure` of each job that has ended. It waits `seconds` for the first."""
        labels = {worker.pipe: label for label, worker in self.running.items()}
        ready = connection.wait(list(labels), seconds) if labels else []
        return {
            label: self._collect(self.running.pop(label)) for pipe, label in labels.items() if pipe in ready
        }

    def map(self, jobs: Mapping[Any, tuple]) -> Iterator[tuple[Any, Any]]:
        """Run each job, a function and its arguments. Yield its label and its result as it ends."""
        queue = list(jobs)
        while queue or self.running:
            while queue and self.has_room():
                self.submit(queue[0], *jobs[queue.pop(0)])
            yield from self.wait().items()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result or `Failure` of one job, in a pool that runs no other."""
        self.submit(None, function, *arguments)
        return self.wait()[None]

    def stop(self) -> None:
        """End every process, and with it any job in flight."""
        for worker in (*self.idle, *self.running.values()):
            worker.stop()
        self.idle, self.running = [], {}

    def _start(self) -> _Worker:
        _CONTEXT.set_forkserver_preload(["fused_moe.bench.workload", "triton"])
        ours, theirs = _CONTEXT.Pipe()
        with theirs:
            process = _CONTEXT.Process(target=_serve, args=(theirs, self._niceness), daemon=True)
            process.start()
        return _Worker(process, ours)

    def _collect(self, worker: _Worker) -> Any:
        try:
            result = worker.pipe.recv()
        except (EOFError, OSError):
            worker.process.join(30)
            code = worker.process.exitcode
            result = Failure("hung" if code == -signal.SIGALRM else f"crashed with exit code {code}")
        if isinstance(result, Failure):
            worker.stop()
        else:
            self.idle.append(worker)
        return result


def _serve(pipe: connection.Connection, niceness: int) -> None:
    os.nice(niceness)
    torch.set_num_threads(1)  # every core is taken, so more threads would only wait for each other
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    os.set_inheritable(pipe.fileno(), False)  # a compiler that outlived this process would keep the pipe open
    threading.Thread(target=_follow_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            function, arguments = pipe.recv()
            try:
                with watched(_PATIENCE):
                    result = function(*arguments)
            except Exception as error:
                result = Failure(_one_line(error))
            pipe.send(result)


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

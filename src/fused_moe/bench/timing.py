"""Times a round of calls, and reports microseconds for one call."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

Calls = Sequence[Callable[[], Any]]

_MIN_ROUNDS, _MAX_ROUNDS = 3, 200


@dataclass(frozen=True)
class Timing:
    """The time of one call, over several rounds."""

    median: float  # µs for one call
    spread: float  # µs between the quartiles of the rounds
    rounds: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        """From the µs of each round."""
        if len(samples) == 1:
            return cls(samples[0], 0.0, 1)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, high - low, len(samples))


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """As `torch.cuda.graph`."""
    # A capture that fails leaves its own stream current; the outer context restores ours.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        yield


class Graph:
    """The calls as one CUDA graph. `outputs` holds what the latest replay gave."""

    def __init__(self, calls: Calls) -> None:
        calls[0]()  # compiling and loading cannot be captured
        self._graph = torch.cuda.CUDAGraph()
        with capturing(self._graph):
            self.outputs = [call() for call in calls]
        self.replay()

    def replay(self) -> None:
        """Queue the calls once more."""
        self._graph.replay()

    def time(self, seconds: float = 0.05, give_up: float = math.inf) -> Timing:
        """Replay for about `seconds`; only once if that takes more than `give_up` µs a call."""
        return _sample(self._replays, len(self.outputs), seconds, give_up)

    def _replays(self, rounds: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
        # One more replay than is timed keeps the GPU busy while the host queues the next.
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        return [events[i].elapsed_time(events[i + 1]) / 1e3 for i in range(rounds)]


def eager(calls: Calls, device: torch.device, seconds: float = 0.05, give_up: float = math.inf) -> Timing:
    """Call from Python, by the host's clock. On a GPU the slower of host and device sets the time."""

    def wait() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def one_round() -> float:
        start = wait()
        for call in calls:
            call()
        return wait() - start

    calls[-1]()
    return _sample(lambda rounds: [one_round() for _ in range(rounds)], len(calls), seconds, give_up)


def measure(calls: Calls, device: torch.device, seconds: float = 0.05, give_up: float = math.inf) -> Timing:
    """The time to compare by: graph replay on a GPU, and the host's clock elsewhere."""
    if device.type == "cuda":
        return Graph(calls).time(seconds, give_up)
    return eager(calls, device, seconds, give_up)


def _sample(run: Callable[[int], list[float]], calls: int, seconds: float, give_up: float) -> Timing:
    """`run(n)` gives the seconds of n rounds. A first round sets how many more there is time for."""
    samples = run(1)
    if samples[0] * 1e6 / calls <= give_up:
        samples = run(min(max(int(seconds / samples[0]), _MIN_ROUNDS), _MAX_ROUNDS))
    return Timing.of([sample * 1e6 / calls for sample in samples])

"""What the worker processes run: compile a config, check its output, and time it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from fused_moe.bench import routes, timing
from fused_moe.bench.pool import watched
from fused_moe.bench.workload import Batch, Layer, Workload
from fused_moe.config.config import BUCKETS, Card, Config
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry

if TYPE_CHECKING:
    from fused_moe.runtime.offline import Resources

ROUNDS = 9  # timings of each config in a final
SECONDS = 0.01  # of replays in one timing

# Gives the µs of one call. It stops after one replay if that takes more µs than its argument.
Timer = Callable[[float], float]


@dataclass(frozen=True)
class Harness:
    """The jobs of one shape. It travels to the workers, so it holds no tensors."""

    card: Card
    shape: Shape
    device: torch.device
    timeout: float  # seconds after which a kernel counts as hung
    forces: ClassVar[str] = "config"  # the field of `registry.Override` that takes the configs

    def build(self, config: Config, tokens: int) -> "Resources | None":
        """Compile into Triton's disk cache, where the timing process finds it. The interpreter needs none."""
        return self._compile(config, tokens) if self.device.type == "cuda" else None

    def _compile(self, config: Config, tokens: int) -> "Resources":
        from fused_moe.runtime import offline

        # A large layer takes its longest calls in chunks of tokens, with another kernel than shorter calls.
        if not config.few:
            offline.build(self.card, self.shape, config, BUCKETS[5])
        return offline.build(self.card, self.shape, config, tokens)

    def prepare(self) -> None:
        """Allocate the layers. If this fails, no config is to blame."""
        _workload(self.shape, self.device)

    def time(self, tokens: int, config: Config, give_up: float) -> float:
        """The µs of one call, after a check of its output."""
        return self.timer(tokens, config)(give_up)

    def final(self, tokens: int, configs: Sequence[Config]) -> list[list[float]]:
        """`ROUNDS` times for each config. They take turns, so that a drifting clock favours none."""
        for config in configs:
            self.check(tokens // 2 + 1, config)  # the bucket's shortest call, which fills no tile
        timers = [self.timer(tokens, config) for config in configs]
        times: list[list[float]] = [[] for _ in configs]
        turns = list(zip(timers, times, strict=True))
        for _ in range(ROUNDS):
            for timer, samples in turns:
                samples.append(timer(math.inf))
            turns.reverse()
        return times

    def check(self, tokens: int, config: Config) -> None:
        """Raise `WrongOutput` unless the config computes the layer."""
        batch = _batch(self.shape, self.device, tokens)
        calls = batch.calls(self.layers(config))[:2]
        if self.device.type == "cuda":
            self.load(config, batch.inputs[0])
        with self._running(config), poisoned_allocations():
            outputs = [call() for call in calls]
        batch.judge(outputs)

    def timer(self, tokens: int, config: Config) -> Timer:
        """A timer for a config whose output is right."""
        self.check(tokens, config)
        calls, graph = self._timed_calls(tokens, config), None
        if self.device.type == "cuda":
            with self._running(config):
                graph = timing.Graph(calls)
            self._check_replay(tokens, graph)

        def timer(give_up: float) -> float:  # it holds the calls, and so keeps alive what the graph reads
            with self._running(config):
                if graph is None:  # the interpreter is slow, and its times mean nothing, so one call will do
                    return timing.eager(calls[:1], self.device, give_up=0).median
                return graph.time(SECONDS, give_up).median

        return timer

    def _timed_calls(self, tokens: int, config: Config) -> timing.Calls:
        return _batch(self.shape, self.device, tokens).calls(self.layers(config))

    def _check_replay(self, tokens: int, graph: timing.Graph) -> None:
        """Launches that follow each other closely can fail where one does not."""
        _batch(self.shape, self.device, tokens).judge(graph.outputs)

    def layers(self, config: Config) -> Sequence[Layer]:
        """The copies of the layer that the calls rotate through."""
        return _workload(self.shape, self.device).layers

    def load(self, config: Config, x: torch.Tensor) -> None:
        """Fetch the kernel before the timeout starts, or a miss in the disk cache would count as a hang."""
        from fused_moe.runtime.launch import Launch

        layer = _workload(self.shape, self.device).layers[0]
        tensors = {"x": x, **layer.tensors}
        Launch(layer.spec, tensors, config, self.card).compile(tensors)

    @contextmanager
    def _running(self, config: Config) -> Iterator[None]:
        forced = {"backend": "triton", self.forces: config}
        with watched(self.timeout), registry.override(**forced), torch.no_grad():
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill each `torch.empty` with NaN, or a kernel could pass on what the last one left in its scratch."""
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


@functools.cache
def _workload(shape: Shape, device: torch.device) -> Workload:
    return Workload(shape, device)


@functools.cache
def _batch(shape: Shape, device: torch.device, tokens: int) -> Batch:
    """Calls that alternate between skewed and uniform routes, so that a winner is good at both."""
    steerable = shape.experts <= shape.hidden
    kinds = itertools.cycle((routes.skewed, routes.uniform))
    routing = (lambda *arguments: next(kinds)(*arguments)) if steerable else routes.uniform
    return _workload(shape, device).batch(tokens, routing, most=16)

"""Checks and times every contender on the same weights and inputs."""

import functools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import PurePath

import torch

from fused_moe.bench import adapters, costs, floor, timing
from fused_moe.bench.peers import OURS, Contender, Setting
from fused_moe.bench.precompile import Candidate, precompile
from fused_moe.bench.results import Case, Result
from fused_moe.bench.routes import Routing
from fused_moe.bench.weights import weight_bytes
from fused_moe.bench.workload import MAX_LAYERS, Batch, Layer, Workload
from fused_moe.checks import require
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry

_TRIAL_SECONDS, _FINAL_SECONDS = 0.01, 0.1


def reason(error: BaseException) -> str:
    """An error on one line."""
    text = str(error).strip().partition("\n")[0]
    return text if type(error) is ValueError else f"{type(error).__name__}: {text}"[:300]


def _optional(count: Callable[[costs.Call], int], call: costs.Call) -> int | None:
    """`count(call)`, or None and a warning if that fails, so that the timings are not lost."""
    try:
        return count(call)
    except Exception as error:
        warnings.warn(f"cannot count {count.__name__}: {reason(error)}", stacklevel=1)
        return None


@dataclass
class Benchmark:
    """One shape's cases."""

    label: str
    shape: Shape
    tokens: Sequence[int]
    routings: Mapping[str, Routing]
    peers: Sequence[Contender]
    limit: int  # shipped configs to try for each peer
    device: torch.device
    lora: tuple[int, int] | None = None  # the rank and the slots of adapters to time too

    def cases(self) -> Iterator[Case]:
        """A case for each routing and token count, as soon as it is timed."""
        settings, absent = self._runnable()
        workload = Workload(self.shape, self.device, min(self.tokens), 1 if self.interpreted else MAX_LAYERS)

        @functools.cache
        def layers(who: Contender) -> list[Layer]:
            return [who.build(weights, self.shape) for weights in workload.weights]

        adapted = (
            [adapters.with_adapters(layer, *self.lora) for layer in workload.layers] if self.lora else []
        )
        for name, routing in self.routings.items():
            for tokens in self.tokens:
                batch = workload.batch(tokens, routing, 1 if self.interpreted else MAX_LAYERS)
                case = self._blank(name, tokens, batch, workload.is_cold(batch))
                finalists = {}
                for who in (OURS, *self.peers):
                    with self._catching(who.name, case):
                        require(settings[who.name, tokens], absent.get((who.name, tokens), ""))
                        finalists[who] = self._best(who, settings[who.name, tokens], batch, layers(who))
                # Timed afresh and in a row, so that neither a lucky trial nor a cooler chip favours anyone.
                for who, (setting, tried) in finalists.items():
                    with self._catching(who.name, case), who.using(setting):
                        case.results[who.name] = self._measure(who, setting, tried, batch, layers(who), case)
                if self.lora and case.ours:
                    with self._catching(adapters.LORA, case):
                        failure = absent.get((adapters.LORA, tokens), "")
                        require(not failure, failure)
                        case.lora = adapters.measure(workload.layers, adapted, *self.lora, batch)
                yield case

    @property
    def interpreted(self) -> bool:
        """Whether the kernel runs in Triton's interpreter."""
        return registry.choose(self.shape, 1, self.device).card is registry.INTERPRETER

    def _runnable(self) -> tuple[dict[tuple[str, int], list[Setting]], dict[tuple[str, int], str]]:
        """By contender and token count: the settings that can run, and why the first of the others cannot."""
        settings: dict[tuple[str, int], list[Setting]] = {}
        absent, entries = {}, []
        kernel = registry.choose(self.shape, 1, self.device).backend == "triton"
        for who in (OURS, *self.peers):
            for tokens in self.tokens:
                settings[who.name, tokens] = []
                try:
                    who.admit(self.shape, tokens, self.device)
                    candidates = who.settings(self.shape, tokens, self.limit)
                except Exception as error:
                    absent[who.name, tokens] = reason(error)
                    continue
                if kernel if who is OURS else who.compiles:
                    entries += [Candidate(who.name, tokens, setting) for setting in candidates]
                else:
                    settings[who.name, tokens] = candidates
        if kernel and self.lora:
            setting = dict(zip(("rank", "slots"), self.lora, strict=True))
            entries = [*(Candidate(adapters.LORA, tokens, setting) for tokens in self.tokens), *entries]
        failures = precompile(self.shape, entries, self.device)
        for place, (name, tokens, setting) in enumerate(entries):
            if place in failures:
                absent.setdefault((name, tokens), failures[place])
            else:
                settings.setdefault((name, tokens), []).append(setting)
        return settings, absent

    def _blank(self, routing: str, tokens: int, batch: Batch, cold: bool) -> Case:
        shape, loads = self.shape, [ids.flatten().bincount() for ids in batch.ids]
        nbytes = weight_bytes(shape, statistics.mean(int(load.count_nonzero()) for load in loads))
        flops = floor.flops(shape, tokens)
        choice = registry.choose(shape, tokens, self.device)
        return Case(
            self.label,
            shape,
            routing,
            tokens,
            nbytes,
            flops,
            floor=floor.ceilings(self.device, floor.operands(shape)).floor(nbytes, flops),
            cold=cold,
            busiest=statistics.mean(int(load.max()) for load in loads)
            * shape.experts
            / (tokens * shape.top_k),
            backend="triton interpreter" if self.interpreted else choice.backend,
            config=asdict(choice.config) if choice.config else None,
            origin=choice.origin and PurePath(choice.origin).name,
        )

    @torch.no_grad()
    def _best(
        self, who: Contender, settings: list[Setting], batch: Batch, layers: list[Layer]
    ) -> tuple[Setting, int]:
        """The fastest setting in a short trial, and how many were right."""
        times: dict[int, float] = {}
        for place, setting in enumerate(settings if len(settings) > 1 else []):
            with self._catching(who.name), who.using(setting):
                batch.check(layers, who.coarse)
                give_up = 1.2 * min(times.values(), default=math.inf)
                times[place] = timing.measure(
                    batch.calls(layers), self.device, _TRIAL_SECONDS, give_up
                ).median
        return settings[min(times, key=times.__getitem__, default=0)], max(len(times), 1)

    @torch.no_grad()
    def _measure(
        self, who: Contender, setting: Setting, tried: int, batch: Batch, layers: list[Layer], case: Case
    ) -> Result:
        calls, error = batch.calls(layers), batch.check(layers, who.coarse)
        # One round is enough for a contender that is far behind.
        give_up = 0 if self.interpreted else 10 * min(case.times("eager").values(), default=math.inf)
        eager = timing.eager(calls, self.device, _FINAL_SECONDS, give_up)
        result = Result(setting, tried, error, eager)
        if self.device.type == "cuda":
            result.scratch = _optional(costs.scratch, calls[0])
            if not costs.reads_back(calls[0]):
                graph = timing.Graph(calls)
                batch.judge(graph.outputs, who.coarse)
                result.graph = graph.time(_FINAL_SECONDS)
                batch.judge(graph.outputs, who.coarse)  # the timed replays, too, must have been right
                result.launches = _optional(costs.launches, calls[0])
        return result

    @contextmanager
    def _catching(self, name: str, case: Case | None = None) -> Iterator[None]:
        """Note a contender's failure in `case`, and go on with the others."""
        try:
            yield
        except Exception as error:
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # raises again after a CUDA fault, when nothing else can run
            if case is not None:
                case.absent[name] = reason(error)

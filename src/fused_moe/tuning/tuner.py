"""Runs a search: many processes compile, while one checks and times."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fused_moe.config import Config
from fused_moe.tuning import workers
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.rig import Rig
from fused_moe.tuning.search import Kernel, Search, Trial, clearly_faster, kernel_for
from fused_moe.tuning.workers import Failure, Worker

if TYPE_CHECKING:
    from fused_moe.compiled import Resources

# Shares of the budget. New moves stop first, which leaves time to combine the wins, then to confirm them.
_EXPLORE, _SEARCH = 0.75, 0.85
_GIVE_UP = 1.15  # a config this much slower than the leader is replayed only once
_BACKLOG = 32  # no more compiles start while this many timings wait
_SMALL_SPILL = 32  # bytes; a few spilled words need not lie in a hot loop, so the clock judges those
_PREPARE = "prepare"


@dataclass(frozen=True)
class Verdict:
    config: Config
    us: float
    default_us: float | None  # None if the default failed


class Tuner(ExitStack):
    """Its processes end with the `with` block."""

    def __init__(self, rig: Rig, search: Search, journal: Journal, jobs: int) -> None:
        super().__init__()
        self.rig, self.search, self.journal = rig, search, journal
        self.built: dict[Kernel, Resources | None] = {}
        self._defaults = [search.default_kernel(tokens) for tokens in search.defaults]
        self._deadline = math.inf
        self._timer, self._compilers = Worker(), [Worker() for _ in range(jobs)]
        for worker in (self._timer, *self._compilers):
            self.callback(worker.stop)

    def run(self, budget: float, progress: Callable[[float], None]) -> bool:
        """Search for part of `budget` seconds, and say whether nothing is left to try."""
        start = time.monotonic()
        self._deadline = start + budget
        try:
            while (spent := (time.monotonic() - start) / budget) < _SEARCH:
                explore = spent < _EXPLORE
                self._start_timing()
                self._start_compiles(explore)
                if any(worker.label is not None for worker in (self._timer, *self._compilers)):
                    self._collect()
                elif not self.search.pending():
                    return explore or not self.search.propose()
                progress(spent)
            return False
        finally:
            for worker in self._compilers:
                worker.stop()

    def verdicts(self, buckets: Sequence[int]) -> dict[int, Verdict | None]:
        """What each bucket should use, or None where no config works."""
        while self._timer.label is not None:
            self._collect()
        verdicts: dict[int, Verdict | None] = {}
        while buckets:
            verdicts |= {tokens: self._decide(tokens) for tokens in buckets}
            # One bucket's winner may have failed since, in another's final.
            buckets = [
                tokens
                for tokens, verdict in verdicts.items()
                if verdict is not None and kernel_for(verdict.config, tokens) in self.search.failures
            ]
        return verdicts

    def _decide(self, tokens: int) -> Verdict | None:
        """The default, unless a finalist clearly beats it in a fresh race."""
        default, baseline = self.search.defaults[tokens], self.search.default_kernel(tokens)
        raced = set()
        while finalists := [config for config in self.search.finalists(tokens) if config not in raced]:
            raced.add(challenger := finalists[0])
            rivals = [] if baseline in self.search.failures else [default]
            times = self._final(tokens, [challenger, *rivals])
            if isinstance(times, Failure):
                # Either of the two may be at fault, and the default alone shows which.
                alone = self._final(tokens, rivals) if rivals else None
                if isinstance(alone, Failure):
                    self._fail(baseline, alone.reason)
                    raced.clear()
                else:
                    self._fail(kernel_for(challenger, tokens), times.reason)
            elif not rivals:
                return Verdict(challenger, statistics.median(times[0]), None)
            elif clearly_faster(*times):
                return Verdict(challenger, statistics.median(times[0]), statistics.median(times[1]))
            elif time.monotonic() > self._deadline:
                break
        us = self.search.times(tokens).get(default)
        return None if us is None else Verdict(default, us, us)

    def _start_compiles(self, explore: bool) -> None:
        idle = [worker for worker in self._compilers if worker.label is None]
        while idle:
            pending = [trial.kernel for trial in self.search.pending()]
            done = (
                {worker.label for worker in self._compilers} | self.built.keys() | self.search.failures.keys()
            )
            # The defaults are built even when their times are known: they set the limit on spills.
            if kernel := next((kernel for kernel in (*self._defaults, *pending) if kernel not in done), None):
                idle.pop().submit(kernel, self.rig.build, *kernel)
            elif sum(kernel in self.built for kernel in pending) >= _BACKLOG or not self.search.propose(
                explore
            ):
                return

    def _start_timing(self) -> None:
        if self._timer.label is None and self._timer.fresh:
            self._timer.submit(_PREPARE, self.rig.prepare)
        for trial in self.search.pending() if self._timer.label is None else ():
            kernel, default = trial.kernel, self.search.default_kernel(trial.tokens)
            if kernel not in self.built or not (default in self.built or default in self.search.failures):
                continue
            if reason := self._pruned(kernel, default):
                self._fail(kernel, reason)
                continue
            best = min(self.search.times(trial.tokens).values(), default=math.inf)
            give_up = math.inf if kernel == default else _GIVE_UP * best
            self._timer.submit(trial, self.rig.time, trial.tokens, trial.config, give_up)
            return

    def _pruned(self, kernel: Kernel, default: Kernel) -> str | None:
        resources, baseline = self.built[kernel], self.built.get(default)
        if resources is None:
            return None
        if resources.shared > self.rig.card.shared:
            return "too much shared memory"
        spills = resources.stack > (baseline.stack if baseline else 0) + _SMALL_SPILL
        return "spills registers" if spills and kernel not in self._defaults else None

    def _collect(self) -> None:
        for label, result in workers.wait((self._timer, *self._compilers), 0.25):
            if label == _PREPARE:
                _require_prepared(result)
            elif isinstance(result, Failure):
                self._fail(label.kernel if isinstance(label, Trial) else label, result.reason)
            elif isinstance(label, Trial):
                label.us = result
                self.journal.timed(label)
            else:
                self.built[label] = result

    def _final(self, tokens: int, configs: list[Config]) -> Any:
        if self._timer.fresh:
            _require_prepared(self._timer.call(self.rig.prepare))
        return self._timer.call(self.rig.final, tokens, configs)

    def _fail(self, kernel: Kernel, reason: str) -> None:
        if kernel not in self.search.failures:
            self.search.failures[kernel] = reason
            self.journal.failed(kernel, reason)


def _require_prepared(result: object) -> None:
    if isinstance(result, Failure):
        raise ValueError(f"cannot set up the layers to time: {result.reason}")

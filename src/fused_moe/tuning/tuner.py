"""Runs a search: many processes compile, while one checks and times.

Compiles are what a search runs short of. So compilers that one shape leaves idle start on the next.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fused_moe.bench import pool as workers
from fused_moe.bench.pool import Failure, Worker
from fused_moe.config.config import Config
from fused_moe.tuning import moves
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.rig import Rig
from fused_moe.tuning.search import Kernel, Search, Trial, clearly_faster, kernel_for

if TYPE_CHECKING:
    from fused_moe.runtime.offline import Resources

# Shares of the budget. New moves stop first, which leaves time to combine the wins, then to confirm them.
_EXPLORE, _SEARCH = 0.75, 0.87
OVERRUN = 2  # how long the first moves may take, however short the budget
_GIVE_UP = 1.15  # a config this much slower than the leader is replayed only once
_BACKLOG = 256  # nothing more is proposed while this many timings wait
_SMALL_SPILL = 128  # bytes; a few spilled words need not lie in a hot loop, so the clock judges those
_STRIKES = 3  # kernels that a move may break; each costs the timing process a new start
_PREPARE, _FINAL = "prepare", "final"


@dataclass(frozen=True)
class Verdict:
    config: Config
    us: float
    default_us: float | None  # None if the default failed


class Crew(ExitStack):
    """What the tuners of several shapes share. Its processes end with the `with` block."""

    def __init__(self, jobs: int) -> None:
        super().__init__()
        # One slow answer from the timing process holds up the GPU, so the compilers give way to it.
        self.timer, self.compilers = Worker(), [Worker(niceness=5) for _ in range(jobs)]
        self.workers = (self.timer, *self.compilers)
        self.strikes = Counter[str]()  # by move
        for worker in self.workers:
            self.callback(worker.stop)


class Tuner:
    def __init__(self, rig: Rig, search: Search, journal: Journal, crew: Crew) -> None:
        self.rig, self.search, self.journal, self.crew = rig, search, journal, crew
        self.successor: Tuner | None = None
        self.built: dict[Kernel, Resources | None] = {}
        self._defaults = [search.default_kernel(tokens) for tokens in search.defaults]
        self._deadline = math.inf
        self._timer = crew.timer

    def run(self, budget: float, progress: Callable[[float], None]) -> bool:
        """Search for part of `budget` seconds, and say whether nothing is left to try."""
        self._timer.stop()  # which frees the last shape's layers
        start = time.monotonic()
        self._deadline = start + budget
        try:
            while (spent := (time.monotonic() - start) / budget) < OVERRUN:
                if spent >= _SEARCH and self.search.opened():
                    break
                explore = spent < _EXPLORE
                if not (self.search.pending() or self.search.propose(explore)):
                    return explore or not self.search.propose()
                self._start_timing()
                self._start_compiles(explore)
                self._start_timing()  # what was just proposed may need no compile
                self._collect()
                progress(min(spent, 1))
            return False
        finally:
            for worker in self._compiling().values():
                worker.stop()

    def verdicts(self, buckets: Sequence[int]) -> dict[int, Verdict | None]:
        """What each bucket should use, or None where no config works."""
        self._finish()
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

    def _compiling(self) -> dict[Kernel, Worker]:
        busy = (worker for worker in self.crew.compilers if worker.label is not None)
        return {worker.label[1]: worker for worker in busy if worker.label[0] is self}

    def _start_compiles(self, explore: bool) -> None:
        idle = [worker for worker in self.crew.compilers if worker.label is None]
        while idle:
            pending = [trial.kernel for trial in self.search.pending()]
            done = self._compiling().keys() | self.built.keys() | self.search.failures.keys()
            # The defaults are built even when their times are known: they set the limit on spills.
            if kernel := next((kernel for kernel in (*self._defaults, *pending) if kernel not in done), None):
                idle.pop().submit((self, kernel), self.rig.build, *kernel)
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
            if reason := self._pruned(trial, default):
                self._fail(kernel, reason)
                continue
            best = min(self.search.times(trial.tokens).values(), default=math.inf)
            give_up = math.inf if kernel == default else _GIVE_UP * best
            self._timer.submit(trial, self.rig.time, trial.tokens, trial.config, give_up)
            return

    def _pruned(self, trial: Trial, default: Kernel) -> str | None:
        if self.crew.strikes[trial.move] >= _STRIKES and trial.kernel not in self._defaults:
            return f"its move broke {_STRIKES} other kernels"
        resources, baseline = self.built[trial.kernel], self.built.get(default)
        if resources is None:
            return None
        if resources.shared > self.rig.card.shared:
            return "too much shared memory"
        spills = resources.stack > (baseline.stack if baseline else 0) + _SMALL_SPILL
        return "spills registers" if spills and trial.kernel not in self._defaults else None

    def _collect(self) -> Any:
        """Wait a little, and take in what has ended. A final's result is for the caller."""
        if self.successor is not None:
            self.successor._start_compiles(explore=True)
        final = None
        for label, result in workers.wait(self.crew.workers, 0.25):
            if label == _FINAL:
                final = result
            elif label == _PREPARE:
                if isinstance(result, Failure):
                    raise ValueError(f"cannot set up the layers to time: {result.reason}")
            elif isinstance(label, Trial):
                self._timed(label, result)
            elif isinstance(result, Failure):
                label[0]._fail(label[1], result.reason)
            else:
                label[0].built[label[1]] = result
        return final

    def _timed(self, trial: Trial, result: float | Failure) -> None:
        if isinstance(result, Failure):
            self._fail(trial.kernel, result.reason)
            if trial.move in moves.MOVES and trial.parent in self.search.times(trial.tokens):
                self.crew.strikes[trial.move] += 1
        else:
            trial.us = result
            self.journal.timed(trial)

    def _finish(self) -> Any:
        """Wait for the timing process."""
        result = None
        while self._timer.label is not None:
            result = self._collect()
        return result

    def _final(self, tokens: int, configs: list[Config]) -> Any:
        if self._timer.fresh:
            self._timer.submit(_PREPARE, self.rig.prepare)
            self._finish()
        self._timer.submit(_FINAL, self.rig.final, tokens, configs)
        return self._finish()

    def _fail(self, kernel: Kernel, reason: str) -> None:
        if kernel not in self.search.failures:
            self.search.failures[kernel] = reason
            self.journal.failed(kernel, reason)

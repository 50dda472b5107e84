"""Runs a search. Many processes compile, since that takes most of the time, while one checks and times."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from fused_moe.bench.pool import Failure, Pool
from fused_moe.checks import require
from fused_moe.config.config import Config
from fused_moe.tuning.harness import Harness
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.search import Kernel, Search, Trial, clearly_faster, kernel_for

if TYPE_CHECKING:
    from fused_moe.runtime.offline import Resources

_CLIMB = 0.87  # the share of the budget for the climb; the rest is for confirming the winners
OVERRUN = 2  # budgets that the climb may take while some bucket has yet to compare two configs
_GIVE_UP = 1.15  # a config this much slower than the leader is replayed only once
_QUEUE = 4  # untimed trials for each compiler; further ones would start from a leader that is out of date
_SMALL_SPILL = 128  # bytes; a few spilled words need not lie in a hot loop, so such a kernel is still timed


class Winner(NamedTuple):
    """What a bucket should use."""

    config: Config
    us: float
    default_us: float | None  # None if the default failed


@dataclass
class Tuner:
    """Tunes one shape. `timer` has one process, so that no two timings overlap."""

    harness: Harness
    search: Search
    journal: Journal
    compilers: Pool
    timer: Pool
    built: "dict[Kernel, Resources | None]" = field(default_factory=dict)
    _deadline: float = math.inf

    def climb(self, budget: float, progress: Callable[[float], None]) -> bool:
        """Search for most of `budget` seconds, and say whether nothing is left to try."""
        start = time.monotonic()
        self._deadline = start + budget
        try:
            while (spent := (time.monotonic() - start) / budget) < OVERRUN:
                if spent >= _CLIMB and all(map(self.search.compared, self.search.trials)):
                    break
                if not (self.search.pending() or self.search.propose()):
                    return True
                self._start_compiles()
                if trial := next(filter(self._is_ready, self.search.pending()), None):
                    self._time(trial)
                for kernel, result in self.compilers.wait(0 if trial else 0.25).items():
                    if isinstance(result, Failure):
                        self._fail(kernel, result.reason)
                    else:
                        self.built[kernel] = result
                progress(min(spent, 1))
            return False
        finally:
            self.compilers.stop()

    def confirm(self, buckets: Sequence[int]) -> dict[int, Winner | None]:
        """Each bucket's winner, or None where no config works."""
        winners: dict[int, Winner | None] = {}
        while buckets:
            winners |= {tokens: self._decide(tokens) for tokens in buckets}
            # One bucket's winner may have failed since, in another bucket's final.
            buckets = [
                tokens
                for tokens, winner in winners.items()
                if winner is not None and kernel_for(winner.config, tokens) in self.search.failures
            ]
        return winners

    def _decide(self, tokens: int) -> Winner | None:
        """The default, unless a finalist clearly beats it when both are timed afresh."""
        default, baseline = self.search.defaults[tokens], self.search.default_kernel(tokens)
        tried = set()
        while finalists := [config for config in self.search.finalists(tokens) if config not in tried]:
            tried.add(challenger := finalists[0])
            rivals = [] if baseline in self.search.failures else [default]
            times = self._on_device(self.harness.final, tokens, [challenger, *rivals])
            if isinstance(times, Failure):
                # Either of the two may be at fault. Running the default alone shows which.
                alone = self._on_device(self.harness.final, tokens, rivals) if rivals else None
                if isinstance(alone, Failure):
                    self._fail(baseline, alone.reason)
                    tried.clear()
                else:
                    self._fail(kernel_for(challenger, tokens), times.reason)
            elif not rivals:
                return Winner(challenger, statistics.median(times[0]), None)
            elif clearly_faster(*times):
                return Winner(challenger, statistics.median(times[0]), statistics.median(times[1]))
            elif time.monotonic() > self._deadline:
                break
        us = self.search.times(tokens).get(default)
        return None if us is None else Winner(default, us, us)

    def _start_compiles(self) -> None:
        # The defaults are built even when their times are known: they set the limit on spills.
        defaults = [self.search.default_kernel(tokens) for tokens in self.search.trials]
        while self.compilers.has_room():
            pending = [trial.kernel for trial in self.search.pending()]
            taken = {*self.compilers.running, *self.built, *self.search.failures}
            if kernel := next((kernel for kernel in (*defaults, *pending) if kernel not in taken), None):
                self.compilers.submit(kernel, self.harness.build, *kernel)
            elif len(pending) >= _QUEUE * self.compilers.size or not self.search.propose():
                return

    def _is_ready(self, trial: Trial) -> bool:
        default = self.search.default_kernel(trial.tokens)
        return trial.kernel in self.built and (default in self.built or default in self.search.failures)

    def _time(self, trial: Trial) -> None:
        best = min(self.search.times(trial.tokens).values(), default=math.inf)
        give_up = math.inf if trial.config == self.search.defaults[trial.tokens] else _GIVE_UP * best
        result = self._unfit(trial) or self._on_device(self.harness.time, trial.tokens, trial.config, give_up)
        if isinstance(result, Failure):
            self._fail(trial.kernel, result.reason)
        else:
            trial.us = result
            self.journal.timed(trial)

    def _unfit(self, trial: Trial) -> Failure | None:
        """Why a compiled kernel is not worth timing."""
        if (resources := self.built[trial.kernel]) is None:
            return None
        if resources.shared > self.harness.card.shared:
            return Failure("too much shared memory")
        baseline = self.built.get(self.search.default_kernel(trial.tokens))
        spills = resources.stack > (baseline.stack if baseline else 0) + _SMALL_SPILL
        is_default = trial.kernel in map(self.search.default_kernel, self.search.trials)
        return Failure("spills registers") if spills and not is_default else None

    def _on_device(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function in the timing process. A new process first allocates the layers."""
        if not self.timer.idle:
            result = self.timer.call(self.harness.prepare)
            require(result is None, f"cannot set up the layers to time: {result and result.reason}")
        return self.timer.call(function, *arguments)

    def _fail(self, kernel: Kernel, reason: str) -> None:
        if kernel not in self.search.failures:
            self.search.failures[kernel] = reason
            self.journal.failed(kernel, reason)

"""A hill-climb for each token bucket: which config to time next, and which leads. It runs nothing itself."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fused_moe.config import tables
from fused_moe.config.config import BUCKETS, Card, Config, few_tokens
from fused_moe.config.heuristics import heuristic
from fused_moe.core.spec import Shape
from fused_moe.tuning import neighbours

MARGIN = 0.01  # the share of the time that a config must save to count as faster
DEFAULT, TABLE = "default", "table"  # in place of a move, for the configs that a climb starts from
_FINALISTS = 3


class Kernel(NamedTuple):
    """What one compile gives: a config, and a token count that stands for all the buckets that share it."""

    config: Config
    tokens: int


def kernel_for(config: Config, tokens: int) -> Kernel:
    """The kernel that runs `config` in the bucket `tokens`."""
    return Kernel(config, few_tokens(config, tokens) or BUCKETS[-1])


@dataclass
class Trial:
    """One config in one bucket."""

    tokens: int
    config: Config
    move: str  # what led from the parent to the config
    parent: Config | None = None
    us: float | None = None  # None until it is timed

    @functools.cached_property
    def kernel(self) -> Kernel:
        """The compile that it needs."""
        return kernel_for(self.config, self.tokens)


class Space(NamedTuple):
    """The configs of one kernel."""

    default: Callable[[Card, Shape, int], Any]
    around: Callable[[Any, Card, Shape, int], Sequence[tuple[str, Any]]]  # as in `neighbours`
    serves: Callable[[Any, Card, Shape, int], bool]
    tables: tables.Tables[Any]


FORWARD = Space(heuristic, neighbours.around, neighbours.serves, tables.FORWARD)


class Search:
    """The trials of one shape. `limit` is the most configs that a bucket tries, its default included."""

    def __init__(
        self,
        card: Card,
        shape: Shape,
        buckets: Sequence[int],
        limit: float = math.inf,
        space: Space = FORWARD,
    ) -> None:
        self.card, self.shape, self.limit, self.space = card, shape, limit, space
        self.defaults = {tokens: space.default(card, shape, tokens) for tokens in buckets}
        self.failures: dict[Kernel, str] = {}  # a kernel that fails in one bucket is trusted in none
        self.trials = {
            tokens: {config: Trial(tokens, config, DEFAULT)} for tokens, config in self.defaults.items()
        }

    def enter(self, trial: Trial) -> None:
        """Add a trial, if its config can serve its bucket. A time that is already known stays."""
        tokens = trial.tokens
        if tokens in self.trials and self.space.serves(trial.config, self.card, self.shape, tokens):
            known = self.trials[tokens].setdefault(trial.config, trial)
            known.us = known.us or trial.us

    def propose(self) -> bool:
        """Give the bucket with the fewest trials a new neighbour of its leader, and say if there was one."""
        for tokens, trials in sorted(self.trials.items(), key=lambda item: len(item[1])):
            if len(trials) < self.limit and (trial := self._next(tokens)):
                self.enter(trial)
                return True
        return False

    def pending(self) -> list[Trial]:
        """The trials that wait for a timing. The buckets take turns."""
        turns = itertools.zip_longest(*(trials.values() for trials in self.trials.values()))
        waiting = (trial for turn in turns for trial in turn if trial is not None and trial.us is None)
        return [trial for trial in waiting if trial.kernel not in self.failures]

    def default_kernel(self, tokens: int) -> Kernel:
        """The kernel of the heuristic's config."""
        return kernel_for(self.defaults[tokens], tokens)

    def times(self, tokens: int) -> dict[Config, float]:
        """The µs of each config that has been timed, and has not failed since."""
        return {trial.config: trial.us for trial in self._live(tokens) if trial.us is not None}

    def compared(self, tokens: int) -> bool:
        """Whether two configs have times, and no starting config still waits for its own."""
        waiting = {trial.move for trial in self._live(tokens) if trial.us is None}
        return len(self.times(tokens)) > 1 and waiting.isdisjoint((DEFAULT, TABLE))

    def finalists(self, tokens: int) -> list[Config]:
        """The configs that seem to beat the default, the fastest first."""
        times = self.times(tokens)
        bar = (1 - MARGIN) * times.get(self.defaults[tokens], math.inf)
        return sorted((config for config in times if times[config] < bar), key=times.__getitem__)[:_FINALISTS]

    def leader(self, tokens: int) -> Config:
        """The config that the climb goes on from."""
        return next(iter(self.finalists(tokens)), self.defaults[tokens])

    def _live(self, tokens: int) -> list[Trial]:
        return [trial for trial in self.trials[tokens].values() if trial.kernel not in self.failures]

    def _next(self, tokens: int) -> Trial | None:
        """Moves that won from an earlier leader come first, then untried ones, then those that lost least."""
        trials, times, leader = self.trials[tokens], self.times(tokens), self.leader(tokens)
        ratios = {
            trial.move: times.get(trial.config, math.inf) / times.get(trial.parent, 1)
            for trial in trials.values()
            if trial.parent is not None
        }
        options = self.space.around(leader, self.card, self.shape, tokens)
        for move, config in sorted(options, key=lambda option: ratios.get(option[0], 1 - MARGIN)):
            if config not in trials and kernel_for(config, tokens) not in self.failures:
                return Trial(tokens, config, move, leader)
        return None


def clearly_faster(challenger: Sequence[float], default: Sequence[float]) -> bool:
    """Its median gains the margin, and but for one outlier each, all of its times beat all the default's."""
    gains = statistics.median(challenger) <= (1 - MARGIN) * statistics.median(default)
    return gains and sorted(challenger)[-2] < sorted(default)[1]

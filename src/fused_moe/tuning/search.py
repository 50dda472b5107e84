"""Decides what to race next, and what won. It runs nothing itself.

A compile costs many times what a timing does. So every bucket climbs from its own leader, one move at
a time, but a config that one bucket asks for is also timed on each other bucket where it stands a chance.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fused_moe.config.config import BUCKETS, Card, Config, few_tokens
from fused_moe.config.heuristics import heuristic
from fused_moe.core.spec import Shape
from fused_moe.tuning import moves

MARGIN = 0.01  # what a config must gain to steer the search, and to replace the default
_CONTENDER = 1.1  # a config this close to a bucket's leader is still worth building on
_REACH = 4  # buckets borrow each other's leaders up to this ratio of tokens
_FINALISTS = 3
_MERGE = "merge"


class Kernel(NamedTuple):
    """What one compile gives: a config, and a token count that stands for all the buckets that share it."""

    config: Config
    tokens: int


def kernel_for(config: Config, tokens: int) -> Kernel:
    return Kernel(config, few_tokens(config, tokens) or BUCKETS[-1])


@dataclass
class Trial:
    tokens: int
    config: Config
    move: str  # what led to the config
    parent: Config | None = None
    us: float | None = None  # None until it is timed

    @functools.cached_property
    def kernel(self) -> Kernel:
        return kernel_for(self.config, self.tokens)


class Search:
    def __init__(self, card: Card, shape: Shape, buckets: Sequence[int], limit: float = math.inf) -> None:
        """`limit` is the most configs that a bucket races, its default included."""
        self.card, self.shape, self.limit = card, shape, limit
        self.defaults = {tokens: heuristic(card, shape, tokens) for tokens in buckets}
        self.failures: dict[Kernel, str] = {}  # a kernel that fails in one bucket is trusted in none
        self.trials = {
            tokens: {config: Trial(tokens, config, "default")} for tokens, config in self.defaults.items()
        }
        self._children: dict[Config, dict[Kernel, Trial]] = {}  # by parent, whichever bucket asked for them
        self._opening: list[Trial] = []

    def enter(self, trial: Trial) -> None:
        """Add a trial, if its config can serve its bucket. A time that is already known stays."""
        if trial.tokens in self.trials and moves.serves(trial.config, self.card, self.shape, trial.tokens):
            known = self.trials[trial.tokens].setdefault(trial.config, trial)
            known.us = known.us or trial.us
            if trial.parent is not None:
                self._children.setdefault(trial.parent, {}).setdefault(trial.kernel, trial)

    def open(self) -> None:
        """Enter each regime's first moves, once each, as far from the other regimes as they are legal."""
        regimes = {
            tokens: moves.first(heuristic(self.card, self.shape, tokens), self.shape) for tokens in BUCKETS
        }

        def depth(tokens: int) -> float:
            others = [other for other in BUCKETS if regimes[other] != regimes[tokens]]
            return min((abs(math.log2(other / tokens)) for other in others), default=0)

        owed = {(regime, move) for regime in regimes.values() for move in regime}
        for tokens in sorted(self.trials, key=depth, reverse=True):
            default = self.defaults[tokens]
            for move, config in moves.around(default, self.card, self.shape, tokens):
                if (regimes[tokens], move) in owed and len(self.trials[tokens]) < self.limit:
                    owed.remove((regimes[tokens], move))
                    self.enter(Trial(tokens, config, move, default))
                    self._opening.append(self.trials[tokens][config])

    def opened(self) -> bool:
        """Whether the first moves have been tried, and each bucket has had a race."""
        tried = all(trial.us or trial.kernel in self.failures for trial in self._opening)
        return tried and all(map(self.raced, self.trials))

    def default_kernel(self, tokens: int) -> Kernel:
        return kernel_for(self.defaults[tokens], tokens)

    def pending(self) -> list[Trial]:
        """The trials that wait for a timing. The buckets take turns, and the likeliest winners go first."""
        turns = itertools.zip_longest(*(trials.values() for trials in self.trials.values()))
        waiting = (trial for turn in turns for trial in turn if trial is not None and trial.us is None)
        live = (trial for trial in waiting if trial.kernel not in self.failures)
        return sorted(live, key=lambda trial: trial.move not in ("default", "table", _MERGE))

    def times(self, tokens: int) -> dict[Config, float]:
        return {trial.config: trial.us for trial in self._live(tokens) if trial.us is not None}

    def leader(self, tokens: int) -> Config:
        times, default = self.times(tokens), self.defaults[tokens]
        best = min(times, key=times.__getitem__, default=default)
        return default if default in times and times[best] > (1 - MARGIN) * times[default] else best

    def raced(self, tokens: int) -> bool:
        """Whether two configs have times, and the default and any table's config are among them."""
        waiting = {trial.move for trial in self._live(tokens) if trial.us is None}
        return len(self.times(tokens)) > 1 and waiting.isdisjoint(("default", "table"))

    def finalists(self, tokens: int) -> list[Config]:
        """The fastest configs that may beat the default."""
        times = self.times(tokens)
        bar = (1 - MARGIN) * times.get(self.defaults[tokens], math.inf)
        return sorted((config for config in times if times[config] < bar), key=times.__getitem__)[:_FINALISTS]

    def propose(self, explore: bool = True) -> bool:
        """Add the most promising trials, and say if there were any. Unless `explore`, only combine wins."""
        before = sum(map(len, self.trials.values()))
        for tokens, trials in self.trials.items():
            for trial in self._shared(tokens):
                if len(trials) < self.limit:
                    self.enter(trial)
        open_buckets = [tokens for tokens, trials in self.trials.items() if len(trials) < self.limit]
        open_buckets.sort(key=lambda tokens: len(self.trials[tokens]))
        sources = (self._borrowed, self._merged, self._moved) if explore else (self._borrowed, self._merged)
        for source in sources:
            for tokens in open_buckets:
                for trial in source(tokens):
                    if trial.config not in self.trials[tokens] and trial.kernel not in self.failures:
                        self.enter(trial)
                        return True
        return sum(map(len, self.trials.values())) > before

    def _live(self, tokens: int) -> list[Trial]:
        return [trial for trial in self.trials[tokens].values() if trial.kernel not in self.failures]

    def _shared(self, tokens: int) -> list[Trial]:
        """The moves that other buckets made from this one's contenders, where they need no other compile."""
        times = self.times(tokens)
        bar = _CONTENDER * min(times.values(), default=0)
        return [
            Trial(tokens, child.config, child.move, parent)
            for parent in (self.defaults[tokens], *(config for config in times if times[config] <= bar))
            for kernel, child in self._children.get(parent, {}).items()
            if child.config not in self.trials[tokens] and kernel == kernel_for(child.config, tokens)
        ]

    def _borrowed(self, tokens: int) -> Iterator[Trial]:
        """The neighbours' defaults and leaders. This is where the two schedules meet."""
        for other in BUCKETS:
            if other != tokens and tokens / _REACH <= other <= tokens * _REACH:
                configs = [self.leader(other)] if other in self.trials else []
                for config in (self.defaults.get(other) or heuristic(self.card, self.shape, other), *configs):
                    if moves.serves(config, self.card, self.shape, tokens):
                        yield Trial(tokens, config, "borrowed")

    def _merged(self, tokens: int) -> Iterator[Trial]:
        """The leader with the changes that won elsewhere in the bucket: all at once, then one by one."""
        trials, times = self._live(tokens), self.times(tokens)
        if any(trial.move == _MERGE and trial.us is None for trial in trials):
            return
        leader = self.leader(tokens)
        gains = [
            (times[trial.config] / times[trial.parent], moves.difference(trial.parent, trial.config))
            for trial in trials
            if trial.parent is not None and trial.parent in times and trial.config in times
        ]
        wins = [changes for ratio, changes in sorted(gains, key=lambda gain: gain[0]) if ratio < 1 - MARGIN]
        # What the leader has changed stays as it is, or older wins would undo newer ones.
        settled = moves.difference(self.defaults[tokens], leader).keys()
        wins = [changes for changes in wins if settled.isdisjoint(changes)]
        everything = {name: value for changes in reversed(wins) for name, value in changes.items()}
        for changes in (everything, *wins):
            if (config := moves.apply(leader, changes, self.card, self.shape, tokens)) is not None:
                yield Trial(tokens, config, _MERGE, leader)

    def _moved(self, tokens: int) -> Iterator[Trial]:
        """Moves from the leader; those that this bucket has never made come first."""
        leader, made = self.leader(tokens), {trial.move for trial in self.trials[tokens].values()}
        options = moves.around(leader, self.card, self.shape, tokens)
        for move, config in sorted(options, key=lambda option: option[0] in made):
            yield Trial(tokens, config, move, leader)


def clearly_faster(challenger: Sequence[float], default: Sequence[float]) -> bool:
    """Its median gains the margin, and but for one outlier each, all of its times beat all the default's."""
    gains = statistics.median(challenger) <= (1 - MARGIN) * statistics.median(default)
    return gains and sorted(challenger)[-2] < sorted(default)[1]

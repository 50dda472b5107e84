"""What each move gained in the searches behind some tables, and what tuning gained."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from fused_moe.config import tables
from fused_moe.config.config import Config
from fused_moe.core.shapes import summary
from fused_moe.tuning import neighbours
from fused_moe.tuning.search import MARGIN, Search, kernel_for

Gain = float | str  # the share of the time that a move saved, or why its kernel has no time


def gains(search: Search, tokens: int) -> dict[str, Gain]:
    """Each move's gain in one bucket, from the fastest config that it was tried on."""
    times, found = search.times(tokens), dict[str, Gain]()
    parents = {trial.parent for trial in search.trials[tokens].values()}
    for parent in sorted(filter(parents.__contains__, times), key=times.__getitem__):
        for move, child in neighbours.around(parent, search.card, search.shape, tokens):
            label, before, after = _oriented(move, parent, child)
            if child in times:
                found.setdefault(label, round(1 - times[after] / times[before], 4))
            elif reason := search.failures.get(kernel_for(child, tokens)):
                found.setdefault(label, reason)
    return found


def _oriented(move: str, parent: Config, child: Config) -> tuple[str, Config, Config]:
    """A move that undoes itself is scored in one direction: towards on, or towards the larger value."""
    name = next(iter(neighbours.MOVES[move].change(parent)))
    old, new = getattr(parent, name), getattr(child, name)
    toggles = move == name or neighbours.MOVES[move].change(child).get(name) == old
    if not (toggles and isinstance(old, int) and old != new):
        return move, parent, child
    direction = "on" if isinstance(old, bool) else f"{min(old, new)} to {max(old, new)}"
    return (f"{move}: {direction}", parent, child) if old < new else (f"{move}: {direction}", child, parent)


def heuristic_ratios(entries: Mapping[int, tables.Entry]) -> dict[int, float]:
    """The heuristic's time over the winner's, in those of a table's buckets that timed both."""
    measured = {tokens: entry.measured for tokens, entry in entries.items()}
    return {tokens: m.default_us / m.us for tokens, m in measured.items() if m and m.default_us}


def verdict(paths: Iterable[Path]) -> Iterator[str]:
    """The lines of `fused-moe verdict` for these tables."""
    scores: dict[str, list[Gain]] = {}
    winners, shapes = [], []
    for card, shape, entries in map(tables.read_any, paths):
        for entry in entries.values():
            winners.append(entry.config)
            for label, gain in entry.gains.items():
                scores.setdefault(label, []).append(gain)
        if ratios := heuristic_ratios(entries):
            worst = max(ratios, key=ratios.__getitem__)
            figures = f"{statistics.median(ratios.values()):7.3f}{ratios[worst]:7.3f}{worst:>7}"
            shapes.append(f"{len(ratios):7}{figures}  {summary(shape)} on {card.name}")
    yield from _moves(scores)
    yield from ("", f"how many of the {len(winners)} winners have each value")
    for field in (field for field in fields(Config) if field.type in (bool, int)):
        counts = sorted(Counter(getattr(config, field.name) for config in winners).items())
        yield f"{field.name:14}" + ", ".join(f"{str(value).lower()} in {count}" for value, count in counts)
    yield from ("", "the heuristic's time over the tuned one", "buckets median  worst     at", *shapes)


def _moves(scores: dict[str, list[Gain]]) -> Iterator[str]:
    row = "{:28}{:>6}{:>5}{:>5}{:>7}{:>8}{:>8}{:>8}".format
    timed = {label: [gain for gain in found if isinstance(gain, float)] for label, found in scores.items()}
    yield row("move", "cases", "won", "lost", "failed", "best", "median", "worst")
    for label, shares in sorted(timed.items(), key=lambda item: -sum(gain > MARGIN for gain in item[1])):
        won, lost = (sum(sign * gain > MARGIN for gain in shares) for sign in (1, -1))
        yield row(label, len(shares), won, lost, len(scores[label]) - len(shares), *_spread(shares))
    for label, found in scores.items():
        for reason, count in Counter(gain for gain in found if isinstance(gain, str)).most_common(3):
            yield f"{label} failed in {count}: {reason}"
    tried = {label.partition(":")[0] for label in scores}
    yield f"never tried: {'; '.join(move for move in neighbours.MOVES if move not in tried) or 'none'}"


def _spread(shares: Sequence[float]) -> list[str]:
    return [f"{pick(shares):+.1%}" if shares else "-" for pick in (max, statistics.median, min)]

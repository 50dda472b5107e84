"""`place`: from a recording to a placement for each layer, within a time limit."""

import functools
import math
import time
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from fused_moe.checks import require
from fused_moe.parallel import search
from fused_moe.parallel.placement import Placement
from fused_moe.parallel.recording import Recording
from fused_moe.parallel.search import Array
from fused_moe.parallel.traffic import Prediction, distances, predict, shares, tokens_sent

MAX_REPLICAS = 1024

_QUICK, _THOROUGH = (search.swaps,), (search.swaps, search.cycles)
_PENALTIES = (0.03, 0.2, 1.5)  # on overload; low at first, so that related experts can move together
_FORBIDDING = 1e3
_PATIENCE = 12  # fruitless attempts after which a layer is left alone
_STRETCH, _STRETCHES = 256, 16  # the fewest tokens in a stretch of the sample, and the most stretches
_DRIFT = 4.0  # the weight of a rank's variance over those stretches, against its traffic
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Solution:
    """A placement for each layer, and what it should gain."""

    placements: list[Placement]
    before: Prediction  # of contiguous placement
    after: Prediction


def place(
    recording: Recording,
    ranks: int,
    nodes: int = 1,
    *,
    replicas: int = 0,
    objective: str = "together",
    tolerance: float = 0.01,
    seconds: float = 30.0,
) -> Solution:
    """Balance the ranks' loads, and cut the traffic.

    replicas   extra copies of experts in each layer, over all ranks
    objective  "together", the tokens that `ExpertParallel` sends, or "successive", those between layers
    tolerance  the load that a rank may take beyond the best balance found, as a share of the mean load

    The imbalance is never above that of contiguous placement, and the traffic only if that is too uneven.
    """
    start = time.monotonic()
    contiguous = [Placement.contiguous(recording.experts, ranks, nodes)] * recording.layers
    most = min(recording.experts * (ranks - 1), MAX_REPLICAS)
    require(
        type(replicas) is int and 0 <= replicas <= most, f"replicas must be 0 to {most}; got {replicas!r}"
    )
    require(0 <= tolerance < math.inf, f"tolerance must be zero or more; got {tolerance}")
    require(0 < seconds < math.inf, f"the time limit must be a positive number of seconds; got {seconds}")
    require(objective != "successive" or recording.layers > 1, "the objective successive needs two layers")
    before = predict(recording, contiguous, objective)
    # Leave time for the step in hand, and for the last prediction, which replicas make slower than the first.
    deadline = start + seconds - min(0.1 * seconds, 1) - 3 * (time.monotonic() - start)
    model = _Model(recording, contiguous[0], objective, replicas)
    model.balance(before.imbalance.tolist(), tolerance, deadline)
    model.improve(deadline)
    after = predict(recording, model.placements, objective)
    gain = float(before.imbalance.mean() - after.imbalance.mean())
    uneven = (before.imbalance.numpy() > model.limits + _ROUNDING).any()
    if gain < -_ROUNDING or (after.cost > before.cost and not (uneven and gain > _ROUNDING)):
        return Solution(contiguous, before, before)
    return Solution(model.placements, before, after)


class _Layer:
    """A placement of one layer, as arrays over its copies. Loads and costs are in units of the mean load."""

    def __init__(self, recording: Recording, index: int, placement: Placement) -> None:
        self.recording, self.index, self.placement = recording, index, placement
        self.size = len(placement.ranks)
        self.experts = np.array(placement.physical_to_logical)
        self.ranks = np.arange(self.size).repeat(list(map(len, placement.ranks)))
        self.ids, self.sources = recording.routes[index], recording.sources(self.size)
        self.shares = shares(placement, self.ids, self.sources).numpy()[self.experts, self.ranks]
        counts = recording.counts[index].numpy()
        self.loads = counts[self.experts] * self.shares * (self.size / (counts.sum() or 1))
        self.imbalance = max(np.bincount(self.ranks, self.loads).max(), 1)
        self.rules = search.rules(self.experts, self.size // placement.nodes)

    def moved(self, ranks: Array) -> "_Layer":
        held = _holdings(self.experts, ranks, self.size)
        return _Layer(self.recording, self.index, Placement(held, self.placement.nodes))

    def used(self) -> Array:
        """[tokens, k]: the copies that the sample uses, as `search.Visits` takes them."""
        ranks, slots = (each.numpy() for each in self.placement.dispatch(self.ids, self.sources))
        empty, starts = len(self.experts), np.searchsorted(self.ranks, np.arange(self.size))
        used = np.sort(np.where(ranks < 0, empty, starts[ranks] + slots))
        used[:, 1:][used[:, 1:] == used[:, :-1]] = empty
        return used

    def drift(self, used: Array) -> Array:
        """[copies, stretches]: how far each copy's load strays in each stretch of the sample.

        Experts that rise and fall together, as with the topic, would overload a rank on other text.
        """
        count, size = int(np.clip(len(used) // _STRETCH, 1, _STRETCHES)), len(self.experts) + 1
        stretch = np.arange(len(used))[:, None] * count // len(used)
        cells = np.bincount((used * count + stretch).ravel(), minlength=size * count)
        loads = cells.reshape(size, count)[:-1] * (self.unit * count)
        return (loads - loads.mean(1, keepdims=True)) * math.sqrt(_DRIFT / count)

    @functools.cached_property
    def unit(self) -> float:
        """Of one sampled pair."""
        return self.size / max(int((self.ids >= 0).sum()), 1)

    def costs(self, prices: Array | None) -> list[search.Cost]:
        used = self.used()
        visits = search.Visits(used, len(self.experts), self.unit)
        traffic = visits if prices is None else search.linear(self.by_copy(prices))
        return [self.rules, traffic, search.squares(self.drift(used))]

    def by_copy(self, prices: Array) -> Array:
        return prices[self.experts] * self.shares[:, None]

    def score(self, prices: Array | None, limit: float) -> tuple[float, float]:
        """The overload, and then what `costs` stands for, from the real dispatch."""
        if prices is not None:
            traffic = self.by_copy(prices)[np.arange(len(self.ranks)), self.ranks].sum()
        elif len(self.experts) > self.placement.experts:
            sent = tokens_sent(self.placement, self.ids, self.sources).numpy()
            traffic = self.unit * (sent * _distances(self.placement)).sum()
        else:  # without replicas, distance depends only on which rank happened to hold a token
            traffic = self.unit * int(tokens_sent(self.placement, self.ids, self.sources).sum())
        drift = np.square(np.eye(self.size)[self.ranks].T @ self.drift(self.used())).sum()
        return round(max(self.imbalance - limit, 0), 9), round(traffic + drift, 9)


class _Model:
    """The best placement so far of each layer."""

    def __init__(self, recording: Recording, contiguous: Placement, objective: str, replicas: int) -> None:
        self.recording, self.contiguous, self.objective = recording, contiguous, objective
        self.replicas = replicas
        self.placements = [contiguous] * recording.layers
        self.limits = np.zeros(recording.layers)
        self.random = np.random.default_rng(0)

    def balance(self, imbalances: list[float], tolerance: float, deadline: float) -> None:
        """Find how even each layer can be, which sets its limit."""
        for index, contiguous in enumerate(imbalances):
            until = _share_of(deadline, 2 * (len(imbalances) - index))
            best = layer = _Layer(self.recording, index, self._dealt(index))
            # The second pass also corrects for replicas, whose loads shift a little when they move.
            for finders in (_QUICK, _THOROUGH):
                if time.monotonic() < until and best.imbalance > 1 + tolerance / 2:
                    costs = [layer.rules, search.squares(layer.loads[:, None])]
                    layer = layer.moved(search.descend(layer.ranks, costs, until, finders))
                    best = min(best, layer, key=lambda each: each.imbalance)
            self.limits[index] = min(best.imbalance + tolerance, contiguous)
            if self.replicas or self.limits[index] < contiguous:
                self.placements[index] = best.placement

    def improve(self, deadline: float) -> None:
        """Sweep over the layers, and keep each attempt that scores better."""
        failures = np.zeros(self.recording.layers, int)
        sweep = 0
        while len(pending := np.flatnonzero(failures < _PATIENCE)) and len(self.contiguous.ranks) > 1:
            for done, index in enumerate(pending.tolist()):
                if time.monotonic() >= deadline:
                    return
                # Only the first sweep hurries, to reach every layer.
                until = deadline if sweep else _share_of(deadline, len(pending) - done)
                failures[index] = 0 if self._attempt(index, sweep, until, deadline) else failures[index] + 1
            sweep += 1

    def _attempt(self, index: int, sweep: int, until: float, deadline: float) -> bool:
        """Try to improve one layer by `until`. Only the swaps that remove the last overload may run later."""
        best = layer = _Layer(self.recording, index, self.placements[index])
        prices, limit = self._prices(index, both_sides=sweep > 0), self.limits[index]
        score = best.score(prices, limit)
        if sweep == 0 and not self.replicas:  # a good start where the router chooses by groups
            layer = _Layer(self.recording, index, self.contiguous)
        ranks, costs = layer.ranks, layer.costs(prices)
        if prices is not None:
            ranks = _renumbered(ranks, layer.by_copy(prices))
        for _ in range(self.random.integers(4) if sweep else 0):
            noise = self.random.random((len(ranks), len(ranks))) - 1
            ranks = search.moved(ranks, search.swaps(layer.rules(ranks) + noise, ranks, deadline))
        for done, weight in enumerate(_PENALTIES):
            step = _share_of(until, len(_PENALTIES) + 1 - done)
            ranks = search.descend(ranks, [*costs, search.overload(layer.loads, limit, weight)], step, _QUICK)
        if self.replicas:
            layer = layer.moved(ranks)
            ranks, costs = layer.ranks, layer.costs(prices)
        costs.append(search.overload(layer.loads, limit, _FORBIDDING))
        ranks = search.descend(ranks, costs, deadline, _QUICK)
        layer = layer.moved(search.descend(ranks, costs, until, _THOROUGH))
        if better := layer.score(prices, limit) < score:
            self.placements[index] = layer.placement
        return better

    def _dealt(self, index: int) -> Placement:
        """Replicate the experts with the most tokens a copy, and deal all out like cards, hottest first."""
        counts = self.recording.counts[index].numpy()
        size, nodes = len(self.contiguous.ranks), self.contiguous.nodes
        copies = np.ones(len(counts), int)
        for _ in range(self.replicas):
            copies[np.where(copies < size, counts / copies, -1).argmax()] += 1
        order = np.argsort(-counts / copies, kind="stable")
        experts = order.repeat(copies[order])
        # Successive cards go to different nodes, so an expert's copies do.
        seats = np.arange(size).reshape(nodes if self.replicas else 1, -1).T.ravel()
        return Placement(_holdings(experts, np.resize(seats, len(experts)), size), nodes)

    def _prices(self, index: int, both_sides: bool) -> Array | None:
        """[experts, ranks]: the traffic to the neighbouring layers, as they stand, of an expert on a rank."""
        if self.objective != "successive":
            return None
        recording, size = self.recording, len(self.contiguous.ranks)
        flows = np.zeros((recording.experts, size))
        for other in (index - 1, index + 1)[: 1 + both_sides]:
            if 0 <= other < recording.layers:
                pairs = recording.pairs(min(index, other), following=True).double()
                split = shares(self.placements[other], recording.routes[other], recording.sources(size))
                flows += ((pairs if other > index else pairs.T) @ split).numpy()
        return flows @ _distances(self.contiguous) * (size / (flows.sum() or 1))


def _renumbered(ranks: Array, prices: Array) -> Array:
    """Move whole ranks' holdings to the cheapest ranks with as many slots."""
    slots = np.bincount(ranks, minlength=prices.shape[1])
    totals = np.eye(len(slots))[ranks].T @ prices
    return linear_sum_assignment(np.where(slots[:, None] == slots, totals, np.inf))[1][ranks]


def _holdings(experts: Array, ranks: Array, size: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(sorted(experts[ranks == rank].tolist())) for rank in range(size))


def _distances(placement: Placement) -> Array:
    table = distances(len(placement.ranks), placement.nodes).numpy()
    return table / table.mean()


def _share_of(deadline: float, parts: int) -> float:
    """The end of the first of `parts` equal parts of the time left."""
    now = time.monotonic()
    return now + (deadline - now) / parts

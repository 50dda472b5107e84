"""Improves one layer's placement by exchanging copies of experts between ranks.

Every cost here is a sum over ranks. So one table, of what changes when copy `i` takes the place of copy `j`,
prices exactly any set of moves in which no rank swaps out more than one copy.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

Array = np.ndarray[Any, Any]
# From each copy's rank to that table. Its entries matter only as sums over cycles.
Cost = Callable[[Array], Array]
Moves = tuple[Array, Array]  # copies, and the copies whose places they take

_MOVES = 1000  # variables of one integer program; HiGHS keeps to its time limit at this size
_SHORTEST = 0.05  # seconds in which HiGHS can do something
_NOISE = 1e-7


class Visits:
    """The ranks that the tokens visit. copies [T, k] names each copy once a row, and `total` if empty."""

    def __init__(self, copies: Array, total: int, weight: float) -> None:
        self._copies, self._size, self._weight = copies, total + 1, weight
        self._ranks: Array | None = None

    def __call__(self, ranks: Array) -> Array:
        after = np.append(ranks, ranks.max() + 1)
        changed = None if self._ranks is None else self._copies[(after != self._ranks)[self._copies].any(1)]
        if self._ranks is None or changed is None or 2 * len(changed) > len(self._copies):
            self._tables = self._count(self._copies, after)
        else:
            self._tables += self._count(changed, after) - self._count(changed, self._ranks)
        self._ranks = after
        shared, alone = self._tables[:, :-1, :-1]
        there = shared @ np.eye(ranks.max() + 1)[ranks]  # tokens of each copy that visit each rank anyway
        saved = there[np.arange(len(ranks)), ranks] - alone.diagonal()
        return self._weight * (saved[:, None] - there.take(ranks, 1) + alone)

    def _count(self, copies: Array, ranks: Array) -> Array:
        """Over the tokens of copies `i` and `j`: `j`'s share of its rank's visit, and if it is alone."""
        visits = ranks[copies] + np.arange(len(copies))[:, None] * (ranks.max() + 1)
        company = np.bincount(visits.ravel())[visits]
        cells = (copies[:, :, None] * self._size + copies[:, None, :]).ravel()
        weights = (np.tile(each, copies.shape[1]).ravel() for each in (1 / company, company == 1))
        tables = [np.bincount(cells, each, self._size**2) for each in weights]
        return np.array(tables, float).reshape(2, self._size, self._size)


def linear(prices: Array) -> Cost:
    """Each copy has a price [copies, ranks] for each rank."""
    return lambda ranks: prices.take(ranks, 1) - prices[np.arange(len(ranks)), ranks][:, None]


def squares(values: Array) -> Cost:
    """The sum of the squares of each rank's totals of values [copies, n]."""
    products = values @ values.T
    own = products.diagonal()

    def cost(ranks: Array) -> Array:
        totals = products @ np.eye(ranks.max() + 1)[ranks]
        mine = totals[np.arange(len(ranks)), ranks]
        return 2 * (totals.take(ranks, 1) - products + (own - mine)[:, None])

    return cost


def overload(loads: Array, limit: float, weight: float) -> Cost:
    """Each rank's load above `limit`. The square makes the busiest rank matter most."""

    def penalty(totals: Array) -> Array:
        excess = np.maximum(totals - limit, 0)
        return weight * excess * (1 + 10 * excess)

    def cost(ranks: Array) -> Array:
        totals = np.bincount(ranks, loads)[ranks]
        return penalty(totals - loads + loads[:, None]) - penalty(totals)

    return cost


def rules(experts: Array, ranks_per_node: int) -> Cost:
    """No rank holds an expert twice. Replicas keep their nodes, which decide their shares of the tokens."""
    replicated = np.bincount(experts)[experts, None] > 1

    def cost(ranks: Array) -> Array:
        held = np.zeros((experts.max() + 1, ranks.max() + 1), bool)
        held[experts, ranks] = True
        nodes = ranks // ranks_per_node
        return np.where(held[experts].take(ranks, 1) | (replicated & (nodes[:, None] != nodes)), np.inf, 0)

    return cost


def swaps(table: Array, ranks: Array, deadline: float) -> Moves:
    """The best swaps of two copies, taken greedily."""
    both = table + table.T
    partners, changes = both.argmin(1), both.min(1)
    chosen, busy = [], set[int]()
    for copy in np.argsort(changes)[: (changes < -_NOISE).sum()]:
        if busy.isdisjoint(pair := ranks[[copy, partners[copy]]].tolist()):
            chosen.append(copy)
            busy.update(pair)
    first = np.array(chosen, int)
    return np.r_[first, partners[first]], np.r_[partners[first], first]


def cycles(table: Array, ranks: Array, deadline: float) -> Moves:
    """The best set of cycles of any length among the cheapest moves: an integer program.

    There is a binary variable for each move. A copy leaves exactly if it is replaced, and a rank takes in
    one copy at most.
    """
    movers, places = _promising(table)
    changes = table[movers, places]
    taken = np.zeros(len(changes), bool)
    if (changes < -_NOISE).any() and (seconds := deadline - time.monotonic()) > _SHORTEST:
        by_copy = sparse.eye_array(len(ranks), format="csr")
        by_rank = sparse.eye_array(ranks.max() + 1, format="csr")
        surplus, entries = (by_copy[movers] - by_copy[places]).T, by_rank[ranks[places]].T
        result = milp(
            changes * 1e3,  # HiGHS ignores gains below 1e-6
            integrality=1,
            bounds=Bounds(0, 1),
            constraints=[LinearConstraint(surplus, 0, 0), LinearConstraint(entries, 0, 1)],
            options={"time_limit": seconds, "mip_rel_gap": 0.2, "node_limit": 50},
        )
        if result.x is not None and changes @ result.x.round() < -_NOISE:
            taken = result.x > 0.5
    return movers[taken], places[taken]


def _promising(table: Array) -> Moves:
    """The cheapest moves, once each copy's best way out costs about as much as its best way in.

    What is added to a copy's row and taken from its column cancels in every cycle.
    """
    movers, places = np.nonzero(np.isfinite(table))
    if len(movers) > _MOVES:
        table = np.minimum(table, 1e9)
        for _ in range(12):
            shift = (table.min(0) - table.min(1)) / 3
            table += shift[:, None] - shift
        kept = np.argpartition(table[movers, places], _MOVES)[:_MOVES]
        movers, places = movers[kept], places[kept]
    return movers, places


def descend(
    ranks: Array,
    costs: Sequence[Cost],
    deadline: float,
    finders: Sequence[Callable[[Array, Array, float], Moves]],
) -> Array:
    """Make the moves of the first finder that has some, until none has or the time is up."""
    while time.monotonic() < deadline:
        table = sum((cost(ranks) for cost in costs[1:]), costs[0](ranks))
        found = (finder(table, ranks, deadline) for finder in finders)
        if (moves := next((each for each in found if len(each[0])), None)) is None:
            break
        ranks = moved(ranks, moves)
    return ranks


def moved(ranks: Array, moves: Moves) -> Array:
    """Each copy's rank after these moves."""
    after = ranks.copy()
    after[moves[0]] = ranks[moves[1]]
    return after

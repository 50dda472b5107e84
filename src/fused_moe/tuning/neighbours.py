"""A config's neighbours: the legal configs that are one move away. Pure functions.

To let the tuner try a new switch of `Config`, add a row to `MOVES`. Tables store the moves' names.
"""

import functools
from collections.abc import Callable
from dataclasses import fields, replace
from enum import Flag, auto
from typing import Any, NamedTuple

from fused_moe.config.config import EXACT_TOKENS, ROOMY_ROWS, SCALE_GROUP, Card, Config, Tile, power_of_two
from fused_moe.config.limits import check, fit
from fused_moe.core.spec import Shape
from fused_moe.formats.packed_orders import FRAGMENT_COLS

Changes = dict[str, Any]  # new values for some fields of a config
Change = Callable[[Any], Changes]  # of a config of either kernel


class Regime(Flag):
    """What limits a call's speed."""

    LATENCY = auto()
    BANDWIDTH = auto()
    COMPUTE = auto()
    DECODING = auto()  # of quantised weights, on top of one of the others


LATENCY, BANDWIDTH, COMPUTE, DECODING = Regime
_NOWHERE = Regime(0)
_EXPERTS = ("gate_up", "down")


class Move(NamedTuple):
    """One way to change a config."""

    change: Change
    promising: Regime = _NOWHERE  # where it is tried before the other moves
    # For a move that is named after a boolean field: unless this holds, no move leaves the field on.
    needs: Callable[[Config, Shape], object] | None = None


def flip(name: str) -> Change:
    """Turn a switch."""
    return lambda config: {name: not getattr(config, name)}


def scale(name: str, factor: float) -> Change:
    """Multiply a count."""
    return lambda config: {name: max(1, int(getattr(config, name) * factor))}


def resize(*names: str, n: float = 1, k: float = 1, stages: int = 0, programs: int = 0) -> Change:
    """Scale the sides of the named tiles, and add stages and programs."""

    def change(config: Config) -> Changes:
        changes: Changes = {"programs": config.programs + programs}
        for name in names:
            tile = getattr(config, name)
            changes[name] = Tile(int(tile.n * n), int(tile.k * k), tile.stages + stages)
        return changes

    return change


def _rows(factor: float) -> Change:
    def change(config: Config) -> Changes:
        rows = power_of_two(int(config.rows * factor))
        return {"rows": rows, "tail": config.tail if config.tail < rows else 0}

    return change


def _roomy(config: Config) -> Changes:
    """Experts that overflow 64 rows by a few take the rest along, or leave it to a short tile."""
    return {64: {"rows": ROOMY_ROWS, "tail": 64}, ROOMY_ROWS: {"rows": 64, "tail": 16}}.get(config.rows, {})


def _two_programs(warps: int) -> Change:
    """128x128 tiles, two programs on each SM: one multiplies while the other waits or stores."""
    tiles = {"gate_up": Tile(64, 64, 3), "down": Tile(128, 64, 3), "router": Tile(64, 64, 3)}
    return lambda config: {"rows": 128, "programs": 2, "warps": warps, **tiles}


def _sliced(config: Config) -> Changes:
    """Warps that split a tile along K need a deep one. Those that split it along N need a wide one."""
    if config.sliced:
        tiles = dict.fromkeys(_EXPERTS, Tile(16 * config.warps, 2 * FRAGMENT_COLS, 4))
        return {"sliced": False, "rows": max(16, config.rows), **tiles}
    depth = FRAGMENT_COLS * config.warps
    return {"sliced": True, "gate_up": Tile(32, depth, 4), "down": Tile(64, depth, 4)}


def _eight_bit(config: Config) -> Changes:
    tiles = {name: Tile(max(64, getattr(config, name).n), SCALE_GROUP, 4) for name in _EXPERTS}
    return {"eight_bit": not config.eight_bit, "sliced": False, "rows": max(16, config.rows), **tiles}


def _late(config: Config) -> Changes:
    """A K step must lie within one group of scales. The down tile gains in width what it loses in depth."""
    down = Tile(min(256, config.down.n * max(1, config.down.k // SCALE_GROUP)), SCALE_GROUP, 4)
    return {"late": not config.late, "gate_up": replace(config.gate_up, k=SCALE_GROUP), "down": down}


def _chained(config: Config) -> Changes:
    """Each slice of the width writes a whole partial output, so slices should be wide."""
    gate_up = Tile(128, 64, 4) if not config.chained else Tile(64, 128, 3)
    return {"chained": not config.chained, "direct": False, "gate_up": gate_up}


# A short budget ends before the moves do, so the likeliest wins come first.
MOVES = {
    "eight bit": Move(_eight_bit, DECODING),
    "sliced": Move(_sliced, DECODING),
    "late": Move(_late, DECODING, lambda config, _: not (config.sliced or config.eight_bit)),
    "roomy": Move(_roomy, DECODING),
    "more programs": Move(resize(programs=1), DECODING),
    "fewer programs": Move(resize(programs=-1), DECODING),
    "chained": Move(_chained, BANDWIDTH | COMPUTE, lambda config, _: not (config.direct or config.eight_bit)),
    "fma": Move(flip("fma"), LATENCY, lambda config, _: config.few),
    "prefetch": Move(flip("prefetch"), LATENCY | BANDWIDTH),
    "direct": Move(flip("direct"), LATENCY, lambda config, _: config.few),
    "woven": Move(flip("woven"), LATENCY | COMPUTE, lambda _, shape: not shape.format),
    "tma": Move(flip("tma"), BANDWIDTH | COMPUTE, lambda config, _: not config.sliced),
    "pair of programs": Move(_two_programs(8), COMPUTE),
    "narrower gate_up": Move(resize("gate_up", n=0.5, k=2), LATENCY | BANDWIDTH),
    "wider down": Move(resize("down", n=2, k=0.5), LATENCY | BANDWIDTH),
    "more, shallower programs": Move(resize(*_EXPERTS, k=0.5, programs=1), LATENCY | BANDWIDTH),
    "fewer, deeper programs": Move(resize(*_EXPERTS, k=2, programs=-1), LATENCY | BANDWIDTH),
    "few": Move(flip("few"), LATENCY | BANDWIDTH),
    "ahead": Move(flip("ahead"), BANDWIDTH | COMPUTE, lambda config, _: not config.few),
    "more rows": Move(_rows(2), BANDWIDTH),
    "fewer rows": Move(_rows(0.5), BANDWIDTH | COMPUTE),
    "tail": Move(lambda config: {"tail": 0 if config.tail else config.rows // 2}, BANDWIDTH | COMPUTE),
    "wider gate_up": Move(resize("gate_up", n=2, k=0.5), LATENCY),
    "narrower down": Move(resize("down", n=0.5, k=2), LATENCY | BANDWIDTH),
    "narrower router": Move(resize("router", n=0.5, k=2), BANDWIDTH),
    "more splits": Move(scale("router_split", 2), LATENCY | BANDWIDTH),
    "fewer splits": Move(scale("router_split", 0.5), LATENCY),
    "warps": Move(lambda config: {"warps": 8 if config.warps == 4 else 4}, LATENCY),
    "larger group": Move(scale("group", 4), COMPUTE),
    "smaller group": Move(scale("group", 0.25), COMPUTE),
    "half down": Move(resize("down", n=0.5), COMPUTE),
    "pair of small programs": Move(_two_programs(4), COMPUTE),
    "fewer stages": Move(resize(*_EXPERTS, stages=-1), COMPUTE),
    "short tail": Move(lambda config: {"tail": max(16, config.rows // 4)}, COMPUTE),
    "fewer router rows": Move(scale("router_rows", 0.5), COMPUTE),
    "pdl": Move(flip("pdl")),
    "more stages": Move(resize(*_EXPERTS, stages=1)),
    "finer steps": Move(resize(*_EXPERTS, k=0.5, stages=3)),
    "more router rows": Move(scale("router_rows", 2)),
    "wider router": Move(resize("router", n=2, k=0.5)),
    "half gate_up": Move(resize("gate_up", n=0.5)),
    "half router": Move(resize("router", n=0.5)),
}
for _name in (*_EXPERTS, "router"):
    MOVES[f"double {_name}"] = Move(resize(_name, n=2))
    MOVES[f"deeper {_name}"] = Move(resize(_name, k=2, stages=-1))
    MOVES[f"shallower {_name}"] = Move(resize(_name, k=0.5, stages=1))


@functools.lru_cache(maxsize=1024)
def around(config: Config, card: Card, shape: Shape, tokens: int) -> tuple[tuple[str, Config], ...]:
    """Each move's name and the legal config that it leads to, the most promising first."""
    regime = LATENCY if config.few else BANDWIDTH if config.rows <= 64 else COMPUTE
    regime |= DECODING if shape.format else _NOWHERE
    names = sorted(MOVES, key=lambda name: not MOVES[name].promising & regime)
    reached = {name: neighbour(config, name, card, shape, tokens) for name in names}
    return tuple((name, moved) for name, moved in reached.items() if moved is not None and moved != config)


def neighbour(config: Config, move: str, card: Card, shape: Shape, tokens: int) -> Config | None:
    """`config` after a move, trimmed to the layer and to shared memory; None if that is not legal."""
    config = replace(config, **MOVES[move].change(config))
    for name, (_, _, needs) in MOVES.items():
        if needs and getattr(config, name) and not needs(config, shape):
            if name == move:
                return None
            config = replace(config, **flip(name)(config))
    tiles = (config.gate_up, config.down, config.router)
    if config.programs < 1 or any(min(tile.n, tile.k) < 16 or tile.stages < 2 for tile in tiles):
        return None
    if config.few and (config.rows > 16 or config.router_rows > 16):  # it never has more tokens than that
        return None
    try:
        config = fit(config, card, shape)
    except ValueError:
        return None
    return config if serves(config, card, shape, tokens) else None


def serves(config: Config, card: Card, shape: Shape, tokens: int) -> bool:
    """Whether the tuner may give `config` to the bucket `tokens`."""
    try:
        check(config, card, shape, tokens)
    except ValueError:
        return False
    return not config.eight_bit or tokens > EXACT_TOKENS


def difference(before: Config, after: Config) -> Changes:
    """The fields that differ, with their values in `after`."""
    names = (field.name for field in fields(before))
    return {name: getattr(after, name) for name in names if getattr(after, name) != getattr(before, name)}

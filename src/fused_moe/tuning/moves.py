"""The steps that lead from one config to another worth racing. Pure functions."""

import functools
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from fused_moe.config.config import EXACT_TOKENS, GROUP, Card, Config, Tile, check
from fused_moe.config.heuristics import fit
from fused_moe.core.spec import Shape
from fused_moe.formats.packed_orders import CHUNK

Changes = dict[str, Any]
Move = Callable[[Config], Changes]

_EXPERTS = ("gate_up", "down")


def _set(**changes: Any) -> Move:
    return lambda config: changes


def _flip(name: str) -> Move:
    return lambda config: {name: not getattr(config, name)}


def _toggle(name: str, value: int) -> Move:
    return lambda config: {name: 1 if getattr(config, name) > 1 else value}


def _scale(name: str, factor: float) -> Move:
    return lambda config: {name: max(1, int(getattr(config, name) * factor))}


def _tiles(*names: str, n: float = 1, k: float = 1, stages: int = 0, programs: int = 0) -> Move:
    """Scale the tiles' sides, and add stages and programs."""

    def move(config: Config) -> Changes:
        changes: Changes = {"programs": config.programs + programs}
        for name in names:
            tile = getattr(config, name)
            changes[name] = Tile(int(tile.n * n), int(tile.k * k), tile.stages + stages)
        return changes

    return move


def _rows(factor: float) -> Move:
    def move(config: Config) -> Changes:
        rows = int(config.rows * factor)
        return {"rows": rows, "tail": config.tail if config.tail < rows else 0}

    return move


def _pair_of_programs(warps: int) -> Move:
    """128x128 tiles, two programs an SM: one's epilogue and waits hide behind the other's product."""
    tiles = {"gate_up": Tile(64, 64, 3), "down": Tile(128, 64, 3), "router": Tile(64, 64, 3)}
    return _set(rows=128, programs=2, warps=warps, **tiles)


def _sliced(config: Config) -> Changes:
    """Warps that share a tile by columns need a deep one, and by rows a wide one."""
    if config.sliced:
        tiles = dict.fromkeys(_EXPERTS, Tile(16 * config.warps, 2 * CHUNK, 4))
        return {"sliced": False, "rows": max(16, config.rows), **tiles}
    depth = CHUNK * config.warps
    return {
        "sliced": True,
        "late": False,
        "tma": False,
        "gate_up": Tile(32, depth, 4),
        "down": Tile(64, depth, 4),
    }


def _eight_bit(config: Config) -> Changes:
    tiles = {name: Tile(max(64, getattr(config, name).n), GROUP, 4) for name in _EXPERTS}
    return {
        "eight_bit": not config.eight_bit,
        "sliced": False,
        "late": False,
        "rows": max(16, config.rows),
        **tiles,
    }


def _late(config: Config) -> Changes:
    """A step must lie within one group of scales. The down tile makes up for that in width."""
    down = Tile(min(256, config.down.n * max(1, config.down.k // GROUP)), GROUP, 4)
    return {"late": not config.late, "gate_up": replace(config.gate_up, k=GROUP), "down": down}


MOVES: dict[str, Move] = {
    "sliced": _sliced,
    "eight bit": _eight_bit,
    "late": _late,
    "few": lambda config: {"few": not config.few, "direct": False, "fma": False},
    "fma": _flip("fma"),
    "direct": _flip("direct"),
    "woven": _flip("woven"),
    "ahead": _flip("ahead"),
    "down sweep": _toggle("down_sweep", 4),
    "gate_up sweep": _toggle("gate_up_sweep", 2),
    "prefetch": _flip("prefetch"),
    "pdl": _flip("pdl"),
    "tma": _flip("tma"),
    "warps": lambda config: {"warps": 8 if config.warps == 4 else 4},
    "more programs": _tiles(programs=1),
    "fewer programs": _tiles(programs=-1),
    "fewer, deeper programs": _tiles(*_EXPERTS, k=2, programs=-1),
    "more, shallower programs": _tiles(*_EXPERTS, k=0.5, programs=1),
    "pair of programs": _pair_of_programs(8),
    "pair of small programs": _pair_of_programs(4),
    "more rows": _rows(2),
    "fewer rows": _rows(0.5),
    "tail": lambda config: {"tail": 0 if config.tail else config.rows // 2},
    "short tail": lambda config: {"tail": max(16, config.rows // 4)},
    "larger group": _scale("group", 4),
    "smaller group": _scale("group", 0.25),
    "longer down sweep": _scale("down_sweep", 2),
    "shorter down sweep": _scale("down_sweep", 0.5),
    "longer gate_up sweep": _scale("gate_up_sweep", 2),
    "more stages": _tiles(*_EXPERTS, stages=1),
    "fewer stages": _tiles(*_EXPERTS, stages=-1),
    "finer steps": _tiles(*_EXPERTS, k=0.5, stages=3),
    "more splits": _scale("router_split", 2),
    "fewer splits": _scale("router_split", 0.5),
    "more router rows": _scale("router_rows", 2),
    "fewer router rows": _scale("router_rows", 0.5),
}
for _name in (*_EXPERTS, "router"):
    MOVES |= {
        f"wider {_name}": _tiles(_name, n=2, k=0.5),
        f"narrower {_name}": _tiles(_name, n=0.5, k=2),
        f"double {_name}": _tiles(_name, n=2),
        f"half {_name}": _tiles(_name, n=0.5),
        f"deeper {_name}": _tiles(_name, k=2, stages=-1),
        f"shallower {_name}": _tiles(_name, k=0.5, stages=1),
    }

# A short budget ends before the moves do, so each regime has its likeliest wins first.
_LATENCY = (
    "fma", "prefetch", "direct", "woven", "narrower gate_up", "wider gate_up", "narrower down", "wider down",
    "more splits", "fewer, deeper programs", "more, shallower programs", "warps", "fewer splits", "few",
    "longer down sweep",
)  # fmt: skip
_BANDWIDTH = (
    "down sweep", "gate_up sweep",
    "prefetch", "tma", "more, shallower programs", "fewer, deeper programs", "narrower gate_up", "wider down",
    "more rows", "fewer rows", "few", "narrower router", "more splits", "ahead", "tail", "narrower down",
)  # fmt: skip
_COMPUTE = (
    "down sweep", "gate_up sweep",
    "woven", "ahead", "pair of programs", "tma", "tail", "fewer rows", "larger group", "smaller group",
    "half down", "pair of small programs", "fewer stages", "short tail", "prefetch", "fewer router rows",
)  # fmt: skip

_QUANTIZED = ("eight bit", "sliced", "late", "more programs", "fewer programs")


def first(config: Config, shape: Shape) -> tuple[str, ...]:
    """The moves that are most likely to matter to `config`."""
    regime = _LATENCY if config.few else _BANDWIDTH if config.rows <= 64 else _COMPUTE
    return (*(_QUANTIZED if shape.format else ()), *regime)


@functools.lru_cache(maxsize=1024)
def around(config: Config, card: Card, shape: Shape, tokens: int) -> tuple[tuple[str, Config], ...]:
    """Each move's name and the legal config that it leads to, the most promising first."""
    names = (*first(config, shape), *MOVES)
    reached = {name: apply(config, MOVES[name](config), card, shape, tokens) for name in names}
    return tuple((name, moved) for name, moved in reached.items() if moved is not None and moved != config)


def apply(config: Config, changes: Changes, card: Card, shape: Shape, tokens: int) -> Config | None:
    """`config` with the changes, trimmed to the layer and to shared memory; None if that is not legal."""
    config = replace(config, **changes)
    tiles = (config.gate_up, config.down, config.router)
    if config.programs < 1 or any(min(tile.n, tile.k) < 16 or tile.stages < 2 for tile in tiles):
        return None
    if config.few and (config.rows > 16 or config.router_rows > 16):  # it never has more tokens than that
        return None
    if (config.woven and shape.format) or (config.ahead and config.few):  # neither would change anything
        return None
    try:
        config = fit(config, card, shape)
    except ValueError:
        return None
    return config if serves(config, card, shape, tokens) else None


@functools.lru_cache(maxsize=4096)
def serves(config: Config, card: Card, shape: Shape, tokens: int) -> bool:
    try:
        check(config, card, shape, tokens)
    except ValueError:
        return False
    return not config.eight_bit or tokens > EXACT_TOKENS


def difference(before: Config, after: Config) -> Changes:
    names = (field.name for field in fields(Config))
    return {name: getattr(after, name) for name in names if getattr(after, name) != getattr(before, name)}

"""Configs of the backward kernel: what they hold, which are legal, and the default. Pure functions."""

from dataclasses import dataclass, replace
from typing import ClassVar

from fused_moe.checks import require, require_choice
from fused_moe.config.config import Card, Config, Tile, element_size, power_of_two
from fused_moe.config.limits import SIZES, room
from fused_moe.core.spec import Shape
from fused_moe.formats.packed_orders import FRAGMENT_COLS

SWEEPS = (1, 2, 4, 8, 16)
TILES = ("down", "gate_up", "outer")
_LEAST_SHARED = 48 << 10  # for a program, or its steps get too short


@dataclass(frozen=True)
class BackwardConfig:
    """Fields that `Config` has too mean the same."""

    rows: int
    down: Tile  # d_y times down: n columns of the intermediate
    gate_up: Tile  # d_gate and d_up times their matrices: n columns of d_x
    outer: Tile  # of a matrix's gradient: n columns, and k pairs in a step
    outer_rows: int
    sweep: int = 1  # blocks of a gradient that an item runs through without a pause
    tail: int = 0
    warps: int = 4
    programs: int = 1
    group: int = 1
    tma: bool = False
    pdl: bool = False
    ahead: bool = False
    few: ClassVar[bool] = False  # it has one schedule

    def forward(self) -> Config:
        """The config of the phases that are the forward pass's: select, assign and combine."""
        same = ("tail", "warps", "programs", "group", "pdl", "ahead")
        tiles = self.down, self.gate_up, Tile(16, 16, 1)
        return Config(False, self.rows, *tiles, **{name: getattr(self, name) for name in same})


def heuristic(card: Card, shape: Shape, tokens: int, routed: int = 0) -> BackwardConfig:
    """A config for the bucket `tokens`, from the card's properties alone. `routed` is as in `Spec`."""
    per_expert, hopper = tokens * shape.top_k / max(shape.experts, routed), card.capability >= 90
    rows = min(64, max(16, power_of_two(int(2 * per_expert))))
    if shape.dtype == "float32":  # on the FMA units, whose operands all sit in registers
        tile = Tile(64, 16, 3)
        config = BackwardConfig(32, tile, tile, tile, 64, programs=2)
    elif shape.format and per_expert <= 128:
        # A step decodes, and then multiplies. Only another program can do the one during the other.
        tile = Tile(128, 64, 3)
        config = BackwardConfig(rows, tile, tile, Tile(128, 32, 3), 64, sweep=8, programs=3, group=4)
    elif shape.format:
        tile = Tile(128, 64, 4)
        config = BackwardConfig(128, tile, tile, Tile(128, 32, 4), 128, sweep=8, programs=2, group=4)
    elif per_expert <= 32:  # bandwidth rules: one program streams while another fetches its item
        tile = Tile(128, 64, 4)
        config = BackwardConfig(rows, tile, tile, Tile(128, min(rows, 32), 3), 128, sweep=8, programs=2)
    else:
        tile = Tile(256 if card.capability in (90, 100) else 128, 64, 4)
        config = BackwardConfig(128, tile, tile, tile, 128, sweep=8, tail=64, warps=8, group=8)
        config = replace(config, tma=90 <= card.capability < 120, ahead=shape.width <= 4096)
    if card.shared // config.programs < _LEAST_SHARED:
        config = replace(config, programs=card.shared // _LEAST_SHARED)
    return fit(replace(config, pdl=hopper), card, shape)


def fit(config: BackwardConfig, card: Card, shape: Shape) -> BackwardConfig:
    """Trim the tiles to the layer, then to the shared memory that the card gives each program."""

    def trim(tile: Tile, columns: int) -> Tile:
        return replace(tile, n=max(16, min(tile.n, power_of_two(columns))))

    widest = max(shape.width, shape.shared_width)
    config = replace(config, down=trim(config.down, widest), gate_up=trim(config.gate_up, shape.hidden))
    most = room(card, config.programs)
    while config.outer_rows > 16 and _results_bytes(config, shape) > most // 3:
        config = replace(config, outer_rows=config.outer_rows // 2)
    for name in TILES:
        while shared_bytes(config, shape, name) > most:
            tile = getattr(config, name)
            require(tile.stages > 2 or tile.k > 16, "the card has too little shared memory for these tiles")
            shallower = tile.stages > 3 or tile.k == 16
            smaller = replace(tile, stages=tile.stages - 1) if shallower else replace(tile, k=tile.k // 2)
            config = replace(config, **{name: smaller})  # type: ignore[arg-type]
    return config


def columns(tile: Tile, quantized: bool) -> int:
    """A tile's n for a matrix. Codes are stored in runs of columns that are decoded together."""
    return max(tile.n, FRAGMENT_COLS) if quantized else tile.n


def shared_bytes(config: BackwardConfig, shape: Shape, name: str) -> int:
    """An estimate of what the loop of one of the TILES needs. The compiled kernel has the exact figure."""
    tile, size = getattr(config, name), element_size(shape)
    if name != "outer":
        return tile.stages * tile.k * (config.rows + columns(tile, bool(shape.format))) * size
    return tile.stages * tile.k * ((config.outer_rows + tile.n) * size + 4) + _results_bytes(config, shape)


def _results_bytes(config: BackwardConfig, shape: Shape) -> int:
    """A block of a gradient passes through shared memory, beside the loads of the next."""
    return min(config.outer_rows * config.outer.n * element_size(shape), 32768)


def check(config: BackwardConfig, card: Card, shape: Shape, tokens: int = 0) -> None:
    """Raise a ValueError that names the field, unless `config` can run. All buckets are alike in that."""
    choices: dict[str, tuple[object, tuple[object, ...]]] = {
        "rows": (config.rows, SIZES),
        "outer_rows": (config.outer_rows, SIZES),
        "tail": (config.tail, (0, *(size for size in SIZES if size < config.rows))),
        "sweep": (config.sweep, SWEEPS),
        "warps": (config.warps, (4, 8, 16)),
        "programs": (config.programs, tuple(range(1, 9))),
        "group": (config.group, tuple(1 << power for power in range(11))),
    }
    for name in TILES:
        tile = getattr(config, name)
        choices |= {f"{name}.n": (tile.n, SIZES), f"{name}.k": (tile.k, SIZES)}
        choices[f"{name}.stages"] = tile.stages, tuple(range(1, 9))
    for name, (value, allowed) in choices.items():
        require_choice(name, value, allowed)
    for name in ("tma", "pdl"):
        require(not getattr(config, name) or card.capability >= 90, f"{name} needs sm_90 or later")
    needed = max(shared_bytes(config, shape, name) for name in TILES)
    require(
        needed <= card.shared, f"the tiles need {needed} bytes of shared memory; the card has {card.shared}"
    )


def narrow_tile(config: BackwardConfig, shape: Shape, rank: int, inner: int, size: int) -> Tile:
    """For a product with a matrix of `rank` rows, whose elements have `size` bytes.

    It has as many bytes in flight as the layer's own tiles leave room for.
    """
    rows, own = min(64, max(16, power_of_two(rank))), element_size(shape)
    most = max(shared_bytes(config, shape, name) for name in TILES)
    columns = most // (rows * (size + own) + config.rows * own)
    k = max(16, min(16 if own == 4 else 128, power_of_two(columns // 3 + 1) // 2, power_of_two(inner)))
    return Tile(rows, k, max(1, min(columns // k, 4)))


def outer_tile(config: BackwardConfig, left: int, right: int) -> tuple[int, Tile]:
    """The rows and the tile for a gradient [left, right]. A narrow one takes more rows in its place."""
    n = max(16, min(config.outer.n, power_of_two(right)))
    rows = min(power_of_two(config.outer_rows + config.outer.n - n + 1) // 2, SIZES[-1])
    return max(16, min(rows, power_of_two(left))), replace(config.outer, n=n)


def sweep(config: BackwardConfig, card: Card, blocks: int, gradients: int) -> int:
    """The blocks in an item, for so many gradients of so many blocks. Each program gets an item."""
    return max(1, min(config.sweep, blocks, blocks * gradients // (card.sms * config.programs)))

"""What a config needs of a card, which configs are legal, and how one is made to fit. Pure functions."""

from dataclasses import fields, replace

from fused_moe.checks import require, require_choice, require_count
from fused_moe.config.config import (
    MAX_DIRECT_PAIRS,
    MAX_POSTED_LOGITS,
    ROOMY_ROWS,
    SCALE_GROUP,
    Card,
    Config,
    Tile,
    direct_columns,
    element_size,
    few_fits,
    power_of_two,
    step,
    weight_bits,
)
from fused_moe.core.spec import Shape
from fused_moe.formats.packed_orders import FRAGMENT_COLS

REGISTERS_PER_SM = 65536
RESERVED_SHARED = 1024  # what the driver takes from an SM for each resident program
SIZES = (16, 32, 64, 128, 256)
TILES = ("gate_up", "down", "router")


def room(card: Card, programs: int) -> int:
    """The shared memory for each program's tiles."""
    return card.shared // programs - 2 * RESERVED_SHARED


def shared_bytes(config: Config, shape: Shape, *tiles: str) -> int:
    """An estimate for the greediest of these tiles, or of all. The compiled kernel has the exact figure."""
    router = config.router
    needs = {
        "gate_up": _load_bytes(config, shape, config.gate_up, 2),
        "down": _load_bytes(config, shape, config.down, 1) + _results_bytes(config, shape),
        "router": router.stages * router.k * (router.n + config.router_rows) * element_size(shape),
    }
    return max(needs[name] for name in tiles or TILES)


def _results_bytes(config: Config, shape: Shape) -> int:
    """A chained item passes its results through shared memory, and holds just one tile of tokens."""
    if not config.chained:
        return 0
    tokens = config.rows * config.down.k * (config.down.stages - 1)  # that `_load_bytes` counts needlessly
    return (min(config.rows * config.down.n, 16384) - tokens * (not shape.format)) * element_size(shape)


def _load_bytes(config: Config, shape: Shape, tile: Tile, matrices: int) -> int:
    size, rows = element_size(shape), matrices * tile.n
    if not shape.format:
        return tile.stages * tile.k * (rows + config.rows) * size
    if config.eight_bit:
        return tile.stages * (SCALE_GROUP + 4) * (rows + config.rows)
    bits = weight_bits(shape, shape.format)
    columns, slices, *_ = step(config, tile, shape, [shape.format])
    scales = columns // 2 if "lut" in shape.code else columns  # bits; a table comes with no mins or zeros
    # A shared expert may have wider codes, and no shorter step.
    row = max(columns * bits + scales, FRAGMENT_COLS * 9 * bool(shape.shared_width)) // 8
    # wgmma reads a step's tokens while the next are loaded. Otherwise all is in registers by then.
    return max(1, tile.stages - (slices > 1)) * (rows * row + config.rows * columns * size)


def register_limit(config: Config) -> int | None:
    """The most registers a thread may have if `config.programs` programs are to share an SM."""
    limit = max(24, REGISTERS_PER_SM // (config.programs * config.warps * 32) // 8 * 8)
    return limit if limit < 255 else None  # given any limit, ptxas spills more readily


def check(config: Config, card: Card, shape: Shape, tokens: int) -> None:
    """Raise a ValueError that names the field, unless `config` can serve the bucket `tokens`."""
    for name in (field.name for field in fields(Config) if field.type is bool):
        require(type(getattr(config, name)) is bool, f"{name} must be true or false")
    choices: dict[str, tuple[object, tuple[int, ...]]] = {
        "rows": (config.rows, (8, *SIZES, ROOMY_ROWS) if shape.format else SIZES),
        "tail": (config.tail, (0, *SIZES)),
        "router_rows": (config.router_rows, SIZES),
        "router_split": (config.router_split, (1, 2, 4, 8, 16)),
        "warps": (config.warps, (4, 8, 16)),
        "programs": (config.programs, tuple(range(1, 9))),
    }
    for name in TILES:
        tile = getattr(config, name)
        choices[f"{name}.n"] = (tile.n, SIZES)
        choices[f"{name}.k"] = (tile.k, (*SIZES, 512))
        choices[f"{name}.stages"] = (tile.stages, tuple(range(1, 13)))
    for name, (value, allowed) in choices.items():
        require(type(value) is int, f"{name} must be an integer; got {value!r}")
        require_choice(name, value, allowed)
    require_count("group", config.group)
    require(config.group <= 1024, f"group must be at most 1024; got {config.group}")
    require(config.tail < config.rows, f"tail must be below rows, {config.rows}; got {config.tail}")
    require(not config.few or few_fits(shape, tokens), f"few cannot serve {tokens} tokens of this shape")
    require(
        not config.direct or (direct_columns(config, shape, tokens) and not shape.format),
        f"direct needs few, float weights, and a row of down.n for each of at most {MAX_DIRECT_PAIRS} pairs",
    )
    posts = config.few and tokens * shape.experts <= MAX_POSTED_LOGITS
    require(not config.fma or posts, f"fma needs few, and at most {MAX_POSTED_LOGITS} logits in all")
    if config.chained:
        require(not (config.direct or config.eight_bit), "chained cannot go with direct or eight_bit")
        require(config.down.k == config.gate_up.n, "chained needs down.k to equal gate_up.n")
        require(
            not shape.format or config.down.k >= FRAGMENT_COLS,
            f"chained needs down.k of at least {FRAGMENT_COLS} for codes",
        )
    for name in ("tma", "prefetch", "pdl"):
        require(not getattr(config, name) or card.capability >= 90, f"{name} needs sm_90 or later")
    require(not config.tma or max(config.gate_up.k, config.down.k) <= 256, "tma needs k of at most 256")
    _check_quantized(config, card, shape)
    needed = shared_bytes(config, shape)
    require(
        needed <= card.shared, f"the tiles need {needed} bytes of shared memory; the card has {card.shared}"
    )


def _check_quantized(config: Config, card: Card, shape: Shape) -> None:
    if config.sliced:
        require(shape.format and shape.dtype != "float32", "sliced needs quantised weights and 16-bit tokens")
        require(config.rows <= 32, f"sliced needs rows of at most 32; got {config.rows}")
    if config.late:
        require(
            shape.format and not (config.sliced or config.eight_bit), "late needs decoded weights, unsliced"
        )
        require(config.rows <= 32, f"late needs rows of at most 32; got {config.rows}")
    if config.rows == ROOMY_ROWS:
        other = config.few or config.eight_bit or config.chained
        require(not other, f"rows of {ROOMY_ROWS} cannot go with few, eight_bit or chained")
        require(config.tail == 64, f"rows of {ROOMY_ROWS} need a tail of 64; got {config.tail}")
    if config.eight_bit:
        require(
            has_eight_bit(card, shape), "eight_bit needs quantize_activations, and for FP8 sm_89 or later"
        )
        require(not config.few, "eight_bit cannot go with few")
        require(config.gate_up.n >= 32, f"eight_bit needs gate_up.n of at least 32; got {config.gate_up.n}")


def has_eight_bit(card: Card, shape: Shape) -> bool:
    """Whether the layer allows products in 8 bits, and the card has tensor cores for them."""
    return shape.format == "int8-a8" or (shape.format == "e4m3-a8" and card.capability >= 89)


def fit(config: Config, card: Card, shape: Shape) -> Config:
    """Trim the tiles to the layer, then to the shared memory that the card gives each program."""
    # fp32 runs on the FMA units, whose operands all sit in registers.
    deepest = 16 if shape.dtype == "float32" else 512

    def trim(tile: Tile, columns: int, inner: int) -> Tile:
        n, k = min(tile.n, power_of_two(columns)), min(tile.k, power_of_two(inner), deepest)
        return Tile(max(16, n), max(16, k), tile.stages)

    def expert(tile: Tile, columns: int, inner: int) -> Tile:
        tile = trim(tile, columns, inner)
        if not shape.format:
            return tile
        return Tile(max(tile.n, 32 * config.eight_bit), max(tile.k, FRAGMENT_COLS), tile.stages)

    router = trim(config.router, shape.experts, shape.hidden)
    config = replace(
        config,
        gate_up=expert(config.gate_up, shape.width, shape.hidden),
        down=expert(config.down, shape.hidden, shape.width),
        router=router,
        router_split=min(config.router_split, power_of_two(shape.hidden // router.k)),
    )
    if config.chained:
        gate_up = replace(config.gate_up, n=max(config.gate_up.n, FRAGMENT_COLS * bool(shape.format)))
        config = replace(config, gate_up=gate_up, down=replace(config.down, k=gate_up.n))
    while shared_bytes(config, shape) > room(card, config.programs):
        config = _smaller(config, shape)
    return config


def _smaller(config: Config, shape: Shape) -> Config:
    """One step down in shared memory, taken from the greediest phase."""
    name = max(TILES, key=lambda name: shared_bytes(config, shape, name))
    tile = getattr(config, name)
    if tile.stages > 3:
        return replace(config, **{name: replace(tile, stages=tile.stages - 1)})  # type: ignore[arg-type]
    if config.eight_bit and name != "router" and tile.n > 64:  # its step is fixed
        return replace(config, **{name: replace(tile, n=tile.n // 2)})  # type: ignore[arg-type]
    if config.chained and name == "down":  # so is this one's
        require(tile.n > 16, "the card has too little shared memory for a chained item")
        return replace(config, down=replace(tile, n=tile.n // 2))
    if config.programs > 2 or (config.programs == 2 and (tile.k <= 64 or config.eight_bit)):
        return replace(config, programs=config.programs - 1)
    require(tile.k > 16, "the card has too little shared memory for the smallest tiles")
    return replace(config, **{name: replace(tile, k=tile.k // 2)})  # type: ignore[arg-type]

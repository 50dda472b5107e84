"""Kernel configs: what they hold, what they need of a card, and which are legal. Pure functions."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from fused_moe.checks import require, require_choice, require_count
from fused_moe.core.spec import Shape
from fused_moe.formats.packed_orders import FRAGMENT_COLS
from fused_moe.formats.plain import BITS

BUCKETS = tuple(1 << power for power in range(14))  # 1 to 8192; the last also serves all that is longer
MAX_FEW_PAIRS = 128
MAX_DIRECT_PAIRS = 32
MAX_POSTED_LOGITS = 1024
EXACT_TOKENS = 8  # up to here activations keep their bits, whatever would be faster
SCALE_GROUP = 128  # columns of a token that share a scale, where activations are quantised
REGISTERS_PER_SM = 65536
RESERVED_SHARED = 1024  # what the driver takes from an SM for each resident program


def bucket(tokens: int) -> int:
    return min(power_of_two(tokens), BUCKETS[-1])


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for sm_90
    sms: int
    shared: int  # bytes of shared memory that one program may use


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 108, 166912),
    "l40s": Card("NVIDIA L40S", 89, 142, 101376),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 132, 232448),
    "h200": Card("NVIDIA H200", 90, 132, 232448),
    "b200": Card("NVIDIA B200", 100, 148, 232448),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 120, 170, 101376),
}
# Few SMs keep the interpreter quick, while work still passes between programs.
INTERPRETER = Card("Triton interpreter", 80, 2, 232448)


@dataclass(frozen=True)
class Tile:
    n: int  # weight rows of each matrix, which are output columns
    k: int  # the step along the inner dimension
    stages: int


@dataclass(frozen=True)
class Config:
    """How the kernel runs a bucket of token counts: its schedule, its tiles and its switches."""

    few: bool  # every program repeats the top-k, instead of reading sorted tables
    rows: int  # tokens in an expert tile
    gate_up: Tile
    down: Tile
    router: Tile
    router_rows: int = 16
    router_split: int = 1  # parts that the router product's inner dimension is cut into
    tail: int = 0  # a tile with at most this many tokens runs at this size; 0 for none
    warps: int = 4
    programs: int = 1  # per SM
    group: int = 1  # tiles that walk the weight rows together, to share them in L2
    tma: bool = False  # load weights by TMA where their strides allow
    prefetch: bool = False  # pull weights into L2 while waiting
    pdl: bool = False  # programmatic dependent launch
    direct: bool = False  # with few: a down item takes a few columns of every pair, and needs no combine
    woven: bool = False  # one product for gate and up, where they are halves of one tensor
    ahead: bool = False  # while many items remain, draw the next ticket before the work
    sliced: bool = False  # warps share a quantised tile by columns, not rows, where each gets 64 or more
    eight_bit: bool = False  # quantise the activations of a layer that allows it
    fma: bool = False  # with few: the router product runs on the FMA units, and programs poll its results
    late: bool = False  # scale the sums of a quantised step, not its weights, as sliced tiles always do
    chained: bool = False  # an item takes `gate_up.n` columns of the intermediate through both products


def few_fits(shape: Shape, tokens: int) -> bool:
    return tokens <= 16 and tokens * power_of_two(shape.top_k) <= MAX_FEW_PAIRS


def few_tokens(config: Config, tokens: int) -> int:
    """The tokens that the few-token kernel for this call is compiled for; 0 under the other schedule."""
    if not config.few:
        return 0
    return 1 if tokens == 1 else max(config.warps, bucket(tokens))  # top-k gives each row a warp


def direct_columns(config: Config, shape: Shape, tokens: int) -> int:
    """The output columns of a direct item; 0 without `direct`, or if the down tile cannot hold every pair."""
    pairs = few_tokens(config, tokens) * power_of_two(shape.top_k)
    return config.down.n // pairs if config.direct and 0 < pairs <= MAX_DIRECT_PAIRS else 0


def fma_rows(config: Config, experts: int, tokens: int) -> int:
    """The logits in an item under `fma`. There are at most 128 items, or 256 for two programs an SM."""
    items = 128 * min(config.programs, 2, tokens)
    return power_of_two(-(-experts * bucket(tokens) // items)) if config.fma else 0


class Step(NamedTuple):
    columns: int
    split_k: int  # above 1, each warp takes a slice of the columns, and all the rows
    scales_sums: bool = False  # and not its weights, if the format allows
    as_halves: bool = False  # as in the kernel's `Matrix`
    parts: int = 1  # of a slice, which a row's four lanes divide among them, so that each needs fewer scales


def step(config: Config, tile: Tile, shape: Shape, codes: list[str]) -> Step:
    """The K step of a product of matrices with these codes, "" for floats.

    `tile.k` is meant for the shape's format. Wider weights take shorter steps, to need no more memory.
    """
    widest = max((weight_bits(shape, code) for code in codes), default=1)
    shrink = power_of_two(-(-widest // weight_bits(shape, shape.format)))
    columns = max(tile.k // shrink, FRAGMENT_COLS if any(codes) else 16)
    sliced = config.sliced and any(codes) and columns >= FRAGMENT_COLS * config.warps
    return Step(columns, config.warps if sliced else 1, sliced or config.late)


def slices(config: Config, shape: Shape) -> int:
    """The partial outputs of each pair."""
    return -(-shape.width // config.gate_up.n) if config.chained else 1


def intermediate_group(config: Config) -> int:
    """`SCALE_GROUP` for the intermediate. A gate/up item quantises its own columns."""
    return min(SCALE_GROUP, config.gate_up.n)


def _results_bytes(config: Config, shape: Shape) -> int:
    """A chained item passes its results through shared memory, and holds just one tile of tokens."""
    if not config.chained:
        return 0
    tokens = config.rows * config.down.k * (config.down.stages - 1)  # that `_load_bytes` counts needlessly
    return (min(config.rows * config.down.n, 16384) - tokens * (not shape.format)) * _element_size(shape)


def _load_bytes(config: Config, shape: Shape, tile: Tile, matrices: int) -> int:
    size, rows = _element_size(shape), matrices * tile.n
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


def _element_size(shape: Shape) -> int:
    return 4 if shape.dtype == "float32" else 2


def weight_bits(shape: Shape, format: str) -> int:
    return BITS[format.removesuffix("-a8")] if format else 8 * _element_size(shape)


def shared_bytes(config: Config, shape: Shape) -> int:
    """An estimate of the greediest phase's shared memory. The compiled kernel has the exact figure."""
    size = _element_size(shape)
    return max(
        _load_bytes(config, shape, config.gate_up, 2),
        _load_bytes(config, shape, config.down, 1) + _results_bytes(config, shape),
        config.router.stages * config.router.k * (config.router.n * 4 + config.router_rows * size),
    )


def register_limit(config: Config) -> int | None:
    """The most registers a thread may have if `config.programs` programs are to share an SM."""
    limit = max(24, REGISTERS_PER_SM // (config.programs * config.warps * 32) // 8 * 8)
    return limit if limit < 255 else None  # given any limit, ptxas spills more readily


def check(config: Config, card: Card, shape: Shape, tokens: int) -> None:
    """Raise a ValueError that names the field, unless `config` can serve the bucket `tokens`."""
    sizes = (16, 32, 64, 128, 256)
    for name in (field.name for field in fields(Config) if field.type is bool):
        require(type(getattr(config, name)) is bool, f"{name} must be true or false")
    choices: dict[str, tuple[object, tuple[int, ...]]] = {
        "rows": (config.rows, (8, *sizes) if shape.format else sizes),
        "tail": (config.tail, (0, *sizes)),
        "router_rows": (config.router_rows, sizes),
        "router_split": (config.router_split, (1, 2, 4, 8, 16)),
        "warps": (config.warps, (4, 8, 16)),
        "programs": (config.programs, tuple(range(1, 9))),
    }
    for name in ("gate_up", "down", "router"):
        tile = getattr(config, name)
        choices[f"{name}.n"] = (tile.n, sizes)
        choices[f"{name}.k"] = (tile.k, (*sizes, 512))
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
    if config.eight_bit:
        require(
            has_eight_bit(card, shape), "eight_bit needs quantize_activations, and for FP8 sm_89 or later"
        )
        require(not config.few, "eight_bit cannot go with few")
        require(config.gate_up.n >= 32, f"eight_bit needs gate_up.n of at least 32; got {config.gate_up.n}")


def has_eight_bit(card: Card, shape: Shape) -> bool:
    return shape.format == "int8-a8" or (shape.format == "e4m3-a8" and card.capability >= 89)

"""Kernel configs: what is legal, and the heuristic for shapes that have no tuned table. Pure functions."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from fused_moe.formats.packed_orders import CHUNK
from fused_moe.formats.plain import BITS
from fused_moe.options import require, require_choice, require_count
from fused_moe.spec import Shape

BUCKETS = tuple(1 << power for power in range(14))  # 1 to 8192; the last also serves all that is longer
MAX_FEW_PAIRS = 128
MAX_DIRECT_PAIRS = 32
GROUP = 128  # columns of a token that share a scale, where activations are quantised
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


@dataclass(frozen=True)
class Tile:
    n: int  # weight rows of each matrix, which are output columns
    k: int  # the step along the inner dimension
    stages: int


@dataclass(frozen=True)
class Config:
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


def few_fits(shape: Shape, tokens: int) -> bool:
    return tokens <= 16 and tokens * power_of_two(shape.top_k) <= MAX_FEW_PAIRS


def few_tokens(config: Config, tokens: int) -> int:
    """The tokens that the few-token kernel for this call is compiled for; 0 under the other schedule."""
    if not config.few:
        return 0
    return 1 if tokens == 1 else max(config.warps, bucket(tokens))  # top-k gives each row a warp


def strip(config: Config, shape: Shape, tokens: int) -> int:
    """The output columns of a direct item; 0 without `direct`, or if the down tile cannot hold every pair."""
    pairs = few_tokens(config, tokens) * power_of_two(shape.top_k)
    return config.down.n // pairs if config.direct and 0 < pairs <= MAX_DIRECT_PAIRS else 0


class Step(NamedTuple):
    columns: int
    slices: int  # above 1, each warp takes a slice of the columns, and all the rows


def step(config: Config, tile: Tile, shape: Shape, codes: list[str]) -> Step:
    """The K step of a product of matrices with these codes, "" for floats.

    `tile.k` is meant for the shape's format. Wider weights take shorter steps, to need no more memory.
    """
    widest = max((_weight_bits(shape, code) for code in codes), default=1)
    shrink = power_of_two(-(-widest // _weight_bits(shape, shape.format)))
    columns = max(tile.k // shrink, CHUNK if any(codes) else 16)
    sliced = config.sliced and any(codes) and columns >= CHUNK * config.warps
    return Step(columns, config.warps if sliced else 1)


def hidden_group(config: Config) -> int:
    """`GROUP` for the intermediate. A gate/up item quantises its own columns."""
    return min(GROUP, config.gate_up.n)


def _product_bytes(config: Config, shape: Shape, tile: Tile, matrices: int) -> int:
    """The shared memory of an expert product."""
    size, rows = _element_size(shape), matrices * tile.n
    if not shape.format:
        return tile.stages * tile.k * (rows + config.rows) * size
    if config.eight_bit:
        return tile.stages * (GROUP + 4) * (rows + config.rows)
    bits = _weight_bits(shape, shape.format)
    columns, slices = step(config, tile, shape, [shape.format])
    # A bit a weight stands for the scales. A shared expert may have wider codes, and no shorter step.
    row = max(columns * (bits + 1), CHUNK * 9 * bool(shape.shared_width)) // 8
    # wgmma reads a step's tokens while the next are loaded. Otherwise all is in registers by then.
    return max(1, tile.stages - (slices > 1)) * (rows * row + config.rows * columns * size)


def _weight_bits(shape: Shape, format: str) -> int:
    return BITS[format.removesuffix("-a8")] if format else 8 * _element_size(shape)


def shared_bytes(config: Config, shape: Shape) -> int:
    """An estimate of the greediest phase's shared memory. The compiled kernel has the exact figure."""
    size = _element_size(shape)
    return max(
        _product_bytes(config, shape, config.gate_up, 2),
        _product_bytes(config, shape, config.down, 1),
        config.router.stages * config.router.k * (config.router.n * 4 + config.router_rows * size),
    )


def register_limit(config: Config) -> int | None:
    """The most registers a thread may have if `config.programs` programs are to share an SM."""
    limit = max(24, REGISTERS_PER_SM // (config.programs * config.warps * 32) // 8 * 8)
    return limit if limit < 255 else None  # given any limit, ptxas spills more readily


def check(config: Config, card: Card, shape: Shape, tokens: int) -> None:
    """Raise a ValueError that names the field, unless `config` can serve the bucket `tokens`."""
    sizes = (16, 32, 64, 128, 256)
    for name in ("few", "tma", "prefetch", "pdl", "direct", "woven", "ahead", "sliced", "eight_bit"):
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
        not config.direct or (strip(config, shape, tokens) and not shape.format),
        f"direct needs few, float weights, and a row of down.n for each of at most {MAX_DIRECT_PAIRS} pairs",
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
    if config.eight_bit:
        require(
            _has_eight_bit(card, shape), "eight_bit needs quantize_activations, and for FP8 sm_89 or later"
        )
        require(not config.few, "eight_bit cannot go with few")
        require(config.gate_up.n >= 32, f"eight_bit needs gate_up.n of at least 32; got {config.gate_up.n}")


def _has_eight_bit(card: Card, shape: Shape) -> bool:
    return shape.format == "int8-a8" or (shape.format == "e4m3-a8" and card.capability >= 89)


def heuristic(card: Card, shape: Shape, tokens: int) -> Config:
    """A config for the bucket `tokens`, from the card's properties alone."""
    per_expert = tokens * shape.top_k / shape.experts
    if tokens <= 8 and few_fits(shape, tokens):
        config = _few_tokens(card, shape, tokens)
    elif per_expert <= 32 or shape.dtype == "float32":
        config = _streaming(shape, tokens, per_expert)
    else:
        config = _tensor_cores(card, per_expert)
    if shape.format:
        config = _quantized(config, card, shape, tokens)
    return fit(replace(config, pdl=card.capability >= 90), card, shape)


def _element_size(shape: Shape) -> int:
    return 4 if shape.dtype == "float32" else 2


def _few_tokens(card: Card, shape: Shape, tokens: int) -> Config:
    """Latency rules: narrow the tiles until most SMs have one, and keep many bytes in flight in each."""
    tiles = min(tokens * shape.top_k, shape.experts)

    def rows_for(columns: int) -> int:
        return next((n for n in (64, 32) if tiles * columns / n >= 0.7 * card.sms), 16)

    up, down = rows_for(shape.width), rows_for(shape.hidden)
    return Config(
        few=True,
        rows=16,
        gate_up=Tile(up, 4096 // up, 5 if up == 64 else 4),
        down=Tile(down, min(256, 8192 // down), 4),
        router=Tile(16, 256, 3),
        router_split=4 if tokens * shape.experts <= 1024 else 2,
        programs=2,
    )


def _streaming(shape: Shape, tokens: int, per_expert: float) -> Config:
    """Bandwidth rules: several programs on each SM, so that one streams while another fetches its item."""
    rows = min(64, max(16, power_of_two(int(2 * per_expert))))
    return Config(
        few=False,
        rows=rows,
        gate_up=Tile(64, 64, 4),
        down=Tile(64, 128, 3) if rows == 16 else Tile(128, 64, 4),
        router=Tile(32, 128, 3) if tokens <= 256 else Tile(64, 64, 3),
        router_rows=16 if tokens <= 256 else 64,
        router_split=4 if tokens <= 64 else 2 if tokens <= 256 else 1,
        programs=3 if rows == 16 else 2,
        group=1 if rows == 16 else 4,
    )


def _tensor_cores(card: Card, per_expert: float) -> Config:
    wide = 128 if card.capability in (90, 100) else 64
    return Config(
        few=False,
        rows=128,
        tail=64,
        gate_up=Tile(wide, 64, 4),
        down=Tile(2 * wide, 64, 4),
        router=Tile(64, 128, 4),
        router_rows=64,
        warps=8,
        group=8 if per_expert > 128 else 2,
        tma=card.capability >= 90,
    )


def _quantized(config: Config, card: Card, shape: Shape, tokens: int) -> Config:
    """Expert tiles for quantised weights, in a config made for floats."""
    per_expert, narrow = tokens * shape.top_k / shape.experts, _weight_bits(shape, shape.format) < 8
    config = replace(config, direct=False, woven=False)
    if shape.dtype == "float32":
        return replace(config, rows=16, tail=0, gate_up=Tile(32, 64, 3), down=Tile(64, 64, 3), programs=2)
    if not config.few and per_expert > 8 and _has_eight_bit(card, shape):
        return _eight_bit(config, card, per_expert)
    config = replace(config, tma=False)  # with decoding, TMA needs a fence in every step
    if config.rows > 64:
        return replace(config, gate_up=replace(config.gate_up, k=64), down=replace(config.down, k=64))
    config = replace(config, tail=0, warps=4, programs=2)
    if config.rows > 16:
        k = 128 if card.capability == 90 and (narrow or config.rows < 64) else 64
        return replace(config, gate_up=Tile(64, k, 4), down=Tile(128, k, 3))
    return _decoding(config, card, shape, tokens)


def _decoding(config: Config, card: Card, shape: Shape, tokens: int) -> Config:
    """The widest tiles that leave each program an item or two.

    A step has about 100 instructions beside its decoding, so a thread should take 128 to 256 weights in it.
    """
    tiles, bits = min(tokens * shape.top_k, shape.experts), _weight_bits(shape, shape.format)

    def rows_for(columns: int, widest: int) -> int:
        choices = (n for n in (256, 128, 64, 32) if n <= widest)
        return next((n for n in choices if tiles * columns / n >= (4 if n > 32 else 2.5) * card.sms), 16)

    up, down = rows_for(shape.width, 128), rows_for(shape.hidden, 256)
    if tokens > 8 and bits < 8 and card.capability == 90 and min(up, down) >= 64:
        return replace(config, gate_up=Tile(up, 16384 // up, 4), down=Tile(down, min(256, 32768 // down), 4))

    # Every warp holds sums for all of a sliced tile.
    rows, widest = (8, 128 if bits == 4 else 64) if tokens <= 8 else (16, 64)

    def tile(n: int, matrices: int, inner: int) -> Tile:
        deep = rows == 8 and 2 * matrices * n <= widest and -inner % 512 <= inner / 8
        return Tile(n, 512 if deep else 256, 4)

    gate_up, down_tile = tile(min(up, widest // 2), 2, shape.hidden), tile(min(down, widest), 1, shape.width)
    return replace(config, rows=rows, gate_up=gate_up, down=down_tile, programs=3, sliced=True)


def _eight_bit(config: Config, card: Card, per_expert: float) -> Config:
    config = replace(config, eight_bit=True, tma=card.capability >= 90)
    if per_expert <= 48 or card.capability != 90:
        tiles = Tile(64, GROUP, 4), Tile(128, GROUP, 4)
        return replace(config, rows=64, tail=0, gate_up=tiles[0], down=tiles[1], warps=4, programs=2)
    tiles = Tile(128, GROUP, 4), Tile(256, GROUP, 4)
    return replace(config, rows=128, tail=64, gate_up=tiles[0], down=tiles[1], warps=8, programs=1)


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
        return Tile(max(tile.n, 32 * config.eight_bit), max(tile.k, CHUNK), tile.stages)

    router = trim(config.router, shape.experts, shape.hidden)
    config = replace(
        config,
        gate_up=expert(config.gate_up, shape.width, shape.hidden),
        down=expert(config.down, shape.hidden, shape.width),
        router=router,
        router_split=min(config.router_split, power_of_two(shape.hidden // router.k)),
    )
    while shared_bytes(config, shape) > card.shared // config.programs - 2 * RESERVED_SHARED:
        config = _smaller(config, shape)
    return config


def _smaller(config: Config, shape: Shape) -> Config:
    """One step down in shared memory, taken from the greediest phase."""
    least = Tile(16, 16, 1)
    bare = replace(config, gate_up=least, down=least, router=least)
    name = max(
        ("gate_up", "down", "router"),
        key=lambda name: shared_bytes(replace(bare, **{name: getattr(config, name)}), shape),
    )
    tile = getattr(config, name)
    if tile.stages > 3:
        return replace(config, **{name: replace(tile, stages=tile.stages - 1)})  # type: ignore[arg-type]
    if config.programs > 2 or (config.programs == 2 and tile.k <= 64):
        return replace(config, programs=config.programs - 1)
    require(tile.k > 16, "the card has too little shared memory for the smallest tiles")
    return replace(config, **{name: replace(tile, k=tile.k // 2)})  # type: ignore[arg-type]

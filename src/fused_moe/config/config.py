"""Kernel configs, and the sizes that follow from one. Pure functions."""

from dataclasses import dataclass
from typing import NamedTuple

from fused_moe.core.spec import Shape
from fused_moe.formats.packed_orders import FRAGMENT_COLS
from fused_moe.formats.plain import BITS

BUCKETS = tuple(1 << power for power in range(14))  # 1 to 8192; the last also serves all that is longer
MAX_FEW_PAIRS = 128
MAX_DIRECT_PAIRS = 32
MAX_POSTED_LOGITS = 1024
EXACT_TOKENS = 8  # up to here activations keep their bits, whatever would be faster
ROOMY_ROWS = 80  # the one tile that is no power of two. Decoded weights serve 64 tokens and 16 more
SCALE_GROUP = 128  # columns of a token that share a scale, where activations are quantised


def bucket(tokens: int) -> int:
    """The token count whose config serves a call."""
    return min(power_of_two(tokens), BUCKETS[-1])


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@dataclass(frozen=True)
class Card:
    """What configs need to know of a GPU."""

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
    """The block of weights in one step of a product's K loop."""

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
    """Whether a program can hold all the routes in registers."""
    return tokens <= 16 and tokens * power_of_two(shape.top_k) <= MAX_FEW_PAIRS


def few_tokens(config: Config, tokens: int) -> int:
    """The tokens that the few-token kernel for this call is compiled for; 0 under the other schedule."""
    if not config.few:
        return 0
    return 1 if tokens == 1 else max(config.warps, bucket(tokens))  # top-k gives each row a warp


def few_tiles(shape: Shape, tokens: int) -> int:
    """The experts that a call of few tokens can reach. Each usually has one tile."""
    return min(bucket(tokens) * shape.top_k, shape.experts)


def direct_columns(config: Config, shape: Shape, tokens: int) -> int:
    """The output columns of a direct item; 0 without `direct`, or if the down tile cannot hold every pair."""
    pairs = few_tokens(config, tokens) * power_of_two(shape.top_k)
    return config.down.n // pairs if config.direct and 0 < pairs <= MAX_DIRECT_PAIRS else 0


def fma_rows(config: Config, experts: int, tokens: int) -> int:
    """The logits in an item under `fma`. There are at most 128 items, or 256 for two programs an SM."""
    items = 128 * min(config.programs, 2, tokens)
    return power_of_two(-(-experts * bucket(tokens) // items)) if config.fma else 0


class Step(NamedTuple):
    """How a K loop divides its work."""

    columns: int
    split_k: int  # above 1, each warp takes a slice of the columns, and all the rows
    scales_sums: bool = False  # and not its weights, if the format allows
    as_halves: bool = False  # as in the kernel's `Matrix`
    parts: int = 1  # of a slice, which a row's four lanes divide among them, so that each needs fewer scales
    tokens: int = 0  # in a whole tile


def step(config: Config, tile: Tile, shape: Shape, codes: list[str]) -> Step:
    """The K step of a product of matrices with these codes, "" for floats.

    `tile.k` is meant for the shape's format. Wider weights take shorter steps, to need no more memory.
    """
    widest = max((weight_bits(shape, code) for code in codes), default=1)
    shrink = power_of_two(-(-widest // weight_bits(shape, shape.format)))
    columns = max(tile.k // shrink, FRAGMENT_COLS if any(codes) else 16)
    sliced = config.sliced and any(codes) and columns >= FRAGMENT_COLS * config.warps
    return Step(columns, config.warps if sliced else 1, sliced or config.late, tokens=config.rows)


def slices(config: Config, shape: Shape) -> int:
    """The partial outputs of each pair."""
    return -(-shape.width // config.gate_up.n) if config.chained else 1


def intermediate_group(config: Config) -> int:
    """`SCALE_GROUP` for the intermediate. A gate/up item quantises its own columns."""
    return min(SCALE_GROUP, config.gate_up.n)


def element_size(shape: Shape) -> int:
    """The bytes of an activation."""
    return 4 if shape.dtype == "float32" else 2


def weight_bits(shape: Shape, format: str) -> int:
    """Of a weight in this format, or in the layer's floats for ""."""
    return BITS[format.removesuffix("-a8")] if format else 8 * element_size(shape)

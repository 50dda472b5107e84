"""Configs for shapes that have no tuned table. Pure functions."""

import math
from dataclasses import replace

from fused_moe.config.config import (
    EXACT_TOKENS,
    ROOMY_ROWS,
    SCALE_GROUP,
    Card,
    Config,
    Tile,
    few_fits,
    power_of_two,
    weight_bits,
)
from fused_moe.config.limits import fit, has_eight_bit
from fused_moe.core.spec import Shape


def heuristic(card: Card, shape: Shape, tokens: int, routed: int = 0) -> Config:
    """A config for the bucket `tokens`, from the card's properties alone.

    The pairs spread over `routed` experts, if that is more than are held here.
    """
    per_expert = tokens * shape.top_k / max(shape.experts, routed)
    if tokens <= 8 and few_fits(shape, tokens):
        config = _few_tokens(card, shape, tokens, per_expert)
    elif per_expert <= 32 or shape.dtype == "float32":
        config = _streaming(shape, tokens, per_expert)
    else:
        config = _tensor_cores(card, shape, per_expert)
    if shape.format:
        config = _quantized(config, card, shape, tokens, per_expert)
    elif _is_narrow(shape) and min(per_expert, 1) * shape.experts >= card.sms / 4:
        config = _chained(config, card)
    # Every program polls every logit, which beyond this many costs more than the fence that it saves.
    config = replace(config, fma=config.few and tokens * max(shape.experts, routed) <= 512)
    if config.router_split == 1:
        config = replace(config, router_split=_router_split(config, card, shape, tokens))
    hopper = card.capability >= 90
    return fit(replace(config, pdl=hopper, prefetch=hopper and per_expert <= 128), card, shape)


def _router_split(config: Config, card: Card, shape: Shape, tokens: int) -> int:
    """As many parts as keep the router's items to one round. Top-k has to read them all."""
    items = math.ceil(tokens / config.router_rows) * math.ceil(shape.experts / config.router.n)
    fitting = min(card.sms * config.programs // items, 1024 // shape.experts)
    return next((split for split in (4, 2) if split <= fitting), 1)


def _few_tokens(card: Card, shape: Shape, tokens: int, per_expert: float) -> Config:
    """Latency rules: narrow the tiles until most SMs have one, and keep many bytes in flight in each."""
    tiles = min(per_expert, 1) * shape.experts

    def rows_for(columns: int) -> int:
        return next((n for n in (64, 32) if tiles * columns / n >= 0.7 * card.sms), 16)

    up, down = rows_for(shape.width), rows_for(shape.hidden)
    config = Config(
        few=True,
        rows=16,
        gate_up=Tile(up, 4096 // up, 5 if up == 64 else 4),
        down=_short_down(shape) or Tile(down, min(256, 8192 // down), 4),
        router=Tile(16, 256, 3),
        router_split=min(8, max(2, 2048 // power_of_two(tokens * shape.experts))),
        programs=2,
        woven=shape.dtype != "float32",
    )
    if tokens > 1 or shape.dtype == "float32" or shape.format or not shape.width:
        return config
    config = replace(config, gate_up=Tile(min(up, 32), 128, 4))
    if shape.top_k * shape.width * shape.hidden > 1 << 24:  # too long a call for one wait to matter
        return replace(config, gate_up=Tile(32, 256, 5), down=Tile(64, 256, 4), programs=1)
    if shape.width <= 256:
        return replace(config, gate_up=Tile(32, 256, 5), down=Tile(256, 64, 5), programs=1, direct=True)
    if 0.7 * card.sms <= shape.top_k * shape.width / 32 <= card.sms:  # an item for each SM, all in flight
        return replace(config, gate_up=Tile(32, 256, 5), down=Tile(64, 256, 3), programs=1, direct=True)
    return replace(config, direct=True, down=Tile(64, 128, 4))


def _is_narrow(shape: Shape) -> bool:
    return 0 < shape.width <= 128 and shape.dtype != "float32"


def _chained(config: Config, card: Card) -> Config:
    """One item takes a tile through all of a narrow expert. Weaving would add shuffles to each down block."""
    if config.rows > 64 and card.capability != 90:  # such tiles have been modelled on Hopper only
        return config
    config = replace(config, chained=True, direct=False, woven=False)
    if config.few:  # there are few tiles, so each is cut in two
        return replace(config, gate_up=Tile(64, 128, 5), down=Tile(256, 64, 5), programs=1)
    if config.rows == 16:
        return replace(config, gate_up=Tile(128, 64, 3), down=Tile(128, 128, 3))
    if config.rows <= 64:
        return replace(config, gate_up=Tile(128, 32, 5), down=Tile(64, 128, 4))
    return replace(config, down=Tile(128, 128, 4), router_rows=max(config.router.n, config.router_rows))


def _short_down(shape: Shape) -> Tile | None:
    """Down items of narrow experts are over in a step or two, so their round trips must be spread thin."""
    return Tile(256, 64, 3) if shape.width <= 128 and shape.dtype != "float32" else None


def _streaming(shape: Shape, tokens: int, per_expert: float) -> Config:
    """Bandwidth rules: several programs on each SM, so that one streams while another fetches its item."""
    rows = min(64, max(16, power_of_two(int(2 * per_expert))))
    # In tiles of 16 tokens, these would take a second round. With more experts, four parts are too large.
    many_logits = tokens * shape.experts > 1 << 16 and shape.experts <= 512
    return Config(
        few=False,
        rows=rows,
        gate_up=Tile(64, 128, 3) if rows == 16 else Tile(64, 64, 4),
        down=(_short_down(shape) or Tile(128, 128, 3)) if rows == 16 else Tile(128, 64, 4),
        router=Tile(32, 128, 3) if tokens <= 256 else Tile(64, 64, 3),
        router_rows=16 if tokens <= 256 and not many_logits else 64,
        router_split=4 if tokens <= 64 or (many_logits and tokens <= 256) else 2 if tokens <= 256 else 1,
        programs=2,
        group=1 if rows == 16 else 4,
    )


def _tensor_cores(card: Card, shape: Shape, per_expert: float) -> Config:
    wide = 128 if 90 <= card.capability < 120 else 64
    return Config(
        few=False,
        rows=128,
        tail=64,
        gate_up=Tile(wide, 64, 4),
        down=Tile(2 * wide, 64, 4),
        router=Tile(128, 64, 4) if per_expert > 128 and shape.experts > 64 else Tile(64, 128, 4),
        router_rows=64,
        warps=8,
        group=8,
        tma=card.capability >= 90,
        woven=card.capability == 90,
        ahead=shape.width <= 4096,  # long items gain nothing from it, and end less evenly
    )


def _quantized(config: Config, card: Card, shape: Shape, tokens: int, per_expert: float) -> Config:
    """Expert tiles for quantised weights, in a config made for floats."""
    narrow = weight_bits(shape, shape.format) < 8
    config = replace(config, direct=False, woven=False)
    if shape.dtype == "float32":
        return replace(config, rows=16, tail=0, gate_up=Tile(32, 64, 3), down=Tile(64, 64, 3), programs=2)
    if tokens > EXACT_TOKENS and has_eight_bit(card, shape):
        return _eight_bit(config, card, per_expert)
    config = replace(config, tma=False)  # with decoding, TMA needs a fence in every step
    if config.rows > 64 and narrow and card.capability == 90 and per_expert <= 64:
        # Half the experts overflow 64 rows, but by little. Two programs hide each other's decoding.
        config = replace(config, rows=ROOMY_ROWS, warps=4, programs=2, ahead=False, router=Tile(64, 64, 3))
        return replace(config, gate_up=Tile(64, 128, 3), down=Tile(128, 128, 3))
    if config.rows > 64:
        return replace(config, gate_up=replace(config.gate_up, k=64), down=replace(config.down, k=64))
    config = replace(config, tail=0, warps=4, programs=2)
    items = shape.experts * min(shape.width / 64, shape.hidden / 128)
    if config.rows == 32 and narrow and card.capability == 90 and items >= 4.5 * card.sms:
        # These sums leave registers for a third program, which decodes while the others wait for wgmma.
        # With fewer items, the last round is too uneven.
        return replace(config, gate_up=Tile(64, 128, 3), down=Tile(128, 128, 3), programs=3)
    if config.rows > 16:
        k = 128 if card.capability == 90 and (narrow or config.rows < 64) else 64
        return replace(config, gate_up=Tile(64, k, 4), down=Tile(128, k, 3))
    return _decoding(config, card, shape, tokens, per_expert)


def _decoding(config: Config, card: Card, shape: Shape, tokens: int, per_expert: float) -> Config:
    """The widest tiles that leave each program an item or two.

    A step has about 100 instructions beside its decoding, so a thread should take 128 to 256 weights in it.
    """
    tiles, bits = min(per_expert, 1) * shape.experts, weight_bits(shape, shape.format)

    def rows_for(columns: int) -> int:
        items_per_sm = {128: 4, 64: 4, 32: 2.5}
        return next((n for n, least in items_per_sm.items() if tiles * columns / n >= least * card.sms), 16)

    up, down = rows_for(shape.width), rows_for(shape.hidden)
    eight_rows = tokens <= 8 or (bits < 8 and per_expert <= 4 and card.capability == 90)
    if not eight_rows and bits < 8 and card.capability == 90 and min(up, down) >= 64:
        return replace(config, gate_up=Tile(up, 16384 // up, 4), down=Tile(down, 256, 4))

    # Every warp holds sums for all of a sliced tile.
    rows, widest = (8, 128 if bits <= 4 and "lut" not in shape.code else 64) if eight_rows else (16, 64)

    def tile(n: int, matrices: int, inner: int) -> Tile:
        deep = rows == 8 and 2 * matrices * n <= widest and -inner % 512 <= inner / 8
        return Tile(n, 512 if deep else 256, 4)

    if shape.hidden >= 2048:  # a second round of items costs more than wide ones
        down = max(down, 128 if tiles * shape.hidden / 128 >= 3 * card.sms else 64)
    gate_up, down_tile = tile(min(up, widest // 2), 2, shape.hidden), tile(min(down, widest), 1, shape.width)
    config = replace(config, rows=rows, gate_up=gate_up, down=down_tile, programs=3, sliced=True)
    busy = eight_rows and up > 16 and down > 64 and shape.hidden % 512 == 0 and card.capability == 90
    return _slowly_decoded(config, shape, tokens) if busy and bits < 8 else config


def _slowly_decoded(config: Config, shape: Shape, tokens: int) -> Config:
    """Where decoding sets the pace. Long slices share more scales, and a fourth program fills the waits."""
    bits, table = weight_bits(shape, shape.format), "lut" in shape.code
    if not table and (bits == 4 or (bits == 3 and tokens > 8)):  # these keep up with the memory better
        return config
    config = replace(config, gate_up=Tile(32, 512, 4), down=Tile(128 if bits < 6 else 64, 256, 4))
    if bits == (4 if table else 5) and tokens > 8:
        config = replace(config, gate_up=Tile(64, 256, 3))
    # With fewer registers, other codes spill in their loops, and the few-token schedule in every item.
    return replace(config, programs=4) if table and not config.few else config


def _eight_bit(config: Config, card: Card, per_expert: float) -> Config:
    config = replace(config, eight_bit=True, tma=card.capability >= 90)
    config = replace(config, tail=0, warps=4, programs=2)
    if config.router_rows > 16:  # three stages leave room for two programs. A wide tile reads x less often
        config = replace(config, router=Tile(128 if per_expert > 64 else 64, 64, 3))
    if per_expert <= 8:
        return replace(config, rows=16, gate_up=Tile(64, SCALE_GROUP, 3), down=Tile(256, SCALE_GROUP, 3))
    # Two programs beat one of twice the size: each scales its sums while the other multiplies.
    if per_expert > 128 and card.capability == 90:
        config = replace(config, rows=128, tail=64, router_rows=128 if per_expert > 256 else 64)
        return replace(config, gate_up=Tile(64, SCALE_GROUP, 3), down=Tile(128, SCALE_GROUP, 3))
    return replace(config, rows=64, gate_up=Tile(64, SCALE_GROUP, 4), down=Tile(128, SCALE_GROUP, 4))

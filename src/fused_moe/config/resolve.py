"""From a call to the config that it runs."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from fused_moe.config import operands, tables
from fused_moe.config.config import (
    INTERPRETER,
    MAX_POSTED_LOGITS,
    ROOMY_ROWS,
    SCALE_GROUP,
    Card,
    Config,
    Tile,
    bucket,
    few_tiles,
)
from fused_moe.config.heuristics import heuristic
from fused_moe.config.limits import check, fit, room, shared_bytes
from fused_moe.core.roles import MATRICES, ROUTED
from fused_moe.core.spec import Shape, Spec, Tensors
from fused_moe.formats.packed_orders import FRAGMENT_COLS

_CHAINED_RANK = 32
_WIDE = 64  # the fewest rows of wgmma and its successor


class Resolved(NamedTuple):
    """A call's config, and what `explain` says of it."""

    config: Config
    origin: str  # "heuristic", "override" or a table's path
    chosen: Config  # for the plain layer of the call's shape
    reasons: dict[str, str]  # for each field in which `config` differs from that


def resolve(spec: Spec, tensors: Tensors, tokens: int, card: Card, forced: Config | None = None) -> Resolved:
    """A plan stops after `adapt`. It serves layers at many addresses, on which `woven` depends."""
    chosen, origin = choose(card, spec.shape, tokens, spec.options.batch_invariant, spec.routed, forced)
    config, reasons = adapt(spec, tensors, tokens, card, chosen)
    if config.woven and not operands.interleave(spec, operands.parameters(spec, tensors), config):
        config, reasons["woven"] = replace(config, woven=False), _why_apart(spec)
    return Resolved(config, origin, chosen, reasons)


def choose(
    card: Card,
    shape: Shape,
    tokens: int,
    invariant: bool = False,
    routed: int = 0,
    forced: Config | None = None,
) -> tuple[Config, str]:
    """The config for the plain layer of a shape, and where it came from. `routed` is as in `Spec`."""
    if forced is not None:
        check(forced, card, shape, bucket(tokens))
        config, origin = forced, "override"
    elif found := tables.lookup(card, shape, bucket(tokens)):
        config, origin = found[0], str(found[1])
    else:
        config, origin = heuristic(card, shape, bucket(tokens), routed), "heuristic"
    if invariant and card is INTERPRETER:  # it rounds after each K step, not after every 16 columns
        config = replace(heuristic(card, shape, 16), few=config.few)
    return pin(config, card, shape) if invariant else config, origin


def adapt(
    spec: Spec, tensors: Tensors, tokens: int, card: Card, config: Config
) -> tuple[Config, dict[str, str]]:
    """`config` without what these tensors cannot use, and the reason for each change."""
    held, eight_bit = operands.parameters(spec, tensors), operands.eight_bit_banks(spec, config)
    reasons: dict[str, str] = {}

    def change(name: str, value: Any, reason: str) -> None:
        nonlocal config
        if getattr(config, name) != value:
            config, reasons[name] = replace(config, **{name: value}), reason

    if any(held[name].dtype != spec.dtype for name in held.keys() & {"router", "shared_router"}):
        tile = Tile(config.router.n, max(16, config.router.k // 4), 2 * config.router.stages)
        change("router", tile, "an fp32 router is split into three parts in registers, in shorter steps")
    if not eight_bit:
        reason = f"the experts' codes differ, or their scales change within {SCALE_GROUP} columns"
        change("eight_bit", False, reason)
    if spec.source != "router" or "router" in dict(spec.ranks):
        change("fma", False, "the logits do not come from a plain router")
    elif bucket(tokens) * spec.routed > MAX_POSTED_LOGITS:
        change("fma", False, f"there are more than {MAX_POSTED_LOGITS} logits")
    if config.rows == ROOMY_ROWS and (why := _why_not_roomy(spec, tensors)):
        change("tail", 16, why)
        change("rows", 64, why)
    if why := _why_unchained(spec):
        change("chained", False, why)
    if config.chained and "down" in dict(spec.ranks) and config.down.n > 64:
        change(
            "down", replace(config.down, n=config.down.n // 2), "a chained item also loads the adapter's B"
        )
    if "chained" in reasons or (config.chained and spec.shape.shared_width):
        reason = "a down item that is not chained also has tokens in each stage"
        change("down", _unchained_down(config, card, spec.shape), reason)
    if config.few and config.programs == 1 and "up" in dict(spec.ranks) and not config.chained:
        roomier = _two_programs(config, card, spec.shape, tokens)
        for name in ("programs", "gate_up", "down", "router"):
            change(name, getattr(roomier, name), "the adapters' items need programs of their own")
    if "up" in dict(spec.ranks) and (why := _why_unwoven(spec, config)):
        change("woven", False, why)
    if "down" in spec.reduced:
        change("direct", False, "down has a reduced rank")
    elif "down" in held and held["down"].stride(-1) != 1:
        change("direct", False, "down is transposed, so a strip of it would use part of each sector")
    if not any(operands.suits_tma(held[name]) for name in held.keys() & {"gate", "up", "down"}):
        change("tma", False, "no expert matrix has contiguous rows of 8 bits or more that start on 16 bytes")
    return config, reasons


def pin(config: Config, card: Card, shape: Shape) -> Config:
    """For `batch_invariant`: the nearest config that gives the same bits as all others that this returns.

    Tensor cores add 16 columns at a time into one running sum, from the first column to the last. So tile
    sizes, K steps, stages, warps, TMA and the schedule stay free, and tuned tables still apply.
    """
    if config.sliced:  # each warp would sum its own columns
        tile = Tile(_WIDE, 2 * FRAGMENT_COLS, 4)
        down = replace(tile, n=2 * _WIDE) if config.down.n >= _WIDE else replace(tile, k=4 * FRAGMENT_COLS)
        config = replace(config, gate_up=tile, down=down, programs=min(config.programs, 2))
    if 90 <= card.capability < 120 and shape.dtype != "float32":
        # Narrower tiles run on mma.sync, and PTX does not promise that it rounds as wgmma does.
        config = replace(config, gate_up=_widen(config.gate_up), down=_widen(config.down))
    config = replace(
        config,
        rows=max(config.rows, 16),
        warps=min(config.warps, 8),
        router=Tile(_WIDE, 64, 3),  # the parts of its sum end at multiples of its step
        router_rows=_WIDE,
        router_split=4,
        fma=False,
        late=False,
        sliced=False,
        direct=False,  # it would skip the rounding of each pair's output
        chained=False,  # each slice's output is rounded
    )
    # As for a layer so wide that no tile is narrowed again.
    hidden, width, experts = (max(size, _WIDE) for size in (shape.hidden, shape.width, shape.experts))
    return fit(config, card, replace(shape, hidden=hidden, width=width, experts=experts))


def _widen(tile: Tile) -> Tile:
    return tile if tile.n >= _WIDE else Tile(_WIDE, max(tile.k * tile.n // _WIDE, FRAGMENT_COLS), tile.stages)


def _two_programs(config: Config, card: Card, shape: Shape, tokens: int) -> Config:
    """Each has half the shared memory. While SMs are idle, narrower tiles keep as many bytes in flight."""
    if few_tiles(shape, tokens) * shape.width <= 16 * card.sms:
        config = replace(config, gate_up=replace(config.gate_up, n=16))
    return fit(replace(config, programs=2), card, shape)


def _unchained_down(config: Config, card: Card, shape: Shape) -> Tile:
    """The down tile, with as many of its stages as an ordinary K loop has room for."""
    tile, plain = config.down, replace(config, chained=False)
    most = room(card, config.programs)
    while tile.stages > 2 and shared_bytes(replace(plain, down=tile), shape, "down") > most:
        tile = replace(tile, stages=tile.stages - 1)
    return tile


def _why_not_roomy(spec: Spec, tensors: Tensors) -> str | None:
    shape, formats = spec.shape, [spec.formats.get(name) for name in spec.names.intersection(MATRICES)]
    if spec.ranks or not all(format and not format.order for format in formats):
        return "an expert matrix has floats, low-rank factors or reordered columns"
    if not operands.is_aligned(tensors["x"]) or math.gcd(shape.hidden, shape.width, shape.shared_width) % 8:
        return "the rows of x or of the intermediate do not start on 16 bytes"
    return None


def _why_unchained(spec: Spec) -> str | None:
    rank = dict(spec.ranks).get("down", 0)
    if spec.reduced & set(ROUTED.matrices):
        return "the experts have a reduced rank"
    if rank and ("adapters" in spec.names or rank > _CHAINED_RANK):
        return f"down has an adapter for each token, or one of a rank above {_CHAINED_RANK}"
    if "down" in spec.formats and spec.formats["down"].order:
        return "down's columns are reordered"
    if spec.shape.format and "down" not in spec.formats:
        return "down's floats would not fit beside tiles that were made for codes"
    return None


def _why_unwoven(spec: Spec, config: Config) -> str | None:
    """Of gate and up that have low-rank factors."""
    if "up" in spec.reduced or not config.few:
        return "gate and up have low-rank factors, whose sums have another layout"
    if 2 * config.gate_up.n == _WIDE:
        return "gate and up have adapters, and the woven tile would move to wgmma, which Triton 3.8 fences"
    return None


def _why_apart(spec: Spec) -> str:
    if "gate" not in spec.names:
        return "the layer has no gate"
    if not spec.formats.keys().isdisjoint(("gate", "up")):
        return "gate or up is quantised"
    return "gate and up are not cut, in that order, from one tensor of contiguous rows"

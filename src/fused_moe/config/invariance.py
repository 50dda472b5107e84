"""The part of a config that decides a token's bits, held still for a batch-invariant layer.

Tensor cores add 16 columns at a time into one running sum, from the first column to the last. So tile
sizes, K steps, stages, warps, TMA and the schedule stay free, and tuned tables still apply.
"""

from dataclasses import replace

from fused_moe.config.config import Card, Config, Tile
from fused_moe.config.heuristics import fit
from fused_moe.core.spec import Shape
from fused_moe.formats.packed_orders import CHUNK

_WIDE = 64  # the fewest rows of wgmma and its successor


def pin(config: Config, card: Card, shape: Shape) -> Config:
    """The config nearest to `config` that gives the bits of all the others that this returns."""
    if config.sliced:  # each warp would sum its own columns
        tile = Tile(_WIDE, 2 * CHUNK, 4)
        down = replace(tile, n=2 * _WIDE) if config.down.n >= _WIDE else replace(tile, k=4 * CHUNK)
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
    )
    # As for a layer so wide that no tile is narrowed again.
    hidden, width, experts = (max(size, _WIDE) for size in (shape.hidden, shape.width, shape.experts))
    return fit(config, card, replace(shape, hidden=hidden, width=width, experts=experts))


def _widen(tile: Tile) -> Tile:
    return tile if tile.n >= _WIDE else Tile(_WIDE, max(tile.k * tile.n // _WIDE, CHUNK), tile.stages)

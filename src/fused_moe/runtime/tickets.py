"""A bound on a launch's work items, whatever the routes. It sizes the grid and the trace."""

from triton import cdiv

from fused_moe.config import lora
from fused_moe.config.config import Config, slices
from fused_moe.config.operands import copies
from fused_moe.core.spec import Spec
from fused_moe.runtime.scratch import SPANS, Workspace


def most_tickets(spec: Spec, config: Config, workspace: Workspace) -> int:
    """The bound is loose: it counts some phases that the call may not have."""
    shape, chunk = spec.shape, workspace.chunk
    shared_tiles = cdiv(chunk, config.rows)

    def products(tiles: int, width: int) -> int:
        return tiles * (cdiv(width, config.gate_up.n) + cdiv(shape.hidden, config.down.n)) if width else 0

    router_blocks = cdiv(spec.routed, config.router.n) * lora.router_parts(spec, config)
    shrinks = sum(lora.shrinks(spec, config, name, chunk) for name, _ in spec.ranks)
    reorders = sum(copies(spec, config, name) for name in spec.formats)
    items = {
        "norm": chunk,
        "logits": cdiv(chunk, config.router_rows) * (router_blocks + 1),
        "posted logits": 256 * 2 * config.fma,
        "quantize": cdiv(chunk, 8) * config.eight_bit,
        "select and assign": 2 * min(chunk, SPANS),
        "shrink and reorder": (shrinks + reorders) * max(workspace.tiles, shared_tiles),
        "experts": products(workspace.tiles, shape.width) + products(shared_tiles, shape.shared_width),
        "direct": shape.hidden * config.direct,
        "combine": chunk * cdiv(shape.hidden * 2 * slices(config, shape), 256 * config.warps),
    }
    return sum(items.values()) * workspace.chunks

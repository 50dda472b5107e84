"""The adapters' tiles and scratch. They follow from the layer's own config, so nothing is tuned for them."""

import math

from fused_moe.config.config import Config, Tile, few_tiles, power_of_two, step
from fused_moe.config.limits import shared_bytes
from fused_moe.config.operands import copied, eight_bit_banks
from fused_moe.core.roles import PARAMETERS
from fused_moe.core.spec import Spec

_ALIGNMENT = 16  # columns


def router_parts(spec: Spec, config: Config) -> int:
    """The terms of each logit. An adapter has items of its own, which run beside the router's."""
    return config.router_split * (2 if spec.source == "router" and "router" in dict(spec.ranks) else 1)


def shrinks(spec: Spec, config: Config, name: str, tokens: int) -> int:
    """The items of each tile that multiply by a matrix's A."""
    rank = dict(spec.ranks).get(name, 0)
    own = rank and not (config.chained and name == "down")  # a chained item multiplies by that A itself
    blocks = math.ceil(rank / _shrink_rows(spec, config, name)) if own else 0
    return blocks * parts(spec, config, name, tokens)


def parts(spec: Spec, config: Config, name: str, tokens: int) -> int:
    """The parts that the inner dimension of a product with A is cut into.

    With few tiles, one program would take longer over a whole A than the others over the matrices.
    With more, the parts would keep every program from its weights.
    """
    if not config.few or name not in ("gate", "up") or name in spec.reduced:
        return 1
    items = 256 if config.programs > 2 else 128  # of all tiles together, which is within one round
    each = max(1, items // power_of_two(few_tiles(spec.shape, tokens)))
    return min(8, power_of_two(spec.shape.hidden // 256), each)


def shrink_tile(spec: Spec, config: Config, name: str, tokens: int, size: int) -> Tile:
    """As many bytes in flight as the layer's own tiles leave room for. `size` is that of A's elements."""
    rows, shape = _shrink_rows(spec, config, name), spec.shape
    inner = {"H": shape.hidden, "I": shape.width, "S": shape.shared_width}[PARAMETERS[name][-1]]
    block_m, inner = config.rows, math.ceil(inner / parts(spec, config, name, tokens))
    if name.endswith("router"):
        block_m, inner = config.router_rows, math.ceil(inner / config.router_split)
    held = size if size == spec.dtype.itemsize else size + 1  # a rounded step passes through memory again
    column = rows * held * (2 if name.endswith(("gate", "up")) else 1) + block_m * spec.dtype.itemsize
    columns = shared_bytes(config, shape) // column
    # fp32 operands pass through registers: on the FMA units, or to be turned into 16 bits.
    deepest = 16 if spec.dtype.itemsize == 4 else 256 if size == 2 else 32 * config.warps * 16 // rows
    k = max(16, min(power_of_two(columns // 3 + 1) // 2, power_of_two(inner), deepest))
    return Tile(rows, k, max(1, min(columns // k, math.ceil(inner / k) + 1, 6)))


def expand_step(spec: Spec, config: Config, name: str) -> int:
    """The columns of B in a step."""
    tile = _tile(config, name)
    most = 16 if spec.dtype.itemsize == 4 else 4096 // tile.n
    if name in spec.reduced:  # B takes the matrix's place in the K loop
        most = step(config, tile, spec.shape, [""]).columns
    return max(16, min(most, 256, power_of_two(dict(spec.ranks)[name])))


def waits_first(spec: Spec, config: Config, name: str) -> bool:
    """Whether down's items should wait once, and not again after their K loop.

    That pays where they are short, and no other program fills the SM meanwhile.
    """
    width = spec.shape.shared_width if name.startswith("shared_") else spec.shape.width
    short = not config.few and config.programs == 1 and width <= 2048
    return name.endswith("down") and (short or name in spec.reduced)


def low_columns(spec: Spec, config: Config, prefix: str, tokens: int) -> tuple[dict[str, int], int]:
    """Where each part starts in a bank's row of scratch, and the length of that row.

    A matrix's name stands for its product with A, and "NAME copy" for its reordered input.
    """
    ranks, starts, width = dict(spec.ranks), {}, getattr(spec.shape, prefix + "width")
    # First comes a 16-bit intermediate, if down's A needs one.
    end = width if prefix in eight_bit_banks(spec, config) and prefix + "down" in ranks else 0
    for name in (prefix + "gate", prefix + "up", prefix + "down"):
        if name in ranks:
            starts[name] = _aligned(end)
            end = starts[name] + ranks[name] * parts(spec, config, name, tokens)
        if name in copied(spec, config):
            starts[f"{name} copy"] = _aligned(end)
            if name.endswith("up") and spec.formats[name].order == "shared":
                starts[f"{name} copy"] = starts[f"{prefix}gate copy"]
            else:
                end = _aligned(end) + spec.formats[name].k
    return starts, _aligned(end)


def _aligned(columns: int) -> int:
    return math.ceil(columns / _ALIGNMENT) * _ALIGNMENT


def _tile(config: Config, name: str) -> Tile:
    return config.down if name.endswith("down") else config.gate_up


def _shrink_rows(spec: Spec, config: Config, name: str) -> int:
    """With few tokens, many small items. With many, few that each read the tokens once."""
    if config.few or name.endswith("router"):
        return 16
    return max(16, min(_tile(config, name).n, power_of_two(dict(spec.ranks)[name])))

"""How the kernel reads a call's expert matrices under a config: their K steps, types and views."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fused_moe.config.config import SCALE_GROUP, Config, Step, intermediate_group, step
from fused_moe.core.roles import BANKS, PARAMETERS
from fused_moe.core.spec import Spec, Tensors
from fused_moe.core.views import join, rows_apart
from fused_moe.formats.packed import Format
from fused_moe.formats.packed_orders import FRAGMENT_COLS

_EIGHT_BIT = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}


def parameters(spec: Spec, tensors: Tensors) -> dict[str, Tensor]:
    """Those that the kernel reads."""
    unread = spec.reduced | ({"router"} if spec.source != "router" else set())
    return {name: tensors[name] for name in PARAMETERS if name in tensors and name not in unread}


def eight_bit_banks(spec: Spec, config: Config) -> dict[str, torch.dtype]:
    """The prefixes of the banks whose activations are quantised, and the type that they get.

    All of such a bank's matrices have the layer's code, and no scale that changes within a step.
    """
    if not config.eight_bit:
        return {}
    code, formats = spec.shape.code, spec.formats

    def suits(name: str) -> bool:
        if (format := formats.get(name)) is None or format.code != code or format.order:
            return False
        return not format.per_step() or (format.per_step() == ["scales"] and format.cols % SCALE_GROUP == 0)

    banks = {bank.prefix: spec.names.intersection(bank.matrices) for bank in BANKS}
    return {bank: _EIGHT_BIT[code] for bank, names in banks.items() if names and all(map(suits, names))}


def steps(spec: Spec, config: Config) -> dict[str, Step]:
    """The K step of each expert matrix. Gate and up share theirs."""
    found: dict[str, Step] = {}
    codes = {name: format.code for name, format in spec.formats.items()}
    eight_bit = eight_bit_banks(spec, config)
    for bank in BANKS:
        products = (
            (bank.matrices[:2], config.gate_up, SCALE_GROUP),
            ((bank.down,), config.down, intermediate_group(config)),
        )
        for names, tile, group in products:
            present = [codes.get(name, "") for name in names if name in spec.names]
            chosen = Step(group, 1) if bank.prefix in eight_bit else step(config, tile, spec.shape, present)
            formats = [spec.formats.get(name) for name in names if name in spec.names]
            if chosen.split_k > 1 and spec.shape.dtype != "float32":
                chosen = chosen._replace(parts=min(_parts(format, chosen) for format in formats))
            found |= dict.fromkeys(names, chosen)
        # Decoded weights and 8-bit sums need registers of their own at each step.
        down, n = bank.down, config.down.n
        wide = n == 256 or (bank.prefix in eight_bit and config.rows * n >= 4096 * config.warps)
        if wide and spec.shape.hidden % n == 0 and down in codes and found[down].split_k == 1:
            found[down] = found[down]._replace(as_halves=True)
    if config.chained:
        found["down"] = Step(config.gate_up.n, 1, scales_sums=config.rows <= 32)
    return found


def _parts(format: Format | None, step: Step) -> int:
    """Each has 32 columns or more. With nibbles, four would meet in the same banks of shared memory."""
    if format is None or format.code_bits == 8 or run(format, step) >= FRAGMENT_COLS:
        return 1
    return min(8 // format.code_bits, step.columns // step.split_k // 32)


def copied(spec: Spec, config: Config) -> set[str]:
    """The reordered matrices whose input is copied in their order.

    For few tokens, sliced tiles gather it in their K loop instead, which saves two waits.
    """
    gathers = config.sliced and config.few
    return set() if gathers else {name for name, format in spec.formats.items() if format.order}


def copies(spec: Spec, config: Config, *names: str) -> int:
    """The items of each tile that make the copies for these matrices."""
    return math.ceil(config.rows / 16) if copied(spec, config).intersection(names) else 0


def run(format: Format, step: Step) -> int:
    """The columns of a step that share every factor."""
    return math.gcd(step.columns, *(each.cols for each in format.layouts().values() if each.cols < format.k))


def scales_sums(format: Format | None, step: Step) -> bool:
    """Whether a step's scales multiply its sums, not its weights."""
    if format is None or not (step.scales_sums and format.grouped) or "mins" in format.per_step():
        return False
    return run(format, step) * step.split_k >= step.columns


class Interleaved(NamedTuple):
    """Gate and up as one matrix."""

    matrix: Tensor
    gate_to_up: int  # as in the kernel's `Bank`


def interleave(spec: Spec, held: Tensors, config: Config) -> Interleaved | None:
    """Gate and up as one matrix, if the config asks for that and they lie in one tensor.

    Unasked, too, if they alternate in the contiguous axis, as in gpt-oss: each alone would need 2-byte loads.
    """
    if "gate" not in held or not spec.formats.keys().isdisjoint(("gate", "up")):
        return None
    gate, up = held["gate"], held["up"]
    if apart := rows_apart(gate, up) * config.woven:
        experts, width, hidden = up.shape
        return Interleaved(gate.as_strided((experts, apart + width, hidden), gate.stride()), apart)
    if (joined := join(gate, up)) and joined[0].stride(1) == 1 and joined[1] == slice(0, None, 2):
        return Interleaved(joined[0], 0)
    return None


def is_aligned(tensor: Tensor) -> bool:
    """Whether its rows are contiguous and start on 16 bytes."""
    starts = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in tensor.stride()[:-1]))
    return tensor.stride(-1) == 1 and all(start % 16 == 0 for start in starts)


def suits_tma(tensor: Tensor) -> bool:
    """Packed nibbles lie in fragments, not in rows."""
    return tensor.dtype != torch.int32 and is_aligned(tensor) and min(tensor.stride()) > 0

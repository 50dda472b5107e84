"""What transformers' fine-grained FP8 modules hold."""

from typing import Any

from torch import nn

from fused_moe.checks import require

SCALES = "_scale_inv"  # after a weight's name


def is_fp8(module: nn.Module) -> bool:
    kind = type(module)
    home = kind.__module__ == "transformers.integrations.finegrained_fp8"
    return home and kind.__name__ in ("FP8Experts", "FP8Linear")


def blocks_of(module: Any, role: str) -> dict[str, tuple[int, int]]:
    """The block of each matrix in a role's tensor."""
    require(module.block_size, f"{role} has one FP8 scale; only scales in blocks are supported")
    rows, cols = module.block_size
    if role != "gate_up":
        return {role: (rows, cols)}
    require(module.intermediate_dim % rows == 0, f"a block of {rows} rows spans gate and up")
    return dict.fromkeys(("gate", "up"), (rows, cols))

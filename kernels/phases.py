"""The phases of the layer, as a trace numbers them and a timeline names them."""

import triton.language as tl

NAMES = (
    "norm", "logits", "select", "assign", "gate/up", "down", "combine", "shared gate/up", "shared down",
    "quantize", "shrink", "gate/up and down", "reorder",
)  # fmt: skip
(
    NORM, LOGITS, SELECT, ASSIGN, GATE_UP, DOWN, COMBINE, SHARED_GATE_UP, SHARED_DOWN,
    QUANTIZE, SHRINK, CHAIN, REORDER,
) = map(tl.constexpr, range(len(NAMES)))  # fmt: skip

"""Copies a tile's inputs in the order of a matrix's columns, once for all the items that multiply them.

Sliced tiles have no copy. Their K loops gather the few values themselves, which saves a wait.
"""

import triton
import triton.language as tl

from .bundles import Block, Packed
from .quant.planes import load_order

VALUES = tl.constexpr(8192)  # that pass through shared memory at once, unless a row has more


@triton.constexpr_function
def step(pairs: int, inner: int) -> int:
    """How many of an item's pairs are copied at once."""
    return max(1, min(VALUES.value // triton.next_power_of_2(inner), pairs))


@triton.jit
def pick(pairs: tl.tensor, live: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """So many of a tile's pairs, with -1 for none."""
    rows = first + tl.arange(0, COUNT)
    picked = tl.gather(tl.where(live, pairs, -1), tl.minimum(rows, pairs.shape[0] - 1), 0)
    return tl.where(rows < pairs.shape[0], picked, -1)


@triton.jit
def copy(x: tl.tuple, live: tl.tensor, low: tl.tensor, matrix: Packed, block: Block) -> None:
    """`x` is as for `gemm.multiply`, and `low` points to the same pairs' scratch."""
    if matrix is not None and matrix.code != 0 and matrix.copy >= 0:
        PADDED: tl.constexpr = triton.next_power_of_2(block.inner)
        columns = tl.arange(0, PADDED)[None, :]
        mask = live[:, None] & (columns < block.inner)
        values = tl.load(x[0][:, None] + columns.to(tl.int64) * x[1], mask, 0.0)
        places = tl.arange(0, live.shape[0])[:, None] * PADDED + load_order(
            matrix.order, block, columns, True
        )
        # A flat gather goes through shared memory. From global memory, each value would cost a line.
        values = tl.gather(tl.ravel(values), tl.ravel(places), 0).reshape(mask.shape)
        tl.store(low[:, None] + (columns + matrix.copy), values, mask)

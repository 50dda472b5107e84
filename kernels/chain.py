"""Gate/up and down in one item. The intermediate never leaves the SM, and no down item waits for it.

An item takes a slice of its expert's width through both products, and writes a partial output for each pair.
"""

import triton
import triton.language as tl

from . import adapters
from .bundles import Bank, Block, Chunk, Item, Job, Routes
from .experts import Task, add_bias, intermediate
from .gemm import multiply_step
from .memory import store_rows
from .portable import narrow, opaque


@triton.jit
def tile(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    H: tl.constexpr = job.layer.hidden
    N: tl.constexpr = job.tiling.down.n
    SLICE: tl.constexpr = job.tiling.gate_up.n
    values = intermediate(job, chunk, bank, routes, task)
    if bank.width % SLICE != 0:
        values = tl.where(task.row + tl.arange(0, SLICE)[None, :] < bank.width, values, 0.0)
    values = narrow(values, job.scratch.partial.dtype.element_ty)
    if bank.down_adapter is not None:
        low = adapters.shrink_step(bank.down_adapter, values, task.expert, task.row, bank.width)
    rows = task.pairs * bank.slices + task.row // SLICE
    # With no K loop inside it, this loop loads the next blocks while it stores one.
    for step in tl.range(opaque(triton.cdiv(H, N)), num_stages=job.tiling.down.stages):
        row = step * N
        columns = row + tl.arange(0, N)
        out = multiply_step(
            values, Block(task.expert, row, N, H, bank.width), task.row, bank.down, job.tma.down
        )
        if bank.down_adapter is not None:
            out += adapters.expand_step(bank.down_adapter, low, task.expert, row, N, H)
        out = add_bias(out, bank.down_bias, task.expert, columns, tl.where(task.row == 0, H, 0))
        if not job.layer.weight_on_input:
            out *= task.weights[:, None]
        store_rows(job.scratch.partial, rows, task.live, columns, H, out)

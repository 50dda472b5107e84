"""Low-rank products `scale * (x . A) . B`, where each token has its own slot of A and B.

`shrink` computes the left half once for each pair, in an item that runs beside the matrix's own items.
Those `expand` it into their sums after their K loop, by when it has usually long been there.
"""

import triton
import triton.language as tl

from . import sync
from .bundles import Adapter, Block, Chunk, Job, Matrix, Tile
from .gemm import multiply, multiply_step, product, swaps
from .memory import layer_input, load_tokens, load_vector
from .portable import condition, dot, narrow, only_if, uniform, widen


@triton.jit
def choose(job: Job, chunk: Chunk, adapter: Adapter, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Each token's slot. The number of slots stands for none."""
    if adapter is None:
        return 0
    elif job.inputs.adapters is None:
        return tl.where(live, 0, adapter.slots)
    else:
        slots = load_tokens(job.inputs.adapters, chunk, tokens, tl.zeros_like(tokens), live)
        return tl.where(live & (slots >= 0) & (slots < adapter.slots), slots, adapter.slots).to(tl.int32)


@triton.jit
def shrink(
    job: Job,
    x: tl.tuple,
    slots: tl.tensor,
    low: tl.tensor,
    block: Block,
    first: Adapter,
    second: Adapter,
    part: tl.tensor = 0,
) -> None:
    """Write a part of a block of `scale * (x . A)` for one or two adapters, in the pairs' rows, `low`."""
    columns, low = block.row + tl.arange(0, block.n), low + part * first.rank
    slot = _next(job, first, slots, -1)
    while condition(slot < first.slots, disable_licm=True):
        scale_one = load_vector(first.scales, 0, slot, True)
        if second is not None:
            scale_two = load_vector(second.scales, 0, slot, True)
        one, two = _times_a(x, slots == slot, block, slot, first, second, part, first.parts)
        store(low + first.column, slots == slot, columns, first.rank, one * scale_one)
        if second is not None:
            store(low + second.column, slots == slot, columns, first.rank, two * scale_two)
        slot = _next(job, first, slots, slot)


@triton.jit
def expand(
    job: Job,
    slots: tl.tensor,
    low: tl.tensor,
    shrunk: tl.tuple,
    block: Block,
    tile: Tile,
    one: tl.tensor,
    first: Adapter,
    two: tl.tensor,
    second: Adapter = None,  # type: ignore[assignment]  # Triton cannot compile a union
) -> tl.tuple:
    """Add `low . B` to the sums of one or two products. `shrunk` is the counter and the count to wait for.

    It waits even if no token has an adapter, so that no shrink item outlives its chunk.
    """
    if first.alone:
        if not first.waits_first:
            sync.wait(*shrunk)
        one, _ = multiply((low + first.column, 1), slots == 0, block, tile, first.b)
        if second is not None:
            two, _ = multiply((low + second.column, 1), slots == 0, block, tile, second.b)
        return one, two
    else:
        return _add(job, slots, low, shrunk, block, one, first, two, second)


@triton.jit
def _add(
    job: Job,
    slots: tl.tensor,
    low: tl.tensor,
    shrunk: tl.tuple,
    block: Block,
    one: tl.tensor,
    first: Adapter,
    two: tl.tensor,
    second: Adapter,
) -> tl.tuple:
    SWAP: tl.constexpr = swaps(slots.shape[0], first.decoded)  # or the sums would change their layout
    K: tl.constexpr = first.b.step
    STEPS: tl.constexpr = triton.cdiv(first.rank, K)
    if SWAP:
        one = tl.trans(one)
        if second is not None:
            two = tl.trans(two)
    rows = block.row + tl.arange(0, block.n)
    slot, step = _next(job, first, slots, -1), 0
    while condition((step == 0) | (slot < first.slots), disable_licm=True):
        inner = step % STEPS * K + tl.arange(0, K)[None, :]
        b_one = _load_b(first, block.expert, slot, rows, block.rows, inner)
        if second is not None:
            b_two = _load_b(second, block.expert, slot, rows, block.rows, inner)
        if not first.waits_first and step == 0:
            sync.wait(*shrunk)
        mask = only_if(slots == slot, slot < first.slots)[:, None] & (inner < first.rank)
        low_one = _load_low(first, low[:, None] + inner, mask)
        if second is not None:
            low_two = _load_low(second, low[:, None] + inner, mask)
        one = _step(one, low_one, b_one, step, SWAP)
        if second is not None:
            two = _step(two, low_two, b_two, step, SWAP)
        step += 1
        if step % STEPS == 0:
            slot = _next(job, first, slots, slot)
    if SWAP:
        one = tl.trans(one)
        if second is not None:
            two = tl.trans(two)
    return one, two


@triton.jit
def _load_low(adapter: Adapter, pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if adapter.parts == 1:
        return tl.load(pointers + adapter.column, mask, 0)
    else:
        loaded: tl.tuple = ()
        for part in tl.static_range(adapter.parts):
            loaded += (tl.load(pointers + (adapter.column + part * adapter.rank), mask, 0),)
        total = widen(loaded[0])
        for part in tl.static_range(1, adapter.parts):
            total += widen(loaded[part])
        return narrow(total, loaded[0].dtype)


@triton.jit
def _step(sums: tl.tensor, low: tl.tensor, b: tl.tensor, step: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if b.dtype != low.dtype:
        b = narrow(b, low.dtype)
    # Triton would copy each operand to shared memory right after its load, so that no two loads overlap.
    low, b = tl.where(step >= 0, low, tl.zeros_like(low)), tl.where(step >= 0, b, tl.zeros_like(b))
    return product(sums, low, b, SWAP)


@triton.jit
def expand_each(
    adapter: Adapter,
    slots: tl.tensor,
    low: tl.tensor,
    shrunk: tl.tuple,
    experts: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """As `expand`, for single outputs, each with its own pair, expert and row of B."""
    total = tl.zeros(slots.shape, tl.float32)
    for k in range(0, adapter.rank, adapter.b.step):
        inner = k + tl.arange(0, adapter.b.step)[None, :]
        b = _load_b(adapter, experts[:, None], slots[:, None], rows, ROWS, inner)
        if k == 0:
            sync.wait(*shrunk)
        mask = (slots < adapter.slots)[:, None] & (inner < adapter.rank)
        total += tl.sum(widen(tl.load(low[:, None] + adapter.column + inner, mask, 0)) * widen(b), 1)
    return total


@triton.jit
def shrink_step(
    adapter: Adapter, x: tl.tensor, expert: tl.tensor, k: tl.tensor, INNER: tl.constexpr
) -> tl.tensor:
    """`scale * (x . A)` in the first slot, for tokens that are at hand. They meet A's columns from k on."""
    N: tl.constexpr = max(triton.next_power_of_2(adapter.rank), 16)
    low = multiply_step(x, Block(expert, 0, N, adapter.rank, INNER, rounded=True), k, adapter.a)
    return narrow(low * load_vector(adapter.scales, 0, tl.zeros_like(k), True), x.dtype)


@triton.jit
def expand_step(
    adapter: Adapter, low: tl.tensor, expert: tl.tensor, row: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """What `shrink_step` gave, times N rows of B."""
    return multiply_step(low, Block(expert, row, N, ROWS, adapter.rank, rounded=True), 0, adapter.b)


@triton.jit
def logits(
    job: Job,
    chunk: Chunk,
    adapter: Adapter,
    tokens: tl.tensor,
    live: tl.tensor,
    block: Block,
    part: tl.tensor = 0,
    PARTS: tl.constexpr = 1,
) -> tl.tensor:
    """A router's whole update, over one part of the inner dimension. It stays in fp32, and in registers."""
    N: tl.constexpr = adapter.tile.n
    total = tl.zeros((live.shape[0], block.n), tl.float32)
    slots = choose(job, chunk, adapter, tokens, live)
    slot = _next(job, adapter, slots, -1)
    while condition(slot < adapter.slots, disable_licm=True):
        for k in range(0, adapter.rank, N):
            rows, inner = block.row + tl.arange(0, block.n), k + tl.arange(0, N)[None, :]
            b, scale = (
                _load_b(adapter, 0, slot, rows, block.rows, inner),
                load_vector(adapter.scales, 0, slot, True),
            )
            low, _ = _times_a(
                layer_input(job, chunk, tokens), slots == slot, Block(0, k, N, adapter.rank, block.inner),
                slot, adapter, None, part, PARTS,
            )  # fmt: skip
            total = dot(low, tl.trans(widen(b) * scale), total)
        slot = _next(job, adapter, slots, slot)
    return total


@triton.jit
def store(rows: tl.tensor, live: tl.tensor, columns: tl.tensor, N: tl.constexpr, values: tl.tensor) -> None:
    mask = live[:, None] & (columns < N)[None, :]
    tl.store(rows[:, None] + columns[None, :], narrow(values, rows.dtype.element_ty), mask)


@triton.jit
def _next(job: Job, adapter: Adapter, slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    """The lowest of these slots above `after`. A tile pays only for the slots that its tokens use."""
    if job.inputs.adapters is None:
        return tl.where(after < 0, 0, adapter.slots)
    else:
        return uniform(tl.min(tl.where(slots > after, slots, adapter.slots)))


@triton.jit
def _times_a(
    x: tl.tuple,
    live: tl.tensor,
    block: Block,
    slot: tl.tensor,
    first: Adapter,
    second: Adapter,
    part: tl.tensor = 0,
    PARTS: tl.constexpr = 1,
) -> tl.tuple:
    slot = slot.to(tl.int64)
    return multiply(
        x, live, block, first.tile,
        Matrix(first.a.ptr + slot * first.a_slot, *first.a[1:]), None,
        None if second is None else Matrix(second.a.ptr + slot * second.a_slot, *second.a[1:]), None,
        part, PARTS,
    )  # fmt: skip


@triton.jit
def _load_b(
    adapter: Adapter,
    expert: tl.tensor,
    slot: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    inner: tl.tensor,
) -> tl.tensor:
    start = adapter.b.ptr + (
        tl.cast(expert, tl.int64) * adapter.b.expert + slot.to(tl.int64) * adapter.b_slot
    )
    offsets = rows.to(tl.int64)[:, None] * adapter.b.row + inner.to(tl.int64) * adapter.b.col
    mask = only_if((rows < ROWS)[:, None] & (inner < adapter.rank), slot < adapter.slots)
    return tl.load(start + offsets, mask, 0)

"""Takes the gradients of one tile of pairs back through its expert.

Down's result is never needed. The routing weight can as well multiply down's input, and its gradient is then
that input times the input's own gradient.
"""

import triton
import triton.language as tl

from .. import adapters, assign
from ..activations import activate
from ..bundles import Adapter, Block, Chunk, Item, Job, Matrix, Routes
from ..experts import Task, add_bias
from ..gemm import multiply
from ..memory import store_rows
from ..portable import narrow, only_if, widen
from . import rows
from .activations import gated_slopes, slope
from .bundles import Bank, Pullback, Rows, Several, Shrink, Term

PIECE = tl.constexpr(16)  # values of a thread that the activation's epilogue works on at one time
AHEAD = tl.constexpr(3)  # pieces whose loads are in flight meanwhile


@triton.jit
def through_down(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    """From d_y to a block of d_gate and d_up, and its term of the routing weights' gradient."""
    weights = task.weights
    if bank.weights is not None:
        weights = rows.load_column(bank.weights, task.pairs, task.live)
    if len(weights.shape) == 1:
        weights = weights[:, None]
    # Rounding frees half of its registers for the epilogue.
    d_intermediate = narrow(_pull(job, chunk, bank.down, task), bank.up.ptr.dtype.element_ty)
    d_weights = _through_activation(job, bank, task, weights, d_intermediate)
    if bank.d_weights is not None:
        tl.store(rows.starts(bank.d_weights, task.pairs) + task.row // bank.down.tile.n, d_weights, task.live)


@triton.jit
def through_down_bias(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    """The last term of the routing weights' gradient: d_y times down's bias, which is a matrix of one row."""
    terms, _ = multiply(
        (rows.starts(bank.d_y, task.pairs), 1),
        task.live,
        Block(task.expert, 0, bank.bias_tile.n, tl.constexpr(1), job.layer.hidden),
        bank.bias_tile,
        bank.down_bias,
    )
    last = rows.starts(bank.d_weights, task.pairs) + (bank.d_weights.columns - 1)
    tl.store(last, tl.sum(terms, 1), task.live)


@triton.jit
def through_gate_up(job: Job, chunk: Chunk, item: Item, bank: Bank, routes: Routes, task: Task) -> None:
    """From d_gate and d_up to a block of each pair's part of d_x, for the combine."""
    partial = job.scratch.shared_partial if routes is None else job.scratch.partial
    columns = task.row + tl.arange(0, bank.gate_up.tile.n)
    store_rows(
        partial, task.pairs, task.live, columns, job.layer.hidden, _pull(job, chunk, bank.gate_up, task)
    )


@triton.jit
def shrink(job: Job, chunk: Chunk, index: tl.tensor, shrinks: Several, routes: Routes) -> None:
    """A block of the narrow product of one of `shrinks`. Pairs that have no adapter are left unwritten."""
    N: tl.constexpr = shrinks.each[0].adapter.tile.n
    BLOCKS: tl.constexpr = triton.cdiv(shrinks.each[0].rank, N)
    tile, chosen = index // BLOCKS // shrinks.length, index // BLOCKS % shrinks.length
    pointers = _pointers(shrinks.each[0])
    for member in tl.static_range(1, shrinks.length):
        if chosen == member:
            pointers = _pointers(shrinks.each[member])
    expert, size = assign.tile_head(job, chunk, routes, tile)
    pairs, live, _ = assign.tile_pairs(job, routes, tile, size, job.tiling.block_m)
    _shrink(job, chunk, shrinks.each[0], expert, index % BLOCKS * N, pairs, live, *pointers)


@triton.jit
def _pointers(what: Shrink) -> tl.tuple:
    return what.rows.ptr, what.low.ptr, what.adapter.a.ptr, what.adapter.scales.ptr


@triton.jit
def _shrink(
    job: Job,
    chunk: Chunk,
    what: Shrink,
    expert: tl.tensor,
    row: tl.tensor,
    pairs: tl.tensor,
    live: tl.tensor,
    source: tl.tensor,
    low: tl.tensor,
    a: tl.tensor,
    scales: tl.tensor,
) -> None:
    adapters.shrink(
        job,
        (rows.starts(Rows(source, *what.rows[1:]), pairs), what.rows.col),
        adapters.choose(job, chunk, what.adapter, pairs // what.choices, live),
        rows.starts(Rows(low, *what.low[1:]), pairs),
        Block(expert, row, what.adapter.tile.n, what.rank, what.rows.columns, rounded=True),
        Adapter(
            Matrix(a, *what.adapter.a[1:]), what.adapter.b, Matrix(scales, *what.adapter.scales[1:]),
            *what.adapter[3:],
        ),
        None,
    )  # fmt: skip


@triton.jit
def _pull(job: Job, chunk: Chunk, pullback: Pullback, task: Task) -> tl.tensor:
    sums = _add_term(job, pullback, pullback.terms.each[0], task, None)
    for index in tl.static_range(1, pullback.terms.length):
        sums = _add_term(job, pullback, pullback.terms.each[index], task, sums)
    for index in tl.static_range(pullback.shrinks.length):
        sums = _add_update(job, chunk, pullback, pullback.shrinks.each[index], task, sums)
    return sums


@triton.jit
def _add_term(job: Job, pullback: Pullback, term: Term, task: Task, sums: tl.tensor) -> tl.tensor:
    total, _ = multiply(
        (rows.starts(term.rows, task.pairs), term.rows.col),
        task.live,
        Block(task.expert, task.row, pullback.tile.n, pullback.columns, term.rows.columns, transposed=True),
        pullback.tile,
        term.matrix,
        None if term.tma < 0 else job.tma[term.tma],
        start=sums,
    )
    return total


@triton.jit
def _add_update(
    job: Job, chunk: Chunk, pullback: Pullback, what: Shrink, task: Task, sums: tl.tensor
) -> tl.tensor:
    slots = adapters.choose(job, chunk, what.adapter, task.pairs // what.choices, task.live)
    total, _ = adapters.expand(
        job, slots, rows.starts(what.low, task.pairs), (),
        Block(task.expert, task.row, pullback.tile.n, pullback.columns, what.rank), pullback.tile,
        sums, what.adapter, sums,
    )  # fmt: skip
    return total


@triton.jit
def _through_activation(
    job: Job, bank: Bank, task: Task, weights: tl.tensor, d_intermediate: tl.tensor
) -> tl.tensor:
    """Returns the sum for the routing weights. A whole tile would spill, so it goes in pieces."""
    pieces = _pieces(d_intermediate, job.tiling.threads)
    N: tl.constexpr = pieces[0].shape[1]
    total = tl.zeros(task.pairs.shape, tl.float32)
    saved: tl.tuple = ()
    for index in tl.static_range(min(AHEAD, len(pieces))):
        saved += (_load_saved(bank, task, task.row + index * N, N),)
    for index in tl.static_range(len(pieces)):
        if index + AHEAD < len(pieces):  # the compiler would not move these loads above the stores
            saved += (_load_saved(bank, task, task.row + (index + AHEAD) * N, N),)
        first = task.row + index * N
        terms = _piece(job, bank, task, weights, widen(pieces[index]), first, *saved[index])
        if bank.width % bank.down.tile.n != 0:
            terms = tl.where(first + tl.arange(0, N)[None, :] < bank.width, terms, 0.0)
        total += tl.sum(terms, 1)
    return total


@triton.jit
def _pieces(tile: tl.tensor, THREADS: tl.constexpr) -> tl.tuple:
    M: tl.constexpr = tile.shape[0]
    N: tl.constexpr = tile.shape[1]
    if M * N > PIECE * THREADS and N > 32:
        left, right = tl.split(tile.reshape(M, 2, N // 2).permute(0, 2, 1))
        return _pieces(left, THREADS) + _pieces(right, THREADS)
    else:
        return (tile,)


@triton.jit
def _live(bank: Bank, task: Task, first: tl.tensor) -> tl.tensor:
    """A whole piece may lie past the end."""
    return task.live if bank.width % bank.down.tile.n == 0 else only_if(task.live, first < bank.width)


@triton.jit
def _load_saved(bank: Bank, task: Task, first: tl.tensor, N: tl.constexpr) -> tl.tuple:
    columns, live = first + tl.arange(0, N), _live(bank, task, first)
    up = rows.load(bank.up, task.pairs, live, columns)
    return up if bank.gate is None else rows.load(bank.gate, task.pairs, live, columns), up


@triton.jit
def _piece(
    job: Job,
    bank: Bank,
    task: Task,
    weights: tl.tensor,
    d_intermediate: tl.tensor,
    first: tl.tensor,
    gate_product: tl.tensor,
    up_product: tl.tensor,
) -> tl.tensor:
    columns, live = first + tl.arange(0, d_intermediate.shape[1]), _live(bank, task, first)
    gate_product, up_product = widen(gate_product), widen(up_product)
    before, after = (weights, 1.0) if bank.weight_on_input else (1.0, weights)
    up = add_bias(up_product * before, bank.up_bias, task.expert, columns, bank.width)
    d_activated = d_intermediate * after
    if bank.d_activations is not None:
        d_activated += widen(rows.load(bank.d_activations, task.pairs, live, columns))

    if bank.gate is None:
        intermediate = activate(job.layer.activation, None, up)
        d_up = d_activated * slope(job.layer.activation, up)
        by_input = d_up * up_product
    else:
        gate = add_bias(gate_product * before, bank.gate_bias, task.expert, columns, bank.width)
        intermediate = activate(job.layer.activation, gate, up)
        by_gate, by_up = gated_slopes(job.layer.activation, gate, up)
        d_gate, d_up = d_activated * by_gate, d_activated * by_up
        by_input = d_gate * gate_product + d_up * up_product
        rows.store(bank.d_gate_bias, task.pairs, live, columns, d_gate)
        if bank.interleaved:
            both = tl.interleave(d_gate * before, d_up * before)
            rows.store(bank.d_up, task.pairs, live, 2 * first + tl.arange(0, both.shape[1]), both)
        else:
            rows.store(bank.d_gate, task.pairs, live, columns, d_gate * before)
    if not bank.interleaved:
        rows.store(bank.d_up, task.pairs, live, columns, d_up * before)
    rows.store(bank.d_up_bias, task.pairs, live, columns, d_up)
    rows.store(bank.intermediate, task.pairs, live, columns, intermediate * after)
    return by_input if bank.weight_on_input else d_intermediate * intermediate

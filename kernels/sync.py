"""Tickets, waits and releases: all of the kernel's synchronisation between programs.

Programs draw tickets from one counter, and tickets are numbered in dependency order. What callers owe:

* Wait only for work with a lower ticket. A running program holds each of those, so no launch can
  deadlock, however few of its programs are resident.
* Read another item's results only after a `wait` on the counter that it returned to `drain`, and
  only through pointers. A wait does not order TMA loads. What it has `post`ed can be `collect`ed instead.
* Wait outside K loops, or Triton stops pipelining them.
* Give `drain` the same item counts in every program.

The semaphores outlive the launch. They are the ticket word and two sides of counters. A launch uses one side
and clears the other, so it needs no memset, and no epoch from the host that a graph would freeze.
"""

import triton
import triton.language as tl

from .bundles import Chunk, Item, Job
from .portable import admit_successor, await_predecessor, clock, condition, only_if, uniform

# A chunk's counters, 64 bytes apart. Each counts finished items, except TILES, which holds a number.
NORMED = tl.constexpr(0)
QUANTIZED = tl.constexpr(8)
SCORED = tl.constexpr(16)
SHARED_SCORED = tl.constexpr(32)
SELECTED = tl.constexpr(48)
ASSIGNED = tl.constexpr(64)
TILES = tl.constexpr(65)
SHARED_READY = tl.constexpr(80)
PROJECTED = tl.constexpr(96)
COMBINED = tl.constexpr(112)
COUNTERS = tl.constexpr(128)
# Among the semaphores, the ready counters of the few-token schedule's tiles follow, and then the mailbox.
LINE = tl.constexpr(32)  # words. Polls of one line take turns
TILE_LINES = tl.constexpr(16)
MAILBOX = tl.constexpr(COUNTERS.value + TILE_LINES.value * LINE.value)
SIDE = tl.constexpr(MAILBOX.value + 1024)
SEMAPHORE_WORDS = LINE.value + 2 * SIDE.value

TICKET_BITS = tl.constexpr(30)  # the bit above them names the side
TICKET_MASK = tl.constexpr((1 << TICKET_BITS.value) - 1)

# The columns of a ticket's row in the trace.
PROGRAM = tl.constexpr(0)
PHASE = tl.constexpr(1)
DRAWN = tl.constexpr(2)
READY = tl.constexpr(3)
DONE = tl.constexpr(4)
RECORD = tl.constexpr(5)


@triton.jit
def enter(job: Job, private: tl.tensor) -> tl.tuple:
    """Draw this program's first ticket. Returns it, and the counters of the launch's side.

    The previous kernel cannot be using `private` semaphores, so the draw need not wait for it.
    """
    if job.tiling.pdl:
        if private == 0:
            await_predecessor()
    word = tl.atomic_add(job.semaphores, 1, sem="relaxed")
    if job.tiling.pdl:
        await_predecessor()
        admit_successor()
    side, ticket = word >> TICKET_BITS, word & TICKET_MASK
    if tl.program_id(0) == tl.num_programs(0) - 1:
        words = tl.arange(0, triton.next_power_of_2(SIDE))
        tl.store(job.semaphores + LINE + (1 - side) * SIDE + words, 0, words < SIDE)
    _stamp_draw(job, ticket)
    return ticket, job.semaphores + LINE + side * SIDE


@triton.jit
def leave(job: Job, cursor: tl.tuple) -> None:
    """Every program overdraws once. The last to do so rewinds the ticket word and flips the side."""
    ticket, end = cursor
    if ticket == end + tl.num_programs(0) - 1:
        tl.atomic_xor(job.semaphores, (ticket + 1) | (TICKET_MASK + 1), sem="relaxed")


@triton.jit
def wait(counter: tl.tensor, needed: tl.tensor, record: tl.tensor = None) -> None:
    # The acquire stays in the condition: the compiler deletes one whose result is unused.
    while tl.atomic_add(counter, 0, sem="acquire") < needed:
        pass
    if record is not None:
        tl.store(record + READY, clock())


@triton.jit
def post(chunk: Chunk, places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Put fp32 values in the mailbox, each place once. A value is its own flag, which saves a fence."""
    bits = values.to(tl.int32, bitcast=True)
    tl.atomic_xchg(
        chunk.counters + MAILBOX + places, tl.where(bits == 0, -(2**31), bits), mask, sem="relaxed"
    )


@triton.jit
def collect(chunk: Chunk, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Wait for posted values, and return them. This orders no other access."""
    bits, least = tl.zeros(mask.shape, tl.int32), tl.zeros((), tl.uint32)
    while least == 0:
        bits = tl.load(chunk.counters + MAILBOX + places, mask, -(2**31), volatile=True)
        least = uniform(tl.min(bits.to(tl.uint32, bitcast=True)))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def drain(
    job: Job,
    chunk: Chunk,
    cursor: tl.tuple,
    phase: tl.constexpr,
    items: tl.tensor,
    work: tl.constexpr,
    args: tl.tuple,
    AHEAD: tl.constexpr = False,
    POOLED: tl.constexpr = False,
    prepare: tl.constexpr = None,
) -> tl.tuple:
    """Run `work(job, chunk, item, *args)` for each of this program's tickets among the next `items`.

    `cursor` is the ticket in hand and the phase's first ticket. `work` returns the counter to release.
    AHEAD draws each ticket an item early, until the phase nears its end. If the items are also POOLED,
    which is to say that all release one counter, only the program's last of them pays for the fence.

    A short item can come in two parts. `prepare` takes the item and waits, and `work` takes what it returns.
    The next ticket is drawn between them: sooner, a waiting program would take work from those that run.
    """
    ticket, start = cursor
    end, owed = start + items, 0
    while condition(ticket < end, disable_licm=True):
        record = None
        if job.traced:
            record = job.outputs.trace + ticket.to(tl.int64) * RECORD
            tl.store(record + PHASE, phase)
            tl.store(record + READY, clock())
        if prepare is None:
            if AHEAD:
                early = _draw(job, ticket + 2 * tl.num_programs(0) < end)
            counter = work(job, chunk, Item(ticket - start, record), *args)
        else:
            prepared = prepare(job, chunk, Item(ticket - start, record), *args)
            early = _draw(job, ticket < end)
            counter = work(job, chunk, prepared, *args)
        ticket = _ticket(early) if AHEAD or prepare is not None else 0
        late = _draw(job, ticket == 0)  # overlaps the release's fence
        owed += 1
        if counter is not None and (not POOLED or ticket == 0 or ticket >= end):
            tl.debug_barrier()  # a release orders one thread's accesses; this adds the others'
            tl.atomic_add(counter, owed, sem="release")
            owed = 0
        if record is not None:
            tl.store(record + DONE, clock())
        if ticket == 0:
            ticket = _ticket(late)
        _stamp_draw(job, ticket)
    return ticket, end


@triton.jit
def _draw(job: Job, wanted: tl.tensor) -> tl.tuple:
    """Start to draw a ticket in one lane. Nothing waits for it until `_ticket`.

    Triton would broadcast a scalar atomic's result at once, and so would ptxas if all lanes had one address.
    """
    lane = tl.arange(0, job.tiling.threads) - 32  # not thread 0, which releases
    draws = only_if(lane == 0, wanted)
    return draws, tl.atomic_add(job.semaphores + lane, 1, mask=draws, sem="relaxed")


@triton.jit
def _ticket(draw: tl.tuple) -> tl.tensor:
    """0 if none was wanted."""
    return uniform(tl.max(tl.where(draw[0], draw[1] & TICKET_MASK, 0)))


@triton.jit
def _stamp_draw(job: Job, ticket: tl.tensor) -> None:
    if job.traced:
        record = job.outputs.trace + ticket.to(tl.int64) * RECORD
        tl.store(record + PROGRAM, tl.program_id(0))
        tl.store(record + DRAWN, clock())

"""Tickets, waits and releases: all of the kernel's synchronisation between programs.

Programs draw tickets from one counter, and tickets are numbered in dependency order. What callers owe:

* Wait only for work with a lower ticket. A running program holds each of those, so no launch can
  deadlock, however few of its programs are resident.
* Read another item's results only after a `wait` on the counter that it returned to `drain`, and
  only through pointers. A wait does not order TMA loads.
* Wait outside K loops, or Triton stops pipelining them.
* Give `drain` the same item counts in every program.

A slot outlives the launch. It holds the ticket word and two sides of counters. A launch uses one side
and clears the other, so it needs no memset, and no epoch from the host that a graph would freeze.
"""

import triton
import triton.language as tl

from .bundles import Item, Job, Wave
from .portable import clock, condition, join_stream

# A wave's counters, 64 bytes apart. Each counts finished items, except TILES, which holds a number.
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
# In a slot, the ready counters of the few-token schedule's tiles follow.
SIDE = tl.constexpr(256)
TICKET_LINE = tl.constexpr(32)
SLOT_WORDS = TICKET_LINE.value + 2 * SIDE.value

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
def enter(job: Job) -> tl.tuple:
    """Draw this program's first ticket. Returns it, and the counters of the launch's side."""
    if job.tiling.pdl:
        join_stream()
    word = tl.atomic_add(job.slot, 1, sem="relaxed")
    side, ticket = word >> TICKET_BITS, word & TICKET_MASK
    if ticket == 0:
        tl.store(job.slot + TICKET_LINE + (1 - side) * SIDE + tl.arange(0, SIDE), 0)
    _stamp_draw(job, ticket)
    return ticket, job.slot + TICKET_LINE + side * SIDE


@triton.jit
def leave(job: Job, cursor: tl.tuple) -> None:
    """Every program overdraws once. The last to do so rewinds the ticket word and flips the side."""
    ticket, end = cursor
    if ticket == end + tl.num_programs(0) - 1:
        tl.atomic_xor(job.slot, (ticket + 1) | (TICKET_MASK + 1), sem="relaxed")


@triton.jit
def wait(counter: tl.tensor, needed: tl.tensor, record: tl.tensor = None) -> None:
    # The acquire stays in the condition: the compiler deletes one whose result is unused.
    while tl.atomic_add(counter, 0, sem="acquire") < needed:
        pass
    if record is not None:
        tl.store(record + READY, clock())


@triton.jit
def drain(
    job: Job,
    wave: Wave,
    cursor: tl.tuple,
    phase: tl.constexpr,
    items: tl.tensor,
    work: tl.constexpr,
    args: tl.tuple,
) -> tl.tuple:
    """Run `work(job, wave, item, *args)` for each of this program's tickets among the next `items`.

    `cursor` is the ticket in hand and the phase's first ticket. `work` returns the counter to release.
    """
    ticket, start = cursor
    while condition(ticket < start + items, disable_licm=True):
        record = None
        if job.traced:
            record = job.outputs.trace + ticket.to(tl.int64) * RECORD
            tl.store(record + PHASE, phase)
            tl.store(record + READY, clock())
        counter = work(job, wave, Item(ticket - start, record), *args)
        # One lane draws. Unlike a scalar atomic, that overlaps the release's fence.
        lane = tl.arange(0, job.tiling.threads)
        drawn = tl.atomic_add(job.slot + 0 * lane, 1, mask=lane == 32, sem="relaxed")
        if counter is not None:
            tl.debug_barrier()  # a release orders one thread's accesses; this adds the others'
            tl.atomic_add(counter, 1, sem="release")
        if record is not None:
            tl.store(record + DONE, clock())
        ticket = tl.max(tl.where(lane == 32, drawn & TICKET_MASK, 0))
        _stamp_draw(job, ticket)
    return ticket, start + items


@triton.jit
def _stamp_draw(job: Job, ticket: tl.tensor) -> None:
    if job.traced:
        record = job.outputs.trace + ticket.to(tl.int64) * RECORD
        tl.store(record + PROGRAM, tl.program_id(0))
        tl.store(record + DRAWN, clock())

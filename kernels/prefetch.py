"""Starts weights towards L2 while a program waits, so that the memory does not wait too."""

import triton
import triton.language as tl

from .bundles import Bank, Block, Chunk, Job, Matrix
from .portable import prefetch_l2

PIECE = tl.constexpr(16384)  # bytes in one request
HEAD = tl.constexpr(32768)  # bytes of a block that a waiting program fetches; more would slow the others
WHOLE = tl.constexpr(1 << 20)
ROOM = tl.constexpr(26 << 20)  # bytes that L2 keeps while other weights stream through it
ROUTER_PROGRAMS = tl.constexpr(32)


@triton.jit
def router(job: Job) -> None:
    E: tl.constexpr = job.layer.router.experts
    N: tl.constexpr = triton.cdiv(E, ROUTER_PROGRAMS)
    row = tl.program_id(0) * N
    if row < E:
        rows(job, job.layer.router.matrix, Block(0, row, N, E, job.layer.hidden), WHOLE)


@triton.jit
def guess(job: Job, chunk: Chunk, bank: Bank, expert: tl.tensor, row: tl.tensor) -> None:
    """A gate/up item's weights, if most experts will get one tile."""
    N: tl.constexpr = job.tiling.gate_up.n
    H: tl.constexpr = job.layer.hidden
    if chunk.live * bank.choices >= 2 * bank.experts:
        rows(job, bank.gate, Block(expert, row, N, bank.width, H), HEAD)
        rows(job, bank.up, Block(expert, row, N, bank.width, H), HEAD)
        if bank.gate_to_up:
            rows(job, bank.up, Block(expert, bank.gate_to_up + row, N, bank.gate_to_up + bank.width, H), HEAD)


@triton.jit
def hand_over(job: Job, bank: Bank, tile: tl.tensor, expert: tl.tensor, row: tl.tensor) -> None:
    """A gate/up item's share of its expert's down matrix, for the tiles that L2 has room for."""
    H: tl.constexpr = job.layer.hidden
    N: tl.constexpr = job.tiling.gate_up.n
    SHARE: tl.constexpr = triton.cdiv(H, 16 * triton.cdiv(bank.width, N)) * 16
    if tile < ROOM // (H * bank.width * job.scratch.partial.dtype.element_ty.primitive_bitwidth // 8):
        rows(job, bank.down, Block(expert, row // N * SHARE, SHARE, H, bank.width), WHOLE)


@triton.jit
def rows(job: Job, matrix: Matrix, block: Block, LIMIT: tl.constexpr) -> None:
    """A block's lines, which are rows, or strips of nibbles. Beyond LIMIT bytes, only the head of each."""
    if matrix is not None and matrix.aligned:
        SIZE: tl.constexpr = matrix.ptr.dtype.element_ty.primitive_bitwidth // 8
        STRIP: tl.constexpr = 16 if matrix.ptr.dtype.element_ty.is_int32() else 1
        LINES: tl.constexpr = block.n // STRIP
        BITS: tl.constexpr = 0 if STRIP == 1 else matrix.code_bits  # type: ignore[attr-defined]  # of a Packed
        BYTES: tl.constexpr = block.inner * SIZE if STRIP == 1 else triton.cdiv(block.inner, 64) * 128 * BITS
        first = tl.cast(block.row, tl.int64) // STRIP
        start = matrix.ptr + tl.cast(block.expert, tl.int64) * matrix.expert + first * matrix.row
        lines = tl.minimum(LINES, triton.cdiv(block.rows, STRIP) - first).to(tl.int32)
        # A warp makes its requests one after another, so they are dealt out to the warps in turn.
        lane = tl.arange(0, job.tiling.threads)
        turn = lane % 32 * (job.tiling.threads // 32) + lane // 32
        if matrix.row * SIZE == BYTES and LINES * BYTES <= LIMIT:
            offsets, sizes = turn * PIECE, tl.minimum(lines * BYTES - turn * PIECE, PIECE)
        else:
            offsets = turn.to(tl.int64) * (matrix.row * SIZE)
            sizes = tl.where(turn < lines, min(BYTES, LIMIT // LINES) // 16 * 16, 0)
        prefetch_l2(start.to(tl.pointer_type(tl.uint8)) + offsets, sizes)

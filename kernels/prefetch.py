"""Starts weights towards L2 while a program waits, so that the memory does not wait too."""

import triton
import triton.language as tl

from .bundles import Adapter, Bank, Block, Chunk, Job, Matrix
from .portable import prefetch_l2

PIECE = tl.constexpr(16384)  # bytes in one request
HEAD = tl.constexpr(32768)  # bytes of a block that a waiting program fetches; more would slow the others
WHOLE = tl.constexpr(1 << 20)
ROOM = tl.constexpr(26 << 20)  # bytes that L2 keeps while other weights stream through it
EARLY = tl.constexpr(4 << 20)  # bytes that the memory moves between top-k's first rounds and the first load
ROUTER_PROGRAMS = tl.constexpr(32)
EXPERT_PROGRAMS = tl.constexpr(128)


@triton.jit
def router(job: Job) -> None:
    E: tl.constexpr = job.layer.router.experts
    N: tl.constexpr = triton.cdiv(E, ROUTER_PROGRAMS)
    row = tl.program_id(0) * N
    if row < E:
        rows(job, job.layer.router.matrix, Block(0, row, N, E, job.layer.hidden), WHOLE)


@triton.jit
def guess(job: Job, chunk: Chunk, bank: Bank, expert: tl.tensor, row: tl.tensor) -> None:
    """A gate/up item's weights, if most experts will get one tile.

    Decoding limits codes of under 8 bits. Fetching those early would only slow the router's loads.
    """
    N: tl.constexpr = job.tiling.gate_up.n
    H: tl.constexpr = job.layer.hidden
    ROWS: tl.constexpr = bank.up is not None and line_rows(bank.up.ptr.dtype) == 1
    if ROWS and chunk.live * bank.choices >= 2 * bank.experts:
        rows(job, bank.gate, Block(expert, row, N, bank.width, H), HEAD)
        rows(job, bank.up, Block(expert, row, N, bank.width, H), HEAD)
        if bank.gate_to_up:
            rows(job, bank.up, Block(expert, bank.gate_to_up + row, N, bank.gate_to_up + bank.width, H), HEAD)


@triton.jit
def favourites(job: Job, ranked: tl.tensor, RANKS: tl.constexpr) -> None:
    """Gate and up of each token's best experts, while top-k finds the others. Each program takes a share.

    `ranked` is a mask [token, expert] of the best RANKS. It is used once, when they are enough for EARLY.
    """
    KNOWN: tl.constexpr = job.layer.routed.up is not None and job.layer.router.expert_map is None
    FEW: tl.constexpr = job.tiling.few_tokens > 0 and job.tiling.few_tokens <= 4  # more would slow top-k
    if job.tiling.prefetch and FEW and KNOWN:
        ROWS: tl.constexpr = job.layer.routed.width
        LIMIT: tl.constexpr = EARLY // (2 * job.tiling.few_tokens)
        BYTES: tl.constexpr = (
            ROWS // line_rows(job.layer.routed.up.ptr.dtype) * job.layer.routed.up.line_bytes
        )
        if RANKS == max(1, min(LIMIT // max(BYTES, 1), job.layer.router.top_k)):
            _share(job, job.layer.routed.gate, ranked, ROWS, LIMIT)
            _share(
                job,
                job.layer.routed.up,
                ranked,
                ROWS + job.layer.routed.gate_to_up,
                2 * LIMIT if job.layer.routed.gate is None else LIMIT,
            )


@triton.jit
def _share(job: Job, matrix: Matrix, ranked: tl.tensor, ROWS: tl.constexpr, LIMIT: tl.constexpr) -> None:
    if matrix is not None and matrix.line_bytes == in_bytes(matrix.row, matrix.ptr.dtype):
        BYTES: tl.constexpr = min(ROWS // line_rows(matrix.ptr.dtype) * matrix.line_bytes, LIMIT)
        SHARE: tl.constexpr = BYTES // EXPERT_PROGRAMS // 16 * 16
        experts = tl.arange(0, ranked.shape[1])[None, :]
        starts = (matrix.ptr + experts.to(tl.int64) * matrix.expert).to(tl.pointer_type(tl.uint8))
        size = tl.where(tl.program_id(0) < EXPERT_PROGRAMS, SHARE, 0)
        sizes = tl.where(ranked & (experts < job.layer.routed.experts), size, 0)
        prefetch_l2(starts + tl.program_id(0) * SHARE, sizes)


@triton.jit
def hand_over(job: Job, bank: Bank, tile: tl.tensor, expert: tl.tensor, row: tl.tensor) -> None:
    """A gate/up item's share of its expert's down matrix, for the tiles that L2 has room for."""
    H: tl.constexpr = job.layer.hidden
    N: tl.constexpr = job.tiling.gate_up.n
    SHARE: tl.constexpr = triton.cdiv(H, 16 * triton.cdiv(bank.width, N)) * 16
    if tile < ROOM // (H * bank.width * job.scratch.partial.dtype.element_ty.primitive_bitwidth // 8):
        rows(job, bank.down, Block(expert, row // N * SHARE, SHARE, H, bank.width), WHOLE)


@triton.jit
def factor(job: Job, adapter: Adapter, block: Block) -> None:
    """Rows of a sole adapter's B, which an item needs after its K loop."""
    if job.tiling.prefetch and adapter is not None and adapter.slots == 1:
        rows(job, adapter.b, block, HEAD)


@triton.jit
def rows(job: Job, matrix: Matrix, block: Block, LIMIT: tl.constexpr) -> None:
    """A block's lines, which are rows, or strips of nibbles. Beyond LIMIT bytes, only the head of each."""
    if matrix is not None and matrix.line_bytes:
        STRIP: tl.constexpr = line_rows(matrix.ptr.dtype)
        LINES: tl.constexpr = block.n // STRIP
        BYTES: tl.constexpr = matrix.line_bytes
        PITCH: tl.constexpr = in_bytes(matrix.row, matrix.ptr.dtype)
        first = tl.cast(block.row, tl.int64) // STRIP
        start = matrix.ptr + tl.cast(block.expert, tl.int64) * matrix.expert + first * matrix.row
        lines = tl.minimum(LINES, triton.cdiv(block.rows, STRIP) - first).to(tl.int32)
        # A warp makes its requests one after another, so they are dealt out to the warps in turn.
        lane = tl.arange(0, job.tiling.threads)
        turn = lane % 32 * (job.tiling.threads // 32) + lane // 32
        if PITCH == BYTES and LINES * BYTES <= LIMIT:
            offsets, sizes = turn * PIECE, tl.minimum(lines * BYTES - turn * PIECE, PIECE)
        else:
            offsets = turn.to(tl.int64) * PITCH
            sizes = tl.where(turn < lines, min(BYTES, LIMIT // LINES) // 16 * 16, 0)
        prefetch_l2(start.to(tl.pointer_type(tl.uint8)) + offsets, sizes)


@triton.constexpr_function
def line_rows(pointer: tl.pointer_type) -> int:
    return 16 if pointer.element_ty.is_int32() else 1


@triton.constexpr_function
def in_bytes(count: int, pointer: tl.pointer_type) -> int:
    return count * pointer.element_ty.primitive_bitwidth // 8

"""The few operations that Triton's interpreter lacks or gets wrong, so that it runs the same kernel."""

import time

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

if INTERPRETED:

    def clock() -> tl.tensor:
        return tl.full((), time.perf_counter_ns(), tl.int64)

    def condition(value: tl.tensor, disable_licm: bool) -> tl.tensor:
        return value

    def opaque(count: int) -> int:
        return count

else:
    condition = tl.condition

    @triton.jit
    def opaque(count: tl.constexpr) -> tl.tensor:
        """`count`, hidden from LLVM. It would unroll a K loop whole, and overflow the instruction cache."""
        return count * tl.num_programs(1)

    @triton.jit
    def clock() -> tl.tensor:
        return tl.extra.cuda.globaltimer()


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest even, where the interpreter would truncate."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.dot(widen(a), widen(b), acc, input_precision="ieee")
    elif a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def join_stream() -> None:
    """Wait for the stream's previous kernel, and let the next one start loading."""
    if not INTERPRETED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_l2(pointers: tl.tensor, BYTES: tl.constexpr) -> None:
    if not INTERPRETED:
        sizes = tl.full(pointers.shape, BYTES, tl.int32)
        ASM: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(ASM, "=r,l,r", [pointers, sizes], tl.int32, is_pure=False, pack=1)

"""The few operations that Triton's interpreter lacks or gets wrong, so that it runs the same kernel."""

import time

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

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
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c with one rounding, subnormals included. Left to itself, LLVM splits 16-bit pairs."""
    if INTERPRETED or a.dtype == tl.float32:
        return narrow(widen(a) * widen(b) + widen(c), a.dtype)
    else:
        ASM: tl.constexpr = "fma.rn." + ("bf16x2" if a.dtype == tl.bfloat16 else "f16x2") + " $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2)


@triton.jit
def e4m3_to_half(octets: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8, 9):
        return octets.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (octets.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        bits = tl.where((octets & 127) == 127, 0x7E00, bits).to(tl.int16)  # NaN
        return (bits.to(tl.float16, bitcast=True) * 256).to(tl.float16)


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

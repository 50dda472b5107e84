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
    if INTERPRETED:  # in fp32, NumPy's sums would depend on a row's place in its tile
        a, b = widen(a).to(tl.float64), widen(b).to(tl.float64)
        return tl.dot(a, b, acc.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    elif a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def dot_8(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The fp32 product of two int8 or two e4m3 matrices."""
    if INTERPRETED and a.dtype != tl.int8:
        a, b = e4m3_to_half(a.to(tl.uint8, bitcast=True)), e4m3_to_half(b.to(tl.uint8, bitcast=True))
    if INTERPRETED:
        return tl.dot(widen(a), widen(b), input_precision="ieee")
    else:
        return tl.dot(a, b).to(tl.float32)


@triton.jit
def narrow_8(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 that is within the range of int8 or e4m3 to the nearest even."""
    if dtype == tl.int8:  # 1.5 * 2 ** 23 has no bits below 1
        return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    elif INTERPRETED:
        bits = (tl.abs(x) * tl.full((), 2.0**-120, tl.float32)).to(tl.int32, bitcast=True)
        rounded = tl.minimum((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20, 127)
        return (rounded | tl.where(x < 0, 128, 0)).to(tl.uint8).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c with one rounding, subnormals included. Left to itself, LLVM splits 16-bit pairs."""
    if INTERPRETED or a.dtype == tl.float32:
        return narrow(widen(a) * widen(b) + widen(c), a.dtype)
    else:
        ASM: tl.constexpr = "fma.rn." + ("bf16x2" if a.dtype == tl.bfloat16 else "f16x2") + " $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2)


@triton.jit
def times(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    zero = tl.zeros(x.shape, tl.float32)
    return fma(x, narrow(zero + FACTOR, x.dtype), narrow(zero, x.dtype))


@triton.jit
def zero_extend(octets: tl.tensor, FLIP: tl.constexpr) -> tl.tensor:
    """`octets ^ FLIP` in 16 bits. LLVM would take each byte apart."""
    if INTERPRETED:
        return (octets ^ FLIP).to(tl.uint16)
    else:
        flips = tl.full(octets.shape, FLIP, tl.uint8)
        ASM: tl.constexpr = (
            "{.reg .b32 t; xor.b32 t, $2, $3; prmt.b32 $0, t, 0, 0x4140; prmt.b32 $1, t, 0, 0x4342;}"
        )
        return tl.inline_asm_elementwise(ASM, "=r,=r,r,r", [octets, flips], tl.uint16, is_pure=True, pack=4)


@triton.constexpr_function
def uses_wgmma(rows: int) -> bool:
    """Whether a dot with so many rows on its M side runs on wgmma or its successor, not on `mma.sync`."""
    return rows >= 64 and cuda_capability_geq(9) and not cuda_capability_geq(12)


@triton.jit
def e4m3_to_half(octets: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8, 9):
        return octets.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        return e4m3_by_bits(octets)


@triton.jit
def e4m3_by_bits(octets: tl.tensor) -> tl.tensor:
    """Move the bits to their places in an fp16. Only NaN carries into the top of the exponent."""
    wide = zero_extend(octets, 0)
    if INTERPRETED:
        size = wide & 127
        bits = (((size + 1) & 128 | size) << 7) | ((wide & 128) << 8)
    else:
        ASM: tl.constexpr = """{.reg .b32 size, nan, sign;
            and.b32 size, $1, 0x7F007F; add.u32 nan, size, 0x10001; and.b32 nan, nan, 0x800080;
            or.b32 size, size, nan; shl.b32 size, size, 7;
            shl.b32 sign, $1, 8; and.b32 sign, sign, 0x80008000; or.b32 $0, size, sign;}"""
        bits = tl.inline_asm_elementwise(ASM, "=r,r", [wide], tl.uint16, is_pure=True, pack=2)
    return times(bits.to(tl.float16, bitcast=True), 256.0)


@triton.jit
def only_if(mask: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    """`mask & scalar`, which Triton 3.9's interpreter turns into integers."""
    if INTERPRETED:
        return (mask & scalar).to(tl.int32) != 0
    else:
        return mask & scalar


@triton.jit
def load_barrier() -> tl.tensor:
    """A barrier that gives 0. What is added to that cannot start before every load so far has been issued.

    To save registers, ptxas would wait for a few loads at a time, and move their uses past a plain barrier.
    """
    if INTERPRETED:
        return 0
    else:
        ASM: tl.constexpr = "{.reg .pred p; setp.ne.u32 p, 0, 0; barrier.red.popc.u32 $0, 0, p;}"
        return tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def uniform(value: tl.tensor) -> tl.tensor:
    """An integer that all threads hold, in a form that proves so to ptxas. Triton 3.8's reductions do not.

    Under a branch on anything else, a K loop gets no uniform registers for its counters and descriptors.
    """
    if INTERPRETED:
        return value
    else:
        ASM: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        return tl.inline_asm_elementwise(ASM, "=r,r", [value], value.dtype, is_pure=True, pack=1)


@triton.jit
def await_wgmma(sums: tl.tensor) -> tl.tensor:
    """A use of fp32 `sums` that costs nothing, but makes Triton wait for the wgmma that writes them."""
    if INTERPRETED or not cuda_capability_geq(9) or cuda_capability_geq(10):
        return sums
    else:
        return tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=False, pack=1)


@triton.jit
def await_predecessor() -> None:
    """Wait until the stream's previous kernel has ended, and its writes are visible."""
    if not INTERPRETED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_successor() -> None:
    """Let the stream's next kernel start as soon as it finds room."""
    if not INTERPRETED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_l2(pointers: tl.tensor, sizes: tl.tensor) -> None:
    """Both are multiples of 16 bytes. A size that is not positive fetches nothing."""
    if not INTERPRETED:
        ASM: tl.constexpr = (
            "{.reg .pred p; setp.gt.s32 p, $2, 0;"
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;}"
        )
        tl.inline_asm_elementwise(ASM, "=r,l,r", [pointers, sizes], tl.int32, is_pure=False, pack=1)

"""Writes narrow_encodings.safetensors: arbitrary bytes, and what each format's own decoder reads in them.

It holds GPTQ in 2 and 3 bits and in act-order, and EXL2. ExLlamaV2 decodes only in CUDA, so g++ compiles
its two kernels for the CPU. Run this with torch, transformers and these, in an environment of its own:

    pip install --no-deps auto-gptq==0.7.1 exllamav2==0.3.2
"""

import ctypes
import importlib.util
import itertools
import json
import re
import runpy
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

AUTO_GPTQ, EXLLAMA = (
    Path(importlib.util.find_spec(name).origin).parent for name in ("auto_gptq", "exllamav2")
)
QuantLinear = runpy.run_path(str(AUTO_GPTQ / "nn_modules/qlinear/qlinear_cuda.py"))["QuantLinear"]

# As much of CUDA as the kernels use. The threads of a block run in turn: up to the barrier, then in full.
CUDA = """
#include <algorithm>
#include <cstdint>
struct half { _Float16 v; half() = default; half(double a) : v(a) {} operator double() const { return v; } };
using std::min; struct half2 { half x, y; }; struct { int x, y; } threadIdx, blockIdx;
bool past_barrier; enum { THREADS_X = 32, BLOCK_KN_SIZE = 128 };
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __syncthreads() if (!past_barrier) return
half __float2half_rn(float a) { return a; }  half __int2half_rn(int a) { return a; }
float __half2float(half a) { return a; }
half __low2half(half2 a) { return a.x; }  half __high2half(half2 a) { return a.y; }
half __hmul(half a, half b) { return double(a) * b; }  half __hsub(half a, half b) { return double(a) - b; }
half2 __halves2half2(half a, half b) { return {a, b}; }  half2 __half2half2(half a) { return {a, a}; }
half2 __hfma2(half2 a, half2 b, half2 c) { return {half(double(a.x) * b.x + c.x), half(double(a.y) * b.y + c.y)}; }
half2 __hadd2(half2 a, half2 b) { return __hfma2(a, {1, 1}, b); }
half2 __hmul2(half2 a, half2 b) { return __hfma2(a, b, {}); }
uint32_t __funnelshift_rc(uint32_t low, uint64_t high, int by) { return (high << 32 | low) >> min(by, 32); }
"""  # noqa: E501
LAUNCH = """
extern "C" void decode(uint32_t* w, uint16_t* order, uint32_t* s, half* peaks, uint16_t* map, half* out, int* r) {
    int k = r[6], n = r[7], groups = r[8];
    for (threadIdx.x = 0; threadIdx.x < n; threadIdx.x++) shuffle_kernel(w, k, n, r[0], r[1], r[2], r[3], r[4], r[5]);
    for (blockIdx.y = 0; blockIdx.y * 128 < k; blockIdx.y++) for (int pass : {0, 1})
        for (past_barrier = pass, threadIdx.x = 0; threadIdx.x < 128; threadIdx.x++)
            reconstruct_kernel(w, order, s, peaks, map, k, n, groups, out, r[0], r[1], r[2], r[3], r[4], r[5], 0, k);
}
"""  # noqa: E501


def random_words(*size):
    return torch.randint(256, (*size, 4), dtype=torch.uint8).view(torch.int32)[..., 0]


def gptq(bits, act_order, n=32, k=96):
    """The library's `pack` writes the zeros, as its decoders disagree on those that it cannot write."""
    linear, groups = (
        QuantLinear(bits, 32, k, n, bias=False),
        (torch.randperm(k) if act_order else torch.arange(k)) // 32,
    )
    linear.pack(
        torch.nn.Linear(k, n, False),
        torch.randn(n, k // 32),
        torch.randint(1, 1 << bits, (n, k // 32)),
        groups.int(),
    )
    linear.qweight = random_words(*linear.qweight.shape)
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False, "desc_act": act_order}
    return config, linear.state_dict(), linear.float()(torch.eye(k)).T


def compile_exllama(folder):
    code = EXLLAMA / "exllamav2_ext/cuda"
    source = (code / "q_matrix.cu").read_text()
    kernels = [
        re.search(rf"__global__ void {name}_kernel\n.*?\n}}", source, re.S)[0]
        for name in ("shuffle", "reconstruct")
    ]
    headers = [f'#include "{path}"' for path in (code / "matrix_view.cuh", *code.glob("quant/qdq_?.cuh"))]
    for name in ("cuda_runtime.h", "cuda_fp16.h"):
        (folder / name).touch()
    command = ["g++", "-shared", "-fPIC", f"-I{folder}", "-o", folder / "exl2.so", "-xc++", "-"]
    subprocess.run(command, input="\n".join([CUDA, *headers, *kernels, LAUNCH]), text=True, check=True)
    return ctypes.CDLL(folder / "exl2.so")


def exl2(library, n, *groups):
    """From the bits and the columns of each group. The steps around the kernels are `make_q_matrix`'s."""
    k, padded = sum(columns for _, columns in groups), -(-n // 32) * 32
    starts = [0, *itertools.accumulate(bits * columns // 32 for bits, columns in groups)]
    tensors = {
        "q_weight": random_words(starts[-1], padded),
        "q_scale": random_words(len(groups), padded // 8),
        "q_scale_max": (torch.rand(len(groups)) + 0.1).half(),
        "q_groups": torch.tensor([[bits, start] for (bits, _), start in zip(groups, starts, strict=False)])
        .flatten()
        .short(),
        "q_invperm": torch.randperm(k).int(),
    }
    group_map = [[place, left] for place, (_, columns) in enumerate(groups) for left in range(columns, 0, -1)]
    ends = [sum(columns for bits, columns in groups if bits >= least) for least in (8, 6, 5, 4, 3, 2)]
    weights = torch.zeros(k, padded).half()
    arguments = (
        tensors["q_weight"].clone(), tensors["q_invperm"].argsort().short(), tensors["q_scale"].contiguous(),
        tensors["q_scale_max"] * (1 / 256), torch.tensor(group_map).short(), weights,
        torch.tensor([*ends, k, padded, len(groups)]).int(),
    )  # fmt: skip
    library.decode(*(ctypes.c_void_p(each.data_ptr()) for each in arguments))
    return {"quant_method": "exl2", "bits": 4.0}, tensors, weights.T[:n]


torch.manual_seed(0)
CASES = {
    f"gptq, {bits} bits" + ", act-order" * act_order: gptq(bits, act_order)
    for bits, act_order in ((2, False), (3, False), (3, True), (4, True))
}
with tempfile.TemporaryDirectory() as folder:
    library = compile_exllama(Path(folder))
    CASES["exl2, every width"] = exl2(library, 32, (8, 32), (6, 32), (5, 32), (4, 64), (3, 32), (2, 32))
    CASES["exl2, padded rows"] = exl2(library, 24, (3, 64), (2, 64), (2, 32))
save_file(
    {
        f"{case}/{name}": tensor.contiguous()
        for case, (_, tensors, weights) in CASES.items()
        for name, tensor in (tensors | {"expected": weights}).items()
    },
    Path(__file__).with_name("narrow_encodings.safetensors"),
    {case: json.dumps(config) for case, (config, _, _) in CASES.items()},
)

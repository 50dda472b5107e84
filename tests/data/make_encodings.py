"""Writes encodings.safetensors: arbitrary bytes, and what each format's own library reads in them.

These libraries do not install beside the tests, so run this in an environment of its own, with torch and
transformers:

    pip install datasets py-cpuinfo omegaconf pulp nvidia-ml-py ninja
    pip install --no-deps auto-gptq==0.7.1 auto-round==0.16.1 autoawq==0.2.9 nvidia-modelopt==0.49.0
"""

import importlib.util
import json
import runpy
from pathlib import Path

import torch
from auto_round_extension.torch.qlinear_torch import QuantLinear as SecondVersion
from awq.utils.packing_utils import dequantize_gemm
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

# The package's own import fails on transformers 5, and these modules need none of the rest.
AUTO_GPTQ = Path(importlib.util.find_spec("auto_gptq").origin).parent
WholeGroups, AnyGroups = (
    runpy.run_path(str(AUTO_GPTQ / f"nn_modules/qlinear/qlinear_{name}.py"))["QuantLinear"]
    for name in ("cuda_old", "cuda")
)
N, K = 32, 96


def random_bytes(*size):
    return torch.randint(256, size, dtype=torch.uint8)


def random_words(*size):
    return random_bytes(*size, 4).view(torch.int32)[..., 0]


def random_e4m3(*size):
    return random_bytes(*size).view(torch.float8_e4m3fn).float().nan_to_num().to(torch.float8_e4m3fn)


def gptq(version, bits, group, sym=False):
    partial = version == "gptq" and K % group
    if version == "gptq":
        linear = (AnyGroups if partial else WholeGroups)(bits, group, K, N, bias=False)
    else:
        linear = SecondVersion(bits, group, K, N, bias=False, g_idx=True)
    linear.qweight, linear.qzeros = random_words(*linear.qweight.shape), random_words(*linear.qzeros.shape)
    if partial:  # that class reads a stored 15 as 16, though only a zero of 0 is ever written so
        linear.qzeros &= ~0x11111111
    if sym:
        linear.qzeros.fill_({4: 0x77777777, 8: 0x7F7F7F7F}[bits])
    linear.scales.normal_()
    tensors = linear.state_dict()
    config = {"quant_method": "gptq", "checkpoint_format": version, "bits": bits, "group_size": group}
    return config | {"sym": sym}, tensors, linear.float()(torch.eye(K)).T


def awq(group):
    codes, zeros = random_words(K, N // 8), random_words(K // group, N // 8)
    scales = torch.randn(K // group, N).half()
    config = {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": group, "zero_point": True}
    tensors = {"qweight": codes, "qzeros": zeros, "scales": scales}
    return config, tensors, dequantize_gemm(codes, zeros, scales.float(), 4, group).T


def modelopt_fp8(algorithm, n, k, stored, broadcast, blocks=None):
    codes, scales = random_e4m3(n, k), torch.rand(stored)
    matrix = FP8QTensor(codes.shape, torch.float32, codes)
    weights = matrix.dequantize(scale=scales.view(broadcast), block_sizes=blocks)
    tensors = {"weight": codes, "weight_scale": scales, "input_scale": torch.rand(())}
    return {"quant_algo": algorithm}, tensors, weights


def modelopt_nvfp4():
    codes, scales, outer = random_bytes(N, K // 2), random_e4m3(N, K // 16), torch.rand(())
    matrix = NVFP4QTensor(torch.Size((N, K)), torch.float32, codes)
    weights = matrix.dequantize(scale=scales, double_scale=outer, block_sizes={-1: 16})
    tensors = {
        "weight": codes,
        "weight_scale": scales,
        "weight_scale_2": outer,
        "input_scale": torch.rand(()),
    }
    return {"quant_algo": "NVFP4", "group_size": 16}, tensors, weights


torch.manual_seed(0)
CASES = {
    "gptq": gptq("gptq", 4, 32),
    "gptq, partial group": gptq("gptq", 4, 64),
    "gptq, symmetric, per channel": gptq("gptq", 4, -1, sym=True),
    "gptq, 8 bits": gptq("gptq", 8, 32),
    "gptq, 8 bits, symmetric": gptq("gptq", 8, 32, sym=True),
    "gptq_v2, partial group": gptq("gptq_v2", 4, 64),
    "gptq_v2, 8 bits": gptq("gptq_v2", 8, 32),
    "awq": awq(32),
    "modelopt, per tensor": modelopt_fp8("FP8", 8, 32, (), ()),
    "modelopt, per channel": modelopt_fp8("FP8_PER_CHANNEL_PER_TOKEN", 8, 32, (8,), (8, 1)),
    "modelopt, partial blocks": modelopt_fp8("FP8_PB_WO", 130, 144, (2, 1, 2, 1), (2, 2), {-1: 128, -2: 128}),
    "modelopt, nvfp4": modelopt_nvfp4(),
}
save_file(
    {
        f"{case}/{name}": tensor.contiguous()
        for case, (_, tensors, weights) in CASES.items()
        for name, tensor in (tensors | {"expected": weights}).items()
    },
    Path(__file__).with_name("encodings.safetensors"),
    {case: json.dumps(config) for case, (config, _, _) in CASES.items()},
)

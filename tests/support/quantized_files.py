"""Quantised checkpoints, written from each format's description and not by the code under test."""

import json
import re

import pytest
import torch

from fused_moe.formats.packed import Packed, unpack

safetensors = pytest.importorskip("safetensors.torch")

E4M3 = torch.float8_e4m3fn
BLOCK = "model.layers.0.mlp."
EXPERT_MATRIX = re.compile(r"(expert|shared_mlp|put_linear).*(weight|proj|w1|v1|w2)$")


def random_bytes(*size):
    return torch.randint(256, size, dtype=torch.uint8)


def random_words(*size):
    return random_bytes(*size, 4).view(torch.int32)[..., 0]


def random_e4m3(*size):
    return random_bytes(*size).view(E4M3).float().nan_to_num().to(E4M3)


def fp8_config(block=None):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def spread(scales, block, size):
    return (
        scales.float()
        .repeat_interleave(block[0], -2)
        .repeat_interleave(block[1], -1)[..., : size[-2], : size[-1]]
    )


def to_fp8(weights, block):
    """Codes near `weights`, scales that differ a lot from block to block, and what the two are worth."""
    *lead, n, k = weights.shape
    scales = 2 ** torch.empty(*lead, -(-n // block[0]), -(-k // block[1])).uniform_(-6, 0)
    factors = spread(scales, block, weights.shape)
    codes = (weights / factors).to(E4M3)
    return codes, scales, codes.float() * factors


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    safetensors.save_file(copies, folder / "model.safetensors")
    return folder


def qwen3_config(n, k, quantization, experts=2):
    return {
        "model_type": "qwen3_moe", "hidden_size": k, "moe_intermediate_size": n, "num_experts": experts,
        "num_experts_per_tok": 1, "norm_topk_prob": True, "dtype": "float32",
        "quantization_config": quantization,
    }  # fmt: skip


def with_up(folder, n, k, quantization, parts, changes=None):
    """A layer of two experts whose up matrices are both `parts`. All else is unquantised."""
    tensors = {"gate.weight": torch.randn(2, k)}
    for expert in range(2):
        tensors[f"experts.{expert}.gate_proj.weight"] = torch.randn(n, k)
        tensors[f"experts.{expert}.down_proj.weight"] = torch.randn(k, n)
        tensors |= {f"experts.{expert}.up_proj.{suffix}": tensor for suffix, tensor in parts.items()}
    tensors = {BLOCK + name: each for name, each in (tensors | (changes or {})).items() if each is not None}
    return write(folder, qwen3_config(n, k, quantization), tensors)


def weights_of(layer, name):
    matrix = layer.matrices[name]
    assert isinstance(matrix, Packed)
    return unpack(matrix).dequantize()


def saved(model, folder, **arguments):
    model.save_pretrained(folder, **arguments)
    tensors = safetensors.load_file(folder / "model.safetensors")
    return json.loads((folder / "config.json").read_text()), {n: t.clone() for n, t in tensors.items()}


def fp8_twins(model, folder, block, chosen=EXPERT_MATRIX, **arguments):
    """The model with FP8 matrices, and the same weights unquantised."""
    config, tensors = saved(model, folder / "stock", **arguments)
    quantized = dict(tensors)
    for name in filter(chosen.search, list(tensors)):
        if tensors[name].ndim > 1:
            quantized[name], quantized[name + "_scale_inv"], tensors[name] = to_fp8(tensors[name], block)
    fp8 = write(folder / "fp8", config | {"quantization_config": fp8_config(list(block))}, quantized)
    return fp8, write(folder / "plain", config, tensors)

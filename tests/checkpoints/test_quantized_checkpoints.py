"""Quantised layers as each family stores them, against transformers' class on the dequantised weights."""

import re
import sys

import pytest
import torch

from fused_moe import load, save
from fused_moe.checkpoints import read_shape
from fused_moe.checkpoints.families import FAMILIES
from fused_moe.formats.packed import Packed
from tests.support.family_blocks import SOME_TYPES, feed_forward, tokens
from tests.support.peak_memory import peak_over_layer
from tests.support.quantized_files import (
    BLOCK,
    E4M3,
    fp8_config,
    fp8_twins,
    qwen3_config,
    random_bytes,
    random_e4m3,
    random_words,
    saved,
    spread,
    weights_of,
    write,
)
from tests.support.tiny_models import EXPERTS, HIDDEN, error, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")


def same_results(quantized, plain, **arguments):
    x = tokens()
    layer = load(quantized, 1, quantize_activations=False, **arguments)
    assert error(layer(x), load(plain, 1, **arguments)(x)) < 1e-5
    return layer


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("model_type", SOME_TYPES)
def test_fp8_blocks_in_every_family(model_type, original, tmp_path):
    model = tiny_model(model_type)
    fp8, plain = fp8_twins(model, tmp_path, (16, 16), save_original_format=original)
    layer = same_results(fp8, plain)
    assert all(isinstance(matrix, Packed) for matrix in layer.matrices.values())
    assert read_shape(fp8) == load(fp8, 1).spec.shape and read_shape(fp8).format == "e4m3-a8"


def int4(weights):
    """compressed-tensors' tensors for groups of 8, and what they are worth."""
    scales = weights.unflatten(1, (-1, 8)).abs().amax(-1) / 7
    codes = (weights / spread(scales, (1, 8), weights.shape)).round().long()
    words = ((codes + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
    return {"weight_packed": words, "weight_scale": scales}, codes * spread(scales, (1, 8), weights.shape)


@pytest.mark.parametrize(
    "model_type", ["llama4_text", "gpt_oss", "qwen3_vl_moe_text", "qwen3_5_moe_text", "granitemoe"]
)
def test_experts_that_a_quantiser_made_into_linears(model_type, tmp_path):
    model = tiny_model(model_type)
    config, _ = saved(model, tmp_path)
    tensors, memory = dict(model.state_dict()), FAMILIES[model_type].memory
    stem = next(name for name in tensors if re.search(r"layers\.1\..*gate_up_proj$", name)).removesuffix(
        "gate_up_proj"
    )
    both, down = (tensors.pop(stem + name) for name in ("gate_up_proj", "down_proj"))
    both, down = (both.mT, down.mT) if memory.transposed else (both, down)
    gate, up = (both[:, ::2], both[:, 1::2]) if memory.interleaved else both.chunk(2, 1)
    if model_type == "gpt_oss":
        bias, down_bias = tensors.pop(stem + "gate_up_proj_bias"), tensors.pop(stem + "down_proj_bias")
        for name, biases in {"gate": bias[:, ::2], "up": bias[:, 1::2], "down": down_bias}.items():
            tensors |= {f"{stem}{expert}.{name}_proj.bias": biases[expert] for expert in range(EXPERTS)}
    for name, matrices in {"gate": gate, "up": up, "down": down}.items():
        for expert, matrix in enumerate(matrices):
            parts, matrix[:] = int4(matrix)  # the model's own weights are rounded too
            tensors |= {f"{stem}{expert}.{name}_proj.{suffix}": part for suffix, part in parts.items()}
    groups = {"only": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 8}}}
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    layer, x = load(write(tmp_path, config, tensors), 1), tokens()
    assert error(layer(x), feed_forward(model, x)) < 1e-5 and layer.spec.shape.format == "uint4"


@pytest.mark.parametrize(
    ("chosen", "packed"),
    [
        (r"\.experts\.", {"gate", "up", "down"}),
        (r"shared_expert\.", {"shared_gate", "shared_up", "shared_down"}),
        (r"\.experts.*up_proj|mlp\.gate\.|shared_expert_gate", {"up"}),
        (r"layers\.0\..*experts", set()),
    ],
)
def test_some_modules_are_left_unquantised(chosen, packed, tmp_path):
    fp8, plain = fp8_twins(tiny_model("qwen2_moe"), tmp_path, (16, 16), re.compile(chosen))
    assert set(same_results(fp8, plain, block=True).spec.formats) == packed
    assert load(fp8, 1).options.quantize_activations == ("up" in packed)
    assert load(fp8, 1, dtype=torch.bfloat16)(tokens().bfloat16()).dtype == torch.bfloat16


def test_one_expert_left_unquantised_is_named(tmp_path):
    fp8, _ = fp8_twins(tiny_model("qwen3_moe"), tmp_path, (16, 16), re.compile(r"experts\.[^3]"))
    with pytest.raises(ValueError, match=r"experts\.3\.gate_proj\.weight is torch\.float32"):
        load(fp8, 1)


def fused(folder, config, scales, n=24, model_type="qwen3_moe", suffix="_scale_inv"):
    """Two experts with one FP8 tensor for gate and up. Returns the loaded halves, and the codes."""
    codes, down = random_e4m3(2, 2 * n, HIDDEN), torch.randn(2, HIDDEN, n)
    turned = model_type != "qwen3_moe"
    tensors = {"gate.weight": torch.randn(2, HIDDEN), "experts.gate_up_proj" + suffix: scales}
    tensors |= {"experts.gate_up_proj": codes.mT if turned else codes}
    tensors |= {"experts.down_proj": down.mT if turned else down}
    config = qwen3_config(n, HIDDEN, config) | {"model_type": model_type}
    layer = load(write(folder, config, {BLOCK + name: each for name, each in tensors.items()}), 0)
    return torch.cat([weights_of(layer, name) for name in ("gate", "up")], 1), codes.float()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_vl_moe_text"])
@pytest.mark.parametrize(
    "size", [(), (1,), (2,), (2, 1, 1), (2, 2), (2, 2, 1), (2, 48), (2, 48, 1), (2, 1, 48)]
)
def test_a_fused_tensors_scale_for_all_for_each_half_or_for_each_row(size, model_type, tmp_path):
    scales = torch.rand(size)
    weights, codes = fused(tmp_path, fp8_config(), scales, model_type=model_type, suffix="_weight_scale")
    each = scales.expand(2) if scales.numel() == 1 else scales
    each = each.reshape(2, -1, 1)
    assert torch.equal(weights, codes * each.repeat_interleave(48 // each.shape[1], 1))


def test_a_block_that_spans_gate_and_up(tmp_path):
    scales = torch.rand(2, 3, 2)
    weights, codes = fused(tmp_path, fp8_config([16, 16]), scales)
    assert torch.equal(weights, codes * spread(scales, (16, 16), codes.shape))
    with pytest.raises(ValueError, match=r"gate_up_proj: its scales do not show whether a block of 16 rows"):
        fused(tmp_path, fp8_config([16, 16]), torch.rand(2, 4, 2), n=28)
    with pytest.raises(ValueError, match=r"scale_inv is \[3, 3, 2\], but the config makes it \[2, 3, 2\]"):
        fused(tmp_path, fp8_config([16, 16]), torch.rand(3, 3, 2))


def test_the_caller_overrides_quantised_activations(tmp_path):
    fp8, plain = fp8_twins(tiny_model("mixtral").bfloat16(), tmp_path, (16, 16))
    assert load(fp8, 1).options.quantize_activations and load(fp8, 1).dtype == torch.bfloat16
    save(load(fp8, 1, quantize_activations=False), path := tmp_path / "layer.safetensors")
    assert not load(path).options.quantize_activations
    assert load(path, quantize_activations=True).options.quantize_activations
    for source, value, message in ((plain, True, "needs FP8 or INT8"), (fp8, "no", "must be one of")):
        with pytest.raises(ValueError, match=f"quantize_activations {message}"):
            load(source, 1, quantize_activations=value)


def test_a_loaded_layer_runs_on_the_kernel_and_outlives_its_files(kernel, tmp_path):
    with torch.device("cpu"):
        fp8, plain = fp8_twins(tiny_model("deepseek_v3"), tmp_path, (16, 16))
    assert load(fp8, 1, device="meta").up.is_meta
    x = tokens(6)
    layer = load(fp8, 1, device=x.device, quantize_activations=False)
    with (fp8 / "model.safetensors").open("r+b") as file:
        file.write(bytes((fp8 / "model.safetensors").stat().st_size))
    assert error(layer(x), load(plain, 1, device=x.device)(x)) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("method", "size", "experts"),
    [("fp8", 1024, 48), ("awq", 1024, 48), pytest.param("gptq", 7168, 8, marks=pytest.mark.slow)],
)
def test_peak_memory(method, size, experts, tmp_path):
    def matrix(size):
        if method == "fp8":
            return {
                "weight": random_bytes(size, size).view(E4M3),
                "weight_scale_inv": torch.rand(size // 128, size // 128),
            }
        groups = {
            "qzeros": random_words(size // 128, size // 8),
            "scales": torch.rand(size // 128, size).half(),
        }
        words = random_words(size, size // 8)
        return {"qweight": words if method == "awq" else words.T} | groups

    def checkpoint(size, experts):
        tensors, parts = {"gate.weight": torch.randn(experts, size)}, matrix(size)
        for name in (f"experts.{e}.{role}_proj" for e in range(experts) for role in ("gate", "up", "down")):
            tensors |= {f"{name}.{suffix}": part for suffix, part in parts.items()}
        config = fp8_config([128, 128]) | {"quant_method": method, "bits": 4, "group_size": 128}
        tensors = {f"model.layers.1.mlp.{name}": each for name, each in tensors.items()}
        return write(tmp_path / str(size), qwen3_config(size, size, config, experts), tensors)

    assert 0.9 < peak_over_layer(checkpoint(128, 2), checkpoint(size, experts), 1) < 1.3

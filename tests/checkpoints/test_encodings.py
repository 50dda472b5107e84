"""Each safetensors encoding, through `load`, against its own library on arbitrary bytes."""

import json
from pathlib import Path

import pytest
import torch

from fused_moe import load
from fused_moe.checkpoints import read_shape
from tests.support.quantized_files import (
    BLOCK,
    fp8_config,
    qwen3_config,
    random_bytes,
    random_e4m3,
    random_words,
    safetensors,
    weights_of,
    with_up,
    write,
)

CONFIGS, RECORDED = {}, {}
for path in sorted(Path(__file__).parents[1].glob("data/*encodings.safetensors")):
    with safetensors.safe_open(path, "pt") as file:
        CONFIGS |= {case: json.loads(text) for case, text in sorted(file.metadata().items())}
        RECORDED |= dict.fromkeys(file.metadata(), path)


def recorded(case):
    tensors = safetensors.load_file(RECORDED[case])
    parts = {name.split("/")[1]: each for name, each in tensors.items() if name.startswith(case + "/")}
    return parts, parts.pop("expected")


def check(folder, config, parts, expected, format=None, rtol=0):
    layer = load(with_up(folder, *expected.shape, config, parts), 0)
    torch.testing.assert_close(weights_of(layer, "up")[1], expected.float(), rtol=rtol, atol=0)
    assert read_shape(folder) == layer.spec.shape
    assert format in (None, layer.spec.shape.format)


@pytest.mark.parametrize("case", [case for case in CONFIGS if "exl2" not in case])
def test_gptq_awq_and_modelopt(case, tmp_path):
    check(tmp_path, CONFIGS[case], *recorded(case))


@pytest.mark.parametrize("case", ["exl2, every width", "exl2, padded rows"])
def test_exl2_but_for_its_last_rounding(case, tmp_path):
    parts, expected = recorded(case)
    layer = load(with_up(tmp_path, *expected.shape, CONFIGS[case], parts), 0)
    assert torch.equal(weights_of(layer, "up")[1].half(), expected)


@pytest.mark.parametrize("in_config", [None, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}])
def test_modelopt_in_a_file_of_its_own(in_config, tmp_path):
    layers = {"self_attn.q_proj": "FP8", "mlp.shared_experts.up_proj": "FP8", "mlp.experts": "NVFP4"}
    mixed = {"quantized_layers": {name: {"quant_algo": kind} for name, kind in layers.items()}}
    own = in_config | mixed if in_config else {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": own}))
    check(tmp_path, in_config, *recorded("modelopt, nvfp4"), format="e2m1")
    assert read_shape(tmp_path / "config.json").format == "e2m1"


def test_gptq_with_zero_biases_and_settings_for_each_module(tmp_path):
    parts, expected = recorded("gptq, 8 bits")
    dynamic = {"-:.*attn.*": {}, "+:.*up_proj": {"bits": 8, "group_size": 32}}
    config = CONFIGS["gptq, partial group"] | {"dynamic": dynamic, "desc_act": True, "static_groups": True}
    folder = with_up(tmp_path, *expected.shape, config, parts | {"bias": torch.zeros(len(expected))})
    assert torch.equal(weights_of(load(folder, 0), "up")[0], expected)


def compressed(preset, format, **changes):
    """The config that compressed-tensors writes, and its decoder."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**dict(scheme.weights) | changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    compressor = BaseCompressor.get_value_from_registry(format)
    return config.model_dump(mode="json"), lambda parts: compressor.decompress(parts, scheme)["weight"]


PER_CHANNEL = {"strategy": "channel", "group_size": None}


@pytest.mark.parametrize(
    ("preset", "changes", "grid", "format"),
    [
        ("FP8", {}, (1,), "e4m3-a8"),
        ("FP8_DYNAMIC", {}, (130, 1), "e4m3-a8"),
        ("FP8_BLOCK", {}, (2, 3), "e4m3-a8"),
        ("W8A8", {}, (130, 1), "int8-a8"),
        ("W8A8", {"symmetric": False}, (130, 1), "uint8"),
    ],
)
def test_compressed_tensors_bytes(preset, changes, grid, format, tmp_path):
    floats = "FP8" in preset
    config, decompress = compressed(preset, "float-quantized" if floats else "int-quantized", **changes)
    parts = {"weight": random_e4m3(130, 272) if floats else random_bytes(130, 272).view(torch.int8)}
    parts["weight_scale"] = torch.rand(grid)
    if changes:
        parts["weight_zero_point"] = random_bytes(*grid).view(torch.int8)
    check(tmp_path, config, parts, decompress(parts), format)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("n", "k", "group"), [(1100, 4096, 32), (21, 256, 128), (21, 45, None)])
def test_compressed_tensors_words(n, k, group, bits, symmetric, tmp_path):
    grouping = {"group_size": group} if group else PER_CHANNEL
    config, decompress = compressed("W4A16", "pack-quantized", num_bits=bits, symmetric=symmetric, **grouping)
    groups = k // (group or k)
    parts = {"weight_packed": random_words(n, -(-k * bits // 32)), "weight_scale": torch.randn(n, groups)}
    parts["weight_shape"] = torch.tensor([n, k])
    if not symmetric:
        parts["weight_zero_point"] = random_words(-(-n * bits // 32), groups)
    check(tmp_path, config, parts, decompress(parts))


@pytest.mark.parametrize("symmetric", [True, False])
def test_early_compressed_tensors_leave_zeros_unpacked(symmetric, tmp_path):
    config, decompress = compressed("W4A16", "pack-quantized", symmetric=symmetric)
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    zeros = torch.randint(-8, 8, (8, 2), dtype=torch.int8) * (not symmetric)
    parts = {"weight_packed": random_words(8, 32), "weight_scale": torch.randn(8, 2)}
    parts["weight_shape"] = torch.tensor([8, 256])
    expected = decompress(parts | ({} if symmetric else {"weight_zero_point": pack_to_int32(zeros, 4, 0)}))
    early = {"weight_zero_point": zeros, "weight_g_idx": torch.full((256,), -1, dtype=torch.int32)}
    check(tmp_path, config, parts | early, expected)


def exponents(*size):
    return random_bytes(*size).clamp(2, 250)  # the libraries' bf16 holds every product in this range


def test_compressed_tensors_mxfp4(tmp_path):
    config, decompress = compressed("MXFP4A16", "mxfp4-pack-quantized")
    parts = {"weight_packed": random_bytes(21, 48), "weight_scale": exponents(21, 3)}
    check(tmp_path, config, parts, decompress(parts), "e2m1")


def test_compressed_tensors_nvfp4(tmp_path):
    config, decompress = compressed("NVFP4", "nvfp4-pack-quantized")
    parts = {"weight_packed": random_bytes(21, 40), "weight_scale": random_e4m3(21, 5)}
    parts |= {"weight_global_scale": torch.tensor([1234.5]), "input_global_scale": torch.rand(1)}
    check(tmp_path, config, parts, decompress(parts), "e2m1", rtol=2**-8)  # it rounds to bf16


def test_the_routed_experts_group_sets_the_format(tmp_path):
    config, decompress = compressed("W4A16", "pack-quantized")
    experts = config["config_groups"]["group_0"] | {"targets": [r"re:.*mlp\.experts.*"]}
    others = compressed("FP8_BLOCK", "float-quantized")[0]["config_groups"]["group_0"]
    config |= {"format": "mixed-precision", "config_groups": {"group_0": others, "group_1": experts}}
    parts = {"weight_packed": random_words(8, 16), "weight_scale": torch.randn(8, 1)}
    parts["weight_shape"] = torch.tensor([8, 128])
    check(tmp_path, config, parts, decompress(parts), "uint4")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
def test_transformers_fp8_blocks(dtype, tmp_path):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    scales = (
        exponents(2, 3).clamp(100, 150).view(dtype) if dtype.itemsize == 1 else torch.rand(2, 3).to(dtype)
    )
    codes = random_e4m3(256, 384)
    whole = fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    parts = {"weight": codes[:130, :272], "weight_scale_inv": scales}  # cut short, for partial blocks
    check(tmp_path, fp8_config([128, 128]), parts, whole[:130, :272], "e4m3-a8")


def test_gpt_oss_mxfp4(tmp_path):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    n, k, tensors, expected = 32, 96, {"router.weight": torch.randn(2, 96), "router.bias": torch.randn(2)}, []
    for name, (rows, cols) in {"experts.gate_up_proj": (2 * n, k), "experts.down_proj": (k, n)}.items():
        blocks, scales = random_bytes(2, rows, cols // 32, 16), exponents(2, rows, cols // 32)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": torch.randn(2, rows)}
        expected.append(mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT)
    config = qwen3_config(n, k, {"quant_method": "mxfp4"}) | {"model_type": "gpt_oss", "intermediate_size": n}
    del config["dtype"]  # as released
    tensors = {
        BLOCK + name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()
    }
    layer = load(write(tmp_path, config, tensors), 0)
    for name, weights in {
        "gate": expected[0][:, ::2],
        "up": expected[0][:, 1::2],
        "down": expected[1],
    }.items():
        assert torch.equal(weights_of(layer, name), weights)
    assert torch.equal(layer.up_bias, tensors[BLOCK + "experts.gate_up_proj_bias"][:, 1::2])
    assert read_shape(tmp_path) == layer.spec.shape and layer.dtype == torch.bfloat16


def int4_config(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def int4_parts():
    return {"weight_packed": random_words(32, 12), "weight_scale": torch.rand(32, 3)}


GPTQ, AWQ, NVFP4 = "gptq, partial group", "awq", "modelopt, nvfp4"


@pytest.mark.parametrize("expert", [0, 1])
@pytest.mark.parametrize(
    ("case", "suffix", "tensor", "message"),
    [
        (GPTQ, "scales", torch.ones(32, 2), r"is \[32, 2\], but the config makes it \[2, 32\]"),
        (GPTQ, "qzeros", torch.ones(2, 4), "is torch.float32, but the config makes it torch.int32"),
        (GPTQ, "bias", torch.ones(32), "is not zero"),
        (AWQ, "qweight", torch.ones(12, 32, dtype=torch.int32), r"makes it \[96, 4\]"),
        (NVFP4, "weight_scale", torch.ones(32, 6), "makes it torch.float8_e4m3fn"),
        (NVFP4, "weight_scale_2", torch.ones(2), r"is \[2\], but"),
        (NVFP4, "weight", torch.ones(32, 96), "is torch.float32, but"),
        (NVFP4, "pre_quant_scale", torch.ones(96), "no place for"),
        (NVFP4, "qzeros", torch.ones(1), "no place for"),
        (NVFP4, "weight_scale", torch.ones(32, 6).to(torch.float8_e5m2), "is F8_E5M2; the supported types"),
        ("modelopt, partial blocks", "weight_scale", torch.ones(1, 1), r"is \[1, 1\], but .* \[2, 2\]"),
    ],
)
def test_a_wrong_tensor_is_named(case, suffix, tensor, message, expert, tmp_path):
    (parts, expected), name = recorded(case), f"experts.{expert}.up_proj.{suffix}"
    with pytest.raises(ValueError, match=message) as caught:
        load(with_up(tmp_path, *expected.shape, CONFIGS[case], parts, {name: tensor}), 0)
    assert BLOCK + name in str(caught.value)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (GPTQ, {"bits": 7}, "qweight is quantised as 7-bit gptq, which is not supported"),
        (GPTQ, {"checkpoint_format": "marlin"}, "qweight is quantised as marlin"),
        (GPTQ, {"group_size": 32}, r"scales is \[2, 32\], but the config makes it \[3, 32\]"),
        (GPTQ, {"group_size": "64"}, "group_size in quantization_config of .* must be a positive integer"),
        (AWQ, {"version": "gemv"}, "qweight is quantised as awq_gemv"),
        (NVFP4, {"quant_algo": "W4A8_AWQ"}, "weight is quantised as ModelOpt's W4A8_AWQ"),
        (None, int4_config(num_bits=1), "weight_packed is quantised as 1-bit"),
        (None, int4_config(symmetric=False), "weight_packed lacks its zeros"),
        (None, int4_config() | {"transform_config": {"apply": [{"location": "input"}]}}, "rotates"),
        (None, fp8_config(128), "weight_block_size in .* is 128: Expected `array`"),
        (None, {}, r"lacks .*up_proj\.weight"),
    ],
)
def test_an_unsupported_or_wrong_config_is_named(case, changes, message, tmp_path):
    config, parts = (CONFIGS[case], recorded(case)[0]) if case else ({}, int4_parts())
    with pytest.raises(ValueError, match=message):
        load(with_up(tmp_path, 32, 96, config | changes, parts), 0)


def test_missing_scales_and_a_truncated_file_are_named(tmp_path):
    folder = with_up(tmp_path, 32, 96, int4_config(), int4_parts(), {"experts.1.up_proj.weight_scale": None})
    with pytest.raises(ValueError, match=r"experts\.1\.up_proj\.weight_packed lacks its scales"):
        load(folder, 0)
    path = with_up(tmp_path, 32, 96, int4_config(), int4_parts()) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load(folder, 0)

"""Quantising, saving and loading whole models. Stock transformers and compressed-tensors are the oracles."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import fused_moe
from fused_moe.checkpoints.families import FAMILIES
from fused_moe.formats.packed import unpack
from tests.support.tiny_models import Ops, block_of, error, randomized, tiny_config, tiny_model, transformers
from tests.support.whole_models import IDS, logits, quantized, same_state, wide_model

Stock = transformers.AutoModelForCausalLM
LAYOUTS = [
    "mixtral",
    "deepseek_v3",
    "granitemoe",
    "gpt_oss",
    "dbrx",
    "nemotron_h",
    "longcat_flash",
    "llama4_text",
    "gemma4_text",
    "mistral_large4_text",
]
LEFT_OUT = ("qwen3_omni_moe_talker_text",)  # it takes no token ids
# transformers cannot join their attention's convolutions in any compressed-tensors checkpoint.
CONVOLUTIONS = ("kimi_linear", "glm5_next_text", "bailing_hybrid")
EVERY_FAMILY = [
    pytest.param(name, marks=[] if name in LAYOUTS else pytest.mark.slow)
    for name in FAMILIES
    if name in transformers.CONFIG_MAPPING and name not in LEFT_OUT
]


@pytest.fixture(scope="module")
def model():
    return wide_model()


def test_a_model_is_rounded_in_place_and_unpatches_to_the_same_values(model):
    ours = copy.deepcopy(model)
    assert fused_moe.quantize(ours, "int4") is ours
    before = block_of(model).experts
    assert sum(each.nbytes for each in block_of(ours).experts.parameters()) < before.down_proj.nbytes * 3 / 4
    x = torch.ones(1, 3, 64)
    with Ops() as ops, torch.no_grad():
        block_of(ours)(x)
    assert ops.names == ["fused_moe::layer"]
    result, text = logits(ours), ours.generate(IDS, max_new_tokens=3)
    assert fused_moe.unpatch(ours) == 2 and not ours.is_quantized
    assert ours.state_dict().keys() == model.state_dict().keys()
    assert 0.03 < error(block_of(ours).experts.gate_up_proj, before.gate_up_proj) < 0.1
    assert error(result, logits(ours)) < 1e-4
    assert torch.equal(text, ours.generate(IDS, max_new_tokens=3))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_layout_reloads_to_the_same_bits_and_is_never_random(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "float")
    ours = quantized(model, "int8")
    assert error(logits(ours), logits(model)) < 0.1
    assert same_state(fused_moe.from_pretrained(tmp_path / "float", quantize="int8"), ours)
    ours.save_pretrained(tmp_path / "int8")
    assert same_state(fused_moe.from_pretrained(tmp_path / "int8"), ours)
    one_by_one = any(".experts.0." in name for name in load_file(tmp_path / "float/model.safetensors"))
    if family in CONVOLUTIONS:
        with pytest.raises((RuntimeError, ValueError), match=r"conversion|fused_moe\.from_pretrained"):
            type(model).from_pretrained(tmp_path / "int8")
    elif one_by_one and family != "longcat_flash":  # whose layout depends on the version of transformers
        assert error(logits(type(model).from_pretrained(tmp_path / "int8")), logits(ours)) < 1e-3
    else:
        with pytest.raises(ValueError, match=r"fused_moe\.from_pretrained"):
            type(model).from_pretrained(tmp_path / "int8")
    assert error(logits(ours), logits(fused_moe.dequantize(copy.deepcopy(ours)))) < 1e-3


@pytest.mark.parametrize("format", ["int4", "fp8-channel", "mxfp4"])
def test_stock_transformers_opens_it_and_patch_takes_that(model, format, tmp_path):
    ours = quantized(model, format)
    ours.save_pretrained(tmp_path, max_shard_size="100KB")
    assert same_state(fused_moe.from_pretrained(tmp_path), ours)
    stock = Stock.from_pretrained(tmp_path)
    assert fused_moe.patch(stock) == 2
    assert error(logits(stock), logits(ours)) < 0.03  # it multiplies by the scales in their own 16 bits


@pytest.mark.parametrize(
    ("format", "eight_bit"),
    [("fp8", True), ("int8", True), ("uint8", False), ("int5", False), ("nf4", False)],
)
def test_other_formats_reload_and_stop_stock_transformers(model, format, eight_bit, tmp_path):
    ours = quantized(model, format, quantize_activations=eight_bit)
    ours.save_pretrained(tmp_path)
    again = fused_moe.from_pretrained(tmp_path)
    assert same_state(again, ours) and torch.equal(logits(again), logits(ours))
    with pytest.raises(ValueError, match=r"quant_method|fused_moe\.from_pretrained"):
        Stock.from_pretrained(tmp_path)
    if format not in ("int5", "nf4"):
        assert fused_moe.load(tmp_path, 1).options.quantize_activations == eight_bit


@pytest.mark.parametrize("format", ["fp8", "uint8"])
def test_compressed_tensors_decodes_what_transformers_cannot(model, format, tmp_path):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationScheme

    quantized(model, format).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    stem, stored = "model.layers.1.mlp.experts.3.up_proj.", load_file(tmp_path / "model.safetensors")
    parts = {name.removeprefix(stem): each for name, each in stored.items() if name.startswith(stem)}
    compressor = compressors.BaseCompressor.get_value_from_registry(config["format"])
    theirs = compressor.decompress(parts, QuantizationScheme(**config["config_groups"]["group_0"]))["weight"]
    assert error(theirs, unpack(fused_moe.load(tmp_path, 1).matrices["up"][3]).dequantize()) < 5e-3


def compress_the_rest(folder):
    """As llm-compressor leaves a model: the attention and the shared expert are FP8 too."""
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj.weight") and ".experts." not in name]:
        stored[f"{name}_scale"] = scale = stored[name].abs().amax(1, keepdim=True) / 448
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["ignore"] = ["lm_head", "re:.*gate$"]
    (folder / "config.json").write_text(json.dumps(config))


def test_a_checkpoint_that_is_quantised_throughout(tmp_path):
    quantized(wide_model("qwen2_moe"), "fp8-channel").save_pretrained(tmp_path)
    compress_the_rest(tmp_path)
    used, fresh = (Stock.from_pretrained(tmp_path) for _ in range(2))
    expected = logits(used)
    assert error(logits(fused_moe.from_pretrained(tmp_path)), expected) < 5e-3
    for stock in (used, fresh):
        assert fused_moe.patch(stock) == 2
        assert error(logits(stock), expected) < 5e-3


def test_router_logits_compiling_casting_and_copying(model):
    ours = quantized(model)
    floats = copy.deepcopy(ours)
    fused_moe.unpatch(floats)
    one, other = (each(IDS, labels=IDS, output_router_logits=True) for each in (ours, floats))
    assert error(one.aux_loss, other.aux_loss) < 1e-4 and len(one.router_logits) == 2
    x, block = torch.randn(1, 3, 64), block_of(ours)
    assert error(logits(torch.compile(quantized(model), fullgraph=True, backend="eager")), one.logits) < 1e-5
    assert torch.equal(pickle.loads(pickle.dumps(block_of(quantized(model))))(x), block(x))
    expected = block(x)
    assert fused_moe.patch(ours.to(torch.bfloat16), prune_below=1e-6) == 2
    assert error(block(x.bfloat16()), expected) < 0.03


@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v4"])
def test_experts_apart_from_their_router_take_bits(family, tmp_path):
    model = wide_model(family)
    ours = quantized(model, None, bits=5.5, calibration=IDS)
    assert 0 < error(logits(ours), logits(model)) < 0.2
    assert error(logits(fused_moe.dequantize(copy.deepcopy(ours))), logits(ours)) < 1e-4
    ours.save_pretrained(tmp_path)
    again = fused_moe.from_pretrained(tmp_path)
    assert same_state(again, ours) and torch.equal(logits(again), logits(ours))


def test_experts_that_are_fused_alone_take_no_adapter():
    peft, ours = pytest.importorskip("peft", "0.22"), quantized(wide_model("gemma4_text"))
    before = logits(ours)
    with pytest.raises(ValueError, match="without their router take no adapter"):
        peft.get_peft_model(ours, peft.LoraConfig(target_modules=[], target_parameters=["down_proj"]))
    assert torch.equal(logits(peft.get_peft_model(ours, peft.LoraConfig(target_modules=["q_proj"]))), before)


def test_offloading(model, tmp_path):
    ours = quantized(model)
    model.save_pretrained(tmp_path / "float")
    places = {"model.layers.1": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    offloaded = fused_moe.from_pretrained(
        tmp_path / "float", quantize="int4", device_map=places, offload_folder=tmp_path / "off"
    )
    assert all(each.is_meta for each in block_of(offloaded).parameters())
    assert torch.equal(logits(offloaded), logits(ours))
    with pytest.warns(UserWarning, match="offloaded"):
        offloaded.save_pretrained(tmp_path / "int4")
    assert same_state(fused_moe.from_pretrained(tmp_path / "int4", device_map="auto"), ours)
    with pytest.raises(ValueError, match="offloaded"):
        fused_moe.unpatch(offloaded)


def test_keywords_reach_transformers(model, tmp_path):
    model.generation_config.max_length = 17
    model.save_pretrained(tmp_path)
    for format in (None, "int8"):
        ours = fused_moe.from_pretrained(
            str(tmp_path),
            quantize=format,
            dtype="bfloat16",
            attn_implementation="eager",
            num_experts_per_tok=1,
        )
        assert (ours.dtype, ours.config._attn_implementation) == (torch.bfloat16, "eager")
        assert (ours.name_or_path, ours.generation_config.max_length) == (str(tmp_path), 17)
        assert block_of(ours).example_calls(1)[0].options.top_k == 1


def test_no_side_door_gives_random_experts(model, tmp_path):
    ours = quantized(model)
    ours.model.save_pretrained(tmp_path / "inner")
    assert same_state(fused_moe.from_pretrained(tmp_path / "inner"), ours.model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        copy.deepcopy(model).load_state_dict(ours.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="Missing"):
        quantized(model, "int8").load_state_dict(quantized(model, "fp8-channel").state_dict())
    fused_moe.dequantize(ours).save_pretrained(tmp_path / "float")
    assert same_state(Stock.from_pretrained(tmp_path / "float"), ours)
    for lost in ("layers.1.mlp.experts.7.up_proj.weight_scale", "layers.1.self_attn.o_proj.weight"):
        stored = load_file(tmp_path / "inner/model.safetensors")
        save_file(
            {name: each for name, each in stored.items() if name != lost},
            tmp_path / "inner/model.safetensors",
        )
        with pytest.raises(ValueError, match=lost.rpartition(".")[0]):
            fused_moe.from_pretrained(tmp_path / "inner")
        save_file({name: each.clone() for name, each in stored.items()}, tmp_path / "inner/model.safetensors")


def test_a_refusal_changes_nothing(model):
    broken = copy.deepcopy(model)
    block_of(broken).experts.down_proj[2, 0, 0] = torch.inf
    before = copy.deepcopy(broken)
    for format, message in (("int4", "down of model.layers.1.mlp holds NaN"), ("int9", "format must be")):
        with pytest.raises(ValueError, match=message):
            fused_moe.quantize(broken, format)
    assert same_state(broken, before)
    with pytest.raises(ValueError, match="quantised already"):
        fused_moe.quantize(quantized(model), "int8")


def test_a_language_model_inside_another(tmp_path):
    vision = dict(
        depth=1,
        hidden_size=16,
        intermediate_size=16,
        num_heads=2,
        out_hidden_size=32,
        deepstack_visual_indexes=[],
    )
    text = tiny_config("qwen3_5_moe_text").to_dict()
    config = transformers.CONFIG_MAPPING["qwen3_5_moe"](text_config=text, vision_config=vision)
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    ours = quantized(model, "int8")
    ours.save_pretrained(tmp_path)
    assert same_state(fused_moe.from_pretrained(tmp_path), ours)
    assert error(logits(type(model).from_pretrained(tmp_path)), logits(ours)) < 1e-3

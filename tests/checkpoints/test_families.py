"""Each row of the family table, against transformers' own class."""

import copy
import dataclasses
import inspect
import json
from unittest import mock

import pytest
import torch

from fused_moe import load
from fused_moe.checkpoints import read_shape
from fused_moe.checkpoints.families import FAMILIES
from fused_moe.integrations.transformers.patch import patch
from tests.support.family_blocks import SOME_TYPES, TYPES, feed_forward, tokens
from tests.support.tiny_models import (
    EXPERTS,
    HIDDEN,
    WIDTH,
    Ops,
    block_of,
    decoder_layer,
    error,
    first,
    tiny_config,
    tiny_model,
    transformers,
)

# One for each set of options and strides that the kernel can meet.
DISTINCT = [
    "mixtral", "minimax_m2", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "olmoe",
    "granitemoe", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "gpt_oss", "llama4_text", "dbrx",
    "nemotron_h", "lfm2_moe", "longcat_flash", "mistral4",
]  # fmt: skip
VARIANTS = [
    ("qwen2_moe", {"norm_topk_prob": True, "hidden_act": "gelu"}),
    ("qwen3_moe", {"norm_topk_prob": False, "hidden_act": "gelu_pytorch_tanh"}),
    ("mixtral", {"hidden_act": "quick_gelu"}),
    ("deepseek_v2", {"topk_method": "greedy", "n_group": None, "topk_group": None}),
    ("deepseek_v3", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
    ("deepseek_v3", {"n_shared_experts": 0}),
    ("granitemoeshared", {"shared_intermediate_size": 0}),
    ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
    ("cohere2_moe", {"num_shared_experts": 0, "expert_selection_fn": "sigmoid"}),
    ("longcat_flash", {"zero_expert_num": 0}),
    ("llama4_text", {"num_experts_per_tok": 2}),
    ("dbrx", {"ffn_config": {"ffn_hidden_size": 8, "moe_top_k": 2, "moe_normalize_expert_weights": None}}),
]
OTHER_FORMULAS = {
    "minimax", "flex_olmo", "longcat_flash", "deepseek_v4", "glm5_next_text", "afmoe", "axk2", "beam",
    "cohere2_moe", "qwen4_exp_text", "qwen4_moe_text",
}  # fmt: skip
CASES = [(name, {}) for name in TYPES] + VARIANTS
pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")


@pytest.mark.parametrize(("model_type", "changes"), CASES)
def test_load_equals_the_stock_block(model_type, changes, tmp_path):
    model, x = tiny_model(model_type, **changes), tokens()
    for original_format in (True, False):
        folder = tmp_path / str(original_format)
        model.save_pretrained(folder, save_original_format=original_format)
        layer = load(folder, layer=1)
        assert error(layer(x), feed_forward(model, x)) < 1e-5
        assert read_shape(folder) == layer.spec.shape


@pytest.mark.parametrize("model_type", SOME_TYPES)
def test_block_equals_the_decoder_layer_without_attention(model_type, tmp_path):
    model = tiny_model(model_type)
    for name, tensor in decoder_layer(model).named_parameters():
        if name.endswith(("o_proj.weight", "o_proj.bias", "out_proj.weight")):
            tensor.zero_()
    model.save_pretrained(tmp_path)
    if model_type in OTHER_FORMULAS:
        with pytest.raises(ValueError, match="another formula"):
            load(tmp_path, 1, block=True)
        return
    seen = []
    decoder_layer(model).register_forward_hook(lambda _, args, result: seen.extend((args[0], first(result))))
    model(torch.randint(64, (2, 8)), use_cache=False)
    x, y = seen
    assert error(load(tmp_path, 1, block=True)(x) - x, y - x) < 2e-5


@pytest.mark.parametrize(("model_type", "changes"), CASES)
def test_a_patched_block_is_one_op_with_the_same_results(model_type, changes):
    model, x = tiny_model(model_type, **changes), tokens()
    block = block_of(model)
    expected = block(x)
    assert patch(model) == sum(hasattr(module, "experts") for module in model.modules())
    with Ops() as ops:
        actual = block(x)
    assert ops.names == ["fused_moe::layer"]
    assert type(actual) is type(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype and error(ours, theirs) < 1e-5


@pytest.mark.parametrize("model_type", SOME_TYPES)
def test_a_patched_model_gives_the_same_outputs(model_type):
    stock, ids = tiny_model(model_type), torch.randint(64, (2, 8))
    model = copy.deepcopy(stock)
    patch(model)
    expected, actual = (one(ids, use_cache=False, output_router_logits=True) for one in (stock, model))
    assert actual.keys() == expected.keys()
    main = "logits" if "logits" in expected else "last_hidden_state"
    assert error(actual[main], expected[main]) < 1e-4
    assert float(actual.get("aux_loss", 0)) == pytest.approx(float(expected.get("aux_loss", 0)), rel=1e-4)
    for ours, theirs in zip(actual.get("router_logits", ()), expected.get("router_logits", ()), strict=True):
        assert error(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    "model_type", [name if name in DISTINCT else pytest.param(name, marks=pytest.mark.slow) for name in TYPES]
)
def test_the_kernel_equals_the_stock_block(model_type, kernel):
    block, x = block_of(tiny_model(model_type)), tokens(6)
    expected = first(block(x))
    assert patch(block) == 1
    assert error(first(block(x)), expected) < 1e-5


@pytest.mark.parametrize("model_type", ["qwen3_next", "dbrx"])
def test_the_kernel_runs_a_loaded_block(model_type, kernel, tmp_path):
    model, x = tiny_model(model_type), tokens(6)
    model.save_pretrained(tmp_path)
    decoder = decoder_layer(model)
    norm = decoder.norm_attn_norm.norm_2 if model_type == "dbrx" else decoder.post_attention_layernorm
    assert error(load(tmp_path, 1, block=True, device=x.device)(x), x + feed_forward(model, norm(x))) < 1e-5


@pytest.mark.parametrize("model_type", TYPES)
def test_defaults_are_those_of_transformers(model_type):
    config = transformers.CONFIG_MAPPING[model_type]()
    config = getattr(config, "ffn_config", config)
    defaults = {"hidden_act": "silu"} | FAMILIES[model_type].defaults
    stock = {field.name: field.default for field in dataclasses.fields(config)}
    if model_type == "gpt_oss":  # 5.17 has them in its code, not in its config
        experts = block_of(tiny_model(model_type)).experts
        stock |= {"swiglu_alpha": experts.alpha, "swiglu_limit": experts.limit}
    assert defaults == {name: ({"hidden_act": "silu"} | stock)[name] for name in defaults}


def test_load_and_patch_obey_gpt_oss_alpha_and_limit(tmp_path):
    model, x = tiny_model("gpt_oss", swiglu_alpha=1.0, swiglu_limit=2.0), tokens()
    block = block_of(model)
    block.experts.alpha, block.experts.limit = 1.0, 2.0  # 5.17 ignores the config
    expected = feed_forward(model, x)
    model.save_pretrained(tmp_path)
    assert error(load(tmp_path, 1)(x), expected) < 1e-5
    patch(model)
    assert error(feed_forward(model, x), expected) < 1e-5


def keys_read_by_the_block(model):
    config, read = copy.deepcopy(model.config), set()

    def watched(self, name):
        read.add(name)
        return stock(self, name)

    stock = type(config).__getattribute__
    with mock.patch.object(type(config), "__getattribute__", watched):
        kind = type(block_of(model))
        kind(config, *[1] * ("layer_idx" in inspect.signature(kind).parameters))
    return read


@pytest.mark.parametrize("model_type", SOME_TYPES)
def test_load_obeys_or_refuses_each_key_that_the_stock_block_reads(model_type, tmp_path):
    """A wrong count contradicts the tensors, so this changes the flags, factors and activations."""
    model, x = tiny_model(model_type), tokens()
    model.save_pretrained(tmp_path)
    stored, read = json.loads((tmp_path / "config.json").read_text()), keys_read_by_the_block(model)
    assert read & stored.keys()
    for key in sorted(read & stored.keys()):
        value = stored[key]
        others = {bool: not value, float: isinstance(value, float) and value / 2 + 0.1, str: "gelu"}
        if type(value) not in others or (type(value) is str and "_act" not in key):
            continue
        config = copy.deepcopy(model.config)
        setattr(config, key, others[type(value)])
        changed = type(model)(config).eval()
        if changed.state_dict().keys() != model.state_dict().keys():
            continue  # such a checkpoint has other tensors
        changed.load_state_dict(model.state_dict())
        (tmp_path / "config.json").write_text(json.dumps(stored | {key: others[type(value)]}))
        try:
            layer = load(tmp_path, 1)
        except ValueError as refusal:
            assert key in str(refusal)
        else:
            assert error(layer(x), feed_forward(changed, x)) < 1e-5, key


@pytest.mark.parametrize(
    ("key", "value"),
    [("swiglu_alpha", 2.0), ("swiglu_limit", 2.0), ("mlp_gate_softcap", 2.0), ("hidden_activation", "gelu")],
)
def test_load_refuses_a_key_that_only_fp8_experts_obey(key, value, tmp_path):
    tiny_model("deepseek_v3", **{key: value}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=key):
        load(tmp_path, 1)


@pytest.mark.parametrize("unused", [0, 4])
def test_longcats_stack_loads_with_or_without_places_for_identity_experts(unused, tmp_path):
    model, x = tiny_model("longcat_flash"), tokens()
    expected, stack = feed_forward(model, x), block_of(model).experts.gate_up_proj
    stack.data = torch.cat([stack[:EXPERTS], torch.full((unused, 2 * WIDTH, HIDDEN), torch.nan)])
    model.save_pretrained(tmp_path, save_original_format=False)
    assert error(load(tmp_path, 1)(x), expected) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "text_type"),
    [
        ("llama4", "llama4_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
        ("qwen3_vl_moe", "qwen3_vl_moe_text"),
        ("kimi_k25", "deepseek_v3"),
    ],
)
def test_the_language_model_of_a_multimodal_checkpoint(model_type, text_type, tmp_path):
    kind = transformers.CONFIG_MAPPING[model_type]
    vision = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"num_attention_heads": 2, "out_hidden_size": HIDDEN, "vision_output_dim": 32}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
    config = kind(text_config=tiny_config(text_type).to_dict(), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    block = next(module for module in reversed(list(model.modules())) if hasattr(module, "experts"))
    block.load_state_dict(block_of(tiny_model(text_type)).state_dict())
    model.save_pretrained(tmp_path)
    layer, x = load(tmp_path, 1), tokens()
    expected = first(block(x))
    assert layer.up.shape == (EXPERTS, WIDTH, HIDDEN)
    assert error(layer(x), expected.view_as(x)) < 1e-5
    assert patch(model) >= 1
    assert error(first(block(x)), expected) < 1e-5

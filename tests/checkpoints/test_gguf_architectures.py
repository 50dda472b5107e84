"""Each GGUF architecture of the family table, against transformers' own class with the same weights."""

import pytest
import torch

from fused_moe import Block, load
from fused_moe.checkpoints import read_shape
from fused_moe.checkpoints.families import FAMILIES
from fused_moe.checkpoints.gguf.metadata import ALIKE
from tests.support.gguf_files import decode, encode, write
from tests.support.tiny_models import (
    EXPERTS,
    TOP_K,
    block_of,
    decoder_layer,
    error,
    first,
    tiny_model,
    transformers,
)

# The metadata is what llama.cpp's converter writes for these configs.
_COUNTS = {"expert_count": EXPERTS, "expert_used_count": TOP_K}
_SCALE = {"expert_weights_scale": 2.5}
_GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
_UNNAMED = _SCALE | {"expert_weights_norm": True}
_V3 = _UNNAMED | _GROUPS | {"expert_gating_func": 2}
_RESIDUAL = {"residual_scale": 0.22}
_UNGROUPED = {"n_group": 1, "topk_group": 1}
CASES = [
    ("llama", "mixtral", {}, {}),
    ("qwen2moe", "qwen2_moe", {}, {}),
    ("qwen3moe", "qwen3_moe", {}, {}),
    ("qwen3vlmoe", "qwen3_vl_moe_text", {}, {}),
    ("qwen3next", "qwen3_next", {}, {}),
    ("qwen35moe", "qwen3_5_moe_text", {}, {}),
    ("olmoe", "olmoe", {}, {}),
    ("jamba", "jamba", {}, {}),
    ("granitemoe", "granitemoe", {}, _RESIDUAL),
    ("granitemoe", "granitemoeshared", {}, _RESIDUAL),
    ("granitehybrid", "granitemoehybrid", {}, _RESIDUAL),
    ("deepseek2", "deepseek_v2", {"topk_method": "greedy"}, _SCALE),  # V2-Lite
    ("deepseek2", "deepseek_v2", {}, _SCALE | _GROUPS | {"expert_gating_func": 1}),
    ("deepseek2", "deepseek_v3", {}, _V3),
    ("deepseek2", "glm4_moe_lite", _UNGROUPED, _UNNAMED | {"expert_group_count": 1}),  # GLM-4.7-Flash
    ("deepseek32", "deepseek_v32", {}, _V3),
    ("glm4moe", "glm4_moe", {}, _V3),
    ("glm-dsa", "glm_moe_dsa", {}, _UNNAMED | _GROUPS),
    ("dots1", "dots1", {"norm_topk_prob": False}, _V3 | {"expert_weights_norm": False}),
    ("exaone-moe", "exaone_moe", {}, _V3),
    ("minimax-m2", "minimax_m2", {}, {"expert_gating_func": 2}),
    ("lfm2moe", "lfm2_moe", {"routed_scaling_factor": 1.0}, {"expert_gating_func": 2}),
    ("llama4", "llama4_text", {}, {"expert_used_count": 1}),
    ("dbrx", "dbrx", {}, {"attention.layer_norm_epsilon": 1e-5}),
    ("nemotron_h_moe", "nemotron_h", {}, _UNNAMED | _GROUPS),
    ("gpt-oss", "gpt_oss", {}, {}),
    ("deepseek4", "deepseek_v4", {}, _UNNAMED | {"expert_gating_func": 4, "swiglu_clamp_exp": [1.0, 3.0]}),
    ("kimi-linear", "kimi_linear", _UNGROUPED, _SCALE | {"expert_gating_func": 2}),
    ("minimax-m3", "minimax_m3_vl_text", {"swiglu_limit": 7.0}, _UNNAMED | {"expert_gating_func": 2}),
    ("mistral4", "mistral4", {}, _UNNAMED | _GROUPS),
    (
        "step35",
        "step3p5",
        {},
        _UNNAMED | dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), (0.0, 3.0)),
    ),
    ("mimo2", "mimo_v2_flash", _UNGROUPED | {"routed_scaling_factor": None}, {}),
    ("ernie4_5-moe", "ernie4_5_moe", {}, {}),
    ("hunyuan-moe", "hunyuan_v1_moe", {}, {}),
    ("hy_v3", "hy_v3", {}, _UNNAMED),
    ("afmoe", "afmoe", {}, _UNNAMED | {"expert_gating_func": 2}),
    ("bailingmoe3", "bailing_hybrid", {}, _V3),
    ("deepseek2-ocr", "deepseek_ocr2_text", {}, _SCALE),
    ("laguna", "laguna", {}, _UNNAMED),
    ("mellum", "mellum", {}, {}),
    ("glm5-next", "glm5_next_text", {}, _V3 | {"swiglu_clamp_exp": [1.0, 3.0]}),
    ("hy_v4", "hy_v4", {}, _V3 | {"swiglu_clamp_exp": 3.0}),
    ("beam", "beam", {}, _V3),
    ("flint", "flint", {}, {"expert_weights_norm": True, "expert_gating_func": 2}),
    ("dots3note", "dots3_note_text", {}, _V3),
    ("qwen4exp", "qwen4_exp_text", {}, {}),
    (
        "cohere2moe",
        "cohere2_moe",
        {"expert_selection_fn": "sigmoid", "num_shared_experts": 0},
        {"expert_weights_norm": True},
    ),
    # transformers has no classes for these, so the oracle is one that computes what llama.cpp does.
    ("deepseek", "deepseek_v2", {"topk_method": "greedy"}, _SCALE),
    ("bailingmoe", "mistral4", _UNGROUPED, _UNNAMED),
    ("bailingmoe2", "deepseek_v3", {}, _V3),
    ("llada-moe", "olmoe", {}, {}),
    ("mistral3", "mixtral", {}, {}),
    ("rnd1", "qwen3_moe", {}, {}),
]
INSTALLED = [case for case in CASES if case[1] in transformers.CONFIG_MAPPING]
NORMS = {
    **dict.fromkeys(("qwen3next", "qwen35moe", "glm4moe", "gpt-oss"), "post_attention_norm"),
    "dbrx": "attn_output_norm",
    "nemotron_h_moe": "attn_norm",
}


def converted(architecture, model, kind="F32"):
    """Layer 1 under GGUF's names and in its orientation. The model's experts are rounded to `kind` too."""
    family, held = FAMILIES[model.config.model_type], block_of(model).state_dict()
    outside = decoder_layer(model).state_dict()
    stored = {role: held[name] for role, name in family.memory.names.items() if name in held}
    views = family.memory.views(
        stored | {role: outside[name] for role, name in family.beside.items()}, EXPERTS
    )
    names = {"router": "ffn_gate_inp.weight", "router_bias": "ffn_gate_inp.bias"}
    names |= {"select_bias": "exp_probs_b.bias", "shared_router": "ffn_gate_inp_shexp.weight"}
    if architecture == "hy_v3":
        names["select_bias"] = "exp_probs_b"
    for role in ("gate", "up", "down"):
        names |= {role: f"ffn_{role}_exps.weight", f"{role}_bias": f"ffn_{role}_exps.bias"}
        names |= {f"shared_{role}": f"ffn_{role}_shexp.weight"}
    tensors = {names[role]: view.squeeze(0) for role, view in views.items()}
    if architecture == "ernie4_5-moe":
        tensors["exp_probs_b.bias"] = stored["select_bias"]
    if norm := family.norm:
        tensors[NORMS.get(architecture, "ffn_norm") + ".weight"] = outside[norm.name] + norm.offset
    encoded = {}
    for name, tensor in tensors.items():
        matrix = name.endswith(("exps.weight", "shexp.weight")) and tensor.ndim > 1
        encoded[f"blk.1.{name}"] = encode(tensor, kind if matrix else "F32")
        tensor.copy_(decode(encoded[f"blk.1.{name}"]))
    return encoded


def test_every_architecture_has_a_case():
    tested = {case[0] for case in CASES} | {"gemma4", "kimi-k3"}  # those in test_blocks.py
    assert tested == {row.gguf.architecture for row in FAMILIES.values() if row.gguf} | ALIKE.keys()


@pytest.mark.parametrize(("architecture", "model_type", "changes", "metadata"), INSTALLED)
def test_a_file_equals_the_stock_layer(architecture, model_type, changes, metadata, tmp_path):
    model, seen = tiny_model(model_type, **changes), []
    metadata = _COUNTS | metadata
    if architecture != "dbrx":
        metadata["attention.layer_norm_rms_epsilon"] = 0.01
    path = write(tmp_path / "model.gguf", architecture, metadata, converted(architecture, model))

    decoder = decoder_layer(model)
    x = 2 * torch.randn(2, 32, model.config.hidden_size)  # large enough to reach gpt-oss's clamps
    expected = first(block_of(model)(x)).view_as(x)
    if getattr(decoder, "shared_mlp", None) is not None:
        expected += decoder.shared_mlp(x)
    layer = load(path, 1)
    assert error(layer(x), expected) < 1e-5
    assert isinstance(layer, Block) or read_shape(path) == layer.spec.shape
    if FAMILIES[model_type].norm is None:
        return

    for name, tensor in decoder.named_parameters():
        if name.endswith(("o_proj.weight", "o_proj.bias", "out_proj.weight")):
            tensor.zero_()
    decoder.register_forward_hook(lambda _, args, result: seen.extend((args[0], first(result))))
    model(torch.randint(64, (2, 8)), use_cache=False)
    x, y = seen
    assert error(load(path, 1, block=True)(x) - x, y - x) < 2e-5


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("mixtral", "Q4_0"), ("qwen3_moe", "Q8_0"), ("granitemoe", "Q4_1"),
        ("deepseek_v2", "Q5_0"), ("glm4_moe_lite", "Q5_1"), ("gpt_oss", "MXFP4"),
    ],
)  # fmt: skip
def test_the_kernel_equals_the_stock_block_on_a_quantised_file(model_type, kind, tmp_path, kernel):
    architecture, _, changes, metadata = next(case for case in CASES if case[1] == model_type)
    width = (
        "intermediate_size" if model_type in ("mixtral", "granitemoe", "gpt_oss") else "moe_intermediate_size"
    )
    with torch.device("cpu"):
        model = tiny_model(model_type, **changes, **{width: 32})
        path = write(
            tmp_path / "model.gguf", architecture, _COUNTS | metadata, converted(architecture, model, kind)
        )
    x = 2 * torch.randn(1, 3, model.config.hidden_size)
    layer = load(path, 1, device=x.device, dtype=torch.float32)
    assert layer.spec.shape.format
    assert error(layer(x), first(block_of(model).to(x.device)(x))) < 1e-5


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"expert_weights_scale": 0.0, "expert_gating_func": 0}, ("softmax", False, 1)),
        ({"expert_gating_func": 3, "expert_weights_norm": False}, ("softmax", True, 1)),
        ({"expert_gating_func": 4, "expert_weights_scale": 1.5}, ("sqrt_softplus", False, 1.5)),
    ],
)
def test_metadata_means_what_it_does_in_llama_cpp(metadata, expected, tmp_path):
    metadata = _COUNTS | metadata
    tensors = converted("deepseek2", tiny_model("deepseek_v2"))
    options = load(write(tmp_path / "model.gguf", "deepseek2", metadata, tensors), 1).options
    assert (options.score, options.renormalize, options.scale) == expected

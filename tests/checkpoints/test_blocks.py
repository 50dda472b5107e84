"""Blocks that are more than one launch, and released names that a text model does not save."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import fused_moe
from fused_moe import Block, load
from fused_moe.checkpoints import read_shape
from fused_moe.runtime.dispatch import decode
from tests.support.family_blocks import tokens
from tests.support.gguf_files import Type, encode, write
from tests.support.quantized_files import fp8_twins
from tests.support.quantized_files import write as write_folder
from tests.support.tiny_models import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    Ops,
    block_of,
    decoder_layer,
    error,
    tiny_model,
    transformers,
)

LATENT = 8
METADATA = {"expert_count": EXPERTS, "expert_used_count": TOP_K, "attention.layer_norm_rms_epsilon": 0.01}
SCALED = METADATA | {"expert_weights_scale": 2.5, "expert_weights_norm": True}


def saved(model, folder, index=1):
    model.save_pretrained(folder)
    return load(folder, index)


def from_gguf(folder, architecture, metadata, tensors, index=1):
    encoded = {
        f"blk.{index}.{name}": encode(each) if each.is_floating_point() else (each.int().numpy(), Type.I32)
        for name, each in tensors.items()
    }
    path = write(folder / "model.gguf", architecture, metadata, encoded)
    block = load(path, index)
    assert read_shape(path) == block.experts.spec.shape
    return block


def shared_of(block, roles=("gate", "up", "down")):
    return {
        f"ffn_{role}_shexp.weight": getattr(block.shared_experts, f"{role}_proj").weight for role in roles
    }


def routed_of(experts):
    return {"ffn_gate_up_exps.weight": experts.gate_up_proj, "ffn_down_exps.weight": experts.down_proj}


def test_gemma_4_routes_by_the_residual_stream(tmp_path):
    model, seen = tiny_model("gemma4_text"), {}
    layer = decoder_layer(model)
    layer.router.register_forward_pre_hook(lambda _, args: seen.update(residual=args[0]))
    layer.experts.register_forward_hook(lambda _, args, y: seen.update(args=args, y=y))
    model(torch.randint(64, (2, 8)), use_cache=False)
    x, ids, weights = seen["args"]
    tensors = routed_of(layer.experts) | {
        "ffn_gate_inp.weight": layer.router.proj.weight,
        "ffn_gate_inp.scale": layer.router.scale,
        "ffn_down_exps.scale": layer.router.per_expert_scale,
        "ffn_up.weight": layer.mlp.up_proj.weight,
    }
    for block in (saved(model, tmp_path), from_gguf(tmp_path, "gemma4", METADATA, tensors)):
        assert error(block(x, router_input=seen["residual"]), seen["y"]) < 1e-5
        assert error(block(x, ids=ids, weights=weights), seen["y"]) < 1e-5
        with pytest.raises(ValueError, match="needs router_input"):
            block(x)


def test_a_hashed_layer_of_deepseek_v4(tmp_path):
    model, x, ids = tiny_model("deepseek_v4"), tokens(), torch.randint(64, (2, 12))
    stock = block_of(model, 0)
    stock.gate.tid2eid[ids[0, 0]] = 3  # the same expert twice
    tensors = {"ffn_gate_inp.weight": stock.gate.weight, "ffn_gate_tid2eid.weight": stock.gate.tid2eid}
    tensors |= routed_of(stock.experts) | shared_of(stock)
    metadata = SCALED | {"swiglu_clamp_exp": 3.0}
    for block in (saved(model, tmp_path, 0), from_gguf(tmp_path, "deepseek4", metadata, tensors, 0)):
        with Ops() as ops:
            y = block(x.flatten(0, 1), input_ids=ids.flatten())
        assert decode(*ops.last_arguments).describe() == block.example_calls(24)[0].describe()
        assert error(block(x, input_ids=ids), stock(x, ids)) < 1e-5 and y.shape == (24, HIDDEN)
    with pytest.raises(ValueError, match="needs input_ids"):
        block(x)
    stock.gate.tid2eid[5] = EXPERTS
    with pytest.raises(ValueError, match="hash table must hold expert ids"):
        saved(model, tmp_path, 0)


def test_deepseek_v4_as_released_with_fp4_experts_and_an_fp8_shared_one(tmp_path):
    model = tiny_model("deepseek_v4", moe_intermediate_size=32)
    stock, x, ids = block_of(model, 0), tokens(4), torch.randint(64, (2, 2))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors = {"gate.weight": stock.gate.weight, "gate.tid2eid": stock.gate.tid2eid}
    for name, matrices, linear in zip(
        ("w1", "w3", "w2"),
        (*stock.experts.gate_up_proj.chunk(2, 1), stock.experts.down_proj),
        (getattr(stock.shared_experts, f"{role}_proj") for role in ("gate", "up", "down")),
        strict=True,
    ):
        for expert, matrix in enumerate(matrices):
            codes, scales = torch.randint(16, (32, 32)), 2.0 ** torch.randint(-4, -1, (32, 1))
            matrix.copy_(torch.cat([values, -values])[codes] * scales)
            packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
            tensors[f"experts.{expert}.{name}.weight"] = packed
            tensors[f"experts.{expert}.{name}.scale"] = scales.to(torch.float8_e8m0fnu)
        tensors[f"shared_experts.{name}.weight"] = codes = (4 * linear.weight).to(torch.float8_e4m3fn)
        tensors[f"shared_experts.{name}.scale"] = torch.tensor([[0.25]]).to(torch.float8_e8m0fnu)
        linear.weight.copy_(codes.float() / 4)
    config = {key: value for key, value in model.config.to_dict().items() if key != "mlp_layer_types"}
    config |= {"num_hash_layers": 1, "expert_dtype": "fp4", "topk_method": "noaux_tc"}
    config["quantization_config"] = {
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(
        {f"layers.0.ffn.{name}": each for name, each in tensors.items()}, tmp_path / "model.safetensors"
    )
    block = load(tmp_path, 0, dtype=torch.float32)
    assert block.experts.spec.shape.format == "e2m1"
    assert error(block(x, input_ids=ids), stock(x, ids)) < 1e-5


def test_a_whole_deepseek_v4_keeps_its_fp4_experts_packed(tmp_path):
    stock, ids = tiny_model("deepseek_v4", moe_intermediate_size=32), torch.randint(64, (1, 4))
    stock.save_pretrained(tmp_path)
    tensors, values = load_file(tmp_path / "model.safetensors"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    floats = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        codes, scales = torch.randint(16, (32, 32)), 2.0 ** torch.randint(-4, -1, (32, 1))
        floats[name] = torch.cat([values, -values])[codes] * scales
        tensors[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
        tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    config = json.loads((tmp_path / "config.json").read_text())
    stock = type(stock).from_pretrained(write_folder(tmp_path / "floats", config, floats))
    fp8 = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config |= {"expert_dtype": "fp4", "quantization_config": fp8}
    model = fused_moe.from_pretrained(write_folder(tmp_path / "fp4", config, tensors))
    assert {format.code for _, format in block_of(model, 0).example_calls(1)[0].options.formats} == {"e2m1"}
    assert error(model(ids).logits, stock(ids).logits) < 1e-4


def test_nemotrons_latent_experts_and_their_gradients(tmp_path):
    model, x = tiny_model("nemotron_h", moe_latent_size=LATENT), tokens().requires_grad_()
    stock = block_of(model)
    tensors = shared_of(stock, ("up", "down")) | {
        "ffn_gate_inp.weight": stock.gate.weight,
        "exp_probs_b.bias": stock.gate.e_score_correction_bias,
        "ffn_up_exps.weight": stock.experts.up_proj,
        "ffn_down_exps.weight": stock.experts.down_proj,
        "ffn_latent_down.weight": stock.fc1_latent_proj.weight,
        "ffn_latent_up.weight": stock.fc2_latent_proj.weight,
    }
    metadata = SCALED | {"expert_group_count": 4, "expert_group_used_count": 2}
    for block in (from_gguf(tmp_path, "nemotron_h_moe", metadata, tensors), saved(model, tmp_path)):
        assert error(block(x), stock(x)) < 1e-5
    assert error(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (block, stock))) < 1e-4
    assert read_shape(tmp_path) == block.experts.spec.shape
    y, ids = block(x, outputs=["ids"], valid=torch.tensor(5))
    assert ids.shape == (2, 12, TOP_K) and y[0, :5].all() and not y.flatten(0, 1)[5:].any()
    assert load(tmp_path, 1, dtype=torch.bfloat16)(x.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="one launch"):
        load(tmp_path, 1, block=True)
    with pytest.raises(ValueError, match="got Block"):
        fused_moe.save(block, tmp_path / "layer.safetensors")


def test_quantised_latent_projections(tmp_path):
    model, x = tiny_model("nemotron_h", moe_latent_size=16), tokens()
    fp8, plain = fp8_twins(model, tmp_path, (16, 16), re.compile(r"(expert|latent).*weight$"))
    assert error(load(fp8, 1, quantize_activations=False)(x), load(plain, 1)(x)) < 1e-5


def test_a_block_through_the_kernel(tmp_path, kernel):
    with torch.device("cpu"):
        model = tiny_model("nemotron_h", moe_latent_size=16)
        block = saved(model, tmp_path)
    x = tokens(4)
    assert error(block.to(x.device)(x), block_of(model).to(x.device)(x)) < 1e-5


def test_kimi_k3_against_its_formula(tmp_path):
    """transformers has no class for it, so the oracle follows vLLM's `KimiMoE`."""

    def mlp(x, gate, up, down):
        gate, up = x @ gate.T, x @ up.T
        return (4 * (gate / 4).tanh() * gate.sigmoid() * 2 * (up / 2).tanh()) @ down.T

    router, bias, norm = torch.randn(EXPERTS, HIDDEN) / 8, torch.randn(EXPERTS) / 8, torch.randn(LATENT)
    inward, outward = torch.randn(LATENT, HIDDEN) / 4, torch.randn(HIDDEN, LATENT)
    routed = [*torch.randn(2, EXPERTS, WIDTH, LATENT), torch.randn(EXPERTS, LATENT, WIDTH) / 64]
    shared = [*torch.randn(2, WIDTH, HIDDEN), torch.randn(HIDDEN, WIDTH) / 8]
    x = torch.randn(12, HIDDEN)
    scores = (x @ router.T).sigmoid()
    weights = scores * torch.zeros_like(scores).scatter(1, (scores + bias).topk(TOP_K).indices, 1)
    weights = 2.5 * weights / weights.sum(1, keepdim=True)
    total = sum(weights[:, [e]] * mlp(x @ inward.T, *(each[e] for each in routed)) for e in range(EXPERTS))
    expected = F.rms_norm(total, [LATENT], norm, 0.01) @ outward.T + mlp(x, *shared)

    tensors = {"gate.weight": router, "gate.e_score_correction_bias": bias, "routed_expert_norm.weight": norm}
    tensors |= {"routed_expert_down_proj.weight": inward, "routed_expert_up_proj.weight": outward}
    ggufs = {"ffn_gate_inp.weight": router, "exp_probs_b.bias": bias, "ffn_routed_norm.weight": norm}
    ggufs |= {"ffn_routed_down.weight": inward, "ffn_routed_up.weight": outward, "ffn_res_score.weight": x[0]}
    for role, name, stack, one in zip(
        ("gate", "up", "down"), ("w1", "w3", "w2"), routed, shared, strict=True
    ):
        tensors |= {f"experts.{expert}.{name}.weight": matrix for expert, matrix in enumerate(stack)}
        tensors[f"shared_experts.{role}_proj.weight"] = one
        ggufs |= {f"ffn_{role}_exps.weight": stack, f"ffn_{role}_shexp.weight": one}
    text = dict(
        model_type="kimi_linear", hidden_size=HIDDEN, moe_intermediate_size=WIDTH, num_experts=EXPERTS,
        num_experts_per_token=TOP_K, num_shared_experts=1, routed_expert_hidden_size=LATENT,
        activation_situ_beta=4.0, activation_situ_linear_beta=2.0, latent_moe_use_norm=True,
        hidden_act="situ", rms_norm_eps=0.01,
        moe_renormalize=True, num_expert_group=1, topk_group=1, routed_scaling_factor=2.5,
    )  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))
    prefix = "language_model.model.layers.1.block_sparse_moe."
    save_file({prefix + name: each.clone() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    metadata = SCALED | {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 2.0}
    for block in (load(tmp_path, 1), from_gguf(tmp_path, "kimi-k3", metadata, ggufs)):
        assert error(block(x), expected) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("hy_v4", {}), ("hy_v4_vl_text", {}), ("step3p5", {"swiglu_limits_shared": [0, 1.0]})],
)
def test_a_shared_expert_with_another_clamp(model_type, changes, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model, x = tiny_model(model_type, **changes), tokens()
    block = saved(model, tmp_path)
    assert isinstance(block, Block) and error(block(x), block_of(model)(x)) < 1e-5


def test_a_quantised_shared_expert_that_runs_apart(tmp_path):
    model, x = tiny_model("step3p5", share_expert_dim=32, swiglu_limits_shared=[0, 1.0]), tokens()
    stock = block_of(model)
    tensors = {
        "ffn_gate_inp.weight": stock.gate.weight,
        "exp_probs_b.bias": stock.gate.e_score_correction_bias,
    }
    tensors = {name: encode(each) for name, each in (tensors | routed_of(stock.experts)).items()}
    tensors |= {name: encode(each, "Q8_0") for name, each in shared_of(stock).items()}
    metadata = SCALED | {"swiglu_clamp_exp": [0.0, 3.0], "swiglu_clamp_shexp": [0.0, 1.0]}
    path = write(tmp_path / "model.gguf", "step35", metadata, {f"blk.1.{k}": v for k, v in tensors.items()})
    block = load(path, 1)
    assert block.shared.spec.shape.format and error(block(x), stock(x)) < 1e-2


@pytest.mark.parametrize(
    ("model_type", "whole", "name"),
    [("step3p5", "step3p7", "moe.router_bias"), ("minimax_m3_vl_text", "minimax_m3_vl", "experts.0.w1")],
)
def test_the_released_names_of_a_multimodal_model(model_type, whole, name, tmp_path):
    """transformers converts these only for the whole model, so the text model borrows its rules."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    model, x = tiny_model(model_type), tokens()
    model._weight_conversions = get_checkpoint_conversion_mapping(whole)
    layer = saved(model, tmp_path)
    assert name.encode() in (tmp_path / "model.safetensors").read_bytes()
    assert error(layer(x), block_of(model)(x)) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "released"),
    [("deepseek_v4", "deepseek_ref"), ("mimo_v2_flash", "mimo_v2"), ("minimax_m3_vl_text", "minimax_m3")],
)
def test_the_model_type_of_a_released_config(model_type, released, tmp_path):
    model, x = tiny_model(model_type), tokens()
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"model_type": released}))
    layer = load(tmp_path, 1)
    assert layer.origin.family == model_type and error(layer(x), block_of(model)(x)) < 1e-5


def test_qwen3_omni_gives_its_thinker(tmp_path):
    model, x = tiny_model("qwen3_omni_moe_text"), tokens()
    config = {"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": model.config.to_dict()}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {f"thinker.model.{name}": each for name, each in model.state_dict().items()}
    tensors |= {f"talker.model.{name}": -each for name, each in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert error(load(tmp_path, 1)(x), block_of(model)(x)) < 1e-5

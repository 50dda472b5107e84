"""Tiny models under PEFT."""

import pytest

from tests.support import tiny_models as tiny

peft = pytest.importorskip("peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
LINEARS = ["gate_proj", "up_proj", "down_proj"]
SHARED = [f"shared_expert.{name}" for name in LINEARS]
# name: model_type, PEFT's settings
ADAPTERS = {
    "stacks": ("qwen3_moe", {"target_parameters": [*STACKS, "gate.weight"]}),
    "down alone": ("qwen3_moe", {"target_parameters": STACKS[1:], "use_rslora": True}),
    "converted": ("qwen3_moe", {"target_modules": ["q_proj", *LINEARS]}),
    "patterns": (
        "qwen2_moe",
        {
            "target_parameters": STACKS,
            "target_modules": [*SHARED[::2], "shared_expert_gate"],
            "rank_pattern": {"experts.down_proj": 9, "gate_proj": 2},
            "alpha_pattern": {"gate_up_proj": 3, r"layers\.1\..*down_proj": 5},
        },
    ),
    "square": ("granitemoe", {"target_parameters": STACKS[:1]}),
    "fused shared": ("granitemoeshared", {"target_modules": ["input_linear", "output_linear"]}),
    "interleaved": ("gpt_oss", {"target_parameters": [*STACKS, "router.weight"]}),
    "transposed": ("llama4_text", {"target_parameters": STACKS[:1], "target_modules": SHARED}),
    "flat": (
        "dbrx",
        {"target_parameters": ["mlp.w1", "mlp.v1", "mlp.w2"], "target_modules": ["router.layer"]},
    ),
    "ungated": ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
}


def wrap(model, **settings):
    """With a random B, which PEFT would start at zero."""
    wrapped = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": []} | settings)
    )
    return with_random_b(wrapped)


def with_random_b(wrapped):
    for name, parameter in wrapped.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.3)
    return wrapped


def block_output(model, x):
    """Of layer 1, with a shared expert that sits beside the block."""
    y = tiny.first(tiny.block_of(model)(x)).view(x.shape)
    shared = getattr(tiny.decoder_layer(model), "shared_mlp", None)
    return y if shared is None else y + shared(x)

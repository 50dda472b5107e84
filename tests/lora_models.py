"""Tiny models under PEFT."""

import pytest

import tiny_models as tiny

peft = pytest.importorskip("peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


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

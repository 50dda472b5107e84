"""Whole models from GGUF files."""

import pytest
import torch

import fused_moe
from tests.support.gguf_files import encode, tensors_of, write
from tests.support.gguf_models import write_model
from tests.support.tiny_models import block_of, error, transformers
from tests.support.whole_models import logits, same_state, wide_model

ARCHITECTURES = {
    "llama": "mixtral", "granitemoe": "granitemoe", "olmoe": "olmoe", "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
}  # fmt: skip


def model_of(architecture):
    tied = architecture == "granitemoe"
    return wide_model(ARCHITECTURES[architecture], head_dim=32, tie_word_embeddings=tied)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_floats_give_the_model_that_was_written(architecture, tmp_path):
    model = model_of(architecture)
    ours = fused_moe.from_pretrained(write_model(tmp_path / "model.gguf", model, architecture))
    assert same_state(ours, model) and error(logits(ours), logits(model)) < 1e-4


def test_experts_stay_packed_and_save(tmp_path):
    model = model_of("granitemoe")
    write_model(tmp_path / "model.gguf", model, "granitemoe", "Q5_0")
    ours = fused_moe.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    packed, floats = (sum(each.nbytes for each in block_of(one).parameters()) for one in (ours, model))
    assert packed < floats / 4 and 0.005 < error(logits(ours), logits(model)) < 0.2
    ours.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(fused_moe.from_pretrained(tmp_path / "saved")), logits(ours))
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_what_would_change_the_result_is_refused(tmp_path):
    model = model_of("llama")
    for describe, cause in (
        (lambda writer: writer.add_string("llama.rope.scaling.type", "yarn"), "yarn"),
        (lambda writer: writer.add_tensor("rope_freqs.weight", encode(torch.ones(16))[0]), "rope_freqs"),
    ):
        with pytest.raises(ValueError, match=cause):
            fused_moe.from_pretrained(write_model(tmp_path / "model.gguf", model, "llama", describe=describe))
    with pytest.raises(ValueError, match="whole models load from"):
        fused_moe.from_pretrained(write(tmp_path / "other.gguf", "jamba", {}, tensors_of()))

"""`fused-moe quantize` writes what `quantize` and `save_pretrained` would."""

import pytest
import torch

import fused_moe
from fused_moe.cli.main import main
from tests.support.tiny_models import block_of, error, transformers
from tests.support.whole_models import logits, quantized, same_state, wide_model


@pytest.mark.parametrize(
    ("family", "format"), [("mixtral", "int4"), ("gpt_oss", "int6"), ("mistral_large4_text", "int8")]
)
def test_it_equals_quantize(family, format, tmp_path, capsys):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers has no {family}")
    model, source, out = wide_model(family), tmp_path / "float", tmp_path / "new/out"
    model.save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    assert main(["quantize", str(source), "--format", format, "--out", str(out)]) == 0
    assert f"MoE layers in {format}" in capsys.readouterr().out
    ours = quantized(model, format)
    assert same_state(fused_moe.from_pretrained(out), ours)
    assert (out / "tokenizer.json").read_text() == "{}" and list(out.parent.iterdir()) == [out]
    if format == "int4":
        assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(out)), logits(ours)) < 0.03
    for given, target, cause in ((source, out, "not overwriting"), (out, tmp_path / "again", "already")):
        assert main(["quantize", str(given), "--format", format, "--out", str(target)]) == 2
        assert cause in capsys.readouterr().err


def test_a_source_under_the_names_in_memory(tmp_path):
    (model := wide_model("mixtral")).save_pretrained(tmp_path / "float", save_original_format=False)
    assert (
        main(["quantize", str(tmp_path / "float"), "--format", "int8", "--out", str(tmp_path / "out")]) == 0
    )
    assert same_state(fused_moe.from_pretrained(tmp_path / "out"), quantized(model, "int8"))


def test_a_failure_leaves_nothing(tmp_path, capsys):
    model = wide_model()
    block_of(model).experts.down_proj[3, 0, 0] = torch.nan
    model.save_pretrained(tmp_path / "float")
    assert (
        main(["quantize", str(tmp_path / "float"), "--format", "int8", "--out", str(tmp_path / "out")]) == 2
    )
    assert "down[3] holds NaN" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["float"]

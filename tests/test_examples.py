"""The examples, run as scripts. On a GPU, `serve.py` captures and replays its graphs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fused_moe

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_serve(run):
    lines = re.findall(r"(\d+) tokens: (\S+)", run("serve.py", "--max-batch", 24, "--steps", 12))
    assert len(lines) == 12 and len({tokens for tokens, _ in lines}) > 1
    assert all(float(error) < 1e-2 for _, error in lines)


def test_the_server_takes_a_quantised_layer():
    matrices = torch.randn(3, 4, 64, 64, dtype=torch.bfloat16) / 8
    layer = fused_moe.quantize(fused_moe.MoE(matrices[0, :, 0], *matrices, 2), "int4")
    server = runpy.run_path(str(EXAMPLES / "serve.py"))["Server"](layer, 4)
    x = torch.randn(3, 64, dtype=torch.bfloat16)
    torch.testing.assert_close(server(x), layer(x), atol=0.05, rtol=0.05)


def test_generate(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    from tests.support.tiny_models import tiny_model

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    transformers.TokenizersBackend(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    tiny_model("granitemoe").save_pretrained(tmp_path)
    output = run("generate.py", "--model", tmp_path, "--prompt", "w5 w6 w7", "--tokens", 5)
    (stock, before), (patched, after) = re.findall(r"(.*): [\d.]+ tokens/s.*\n(.*)", output)
    assert (stock, patched) == ("stock", "patched (2 blocks)")
    assert before == after and len(after.split()) == 5


@pytest.mark.slow
def test_generate_with_granite(run):
    pytest.importorskip("transformers")
    output = run("generate.py", "--prompt", "What is the capital of France?", "--tokens", 10)
    assert "patched (24 blocks)" in output and output.count("Paris") >= 2

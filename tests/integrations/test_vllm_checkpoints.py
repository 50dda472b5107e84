"""vLLM's own loader opens what `save_pretrained` writes."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.tiny_models import tiny_model
from tests.support.vllm_host import ENVIRONMENT, MISSING
from tests.support.whole_models import quantized

pytestmark = [
    pytest.mark.slow,
    pytest.mark.interpreter,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason=MISSING),
]
# vLLM picks a kernel of its own before the plugin sees a layer, and has none for this on a CPU.
ENGINE = """
import sys, vllm.platforms
from unittest import mock
from tests.support import vllm_engine
vllm.platforms.current_platform = vllm_engine.Interpreted()
method = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
with mock.patch(f"{method}.compressed_tensors_moe_wna16.select_wna16_moe_backend", return_value=(None, None)):
    vllm_engine.main(*sys.argv[1:])
"""


def test_it_generates_the_same_tokens(tmp_path):
    sizes = dict(hidden_size=128, intermediate_size=128, head_dim=64)
    model, prompt = quantized(tiny_model("granitemoe", **sizes), "int4"), [5, 9, 17]
    model.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, eos_token_id=None)[0, 3:].tolist()
    settings = ENVIRONMENT | {"FUSED_MOE_VLLM": "strict", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    arguments = [tmp_path, json.dumps(prompt), "4", tmp_path / "result"]
    command = [sys.executable, "-c", ENGINE, *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    assert json.loads((tmp_path / "result").read_text())["tokens"] == expected

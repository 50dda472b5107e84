"""A real model, from the hub (2.7 GB), through vLLM's engine."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import transformers

from tests.support.vllm_host import ENVIRONMENT, MISSING

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, LAYERS = 4, 24
pytestmark = [
    pytest.mark.slow,
    pytest.mark.interpreter,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason=MISSING),
]


def test_granite_generates_the_tokens_that_transformers_does(tmp_path):
    prompt = transformers.AutoTokenizer.from_pretrained(GRANITE)("The capital of France", return_tensors="pt")
    stock = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype="float32")
    ids = prompt.input_ids[0].tolist()
    expected = stock.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0, len(ids) :].tolist()
    del stock
    settings = ENVIRONMENT | {"FUSED_MOE_VLLM": "strict", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    arguments = [GRANITE, json.dumps(ids), str(TOKENS), tmp_path / "result"]
    command = [sys.executable, "-m", "tests.support.vllm_engine", *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "result").read_text())
    assert result["tokens"] == expected
    assert result["launches"] == [len(ids)] * LAYERS + [1] * LAYERS * (TOKENS - 1)
    assert "fused_moe took 24 of 24 MoE layers; one launch covers top-k + experts in 24" in done.stdout

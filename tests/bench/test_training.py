"""`bench --backward`, and the memory of a training step."""

import json
from unittest import mock

import pytest
import torch

from fused_moe.bench import training
from fused_moe.bench.peers import qwen3_block
from fused_moe.bench.weights import random_weights
from fused_moe.cli.main import main
from fused_moe.core.spec import Shape
from fused_moe.runtime.backward import launch


def run(tmp_path, *arguments):
    path = tmp_path / "out.json"
    code = main(["bench", "--backward", "--device", "cpu", "--tokens", "9", "--json", str(path), *arguments])
    return code, json.loads(path.read_text())


def test_every_contender_computes_the_same_gradient(tmp_path):
    pytest.importorskip("transformers")
    code, outcome = run(tmp_path, "tiny", "--dtype", "float32")
    (results,) = (case["results"] for case in outcome["cases"])
    assert (
        code == 0 and results.keys() == {"grouped_mm", "patched", "MoE"} and "liger" in outcome["not_raced"]
    )
    assert all(each["error"] < 1e-5 and min(each["ms"], each["peak_mib"]) > 0 for each in results.values())


def test_a_wrong_gradient_fails_the_run(tmp_path):
    real, calls = training._step, []
    with mock.patch.object(training, "_step", lambda *a: calls.append(0) or real(*a) * len(calls)):
        code, outcome = run(tmp_path, "tiny", "--lora", "4", "--peers")
    assert code == 1 and "gradient is off" in outcome["cases"][0]["failures"]["MoE"]


@pytest.mark.interpreter
@pytest.mark.parametrize("tokens", [64, 2048])
def test_a_step_takes_no_more_memory_than_grouped_mm(kernel, tokens):
    """Qwen3-30B's proportions. Only the allocations matter, so neither kernel runs."""
    pytest.importorskip("transformers")
    weights = random_weights(shape := Shape(512, 192, 32, 8), torch.Generator().manual_seed(0))
    layer = weights.layer(8).requires_grad_()
    x, seed = torch.randn(2, 1, tokens, 512).bfloat16()

    def peak(module):
        return training.peak_bytes(lambda: training._step(module, x.clone().requires_grad_(), seed), x.device)

    def only_routes(kernel, grid, arguments):
        for output in arguments(None)[1]:
            output is None or output.zero_()

    theirs = peak(qwen3_block(weights, shape, "grouped_mm").requires_grad_())
    with mock.patch.object(launch.launch, "interpret", only_routes):
        assert peak(layer) <= theirs

"""Layers and adapters from earlier versions give those versions' results. See `make_released_layers.py`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fused_moe

RELEASED = Path(__file__).parents[1] / "data/released"


@pytest.mark.parametrize(
    ("commit", "name"),
    [("c180175", "float"), *(("d202e17", name) for name in ("float", "int4", "mxfp4", "fp8", "adapter"))],
)
def test_a_released_file_gives_its_result(commit, name):
    folder = RELEASED / commit
    layer = fused_moe.load(folder / f"{'float' if name == 'adapter' else name}.safetensors")
    if name == "adapter":
        layer.load_lora(folder / "adapter", layer=3, family="qwen2_moe")
    results = load_file(folder / "results.safetensors")
    torch.testing.assert_close(layer(results["x"]), results[name], rtol=1e-4, atol=1e-4)

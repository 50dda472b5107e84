"""A real model, quantised by llama.cpp. It needs `llama-quantize` on the PATH, and 2.7 GB from the hub."""

import shutil
import subprocess

import pytest
import torch

import fused_moe
from tests.support.gguf_files import Type, decode, encode, gguf, weights, write
from tests.support.tiny_models import error

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = 24
METADATA = {
    "block_count": LAYERS, "context_length": 4096, "embedding_length": 1024, "feed_forward_length": 512,
    "attention.head_count": 16, "attention.head_count_kv": 8, "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_count": 32, "expert_used_count": 8, "residual_scale": 0.22, "logit_scale": 6.0,
}  # fmt: skip
MATRICES = ("gate", "up", "down")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's programs"),
]


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """The MoE layers as Q4_K_M. llama.cpp's packages have no converter, so the bf16 file is written here."""
    folder, tensors = tmp_path_factory.mktemp("granite"), {}
    for index in range(LAYERS):
        layer = fused_moe.load(GRANITE, index, block=True)
        tensors[f"blk.{index}.ffn_gate_inp.weight"] = encode(layer.router.float())
        tensors[f"blk.{index}.ffn_norm.weight"] = encode(layer.norm_weight.float())
        for name in MATRICES:
            tensors[f"blk.{index}.ffn_{name}_exps.weight"] = (
                layer.tensors[name].view(torch.uint8).numpy(),
                Type.BF16,
            )
    source, path = write(folder / "bf16.gguf", "granitemoe", METADATA, tensors), folder / "Q4_K_M.gguf"
    subprocess.run(["llama-quantize", source, path, "Q4_K_M", "1"], check=True)
    source.unlink()
    return path


def test_every_layer_equals_the_gguf_package(quantized):
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(quantized).tensors}
    assert {kind.name for _, kind in stored.values()} == {"F32", "Q4_K", "Q6_K"}
    for index in range(LAYERS):
        layer = fused_moe.load(quantized, index)
        for name in MATRICES:
            data, kind = stored[f"blk.{index}.ffn_{name}_exps.weight"]
            assert torch.equal(weights(layer, name), decode((data, kind)))
            assert layer.matrices[name].nbytes <= 1.1 * data.nbytes


@pytest.mark.parametrize("index", [0, 12])
def test_a_layer_is_near_the_unquantised_one(quantized, index):
    ours, stock = (
        fused_moe.load(source, index, block=True, dtype=torch.float32) for source in (quantized, GRANITE)
    )
    x = torch.randn(16, 1024)
    assert 0.01 < error(ours(x) - x, stock(x) - x) < 0.15


def test_parts_made_by_llama_cpp(quantized, tmp_path):
    subprocess.run(
        ["llama-gguf-split", "--split-max-tensors", "31", quantized, tmp_path / "part"], check=True
    )
    assert len(list(tmp_path.iterdir())) == 4
    whole, parts = (fused_moe.load(source, 6, block=True).tensors for source in (quantized, tmp_path))
    assert whole.keys() == parts.keys() and all(torch.equal(whole[name], parts[name]) for name in whole)

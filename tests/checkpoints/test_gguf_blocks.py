"""Each of ggml's block types, on arbitrary bytes."""

import numpy as np
import pytest
import torch

import fused_moe
from fused_moe.checkpoints.gguf.blocks import BLOCK_TYPES
from fused_moe.formats.packed import pack, stack, unpack
from tests.support.gguf_files import decode

# Bits a weight on the device.
WIDENED = {
    "Q1_0": 2.13, "Q2_K": 3.13, "TQ1_0": 2.06, "IQ1_S": 3.31, "IQ1_M": 3.56, "IQ2_XXS": 3.31, "IQ2_XS": 3.56,
    "IQ2_S": 3.56, "IQ3_XXS": 4.31, "IQ3_S": 4.31,
}  # fmt: skip


def arbitrary(kind, n, k):
    blocks = BLOCK_TYPES[kind]
    if kind.startswith("IQ"):
        pytest.importorskip("gguf")  # for its codebooks
    # No NVFP4 scale is 255, a NaN with a sign. ggml would read it as 480.
    return torch.randint(
        255 if kind == "NVFP4" else 256, (n, k // blocks.values * blocks.nbytes), dtype=torch.uint8
    )


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize(("n", "blocks"), [(1, 1), (5, 3), (700, 8)])
def test_a_type_equals_the_gguf_package(kind, n, blocks):
    gguf = pytest.importorskip("gguf")
    ours, theirs = BLOCK_TYPES[kind], gguf.GGMLQuantizationType[kind]
    assert (ours.values, ours.nbytes) == gguf.GGML_QUANT_SIZES[theirs]
    data = arbitrary(kind, n, blocks * ours.values)
    with np.errstate(all="ignore"):
        expected = decode((data.numpy(), theirs)).numpy()
    decoded = ours.decode(data)
    for matrix in (decoded, unpack(pack(decoded))):
        np.testing.assert_array_equal(matrix.dequantize().numpy(), expected)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize(("n", "k"), [(512, 1024), (2048, 1408), (2880, 2880), (2048, 768)])
def test_packing_adds_at_most_a_tenth_unless_the_type_is_widened(kind, n, k):
    data = arbitrary(kind, n // 8, k - k % BLOCK_TYPES[kind].values)
    in_file = 8 * BLOCK_TYPES[kind].nbytes / BLOCK_TYPES[kind].values
    assert (
        pack(BLOCK_TYPES[kind].decode(data)).nbytes
        <= 1.1 * WIDENED.get(kind, in_file) / in_file * data.nbytes
    )


def modest(kind, n, k):
    """A matrix of arbitrary codes and signs, whose weights are below about a tenth."""
    matrix = BLOCK_TYPES[kind].decode(arbitrary(kind, n, k))
    for grid in matrix.grids.values():
        if grid.values.dtype == torch.float16:
            grid.values.normal_(0, 5e-5 if matrix.outer_scales else 1e-3)
        elif grid.values.dtype == torch.float8_e4m3fn:
            grid.values.view(torch.uint8).random_(1, 12)
        elif grid.values.dtype == torch.float8_e8m0fnu:
            grid.values.view(torch.uint8).random_(118, 122)
    return matrix


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_the_kernel_runs_each_type(kind, kernel):
    """A GPU host without the `gguf` package still decodes and runs every type that has no codebook."""
    hidden, width = (256, 256) if BLOCK_TYPES[kind].values >= 128 else (192, 64)
    sizes = (width, hidden), (width, hidden), (hidden, width)
    experts = [[modest(kind, *size) for _ in range(2)] for size in sizes]
    gain = experts[0][0].dequantize().norm(dim=1).mean()  # the smallest types would give fp16 subnormals
    router, x = torch.randn(2, hidden).half(), (torch.randn(2, hidden) / gain).half()
    actual = fused_moe.MoE(router, *(stack(each, 2, x.device) for each in experts), 1)(x)
    dense = (torch.stack([matrix.dequantize() for matrix in each]) for each in experts)
    with fused_moe.backend("torch"):
        expected = fused_moe.MoE(router.float(), *dense, 1)(x.float())
    assert (actual - expected).norm() < 5e-3 * expected.norm()

"""The benchmark's own weights, as the peers want them: gate above up in one matrix, then down."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_moe.bench.weights import Weights, chunks
from fused_moe.core.views import join
from fused_moe.formats.packed import unpack

BLOCK = 128  # both sides of an FP8 block, and the columns of an int4 group
MARLIN_LAYOUT = "vllm.model_executor.layers.quantization.utils.marlin_utils_test"


class Scaled(NamedTuple):
    """Quantised matrices in a peer's layout."""

    codes: Tensor
    scales: Tensor


def floats(weights: Weights) -> tuple[Tensor, Tensor]:
    """Gate above up, and down, as views of the float weights."""
    matrices: dict[str, Any] = weights.matrices
    joined = join(matrices["gate"], matrices["up"])
    assert joined is not None
    return joined[0], matrices["down"]


def fp8(weights: Weights) -> Iterator[Scaled]:
    """FP8, with a scale for each block."""
    for codes, scales in _plain(weights, slice(None)):
        yield Scaled(codes.view(torch.float8_e4m3fn), scales)


def marlin(weights: Weights) -> Iterator[Scaled]:
    """INT4, in Marlin's order."""
    layout = import_module(MARLIN_LAYOUT)
    order = layout.get_weight_perm(4)

    def tiled(codes: Tensor, scales: Tensor) -> Scaled:
        # Its tiles take 16 rows of a transposed matrix, so experts can pass as further rows.
        experts, n, k = codes.shape
        nibbles = layout.marlin_permute_weights(codes.mT.reshape(-1, n), experts * k, n, order)
        words = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
        scales = layout.marlin_permute_scales(scales.mT.contiguous(), k, n, BLOCK)
        return Scaled(words.view(experts, k // 16, -1), scales.view(experts, -1, n))

    runs = [[tiled(*part) for part in _plain(weights, run)] for run in chunks(weights.matrices["up"].shape)]
    for parts in zip(*runs, strict=True):
        yield Scaled(*map(torch.cat, zip(*parts, strict=True)))


def _plain(weights: Weights, experts: slice) -> Iterator[Scaled]:
    matrices: dict[str, Any] = weights.matrices
    for names in (("gate", "up"), ("down",)):
        parts = [unpack(matrices[name][experts]) for name in names]
        codes, scales = [part.codes for part in parts], [part.scales.values for part in parts]
        yield Scaled(torch.cat(codes, 1), torch.cat(scales, 1))

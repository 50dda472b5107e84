"""Quantised matrices with random codes."""

import math

import torch

from fused_moe import Grid, Quantized
from fused_moe.formats.plain import BITS


def random_matrix(code, *size, cols=32):
    codes = torch.randint(1 << BITS[code], size, dtype=torch.uint8)
    if code == "e4m3":
        codes &= 0xBF  # below 2, so never NaN
    blocks = (*size[:-1], math.ceil(size[-1] / cols))
    spread = {"e4m3": 1, "e2m1": 3}.get(code, 1 << BITS[code] - 1) * size[-1] ** 0.5
    scales = Grid(((torch.rand(blocks) + 0.5) / spread).half(), 1, cols)
    zeros = Grid(torch.randint(6, 10, blocks, dtype=torch.uint8), 1, cols) if code == "uint4" else 0
    return Quantized(code, codes, scales, zeros)

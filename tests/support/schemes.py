"""Random quantised matrices of every scheme, with arbitrary codes."""

import itertools
import math

import numpy as np
import torch

from fused_moe.formats.plain import BITS, Grid, Quantized
from fused_moe.formats.rounding import NF4

ALL = 1 << 30
F16, BF16, F32, I8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu

# code, block, the scales' dtype, what else it has
SCHEMES = {
    "fp8 tensor": ("e4m3", (ALL, ALL), F32, {}),
    "fp8 channel": ("e4m3", (1, ALL), BF16, {}),
    "fp8 block": ("e4m3", (128, 128), F32, {}),
    "fp8 block e8m0": ("e4m3", (128, 128), E8M0, {}),
    "int8 channel": ("int8", (1, ALL), F32, {}),
    "int8 128": ("int8", (1, 128), BF16, {}),
    "uint8 128": ("uint8", (1, 128), F16, {"zeros": None}),
    "int4 32": ("uint4", (1, 32), BF16, {"zeros": None}),
    "int4 64": ("uint4", (1, 64), F32, {"zeros": 8}),
    "int4 96": ("uint4", (1, 96), F16, {"zeros": None}),
    "int4 128": ("uint4", (1, 128), F16, {"zeros": None}),
    "int4 channel": ("uint4", (1, ALL), F16, {"zeros": None}),
    "int4 3x8": ("uint4", (3, 8), F16, {"zeros": None}),
    "mxfp4": ("e2m1", (1, 32), E8M0, {}),
    "nvfp4": ("e2m1", (1, 16), E4M3, {"outer": ((ALL, ALL), F32)}),
    "Q8_0": ("int8", (1, 32), F16, {}),
    "Q4_0": ("uint4", (1, 32), F16, {"zeros": 8}),
    "Q4_1": ("uint4", (1, 32), F16, {"mins": True}),
    "Q5_0": ("uint5", (1, 32), F16, {"zeros": 16}),
    "Q4_K": ("uint4", (1, 32), I8, {"mins": True, "outer": ((1, 256), F16)}),
    "Q5_K": ("uint5", (1, 32), I8, {"mins": True, "outer": ((1, 256), F16)}),
    "Q6_K": ("uint6", (1, 16), I8, {"zeros": 32, "outer": ((1, 256), F16)}),
    "int2 128": ("uint2", (1, 128), BF16, {"zeros": None}),
    "int3 128": ("uint3", (1, 128), F16, {"zeros": None}),
    "Q2_K": ("uint2", (1, 16), I8, {"mins": True, "outer": ((1, 256), F16)}),
    "Q3_K": ("uint3", (1, 16), I8, {"zeros": 4, "outer": ((1, 256), F16)}),
    "IQ2_XXS": (
        "lut3",
        (1, 32),
        I8,
        {"outer": ((1, 256), F16), "table": (-1, -3.125, -5.375, 0, 1, 3.125, 5.375, 0)},
    ),
    "IQ4_XS": ("lut4", (1, 32), I8, {"outer": ((1, 256), F16), "table": tuple(np.arange(-7.5, 8).tolist())}),
    "nf4": ("lut4", (1, 64), F32, {"table": tuple(8 * value for value in NF4)}),
    "act-order": ("uint4", (1, 128), F16, {"zeros": None, "order": "shared"}),
    "2 to 4 bits": ("uint4", (1, 128), BF16, {"zeros": None, "widths": (3, 4, 2)}),
    "2 to 5 bits": ("uint5", (1, 128), BF16, {"zeros": None, "widths": (4, 5, 3, 2)}),
    "exl2": ("uint8", (1, 32), F16, {"zeros": None, "widths": (8, 3, 6), "order": "own"}),
}


def random(scheme, *shape, size=1.0):
    """Matrices whose product with a vector has about `size` times its magnitude."""
    code, block, dtype, extras = SCHEMES[scheme]
    *lead, n, k = shape
    levels = 1 << BITS[code]
    codes = torch.randint(levels, shape, dtype=torch.uint8)
    if code == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    typical = size / k**0.5 / {"e4m3": 100, "e2m1": 3}.get(code, levels / 3)

    def grid(block, dtype, typical, signed=True):
        rows, cols = min(block[0], n), min(block[1], k)
        count = (*lead, -(-n // rows), -(-k // cols))
        if dtype == torch.uint8:
            return Grid(torch.randint(levels, count, dtype=dtype), rows, cols)
        if dtype == I8:
            return Grid(torch.randint(-128 * signed, 128, count, dtype=dtype), rows, cols)
        values = typical * 2 ** (2 * torch.rand(count) - 1)
        signs = torch.randint(2, count) * 2 - 1 if signed and dtype != E8M0 else 1
        return Grid((values * signs).to(dtype), rows, cols)

    zeros = extras.get("zeros", 0)
    fields = {"zeros": grid(block, torch.uint8, 0) if zeros is None else zeros}
    for name, factor in (("scales", 1), ("mins", levels / 2))[: 1 + ("mins" in extras)]:
        signed = "mins" not in extras  # so that the mins centre the weights
        fields[name] = grid(block, dtype, 64 if "outer" in extras else typical * factor, signed)
        if "outer" in extras:
            fields["outer_" + name] = grid(*extras["outer"], typical * factor / 64, signed)
    if "widths" in extras:
        fields["widths"] = widths(scheme, math.prod(lead))
        cut = (BITS[code] - torch.tensor(fields["widths"])).byte().view(*lead, 1, 1)
        codes >>= cut
        fields["zeros"].values.bitwise_right_shift_(cut)
        fields["scales"].values.mul_(2.0**cut)
    if "order" in extras:  # matrices of one size share theirs, or not
        draws = torch.Generator("cpu").manual_seed(k) if extras["order"] == "shared" else None
        fields["order"] = torch.rand(*lead, k, generator=draws, device="cpu").argsort().int().to(codes.device)
    return Quantized(code, codes, table=extras.get("table", ()), **fields)


def widths(scheme, count):
    return tuple(itertools.islice(itertools.cycle(SCHEMES[scheme][3].get("widths", ())), count))

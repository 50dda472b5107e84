"""The kernel on quantised experts, against the float64 oracle on their dequantised weights."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import fused_moe
from fused_moe import Shared
from fused_moe.bench.presets import PRESETS
from fused_moe.config.config import BUCKETS, CARDS, Config, Tile
from fused_moe.config.heuristics import heuristic
from fused_moe.config.limits import check as check_config
from fused_moe.core.spec import Shape
from fused_moe.formats.packed import Packed, pack
from fused_moe.formats.plain import Grid, Quantized
from fused_moe.kernels.portable import e4m3_by_bits
from fused_moe.runtime import registry
from tests.support import cases, oracle, schemes
from tests.support.schemes import SCHEMES

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ROUTER = Tile(16, 128, 2)
FEW = Config(True, 16, Tile(64, 128, 3), Tile(128, 64, 3), ROUTER)
SLICED = Config(True, 8, Tile(32, 256, 3), Tile(64, 256, 3), ROUTER, sliced=True)
MANY = Config(False, 64, Tile(64, 64, 3), Tile(128, 128, 3), ROUTER, tail=16)
EIGHT = Config(False, 64, Tile(128, 128, 2), Tile(256, 128, 2), ROUTER, warps=8, tma=True, eight_bit=True)
# Three roundings to 8 bits: x for gate and for up, and the intermediate.
EIGHT_BIT_ERROR = {"e4m3": 0.09, "int8": 0.03}


@pytest.fixture
def hopper(kernel, monkeypatch):
    """The interpreter runs TMA and FP8 too, if its card allows them."""
    if registry.interpreting():
        monkeypatch.setattr(registry, "INTERPRETER", replace(registry.INTERPRETER, capability=90))
    elif torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90 or later")


def experts(names, count, hidden, width, dtype):
    """Gate, up and down. A name is a scheme, "" for floats, or None for no matrix."""
    names = [names] * 3 if isinstance(names, str) else names
    sizes = [(*count, width, hidden)] * 2 + [(*count, hidden, width)]
    return [
        None if name is None else schemes.random(name, *size) if name else cases.randn(*size, dtype=dtype)
        for name, size in zip(names, sizes, strict=True)
    ]


def floats(value):
    if isinstance(value, Shared):
        return Shared(*map(floats, vars(value).values()))
    return value.dequantize() if isinstance(value, Quantized) else value


def error(config, x, matrices, top_k=1, quantize_activations=False, call=None, **options):
    router, call = cases.randn(matrices[1].shape[0], x.shape[-1], dtype=x.dtype), call or {}
    layer = fused_moe.MoE(router, *matrices, top_k, quantize_activations=quantize_activations, **options)
    with registry.override(config=config):
        y = layer(x, **call)
    options = {name: floats(value) for name, value in options.items()}
    return oracle.error(y, oracle.layer(x, router, *map(floats, matrices), top_k, **options, **call)["y"])


def check(config, x, *args, **options):
    assert error(config, x, *args, **options) < cases.TOLERANCE[x.dtype]


def scheme_runs():
    """Each scheme in each way, of which one is quick."""
    ways = {"sliced": (SLICED, 2, BF16), "many": (MANY, 40, F16), "few": (FEW, 2, F32)}
    for place, scheme in enumerate(SCHEMES):
        for turn, (name, way) in enumerate(ways.items()):
            marks = pytest.mark.slow if (place + turn) % len(ways) else ()
            yield pytest.param(scheme, *way, id=f"{scheme}-{name}", marks=marks)


@pytest.mark.parametrize(("scheme", "config", "tokens", "dtype"), list(scheme_runs()))
def test_each_scheme_with_partial_blocks(kernel, scheme, config, tokens, dtype):
    check(config, torch.randn(tokens, 288).to(dtype), experts(scheme, (1,), 288, 72, dtype))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("code", schemes.BITS)
def test_every_code_is_decoded_exactly_in_every_place(kernel, code, dtype):
    """Token t is unit vector t, so its activations are relu of column t. The second half is negated."""
    levels = 1 << schemes.BITS[code]
    codes = (
        (torch.arange(256)[:, None] // 16 * 17 + torch.arange(1024).view(16, 64).repeat(16, 1)) % levels
    ).byte()
    codes[codes == 127 + 128 * (codes > 127)] *= code != "e4m3"  # NaN
    zero = levels // 3 if code.startswith("uint") else 0
    signs = torch.tensor([[[1.0], [-1.0]]])
    table = tuple(torch.randn(levels).to(dtype).tolist()) if code.startswith("lut") else ()
    up = Quantized(code, codes.repeat(1, 2, 1), Grid(signs, 256, 64), zero, table=table)
    down = torch.zeros(1, 64, 512, dtype=dtype)
    layer = fused_moe.MoE(torch.ones(1, 64, dtype=dtype), None, up, down, 1, activation="relu")
    with registry.override(config=replace(MANY, tail=0)):
        _, found = layer(torch.eye(64, dtype=dtype), outputs=["activations"])
    assert torch.equal(found[:, 0].float(), up.dequantize()[0].T.relu())


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_nan_code_makes_nan(kernel, dtype):
    gate, up, down = experts("fp8 block", (1,), 64, 32, dtype)
    down.codes[0, 5, 7] = 255
    y = fused_moe.MoE(torch.ones(1, 64, dtype=dtype), gate, up, down, 1)(torch.randn(1, 64).to(dtype))
    assert y[0].isnan().nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("scheme", "dtype", "size"),
    [
        *((scheme, F16, size) for scheme in ("fp8 block", "int4 64", "mxfp4") for size in (2**-18, 2**20)),
        *((scheme, BF16, size) for scheme in ("int4 64", "mxfp4") for size in (2.0**-100, 2.0**100)),
        ("Q4_K", F16, 2**-8),
    ],
    ids=str,
)
def test_scales_far_from_one(kernel, scheme, dtype, size):
    """In fp16, these weights could not be held at all. x makes up for them."""
    x = (torch.randn(2, 256) / (size if dtype == BF16 else min(max(size, 2**-12), 2**10))).to(dtype)
    up = schemes.random(scheme, 1, 64, 256, size=size)
    check(FEW, x, [None, up, cases.randn(1, 256, 64, dtype=dtype)], activation="relu")


@pytest.mark.parametrize("scale", [2.0**-24, 65504.0])
@pytest.mark.parametrize("scheme", ["Q3_K", "Q8_0"])
def test_one_fma_decodes_and_scales_with_the_bits_of_two(kernel, scheme, scale):
    """At both ends of fp16's range. Scales in fp32 have too much range for one FMA, so they take two."""
    up, name = schemes.random(scheme, 1, 64, 256), "outer_scales" if scheme == "Q3_K" else "scales"
    grid, x = up.grids[name], torch.randn(2, 256).to(BF16)
    down, found = cases.randn(1, 256, 64, dtype=BF16), []
    for dtype in (F16, F32):
        scaled = replace(up, **{name: replace(grid, values=torch.full_like(grid.values, scale, dtype=dtype))})
        with registry.override(config=FEW):
            found.append(fused_moe.MoE(x[:1], None, scaled, down, 1, activation="relu")(x))
    assert torch.equal(*found) and found[0].isfinite().all() and found[0].any()


@pytest.mark.parametrize("names", [("Q2_K", "IQ2_XXS"), ("Q5_K", "Q3_K")], ids=["four", "two"])
def test_lanes_divide_a_long_slice(kernel, names):
    config = replace(SLICED, gate_up=Tile(16, 512, 2), down=Tile(256, 64, 2))
    check(config, torch.randn(2, 544).to(BF16), experts((*names, ""), (1,), 544, 16, BF16))


@pytest.mark.parametrize(
    ("tokens", "scheme", "hidden", "down"),
    [(65, "int4 32", 200, 64), (80, "Q4_K", 256, 256), (150, "nf4", 64, 64), (90, "int8 128", 64, 64)],
)
def test_a_tile_of_80_rows(kernel, tokens, scheme, hidden, down):
    """One expert gets every token, so that tiles are full, just over half full, or tails."""
    config = replace(MANY, rows=80, tail=64, down=Tile(down, 64, 3))
    shared = Shared(*experts(scheme, (), hidden, 24, BF16))
    x, matrices = torch.randn(tokens, hidden).to(BF16), experts(scheme, (1,), hidden, 72, BF16)
    check(config, x, matrices, shared=shared)


def test_rows_of_zero_scales(kernel):
    gate, up, down = experts("Q4_K", (1,), 256, 32, F16)
    up.scales.values[:, :8], up.mins.values[:, :8] = 0, 0
    check(FEW, torch.randn(2, 256).half(), [gate, up, down])


@pytest.mark.parametrize(
    ("names", "shared", "config", "tokens"),
    [
        (("Q4_K", "Q5_0", "Q6_K"), ("Q8_0", "", "mxfp4"), SLICED, 3),
        (("mxfp4", "", "fp8 block"), "", MANY, 20),
        (("", "int8 channel", ""), "nvfp4", SLICED, 2),
        ("", "Q4_1", cases.MANY, 20),
    ],
    ids=["few", "many", "half floats", "shared alone"],
)
def test_mixed_formats_with_every_option(kernel, names, shared, config, tokens):
    hidden, width, count = 96, 40, 4
    options = cases.every_option(hidden, width, count, BF16)
    options["shared"] = Shared(*experts(shared, (), hidden, 24, BF16), options["shared"].router)
    x, matrices = torch.randn(tokens, hidden).to(BF16), experts(names, (count,), hidden, width, BF16)
    check(config, x, matrices, 2, call={"valid": torch.tensor(tokens - 1)}, **options)


@pytest.mark.parametrize("seed", range(10))
def test_random_configs(hopper, seed):
    draw = random.Random(seed)
    few, dtype = seed % 2 == 0, draw.choice([BF16, F16])
    tiles = [
        Tile(draw.choice([16, 32, 64, 128]), draw.choice([16, 64, 128, 256]), draw.randint(1, 3))
        for _ in "gd"
    ]
    rows = draw.choice([8, 16, 32] if few else [16, 32, 64])
    config = Config(few, rows, *tiles, ROUTER, warps=draw.choice([4, 8]), sliced=rows <= 32 and seed % 3 > 0)
    hidden, width = draw.randint(1, 150), draw.randint(1, 100)
    matrices = experts(draw.choices(list(SCHEMES), k=3), (2,), hidden, width, dtype)
    x = torch.randn(draw.randint(1, 4 if few else 30), hidden).to(dtype)
    check(replace(config, prefetch=True, tma=seed % 2 == 1), x, matrices, weight_on_input=seed % 4 == 0)


@pytest.mark.parametrize(
    ("hidden", "down"), [(160, MANY.down), (256, Tile(256, 64, 2))], ids=["whole", "halved"]
)
def test_bytes_may_come_by_tma(hopper, hidden, down):
    matrices = experts(("fp8 block", "Q8_0", "uint8 128"), (2,), hidden, 48, BF16)
    check(replace(MANY, down=down, tma=True), torch.randn(20, hidden).to(BF16), matrices)


@pytest.mark.parametrize("config", [SLICED, replace(FEW, late=True)], ids=["sliced", "late"])
@pytest.mark.parametrize(
    ("names", "dtype"),
    [("int4 128", BF16), ("fp8 block", F16), (("Q4_K", "uint8 128", "int4 32"), BF16)],
    ids=str,
)
def test_sums_may_be_scaled_late(kernel, config, names, dtype):
    matrices = experts(names, (2,), 304, 144, dtype)
    check(config, torch.randn(3, 304).to(dtype), matrices)


@pytest.mark.parametrize("config", [SLICED, MANY], ids=["few", "many"])
@pytest.mark.parametrize(
    ("names", "dtype"), [("int4 128", BF16), ("fp8 block", F16), (("mxfp4", "Q8_0", "Q4_K"), BF16)], ids=str
)
def test_items_may_be_chained(kernel, config, names, dtype):
    config = cases.chained(replace(config, gate_up=replace(config.gate_up, n=64)))
    check(config, torch.randn(3, 80).to(dtype), experts(names, (2,), 80, 144, dtype))


@pytest.mark.parametrize(
    ("names", "config", "tokens"),
    [
        (("2 to 5 bits", "2 to 4 bits", "2 to 5 bits"), SLICED, 2),
        (("act-order", "exl2", "exl2"), MANY, 20),
        (("act-order", "act-order", "exl2"), SLICED, 2),
        (("act-order", "act-order", "exl2"), replace(SLICED, few=False), 11),
        (("", "act-order", "act-order"), replace(FEW, chained=True), 2),
        (("nf4", "int3 128", "2 to 5 bits"), replace(FEW, chained=True), 2),
    ],
    ids=["widths", "orders", "orders, gathered", "orders, copied", "one order", "chained"],
)
def test_experts_differ_in_width_and_column_order(kernel, names, config, tokens):
    check(config, torch.randn(tokens, 96).to(BF16), experts(names, (4,), 96, 40, BF16), 4)


@pytest.mark.parametrize("names", [("2 to 5 bits", "nf4", "Q3_K"), "exl2"], ids=["kernel", "reordered"])
def test_the_gradient_of_x_passes_through_narrow_codes(kernel, names):
    matrices, router = experts(names, (2,), 64, 32, F32), cases.randn(2, 64)
    x = torch.randn(2, 64, requires_grad=True)
    (actual,) = torch.autograd.grad(fused_moe.MoE(router, *matrices, 2)(x).square().sum(), x)
    with fused_moe.backend("torch"):
        y = fused_moe.MoE(router, *map(floats, matrices), 2)(x)
        (expected,) = torch.autograd.grad(y.square().sum(), x)
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_planes_may_have_any_strides(kernel):
    def scrambled(matrix):
        packed = pack(matrix)
        planes = {name: plane.repeat(1, 1, 2).mT.contiguous().mT for name, plane in packed.planes.items()}
        return Packed(packed.format, {name: plane.chunk(2, -1)[1] for name, plane in planes.items()})

    matrices = experts(("Q5_K", "fp8 block", "nvfp4"), (2,), 160, 40, BF16)
    x, router = torch.randn(2, 160).to(BF16), cases.randn(2, 160, dtype=BF16)
    y, expected = (fused_moe.MoE(router, *each, 2)(x) for each in (map(scrambled, matrices), matrices))
    assert torch.equal(y, expected)


def rounded(x, code, group):
    """x as the launch quantises it."""
    largest = 448 if code == "e4m3" else 127
    pieces = []
    for piece in x.float().split(group, -1):
        peak = piece.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
        scaled = piece * (largest / peak)
        pieces.append(
            (scaled.to(torch.float8_e4m3fn) if code == "e4m3" else scaled.round()).double() * peak / largest
        )
    return torch.cat(pieces, -1)


@pytest.mark.parametrize(
    ("hidden", "config"),
    [
        (256, EIGHT),
        (304, replace(MANY, eight_bit=True)),
        (304, replace(MANY, eight_bit=True, rows=16, tail=0)),
    ],
    ids=["wide", "ragged", "short"],
)
@pytest.mark.parametrize("scheme", ["fp8 block", "fp8 block e8m0", "fp8 channel", "int8 channel", "int8 128"])
def test_quantized_activations_are_rounded_as_documented(hopper, scheme, hidden, config):
    gate, up, down = matrices = experts(scheme, (1,), hidden, 144, BF16)
    x = (torch.randn(20, hidden) * torch.logspace(-2, 1, hidden)).to(BF16)
    x[3] = 0
    layer = fused_moe.MoE(torch.ones(1, hidden, dtype=BF16), *matrices, 1, quantize_activations=True)
    with registry.override(config=config):
        y = layer(x)
    gate, up = (rounded(x, up.code, 128) @ each.dequantize()[0].double().T for each in (gate, up))
    inner = rounded(torch.nn.functional.silu(gate) * up, down.code, config.gate_up.n)
    # A few values round the other way. Without the rounding, the error would be twice this or more.
    typical = (y - inner @ down.dequantize()[0].double().T).norm() / y.double().norm()
    assert typical < (0.02 if down.code == "e4m3" else 0.005)


@pytest.mark.parametrize(
    ("names", "shared"),
    [("fp8 block", "fp8 tensor"), ("int8 channel", ""), (("Q8_0",) * 3, "int8 channel")],
    ids=str,
)
def test_quantized_activations_with_every_option(hopper, names, shared):
    hidden, width, count = 160, 48, 4
    options = cases.every_option(hidden, width, count, BF16)
    options["shared"] = Shared(*experts(shared, (), hidden, 32, BF16), options["shared"].router)
    x, matrices = torch.randn(20, hidden).to(BF16), experts(names, (count,), hidden, width, BF16)
    with registry.override(chunk=12):
        found = error(
            replace(MANY, eight_bit=True), x, matrices, 2, True, {"valid": torch.tensor(17)}, **options
        )
    assert found < EIGHT_BIT_ERROR[matrices[1].code]


@pytest.mark.parametrize("scheme", ["fp8 block", "int8 channel"])
def test_a_nan_stays_in_its_token_when_activations_are_quantized(hopper, scheme):
    x = torch.randn(3, 64).to(BF16)
    x[1, 9] = torch.nan
    layer = fused_moe.MoE(None, *experts(scheme, (1,), 64, 32, BF16), 1, quantize_activations=True)
    with registry.override(config=replace(MANY, eight_bit=True)):
        y = layer(x, logits=torch.zeros(3, 1))
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [False, True, False]


def test_few_tokens_keep_their_16_bits(kernel):
    x, matrices = torch.randn(2, 128).half(), experts("fp8 block", (2,), 128, 32, F16)
    check(None, x, matrices, quantize_activations=True)


@triton.jit
def convert(octets, halves):
    places = tl.arange(0, 256)
    tl.store(halves + places, e4m3_by_bits(tl.load(octets + places)))


def test_the_fp8_conversion_of_cards_that_lack_one(kernel):
    octets, halves = torch.arange(256).byte(), torch.empty(256, dtype=F16)
    convert[(1,)](octets, halves)
    torch.testing.assert_close(
        halves, octets.view(torch.float8_e4m3fn).half(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("format", ["uint4", "uint6", "e2m1", "e4m3", "e4m3-a8", "int8-a8"])
def test_every_default_config_is_legal(format):
    shapes = [*PRESETS.values(), Shape(1, 1, 1, 1), Shape(96, 40, 4, 2, "float32", 24)]
    for shape, card, tokens in itertools.product(shapes, CARDS.values(), BUCKETS):
        shape = replace(shape, format=format)
        config = heuristic(card, shape, tokens)
        check_config(config, card, shape, tokens)
        assert not config.eight_bit or tokens > 8


@pytest.mark.parametrize(
    ("scheme", "tokens", "quantized"),
    [("int4 128", 8, False), ("Q5_K", 64, False), ("mxfp4", 8192, False), ("fp8 block", 8192, True)],
)
def test_the_tiles_of_a_large_layer(hopper, scheme, tokens, quantized):
    matrices = experts(scheme, (1,), 512, 128, BF16)
    shape = Shape(2048, 768, 128, 8, format=matrices[0].code + "-a8" * quantized)
    found = error(
        heuristic(CARDS["h100"], shape, tokens), torch.randn(5, 512).to(BF16), matrices, 1, quantized
    )
    assert found < (EIGHT_BIT_ERROR["e4m3"] if quantized else cases.TOLERANCE[BF16])


REAL = {
    "fp8 block": (2048, 768, BF16),
    "fp8 channel": (2048, 768, F16),
    "int8 channel": (2048, 768, BF16),
    "int4 128": (2048, 768, F16),
    "int4 32": (2048, 1408, BF16),
    "mxfp4": (2880, 2880, BF16),
    "nvfp4": (2048, 768, BF16),
    "Q8_0": (2816, 704, BF16),
    "Q5_0": (2816, 704, F16),
    "Q4_K": (2048, 768, BF16),
    "Q6_K": (2048, 768, BF16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 32, 128, 2048])  # each has a kernel of its own
@pytest.mark.parametrize("name", [*REAL, "fp8 block-a8", "int8 channel-a8"])
def test_real_sizes_under_the_default_configs(kernel, name, tokens):
    scheme, count, top_k = name.removesuffix("-a8"), 16, 4
    hidden, width, dtype = REAL[scheme]
    matrices, x = experts(scheme, (count,), hidden, width, dtype), torch.randn(tokens, hidden).to(dtype)
    layer = fused_moe.MoE(
        cases.randn(count, hidden, dtype=dtype), *matrices, top_k, quantize_activations=scheme != name
    )
    y, ids, weights = layer(x, outputs=["ids", "weights"])
    expected = torch.zeros(tokens, hidden, dtype=torch.float64)
    for expert, (gate, up, down) in enumerate(zip(*map(floats, matrices), strict=True)):
        gate, up = (x.double() @ each.double().T for each in (gate, up))
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        expected += share * (torch.nn.functional.silu(gate) * up) @ down.double().T
    limit = cases.TOLERANCE[dtype] if scheme == name else EIGHT_BIT_ERROR[matrices[1].code]
    assert oracle.error(y, np.asarray(expected.cpu())) < limit
    assert all(torch.equal(layer(x, outputs=["ids", "weights"])[0], y) for _ in range(5))

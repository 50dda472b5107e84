"""Layers with quantised matrices, on the torch reference: the module, the op and their validation."""

import copy
import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fused_moe
from fused_moe import Grid, MoE, Quantized, Shared
from fused_moe.config.config import BUCKETS
from fused_moe.core.options import Options
from fused_moe.formats.packed import pack, unpack
from fused_moe.formats.plain import BITS
from fused_moe.runtime import plans
from fused_moe.runtime.dispatch import run
from tests.support import cases, oracle
from tests.support.random_matrices import random_matrix

H, WIDTH, E = 64, 32, 4


def matrices(*lead, codes=("uint4", "e2m1", "int8")):
    sizes = ((WIDTH, H), (WIDTH, H), (H, WIDTH))
    return [random_matrix(code, *lead, *size) for code, size in zip(codes, sizes, strict=True)]


def small_layer(dtype=torch.bfloat16, **options):
    return MoE(cases.randn(E, H, dtype=dtype), *matrices(E), 2, **options)


def value_of(code, byte):
    if code == "e4m3":
        exponent, fraction = byte >> 3 & 15, (byte & 7) / 8
        magnitude = (1 + fraction) * 2.0 ** (exponent - 7) if exponent else fraction * 2.0**-6
        return math.nan if byte & 127 == 127 else magnitude * (-1) ** (byte >> 7)
    if code == "e2m1":
        return (0, 0.5, 1, 1.5, 2, 3, 4, 6)[byte & 7] * (-1) ** (byte >> 3)
    return byte - 256 * (code == "int8" and byte > 127)


@given(st.sampled_from(sorted(BITS)), *[st.integers(1, 13)] * 6)
def test_dequantize_follows_its_formula_on_any_blocks(code, n, k, rows, cols, outer_rows, outer_cols):
    def grid(rows, cols, dtype=torch.float16):
        return Grid((torch.rand(2, -(-n // rows), -(-k // cols)) * 9).to(dtype), rows, cols)

    codes = torch.randint(1 << BITS[code], (2, n, k), dtype=torch.uint8)
    grids = [grid(rows, cols), grid(rows, cols, torch.uint8), grid(rows, cols, torch.int8)]
    grids += [grid(outer_rows, outer_cols), grid(outer_rows, outer_cols)]
    table = tuple(torch.randn(1 << BITS[code]).tolist()) if code.startswith("lut") else ()
    expected = np.zeros(codes.shape)
    for e, i, j in np.ndindex(*codes.shape):
        scale, zero, low, outer, outer_low = (float(g.values[e, i // g.rows, j // g.cols]) for g in grids)
        value = table[codes[e, i, j]] if table else value_of(code, int(codes[e, i, j]))
        expected[e, i, j] = (value - zero) * outer * scale - outer_low * low
    np.testing.assert_allclose(
        Quantized(code, codes, *grids, table).dequantize(), expected, rtol=1e-5, atol=1e-4
    )


def test_every_finite_fp8_code_has_its_value():
    codes = [byte for byte in range(256) if byte & 127 != 127]
    matrix = Quantized("e4m3", torch.tensor([codes], dtype=torch.uint8), Grid(torch.ones(1, 1), 1, 256))
    assert matrix.dequantize()[0].tolist() == [value_of("e4m3", byte) for byte in codes]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: {"code": "nf4"}, "code must be one of"),
        (lambda q: {"codes": q.codes.int()}, "codes must be viewed as torch.uint8"),
        (lambda q: {"scales": q.scales.values}, "scales must be a Grid"),
        (lambda q: {"scales": Grid(q.scales.values.mT, 1, 32)}, r"scales must be \[4, 32, 2\].*1x32 block"),
        (lambda q: {"scales": Grid(q.scales.values.double(), 1, 32)}, "the dtype of scales"),
        (lambda q: {"scales": Grid(q.scales.values, 0, 32)}, "rows must be a positive integer"),
        (lambda q: {"zeros": q.scales}, "the dtype of zeros"),
        (lambda q: {"zeros": -1}, "zeros must be a Grid, or an integer"),
        (lambda q: {"mins": Grid(torch.ones(E, WIDTH, 1), 1, H)}, "mins must have the blocks of scales"),
        (lambda q: {"outer_mins": q.scales}, "without mins"),
    ],
)
def test_a_malformed_matrix_is_refused(change, message):
    matrix = random_matrix("uint4", E, WIDTH, H)
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(matrix, **change(matrix))


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_mixed_formats_with_every_option_match_the_oracle(dtype):
    router, options = cases.randn(E, H, dtype=dtype), cases.every_option(H, WIDTH, E, dtype)
    gate, _, down = matrices(E)
    up, shared = cases.randn(E, WIDTH, H, dtype=dtype), matrices(codes=("e4m3", "int8", "uint4"))
    x = torch.randn(9, H).to(dtype)
    y = MoE(router, gate, up, pack(down), 2, **options | {"shared": Shared(*shared)})(x)
    options["shared"] = Shared(*(matrix.dequantize() for matrix in shared))
    cases.assert_close(
        y, oracle.layer(x, router, gate.dequantize(), up, down.dequantize(), 2, **options)["y"]
    )


def test_the_module_describes_itself_and_gives_its_matrices_back():
    given = matrices(E)
    layer = MoE(cases.randn(E, H), *given, 2, quantize_activations=True)
    assert layer.spec.shape.format == "int8-a8"
    assert "format=int8-a8" in repr(layer)
    assert layer.num_parameters == E * H + 3 * E * H * WIDTH
    assert layer.nbytes == 4 * E * H + sum(pack(matrix).nbytes for matrix in given)
    for name, matrix in zip(("gate", "up", "down"), given, strict=True):
        assert torch.equal(unpack(layer.matrices[name]).dequantize(), matrix.dequantize())
    assert Options.from_json(layer.options.to_json()) == layer.options


def test_a_change_of_dtype_leaves_the_planes_alone():
    layer = MoE(None, *matrices(E), 2)
    before = copy.deepcopy(layer.tensors)
    assert layer.dtype == torch.bfloat16
    assert layer.half().dtype == layer.spec.dtype == torch.float16
    assert layer.type(torch.float32).dtype == torch.float32
    torch.testing.assert_close(layer.tensors, before, rtol=0, atol=0)
    assert layer.to("meta").matrices["up"].planes["scales"].is_meta
    assert layer.dtype == torch.float32


def test_dtype_may_differ_from_an_fp32_router():
    layer = MoE(cases.randn(E, H), *matrices(E), 2, dtype=torch.float16)
    assert layer.example_calls(3)[0][1]["x"].dtype == torch.float16
    with pytest.raises(ValueError, match=r"router must be torch\.float16 or"):
        MoE(cases.randn(E, H).bfloat16(), *matrices(E), 2, dtype=torch.float16)


def test_the_state_dict_rebuilds_the_layer():
    layer, other, x = small_layer(), small_layer(), torch.randn(5, H).bfloat16()
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))
    assert torch.equal(MoE.from_tensors(layer.options, layer.state_dict())(x), layer(x))


def test_a_state_dict_of_another_format_is_refused_and_changes_nothing(tmp_path):
    floats = MoE(*cases.weights(H, WIDTH, E), 2)
    layers = [floats, fused_moe.quantize(floats, "int8"), fused_moe.quantize(floats, "fp8-channel")]
    for source, target in itertools.permutations(layers, 2):
        torch.save(source.state_dict(), tmp_path / "state")
        before = copy.deepcopy(target)
        with pytest.raises(ValueError, match="not quantised as the layer's are"):
            target.load_state_dict(torch.load(tmp_path / "state", weights_only=True), strict=False)
        torch.testing.assert_close(target.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_warmup_plans_a_quantised_call_for_every_bucket(monkeypatch):
    specs = []
    monkeypatch.setattr(plans, "make", lambda call: specs.append(call.describe()))
    fused_moe.warmup(layer := MoE(cases.randn(E, H), *matrices(E), 2, dtype=torch.float16))
    assert specs == [layer.spec] * (len(BUCKETS) + 1)  # and for a call of several chunks


def test_it_compiles_without_a_graph_break():
    layer, x = small_layer(), torch.randn(5, H).bfloat16()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))
    tensors = {"x": x, **layer.tensors}
    arguments = (list(tensors.values()), " ".join(tensors), layer.options.to_json(), "y ids")
    torch.library.opcheck(torch.ops.fused_moe.layer, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("up", lambda t: t[:, :-1], "up must be"),
        ("up", lambda t: t[0], "up must be"),
        ("up", lambda t: t.bfloat16(), "up must be"),
        ("gate_zeros", lambda t: None, "gate_zeros is missing"),
        ("down_scales", lambda t: t[:-1], "down_scales must be"),
        ("down_scales", lambda t: t.long(), "down_scales must be"),
        ("down_scales", lambda t: t.to("meta"), "down_scales is on meta"),
        ("down_mins", lambda t: torch.zeros(1), "down_mins was given"),
        ("gate", lambda t: None, "gate has a format"),
        ("x", lambda t: t[:, :32], "where x sets H = 32"),
    ],
)
def test_a_wrong_plane_is_named(name, change, message):
    layer = small_layer()
    tensors = {"x": torch.randn(2, H).bfloat16(), **layer.tensors}
    with pytest.raises(ValueError, match=message):
        run(layer.options, tensors | {name: change(tensors.get(name))})


def test_misuse_is_refused_at_construction():
    router, (gate, up, down) = cases.randn(E, H), matrices(E)
    with pytest.raises(ValueError, match="router cannot be quantised"):
        MoE(random_matrix("int8", E, H), gate, up, down, 2)
    with pytest.raises(ValueError, match="gate: uint4 codes have 4 bits"):
        MoE(router, dataclasses.replace(gate, codes=gate.codes + 1), up, down, 2)
    with pytest.raises(ValueError, match=r"down must be \[E, H, I\]"):
        MoE(router, gate, up, up, 2)
    with pytest.raises(ValueError, match="quantize_activations needs FP8 or INT8 experts"):
        MoE(router, gate, up, random_matrix("uint4", E, H, WIDTH), 2, quantize_activations=True)

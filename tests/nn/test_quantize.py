"""`quantize`, `dequantize`, and quantised layers in files."""

import copy
import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

from fused_moe import Grid, MoE, Quantized, dequantize, load, quantize, save
from fused_moe.formats import bitstream
from fused_moe.formats.packed import stack, unpack
from fused_moe.formats.plain import BITS
from fused_moe.formats.rounding import FORMATS, TYPICAL, outline
from tests.support import cases
from tests.support.random_matrices import random_matrix

# The relative error on normal weights is a little below these, and the bits a weight at most these.
EXPECTED = {
    "fp8": (0.028, 8.2),
    "fp8-channel": (0.028, 8.3),
    "int8": (0.008, 8.3),
    "uint8": (0.007, 8.6),
    "int6": (0.025, 6.6),
    "int5": (0.05, 5.6),
    "int4": (0.098, 4.6),
    "int3": (0.2, 3.6),
    "int2": (0.39, 2.6),
    "mxfp4": (0.115, 4.6),
    "nf4": (0.095, 4.8),
    "nf3": (0.21, 3.8),
}
every_format = pytest.mark.parametrize("format", FORMATS)


def layer_of(hidden=96, width=40, experts=4, dtype=torch.bfloat16):
    options = cases.every_option(hidden, width, experts, dtype)
    return MoE(*cases.weights(hidden, width, experts, dtype), 2, **options)


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_same(actual, expected):
    assert (actual.options, actual.dtype) == (expected.options, expected.dtype)
    torch.testing.assert_close(actual.tensors, expected.tensors, rtol=0, atol=0)


@every_format
def test_each_format_has_its_error_and_size_in_memory_and_on_disk(format, tmp_path):
    layer = MoE(None, *cases.weights(256, 256, 2, torch.bfloat16)[1:], 1)
    quantized, (most, bits) = quantize(layer, format), EXPECTED[format]
    for name, matrix in quantized.matrices.items():
        assert most / 2 < error(unpack(matrix).dequantize(), layer.tensors[name]) < most
    save(quantized, tmp_path / "layer")
    assert quantized.num_parameters == layer.num_parameters
    assert 8 * max(quantized.nbytes, (tmp_path / "layer").stat().st_size) < bits * layer.num_parameters


@every_format
@given(
    st.integers(1, 140), st.integers(1, 140), st.sampled_from(cases.DTYPES), st.sampled_from([1e-3, 1, 1e3])
)
def test_any_size_and_magnitude_rounds_closely_and_leaves_the_weights_alone(format, n, k, dtype, scale):
    matrix = (torch.randn(k, n) * scale).to(dtype).T
    matrix[1:, ::3] = 0
    before = matrix.clone()
    weights = FORMATS[format](matrix, True).dequantize()
    assert torch.equal(matrix, before)
    assert error(weights, matrix) < 2.5 * EXPECTED[format][0]
    assert not weights[1:, ::3].any()


@every_format
def test_zeros_stay_zeros(format):
    assert not FORMATS[format](torch.zeros(3, 70), True).dequantize().any()


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_the_search_never_harms_a_row_and_helps_on_the_whole(format):
    matrix = torch.randn(64, 256)
    plain, searched = (
        (FORMATS[format](matrix, on).dequantize() - matrix).norm(dim=1) for on in (False, True)
    )
    assert (searched <= plain * 1.00001).all()
    assert searched.norm() < 0.99 * plain.norm()


def test_mxfp4_takes_the_nearest_value():
    matrix, values = torch.randn(32, 64), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    rounded = FORMATS["mxfp4"](matrix, True)
    choices = rounded.scales.spread(32, 64)[..., None] * torch.cat((values, -values))
    assert torch.equal((rounded.dequantize() - matrix).abs(), (choices - matrix[..., None]).abs().amin(-1))


@every_format
def test_a_quantised_layer_computes_its_dequantised_self(format):
    layer, x = layer_of(dtype=torch.float32), torch.randn(7, 96)
    quantized = quantize(layer, format)
    assert len(quantized.options.formats) == 6
    assert (
        error(quantized(x), dequantize(quantized)(x))
        < 1e-5
        < error(quantized(x), layer(x))
        < max(0.1, EXPECTED[format][0])
    )
    assert quantize(copy.deepcopy(layer).to("meta"), format).options == quantized.options


def test_the_original_is_independent_of_the_result():
    layer = layer_of()
    before = copy.deepcopy(layer)
    for tensor in quantize(layer, "int8").half().tensors.values():
        tensor.zero_()
    assert_same(layer, before)


def test_each_code_has_a_typical_format():
    assert {code: outline((1, 1), format).format.code for code, format in TYPICAL.items()} == {
        code: code for code in BITS
    }


def test_bad_requests_are_refused():
    layer = layer_of()
    with pytest.raises(ValueError, match=r"format must be one of 'fp8'.*got 'int1'"):
        quantize(layer, "int1")
    with pytest.raises(ValueError, match="needs FP8 or INT8 experts; got int4"):
        quantize(layer, "int4", quantize_activations=True)
    with pytest.raises(ValueError, match="quantised already"):
        quantize(quantize(layer, "fp8"), "int4")
    with pytest.raises(ValueError, match="got Linear"):
        quantize(torch.nn.Linear(2, 2), "int4")
    for value in (math.nan, math.inf, -math.inf):
        layer.down[2, 5, 7] = value
        with pytest.raises(ValueError, match=r"down\[2\] holds NaN or infinity"):
            quantize(layer, "fp8")


@given(st.sampled_from([4, 5, 6, 8]), st.integers(1, 40))
def test_codes_are_a_little_endian_stream(bits, count):
    codes = torch.randint(1 << bits, (3, count), dtype=torch.uint8)
    stream = bitstream.squeeze(codes, bits)
    fields = np.unpackbits(stream.numpy(), axis=1, bitorder="little")[:, : count * bits].reshape(
        3, count, bits
    )
    assert (fields @ (1 << np.arange(bits))).tolist() == codes.tolist()
    assert torch.equal(bitstream.widen(stream, bits, count), codes)


@every_format
def test_a_saved_layer_loads_back_exactly(format, tmp_path):
    layer = quantize(layer_of(), format, quantize_activations=format == "fp8")
    save(layer, tmp_path / "layer")
    assert_same(load(tmp_path / "layer"), layer)
    assert load(tmp_path / "layer", dtype=torch.float16).spec.dtype == torch.float16


@pytest.mark.parametrize("experts", [1, 3])
def test_two_level_scales_and_mixed_matrices_load_back_exactly(experts, tmp_path):
    def grid(cols, dtype):
        return Grid((torch.rand(experts, 32, 64 // cols) * 60).to(dtype), 1, cols)

    inner, outer = (
        [grid(cols, dtype) for _ in range(2)] for cols, dtype in ((32, torch.int8), (64, torch.half))
    )
    gate = Quantized("uint5", random_matrix("uint5", experts, 32, 64).codes, inner[0], 0, inner[1], *outer)
    down = dataclasses.replace(random_matrix("uint6", experts, 64, 32), zeros=32)
    for up in (cases.randn(experts, 32, 64).half(), gate):
        layer = MoE(cases.randn(experts, 64), gate, up, down, 1, dtype=torch.float16)
        save(layer, tmp_path / "layer")
        assert_same(load(tmp_path / "layer"), layer)


def test_scales_that_experts_share_are_stored_once(tmp_path):
    scales = [Grid(torch.rand(64, 64).half(), 1, 1) for _ in range(2)]
    pieces = (Quantized("uint4", random_matrix("uint4", 64, 64).codes, scales[e // 4], 8) for e in range(7))
    up = stack(pieces, 7, "cpu", (4, 1))
    save(layer := MoE(None, None, up, up, 1), tmp_path / "layer")
    assert_same(load(tmp_path / "layer"), layer)
    assert (tmp_path / "layer").stat().st_size < layer.nbytes


def write_version_2(path, columns=2, **changes):
    """By hand, so that it stays as users have it: up is [[-2.5, 1]] and down is [[6], [-1]]."""
    tensors = {
        "up": torch.tensor([[[0xA3, 0, 0, 0]]], dtype=torch.uint8),
        "up_scales": torch.tensor([[[0.5]]], dtype=torch.float16),
        "down": torch.tensor([[[5, 0, 0, 0], [10, 0, 0, 0]]], dtype=torch.uint8),
        "down_scales": torch.tensor([[[128], [127]]], dtype=torch.uint8),
        "router": torch.ones(1, 2),
    }
    quantized = {
        "up": {"code": "uint4", "columns": columns, "zero": 8, "blocks": {"scales": [1, 32]}},
        "down": {"code": "e2m1", "columns": 1, "zero": 0, "blocks": {"scales": [1, 32]}},
    }
    metadata = {
        "fused_moe_version": "2",
        "fused_moe_options": '{"top_k":1,"groups":null,"activation":{"function":"relu"}}',
        "fused_moe_dtype": "torch.float32",
        "fused_moe_quantized": json.dumps(
            {name: entry | {"sharing": [1, 1]} for name, entry in quantized.items()}
        ),
    }
    save_file(
        {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}, path, metadata
    )
    return path


def test_version_2_opens(tmp_path):
    assert load(write_version_2(tmp_path / "layer"))(torch.tensor([-2.0, 1.0])).tolist() == [36, -6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up_scales": torch.ones(1, 1, 2)}, r"up: scales must be \[1, 1, 1\]"),
        ({"up_scales": torch.ones(2, 1, 1)}, r"up_scales must start with \[1\]"),
        ({"columns": 9}, "up: 9 codes of 4 bits take 8 bytes"),
        ({"down_scales": None}, "down_scales"),
        ({"down_mins": torch.ones(1)}, "down_mins was given"),
    ],
)
def test_a_damaged_file_names_the_tensor(changes, message, tmp_path):
    with pytest.raises(ValueError, match=f"does not hold a valid layer: .*{message}"):
        load(write_version_2(tmp_path / "layer", **changes))


def test_a_layer_of_floats_is_still_version_1(tmp_path):
    save(layer_of(), tmp_path / "layer")
    metadata = safe_open(tmp_path / "layer", "pt").metadata()
    assert metadata["fused_moe_version"] == "1"
    assert not {"formats", "quantize_activations"} & json.loads(metadata["fused_moe_options"]).keys()

"""The device order of quantised matrices: lossless, small, and as the tensor cores hold them."""

from dataclasses import replace

import pytest
import torch

from fused_moe.formats.packed import format_of, pack, planes_of, stack, unpack
from fused_moe.formats.plain import BITS, Grid, Quantized
from tests.support import schemes
from tests.support.schemes import SCHEMES


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def assert_same(actual, expected):
    assert format_of(actual) == format_of(expected)
    assert torch.equal(actual.codes, expected.codes)
    assert expected.order is None or torch.equal(actual.order, expected.order)
    assert actual.widths == expected.widths
    for name, grid in expected.grids.items():
        assert torch.equal(bits(actual.grids[name].values), bits(grid.values)), name


def arbitrary(scheme, *shape):
    """Every grid holds random bytes, NaN included."""
    matrices = schemes.random(scheme, *shape)
    for grid in matrices.grids.values():
        grid.values.view(torch.uint8).random_(256)
    return matrices


@pytest.mark.parametrize("shape", [(1, 1), (17, 32), (3, 40, 352), (2, 3, 130, 700)], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_unpack_undoes_pack(scheme, shape):
    matrices = arbitrary(scheme, *shape)
    packed = pack(matrices)
    assert packed.shape == shape
    found = {name: (plane.shape, plane.dtype) for name, plane in packed.planes.items()}
    assert found == planes_of(packed.format, shape[:-2])
    assert not any(plane.is_floating_point() for plane in packed.planes.values())
    assert_same(unpack(packed), matrices)


@pytest.mark.parametrize("scheme", ["fp8 block", "int4 32", "mxfp4", "Q6_K"])
def test_experts_can_be_stacked_and_taken(scheme):
    matrices = arbitrary(scheme, 4, 24, 320)
    packed = stack((matrices.map(lambda tensor, e=e: tensor[e]) for e in range(4)), 4, "cpu")
    for index in (slice(None), 2, slice(1, 4, 2), torch.tensor([3, 3, 0])):
        assert_same(unpack(packed[index]), matrices.map(lambda tensor, index=index: tensor[index]))


def test_each_expert_holds_only_its_own_width():
    matrices = schemes.random("2 to 5 bits", 4, 32, 128)
    packed = pack(matrices)
    assert 8 * (packed.planes["codes"].nbytes + packed.planes["high"].nbytes) == (4 + 5 + 3 + 2) * 32 * 128
    restacked = stack((unpack(packed[expert]) for expert in range(4)), 4, "cpu")
    assert restacked.format == packed.format
    assert all(torch.equal(plane, restacked.planes[name]) for name, plane in packed.planes.items())
    for index in (3, slice(1, 4, 2), torch.tensor([3, 3, 0])):
        assert torch.equal(unpack(packed[index]).dequantize(), matrices.dequantize()[index])


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("2 to 4 bits", {"widths": (2, 4)}, "codes of width 2 have 2 bits"),
        ("2 to 4 bits", {"widths": (4,)}, "one for each of 2 matrices"),
        ("2 to 4 bits", {"widths": (4, 5)}, "each width of uint4"),
        ("nf4", {"table": (1.0,) * 15}, "16 numbers"),
        ("nf4", {"table": (1e4,) * 16}, "largest magnitude"),
        ("act-order", {"order": torch.zeros(2, 64).int()}, "each of the 64 columns once"),
        ("act-order", {"order": torch.arange(64).int()}, r"order must be int32 \[2, 64\]"),
    ],
)
def test_wrong_widths_tables_and_orders_are_refused(scheme, change, message):
    with pytest.raises(ValueError, match=message):
        pack(replace(schemes.random(scheme, 2, 16, 64), **change))


# Bits for each weight in the file, where they are fewer than those of the codes and the grids.
FILE_BITS = {"Q4_K": 4.5, "Q5_K": 5.5}


@pytest.mark.parametrize("size", [(2880, 2880), (1408, 2048), (2048, 704), (1024, 512)], ids=str)
@pytest.mark.parametrize(
    "scheme", [name for name in SCHEMES if name != "int4 3x8" and not schemes.widths(name, 1)]
)
def test_planes_are_within_a_tenth_of_the_file(scheme, size):
    matrices = schemes.random(scheme, 16, size[1])
    format = replace(format_of(matrices), n=size[0])
    if SCHEMES[scheme][1][0] > 1:
        format = replace(format, rows=min(SCHEMES[scheme][1][0], size[0]))
    in_file = size[0] * size[1] * format.bits + sum(
        grid.size[0] * grid.size[1] * (format.bits if name == "zeros" else 8 * grid.dtype.itemsize)
        for name, grid in format.layouts().items()
    )
    in_file = FILE_BITS.get(scheme, 0) * size[0] * size[1] or in_file
    planes = planes_of(format, ()).values()
    assert sum(8 * rows * columns * dtype.itemsize for (rows, columns), dtype in planes) <= 1.1 * in_file


def test_fp8_planes_are_views_of_the_callers_tensors():
    both = schemes.random("fp8 block", 2, 512, 256)
    codes, scales = both.codes[:, 256:], both.scales.values[:, 2:]
    packed = pack(Quantized("e4m3", codes, Grid(scales, 128, 128)))
    found = {name: (plane.data_ptr(), plane.stride()) for name, plane in packed.planes.items()}
    assert found == {
        "codes": (codes.data_ptr(), codes.stride()),
        "scales": (scales.data_ptr(), scales.stride()),
    }


def test_a_lane_finds_its_wgmma_fragment_in_its_own_words():
    """The register fragment of A in PTX's m64nNk16: a0 to a7."""
    matrices = schemes.random("Q4_0", 16, 64)
    words = pack(matrices).planes["codes"].view(32, 4)
    for lane in range(32):
        for step in range(4):
            for a in range(8):
                row, column = lane // 4 + 8 * (a // 2 % 2), 16 * step + 2 * (lane % 4) + a % 2 + 8 * (a // 4)
                assert words[lane, step] >> 16 * (a % 2) + 4 * (a // 2) & 15 == matrices.codes[row, column]


def test_what_the_kernel_cannot_run_is_refused():
    q4, k4 = schemes.random("Q4_0", 16, 64), schemes.random("Q4_K", 16, 512)
    refused = {
        "uint4 codes have 4 bits; got 16": replace(q4, codes=torch.full_like(q4.codes, 1 << BITS["uint4"])),
        "e2m1 codes cannot have zero points": replace(q4, code="e2m1"),
        "must have the same blocks": replace(k4, outer_mins=Grid(torch.ones(16, 1), 1, 512)),
    }
    for message, matrices in refused.items():
        with pytest.raises(ValueError, match=message):
            pack(matrices)
    for field in ("n", "cols", "code", "scales", "zero"):
        with pytest.raises(ValueError, match=field):
            replace(format_of(q4), **{field: -1})


def test_a_stack_needs_its_count_of_one_format():
    q4, q5 = schemes.random("Q4_0", 16, 64), schemes.random("Q5_0", 16, 64)
    for pieces, message in (
        ([q4], "got 1"),
        ([q4] * 3, "got more"),
        ([], "got 0"),
        ([q4, q5], "expert 1 is"),
    ):
        with pytest.raises(ValueError, match=message):
            stack(pieces, 2, "cpu")

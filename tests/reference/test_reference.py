"""What only the torch fallback does: its forms of the product, its batches and its fp16 rescue."""

import math
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import pytest
import torch
from torch.profiler import profile

import fused_moe
from fused_moe.core.views import join
from fused_moe.formats.packed import pack, stack
from fused_moe.reference import experts, products, quantized, routing, workspace
from fused_moe.reference import layer as reference
from fused_moe.reference.products import grouped_linear, paired_linear
from tests.support import oracle, schemes

LAYOUTS = {
    "halves": lambda both: both.chunk(2, dim=1),
    "up first": lambda both: both.chunk(2, dim=1)[::-1],
    "interleaved": lambda both: (both[:, 0::2], both[:, 1::2]),
    "interleaved, up first": lambda both: (both[:, 1::2], both[:, 0::2]),
}


@pytest.fixture(autouse=True)
def _on_the_fallback():
    with fused_moe.backend("torch"):
        yield


@pytest.fixture(params=[False, True], ids=["no 16-bit instructions", "16-bit instructions"])
def instructions(request, monkeypatch):
    monkeypatch.setattr(products, "_has_instructions", lambda _: request.param)


def stored(*size, dtype=torch.float32, transposed=False):
    values = (torch.randn(size) / size[-1] ** 0.5).to(dtype)
    return values.mT.contiguous().mT if transposed else values


def copies(layer, x):
    """The number of elements in each copy or conversion of a call."""
    with profile(record_shapes=True) as trace:
        layer(x)
    return [torch.Size(each.input_shapes[0]).numel() for each in trace.events() if each.name == "aten::copy_"]


def error_of(matrices, weights, rows, counts):
    """The worst expert's RMS error against float64, relative to the RMS of all the products."""
    runs = zip(counts, rows.double().split(list(counts.values())), strict=True)
    expected = torch.cat([run @ weights[expert].double().T for expert, run in runs])
    actual = grouped_linear(rows, matrices, counts)
    ends = torch.tensor(list(counts.values())).cumsum(0)[:-1]
    scale = expected.square().mean().sqrt()
    return (
        torch.stack([miss.square().mean() for miss in (actual - expected).tensor_split(ends)]).max().sqrt()
        / scale
    )


@pytest.mark.parametrize("sizes", [(1, 3, 7, 40, 1), (1, 2, 1, 1, 1), (2, 1, 6, 3, 2)], ids=str)
@pytest.mark.parametrize("layout", ["dense", "cut", "transposed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_form_of_the_product(dtype, layout, sizes, instructions, monkeypatch):
    monkeypatch.setattr(workspace, "BAND_WEIGHTS", 1000)  # several bands, and a partial one
    hidden, counts = 201, dict(zip((0, 1, 8, 4, 3), sizes, strict=True))
    matrices = stored(9, 98, hidden + 1, dtype=dtype, transposed=layout == "transposed")[:, 1:-1, 1:]
    matrices = matrices.contiguous() if layout == "dense" else matrices
    rows = torch.randn(hidden, sum(counts.values())).to(dtype).T
    assert error_of(matrices, matrices, rows, counts) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("size", [(32, 256), (150, 328), (1, 8)], ids=str)
@pytest.mark.parametrize("scheme", schemes.SCHEMES)
def test_quantised_products_have_the_accuracy_of_fp32(scheme, size, monkeypatch):
    monkeypatch.setattr(workspace, "BAND_WEIGHTS", 48 * 328)
    monkeypatch.setattr(quantized, "_SUMS_AT_ONCE", 2000)
    plain, counts = schemes.random(scheme, 8, *size), {0: 1, 1: 3, 2: 1, 4: 200, 5: 3, 7: 1}
    packed = pack(plain)
    before = {name: plane.clone() for name, plane in packed.planes.items()}
    rows = torch.rand(sum(counts.values()), size[1])  # of one sign, so that an uncentred offset would cancel
    assert error_of(packed, plain.dequantize(), rows, counts) < 1e-6
    assert all(torch.equal(packed.planes[name], plane) for name, plane in before.items())


@pytest.mark.parametrize("scheme", ["fp8 block", "int4 128", "mxfp4", "Q6_K", "nf4", "int3 128"])
def test_planes_may_have_any_strides(scheme):
    plain = schemes.random(scheme, 2, 32, 256)
    packed = pack(plain)
    packed.planes.update({name: plane.mT.contiguous().mT for name, plane in packed.planes.items()})
    assert error_of(packed, plain.dequantize(), torch.randn(3, 256), {0: 1, 1: 2}) < 1e-6


@pytest.mark.parametrize(
    ("gate", "up"), [("Q4_K", "Q4_K"), ("act-order", "act-order"), ("nf4", "nf4"), ("int4 128", "Q6_K")]
)
def test_gate_and_up_keep_their_own_weights(gate, up, monkeypatch):
    monkeypatch.setattr(quantized, "_SUMS_AT_ONCE", 1100)  # a few experts at a time
    plains, counts = [schemes.random(scheme, 6, 32, 256) for scheme in (gate, up)], [1, 50, 2, 1, 1, 1]
    rows = torch.randn(sum(counts), 256)
    products = paired_linear(rows, *map(pack, plains), dict(enumerate(counts)))
    for plain, product in zip(plains, products, strict=True):
        weights = plain.dequantize().double().repeat_interleave(torch.tensor(counts), 0)
        assert oracle.error(product, torch.einsum("rnk,rk->rn", weights, rows.double()).numpy()) < 1e-5


@pytest.mark.parametrize("tokens", [3, 100])
def test_ties_go_to_the_lower_expert_and_nan_comes_last(tokens):
    values = torch.tensor([math.nan, -math.nan, -math.inf, -2.0, -1.0, -0.0, 0.0, 1e-40, 3.0, math.inf])
    # Each token draws from the first few values, so that even the worst are among some token's best.
    logits = torch.stack([values[torch.randint(token % 10 + 1, (64,))] for token in range(tokens)])
    order = [
        sorted(range(64), key=lambda at: (1, 0) if math.isnan(row[at]) else (0, -row[at]))
        for row in logits.tolist()
    ]
    assert routing._top(logits, 8).tolist() == [row[:8] for row in order]


def test_experts_that_share_their_scales():
    plain = schemes.random("Q4_K", 2, 16, 256).map(lambda tensor: tensor.repeat_interleave(2, 0))
    plain.codes.random_(16)
    packed = stack((plain.map(itemgetter(expert)) for expert in range(4)), 4, "cpu", (2, 2))
    assert error_of(packed, plain.dequantize(), torch.randn(3, 256), {0: 1, 1: 1, 3: 1}) < 1e-6


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_an_fp8_nan_reaches_only_its_own_output(nan):
    plain = schemes.random("fp8 block", 1, 8, 256)
    x, expected = torch.randn(1, 256), plain.dequantize()[0]
    plain.codes[0, 0, 200] = nan
    y = grouped_linear(x, pack(plain), {0: 1})[0]
    assert y[0].isnan()
    torch.testing.assert_close(y[1:], expected[1:] @ x[0])


def test_lowered_matmul_precision_leaves_quantised_products_exact():
    plain, before = schemes.random("int4 128", 1, 256, 256), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        assert error_of(pack(plain), plain.dequantize(), torch.randn(8, 256), {0: 8}) < 1e-6
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("format", [None, "fp8", "int4", "nf4"])
def test_a_token_alone_gets_the_same_bits(format, instructions):
    sizes = ((4, 128), (4, 64, 128), (4, 64, 128), (4, 128, 64))
    layer = fused_moe.MoE(*(stored(*size, dtype=torch.bfloat16) for size in sizes), 2, batch_invariant=True)
    layer = fused_moe.quantize(layer, format) if format else layer
    x = torch.randn(24, 128).bfloat16()
    assert torch.equal(layer(x), torch.cat([layer(token) for token in x.split(1)]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gate_and_up_are_joined(layout, transposed):
    gate, up = LAYOUTS[layout](stored(4, 12, 5, transposed=transposed)[1:])
    both, gate_rows, up_rows = join(gate, up)
    assert torch.equal(both[:, gate_rows], gate) and torch.equal(both[:, up_rows], up)


def test_unrelated_matrices_are_not_joined():
    both = stored(3, 12, 5)
    assert join(both[:, :6], both.clone()[:, 6:]) is None
    assert join(both[:, :4], both[:, 8:]) is None
    assert join(both, both) is None


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_expert_is_copied_whole(layout, transposed, tokens, instructions, monkeypatch):
    monkeypatch.setattr(workspace, "BAND_WEIGHTS", 32 * 128)
    gate, up = LAYOUTS[layout](stored(4, 256, 128, dtype=torch.bfloat16, transposed=transposed))
    down = stored(4, 128, 128, dtype=torch.bfloat16, transposed=transposed)
    layer = fused_moe.MoE(stored(4, 128), gate, up, down, 1)
    x = torch.randn(tokens, 128).bfloat16()
    assert max(copies(layer, x)) < 128 * 128


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_only_the_chosen_experts_are_decoded(format):
    sizes = ((32, 128), (32, 128, 128), (32, 128, 128), (32, 128, 128))
    layer = fused_moe.quantize(fused_moe.MoE(*(stored(*size) for size in sizes), 2), format)
    chosen = 2 * 3 * 128 * 128
    assert chosen <= sum(copies(layer, torch.randn(1, 128))) < 2 * chosen


@pytest.mark.parametrize(("batch_rows", "chunk_tokens"), [(1, 40), (7, 11), (256, 1)])
def test_batches_and_chunks_change_nothing(monkeypatch, batch_rows, chunk_tokens):
    monkeypatch.setattr(experts, "_BATCH_ROWS", batch_rows)
    monkeypatch.setattr(reference, "_CHUNK_BYTES", 8 * (16 + 8 + 6) * chunk_tokens)
    arguments = (stored(6, 16), stored(4, 8, 16), stored(4, 8, 16), stored(4, 16, 8), 3)
    biases = fused_moe.Biases(gate=stored(4, 8), up=stored(4, 8), down=stored(4, 16))
    options = {"biases": biases, "expert_map": torch.tensor([3, -1, 0, 2, -1, 1])}
    x, valid = torch.randn(40, 16), torch.tensor(30)
    y = fused_moe.MoE(*arguments, **options)(x, valid=valid)
    assert oracle.error(y, oracle.layer(x, *arguments, **options, valid=valid)["y"]) < 1e-5


@pytest.mark.parametrize("ids", [[2, 0, 1], [2, 0, 2], [3, -1, 0]], ids=["distinct", "repeated", "masked"])
def test_one_token(ids):
    arguments = (None, stored(4, 8, 16), stored(4, 8, 16), stored(4, 16, 8), 3)
    biases = fused_moe.Biases(gate=stored(4, 8), up=stored(4, 8), down=stored(4, 16))
    x, routes = torch.randn(1, 16), {"ids": torch.tensor([ids]), "weights": torch.rand(1, 3)}
    y = fused_moe.MoE(*arguments, biases=biases)(x, **routes)
    assert oracle.error(y, oracle.layer(x, *arguments, biases=biases, **routes)["y"]) < 1e-5


def test_threads_do_not_share_a_workspace():
    layer = fused_moe.MoE(stored(4, 256), stored(4, 256, 256), stored(4, 256, 256), stored(4, 256, 256), 2)
    layer, tokens = fused_moe.quantize(layer, "fp8"), torch.randn(64, 1, 256)
    with ThreadPoolExecutor(4) as pool:
        together = torch.cat(list(pool.map(layer, tokens)))
    torch.testing.assert_close(together, torch.cat([layer(x) for x in tokens]))


@pytest.mark.parametrize(
    ("gate", "up", "down"),
    [(2**-14, 2048, 1), (16, 16, 2**-10), (1, 1, 64)],
    ids=["up", "activation", "down"],
)
def test_fp16_overflow_on_the_way_to_a_result_that_fits(gate, up, down, instructions):
    sizes = ((gate, (2, 8, 64)), (up, (2, 8, 64)), (down, (2, 64, 8)))
    matrices = [torch.full(size, value, dtype=torch.float16) for value, size in sizes]
    x = torch.tensor([[1.0], [0.125], [torch.nan]], dtype=torch.float16).repeat(1, 64)
    routes = {"ids": torch.tensor([[1], [1], [1]]), "weights": torch.full((3, 1), 0.01)}
    y = fused_moe.MoE(None, *matrices, 1)(x, **routes)
    assert oracle.error(y[:2], oracle.layer(x, None, *matrices, 1, **routes)["y"][:2]) < 2e-3
    assert y[2].isnan().all()


def test_weights_that_require_gradients():
    matrices = [torch.nn.Parameter(stored(*size)) for size in ((4, 16), (4, 8, 16), (4, 8, 16), (4, 16, 8))]
    x = torch.randn(9, 16, requires_grad=True)
    assert oracle.error(fused_moe.MoE(*matrices, 2)(x), oracle.layer(x, *matrices, 2)["y"]) < 1e-5

"""Kinds of input that have broken MoE kernels, each with its right result."""

import math

import pytest
import torch

import fused_moe
from fused_moe import Activation
from fused_moe.runtime import registry
from tests.support import cases, oracle
from tests.support.cases import check, weights

ops = torch.ops.fused_moe
both_schedules = pytest.mark.parametrize("tokens", [4, 20])


@both_schedules
def test_offsets_past_32_bits(backend, tokens):
    router, *small = weights(experts=3, dtype=torch.bfloat16)
    storage = torch.empty(2**31 + 8192, dtype=torch.bfloat16)  # untouched pages cost nothing
    spread = [
        storage.as_strided(w.shape, (2**30, *w.stride()[1:]), 2048 * place).copy_(w)
        for place, w in enumerate(small)
    ]
    x = torch.randn(tokens, 64).bfloat16()
    routes = {"ids": torch.full((tokens, 1), 2), "weights": torch.ones(tokens, 1)}
    check(x, (router, *spread), 1, routes)
    far_rows = storage.as_strided((3, 64), (2**30, 1), 7000).copy_(x[:3])
    check(far_rows, (router, *small), 2)


def test_extreme_imbalance(backend):
    y = check(torch.randn(1, 64).expand(150, 64), weights(), 2)
    assert y.abs().sum(1).min() > 0


@both_schedules
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_bad_rows_affect_no_other(backend, tokens, bad):
    x, parameters = torch.randn(tokens, 64), weights(experts=6)
    x[1:] = bad
    cases.assert_close(ops.moe(x, *parameters, 2)[:1], oracle.layer(x[:1], *parameters, 2)["y"])
    for options in ({}, {"select_bias": torch.rand(6)}):
        for ids, _ in (ops.route(x, parameters[0], 2, **options), ops.route(x[:, :6], None, 2, **options)):
            assert all(len(set(row)) == 2 and set(row) <= set(range(6)) for row in ids.tolist())


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        ([-9, -3, -7, -1, -5, -8], [3, 1]),
        ([-1009, -1003, -1007, -1001, -1005, -1008], [3, 1]),
        ([0] * 8, [0, 1]),
        ([1, 3, 3, 3, 0, 0, 0, 0], [1, 2]),
        ([-0.0, 0.0, -0.0, -1], [0, 1]),
        ([math.nan, -math.inf, math.nan, -5], [3, 1]),
        ([math.nan, math.nan, 0], [2, 0]),
        ([100, 200, 300, 0], [2, 1]),
    ],
)
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_ranking(backend, logits, expected, score):
    ids, _ = ops.route(torch.tensor([logits], dtype=torch.float32), None, 2, score=score)
    assert ids.tolist() == [expected]


@pytest.mark.parametrize("score", list(oracle.SCORES))
def test_vanishing_scores_still_renormalise(backend, score):
    _, chosen = ops.route(torch.full((1, 8), -200.0), None, 2, score=score)
    assert chosen.tolist() == [pytest.approx([0.5, 0.5])]


def test_the_selection_bias_keeps_its_precision(backend):
    bias = torch.tensor([7.00, 7.01, 0, 0, 0, 0, 0, 0])
    layer = fused_moe.MoE(*weights(), 1, score="sigmoid", select_bias=bias).to(torch.bfloat16)
    assert layer(torch.zeros(1, 64).bfloat16(), outputs=["ids"])[1].item() == 1


@pytest.mark.parametrize(
    ("dtype", "router_type", "gap"),
    [
        (torch.bfloat16, torch.bfloat16, 2**-9),
        (torch.bfloat16, torch.float32, 2**-22),
        (torch.float16, torch.float32, 2**-22),
        (torch.float32, torch.float32, 2**-22),
    ],
)
def test_logits_keep_their_precision(backend, dtype, router_type, gap):
    x, router = torch.zeros(1, 64, dtype=dtype), torch.zeros(2, 64)
    x[0, :2], router[:, 0] = 1, 1
    router[1, 1 if router_type == torch.bfloat16 else 0] += gap
    assert ops.route(x, router.to(router_type), 1)[0].item() == 1


@pytest.mark.parametrize("tokens", [1, 4, 8, 20])
def test_repeated_ids(backend, tokens):
    x, (_, *experts) = torch.randn(tokens, 64), weights()
    y = ops.experts(
        x, torch.full((tokens, 4), 3), torch.tensor([0.25, 0.5, 0.125, 0.125]).expand(tokens, 4), *experts
    )
    alone = {"ids": torch.full((tokens, 1), 3), "weights": torch.ones(tokens, 1)}
    cases.assert_close(y, oracle.layer(x, None, *experts, 1, **alone)["y"])


@pytest.mark.parametrize("copies", [1, 5])
def test_empty_slots(backend, copies):
    ids = torch.tensor([[-1, 2], [-1, -1], [8, 2], [2**32 + 1, 2]]).repeat(copies, 1)
    routes = {"ids": ids, "weights": torch.where(ids == 2, 0.5, math.nan)}
    assert not check(torch.randn(len(ids), 64), weights(), 2, routes)[1].any()


@both_schedules
def test_unchosen_experts_are_never_read(backend, tokens):
    parameters = weights(hidden=40, width=24)
    for matrix in parameters[1:]:
        matrix[::2] = math.nan
    routes = {"ids": torch.randint(4, (tokens, 2)) * 2 + 1, "weights": torch.rand(tokens, 2)}
    check(torch.randn(tokens, 40), parameters, 2, routes)


def test_no_tokens(backend):
    parameters = weights()
    assert ops.moe(torch.empty(2, 0, 64), *parameters, 2).shape == (2, 0, 64)
    assert [tuple(t.shape) for t in ops.route(torch.empty(0, 64), parameters[0], 2)] == [(0, 2), (0, 2)]
    check(torch.randn(64), parameters, 2)


@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (6, 6), (60, 4), (257, 8), (512, 10), (768, 12), (1024, 16)]
)
def test_odd_counts(backend, experts, top_k, tokens):
    x, parameters = torch.randn(tokens, 16), weights(16, 8, experts)
    if top_k > 8 and tokens > 2:  # the interpreter is slow over a hundred experts, so let the rows agree
        x = x[:1] + x / 100
    check(x, parameters, top_k)


@pytest.mark.parametrize(("tokens", "hidden", "width"), [(2, 1025, 33), (9, 129, 33), (2, 1, 1), (9, 1, 1)])
def test_odd_sizes_and_alignment(backend, tokens, hidden, width):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    parameters = weights(hidden, width, 3, torch.float16)
    check(shifted(torch.randn(tokens, hidden).half()), [shifted(w) for w in parameters], 2)


def padded(tensor):
    """The same values, with NaN between them along every axis."""
    wide = tensor.new_full(
        [2 * size + 1 for size in tensor.shape], math.nan if tensor.is_floating_point() else 0
    )
    return wide[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def transposed(tensor):
    return tensor.mT.contiguous().mT


@both_schedules
@pytest.mark.parametrize("layout", [padded, transposed])
def test_strides(backend, tokens, layout):
    x, parameters = layout(torch.randn(tokens, 40)), [layout(w) for w in weights(40, 24)]
    check(x, parameters, 2)
    check(x, parameters, 2, {"logits": layout(torch.randn(tokens, 8))})
    check(
        x,
        parameters,
        2,
        {"ids": layout(torch.randint(8, (tokens, 2))), "weights": layout(torch.rand(tokens, 2))},
    )


@both_schedules
@pytest.mark.parametrize("storage", [torch.clone, transposed])
def test_gate_and_up_in_one_tensor(backend, tokens, storage):
    router, _, _, down = weights(40, 24)
    x, both = torch.randn(tokens, 40), storage(cases.randn(8, 48, 40))
    check(x, (router, *both.chunk(2, dim=1), down), 2)
    check(x, (router, both[:, ::2], both[:, 1::2], down), 2)
    check(x, (router, both[:, 1::2], both[:, ::2], down), 2)


@pytest.mark.parametrize("length", [1, 3])
def test_leading_dimensions_that_do_not_merge(backend, length):
    x = torch.randn(2, 7, 3, 64)[:, :length].transpose(0, 2)
    check(x, weights(), 2, residual=1.0)


@both_schedules
def test_any_grid_and_any_repeat_give_the_same_bits(kernel, tokens):
    x, parameters = torch.randn(tokens, 64).bfloat16(), weights(dtype=torch.bfloat16)
    first = check(x, parameters, 2)
    for grid in (1, 3, 7, 131 if tokens > 8 else 19, None):
        with registry.override(grid=grid):
            assert torch.equal(ops.moe(x, *parameters, 2), first)


@both_schedules
def test_an_fp16_output_that_fits_only_once_weighted(backend, tokens):
    ones = torch.ones(1, 32, 64, dtype=torch.float16)
    x, down = torch.ones(tokens, 64, dtype=torch.float16), 4 * ones.mT.contiguous()
    routes = {"ids": torch.zeros(tokens, 1, dtype=torch.int32), "weights": torch.full((tokens, 1), 1 / 64)}
    assert (check(x, (None, ones, ones, down), 1, routes) == 64 * 64 * 32 * 4 / 64).all()


def test_the_clamp_is_applied(backend):
    twenty = torch.full((1, 1, 1), 20.0)
    layer = fused_moe.MoE(torch.ones(1, 1), twenty, twenty, twenty / 20, 1, activation=Activation(limit=7.0))
    assert layer(torch.ones(1, 1)).item() == pytest.approx(49, rel=2e-3)

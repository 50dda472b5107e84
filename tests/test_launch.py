"""The host's path to a GPU, with a stub in place of the launcher."""

import dataclasses
import gc
import itertools
import runpy
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import cases
import fused_moe
from fused_moe import launch, plans, scratch, slots
from fused_moe.compiled import plain_tensors
from fused_moe.config import BUCKETS, CARDS, bucket, check
from fused_moe.heuristics import heuristic
from fused_moe.kernels import bundles
from fused_moe.options import Options
from fused_moe.shapes import PRESETS
from fused_moe.spec import MAX_TOKENS, Shape, describe

host_time = runpy.run_path(str(Path(__file__).parents[1] / "bench" / "host_time.py"))


@pytest.fixture
def launches():
    """The kernel's arguments in each launch."""
    seen = []
    with host_time["stub_gpu"](lambda *args: seen.append(args[9:])):
        yield seen


def assert_same(fast, full):
    if isinstance(full, torch.Tensor):
        assert fast == full.data_ptr()
    elif isinstance(full, tuple):
        for left, right in zip(fast, full, strict=True):
            assert_same(left, right)
    elif dataclasses.is_dataclass(full):
        assert (fast.base.data_ptr(), fast.strides) == (full.base.data_ptr(), full.strides)
    elif full is not None and not hasattr(full, "value"):  # the launcher skips constants
        assert fast == full


@pytest.mark.parametrize("tokens", [1, 6, 40, 3000])
def test_one_launch_with_the_addresses_of_the_tensors(launches, tokens):
    x, valid = torch.randn(tokens, 2, 64)[:, 1], torch.tensor(3)
    for _ in range(2):  # a second layer shares the plan, but not the addresses
        layer = fused_moe.MoE(
            *cases.weights(dtype=torch.bfloat16), 2, **cases.every_option(64, 32, 8, torch.bfloat16)
        )
        x, allocate, made = x.bfloat16(), launch.Launch.allocate, []

        def spy(self, device, allocate=allocate, made=made):
            made.append(allocate(self, device))
            return made[0]

        with mock.patch.object(launch.Launch, "allocate", spy):
            layer(x, valid=valid, outputs=["ids"])
        (plan,), fast = plans._plans.values(), launches.pop()
        assert not launches
        assert_same(fast, plan.arguments({"x": x, **layer.tensors, "valid": valid}, *made[0], None))


def test_tiles_follow_the_load_of_the_experts_held_here(launches):
    """A sixteenth of the experts gets a sixteenth of the pairs."""
    _, *experts = cases.weights(dtype=torch.bfloat16)
    x, router = torch.empty(256, 64, dtype=torch.bfloat16), cases.randn(128, 64, dtype=torch.bfloat16)
    fused_moe.MoE(router[:8], *experts, 2)(x)
    fused_moe.MoE(router, *experts, 2, expert_map=torch.arange(128))(x)
    assert [plan.config.rows for plan in plans._plans.values()] == [128, 16]


def test_a_transposed_down_matrix_is_not_read_in_strips(launches):
    *others, down = cases.weights(dtype=torch.bfloat16)
    for matrix in (down, down.mT.contiguous().mT):
        fused_moe.MoE(*others, matrix, 2)(torch.empty(1, 64, dtype=torch.bfloat16))
    strip = bundles.Tiling._fields.index("strip")
    assert [bool(arguments[-4][strip].value) for arguments in launches] == [True, False]


def test_no_tokens_launch_nothing(launches):
    assert fused_moe.MoE(*cases.weights(), 2)(torch.empty(0, 64)).shape == (0, 64)
    assert not launches


def test_plans_keep_no_weights_alive(launches):
    layer = fused_moe.MoE(*cases.weights(dtype=torch.bfloat16), 2)
    layer(torch.empty(4096, 64, dtype=torch.bfloat16))
    assert launches[0][-1] is not None  # a TMA descriptor
    alive = weakref.ref(layer.down.untyped_storage())
    del layer
    gc.collect()
    assert alive() is None


def test_warmup_covers_every_token_count(launches):
    layers = torch.nn.Sequential(*(fused_moe.MoE(*cases.weights(), 2) for _ in range(3)))
    with mock.patch.object(launch, "compile_all") as compile_all:
        fused_moe.warmup(layers)
    warmed = [plan.key for plan, _ in compile_all.call_args.args[0]]
    assert len(warmed) == len(set(warmed)) <= len(BUCKETS) + 1 and not launches
    for tokens in (*range(1, 301), 4095, 4096, 70000):
        layers[2](torch.empty(tokens, 64))
    assert {plan.key for plan in plans._plans.values()} == set(warmed)


def test_warmup_refuses_a_model_with_no_layer():
    with pytest.raises(ValueError, match="no fused_moe layer"):
        fused_moe.warmup(torch.nn.Linear(2, 2))


def test_launches_that_can_overlap_get_different_slots(launches):
    eager = [slots.slot_for(0, stream)[0] for stream in (0, 7, 0)]
    assert eager[0] == eager[2] != eager[1]
    with mock.patch.multiple(
        slots, _capturing=lambda: True, _zeroed_slab=mock.Mock(side_effect=[1 << 30, 1 << 31])
    ):
        captured = [slots.slot_for(0, 7) for _ in range(2000)]
    captured, private = zip(*captured, strict=True)
    assert all(private) and not slots.slot_for(0, 7)[1]
    starts = sorted([*eager[:2], *captured])
    assert min(b - a for a, b in itertools.pairwise(starts)) >= 4 * launch.sync.SLOT_WORDS


SHAPES = [*PRESETS.values(), Shape(1025, 33, 1024, 16, "float32"), Shape(7168, 2048, 256, 8, "float16")]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scratch_is_bounded(shape):
    spec, sizes = describe(Options(shape.top_k), plain_tensors(shape, 1), ("y",)), []
    for tokens in (*BUCKETS, 3, 1000, 10**5, 2**20, MAX_TOKENS):
        config = heuristic(CARDS["h100"], shape, bucket(tokens))
        regions = scratch.layout(spec, config, tokens).regions
        tables = sum(r.count * 4 for name, r in regions.items() if name not in ("hidden", "partial"))
        products = tokens * shape.top_k * (shape.width + shape.hidden) * spec.dtype.itemsize
        sizes.append(scratch.scratch_bytes(spec, config, tokens))
        assert sizes[-1] <= products + tables + 2048
        assert tables <= 4 * tokens * (shape.experts + 5 * shape.top_k) + 2**21
    assert max(sizes) < 1.45 * 2**30 and sizes[-1] < 1.05 * sizes[-2]


@pytest.mark.parametrize("card", CARDS.values(), ids=list(CARDS))
def test_the_heuristic_is_always_legal(card):
    for shape in (*SHAPES, Shape(1, 1, 1, 1), Shape(0, 0, 8, 2), Shape(64, 0, 1024, 16)):
        for limit in (card.shared, 65536):
            small = dataclasses.replace(card, shared=limit)
            for tokens in BUCKETS:
                check(heuristic(small, shape, tokens), small, shape, tokens)


def test_the_host_time_benchmark_runs(capsys):
    host_time["main"]()
    assert capsys.readouterr().out.count("µs") == 9

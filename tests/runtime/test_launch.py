"""The host's path to a GPU, with a stub in place of the launcher."""

import dataclasses
import functools
import gc
import itertools
import re
import runpy
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.runtime.jit import mangle_type

import fused_moe
from fused_moe.bench.presets import PRESETS
from fused_moe.config.config import BUCKETS, CARDS, bucket
from fused_moe.config.heuristics import heuristic
from fused_moe.config.limits import check
from fused_moe.core.options import Options
from fused_moe.core.shapes import plain_call
from fused_moe.core.spec import MAX_TOKENS, Shape, describe
from fused_moe.runtime import cuda, launch, plans, registry, scratch, semaphores
from fused_moe.runtime.dispatch import run
from tests.support import adapted, cases, offline

host_time = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "host_time.py"))

REAL_LOAD = launch.Compiled.load


@pytest.fixture
def launches():
    """The kernel's arguments in each launch."""
    seen = []
    with host_time["stub_gpu"](lambda *args: seen.append(args[9:])):
        yield seen


@pytest.fixture
def made():
    """Each plan that is made."""
    found, make = [], plans.make
    with mock.patch.object(plans, "make", lambda call: found.append(make(call)) or found[-1]):
        yield found


@pytest.fixture
def loads(launches):
    """It is called whenever a launch needs a kernel or static arguments that it does not have."""
    with mock.patch.object(launch.Compiled, "load", side_effect=launch.Compiled.load) as load:
        yield load


def parameters(kinds, values):
    """What Triton's launcher passes to the kernel, given the signature that it was built for."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from parameters(kind, value)
        elif kind.startswith("tensordesc"):
            yield kind, value.base.data_ptr(), value.shape, value.strides, value.padding
        elif kind != "constexpr":
            yield kind, value.data_ptr() if isinstance(value, torch.Tensor) else value


class Recorder:
    """Stands for Triton's launcher."""

    def __init__(self, source, seen):
        self.kinds, self.seen = list(source.signature.values()), seen

    def __call__(self, *args):
        self.seen.append((args[:9], list(parameters(self.kinds, args[9:]))))


def in_memory(tensor):
    storage = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8).view(tensor.dtype)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize("tokens", [1, 6, 40, 3000])
@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((name, "") for name in ("plain", "every option", "ids", "route logits", "ungated, strided x")),
        *(("controls", ""), ("adapters mixed", ""), ("adapters", "uint4"), ("plain", "e4m3-a8")),
    ],
)
def test_the_kernel_gets_what_tritons_own_route_would_pass(launches, made, monkeypatch, name, format, tokens):
    options, outline, outputs = offline.variant(name, Shape(256, 128, 8, 2, format=format), tokens)
    allocated, seen = [], []

    def compile(plan, tensors, depth=1):
        kinds = [mangle_type(value, specialize=type(value) is not int) for value in plan.outline(tensors)]
        source = SimpleNamespace(signature=dict(enumerate(kinds)))
        run, metadata = Recorder(source, seen), SimpleNamespace(shared=0, append=seen.append)
        return mock.Mock(src=source, run=run, metadata=metadata, function=7, packed_metadata=8)

    def keep(make):
        return lambda *args: allocated.append(make(*args)) or allocated[-1]

    monkeypatch.setattr(launch.Compiled, "compile", compile)
    with (
        mock.patch.object(launch.Compiled, "load", REAL_LOAD),
        mock.patch.multiple(cuda, empty_strided=keep(cuda.empty_strided), current_stream=lambda _: 9),
    ):
        for tensors in [{key: in_memory(each) for key, each in outline.items()} for _ in range(2)]:
            results = run(options, tensors, outputs)
            (plan,) = made  # the second layer shares the plan, but not the addresses
            memory = allocated[-1]
            slot = mock.Mock(torch.Tensor, data_ptr=lambda: semaphores.buffer_for(0, 9)[0])
            own = plan.arguments(tensors, results, memory, slot)
            compile(plan, tensors).run(plan.grid, 1, 1, 9, 7, 8, None, None, None, *own)
            assert seen.pop() == seen.pop() and not seen
    assert memory.nbytes == plan.workspace.size and all(result.is_contiguous() for result in results)
    assert [(result.shape, result.dtype) for result in results] == [each[1:] for each in plan.allocations]


def test_what_the_kernel_leaves_unwritten_is_zero_or_poisoned(launches):
    layer, x = fused_moe.MoE(*cases.weights(), 2), torch.empty(3, 64)
    with mock.patch.object(cuda, "empty_strided", lambda size, _, dtype: torch.ones(size, dtype=dtype)):
        assert layer(x, outputs=["dropped"])[1] == 0
        torch.use_deterministic_algorithms(True)  # as the tuner does
        try:
            assert layer(x).isnan().all()
        finally:
            torch.use_deterministic_algorithms(False)


CHANGES = {
    "stride": lambda down: down.mT.contiguous().mT,
    "alignment": lambda down: down.new_empty(down.numel() + 1)[1:].view(down.shape),
    "dtype": torch.Tensor.half,
    "shape": lambda down: down[1:],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_parameter_that_changes_in_place_gets_another_plan(launches, change, interfaces):
    layer, x = fused_moe.MoE(*cases.weights(), 2), torch.empty(3, 64)
    before, after = layer.down.data, CHANGES[change](layer.down.data)
    stand_ins = [mock.Mock(return_value=[x]) for _ in range(2)]
    with mock.patch.object(plans, "make", side_effect=stand_ins):
        for layer.down.data in (before, before.clone(), after, after, before):
            layer(x)
    assert [plan.call_count for plan in stand_ins] == [3, 2]


@pytest.mark.parametrize("targets", ["gate up", "down", "router", "shared_down", "shared_router"])
def test_fewer_slots_at_the_same_addresses_get_other_arguments(loads, targets):
    layer = fused_moe.MoE(*cases.weights(), 2, **cases.every_option(64, 32, 8))
    layer = adapted.with_factors(layer, targets=targets.split())
    fewer = {
        name: each.narrow(-min(each.ndim, 3), 0, 2) if "_lora_" in name else each
        for name, each in layer.tensors.items()
    }
    for each in (layer, fused_moe.MoE.from_tensors(layer.options, fewer)):
        each(torch.empty(3, 64))
    assert loads.call_count == 2


def test_the_key_follows_what_triton_specialises_on(loads, interfaces):
    layer, room = fused_moe.MoE(*cases.weights(), 2), torch.empty(40, 129)
    same = [torch.empty(40, 64), torch.empty(33, 64), torch.empty(40, 128)[:, :64], torch.empty(5, 8, 64)]
    others = [room[:, :64], room[:, :128:2], room.view(-1)[1:2561].view(40, 64), torch.empty(64, 40).T]
    for count, x in [*((1, x) for x in same), *enumerate(others, 2)]:
        layer(x)
        assert loads.call_count == count


@pytest.mark.parametrize(
    ("capability", "version", "safe"),
    [
        *((100, "3.6.0", False), (103, "3.7.0+git1f2e", False), (110, "3.6.0", False), (90, "3.5.1", False)),
        *((100, "3.7.1", True), (103, "3.10.0", True), (90, "3.6.0", True), (120, "3.6.0", True)),
    ],
)
def test_tcgen05_needs_a_triton_that_fences_its_copies(launches, monkeypatch, capability, version, safe):
    monkeypatch.setattr(triton, "__version__", version)
    with mock.patch.object(cuda, "properties", lambda _: ("A card", capability, 148, 232448)):
        choice = registry.choose(Shape(64, 32, 8, 2), 1, torch.device("cpu"))
    assert choice.backend == ("triton" if safe else "torch")
    assert safe or f"or later, and this is {version}" in choice.declined["triton"]


def test_an_amd_gpu_is_not_taken_for_hopper(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))
    with pytest.warns(RuntimeWarning, match="torch reference: the kernel needs an NVIDIA GPU"):
        assert registry.choose(Shape(64, 32, 8, 2), 1, torch.device("cuda")).backend == "torch"


def test_a_tensor_may_be_passed_twice(launches, made):
    router, _, up, down = cases.weights()
    for _ in range(2):
        torch.ops.fused_moe.moe(torch.empty(3, 64), router, up, up, down, 2)
    assert len(launches) == 2 and len(made) == 1


def test_the_backend_variable_is_read_in_each_call(launches, monkeypatch):
    layer, x = fused_moe.MoE(*cases.weights(), 2), torch.randn(3, 64)
    for value, count in (("triton", 1), ("torch", 1), ("triton", 2)):
        monkeypatch.setenv("FUSED_MOE_BACKEND", value)
        layer(x)
        assert len(launches) == count


def test_tiles_follow_the_load_of_the_experts_held_here(launches, made):
    """A sixteenth of the experts gets a sixteenth of the pairs."""
    _, *experts = cases.weights(dtype=torch.bfloat16)
    x, router = torch.empty(256, 64, dtype=torch.bfloat16), cases.randn(128, 64, dtype=torch.bfloat16)
    fused_moe.MoE(router[:8], *experts, 2)(x)
    fused_moe.MoE(router, *experts, 2, expert_map=torch.arange(128))(x)
    assert [plan.config.rows for plan in made] == [128, 16]


def test_a_transposed_down_matrix_is_not_read_in_strips():
    *others, down = cases.weights(dtype=torch.bfloat16)
    layers = (fused_moe.MoE(*others, matrix, 2) for matrix in (down, down.mT.contiguous().mT))
    assert ["down is transposed" in layer.explain(1, card="h100") for layer in layers] == [False, True]


def test_no_tokens_launch_nothing(launches):
    assert fused_moe.MoE(*cases.weights(), 2)(torch.empty(0, 64)).shape == (0, 64)
    assert not launches


def test_plans_keep_no_weights_alive(launches):
    layer = fused_moe.MoE(*cases.weights(dtype=torch.bfloat16), 2)
    layer(torch.empty(4096, 64, dtype=torch.bfloat16))
    assert dataclasses.is_dataclass(launches[0][-1])  # a TMA descriptor
    alive = weakref.ref(layer.down.untyped_storage())
    del layer
    gc.collect()
    assert alive() is None


def test_warmup_covers_every_token_count(launches, made):
    layers = torch.nn.Sequential(*(fused_moe.MoE(*cases.weights(), 2) for _ in range(3)))
    with mock.patch.object(launch, "compile_all") as compile_all:
        fused_moe.warmup(layers)
    warmed = [plan.key for plan, _ in compile_all.call_args.args[0]]
    assert len(warmed) == len(set(warmed)) <= len(BUCKETS) + 1 and not launches
    made.clear()
    for tokens in (*range(1, 301), 600, 1500, 4095, 4096, 5000, 70000):
        layers[2](torch.empty(tokens, 64))
    assert {plan.key for plan in made} == set(warmed)


def test_warmup_refuses_a_model_with_no_layer():
    with pytest.raises(ValueError, match="no fused_moe layer"):
        fused_moe.warmup(torch.nn.Linear(2, 2))


def test_launches_that_can_overlap_get_different_semaphores(launches):
    eager = [semaphores.buffer_for(0, stream)[0] for stream in (0, 7, 0)]
    assert eager[0] == eager[2] != eager[1]
    with mock.patch.multiple(
        cuda, capturing=lambda: True, zeroed=mock.Mock(side_effect=itertools.count(1 << 30, 1 << 21))
    ):
        captured = [semaphores.buffer_for(0, 7) for _ in range(2000)]
    captured, private = zip(*captured, strict=True)
    assert all(private) and not semaphores.buffer_for(0, 7)[1]
    starts = sorted([*eager[:2], *captured])
    assert min(b - a for a, b in itertools.pairwise(starts)) >= 4 * launch.sync.SEMAPHORE_WORDS


SHAPES = [*PRESETS.values(), Shape(1025, 33, 1024, 16, "float32"), Shape(7168, 2048, 256, 8, "float16")]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scratch_is_bounded(shape):
    spec, sizes = describe(Options(shape.top_k), plain_call(shape, 1)[1], ("y",)), []
    for tokens in (*BUCKETS, 3, 1000, 10**5, 2**20, MAX_TOKENS):
        config = heuristic(CARDS["h100"], shape, bucket(tokens))
        regions = scratch.workspace(spec, config, tokens).regions
        tables = sum(r.count * 4 for name, r in regions.items() if name not in ("intermediate", "partial"))
        slices = 2 if config.chained and config.few else 1
        products = tokens * shape.top_k * (shape.width + slices * shape.hidden) * spec.dtype.itemsize
        sizes.append(scratch.workspace(spec, config, tokens).size)
        assert sizes[-1] <= products + tables + 2048
        # A long call splits its router product only while that is one round of items.
        parts = 4 * tokens * shape.experts * (config.router_split - 1) if tokens > 256 else 0
        assert parts <= 2**22
        assert tables - parts <= 4 * tokens * (shape.experts + 5 * shape.top_k) + 2**21
    assert max(sizes) < 1.45 * 2**30 and sizes[-1] < 1.05 * sizes[-2]


@pytest.mark.parametrize("card", CARDS.values(), ids=list(CARDS))
def test_the_heuristic_is_always_legal(card):
    for shape in (*SHAPES, Shape(1, 1, 1, 1), Shape(0, 0, 8, 2), Shape(64, 0, 1024, 16)):
        for limit in (card.shared, 65536):
            small = dataclasses.replace(card, shared=limit)
            for tokens in BUCKETS:
                check(heuristic(small, shape, tokens), small, shape, tokens)


def test_the_host_time_benchmark_times_calls_that_launch(capsys):
    """Were the stub to miss, it would time the torch reference."""
    launched, main = [], host_time["main"]
    stub = functools.partial(host_time["stub_gpu"], lambda *_: launched.append(True))

    def launches_of(call):
        launched.clear()
        call()
        return len(launched)

    with mock.patch.dict(main.__globals__, stub_gpu=lambda _: stub(), microseconds=launches_of):
        main()
    assert set(re.findall(r"(\S+) µs", capsys.readouterr().out)) == {"1.0"}

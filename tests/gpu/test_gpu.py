"""What only hardware shows: real sizes, graphs, streams, a crowded GPU and the memory order."""

import functools
import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fused_moe
from fused_moe.config.config import bucket
from fused_moe.runtime import registry
from fused_moe.tuning import neighbours
from tests.support import cases, oracle, schemes
from tests.support.graphs import capture

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel"), pytest.mark.timeout(180, method="thread")]

H = 1024
NARROW = [
    "int2 128", "int3 128", "Q2_K", "Q3_K", "IQ2_XXS", "IQ4_XS", "nf4", "act-order", "2 to 5 bits", "exl2",
]  # fmt: skip
MEMCHECKED = [
    "test_every_option",
    *(f"no_tile and {format}" for format in ("None", "int4", "fp8", "int3")),
    "reordered and (exl2 or IQ4_XS) and 48",
    "chained and 48",
    "mixed_adapters and 7",
    "never_waits and (everything or adapters)",
]
schedules = pytest.mark.parametrize("tokens", [1, 4, 48, 700])


def halves(hidden, width, experts, dtype=torch.bfloat16):
    """Weights as servers hold them, with gate and up in one tensor."""
    router, gate, up, down = cases.weights(hidden, width, experts, dtype)
    return router, *torch.cat((gate, up), 1).chunk(2, 1), down


def make_layer(dtype=torch.bfloat16, **options):
    return fused_moe.MoE(*halves(H, 512, 32, dtype), 8, **options)


def inputs(tokens, count=1):
    return [torch.randn(tokens, H).bfloat16() for _ in range(count)]


def assert_right(layer, x, y):
    """Routes must be the best up to rounding; given them, y must be the reference's in fp32."""
    again, logits, ids, weights = layer(x, outputs=["logits", "ids", "weights"])
    cases.assert_close(logits, oracle.wide(x.double() @ layer.router.double().T), torch.float32)
    best = logits.topk(ids.shape[1]).values
    assert torch.equal(logits.gather(1, ids.long()), best)
    cases.assert_close(weights, oracle.wide(best.softmax(1)), torch.float32)
    with fused_moe.backend("torch"):
        expected = torch.ops.fused_moe.experts(
            x.float(), ids, weights, *(w.float() for w in (layer.gate, layer.up, layer.down))
        )
    for result in (y, again):
        cases.assert_close(result, oracle.wide(expected))


@pytest.mark.parametrize("tokens", [1, 3, 8, 30, 250, 1000, 8192])
@pytest.mark.parametrize("sizes", [(1024, 512, 32, 8), (2048, 128, 512, 10), (2880, 2880, 8, 2)], ids=str)
def test_real_sizes(sizes, tokens):
    layer = fused_moe.MoE(*halves(*sizes[:3]), sizes[3])
    x = torch.randn(tokens, sizes[0]).bfloat16()
    assert_right(layer, x, layer(x))


@schedules
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types(dtype, tokens):
    layer, x = make_layer(dtype), torch.randn(tokens, H).to(dtype)
    assert_right(layer, x, layer(x))


@schedules
def test_every_option(tokens):
    cases.check(torch.randn(tokens, 128), cases.weights(128, 64, 16), 4, **cases.every_option(128, 64, 16))


def moved(layer, move, tokens):
    """The layer's calls inside this context take their config through one of the tuner's moves."""
    card, shape = registry.card_of(torch.device("cuda")), layer.spec.shape
    config, _ = registry.pick_config(card, shape, bucket(tokens))
    other = neighbours.neighbour(config, move, card, shape, bucket(tokens))
    if other in (None, config):
        pytest.skip("the move changes nothing here")
    return registry.override(config=other)


def quantized_layer(format):
    return fused_moe.quantize(make_layer(), format.removesuffix("-a8"), quantize_activations="-a8" in format)


@pytest.mark.parametrize("tokens", [1, 48, 5000])
@pytest.mark.parametrize("move", ["prefetch", "pdl", "ahead", "tma"])
def test_how_work_is_fetched_keeps_the_bits(move, tokens):
    layer, (x,) = make_layer(), inputs(tokens)
    with moved(layer, move, tokens):
        other = layer(x)
    assert torch.equal(other, layer(x))


@pytest.mark.parametrize(
    ("move", "tokens"),
    [
        ("direct", 1),
        ("direct", 3),
        ("woven", 1),
        ("woven", 5000),
        ("fma", 1),
        ("chained", 48),
        ("chained", 5000),
    ],
)
def test_other_products(move, tokens):
    layer, (x,) = make_layer(), inputs(tokens)
    with moved(layer, move, tokens):
        assert_right(layer, x, layer(x))


def test_late_scales():
    layer = fused_moe.quantize(fused_moe.MoE(*halves(2048, 768, 64), 8), "int4")
    x = torch.randn(48, 2048).bfloat16()
    with moved(layer, "late", len(x)):
        y = layer(x)
    assert_right(fused_moe.dequantize(layer), x, y)


@pytest.mark.parametrize("tokens", [1, 48, 1500])
@pytest.mark.parametrize("scheme", NARROW)
def test_narrow_table_and_reordered_codes(scheme, tokens):
    matrices = [schemes.random(scheme, 16, *size) for size in ((768, 2048), (768, 2048), (2048, 768))]
    layer = fused_moe.MoE(cases.randn(16, 2048, dtype=torch.bfloat16), *matrices, 4)
    x = torch.randn(tokens, 2048).bfloat16()
    assert_right(fused_moe.dequantize(layer), x, y := layer(x))
    assert all(torch.equal(layer(x), y) for _ in range(5))


@pytest.mark.parametrize("tokens", [4, 48, 1500])
def test_chained_items_of_four_bits(tokens):
    layer, (x,) = quantized_layer("int4"), inputs(tokens)
    with moved(layer, "chained", tokens):
        y = layer(x)
    assert_right(fused_moe.dequantize(layer), x, y)


@pytest.mark.timeout(400, method="thread")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("chosen", MEMCHECKED)
def test_memcheck(chosen):
    sanitizer = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "9"]
    sanitizer += ["--report-api-errors", "no"]  # cuda-bindings probes for functions that a driver may lack
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or an overrun lands in torch's pool
    command = [*sanitizer, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [Path(__file__).parent, "-k", f"{chosen} and not memcheck"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-4000:]


@schedules
@pytest.mark.parametrize("format", [None, "int4", "fp8", "int3"])
def test_sizes_that_fill_no_tile(format, tokens):
    layer = fused_moe.MoE(*halves(416, 160, 10), 3)
    x = torch.randn(tokens, 416).bfloat16()
    if format is None:
        assert_right(layer, x, layer(x))
    else:
        layer = fused_moe.quantize(layer, format)
        assert_right(fused_moe.dequantize(layer), x, layer(x))


def test_a_million_tokens():
    layer = fused_moe.MoE(*cases.weights(64, 32, 8, torch.bfloat16), 2)
    x = torch.randn(10**6, 64).bfloat16()
    assert_right(layer, x, layer(x))


@schedules
def test_one_launch_and_nothing_else(tokens):
    layer, (x,) = make_layer(), inputs(tokens)
    layer(x)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer(x)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["moe_layer"]


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        ("floats", 1), ("floats", 4), ("floats", 48), ("floats", 700), ("narrow", 4), ("narrow", 700),
        ("int4", 1), ("int4", 100), ("mxfp4", 700), ("fp8-a8", 16),
    ],
)  # fmt: skip
def test_ten_thousand_replays_beside_a_busy_stream(kind, tokens):
    """With few tokens, programs poll for the logits. Narrow experts take both products in one item."""
    floats = {"floats": make_layer, "narrow": lambda: fused_moe.MoE(*halves(H, 128, 128), 8)}
    layer = floats[kind]() if kind in floats else quantized_layer(kind)
    batches, (x,) = inputs(tokens, 7), inputs(tokens)
    expected = [layer(batch) for batch in batches]
    graph, y = capture(lambda: layer(x))
    busy, matrix, wrong = (
        torch.cuda.Stream(),
        torch.randn(4096, 4096).bfloat16(),
        torch.zeros((), dtype=torch.int64),
    )
    for step in range(10_000):
        if step % 10 == 0:
            with torch.cuda.stream(busy):
                matrix @ matrix
        x.copy_(batches[step % 7])
        graph.replay()
        wrong += (y != expected[step % 7]).sum()
    assert wrong.item() == 0


def test_captured_launches_back_to_back():
    """Each draws its tickets while the one before still runs, and reads what that one wrote."""
    layer, batches = make_layer(residual=0.1), [*inputs(1), *inputs(40), *inputs(6)]

    def chains():
        return [functools.reduce(lambda x, _: layer(x), range(10), x) for x in batches]

    expected, (graph, results) = chains(), capture(chains)
    for _ in range(300):
        graph.replay()
        assert all(map(torch.equal, results, expected))


def test_ten_thousand_launches_back_to_back():
    """With no other kernel between them, each starts while the one before still runs."""
    layer, batches = make_layer(), [*inputs(1), *inputs(40), *inputs(6)]
    expected = [layer(x) for x in batches]
    for _ in range(10):
        results = [layer(batches[step % 3]) for step in range(1002)]
        assert all((torch.stack(results[place::3]) == y).all() for place, y in enumerate(expected))


@schedules
def test_a_grid_that_cannot_be_resident(tokens):
    layer, (x,) = make_layer(), inputs(tokens)
    with registry.override(grid=16 * registry.card_of(x.device).sms):
        crowded = layer(x)
    assert torch.equal(crowded, layer(x))


@schedules
def test_streams_and_graphs_at_once(tokens):
    layer, batches, streams = make_layer(), inputs(tokens, 2), [torch.cuda.Stream(), torch.cuda.Stream()]
    expected = [layer(x) for x in batches]
    with registry.override(grid=8):  # small, so that launches overlap
        graphs = [capture(lambda x=x: layer(x)) for x in batches]
    torch.cuda.synchronize()

    def serve(side):
        with torch.cuda.stream(streams[side]), registry.override(backend="triton", grid=8):
            results = []
            for _ in range(50):
                graphs[side][0].replay()
                results += [graphs[side][1].clone(), layer(batches[side])]
            return bool((torch.stack(results) == expected[side]).all())

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(serve, (0, 1)))


def test_a_graph_keeps_its_scratch():
    layer, (x,) = make_layer(), inputs(1)
    graph, y = capture(lambda: layer(x))
    layer(*inputs(4096))
    canaries = [
        torch.ones(size, dtype=torch.uint8) for size in (2**12, 2**15, 2**20, 2**26) for _ in range(4)
    ]
    graph.replay()
    assert torch.equal(y, layer(x)) and all(canary.all() for canary in canaries)


def test_reduce_overhead():
    layer = make_layer()
    compiled = torch.compile(lambda x: layer(x) * 2, fullgraph=True, dynamic=True, mode="reduce-overhead")
    for x in (*inputs(4, 4), *inputs(40, 4), *inputs(4)):
        assert torch.equal(compiled(x), layer(x) * 2)


def test_nothing_compiles_after_warmup(monkeypatch):
    import triton

    layer, compiles = fused_moe.MoE(*cases.weights(96, 48, 4, torch.bfloat16), 2), []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: compiles.append(event))
    layer(torch.zeros(1, 96).bfloat16())
    assert len(compiles) == 1
    fused_moe.warmup(layer)
    compiles.clear()
    for tokens in (*range(1, 301), 4095, 4096, 40000):
        layer(torch.zeros(tokens, 96).bfloat16())
    assert not compiles


def test_a_new_thread_whose_first_use_of_cuda_is_the_launch():
    layer, (x,) = make_layer().requires_grad_(False), inputs(700)  # from Hopper on, it has TMA maps
    expected = layer(x)
    layer(x)  # its memory stays in torch's cache, so the thread allocates nothing
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(layer, x).result(), expected)


@pytest.mark.timeout(600, method="thread")
def test_warmup_over_two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weights, x = cases.weights(80, 48, 4, torch.bfloat16), torch.randn(3, 80).bfloat16()
    layers = torch.nn.ModuleList(fused_moe.MoE(*(w.to(index) for w in weights), 2) for index in (0, 1))
    fused_moe.warmup(layers)
    for index, layer in enumerate(layers):
        cases.assert_close(layer(x.to(index)), oracle.layer(x, *weights, 2)["y"])


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, (x,) = make_layer(), inputs(4)
    expected = layer(x)
    assert torch.equal(layer.to("cuda:1")(x.to("cuda:1")).to(x.device), expected)


@pytest.mark.parametrize("tokens", [1, 600])
def test_a_patched_model_agrees_with_the_stock_one(tokens):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "whole_model.py"))
    model = script["random_model"](layers=2)
    ids = torch.randint(model.config.vocab_size, (9, tokens))

    def added():
        """What the layers add to the embeddings."""
        hidden = torch.cat(
            [model.model(row[None], output_hidden_states=True).hidden_states[1] for row in ids]
        )
        return hidden.float() - model.get_input_embeddings()(ids)

    stock = added()
    assert fused_moe.patch(model) == 2
    errors = (added() - stock).norm(dim=-1) / stock.norm(dim=-1)
    # The stock router rounds its logits to 16 bits, so a few tokens choose another last expert.
    assert errors.median() < 0.03 and errors.max() < 0.6

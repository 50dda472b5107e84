"""The ticket protocol under interleaving, and proof that the check notices each missing piece of it."""

import functools
import random
import re
from dataclasses import replace

import pytest
import torch

import fused_moe
from fused_moe.config.config import Config, Tile, bucket, direct_columns
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry
from tests.support import adapted, cases, oracle, schemes
from tests.support.races import KERNELS, Fault, Race

pytestmark = pytest.mark.interpreter

H, WIDTH, E, K = 32, 24, 4, 2
DIRECT = replace(cases.FEW, down=Tile(32, 16, 2), direct=True)
# name: config, tokens, chunk, whether every option is on, the bound on the ids that the call brings
SCENARIOS = {
    "one token": (cases.FEW, 1, None, False, None),
    "one token, fma": (replace(DIRECT, fma=True), 1, None, False, None),
    "few": (cases.FEW, 5, None, False, None),
    "few, every option": (cases.FEW, 3, None, True, None),
    "few, ids": (cases.FEW, 9, None, True, 2),
    "few, all padding": (cases.FEW, 1, None, True, None),
    "few, all empty": (cases.FEW, 4, None, False, 0),
    "direct": (DIRECT, 1, None, False, None),
    "direct, every option": (DIRECT, 4, None, True, 3),
    "many": (cases.MANY, 40, None, False, None),
    "many, ahead": (replace(cases.MANY, ahead=True), 90, None, True, None),
    "few, fma": (replace(cases.FEW, fma=True, woven=True), 3, None, True, None),
    "few, chained": (replace(cases.FEW, fma=True, chained=True), 5, None, True, None),
    "chunks, chained": (replace(cases.MANY, ahead=True, woven=True, chained=True), 90, 50, True, None),
    "chunks, every option": (cases.MANY, 20, 10, True, None),
    "chunks, 8 bits": (replace(cases.MANY, gate_up=Tile(32, 32, 2), eight_bit=True), 20, 10, True, None),
    "chunks, ids": (cases.MANY, 20, 10, False, 2),
    "few, controls": (cases.FEW, 6, None, True, None),
    "direct, controls": (DIRECT, 4, None, True, None),
    "chunks, controls": (cases.MANY, 27, 10, True, None),
    "few, adapters": (cases.FEW, 3, None, True, None),
    "direct, adapters": (DIRECT, 4, None, False, None),
    "chunks, adapters": (replace(cases.MANY, ahead=True), 20, 10, True, None),
    "two programs, adapters": (replace(cases.MANY, programs=2), 20, 10, False, None),
    "chunks, reordered": (replace(cases.MANY, rows=32, tail=16), 20, 10, False, None),
    "few, reduced": (cases.FEW, 2, None, False, None),
    "chunks, reduced": (cases.MANY, 20, 10, True, None),
}


@functools.cache
def problem(name):
    config, tokens, _, optioned, id_bound = SCENARIOS[name]
    torch.manual_seed(1)
    controls = cases.EVERY_CONTROL if name.endswith("controls") else {}
    weightless = cases.weightless(controls)
    x, parameters = torch.randn(tokens, H), cases.weights(H, WIDTH, E, weightless=weightless)
    options = cases.every_option(H, WIDTH, E, weightless=weightless) | controls if optioned else {}
    call = {"valid": torch.tensor(tokens - 1)} if optioned else {}
    if id_bound is not None:
        call |= {"ids": torch.randint(-1, id_bound, (tokens, K)), "weights": torch.rand(tokens, K)}
    if config.woven:
        parameters[1:3] = torch.cat(parameters[1:3], 1).chunk(2, 1)
    layer = fused_moe.MoE(*parameters, K, **options)
    if name.endswith("adapters"):  # the later tokens have none, so some tiles' shrink items write nothing
        layer, call["adapters"] = adapted.with_factors(layer, 19, 2), torch.arange(tokens) * 3 // tokens
    if name.endswith("reduced"):
        layer = fused_moe.reduce_rank(layer, 8)[0]
    if name.endswith("reordered"):
        matrices = [schemes.random("exl2", *matrix.shape) for matrix in parameters[1:]]
        parameters[1:] = [matrix.dequantize() for matrix in matrices]
        layer = fused_moe.MoE(parameters[0], *matrices, K)
    if layer.spec.ranks:
        return functools.partial(layer, x, **call), adapted.expected(layer, x, options, **call)
    if config.eight_bit:  # the same launch by one program stands for the oracle
        layer = fused_moe.quantize(layer, "int8", quantize_activations=True)
        with registry.override(backend="triton", config=config, grid=1):
            return functools.partial(layer, x, **call), oracle.wide(layer(x, **call))
    return functools.partial(layer, x, **call), oracle.layer(x, *parameters, K, **options, **call)["y"]


def run(name, race, grid=6):
    config, _, chunk, *_ = SCENARIOS[name]
    call, expected = problem(name)
    # Two spans, so that each takes several steps.
    with (
        pytest.MonkeyPatch.context() as patch,
        registry.override(backend="triton", config=config, chunk=chunk, grid=grid),
        race.installed(),
    ):
        patch.setattr("fused_moe.runtime.arguments.SPANS", 2)
        y = call()
    cases.assert_close(y, expected)
    return y


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize(
    "launches", [((8, None), (7, 2)), pytest.param(((3, None), (5, 1)), marks=pytest.mark.slow)]
)
def test_any_interleaving_gives_the_same_bits(name, launches):
    """Launches follow one another on one slot, so this also covers its reset."""
    first = run(name, Race(0), grid=1)
    for seed, (grid, resident) in enumerate(launches):
        assert torch.equal(run(name, Race(seed, resident), grid), first)


@pytest.mark.parametrize("seed", range(16))
def test_random_configs_and_options(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    few, experts, rows = seed % 2 == 0, draw.choice([4, 6, 10, 34]), draw.choice([32, 64, 128])
    hidden, width, top_k = draw.randint(8, 90), draw.randint(8, 70), draw.randint(1, min(8, experts // 2))
    tokens = draw.randint(1, (4 if seed % 4 else 16) if few else 100)
    tiles = [Tile(draw.choice([32, 64]), draw.choice([16, 32, 64]), 2) for _ in range(3)]
    choices = {"router_split": [1, 2, 8], "tail": [0, rows // 2], "warps": [4, 8, 16], "group": [1, 3, 8]}
    choices |= dict.fromkeys(("woven", "ahead"), (False, True)) | {"fma": (False, few)}
    config = Config(few, rows, *tiles, **{name: draw.choice(values) for name, values in choices.items()})

    if direct_columns(
        direct := replace(config, direct=True), Shape(hidden, width, experts, top_k), bucket(tokens)
    ):
        config = direct
    if seed % 3 == 0:
        config = cases.chained(config)

    options = cases.every_option(hidden, width, experts)
    options |= {"expert_map": torch.randint(-1, experts, (experts,)), "weight_on_input": True}
    options = {name: value for name, value in options.items() if draw.random() < 0.5}
    routes = {"ids": torch.randint(-1, experts, (tokens, top_k)), "weights": torch.rand(tokens, top_k)}
    call = draw.choice([{}, {"logits": torch.randn(tokens, experts)}, routes])
    call |= draw.choice([{}, {"valid": torch.tensor(draw.randint(0, tokens))}])
    router, *halves, down = cases.weights(hidden, width, experts)
    parameters = [router, *torch.cat(halves, 1).chunk(2, 1), down]
    with (
        registry.override(
            backend="triton", config=config, grid=draw.randint(2, 9), chunk=draw.choice([None, 24])
        ),
        Race(seed, draw.choice([None, 2])).installed(),
    ):
        cases.check(torch.randn(tokens, hidden), parameters, top_k, call, **options)


@pytest.mark.parametrize("seed", range(8))
def test_random_configs_with_adapters(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    few, hidden, width, rows = (
        seed % 2 == 0,
        draw.randint(40, 90),
        draw.randint(40, 70),
        draw.choice([32, 64]),
    )
    tokens = draw.randint(1, 4 if few else 60)
    tiles = [Tile(draw.choice([32, 64]), draw.choice([16, 64]), 2) for _ in range(3)]
    choices = {
        "router_split": [1, 4],
        "tail": [0, rows // 2],
        "group": [1, 3],
        "direct": [few and seed % 4 == 0],
    }
    choices |= dict.fromkeys(("woven", "ahead"), (False, True))
    config = Config(few, rows, *tiles, **{name: draw.choice(values) for name, values in choices.items()})
    config = cases.chained(config) if seed in (3, 4, 5) else config
    options = cases.every_option(hidden, width, E, weightless=cases.weightless(cases.EVERY_CONTROL))
    router, *halves, down = cases.weights(hidden, width, E, weightless=cases.weightless(cases.EVERY_CONTROL))
    options |= cases.EVERY_CONTROL
    layer, call = fused_moe.MoE(router, *torch.cat(halves, 1).chunk(2, 1), down, K, **options), {}
    if seed < 6:
        layer = adapted.with_factors(layer, draw.randint(1, 80))
    else:
        layer = fused_moe.reduce_rank(layer, 16)[0]
    if seed < 4:  # a capacity would couple the tokens of different slots, which the oracle takes apart
        options["capacity_factor"], call["adapters"] = None, torch.randint(-1, 3, (tokens,))
        layer.set_controls(capacity_factor=None)
    with (
        registry.override(backend="triton", config=config, grid=draw.randint(2, 9), chunk=24),
        Race(seed, draw.choice([None, 2])).installed(),
    ):
        adapted.check(layer, torch.randn(tokens, hidden), options, **call)


def test_routing_alone_in_chunks():
    x, router = torch.randn(40, H), cases.randn(E, H)
    with registry.override(backend="triton", config=cases.MANY, chunk=14, grid=5), Race(0).installed():
        ids, _ = torch.ops.fused_moe.route(x, router, K)
    assert torch.equal(ids.long(), (x @ router.T).topk(K).indices)


@functools.cache
def pieces():
    """Each wait, release and barrier, and the scenarios that reach it."""
    found = {}
    for name in (
        "few, all empty",
        "few, every option",
        "direct, every option",
        "many",
        "chunks, every option",
        "chunks, 8 bits",
        "chunks, controls",
        "direct, adapters",
        "few, reduced",
        "one token, fma",
        "chunks, chained",
        "chunks, reordered",
    ):
        race = Race(0)
        run(name, race)
        for piece in race.seen:
            found.setdefault(piece, []).append(name)
    return found


def test_the_scenarios_reach_every_wait_and_barrier_in_the_source():
    in_source = {
        f"{kind} {path.name}:{number}"
        for path in KERNELS.rglob("*.py")
        if path.parent.name != "backward"
        for number, line in enumerate(path.read_text().splitlines(), 1)
        for kind in re.findall(
            r"(?:sync\.|tl\.debug_)(wait|barrier)\(", line.replace("sync.collect", "sync.wait")
        )
    }
    assert in_source == {piece for piece in pieces() if not piece.startswith("release")}


def caught(piece):
    for seed in range(4):
        for name in pieces()[piece]:
            try:
                run(name, Race(seed, removed=piece))
            except Fault:
                return True
    return False


@pytest.mark.parametrize("kind", ["wait", "release", "barrier"])
def test_removing_any_piece_is_caught(kind):
    of_kind = sorted(piece for piece in pieces() if piece.startswith(kind))
    assert of_kind and [piece for piece in of_kind if not caught(piece)] == []

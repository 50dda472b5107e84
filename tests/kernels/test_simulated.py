"""Layers through the real launcher and the compiled PTX of each generation of GPU, against float64."""

import ast
import functools
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import fused_moe
from fused_moe.config import tables
from fused_moe.runtime import registry
from tests.gpusim import CARDS, simulated
from tests.gpusim.layers import Layer
from tests.support import adapted, cases, oracle, schemes

pytestmark = pytest.mark.simulator

KERNELS = Path(fused_moe.__file__).with_name("kernels")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


class Case(NamedTuple):
    card: str
    tokens: int
    scheme: str = ""
    dtype: torch.dtype = BF16
    extra: str = ""
    sizes: tuple[int, int, int, int] = (256, 128, 8, 2)  # H, I, E, k

    def __str__(self):
        parts = self.card, self.tokens, self.scheme, str(self.dtype).removeprefix("torch."), self.extra
        return "-".join(str(part).replace(" ", "_") for part in parts if part)


TCGEN05 = ("b200", "b300")  # the cards that an old Triton is declined on
RAGGED = 200, 72, 6, 3
SAMPLE = [
    Case("a100", 3, "fp8 block"),  # it has no instruction to convert FP8
    Case("h200", 100, "int8 128", F16),
    Case("h200", 1, extra="timeline", sizes=(512, 128, 32, 4)),
    Case("h200", 300),
    Case("h200", 2, "int4 128", sizes=(512, 256, 8, 2)),
    Case("h200", 70, "fp8 block", extra="8-bit"),
    Case("h200", 20, extra="every option", sizes=RAGGED),
    Case("h200", 12, extra="adapters"),
    Case("a100", 150, dtype=F16, sizes=RAGGED),
    Case("a100", 40, "int8 channel", extra="8-bit"),
    Case("l40s", 1, "Q4_K", sizes=(256, 256, 8, 2)),
    Case("l40s", 30, "fp8 block", extra="8-bit"),
    Case("l40s", 5, dtype=F32, extra="controls", sizes=RAGGED),
    Case("b200", 1),
    Case("b200", 300),
    Case("b200", 90, "mxfp4"),
    Case("b200", 70, "fp8 block", extra="8-bit"),
    Case("b300", 260, dtype=F16, sizes=RAGGED),
    Case("rtx5090", 4, "nvfp4"),
    Case("rtx5090", 200, extra="chunks"),
    Case("h200", 40, "exl2", F16),
    Case("h200", 12, "exl2", sizes=(512, 256, 16, 2)),  # sliced tiles of copies
    Case("a100", 2, "nf4"),
    Case("h200", 128, "int4 128", sizes=(256, 128, 4, 2)),  # tiles of 80
    Case("h200", 3, extra="adapters", sizes=(512, 128, 8, 2)),  # woven, with A in two parts
]


def build(case):
    """The layer, and the keywords that it was built with."""
    hidden, width, experts, top_k = case.sizes
    options = {}
    if case.extra == "every option":
        options = cases.every_option(hidden, width, experts, case.dtype)
    elif case.extra == "controls":
        options = cases.EVERY_CONTROL
    router, gate, up, down = cases.weights(hidden, width, experts, case.dtype, cases.weightless(options))
    if case.scheme:
        matrices = [schemes.random(case.scheme, *each.shape) for each in (gate, up, down)]
    else:
        matrices = *torch.cat((gate, up), 1).chunk(2, 1), down
    layer = fused_moe.MoE(router, *matrices, top_k, quantize_activations=case.extra == "8-bit", **options)
    return adapted.with_factors(layer) if case.extra == "adapters" else layer, options


@functools.cache
def checked(case):
    """A case's run. The second call meets the counters that the first one left, and other delays."""
    torch.manual_seed(SAMPLE.index(case))
    (layer, options), x = build(case), torch.randn(case.tokens, case.sizes[0]).to(case.dtype)
    call = {"adapters": torch.arange(case.tokens) % 4 - 1} if case.extra == "adapters" else {}
    timeline = fused_moe.timeline.Timeline() if case.extra == "timeline" else None
    with (
        simulated(case.card, jitter_ns=500) as gpu,
        registry.override(timeline=timeline, chunk=80 if case.extra == "chunks" else None),
        torch.no_grad(),
    ):
        if reason := registry.choose(layer.spec.shape, case.tokens, x.device).declined.get("triton"):
            assert case.card in TCGEN05 and "needs Triton 3.7.1" in reason, reason
            pytest.skip(reason)
        first = layer(x, **call)
        gpu.settings["seed"] += 1
        second = layer(x, **call)
    assert len(gpu.runs) == 2 and torch.equal(first, second)
    error = oracle.error(first, adapted.expected(layer, x, options, **call))
    assert error < (0.08 if case.extra == "8-bit" else cases.TOLERANCE[case.dtype]), error
    return gpu.runs[0]


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_a_layer_matches_float64(case):
    run = checked(case)
    assert run.code.metadata.target.arch == CARDS[case.card].capability
    assert bool(run.code.arguments["layer.routed.scale_group"]) == (case.extra == "8-bit")
    assert run.code.arguments["tiling.chunked"] == (case.extra == "chunks")


def inline_ptx():
    """(file:line, opcode) for each statement of inline PTX in the kernel. An empty one has no opcode."""
    for path in KERNELS.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            nodes = list(ast.walk(function)) if isinstance(function, ast.FunctionDef) else []
            named = {
                ast.unparse(each.target): each.value for each in nodes if isinstance(each, ast.AnnAssign)
            }
            for call in nodes:
                if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("inline_asm_elementwise"):
                    text = named.get(ast.unparse(call.args[0]), call.args[0])
                    pieces = [each.value for each in ast.walk(text) if isinstance(each, ast.Constant)]
                    assert pieces, f"{path.name}:{call.lineno} does not show its PTX"
                    opcodes = re.findall(r"(?:^|;)[{\s]*(?:@!?\w+\s+)?([a-z][\w.:]*\w)", ";".join(pieces))
                    yield from ((f"{path.name}:{call.lineno}", opcode) for opcode in opcodes or [""])


def covers(run, source, opcode):
    if not opcode:  # it only steers the compiler
        name, line = source.split(":")
        return re.search(rf'{re.escape(name)}":{line}:', run.code.files["ttgir"].read_text())
    ran = {f".{'.'.join(each.name)}." for each in run.executed if each.source == source}
    return any(f".{opcode}." in each for each in ran)


def test_the_sample_runs_every_line_of_inline_ptx():
    missing = set(inline_ptx())
    calls = sum(path.read_text().count("inline_asm") for path in KERNELS.rglob("*.py"))
    assert len({source for source, _ in missing}) == calls > 0
    for case in SAMPLE:
        if missing and case.card not in TCGEN05:
            missing = {each for each in missing if not covers(checked(case), *each)}
    assert not missing, sorted(missing)


def table_entries():
    for path in sorted(tables.SHIPPED.glob("*.json")):
        for tokens in tables.read_any(path)[2]:
            yield pytest.param(path, int(tokens), id=f"{path.stem}-{tokens}")


@functools.lru_cache(1)
def real_size(shape):
    return Layer(shape)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("path", "bucket"), list(table_entries()))
def test_a_shipped_table_entry_matches_float64(path, bucket):
    card, shape, _ = tables.read_any(path)
    layer = real_size(shape)
    x = layer.tokens(bucket if bucket <= 256 else bucket // 2 + 1)  # the shortest call of a long bucket
    with simulated(jitter_ns=200, **vars(card)) as gpu:
        assert registry.choose(shape, len(x), x.device).origin == str(path)
        y = layer.module(x)
    assert len(gpu.runs) == 1 and layer.module.spec.shape == shape
    assert (error := layer.error(x, y)) < layer.tolerance, error

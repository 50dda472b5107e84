"""Training steps through the real launcher and the compiled PTX of each card, and its machine code."""

from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton

import fused_moe
from fused_moe.config.backward import BackwardConfig
from fused_moe.config.config import Config, Tile
from fused_moe.runtime import offline, registry, warming
from tests.gpusim import simulated
from tests.support import exact_gradients as exact
from tests.support import hazards
from tests.support.offline import k_loops

pytestmark = pytest.mark.simulator

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
RAGGED = 200, 72, 6, 3


class Case(NamedTuple):
    card: str
    tokens: int
    dtype: torch.dtype = BF16
    scheme: str = ""
    rank: int = 0
    everything: bool = False
    layout: str = "halves"
    sizes: tuple[int, int, int, int] = (256, 256, 4, 2)  # H, I, E, k

    def __str__(self):
        parts = (
            *self[:2],
            str(self.dtype)[6:],
            self.scheme,
            self.rank,
            "everything" * self.everything,
            self.layout,
        )
        return "-".join(str(part).replace(" ", "_") for part in parts if part)


QUICK = [Case("h200", 5, scheme="int4 128")]
SLOW = [
    Case("h200", 300),
    Case("h200", 1, F16, layout="apart"),
    Case("h200", 100, scheme="int4 128", rank=16),
    Case("h200", 400, F16, "fp8 block"),
    Case("h200", 30, scheme="Q4_K", sizes=(256, 72, 4, 2)),
    Case("h200", 20, rank=5, everything=True, sizes=RAGGED),
    Case("h100", 150, everything=True, layout="transposed", sizes=RAGGED),
    Case("h100", 20, F32, layout="interleaved", sizes=RAGGED),
    Case("a100", 200),
    Case("a100", 40, scheme="fp8 block", rank=8),
    Case("rtx3090", 200, F16, layout="apart"),
    Case("l40s", 9, scheme="int8 channel"),
    Case("l40s", 400, scheme="Q6_K"),
    Case("b200", 300),
    Case("b200", 90, scheme="mxfp4", rank=16),
    Case("b300", 20, F16, sizes=RAGGED),
    Case("rtx5090", 200, sizes=RAGGED),
    Case("rtx5090", 4, scheme="nvfp4"),
]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)], ids=str
)
def test_a_step_matches_float64_and_its_code_is_sound(case):
    torch.manual_seed(0)
    build = exact.everything if case.everything else exact.plain
    problem = build(
        case.dtype, case.tokens, case.sizes, scheme=case.scheme, rank=case.rank, layout=case.layout
    )
    with simulated(case.card, jitter_ns=500, sms=12) as gpu:
        if reason := registry.choose(problem.layer.spec.shape, 1, torch.device("cpu")).declined.get("triton"):
            assert "needs Triton 3.7.1" in reason, reason
            pytest.skip(reason)
        first = problem.forward().gradients()
        gpu.settings["seed"] += 1  # the second pass meets other delays, and the counters that the first left
        second = problem.gradients()
    assert len(gpu.runs) == 3 and all(torch.equal(first[name], second[name]) for name in first)
    problem.check(first)
    code = offline.instructions(SimpleNamespace(asm={"cubin": gpu.runs[1].code.files["cubin"].read_bytes()}))
    assert hazards.clobbers(code) == []
    loops = k_loops(code, "FFMA") if case.dtype == F32 else k_loops(code)
    assert loops and not [line for loop in loops for line in loop if "STL" in line or "LDL" in line]


@pytest.mark.slow
def test_kernels_that_need_more_shared_memory_than_was_estimated_still_run():
    torch.manual_seed(0)
    problem, deep, small = exact.plain(BF16, 40, (256, 256, 4, 2)), Tile(128, 128, 4), Tile(64, 32, 3)
    forced = {
        "config": Config(False, 64, small, deep, small),
        "backward": BackwardConfig(64, deep, small, small, 64),
    }
    with (
        simulated("l40s", sms=4) as gpu,
        mock.patch("fused_moe.config.limits.shared_bytes", return_value=0),
        mock.patch("fused_moe.config.backward.shared_bytes", return_value=0),
        registry.override(**forced),
    ):
        found = problem.forward().gradients()
    assert len(gpu.runs) == 2
    problem.check(found)


@pytest.mark.slow
def test_after_warmup_no_training_step_compiles():
    layer, compiled = exact.plain(BF16, 1, (64, 64, 4, 2)).layer, []
    with (
        simulated("h200", sms=4),
        mock.patch.object(warming, "BUCKETS", (16, 32)),
        mock.patch.object(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name)),
    ):
        fused_moe.warmup(layer, backward=True)
        assert "moe_backward" in compiled
        compiled.clear()
        for tokens in (9, 16, 17, 32):
            layer(torch.randn(tokens, 64).bfloat16().requires_grad_()).sum().backward()
    assert compiled == []

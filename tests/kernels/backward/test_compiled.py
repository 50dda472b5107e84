"""What the compiler makes of the backward kernel at real sizes."""

import re

import pytest

from fused_moe.bench.presets import PRESETS
from fused_moe.config import backward
from fused_moe.config.config import BUCKETS, CARDS
from fused_moe.core.call import Call
from fused_moe.core.roles import MATRICES
from fused_moe.core.spec import Shape
from fused_moe.runtime import offline
from fused_moe.runtime.backward.examples import example
from tests.support import hazards
from tests.support.offline import k_loops, variant

QWEN, INT4 = Shape(2048, 768, 128, 8), Shape(2048, 768, 128, 8, format="uint4")
slow = pytest.mark.slow
CASES = [
    pytest.param("h100", QWEN, 16, "plain"),
    *(pytest.param(card, QWEN, 8192, "plain", marks=slow) for card in CARDS if card != "h200"),
    pytest.param("h100", QWEN, 256, "separate", marks=slow),
    pytest.param("h100", QWEN, 8192, "interleaved", marks=slow),
    pytest.param("h100", INT4, 1024, "adapters, fp32", marks=slow),
    pytest.param("h100", INT4, 8192, "plain", marks=slow),
    pytest.param("l40s", INT4, 1024, "plain", marks=slow),
    pytest.param("b200", INT4, 1024, "plain", marks=slow),
    pytest.param("h100", Shape(2048, 128, 512, 10, shared_width=128), 8192, "plain", marks=slow),
]


@pytest.mark.simulator  # for its process, in which the interpreter is off
@pytest.mark.parametrize(("card", "shape", "tokens", "name"), CASES)
def test_default_configs(card, shape, tokens, name):
    card, call = CARDS[card], Call(*variant(name, shape, tokens))
    trained = [
        key for key in call.tensors if key.endswith(("_a", "_b")) or (key in MATRICES and not shape.format)
    ]
    config = backward.heuristic(card, shape, tokens)
    kernel = offline.compile_backward(card, config, example(call, trained))
    code, resources = offline.instructions(kernel), offline.resources(kernel, card)
    print(config, resources)
    assert resources.shared <= card.shared and resources.resident >= config.programs, resources
    assert hazards.clobbers(code) == []
    loops = k_loops(code)
    assert loops and not [line for loop in loops for line in loop if "STL" in line or "LDL" in line]
    assert not [line for line in code if re.search(r"(RED|ATOM)\S*\.(F16|BF16|F32)", line)], "a float atomic"
    # A loop whose pipelining failed waits for a copy that it has just started.
    assert not re.search(r"async_wait %\S+ \{num = 0", kernel.asm["ttgir"])
    if name != "interleaved":  # whose halves have gradients of their own here
        assert not [line for loop in loops for line in loop if re.search(r"\bLDG\.", line)], (
            "a load that waits"
        )


@pytest.mark.parametrize("card", CARDS)
def test_the_default_config_is_legal(card):
    shapes = [*PRESETS.values(), INT4, Shape(8, 8, 2, 1, "float32"), Shape(200, 24, 1024, 16, format="e4m3")]
    for shape in shapes:
        for tokens in BUCKETS:
            backward.check(backward.heuristic(CARDS[card], shape, tokens), CARDS[card], shape)

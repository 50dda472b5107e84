import json

import pytest
import torch

import fused_moe
from fused_moe.runtime import registry
from tests.support import cases


def test_records_every_item_in_order(kernel, tmp_path):
    x, parameters = torch.randn(20, 32), cases.weights(32, 16, 2)
    with registry.override(config=cases.MANY, grid=3), fused_moe.timeline.record() as timeline:
        cases.check(x, parameters, 2)
        cases.check(x, parameters, 2)
    spans = [span for span in timeline.spans() if span.launch == 1]
    counts = {"logits": 4, "select": 3, "assign": 3, "gate/up": 2, "down": 4, "combine": 1}
    assert [span.phase for span in spans] == [phase for phase, count in counts.items() for _ in range(count)]
    assert [span.ticket for span in spans] == list(range(17))
    assert all(0 <= span.drawn <= span.ready <= span.done and span.program < 3 for span in spans)
    assert spans[-1].ready >= max(span.ready for span in spans[:-1])

    lines = timeline.summary().splitlines()
    assert [line.split()[1:3] for line in lines[1:7]] == [
        [phase, str(count)] for phase, count in counts.items()
    ]
    timeline.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == 2 * 2 * 17 and {event["name"] for event in events} == {"wait", *counts}
    assert all(event["ph"] == "X" and event["dur"] >= 0 for event in events)


@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_tracing_keeps_the_result_with_every_option(kernel, tokens):
    x, layer = (
        torch.randn(tokens, 32),
        fused_moe.MoE(*cases.weights(32, 16, 4), 2, **cases.every_option(32, 16, 4)),
    )
    with fused_moe.timeline.record() as timeline:
        traced = layer(x)
    assert torch.equal(traced, layer(x))
    assert {"norm", "shared gate/up", "shared down"} < {span.phase for span in timeline.spans()}
    assert {span.launch for span in timeline.spans()} == {0}


def test_says_when_nothing_was_recorded():
    with fused_moe.backend("torch"), fused_moe.timeline.record() as timeline:
        fused_moe.MoE(*cases.weights(), 2)(torch.randn(1, 64))
    with pytest.raises(ValueError, match="no call went through the Triton kernel"):
        timeline.summary()

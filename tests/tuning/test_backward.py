"""`tune --backward`, and the tables that it writes."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from fused_moe.bench.presets import PRESETS
from fused_moe.bench.workload import WrongOutput
from fused_moe.cli.main import main
from fused_moe.config import backward, tables
from fused_moe.config.config import CARDS, INTERPRETER
from fused_moe.core.call import Call
from fused_moe.core.shapes import plain_call
from fused_moe.core.spec import Shape
from fused_moe.runtime.backward import plans
from fused_moe.tuning.backward import BackwardHarness, around

TINY, QWEN, H100 = Shape(16, 16, 2, 1), PRESETS["qwen3-30b"], CARDS["h100"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(tables.CACHE_VARIABLE, str(tmp_path))
    (tmp_path / "backward").mkdir()
    return tmp_path


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_neighbour_is_new_and_legal(card):
    for shape in (QWEN, replace(QWEN, format="uint4"), TINY):
        for tokens in (1, 8192):
            start = backward.heuristic(card, shape, tokens)
            reached = [config for _, config in around(start, card, shape, tokens)]
            assert len(reached) > 5 and start not in reached
            for config in reached:
                backward.check(config, card, shape)


def chosen(tokens):
    return plans.config_for(H100, Call(*plain_call(QWEN, tokens)).describe(), tokens)


def test_a_table_serves_its_buckets_and_a_damaged_one_costs_a_warning(folder):
    path, default = folder / tables.BACKWARD.file_name(H100, QWEN), backward.heuristic(H100, QWEN, 1024)
    for tokens, sweep in ((1024, 2), (16, 4)):
        tables.BACKWARD.store(path, H100, QWEN, tokens, replace(default, sweep=sweep), {})
    assert chosen(1000) == replace(default, sweep=2)
    assert chosen(2000) == backward.heuristic(H100, QWEN, 2048)
    path.write_text(path.read_text().replace('"sweep": 2', '"sweep": 3'))
    with pytest.warns(tables.TableWarning, match="bucket '1024' .* sweep"):
        assert chosen(1000) == default
        assert chosen(16).sweep == 4


@pytest.mark.interpreter
def test_the_harness_refuses_a_wrong_gradient():
    harness, real = BackwardHarness(INTERPRETER, TINY, torch.device("cpu"), 240), plans.experts
    config = backward.heuristic(INTERPRETER, TINY, 4)
    harness.check(4, config)
    with (
        mock.patch.object(
            plans, "experts", lambda *call: (found := real(*call)) | {"down": found["down"] * 1.1}
        ),
        pytest.raises(WrongOutput, match="down"),
    ):
        harness.check(4, config)


@pytest.mark.slow
@pytest.mark.interpreter
def test_the_command_writes_a_table_that_calls_then_use(folder):
    sizes = ["--hidden", "16", "--width", "16", "--experts", "2", "--top-k", "1"]
    assert main(["tune", "--backward", *sizes, "--tokens", "4", "--candidates", "2"]) == 0
    assert tables.BACKWARD.lookup(INTERPRETER, TINY, 4)[1].is_relative_to(folder)
    assert tables.lookup(INTERPRETER, TINY, 4) is None

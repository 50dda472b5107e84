"""`fused-moe check`, on a sound kernel and on a card whose products are wrong or never end."""

import itertools
import time
from unittest import mock

import pytest
import torch

from fused_moe.bench.pool import watched
from fused_moe.bench.presets import PRESETS
from fused_moe.bench.workload import Workload, WrongOutput
from fused_moe.cli.main import main
from fused_moe.runtime import registry
from fused_moe.tuning import selftest
from fused_moe.tuning.selftest import Check
from tests.support.fake_cuda import fake_cuda

TINY, CPU = PRESETS["tiny"], torch.device("cpu")
TUNE = ["check", "tiny", "--tokens", "1", "--candidates", "2", "--budget", "500"]


def products(change):
    """In the interpreter, `change` gets the result of every `tl.dot`."""
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def changed(*arguments):
        change((result := dot(*arguments)).data)
        return result

    return mock.patch.object(InterpreterBuilder, "create_dot", changed)


def miscounts(layer, batch):
    with products(lambda sums: sums.__imul__(1.1)):
        selftest.forward(layer, batch)


def hangs(layer, batch):
    with products(lambda _: time.sleep(600)), watched(0.5):
        selftest.forward(layer, batch)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.slow
def test_a_sound_kernel_passes_and_is_tuned(cache, capsys):
    assert main(TUNE) == 0
    shown, (table,) = capsys.readouterr().out, cache.glob("*.json")
    assert "FAILED" not in shown and "Every check passed" in shown and str(table) in shown


@pytest.mark.interpreter
def test_a_wrong_result_and_a_hang_are_reported_and_nothing_is_tuned(cache, monkeypatch, capsys):
    listed = [Check(function, TINY, 1) for function in (miscounts, hangs, selftest.forward)]
    monkeypatch.setattr(selftest, "checks", lambda _: listed)
    assert main(TUNE) == 1
    shown = capsys.readouterr()
    wrong, hung = shown.out.splitlines()[1:]
    assert wrong.startswith("FAILED") and "a token is off by" in wrong and "hung for" in hung
    assert "nothing was tuned" in shown.err and not any(cache.iterdir())


@pytest.mark.interpreter
def test_wrong_products_in_the_backward_kernel_alone_are_found():
    def change(sums):
        sums *= 1.1 if torch._C._current_graph_task_id() >= 0 else 1

    with products(change), pytest.raises(WrongOutput, match="the gradient of"):
        Check(selftest.backward, TINY, 2).run(CPU, 600)


@pytest.mark.parametrize("lost", [None, 7])
def test_a_replay_that_writes_nothing_is_found(lost, monkeypatch):
    monkeypatch.setattr(selftest, "REPLAYS", 10)
    monkeypatch.setattr(selftest, "BUSY_SIDE", 8)
    workload, turns = Workload(TINY, CPU, most=1), itertools.count()
    with fake_cuda(), mock.patch("torch.cuda.Stream"), registry.backend("torch"):
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(
            torch.cuda.CUDAGraph, "replay", lambda graph: next(turns) == lost or replay(graph)
        )
        with pytest.raises(WrongOutput, match="1 of 10 replays") if lost else torch.no_grad():
            selftest.replays(workload.layers[0], workload.batch(3, most=2))


def test_bad_input_stops_it_before_any_check(capsys):
    assert main(["check", "--budget", "0"]) == 2
    shown = capsys.readouterr()
    assert "--budget must be positive" in shown.err and not shown.out

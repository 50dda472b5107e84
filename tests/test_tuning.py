"""The tuner's real processes, checks and files, around layers whose faults and times the test chooses."""

import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fused_moe
from fused_moe import cli, registry, tables
from fused_moe.config import BUCKETS, CARDS, Config, check
from fused_moe.heuristics import heuristic
from fused_moe.shapes import PRESETS
from fused_moe.tuning import command, moves, workers
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.rig import ROUNDS, Rig
from fused_moe.tuning.search import Search, Trial, clearly_faster, kernel_for

CARD, SHAPE, TOKENS = CARDS["h100"], PRESETS["tiny"], 32
DEFAULT = heuristic(CARD, SHAPE, TOKENS)


def variant(group):
    return replace(DEFAULT, group=group)


# What a config does is written in its `group`. Each faulty one would be the fastest.
GOOD, MARGINAL, LUCKY, WRONG_AT_33 = 101, 102, 103, 104
FAULTS = {
    201: "RuntimeError: cannot compile",
    202: "crashed with exit code -9",
    203: "spills registers",
    204: "too much shared memory",
    205: "WrongOutput",
    206: "WrongOutput",
    207: "WrongOutput",
    208: "RuntimeError: illegal memory access",
    209: "crashed with exit code -9",
    210: "hung for",
}
_poisoned = False


@dataclass(frozen=True)
class Scripted(Rig):
    log: Path
    broken_default: bool = False

    def build(self, config, tokens):
        if config.group == 201:
            raise RuntimeError("cannot compile")
        if config.group == 202:
            os.kill(os.getpid(), signal.SIGKILL)
        return SimpleNamespace(
            stack=64 * (config.group == 203), shared=1 << (20 if config.group == 204 else 10)
        )

    def layers(self, config):
        def spoil(layer):
            def call(x):
                global _poisoned
                _poisoned |= config.group == 208 or (self.broken_default and config == DEFAULT)
                if _poisoned:  # as in CUDA, for the rest of the process
                    raise RuntimeError("illegal memory access")
                if config.group == 209:
                    os.kill(os.getpid(), signal.SIGKILL)
                if config.group == 210:
                    time.sleep(3600)
                with fused_moe.backend("torch"):
                    y = layer(x)
                if config.group == 205 or (config.group, len(x)) in ((206, 17), (WRONG_AT_33, 33)):
                    y[-1] = 0
                return y + 0 * torch.empty_like(y) if config.group == 207 else y

            return call

        return [spoil(layer) for layer in super().layers(config)]

    def time(self, tokens, config, give_up):
        with self.log.open("a") as log:
            print(config.group, give_up, file=log)
        us = super().time(tokens, config, give_up)
        return 50 if config.group == LUCKY else us

    def timer(self, tokens, config):
        self.check(tokens, config)
        us = (
            10
            if config.group in FAULTS
            else {GOOD: 80, WRONG_AT_33: 80, MARGINAL: 98.5}.get(config.group, 100)
        )
        return lambda give_up: us


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_CACHE", str(tmp_path))
    return tmp_path / tables.file_name(CARD, SHAPE)


def tune(path, groups, timeout=60, **script):
    search = Search(CARD, SHAPE, [TOKENS], limit=1)
    for group in groups:
        search.enter(Trial(TOKENS, variant(group), "test"))
    rig = Scripted(CARD, SHAPE, torch.device("cpu"), timeout, path.with_name("log"), **script)
    assert command.tune(rig, search, path, budget=500, jobs=2)
    return search


def timed(path):
    return [tuple(map(float, line.split())) for line in path.with_name("log").read_text().splitlines()]


def test_every_kind_of_fault_is_skipped_and_the_best_sound_config_wins(path, capsys):
    search = tune(path, [*FAULTS, GOOD, MARGINAL], timeout=5)
    assert tables.lookup(CARD, SHAPE, TOKENS) == (variant(GOOD), path)
    assert {kernel.config.group for kernel in search.failures} == set(FAULTS)
    report = capsys.readouterr().out
    for group, reason in FAULTS.items():
        assert reason in search.failures[kernel_for(variant(group), TOKENS)]
        assert reason in report
    assert {group for group, _ in timed(path)}.isdisjoint((201, 202, 203, 204))
    measured = json.loads(path.read_text())["buckets"][str(TOKENS)]["measured"]
    assert (measured["us"], measured["default_us"]) == (80, 100)
    assert not Journal(path).path.exists()


def test_the_default_stays_against_a_small_gain_and_a_lucky_timing(path):
    tune(path, [MARGINAL, LUCKY])
    assert tables.lookup(CARD, SHAPE, TOKENS) == (DEFAULT, path)
    assert dict(timed(path))[MARGINAL] <= 115  # a slow config would have been cut short


def test_a_default_that_fails_is_reported_and_replaced(path, capsys):
    tune(path, [MARGINAL], broken_default=True)
    assert tables.lookup(CARD, SHAPE, TOKENS)[0] == variant(MARGINAL)
    assert "the default failed: RuntimeError: illegal memory access" in capsys.readouterr().out


def test_an_earlier_winner_must_be_beaten_to_go(path):
    tables.store(path, CARD, SHAPE, TOKENS, variant(GOOD), {})
    tune(path, [MARGINAL])
    assert tables.lookup(CARD, SHAPE, TOKENS)[0] == variant(GOOD)


def test_a_config_that_fails_in_one_bucket_wins_in_none(path):
    search = Search(CARD, SHAPE, [TOKENS, 2 * TOKENS], limit=1)
    for tokens in search.trials:
        search.enter(Trial(tokens, variant(WRONG_AT_33), "test"))
    rig = Scripted(CARD, SHAPE, torch.device("cpu"), 60, path.with_name("log"))
    assert command.tune(rig, search, path, budget=500, jobs=1)
    assert tables.read_configs(path, CARD, SHAPE)[0] == search.defaults


def test_a_budget_too_short_for_a_race_writes_no_table(path, capsys):
    rig = Scripted(CARD, SHAPE, torch.device("cpu"), 60, path.with_name("log"))
    assert not command.tune(rig, Search(CARD, SHAPE, [TOKENS]), path, budget=1e-6, jobs=1)
    assert "Time ran out" in capsys.readouterr().out
    assert not path.exists()


def alive(process_group):
    states = [path.read_text().rpartition(")")[2].split() for path in Path("/proc").glob("[0-9]*/stat")]
    return any(int(group) == process_group and state != "Z" for state, _, group, *_ in states)


def until(condition):
    deadline = time.monotonic() + 200
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except (FileNotFoundError, ProcessLookupError):
            pass
        time.sleep(0.1)
    pytest.fail("waited in vain")


def test_a_killed_run_leaves_no_process_and_the_next_resumes(path):
    script = (
        f"import pathlib, sys, test_tuning as t; t.tune(pathlib.Path(sys.argv[1]), [{GOOD}, 205, 210], 3600)"
    )
    search_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    tuner = subprocess.Popen(
        [sys.executable, "-c", script, path],
        env=os.environ | {"PYTHONPATH": search_path},
        start_new_session=True,
    )
    try:
        until(lambda: 210 in dict(timed(path)))
    finally:
        tuner.kill()
        tuner.wait()
    until(lambda: not alive(tuner.pid))
    with Journal(path).path.open("a") as journal:
        journal.write('\n{"version": 1, "tok')
    path.with_name("log").unlink()
    tune(path, [GOOD, 205, MARGINAL])
    assert [group for group, _ in timed(path)] == [MARGINAL]
    assert tables.lookup(CARD, SHAPE, TOKENS)[0] == variant(GOOD)


def test_failures_are_forgotten_if_nothing_ever_ran(path):
    Journal(path).failed(kernel_for(DEFAULT, TOKENS), "no C compiler")
    search = Search(CARD, SHAPE, [TOKENS])
    Journal(path).replay(search)
    assert not search.failures


def test_a_worker_takes_new_jobs_after_a_failure():
    worker = workers.Worker()
    try:
        assert worker.call(math.sqrt, -1).reason.startswith("ValueError")
        assert worker.call(math.sqrt, 9) == 3
    finally:
        worker.stop()


def test_noise_alone_rarely_unseats_the_default():
    draw = random.Random(0)

    def wins(mean, noise):
        def times(mean):
            return [draw.gauss(mean, noise) for _ in range(ROUNDS)]

        return sum(clearly_faster(times(mean), times(100)) for _ in range(2000))

    assert wins(100, noise=10) <= 10
    assert wins(99, noise=0.1) == 0
    assert wins(95, noise=1) >= 1990


@pytest.mark.parametrize("card", CARDS)
def test_moves_are_legal_and_reach_every_field(card):
    card, changed = CARDS[card], set()
    quantized = replace(PRESETS["olmoe"], format="int8-a8")
    for shape in (PRESETS["qwen3-30b"], replace(PRESETS["gpt-oss-20b"], dtype="float32"), SHAPE, quantized):
        for tokens in (1, 16, 256, 8192):
            default = heuristic(card, shape, tokens)
            for _, config in moves.around(default, card, shape, tokens):
                check(config, card, shape, tokens)
                changed |= moves.difference(default, config).keys()
    hopper_only = {"tma", "prefetch", "pdl"} if card.capability < 90 else set()
    assert changed == {field.name for field in fields(Config)} - hopper_only


def test_the_search_shares_compiles_and_combines_wins():
    """Fifteen compiles at a time, eight times over, against a cost whose best needs several moves."""
    shape = PRESETS["qwen3-30b"]
    search, compiled = Search(CARD, shape, BUCKETS), set()

    def cost(tokens, config):
        wrong_schedule = config.few != (tokens <= 4)
        return 100 + 20 * wrong_schedule - 5 * config.prefetch - 5 * (config.tma == (tokens <= 256))

    for wave in range(8):
        while len({trial.kernel for trial in search.pending()} - compiled) < 15 and search.propose(wave < 6):
            pass
        for trial in search.pending():
            compiled.add(trial.kernel)
            trial.us = cost(trial.tokens, trial.config)
    assert len(compiled) <= 120
    assert sum(map(len, search.trials.values())) > 2 * len(compiled)
    assert [cost(tokens, search.leader(tokens)) for tokens in BUCKETS] == [90] * len(BUCKETS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--budget 0", "--budget must be positive"),
        ("--budget nan", "--budget must be positive"),
        ("--candidates 1", "at least 2"),
        ("--output /dev/null/tables", "cannot write to /dev/null/tables"),
    ],
)
def test_bad_arguments_stop_it_at_once(line, message, capsys):
    assert cli.main(["tune", "tiny", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_it_asks_for_a_gpu(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["tune", "tiny"]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err


NOTHING_LEFT_TO_COMPILE = """
import torch, triton
from fused_moe import compiled, config, shapes
from fused_moe.heuristics import heuristic
from fused_moe.tuning import rig, search

card, shape = config.CARDS["h100"], shapes.PRESETS["tiny"]
triton.runtime.driver.set_active(compiled._OfflineDriver(card))
compiles = []
triton.knobs.compilation.listener = lambda **details: compiles.append(details)
for tokens in (2, 64):
    default = heuristic(card, shape, tokens)
    rig.Rig(card, shape, torch.device("cuda"), 1).build(*search.kernel_for(default, tokens))
    for length in (tokens, tokens // 2 + 1):
        x = torch.empty(length, shape.hidden, dtype=torch.bfloat16)
        rig.Rig(card, shape, x.device, 1).load(default, x)
print(len(compiles))
"""


def test_the_compilers_build_the_very_kernels_that_are_timed():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, "-c", NOTHING_LEFT_TO_COMPILE], env=environment)
    assert int(output) == 2


def test_the_real_kernel_is_tuned_and_the_next_call_uses_the_table(kernel, path, capsys):
    device = torch.empty(0).device
    line = ["tune", "tiny", "--dtype", "float16", "--tokens", "2", "--candidates", "2", "--budget", "500"]
    assert cli.main(line) == 0
    assert not re.search(r"skipped \d+: (?!spills)", capsys.readouterr().out)
    table = Path(registry.choose(replace(SHAPE, dtype="float16"), 2, device).origin)
    assert table.parent == path.parent

    before = table.read_text()
    assert cli.main(line) == 0
    assert "already holds 1" in capsys.readouterr().out
    table.write_text(before.replace('"rows"', '"row"'))
    assert cli.main([*line, "--force"]) == 2
    assert str(table) in capsys.readouterr().err
    assert '"row"' in table.read_text()

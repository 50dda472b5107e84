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
from fused_moe.bench import pool as workers
from fused_moe.bench.presets import PRESETS, named
from fused_moe.cli import main as cli
from fused_moe.cli import tune as command
from fused_moe.config import tables
from fused_moe.config.config import BUCKETS, CARDS, Config, check
from fused_moe.config.heuristics import heuristic
from fused_moe.runtime import registry
from fused_moe.tuning import moves, scores, tuner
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
            stack=256 * (config.group == 203), shared=1 << (20 if config.group == 204 else 10)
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
            else {GOOD: 80, WRONG_AT_33: 80, MARGINAL: 99.5}.get(config.group, 100)
        )
        return lambda give_up: us


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_CACHE", str(tmp_path))
    return tmp_path / tables.file_name(CARD, SHAPE)


def task(path, search, timeout=60, kind=Scripted, **script):
    rig = kind(CARD, search.shape, torch.device("cpu"), timeout, path.with_name("log"), **script)
    return command.Task("test", rig, search, path.with_name(tables.file_name(CARD, search.shape)))


def tune(path, groups, timeout=60, jobs=2, move="test", **script):
    search = Search(CARD, SHAPE, [TOKENS], limit=1)
    for group in groups:
        search.enter(Trial(TOKENS, variant(group), move, DEFAULT))
    assert command.tune([task(path, search, timeout, **script)], budget=500, jobs=jobs)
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


@pytest.mark.parametrize(
    ("name", "winner"), [("h100", variant(GOOD)), ("h200", variant(GOOD)), ("b200", DEFAULT)]
)
def test_winners_on_cards_of_this_capability_must_be_beaten_to_go(path, name, winner):
    card = CARDS[name]
    tables.store(path.with_name(tables.file_name(card, SHAPE)), card, SHAPE, TOKENS, variant(GOOD), {})
    tune(path, [MARGINAL])
    assert tables.lookup(CARD, SHAPE, TOKENS)[0] == winner


def test_a_move_that_keeps_breaking_kernels_is_given_up(path, monkeypatch):
    monkeypatch.setattr(tuner, "_STRIKES", 1)
    search = tune(path, [205, 207], move="larger group")
    assert len(timed(path)) == 2
    assert sorted(reason[:9] for reason in search.failures.values()) == ["WrongOutp", "its move "]


class Relay(Scripted):
    """A bfloat16 layer's final lasts until a kernel of another layer is built."""

    def build(self, config, tokens):
        self.log.with_name(self.shape.dtype).touch()
        return super().build(config, tokens)

    def final(self, tokens, configs):
        with workers.watched(self.timeout):
            until(self.log.with_name("float16").exists)
        return super().final(tokens, configs)


def test_the_next_shape_compiles_while_this_one_is_timed(path):
    searches = [Search(CARD, shape, [TOKENS], limit=1) for shape in (SHAPE, replace(SHAPE, dtype="float16"))]
    searches[0].enter(Trial(TOKENS, variant(GOOD), "test"))
    assert command.tune([task(path, search, kind=Relay) for search in searches], budget=500, jobs=1)
    assert [tables.lookup(CARD, search.shape, TOKENS)[0] for search in searches] == [variant(GOOD), DEFAULT]


def test_the_first_moves_are_timed_after_the_budget_has_ended(path, monkeypatch):
    monkeypatch.setattr(tuner, "OVERRUN", math.inf)
    assert command.tune([task(path, Search(CARD, SHAPE, [TOKENS]))], budget=1e-6, jobs=1)
    scored = {label.partition(":")[0] for label in tables.read_any(path)[2][str(TOKENS)]["gains"]}
    legal = dict(moves.around(DEFAULT, CARD, SHAPE, TOKENS)).keys()
    assert legal & set(moves.first(DEFAULT, SHAPE)) <= scored < legal


@pytest.mark.parametrize("model", ["qwen3-30b", "mixtral", "qwen3-30b:int4"])
def test_a_search_opens_with_each_regimes_first_moves_and_few_other_kernels(model):
    search = Search(CARD, shape := named(model), BUCKETS)
    search.open()
    tried = {}
    for tokens, default in search.defaults.items():
        regime = moves.first(default, shape)
        for move, config in moves.around(default, CARD, shape, tokens):
            if move in regime:
                tried[regime, move] = tried.get((regime, move)) or config in search.trials[tokens]
    assert all(tried.values()) and len(search.pending()) <= len(tried) + len(BUCKETS)
    assert min(len(search.trials[tokens]) for tokens in (1, 8192)) > 5


def test_the_verdict_scores_a_switch_in_one_direction(tmp_path, capsys):
    shape = PRESETS["qwen3-30b"]
    on = replace(heuristic(CARD, shape, 64), tma=True)
    off, table = replace(on, tma=False), tmp_path / tables.file_name(CARD, shape)
    search = Search(CARD, shape, [16, 32, 64])
    search.failures[kernel_for(moves.apply(on, {"pdl": not on.pdl}, CARD, shape, 64), 64)] = "hung for 8 s"
    for tokens, parent, child, us in ((16, off, on, 90), (32, on, off, 125), (64, off, on, 104)):
        search.trials[tokens] = {
            parent: Trial(tokens, parent, "table", us=100),
            child: Trial(tokens, child, "tma", parent, us),
        }
        notes = {"measured": {"us": 100, "default_us": 100 + tokens}, "gains": scores.gains(search, tokens)}
        tables.store(table, CARD, shape, tokens, child, notes)
    assert cli.main(["verdict", str(tmp_path), str(table)]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "tma: on 3 2 1 0 +20.0% +10.0% -4.0%" in out
    assert "pdl: on failed in 1: hung for 8 s" in out
    never = out.partition("never tried: ")[2].partition(" how many of the 3 winners")[0]
    assert never.split("; ") == [move for move in moves.MOVES if move not in ("tma", "pdl")]
    assert "tma false in 1, true in 2" in out and "3 1.320 1.640 64 H=2048" in out

    table.write_text(table.read_text().replace('"us": 100', '"us": null'))
    for argument in (table, tmp_path / "nowhere"):
        assert cli.main(["verdict", str(argument)]) == 2
        assert str(argument) in capsys.readouterr().err


def test_a_config_that_fails_in_one_bucket_wins_in_none(path):
    search = Search(CARD, SHAPE, [TOKENS, 2 * TOKENS], limit=1)
    for tokens in search.trials:
        search.enter(Trial(tokens, variant(WRONG_AT_33), "test"))
    assert command.tune([task(path, search)], budget=500, jobs=1)
    assert tables.read_configs(path, CARD, SHAPE)[0] == search.defaults


def test_a_budget_too_short_for_a_race_writes_no_table(path, capsys):
    assert not command.tune([task(path, Search(CARD, SHAPE, [TOKENS]))], budget=1e-6, jobs=1)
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
    # With one compiler the kernels are timed in order, so the other two are done when 210 hangs.
    script = "import pathlib, sys, test_tuning as t;"
    script += f"t.tune(pathlib.Path(sys.argv[1]), [{GOOD}, 205, 210], 3600, jobs=1)"
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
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
        for number, answer in ((-1, "ValueError"), (9, "3.0")):
            worker.submit("root", math.sqrt, number)
            ((_, result),) = workers.wait([worker], 200)
            assert answer in str(result)
    finally:
        worker.stop()


def test_noise_alone_rarely_unseats_the_default():
    draw = random.Random(0)

    def wins(mean, noise):
        def times(mean):
            return [draw.gauss(mean, noise) for _ in range(ROUNDS)]

        return sum(clearly_faster(times(mean), times(100)) for _ in range(2000))

    assert wins(100, noise=10) <= 10
    assert wins(99.5, noise=0.1) == 0
    assert wins(95, noise=1) >= 1990


@pytest.mark.parametrize("card", CARDS)
def test_moves_are_legal_and_reach_every_field(card):
    card, changed = CARDS[card], set()
    quantized = [replace(PRESETS["olmoe"], format=format) for format in ("int8-a8", "uint4")]
    for shape in (PRESETS["qwen3-30b"], replace(PRESETS["gpt-oss-20b"], dtype="float32"), SHAPE, *quantized):
        for tokens in (1, 16, 128, 256, 8192):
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
        ("mixtral:int3", "the format of 'mixtral:int3'"),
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
from fused_moe.config.heuristics import heuristic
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

"""The tuner's real processes, checks and files, around layers whose faults and times the test chooses."""

import json
import os
import random
import re
import subprocess
import sys
import time
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch

from fused_moe.bench.presets import PRESETS
from fused_moe.cli import main as cli
from fused_moe.config import tables
from fused_moe.config.config import CARDS, Config
from fused_moe.config.heuristics import heuristic
from fused_moe.config.limits import check
from fused_moe.runtime import registry
from fused_moe.tuning import neighbours, report
from fused_moe.tuning.harness import ROUNDS
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.search import Search, Trial, clearly_faster, kernel_for
from tests.support.scripted import (
    CARD,
    DEFAULT,
    FAULTS,
    GOOD,
    LUCKY,
    MARGINAL,
    SHAPE,
    TOKENS,
    WRONG_AT_33,
    run,
    tune,
    variant,
)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_CACHE", str(tmp_path))
    return tmp_path / tables.file_name(CARD, SHAPE)


def timed(path):
    return [tuple(map(float, line.split())) for line in path.with_name("log").read_text().splitlines()]


def test_every_kind_of_fault_is_skipped_and_the_best_sound_config_wins(path, capsys):
    search = tune(path, [*FAULTS, GOOD, MARGINAL], timeout=2, jobs=2)
    assert tables.lookup(CARD, SHAPE, TOKENS) == (variant(GOOD), path)
    assert {kernel.config.group for kernel in search.failures} == set(FAULTS)
    shown = capsys.readouterr().out
    for group, reason in FAULTS.items():
        assert reason in search.failures[kernel_for(variant(group), TOKENS)]
        assert reason in shown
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


@pytest.mark.parametrize(("name", "winner"), [("h200", variant(GOOD)), ("b200", DEFAULT)])
def test_winners_on_cards_of_this_capability_must_be_beaten_to_go(path, name, winner):
    card = CARDS[name]
    tables.store(path.with_name(tables.file_name(card, SHAPE)), card, SHAPE, TOKENS, variant(GOOD), {})
    tune(path, [MARGINAL])
    assert tables.lookup(CARD, SHAPE, TOKENS)[0] == winner


def test_the_command_climbs_and_records_what_each_move_gained(path):
    assert run(path, search := Search(CARD, SHAPE, [TOKENS], limit=4), jobs=2)
    assert len(search.times(TOKENS)) == 4
    gains = tables.read_any(path)[2][TOKENS].gains
    assert len(gains) >= 3 and set(gains.values()) == {0}


def test_the_verdict_scores_a_switch_in_one_direction(tmp_path, capsys):
    shape = PRESETS["qwen3-30b"]
    on = replace(heuristic(CARD, shape, 64), tma=True)
    off, table = replace(on, tma=False), tmp_path / tables.file_name(CARD, shape)
    search = Search(CARD, shape, [16, 32, 64])
    search.failures[kernel_for(neighbours.neighbour(on, "larger group", CARD, shape, 64), 64)] = (
        "hung for 8 s"
    )
    for tokens, parent, child, us in ((16, off, on, 90), (32, on, off, 125), (64, off, on, 104)):
        search.trials[tokens] = {
            parent: Trial(tokens, parent, "table", us=100),
            child: Trial(tokens, child, "tma", parent, us),
        }
        notes = {"measured": {"us": 100, "default_us": 100 + tokens}, "gains": report.gains(search, tokens)}
        tables.store(table, CARD, shape, tokens, child, notes)
    assert cli.main(["verdict", str(tmp_path), str(table)]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "tma: on 3 2 1 0 +20.0% +10.0% -4.0%" in out
    assert "larger group failed in 1: hung for 8 s" in out
    never = out.partition("never tried: ")[2].partition(" how many of the 3 winners")[0]
    assert set(never.split("; ")) == neighbours.MOVES.keys() - {"tma", "larger group"}
    assert "tma false in 1, true in 2" in out and "3 1.320 1.640 64 H=2048" in out

    table.write_text(table.read_text().replace('"us": 100', '"us": null'))
    for argument, cause in ((table, "measured.us"), (tmp_path / "nowhere", "no table")):
        assert cli.main(["verdict", str(argument)]) == 2
        assert str(argument) in (error := capsys.readouterr().err) and cause in error


def test_a_config_that_fails_in_one_bucket_wins_in_none(path):
    search = Search(CARD, SHAPE, [TOKENS, 2 * TOKENS], limit=1)
    for tokens in search.trials:
        search.enter(Trial(tokens, variant(WRONG_AT_33), "test"))
    assert run(path, search)
    assert tables.read_configs(path, CARD, SHAPE)[0] == search.defaults


def test_a_budget_too_short_to_compare_configs_writes_no_table(path, capsys):
    assert not run(path, Search(CARD, SHAPE, [TOKENS]), budget=1e-6)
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
    script = "import pathlib, sys; from tests.support.scripted import tune;"
    script += f"tune(pathlib.Path(sys.argv[1]), [{GOOD}, 205, 210], timeout=3600)"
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


def test_noise_alone_rarely_unseats_the_default():
    draw = random.Random(0)

    def wins(mean, noise):
        def times(mean):
            return [draw.gauss(mean, noise) for _ in range(ROUNDS)]

        return sum(clearly_faster(times(mean), times(100)) for _ in range(2000))

    assert wins(100, noise=10) <= 10
    assert wins(99.5, noise=0.1) == 0
    assert wins(95, noise=1) >= 1990


@pytest.mark.parametrize("card", ["a100", "h100", "rtx5090"])
def test_moves_are_legal_and_reach_every_field(card):
    card, changed = CARDS[card], set()
    quantized = [replace(PRESETS["olmoe"], format=format) for format in ("int8-a8", "uint4")]
    for shape in (PRESETS["qwen3-30b"], replace(PRESETS["gpt-oss-20b"], dtype="float32"), SHAPE, *quantized):
        for tokens in (1, 16, 128, 256, 8192):
            default = heuristic(card, shape, tokens)
            for _, config in neighbours.around(default, card, shape, tokens):
                check(config, card, shape, tokens)
                changed |= neighbours.difference(default, config).keys()
    assert card.capability < 90 or changed == {field.name for field in fields(Config)}


@pytest.mark.parametrize("buckets", [(64,), (16, 32, 64)])
@pytest.mark.parametrize("compilers", [1, 15])
def test_the_climb_combines_wins_however_many_trials_are_in_flight(buckets, compilers):
    search = Search(CARD, PRESETS["qwen3-30b"], buckets, limit=45)

    def cost(tokens, config):
        """Two changes each save 10, and any other costs 5."""
        changed = neighbours.difference(search.defaults[tokens], config).keys()
        wins = changed & {"tma", "router_split"}
        return 100 - 10 * len(wins) + 5 * len(changed - wins)

    while search.pending() or search.propose():
        while len(search.pending()) < compilers and search.propose():
            pass
        for trial in search.pending():
            trial.us = cost(trial.tokens, trial.config)
    assert [cost(tokens, search.leader(tokens)) for tokens in buckets] == [80] * len(buckets)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--budget 0", "--budget must be positive"),
        ("--budget nan", "--budget must be positive"),
        ("mixtral:int1", "the format of 'mixtral:int1'"),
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
from fused_moe.bench.presets import PRESETS
from fused_moe.config.config import CARDS
from fused_moe.config.heuristics import heuristic
from fused_moe.runtime import offline
from fused_moe.tuning import harness, search

card, shape = CARDS["h100"], PRESETS["tiny"]
triton.runtime.driver.set_active(offline._OfflineDriver(card))
compiles = []
triton.knobs.compilation.listener = lambda **details: compiles.append(details)
for tokens in (2, 64):
    default = heuristic(card, shape, tokens)
    harness.Harness(card, shape, torch.device("cuda"), 1).build(*search.kernel_for(default, tokens))
    for length in (tokens, tokens // 2 + 1):
        x = torch.empty(length, shape.hidden, dtype=torch.bfloat16)
        harness.Harness(card, shape, x.device, 1).load(default, x)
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

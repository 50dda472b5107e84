"""The scripts under bench/ that GPU minutes depend on."""

import json
import os
import select
import subprocess
import sys
import zipfile
from dataclasses import asdict
from importlib import import_module as script
from pathlib import Path
from unittest import mock

import pytest
import torch

from fused_moe.bench import results
from fused_moe.bench.presets import named
from fused_moe.bench.timing import Timing
from fused_moe.config import tables
from fused_moe.config.config import CARDS
from fused_moe.config.heuristics import heuristic
from fused_moe.tuning import neighbours
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.search import Search
from tests.support.fake_cuda import fake_cuda

BENCH = Path(__file__).parents[2] / "bench"
OFFLINE = BENCH / "offline"


@pytest.fixture(autouse=True)
def _importable_scripts(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.syspath_prepend(OFFLINE)


def tiny_run(folder, *arguments):
    command = [sys.executable, OFFLINE / "gpu_host.py", *arguments, "--tiny", "--budget", "3000"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_second_command_races_and_traces_the_tables_of_the_first(tmp_path):
    listing = ["tiny", "--tokens", "2", "--card", "a100", "--moves", "2", "--jobs", "1", "--out", "list.json"]
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run(
        [sys.executable, OFFLINE / "shortlist.py", *listing], cwd=tmp_path, env=compiling, check=True
    )
    assert all(each["modelled_us"] > 0 for each in json.loads((tmp_path / "list.json").read_bytes()))
    tiny_run(tmp_path, "first", "--steps", "tune", "--shortlist", "list.json")
    shown = tiny_run(tmp_path, "out put", "--after", "first", "--steps", "tune", "race", "trace")
    out = tmp_path / "out put"
    names = {"summary.txt", "log.txt", "steps.json", "results.json", "chart.png", "tables.zip", "traces.zip"}
    assert {path.name for path in out.iterdir()} == names
    assert (out / "log.txt").read_text().count("==== tune") == 2
    assert [line.split()[-1] for line in (out / "summary.txt").read_text().splitlines()[-3:]] == ["ok"] * 3
    run, untuned = results.load(out / "results.json")
    backward, table = zipfile.ZipFile(out / "tables.zip").namelist()
    assert backward == f"backward/{table}" and untuned.cases[0].origin == "heuristic"
    assert [(case.routing, case.origin) for case in run.cases] == [("uniform", table), ("skewed", table)]
    assert all(case.lora for case in run.cases) and "never tried" in shown and "| LoRA of rank 16" in shown
    assert json.loads(zipfile.ZipFile(out / "traces.zip").read("tiny-2.json"))["traceEvents"]


@pytest.mark.slow
@pytest.mark.interpreter
def test_every_step_runs_at_a_tiny_size(tmp_path):
    tiny_run(tmp_path, "out", "--models", "tiny", "tiny:int8")
    steps = json.loads((tmp_path / "out" / "steps.json").read_bytes())["steps"]
    assert {name.split()[0] for name in steps} == set(script("gpu_host").STEPS)
    assert len(list((tmp_path / "out").iterdir())) == 8
    timings = zipfile.ZipFile(tmp_path / "out" / "timings.zip")
    assert len(timings.namelist()) == 4
    assert [case["model"] for case in json.loads(timings.read("sustained.json"))["cases"]] == [
        "tiny",
        "tiny:int8",
    ]


def test_steps_fail_alone_and_leave_their_findings(tmp_path, monkeypatch):
    host_script = script("gpu_host")
    monkeypatch.setattr(host_script, "GRACE", 0.2)
    (work := tmp_path / "work" / "tables").mkdir(parents=True)
    host = host_script.Host(tmp_path, work.parent, 600, tiny=True)
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    stubborn = (
        "import os, signal, sys, time; signal.signal(signal.SIGINT, signal.SIG_IGN);"
        "held = open(sys.argv[1], 'w'); open(sys.argv[2], 'w').close(); os.fork(); time.sleep(60)"
    )
    steps = [
        host_script.Step("tests", 1, 60, ["-c", "import os; print('last words'); os._exit(3)"]),
        host_script.Step("tune", 1, 0.3, ["-c", stubborn, pipe, work / "kept.journal"]),
        host_script.Step("race", 1, 60, ["-c", "pass"]),
    ]
    host.work_through(steps, None)
    host.finish()

    statuses = [outcome.status for outcome in host.outcomes.values()]
    assert statuses == ["FAILED with exit code 3", "ran out of time", "ok"]
    assert host.failures() == ["tests", "tune"] and "last words" in (tmp_path / "summary.txt").read_text()
    assert zipfile.ZipFile(tmp_path / "tables.zip").namelist() == ["kept.journal"]
    assert select.select([reader], [], [], 10)[0] and os.read(reader, 1) == b"", "the step's child lives on"


@pytest.mark.parametrize("cut", [False, True])
def test_a_few_commands_work_through_the_plan(tmp_path, monkeypatch, cut):
    """Each step takes its expected time, and the tests fail. With `cut`, a budget ends within a step."""
    host_script, clock, ran = script("gpu_host"), [0.0], []
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(host_script.Host, "left", lambda self: 530 - clock[0])

    def command(name, after=None, wanted=None):
        (out := tmp_path / name).mkdir()
        host, clock[0] = host_script.Host(out, out, 550, tiny=False), 0
        steps = list(host.plan(host_script.ORDER, host_script.TUNE))

        def run(*_):
            ran.append(name := host.started[-1])
            ended = cut and name == max(steps, key=lambda step: step.limit).name and ran.count(name) == 1
            clock[0] += next(step.expected for step in steps if step.name == name)
            return host_script.TIMED_OUT if ended else "FAILED" if name == "tests" else "ok"

        monkeypatch.setattr(host_script, "run", run)
        if after:
            host.resume(tmp_path / after)
        host.work_through(steps, wanted)
        return host.todo, steps

    (todo, plan), last = command("0"), 0
    while todo and last < 5:
        todo, _ = command(str(last + 1), str(last))
        last += 1
        if last == 2 and not cut:
            assert "model" in ran, "three commands must reach the traces"
    assert last > 0
    longest = max(plan, key=lambda step: step.limit)
    assert ran == [step.name for step in plan for _ in range(1 + (cut and step is longest))]
    ran.clear()
    command("again", str(last), ["tests", "race"])
    assert ran == ["tests"]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another")
    with pytest.raises(ValueError, match="a GPU, and this is another"):
        command("elsewhere", "again")


def test_the_tuner_times_the_simulators_choices_before_its_own(tmp_path):
    shortlist, shape, card = script("shortlist"), named("granite-1b"), CARDS["h100"]
    moves = dict(neighbours.around(heuristic(card, shape, 1), card, shape, 1))
    slow, close, fast = list(moves)[-3:]
    chosen = shortlist.best({"default": 10, slow: 11, close: 10.5, fast: 9}, 3)
    assert chosen == [fast, close]
    listed = [
        {"model": "granite-1b", "tokens": 1, "move": move, "config": asdict(moves[move]), "modelled_us": 1}
        for move in chosen
    ]
    (file := tmp_path / "list.json").write_text(json.dumps(listed))
    shortlist.enter(file, card, tmp_path)
    Journal(tmp_path / tables.FORWARD.file_name(card, shape)).replay(search := Search(card, shape, [1]))
    assert [trial.move for trial in search.pending()] == ["default", fast, close]


def test_a_load_is_timed_once_the_clock_has_fallen(monkeypatch):
    """The card runs at half its clock after 0.2 s of work."""
    sustained, now = script("sustained"), [0.0]
    readings = {
        "clock_rate": lambda: 2000 if now[0] < 200 else 1000,
        "power_draw": lambda: 7e5,
        "temperature": int,
    }

    def replay(_):
        now[0] += 2000 / torch.cuda.clock_rate()

    monkeypatch.setattr(sustained.time, "sleep", lambda _: None)
    with fake_cuda(), mock.patch.multiple(torch.cuda, **readings):
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
        monkeypatch.setattr(torch.cuda.Event, "record", lambda event: setattr(event, "at", now[0]))
        loaded = sustained.under_load([int, int], torch.device("cuda"), 1)
    assert (loaded.burst, loaded.sustained) == (500, 1000) and "1000 MHz, 700 W" in str(loaded)


HURRIED = """
def test_wrong(): assert 1 + 1 == 3
def test_endless(): raise KeyboardInterrupt
def test_memcheck(): pass
"""


def test_a_test_run_that_is_cut_short_has_shown_its_failures(tmp_path):
    (tmp_path / "test_it.py").write_text(HURRIED)
    command = [sys.executable, "-m", "pytest", "-q", "-rN", "-p", "hurried_pytest", "-o", "addopts="]
    environment = os.environ | {"PYTHONPATH": str(OFFLINE), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTEST_XDIST_WORKER", None)
    out = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "1 + 1 == 3" in out.partition("cut short after 1 passed, in:\ntest_it.py::test_endless")[0]
    assert "cut short" in out


@pytest.fixture
def runs():
    """Made-up times for Qwen3-30B: ahead at one token, and behind at 256."""

    def case(tokens, floor, **times):
        found = {name: results.Result({}, 1, 0, *[Timing(us, 0, 3)] * 2) for name, us in times.items()}
        shape = named("qwen3-30b:fp8-a8")
        return results.Case(
            "qwen3-30b", shape, "uniform", tokens, 1, 1, floor, True, 1, "triton", None, None, found
        )

    cases = [case(1, 10, fused_moe=15, vllm=45, sglang=30), case(256, 100, fused_moe=250, vllm=200)]
    return [results.Run("", "NVIDIA Z1", {}, {}, cases=cases)]


def test_the_published_tables_come_from_the_results(runs, tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(
        "Before\n\n| Layer | 1 |\n|---|---|\n\n| Target |\n| old |\n\nAfter\n"
    )
    results.save(file := tmp_path / "results.json", runs)
    monkeypatch.setattr(sys, "argv", ["publish.py", str(file), "--into", str(page)])
    script("publish").main()
    text = page.read_text()
    assert text.startswith("Before\n\n| Layer | Tokens |") and text.endswith("|\n\nAfter\n")
    assert "old" not in text
    assert "| `qwen3-30b:fp8-a8` | 1 | 10.0 | 15.0 | 45.0 | 30.0 | 2.00 |" in text
    assert "|  | 256 | 100.0 | 250.0 | 200.0 |  | **0.80** |" in text
    assert "Never behind the best peer | 1 of 2 | 2.00 | 0.80 | `qwen3-30b:fp8-a8` at 256 |" in text
    assert "| no case |" in text


def test_the_readmes_chart_is_to_scale_and_names_the_worst_case(runs):
    figure = script("headline").draw(runs, ["qwen3-30b:fp8-a8"])
    (axes,) = figure.axes
    assert [[bar.get_width() for bar in bars] for bars in axes.containers] == [[0.5, 1.25], [1, 1]]
    assert [line[0][0] for line in axes.collections[0].get_segments()] == [10 / 30, 0.5]
    caption = " ".join(figure.get_supxlabel().split())
    assert "NVIDIA Z1" in caption and "led in 1; its worst was qwen3-30b:fp8-a8 at 256 tokens" in caption
    with pytest.raises(ValueError, match="no graph times of mixtral"):
        script("headline").draw(runs, ["mixtral"])


def test_the_goals_count_partial_outputs_beside_the_floor(runs):
    runs[0].ceilings = {"e4m3": {"bandwidth": 1e9, "rate": 1e12}}
    (row,) = script("targets").against_goals(runs).splitlines()[2:]
    # x, y, and eight outputs that are written and read: 18 rows of 4096 bytes.
    assert row == "| `qwen3-30b:fp8-a8` at 1 | 15.0 | 16.0 | 30.0 | 10.0 | 73.7 |"


def test_a_case_that_failed_is_not_left_out(runs):
    del runs[0].cases[0].results["fused_moe"]
    assert "| Every case runs | 1 of 2 |" in script("targets").against_targets(runs)
    assert "**failed**" in script("targets").layers(runs)


def test_earlier_findings_are_never_overwritten(tmp_path, monkeypatch, capsys):
    (tmp_path / "results.json").write_text("mine")
    monkeypatch.setattr(sys, "argv", ["gpu_host.py", str(tmp_path), "--tiny"])
    with pytest.raises(SystemExit):
        script("gpu_host").main()
    assert "not an empty folder" in capsys.readouterr().err


def test_recorded_routes_are_the_models_own():
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 8, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = Qwen3MoeModel(Qwen3MoeConfig(vocab_size=50, num_hidden_layers=3, **sizes, **heads))
    tokens = torch.randint(50, (1, 9))
    expected = torch.stack(model(tokens, output_router_logits=True).router_logits).topk(2).indices
    assert torch.equal(script("record_routes").record(model, tokens).long(), expected)


def test_the_whole_model_benchmark_times_stock_and_patched(tmp_path, monkeypatch):
    arguments = ["--tiny", "--layers", "1", "--batches", "2", "--json", str(file := tmp_path / "model.json")]
    monkeypatch.setattr(sys, "argv", ["whole_model.py", *arguments])
    script("whole_model").main()
    speeds = json.loads(file.read_bytes())["tokens/s"]
    assert list(speeds) == ["grouped_mm", "batched_mm", "fused_moe"]
    assert all(by_batch["2"] > 0 for by_batch in speeds.values())

"""The scripts under bench/ that GPU minutes depend on."""

import importlib.util
import json
import os
import select
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from fused_moe.bench import results

BENCH = Path(__file__).parents[1] / "bench"


def script(name):
    spec = importlib.util.spec_from_file_location(name, BENCH / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.interpreter
def test_every_step_runs_at_a_tiny_size(tmp_path):
    command = [sys.executable, BENCH / "gpu_host.py", "out put", "--tiny", "--budget", "3000"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    out = tmp_path / "out put"
    names = {"summary.txt", "log.txt", "results.json", "chart.png", "tables.zip", "traces.zip"}
    assert {path.name for path in out.iterdir()} == names
    assert [line.split()[-1] for line in (out / "summary.txt").read_text().splitlines()[-4:]] == ["ok"] * 4
    (run,) = results.load(out / "results.json")
    (table,) = zipfile.ZipFile(out / "tables.zip").namelist()
    assert [(case.routing, case.origin) for case in run.cases] == [("uniform", table), ("skewed", table)]
    assert json.loads(zipfile.ZipFile(out / "traces.zip").read("tiny-2.json"))["traceEvents"]


def test_steps_fail_alone_and_leave_their_findings(tmp_path, monkeypatch):
    host_script = script("gpu_host")
    monkeypatch.setattr(host_script, "LEAST", 0.1)
    monkeypatch.setattr(host_script, "GRACE", 0.2)
    (work := tmp_path / "work" / "tables").mkdir(parents=True)
    host = host_script.Host(tmp_path, work.parent, 600, tiny=True)
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    stubborn = (
        "import os, signal, sys, time; signal.signal(signal.SIGINT, signal.SIG_IGN);"
        "held = open(sys.argv[1], 'w'); open(sys.argv[2], 'w').close(); os.fork(); time.sleep(60)"
    )
    host.step("crash", 60, ["-c", "import os; print('last words'); os._exit(3)"])
    host.step("hang", 3, ["-c", stubborn, pipe, work / "kept.json"])
    host.step("fine", 60, ["-c", "pass"])
    host.budget = 0
    host.step("late", 60, ["-c", "pass"])

    outcomes = [outcome for _, outcome, _ in host.outcomes]
    assert outcomes == ["FAILED with exit code 3", "ran out of time", "ok", "no time"] and host.failed
    assert "last words" in (tmp_path / "summary.txt").read_text()
    assert zipfile.ZipFile(tmp_path / "tables.zip").namelist() == ["kept.json"]
    assert select.select([reader], [], [], 10)[0] and os.read(reader, 1) == b"", "the step's child lives on"


@pytest.mark.parametrize(("left", "tuned"), [(400, True), (150, False)])
def test_tuning_gives_way_to_the_race(tmp_path, left, tuned):
    host_script = script("gpu_host")
    host, limits = host_script.Host(tmp_path, tmp_path, 480, tiny=False), []
    host.left, host.step = lambda: left, lambda name, limit, command: limits.append(limit)
    host.tune("mixtral", host_script.RACE)
    assert (limits[0] > 0) == tuned and left - limits[0] >= host_script.RACE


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

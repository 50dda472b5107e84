import json
import math
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fused_moe
from fused_moe.bench import chart, costs, dram, floor, peers, precompile, results, routes, timing
from fused_moe.bench.presets import PRESETS
from fused_moe.bench.weights import weight_bytes
from fused_moe.bench.workload import Workload, WrongOutput
from fused_moe.cli import main as cli
from fused_moe.core.spec import Shape
from tests.support.fake_cuda import REPLAY_MS, fake_cuda

CPU = torch.device("cpu")
TINY = PRESETS["tiny"]


@pytest.fixture(autouse=True)
def _quick_timings(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(floor, "_SIZES", dict.fromkeys(("cpu", "cuda"), (1 << 20, 64)))
        monkeypatch.setattr(timing, "_MAX_ROUNDS", 3)
    yield
    floor.ceilings.cache_clear()


@pytest.fixture
def bench(tmp_path):
    """Runs the command on a CPU, and returns its exit code and the cases of its JSON file."""

    def run(line, device="cpu"):
        path = tmp_path / "results.json"
        code = cli.main(["bench", *line.split(), "--json", str(path), "--device", device])
        return code, results.load(path)[0].cases

    return run


@pytest.mark.parametrize(
    ("shape", "routing"),
    [
        (Shape(128, 16, 64, 8), routes.uniform),
        (Shape(128, 16, 128, 8, "float16"), routes.skewed),
        (Shape(32, 16, 4, 4, "float32", shared_width=24), routes.skewed),
        (Shape(16, 16, 40, 2), routes.uniform),
    ],
)
def test_the_real_router_chooses_the_drawn_experts_even_from_rounded_logits(shape, routing):
    workload = Workload(shape, CPU, most=2)
    batch = workload.batch(200, routing)
    for x, ids in zip(batch.inputs, batch.ids, strict=True):
        _, chosen = workload.layers[0](x, outputs=["ids"])
        rounded = (x @ workload.weights[0].router.T).topk(shape.top_k).indices
        assert torch.equal(chosen.long().sort().values, ids.sort().values)
        assert torch.equal(rounded.sort().values, ids.sort().values)
    assert not torch.equal(*batch.ids[:2])
    assert 0 < batch.check(workload.layers) < 0.02


def test_skewed_routing_loads_granites_busiest_expert_three_times():
    def busiest(routing):
        return (
            routing(PRESETS["granite-1b"], 4096, torch.Generator().manual_seed(0)).flatten().bincount().max()
        )

    assert busiest(routes.uniform) / 1024 < 1.15
    assert 2.6 < busiest(routes.skewed) / 1024 < 3.4


def test_a_weight_is_read_again_only_after_several_cachefuls(monkeypatch):
    monkeypatch.setattr("fused_moe.bench.workload._CPU_CACHE", cache := 100_000)
    workload = Workload(TINY, CPU)
    for tokens in (1, 50):
        batch = workload.batch(tokens)
        stores = [call.func.up.data_ptr() for call in batch.calls(workload.layers)] * 2
        for i, store in enumerate(stores[: len(batch.ids)]):
            between = (batch.ids * 2)[i + 1 : stores.index(store, i + 1)]
            assert sum(ids.unique().numel() * 3 * 64 * 32 * 2 for ids in between) > 2.5 * cache
        assert workload.is_cold(batch)
    assert not workload.is_cold(workload.batch(1, most=2))


@pytest.mark.parametrize("factor", [0.0, 1.05, math.nan])
def test_the_check_catches_one_bad_token(factor):
    workload = Workload(TINY, CPU, most=1)
    batch, scale = workload.batch(500), torch.ones(500, 1, dtype=torch.bfloat16)
    scale[-1] = factor
    with pytest.raises(WrongOutput):
        batch.check([lambda x: workload.layers[0](x) * scale])


def test_the_check_leaves_no_right_answer_behind():
    workload = Workload(TINY, CPU, most=1)
    batch = workload.batch(3, most=1)
    y = workload.layers[0](batch.inputs[0])
    batch.check([lambda x: y])
    with pytest.raises(WrongOutput):
        batch.check([lambda x: y])


def test_a_timing_is_the_median_for_one_call(monkeypatch):
    steps, now = iter([9, 9, 9, 1, 1, 2, 2, 50, 50]), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def call():
        now[0] += next(steps)

    assert timing.eager([call, call], CPU) == timing.Timing(2e6, (26 - 1.5) * 1e6, 3)
    steps = iter([7, 7])
    assert timing.eager([call], CPU, give_up=1) == timing.Timing(7e6, 0, 1)


@pytest.mark.parametrize(("tokens", "experts", "expected"), [(1, 2, 235), (4096, 8, 3608)])
def test_mixtrals_floor(tokens, experts, expected):
    shape = PRESETS["mixtral"]
    found = floor.Ceilings(3e12, 8e14).floor(weight_bytes(shape, experts), floor.flops(shape, tokens))
    assert found == pytest.approx(expected, abs=0.5)


def test_recorded_routes_come_back_as_runs_of_one_layer(tmp_path):
    ids = torch.stack([torch.arange(20).view(2, 10), torch.full((2, 10), 31)], -1).to(torch.uint8)
    save_file({"a": ids[:, :4].clone(), "b": ids[:, 4:].clone()}, path := tmp_path / "routes")
    shape, generator = Shape(64, 16, 32, 2), torch.Generator().manual_seed(0)
    draws = [routes.routing_from(str(path), shape)(shape, 25, generator)[:, 0] for _ in range(8)]
    assert all((draw.diff() % 10 == 1).all() and len((draw // 10).unique()) == 1 for draw in draws)
    assert {int(draw[0]) // 10 for draw in draws} == {0, 1}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (None, "not a safetensors file"),
        ({}, "no tensors"),
        ({"a": [[0.0, 1.0]]}, "must be integers"),
        ({"a": [0, 1]}, "must be integers"),
        ({"a": [[0, 1, 2]]}, "top_k 3"),
        ({"a": [[0, 4]]}, "expert 4"),
        ({"a": [[0, -1]]}, "negative"),
        ({"a": [[1, 1]]}, "twice"),
        ({"a": [[0, 1]], "b": [[0]]}, "differ"),
    ],
)
def test_a_bad_file_of_routes_is_named(tmp_path, capsys, tensors, message):
    (path := tmp_path / "routes").write_text("0 1\n")
    if tensors is not None:
        save_file({name: torch.tensor(ids) for name, ids in tensors.items()}, path)
    assert cli.main(["bench", "tiny", "--routing", str(path)]) == 2
    error = capsys.readouterr().err
    assert message in error and str(path) in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tokens 0 4", "tokens must be"),
        ("--routing skew", "uniform, skewed"),
        ("--peer-configs -1", "--peer-configs"),
        ("--json nowhere/a.json", "no writable folder"),
        ("--json .", "not a plain file"),
        ("--json config.json", "not overwriting"),
        ("--chart a.txt", ".png"),
        ("--chart photo.png", "not overwriting"),
        ("--hidden 1000000 --width 1000000 --experts 8 --top-k 2", "GB"),
        ("--hidden 16 --width 16 --experts 32 --top-k 2 --routing skewed", "uniform routing only"),
    ],
)
def test_bad_arguments_stop_it_before_any_work(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    (config := tmp_path / "config.json").write_text('{"hidden_size": 64}')
    (tmp_path / "photo.png").write_text("mine")
    assert cli.main(["bench", *line.split()]) == 2
    out, error = capsys.readouterr()
    assert message in error and not out
    assert config.read_text() == '{"hidden_size": 64}'


def test_with_no_arguments_it_checks_a_layer_and_needs_no_extras(tmp_path):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['transformers', 'matplotlib', 'triton']));"
        "from fused_moe.cli.main import main; sys.exit(main(['bench']))"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = str(Path(fused_moe.__file__).parents[1])
    before = os.times()
    out = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert sum(os.times()[2:4]) - sum(before[2:4]) < 30
    assert "backend: torch" in out and "hf-eager (not installed)" in out
    assert [line.split()[0] for line in out.splitlines()[-2:]] == ["1", "16"]
    assert not any(tmp_path.iterdir())


def test_transformers_races_and_the_line_agrees_with_the_file(bench, tmp_path, capsys):
    code, cases = bench(f"tiny --tokens 8 1 --chart {tmp_path / 'chart.svg'}")
    out = capsys.readouterr().out
    assert code == 0 and "not run: vllm, sglang" in out
    assert (cases[0].weight_bytes, cases[0].flops) == (2 * (4 * 64 + 2 * 3 * 64 * 32), 2 * 2 * 3 * 64 * 32)
    for case in cases:
        times = {name: result.eager.median for name, result in case.results.items()}
        ours = times.pop("fused_moe")
        assert set(times) == {"hf-eager", "hf-batched_mm", "hf-grouped_mm"}
        (cells,) = [line.split() for line in out.splitlines() if line.split()[:1] == [str(case.tokens)]]
        assert float(cells[1]) == pytest.approx(ours, abs=0.06)
        assert float(cells[5]) == pytest.approx(ours / case.floor, abs=0.006)
        assert cells[7] == min(times, key=times.get)
        assert float(cells[9]) == pytest.approx(min(times.values()) / ours, abs=0.006)
    (axes,) = chart.draw(results.load(tmp_path / "results.json")).axes
    drawn = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
    assert drawn["hf-eager"] == [case.results["hf-eager"].eager.median / case.floor for case in cases]
    assert "<svg" in (tmp_path / "chart.svg").read_text()


def test_each_transformers_peer_runs_its_own_implementation(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ran, weights = [], Workload(TINY, CPU, most=1).weights[0]
    for name in ("grouped_mm", "batched_mm"):
        monkeypatch.setitem(
            ALL_EXPERTS_FUNCTIONS._global_mapping, name, lambda _, x, *a, n=name: ran.append(n) or x
        )
    for name in ("hf-grouped_mm", "hf-eager", "hf-batched_mm"):
        peers.PEERS[name].build(weights, TINY)(torch.randn(2, 64).bfloat16())
    assert ran == ["grouped_mm", "batched_mm"]


class Moody(peers.Contender):
    """A peer whose setting says how long it dawdles, and how it goes wrong."""

    name, compiles = "vllm", False

    def __init__(self, *settings):
        self.settings = lambda *_: list(settings)

    @contextmanager
    def using(self, setting):
        self.now = setting
        yield

    def build(self, weights, shape):
        def layer(x, real=weights.layer(shape.top_k)):  # noqa: B008
            time.sleep(self.now.get("sleep", 0))
            return real(x) / self.now["divide"] if self.now["divide"] else 1 / 0

        return layer


def test_a_peer_races_at_its_fastest_setting_that_is_right(bench, monkeypatch):
    settings = [{"sleep": 0.02, "divide": 1}, {"divide": 2}, {"divide": 0}, {"sleep": 0.001, "divide": 1}]
    monkeypatch.setitem(peers.PEERS, "vllm", Moody(*settings))
    code, (case,) = bench("tiny --tokens 2 --peers vllm")
    assert (code, case.results["vllm"].setting, case.results["vllm"].tried) == (0, settings[-1], 2)


def test_a_wrong_peer_is_named_and_never_timed(bench, monkeypatch, capsys):
    monkeypatch.setitem(peers.PEERS, "vllm", Moody({"divide": 2}))
    code, (case,) = bench("tiny --tokens 2 --peers vllm")
    assert (code, list(case.results)) == (1, ["fused_moe"])
    assert "no vllm at 2 tokens: WrongOutput" in capsys.readouterr().out


def test_our_own_wrong_output_fails_the_run(bench, monkeypatch, capsys):
    monkeypatch.setattr(fused_moe.MoE, "forward", lambda self, x: x.clone())
    code, (case,) = bench("tiny --tokens 2 --peers")
    assert code == 1 and not case.results
    assert "FAILED: WrongOutput" in capsys.readouterr().out


def test_shipped_tiles_come_from_the_nearest_files_at_the_same_load(tmp_path, monkeypatch):
    (configs := tmp_path / "a_peer" / "configs").mkdir(parents=True)
    files = {
        "E=8,N=512,device_name=NVIDIA_H200": {"8": 1, "32": 2},
        "E=32,N=768,device_name=NVIDIA_H100_80GB_HBM3": {"8": 3, "32": 4},
        "E=32,N=768,device_name=NVIDIA_H100_80GB_HBM3_down": {"32": 9},
        "E=32,N=512,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8": {"32": 5},
        "E=32,N=512,device_name=NVIDIA_A100": {"32": 6},
    }
    for name, table in files.items():
        table = {batch: {"BLOCK_SIZE_M": value, "num_warps": value} for batch, value in table.items()}
        (configs / f"{name}.json").write_text(json.dumps(table | {"triton_version": "3.6"}))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(peers.Vllm, "modules", ("a_peer",))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100 80GB HBM3")
    assert peers.Vllm().settings(PRESETS["granite-1b"], 32, 6) == [
        {},
        {"tiles": {"BLOCK_SIZE_M": 4, "num_warps": 4}, "down": {"BLOCK_SIZE_M": 4, "num_warps": 9}},
        {"tiles": {"BLOCK_SIZE_M": 1, "num_warps": 1}},
    ]


def test_a_crash_in_a_worker_costs_only_its_own_job(monkeypatch):
    jobs = {0: (os._exit, 7), 1: (abs, 1), 2: (int, "x"), 3: (abs, 1)}
    monkeypatch.setattr(os, "cpu_count", lambda: 1)  # so one worker must go on after each failure
    failures = precompile.in_parallel(jobs, TINY, 1, CPU)
    assert set(failures) == {0, 2} and "exit code 7" in failures[0] and "ValueError" in failures[2]


def ncu_page(*kernels):
    """Laid out as `ncu --csv --page raw --print-units base` of Nsight Compute 2025.3 prints it."""
    rows = [("ID", "Kernel Name", "dram__bytes_read.sum", "dram__bytes_write.sum"), ("", "", "byte", "byte")]
    rows += [(place, *kernel) for place, kernel in enumerate(kernels)]
    return "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)


def test_dram_bytes_are_summed_between_markers():
    marker = ("spin_kernel(long)", 64, 0)
    page = ncu_page(marker, ("a(float *, int)", "1,000", 20), ("b", 300, 4), marker, ("a", 5, 0))
    assert dram.split("==WARNING== something\n" + page) == [1324, 5]


def test_on_a_gpu_graphs_are_timed_and_dram_beyond_the_weights_is_counted(bench, monkeypatch, capsys):
    def ncu(*arguments):
        if "--export" in arguments:
            return dram.main(arguments[-1])
        return ncu_page(("spin_kernel", 0, 0), ("moe_layer", 4 * weight_bytes(TINY, 2), 4e6))

    monkeypatch.setenv("FUSED_MOE_BACKEND", "torch")
    monkeypatch.setattr(dram, "available", lambda: True)
    monkeypatch.setattr(dram, "_ncu", ncu)
    with fake_cuda():
        calls = len(Workload(TINY, "cuda").batch(1).inputs)
        _, (case,) = bench("tiny --tokens 1 --peers", "cuda")
    assert calls > 1 and case.ours.graph.median == pytest.approx(1000 * REPLAY_MS / calls)
    out = capsys.readouterr().out
    assert "CUDA graph replays" in out and "1 tokens: fused_moe 1.00" in out


def test_a_graph_whose_replays_write_nothing_fails(bench, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_BACKEND", "torch")
    with fake_cuda():
        monkeypatch.setattr(timing.Graph, "time", lambda *_: timing.Timing(1, 0, 1))
        code, (case,) = bench("tiny --tokens 1 --no-dram --peers", "cuda")
    assert code == 1 and "WrongOutput" in case.absent["fused_moe"]


def test_a_count_that_fails_leaves_the_timings(bench, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_BACKEND", "torch")
    monkeypatch.setattr(costs, "launches", lambda call: 1 // 0)
    with fake_cuda(), pytest.warns(UserWarning, match="ZeroDivisionError"):
        code, (case,) = bench("tiny --tokens 1 --no-dram --peers", "cuda")
    assert code == 0 and case.ours.graph and case.ours.launches is None


def test_paths_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_file({"text": torch.tensor([[0, 1], [2, 3]])}, tmp_path / "routes")
    line = "bench tiny --tokens 1 --peers --device cpu --routing ~/routes --json ~/a.json --chart ~/a.svg"
    assert cli.main(line.split()) == 0
    assert results.load("~/a.json")[0].cases[0].routing == "routes" and (tmp_path / "a.svg").exists()


@pytest.mark.gpu
def test_a_layer_is_one_launch_and_takes_a_possible_time(bench):
    code, (case,) = bench("granite-1b --tokens 16 --peers --no-dram", "cuda")
    assert (code, case.backend, case.cold, case.ours.launches) == (0, "triton", True, 1)
    assert case.weight_bytes / case.ours.graph.median < 2e7  # 20 TB/s; other tests may share the GPU


@pytest.mark.gpu
def test_costs_of_known_calls():
    x = torch.ones(1 << 20, device="cuda")
    assert costs.reads_back(lambda: x.sum().item())
    assert not costs.reads_back(lambda: x.sin().cos())
    assert costs.launches(lambda: x.sin().cos()) == 2
    assert costs.scratch(lambda: x.sin().cos()) == x.nbytes

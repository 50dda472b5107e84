"""Counts each call's DRAM traffic with Nsight Compute, which runs this module as a program."""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fused_moe.bench.peers import contender
from fused_moe.bench.results import Case
from fused_moe.bench.routes import routing_from
from fused_moe.bench.weights import weight_bytes
from fused_moe.bench.workload import Workload
from fused_moe.checks import require
from fused_moe.core.spec import Shape
from fused_moe.runtime import compat

_METRICS = ("dram__bytes_read.sum", "dram__bytes_write.sum")
_CALLS = 4
_TIMEOUT = 300
# One pass reads both counters, so nothing is replayed. By default ncu would flush the cache before every
# kernel, which would charge a peer for intermediates that really stay in L2.
_OPTIONS = ("--cache-control", "none", "--clock-control", "none", "--profile-from-start", "off")


def available() -> bool:
    """Whether Nsight Compute is installed."""
    return shutil.which("ncu") is not None


def count(cases: Sequence[Case], sources: Mapping[str, str]) -> None:
    """Fill in `extra_dram` for one shape's contenders that compile. `sources` has each routing's argument."""
    chosen = [
        (case, name, result)
        for case in cases
        for name, result in case.results.items()
        if result.graph and contender(name).compiles
    ]
    if not chosen:
        return
    jobs = [[name, case.tokens, sources[case.routing], result.setting] for case, name, result in chosen]
    with tempfile.TemporaryDirectory() as folder:
        task, report = Path(folder, "task.json"), Path(folder, "report.ncu-rep")
        task.write_text(json.dumps({"shape": asdict(cases[0].shape), "jobs": jobs}))
        program = (sys.executable, "-m", __name__, task)
        _ncu(*_OPTIONS, "--metrics", ",".join(_METRICS), "--export", report, *program)
        totals = split(_ncu("--import", report, "--csv", "--page", "raw", "--print-units", "base"))
        reads = json.loads(task.with_suffix(".out").read_bytes())
    require(len(totals) == len(jobs), f"ncu saw {len(totals)} of {len(jobs)} jobs")
    for (_, _, result), total, (calls, weights) in zip(chosen, totals, reads, strict=True):
        result.extra_dram = (total - weights) / calls


def split(table: str) -> list[float]:
    """The bytes of the kernels after each marker, from ncu's raw CSV page."""
    totals: list[float] = []
    for row in csv.DictReader(line for line in table.splitlines() if line.startswith('"')):
        if any(marker in row["Kernel Name"] for marker in compat.MARKERS):
            totals.append(0)
        elif totals:
            totals[-1] += sum(float(row[metric].replace(",", "")) for metric in _METRICS)
    return totals


def _ncu(*arguments: str | Path) -> str:
    try:
        done = subprocess.run(["ncu", *arguments], capture_output=True, text=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise ValueError(f"ncu took more than {_TIMEOUT} s") from None
    errors = [line for line in done.stdout.splitlines() if "==ERROR==" in line]
    lines = errors[:1] + done.stderr.splitlines()[-1:]
    require(done.returncode == 0, f"ncu failed with exit code {done.returncode}: {' '.join(lines)}")
    return done.stdout


@torch.no_grad()
def _profile(shape: Shape, jobs: list[list[Any]]) -> list[tuple[int, float]]:
    """Run each job under the profiler. Returns its number of calls and the weight bytes that they chose."""
    workload = Workload(shape, "cuda", min(tokens for _, tokens, _, _ in jobs))
    layers = {
        name: [contender(name).build(weights, shape) for weights in workload.weights]
        for name in {job[0] for job in jobs}
    }
    reads = []
    for name, tokens, source, setting in jobs:
        batch = workload.batch(tokens, routing_from(source, shape))
        calls = batch.calls(layers[name])
        with contender(name).using(setting):
            for call in calls:  # leaves the cache as it is between two rounds
                call()
            torch.cuda.synchronize()
            with torch.cuda.profiler.profile():
                compat.mark()  # it separates the jobs' kernels
                for call in calls[:_CALLS]:
                    call()
                torch.cuda.synchronize()
        chosen = [ids.unique().numel() for ids in batch.ids[:_CALLS]]
        reads.append((len(chosen), sum(weight_bytes(shape, experts) for experts in chosen)))
    return reads


def main(task: Path) -> None:
    """What ncu runs: the jobs in the file `task`, whose answers go beside it."""
    fields = json.loads(task.read_bytes())
    task.with_suffix(".out").write_text(json.dumps(_profile(Shape(**fields["shape"]), fields["jobs"])))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Test, tune, race and trace on a GPU host within a time budget, and leave the findings in six files.

It runs from a checkout, with nothing installed. Each step is a process of its own, so one that fails,
faults or hangs costs only its share of the time.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import IO

START = time.monotonic()
ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

import torch  # noqa: E402

from fused_moe.bench import results  # noqa: E402
from fused_moe.bench.command import GPU_TOKENS  # noqa: E402
from fused_moe.shapes import FORMATS, PRESETS  # noqa: E402

# Most valuable first: the headline shape, the compute-bound one, then those where launches weigh most.
ORDER = (
    "qwen3-30b",
    "mixtral",
    "qwen3-next-tp4",
    "granite-1b",
    "qwen3.5-35b",
    "deepseek-v3-tp8",
    "olmoe",
    "gpt-oss-20b",
)
STEPS = ("tests", "tune", "race", "trace")
TIMED_OUT = "ran out of time"
PEERS = ROOT / "carry" / "peers"

# Seconds.
GRACE = 5  # for a step to report after it is interrupted
PACKING = 8  # to write the files at the end
LEAST = 10  # a step cannot even start in less
RACE = 100  # what tuning must leave for the race of its shape
TUNE_OVERHEAD = 40  # beyond its own budget: starting, and confirming the winners


class Host:
    def __init__(self, out: Path, work: Path, budget: float, tiny: bool, format: str = "none") -> None:
        self.format = ["--format", format]
        self.out, self.work, self.budget, self.tiny = out, work, budget, tiny
        self.tokens = (2,) if tiny else GPU_TOKENS
        self.outcomes: list[tuple[str, str, float]] = []
        self.reports: list[str] = []
        self.runs: list[results.Run] = []
        self.failed = False

    def left(self) -> float:
        return self.budget - (time.monotonic() - START) - GRACE - PACKING

    def tests(self) -> None:
        # Naming the files spares every worker the import of all the others.
        files = [path for path in sorted(ROOT.glob("tests/test_*.py")) if b"mark.gpu" in path.read_bytes()]
        workers = 0 if self.tiny else max(1, min((os.cpu_count() or 1) // 2, 8))
        options = ["-m", "gpu", "-n", workers, "-v", "--tb=short", "-p", "no:cacheprovider"]
        self.step("tests", self.budget / 4, ["-m", "pytest", *options, *files], shown=12)

    def tune(self, model: str, reserved: float) -> None:
        seconds = min(self.budget / 6, 110, self.left() - reserved - TUNE_OVERHEAD)
        command = ["-m", "fused_moe", "tune", model, *self.format, "--tokens", *self.tokens]
        command += ["--budget", f"{seconds:.0f}"]
        limit = seconds + TUNE_OVERHEAD if seconds >= 2 * LEAST else 0
        self.step(f"tune {model}", limit, command + ["--candidates", 2] * self.tiny)

    def race(self, model: str, thorough: bool) -> None:
        file = self.work / f"{model}.json"
        command = ["-m", "fused_moe", "bench", model, *self.format, "--tokens", *self.tokens, "--json", file]
        command += ["--routing", "uniform", "skewed"] if thorough else ["--no-dram"]
        self.step(f"race {model}", max(2 * RACE, self.budget / 2), command, peers=True)

    def trace(self, model: str) -> None:
        """The shortest call, the longest, and the one that is furthest above its floor."""
        tokens = {self.tokens[0], self.tokens[-1]}
        cases = [case for run in self.runs for case in run.cases if case.label == model and case.ours]
        if cases:  # a few µs of any launch are fixed, and would always single out the shortest
            tokens.add(
                max(cases, key=lambda case: case.times(case.mode)["fused_moe"] / (case.floor + 6)).tokens
            )
        command = [
            ROOT / "bench/trace_layer.py",
            model,
            *self.format,
            "--tokens",
            *sorted(tokens),
            "--out",
            self.work / "traces",
        ]
        self.step(f"trace {model}", max(60, self.budget / 8), command)

    def step(self, name: str, limit: float, arguments: list, *, shown: int = 80, peers: bool = False) -> None:
        """Run Python for at most `limit` seconds. The summary gets the last `shown` lines."""
        last = limit >= self.left()  # cutting the last step short is the plan, not a failure
        limit, start = min(limit, self.left()), time.monotonic()
        if limit < LEAST:
            self.outcomes.append((name, "no time", 0))
            return
        print(f"{name}: up to {limit:.0f} s", flush=True)
        command, outcome = [sys.executable, *map(str, arguments)], "interrupted"
        with (self.out / "log.txt").open("a+b", buffering=0) as log:
            log.write(f"\n==== {name}: {shlex.join(command)}\n".encode())
            offset = log.tell()
            try:
                outcome = run(command, self.environment(peers), log, limit)
            finally:
                log.seek(offset)
                lines = log.read().decode(errors="replace").splitlines()[-shown:]
                self.reports.append("\n".join([f"==== {name}", *(line[:240] for line in lines)]))
                self.outcomes.append((name, outcome, time.monotonic() - start))
                self.failed |= outcome != "ok" and not (last and outcome == TIMED_OUT)
                self.collect()

    def environment(self, peers: bool) -> dict[str, str]:
        paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH")]
        paths += [str(PEERS)] if peers and PEERS.is_dir() else []
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "FUSED_MOE_CACHE": str(self.work / "tables"),
            "FUSED_MOE_BACKEND": "triton",  # never time the fallback by mistake
            "TRITON_INTERPRET": str(int(self.tiny)),
            **({"CUDA_VISIBLE_DEVICES": ""} if self.tiny else {}),
        }

    def collect(self) -> None:
        """Bring the files up to date. This follows every step, in case the host is lost during the next."""
        files = sorted(self.work.glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        self.runs = [run for path in files for run in results.load(path)]
        if self.runs:
            results.save(self.out / "results.json", self.runs)
        for name in ("tables", "traces"):
            if files := sorted((self.work / name).glob("*.json")):
                with zipfile.ZipFile(self.out / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                    for path in files:
                        archive.write(path, path.name)
        (self.out / "summary.txt").write_text(self.summary(), encoding="utf-8")

    def summary(self) -> str:
        lines = [
            f"{name:24}{seconds:5.0f} s  {outcome}" for name, outcome, seconds in self.outcomes if seconds
        ]
        if skipped := [name for name, _, seconds in self.outcomes if not seconds]:
            lines.append(f"no time for: {', '.join(skipped)}")
        return "\n\n".join([*self.reports, "\n".join(["==== steps", *lines])]) + "\n"

    def finish(self) -> None:
        self.collect()
        print(self.summary(), flush=True)
        if self.runs:
            try:
                from fused_moe.bench import chart
            except ImportError as error:
                print(f"no chart: {error}")
            else:
                chart.save(self.out / "chart.png", self.runs)


def run(command: list[str], environment: dict[str, str], log: IO[bytes], limit: float) -> str:
    """Run a command in a process group of its own, leave none of the group alive, and say how it ended."""
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
    )
    try:
        code = process.wait(limit)
        return f"FAILED with exit code {code}" if code else "ok"
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    finally:
        if process.poll() is None:  # on Ctrl-C pytest prints the failures so far
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a new or empty folder")
    add("--budget", type=float, default=480, metavar="SECONDS", help="for everything (default: 480)")
    add("--models", nargs="+", choices=PRESETS, metavar="PRESET", help=f"default: {' '.join(ORDER)}")
    add("--format", choices=FORMATS, default="none", help="of the experts (default: none)")
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="default: all")
    add(
        "--tiny",
        action="store_true",
        help="the same steps on a tiny layer in Triton's interpreter, with no GPU",
    )
    arguments = parser.parse_args()
    if not 30 <= arguments.budget <= 86400:
        parser.error("--budget must be from 30 to 86400 seconds")
    if arguments.out.exists() and (not arguments.out.is_dir() or any(arguments.out.iterdir())):
        parser.error(f"{arguments.out} is not an empty folder")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --tiny tries the steps without one")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    return arguments


def main() -> int:
    arguments = parse()
    steps = arguments.steps
    models = list(dict.fromkeys(arguments.models or (["tiny"] if arguments.tiny else ORDER)))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # an outer time limit keeps the findings too
    if "race" in steps and not arguments.tiny and not PEERS.is_dir():
        print(
            "carry/peers is missing (see bench/pack_peers.py), so only installed peers can race", flush=True
        )
    with tempfile.TemporaryDirectory() as work:
        host = Host(arguments.out, Path(work), arguments.budget, arguments.tiny, arguments.format)
        try:
            if "tests" in steps:
                host.tests()
            for model in models:
                if "tune" in steps:
                    host.tune(model, RACE if "race" in steps else 0)
                if "race" in steps:
                    host.race(model, thorough=model == models[0])
                if "trace" in steps and model == models[0]:
                    host.trace(model)
            for model in models[1:] if "trace" in steps else ():
                host.trace(model)
        except KeyboardInterrupt:
            return 130
        finally:
            host.finish()
    return int(host.failed)


if __name__ == "__main__":
    sys.exit(main())

"""Test, tune, race and trace on a GPU host within a time budget, and leave the findings in eight files.

It runs from a checkout, with nothing installed. Each step is a process of its own, so one that fails,
faults or hangs costs only its share of the time. With --after, it goes on where an earlier command ended.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

START = time.monotonic()
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PEERS = ROOT / "carry" / "peers"
SITE = PEERS / "site"  # the dependencies that the host may lack
sys.path.insert(0, str(ROOT / "src"))
if sys.version_info[:2] == (3, 12):  # which their wheels are for
    sys.path.append(str(SITE))

import torch  # noqa: E402

import shortlist  # noqa: E402
import targets  # noqa: E402
from fused_moe.bench import peers, results  # noqa: E402
from fused_moe.bench.presets import PRESETS, named  # noqa: E402
from fused_moe.cli.bench import GPU_TOKENS  # noqa: E402
from fused_moe.config.config import INTERPRETER  # noqa: E402
from fused_moe.core.files import replacing  # noqa: E402
from fused_moe.core.shapes import FORMATS  # noqa: E402
from fused_moe.runtime import registry  # noqa: E402
from fused_moe.tuning import report, tuner  # noqa: E402

# Most valuable first. The heuristic was fitted to the first six, so the others put it to the test.
ORDER = (*targets.GOALS, "mixtral", "deepseek-v3-tp8:fp8-a8", "gpt-oss-20b:mxfp4", "qwen3.5-35b")
GROUP = 6  # shapes that are tuned before any of them is raced
UNTUNED = "olmoe"
STEPS = ("tests", "check", "tune", "race", "train", "sustained", "model", "trace", "dram")
OK, TIMED_OUT, UNFINISHED = "ok", "ran out of time", "unfinished"
ARCHIVES = ("tables", "traces", "timings")

# Seconds.
GRACE = 5  # for a step to report after it is interrupted
PACKING = 10  # to write the files at the end
TUNE = 40  # for one search
HUNG = 8  # after which the tuner gives a kernel up


class Step(NamedTuple):
    name: str  # begins with one of STEPS
    expected: float  # seconds on 16 cores; it does not start with less left, unless it is the first
    limit: float
    arguments: list  # of Python


class Outcome(NamedTuple):
    status: str
    seconds: float
    report: str  # the end of its output


class Host:
    def __init__(self, out: Path, work: Path, budget: float, tiny: bool) -> None:
        self.out, self.work, self.budget, self.tiny = out, work, budget, tiny
        for name in ARCHIVES:
            (work / name).mkdir(parents=True, exist_ok=True)
        self.device = "Triton interpreter" if tiny else torch.cuda.get_device_name()
        self.tokens = (2,) if tiny else GPU_TOKENS
        self.outcomes: dict[str, Outcome] = {}
        self.runs: list[results.Run] = []
        self.started: list[str] = []  # by this command
        self.todo: list[str] = []

    def resume(self, earlier: Path) -> None:
        progress = json.loads((earlier / "steps.json").read_bytes())
        if progress["device"] != self.device:
            raise ValueError(f"it ran on {progress['device']}, and this is {self.device}")
        self.outcomes = {name: Outcome(*outcome) for name, outcome in progress["steps"].items()}
        if (earlier / "results.json").exists():
            self.runs = results.load(earlier / "results.json")
        for name in ARCHIVES:
            if (earlier / f"{name}.zip").exists():
                shutil.unpack_archive(earlier / f"{name}.zip", self.work / name)
        if (earlier / "log.txt").exists():
            shutil.copyfile(earlier / "log.txt", self.out / "log.txt")

    def start_from(self, candidates: Path) -> None:
        """Have the tuner time the simulator's choices first."""
        card = INTERPRETER if self.tiny else registry.card_of(torch.device("cuda", 0))
        shortlist.enter(candidates, card, self.work / "tables")

    def plan(self, models: Sequence[str], seconds: float) -> Iterator[Step]:
        """Lazily, since a trace depends on the race before it. `seconds` is for one search."""
        yield self.tests()
        yield Step("check", 50, 150, ["-m", "fused_moe", "check", "--no-tune"])
        for model in models:
            if goals := targets.GOALS.get(model):
                yield self.tune([model], 0.75 * seconds, "--tokens", *goals)
        for start in range(0, len(models), GROUP):
            group = models[start : start + GROUP]
            yield self.tune(group, seconds)
            for model in group:
                yield self.race(model, skewed=model == group[0], lora=model in models[:2])
            if start == 0:
                yield from self.other_uses(group, seconds)
        tokens = self.tokens[:1] if self.tiny else (1, 256, 8192)
        yield Step("dram", 60, 120, [*_bench(models[0], tokens, self.tiny), "--peer-configs", 0])

    def other_uses(self, models: Sequence[str], seconds: float) -> Iterator[Step]:
        """An untuned shape, training, a lasting load, a whole model, and traces."""
        if (untuned := "tiny:int6" if self.tiny else UNTUNED) not in models:
            yield self.race(untuned)
        tokens, timings = ["--tokens", *(self.tokens if self.tiny else (1024, 8192))], self.work / "timings"
        yield self.tune(models[:1], seconds, "--backward", *tokens)
        for model in models[:2]:  # over quantised experts, adapters train
            options = ["--lora", 16] * bool(named(model).format)
            options += ["--json", timings / f"backward-{model.replace(':', '-')}.json"]
            yield Step(
                f"train {model}",
                60,
                180,
                ["-m", "fused_moe", "bench", model, "--backward", *tokens, *options],
            )
        options = ["--json", timings / "sustained.json", "--models", *models, *tokens * self.tiny]
        yield Step("sustained", 150, 300, [HERE / "sustained.py", self.out / "results.json", *options])
        options = [
            "--json",
            timings / "whole-model.json",
            *["--tiny", "--layers", 1, "--batches", 1] * self.tiny,
        ]
        yield Step("model", 45, 120, ["bench/whole_model.py", *options])
        yield from map(self.trace, models[:3])

    def tests(self) -> Step:
        # Naming the files spares every worker the import of all the others.
        files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()]
        workers = 0 if self.tiny else min(os.cpu_count() or 1, 16)
        options = f"-m gpu -n {workers} --dist worksteal -q -rfE --tb=no --disable-warnings -p hurried_pytest"
        options += " --continue-on-collection-errors -p no:cacheprovider -p no:benchmark"
        return Step("tests", 240, 330, ["-m", "pytest", *options.split(), *files])

    def tune(self, models: Sequence[str], seconds: float, *more: object) -> Step:
        options = ["--tokens", *self.tokens, "--candidates", 2] if self.tiny else ["--timeout", HUNG]
        command = ["-m", "fused_moe", "tune", *models, "--budget", seconds, *options, *more]
        name, total = " ".join(map(str, ("tune", *models, *more))), seconds * len(models)
        return Step(name, total + 15, tuner.OVERRUN * total + 60, command)

    def race(self, model: str, skewed: bool = False, lora: bool = False) -> Step:
        options = ["--peer-configs", 4, "--no-dram", "--json", self.work / "race.json"]
        options += ["--routing", "uniform", "skewed"] * skewed + ["--lora", 16] * lora
        expected = 45 + 20 * skewed + 10 * lora
        return Step(
            f"race {model}", expected, 3 * expected, [*_bench(model, self.tokens, self.tiny), *options]
        )

    def trace(self, model: str) -> Step:
        """The shortest call, the longest, and the one that is furthest above its bound."""
        tokens = {self.tokens[0], self.tokens[-1]}
        if cases := [case for run in self.runs for case in run.cases if case.label == model and case.ours]:
            tokens.add(max(cases, key=targets.over_bound).tokens)
        options = ["--tokens", *sorted(tokens), "--out", self.work / "traces"]
        return Step(f"trace {model}", 25, 75, ["bench/trace_layer.py", model, *options])

    def work_through(self, steps: Iterable[Step], wanted: Sequence[str] | None) -> None:
        """A step that failed earlier runs again only if `wanted` names its kind."""
        for step in steps:
            status = self.outcomes[step.name].status if step.name in self.outcomes else UNFINISHED
            if step.name.split()[0] not in (wanted or STEPS) or status == OK:
                continue
            if status != UNFINISHED and not wanted:
                continue
            if self.todo or (self.started and step.expected > self.left()):
                self.todo.append(step.name)
            else:
                self.step(step)

    def left(self) -> float:
        return self.budget - (time.monotonic() - START) - GRACE - PACKING

    def step(self, step: Step) -> None:
        own = step.limit * (10 if self.tiny else 1)  # the interpreter is slow
        limit, start = min(own, self.left()), time.monotonic()
        print(f"{step.name}: up to {limit:.0f} s", flush=True)
        self.started.append(step.name)
        command, status = [sys.executable, *map(str, step.arguments)], UNFINISHED
        with (self.out / "log.txt").open("a+b", buffering=0) as log:
            log.write(f"\n==== {step.name}: {shlex.join(command)}\n".encode())
            offset = log.tell()
            try:
                status = run(command, self.environment(step), log, limit)
                if status == TIMED_OUT and limit < own:  # the budget ended, which is no failure
                    status = UNFINISHED
                    self.todo.append(step.name)
            finally:
                log.seek(offset)
                lines = log.read().decode(errors="replace").splitlines()[-120:]
                tail = "\n".join([f"==== {step.name}", *(line[:240] for line in lines)])
                self.outcomes[step.name] = Outcome(status, time.monotonic() - start, tail)
                self.collect()

    def environment(self, step: Step) -> dict[str, str]:
        testing = step.name == "tests"
        paths = [ROOT / "src", os.environ.get("PYTHONPATH"), HERE if testing else PEERS]
        paths += [SITE] * (str(SITE) in sys.path)
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "FUSED_MOE_CACHE": str(self.work / "tables"),
            "FUSED_MOE_BACKEND": "triton",  # never time the fallback by mistake
            "TRITON_INTERPRET": str(int(self.tiny)),
            "TRITON_STORE_BINARY_ONLY": str(int(not testing)),  # spares writing each kernel's stages
            **({"CUDA_VISIBLE_DEVICES": ""} if self.tiny else {}),
        }

    def collect(self) -> None:
        """Bring the files up to date. This follows every step, in case the host is lost during the next."""
        if (race := self.work / "race.json").exists():
            (new,) = results.load(race)
            self.runs = [*(run for run in self.runs if run.cases[0].label != new.cases[0].label), new]
            race.unlink()
        if self.runs:
            results.save(self.out / "results.json", self.runs)
        for name in ARCHIVES:  # a journal lets the next command go on with a search
            if files := sorted(filter(Path.is_file, (self.work / name).rglob("[!.]*.*"))):
                with (
                    replacing(self.out / f"{name}.zip") as draft,
                    zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive,
                ):
                    for path in files:
                        archive.write(path, path.relative_to(self.work / name))
        with replacing(self.out / "steps.json") as draft:
            draft.write_text(json.dumps({"device": self.device, "steps": self.outcomes}), encoding="utf-8")

    def failures(self) -> list[str]:
        return [name for name in self.started if self.outcomes[name].status not in (OK, UNFINISHED)]

    def finish(self) -> None:
        """The end of the output may be all that is seen, so what needs a decision comes last."""
        self.collect()
        tables = sorted((self.work / "tables").glob("*.json"))
        findings = ["\n".join(["==== verdict", *report.verdict(tables)])] if tables else []
        findings += [f"==== targets\n{targets.against_targets(self.runs, tables)}"] if self.runs else []
        findings += [f"==== goals\n{targets.against_goals(self.runs)}"] if self.runs else []
        lines = [
            f"{seconds:5.0f} s  {name}: {status}" for name, (status, seconds, _) in self.outcomes.items()
        ]
        lines += [f"left for a command with --after: {', '.join(self.todo)}"] if self.todo else []
        steps, reports = "\n".join(["==== steps", *lines]), [each.report for each in self.outcomes.values()]
        with replacing(self.out / "summary.txt") as draft:
            draft.write_text("\n\n".join([*reports, *findings, steps]) + "\n", encoding="utf-8")
        failed = [self.outcomes[name].report for name in self.failures()]
        print(*findings, *failed, steps, sep="\n\n", flush=True)
        if self.runs:
            try:
                from fused_moe.bench import chart
            except ImportError as error:
                print(f"no chart: {error}")
            else:
                chart.save(self.out / "chart.png", self.runs)


def _bench(model: str, tokens: Sequence[int], alone: bool = False) -> list:
    """transformers' blocks are far behind the other peers, and slow to import."""
    rivals = [
        name for name, peer in peers.PEERS.items() if peer.compiles and named(model).format in peer.formats
    ]
    return ["-m", "fused_moe", "bench", model, "--tokens", *tokens, "--peers", *([] if alone else rivals)]


def run(command: list[str], environment: dict[str, str], log: IO[bytes], limit: float) -> str:
    """Run a command in a process group of its own, leave none of the group alive, and say how it ended."""
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
    )
    try:
        code = process.wait(limit)
        return f"FAILED with exit code {code}" if code else OK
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
    add("--after", type=Path, metavar="FOLDER", help="an earlier command's findings, to go on from")
    add("--budget", type=float, default=550, metavar="SECONDS", help="for this command (default: 550)")
    add("--tune", type=float, default=TUNE, metavar="SECONDS", help=f"for each search (default: {TUNE})")
    add("--models", nargs="+", metavar="PRESET[:FORMAT]", help=f"default: {' '.join(ORDER)}")
    add("--shortlist", type=Path, default=shortlist.DESTINATION, metavar="FILE", help="of shortlist.py")
    add("--format", choices=FORMATS, help="of all the models' experts")
    add("--steps", nargs="+", choices=STEPS, help="default: all")
    add("--tiny", action="store_true", help="the same steps on a tiny layer in Triton's interpreter")
    arguments = parser.parse_args()
    models = arguments.models or (["tiny"] if arguments.tiny else ORDER)
    if arguments.format:
        models = [f"{model.partition(':')[0]}:{arguments.format}".removesuffix(":none") for model in models]
    arguments.models = list(dict.fromkeys(models))
    for model in arguments.models:
        preset, colon, format = model.partition(":")
        if preset not in PRESETS or (colon and format not in FORMATS):
            parser.error(f"{model} is no PRESET[:FORMAT] of {', '.join(PRESETS)} and {', '.join(FORMATS)}")
    if not (30 <= arguments.budget <= 86400 and 1 <= arguments.tune <= 86400):
        parser.error("--budget must be from 30 to 86400 seconds, and --tune from 1")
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
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # an outer time limit keeps the findings too
    if not arguments.tiny and not PEERS.is_dir():
        print("carry/peers is missing (see bench/offline/pack_peers.py), so only installed peers can race")
    with tempfile.TemporaryDirectory() as work:
        host = Host(arguments.out.resolve(), Path(work), arguments.budget, arguments.tiny)
        try:
            if arguments.after:
                host.resume(arguments.after)
            elif arguments.shortlist.exists():
                host.start_from(arguments.shortlist)
            else:
                print(f"{arguments.shortlist} is missing (see shortlist.py), so the tuner starts unaided")
        except (OSError, ValueError) as error:
            print(f"cannot go on from {arguments.after or arguments.shortlist}: {error}", file=sys.stderr)
            return 2
        try:
            host.work_through(host.plan(arguments.models, arguments.tune), arguments.steps)
        except KeyboardInterrupt:
            return 130
        finally:
            host.finish()
    return int(bool(host.failures()))


if __name__ == "__main__":
    sys.exit(main())

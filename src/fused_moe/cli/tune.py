"""`fused-moe tune`."""

import argparse
import datetime
import itertools
import math
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fused_moe.bench.presets import (
    add_bucket_argument,
    add_shape_arguments,
    buckets_from,
    shapes_from,
    summary,
)
from fused_moe.checks import require
from fused_moe.cli.explain import settings
from fused_moe.config import tables
from fused_moe.config.config import Card, Config
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry
from fused_moe.tuning import scores
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.moves import difference
from fused_moe.tuning.rig import Rig
from fused_moe.tuning.search import Search, Trial
from fused_moe.tuning.tuner import Crew, Tuner, Verdict

_MAX_JOBS = 32  # each compiler takes about a gigabyte


class Task(NamedTuple):
    label: str
    rig: Rig
    search: Search
    path: Path  # of the table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add_bucket_argument(parser)
    add = parser.add_argument
    add("--budget", type=float, default=110, metavar="SECONDS", help="for each shape (default: 110)")
    add("--candidates", type=int, metavar="N", help="the most configs that a bucket races, with its default")
    add("--output", metavar="FOLDER", help=f"default: ${tables.CACHE_VARIABLE}, or the user's cache")
    add("--force", action="store_true", help="also tune the buckets that the table already holds")
    add("--jobs", type=int, metavar="N", help="compilers to run at once (default: one less than the cores)")
    add("--timeout", type=float, metavar="SECONDS", help="after which a kernel counts as hung (default: 20)")


def run(arguments: argparse.Namespace) -> int:
    shapes, buckets = shapes_from(arguments), buckets_from(arguments)
    for name in ("budget", "timeout", "candidates", "jobs"):
        value = getattr(arguments, name)
        require(value is None or value > 0, f"--{name} must be positive; got {value}")
    require(arguments.candidates != 1, "--candidates counts the default, so it must be at least 2")
    card, device = _target(next(iter(shapes.values())))
    folder = Path(os.path.expanduser(arguments.output)) if arguments.output else tables.cache_folder()
    _require_writable(folder)
    timeout, tasks = arguments.timeout or (20 if device.type == "cuda" else 240), {}
    for label, shape in shapes.items():
        path = folder / tables.file_name(card, shape)
        known = _tuned(path, card, shape)
        todo = [tokens for tokens in buckets if arguments.force or tokens not in known]
        if len(todo) < len(buckets):
            print(f"{path} already holds {len(buckets) - len(todo)} of the buckets; --force redoes them")
        if todo:  # two models may have one shape
            search = Search(card, shape, todo, arguments.candidates or math.inf)
            tasks[shape] = Task(label, Rig(card, shape, device, timeout), search, path)
    if device.type != "cuda":
        print("Triton's interpreter is on: the times say nothing about a GPU, and no GPU will use the table.")
    complete = tune(list(tasks.values()), arguments.budget, arguments.jobs or _jobs(device))
    if folder.resolve() not in (tables.cache_folder().resolve(), tables.SHIPPED.resolve()):
        print(f"To use the tables in {folder}, point {tables.CACHE_VARIABLE} at that folder.")
    return 0 if complete else 1


def tune(tasks: Sequence[Task], budget: float, jobs: int) -> bool:
    """Tune each task's buckets into its table, and say whether all of them got an entry."""
    with Crew(jobs) as crew:
        tuners = [_tuner(task, crew) for task in tasks]
        for tuner, successor in itertools.pairwise(tuners):
            tuner.successor = successor
        return all([_tune(task, tuner, budget) for task, tuner in zip(tasks, tuners, strict=True)])


def _tuner(task: Task, crew: Crew) -> Tuner:
    (_, rig, search, path), journal = task, Journal(task.path)
    if timings := journal.replay(search):
        print(f"resuming from {timings} timings in {journal.path}")
    # An earlier winner, the user's or a shipped one, must be beaten to go.
    for configs in (_tuned(path, rig.card, rig.shape), *tables.related(rig.card, rig.shape)):
        for tokens, config in configs.items():
            search.enter(Trial(tokens, config, "table"))
    search.open()
    return Tuner(rig, search, journal, crew)


def _tune(task: Task, tuner: Tuner, budget: float) -> bool:
    (label, rig, search, path), start = task, time.monotonic()
    print(f"{label}: {summary(rig.shape)} on {rig.card.name}")
    layout = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=1, bar_format=layout, leave=False, disable=None) as bar:

        def progress(share: float) -> None:
            bar.set_postfix_str(f"{len(tuner.built)} compiled, {len(search.failures)} skipped", False)
            bar.update(share - bar.n)

        exhausted = tuner.run(budget, progress)
        bar.set_postfix_str("confirming the winners")
        # A bucket in the table is never tuned again unasked, so it takes a real race to get there.
        verdicts = tuner.verdicts([tokens for tokens in search.trials if exhausted or search.raced(tokens)])
    winners = {tokens: verdict for tokens, verdict in verdicts.items() if verdict is not None}
    for tokens, verdict in winners.items():
        notes = {"measured": _notes(verdict), "gains": scores.gains(search, tokens)}
        tables.store(path, rig.card, rig.shape, tokens, verdict.config, notes)
    print(*_report(search, verdicts), sep="\n")
    if complete := len(winners) == len(search.trials):
        tuner.journal.discard()
    elif not exhausted:
        print("Time ran out. The same command goes on from here, and a larger --budget gets further.")
    took = f"{len(tuner.built)} kernels in {time.monotonic() - start:.0f} s"
    print(f"{took}; wrote {len(winners)} of {len(search.trials)} buckets to {path}")
    return complete


def _report(search: Search, verdicts: Mapping[int, Verdict | None]) -> Iterator[str]:
    row = "{:>6} {:>5} {:>11} {:>11}  {}".format
    yield row("tokens", "raced", "default us", "tuned us", "change")
    for tokens, default in search.defaults.items():
        raced = len(search.times(tokens))
        if (verdict := verdicts.get(tokens)) is None:
            yield row(tokens, raced, "-", "-", "no config works" if tokens in verdicts else "unfinished")
        else:
            before = "failed" if verdict.default_us is None else f"{verdict.default_us:.1f}"
            change = settings(difference(default, verdict.config)) or "the default stays"
            yield row(tokens, raced, before, f"{verdict.us:.1f}", change)
        if reason := search.failures.get(search.default_kernel(tokens)):
            yield f"       the default failed: {reason}"
    for reason, count in Counter(search.failures.values()).most_common():
        yield f"skipped {count}: {reason}"


def _notes(verdict: Verdict) -> dict[str, Any]:
    import triton

    return {
        "us": round(verdict.us, 2),
        "default_us": verdict.default_us and round(verdict.default_us, 2),
        "triton": triton.__version__,
        "date": datetime.date.today().isoformat(),
    }


def _target(shape: Shape) -> tuple[Card, torch.device]:
    interpreter = os.environ.get("TRITON_INTERPRET") == "1"
    require(interpreter or torch.cuda.is_available(), "tuning needs a CUDA GPU, and torch sees none")
    device = torch.device("cpu" if interpreter else "cuda:0")
    with registry.backend("triton"), warnings.catch_warnings(action="ignore", category=tables.TableWarning):
        card = registry.choose(shape, 1, device).card
    assert card is not None
    return card, device


def _jobs(device: torch.device) -> int:
    return max(1, min(len(os.sched_getaffinity(0)) - 1, _MAX_JOBS)) if device.type == "cuda" else 1


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = f"choose another folder with --output or {tables.CACHE_VARIABLE}"
        raise ValueError(f"cannot write to {folder} ({error.strerror}); {advice}") from None


def _tuned(path: Path, card: Card, shape: Shape) -> dict[int, Config]:
    """What a table holds. One that was edited wrongly is the user's to mend, not ours to overwrite."""
    try:
        configs, problems = tables.read_configs(path, card, shape) if path.exists() else ({}, [])
        require(not problems, "; ".join(problems))
    except ValueError as error:
        raise ValueError(f"{error}. Mend or remove it, then tune again") from None
    return configs

"""`fused-moe tune`."""

import argparse
import datetime
import math
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fused_moe import registry, tables
from fused_moe.config import Card, Config
from fused_moe.explain import settings
from fused_moe.options import require
from fused_moe.shapes import add_bucket_argument, add_shape_arguments, buckets_from, shapes_from, summary
from fused_moe.spec import Shape
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.moves import difference
from fused_moe.tuning.rig import Rig
from fused_moe.tuning.search import Search, Trial
from fused_moe.tuning.tuner import Tuner, Verdict

_MAX_JOBS = 32  # each compiler takes about a gigabyte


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
    # Read every table before any work, so that a damaged one costs no GPU time.
    paths = {shape: folder / tables.file_name(card, shape) for shape in shapes.values()}
    for shape, path in paths.items():
        _tuned(path, card, shape)
    if device.type != "cuda":
        print("Triton's interpreter is on: the times say nothing about a GPU, and no GPU will use the table.")
    complete = True
    for label, shape in shapes.items():
        print(f"{label}: {summary(shape)} on {card.name}")
        known = _tuned(paths[shape], card, shape)
        todo = [tokens for tokens in buckets if arguments.force or tokens not in known]
        if len(todo) < len(buckets):
            print(
                f"{paths[shape]} already holds {len(buckets) - len(todo)} of the buckets; --force redoes them"
            )
        if todo:
            rig = Rig(card, shape, device, arguments.timeout or (20 if device.type == "cuda" else 240))
            search = Search(card, shape, todo, arguments.candidates or math.inf)
            complete &= tune(rig, search, paths[shape], arguments.budget, arguments.jobs or _jobs(device))
    if folder.resolve() not in (tables.cache_folder().resolve(), tables.SHIPPED.resolve()):
        print(f"To use the tables in {folder}, point {tables.CACHE_VARIABLE} at that folder.")
    return 0 if complete else 1


def tune(rig: Rig, search: Search, path: Path, budget: float, jobs: int) -> bool:
    """Tune the search's buckets into the table at `path`, and say whether all of them got an entry."""
    journal, start = Journal(path), time.monotonic()
    if timings := journal.replay(search):
        print(f"resuming from {timings} timings in {journal.path}")
    known = _tuned(path, rig.card, rig.shape)
    for tokens in search.trials:  # an earlier winner, the user's or a shipped one, must be beaten to go
        found = tables.lookup(rig.card, rig.shape, tokens)
        for config in filter(None, (known.get(tokens), found and found[0])):
            search.enter(Trial(tokens, config, "table"))
    with Tuner(rig, search, journal, jobs) as tuner:
        layout = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        with tqdm(total=1, bar_format=layout, leave=False, disable=None) as bar:

            def progress(share: float) -> None:
                bar.set_postfix_str(f"{len(tuner.built)} compiled, {len(search.failures)} skipped", False)
                bar.update(share - bar.n)

            exhausted = tuner.run(budget, progress)
        print(f"{'tokens':>6} {'raced':>5} {'default µs':>11} {'tuned µs':>11}  change")
        written = [_settle(tuner, tokens, path, exhausted) for tokens in search.trials]
    for reason, count in Counter(search.failures.values()).most_common():
        print(f"skipped {count}: {reason}")
    if all(written):
        journal.discard()
    elif not exhausted:
        print("Time ran out. The same command goes on from here, and a larger --budget gets further.")
    took = f"{len(tuner.built)} configs in {time.monotonic() - start:.0f} s"
    print(f"{took}; wrote {sum(written)} of {len(written)} buckets to {path}")
    return all(written)


def _settle(tuner: Tuner, tokens: int, path: Path, exhausted: bool) -> bool:
    """Decide a bucket, print its line, and say whether the table now holds it."""
    search, rig = tuner.search, tuner.rig
    default, times = search.defaults[tokens], search.times(tokens)
    # A bucket in the table is never tuned again unasked, so it takes a real race to get there.
    waiting = {trial.move for trial in search.pending() if trial.tokens == tokens}
    raced = exhausted or (len(times) > 1 and waiting.isdisjoint(("default", "table")))
    verdict = tuner.decide(tokens) if raced else None
    if verdict is None:
        outcome = f"{'-':>11} {'-':>11}  {'no config works' if raced else 'unfinished'}"
    else:
        tables.store(path, rig.card, rig.shape, tokens, verdict.config, {"measured": _notes(verdict)})
        before = "failed" if verdict.default_us is None else f"{verdict.default_us:.1f}"
        change = settings(difference(default, verdict.config)) or "the default stays"
        outcome = f"{before:>11} {verdict.us:>11.1f}  {change}"
    print(f"{tokens:>6} {len(times):>5} {outcome}", flush=True)
    if default in search.failures:
        print(f"{'':>6} the default failed: {search.failures[default]}")
    return verdict is not None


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
    with registry.backend("triton"):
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

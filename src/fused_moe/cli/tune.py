"""`fused-moe tune`."""

import argparse
import datetime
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

from fused_moe.bench.pool import Pool
from fused_moe.checks import require
from fused_moe.cli.arguments import add_bucket_argument, add_shape_arguments, shapes_from
from fused_moe.config import tables
from fused_moe.config.config import Card, Config
from fused_moe.core.files import local_path
from fused_moe.core.shapes import summary
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry
from fused_moe.runtime.explain import buckets_of, settings
from fused_moe.tuning import backward, report
from fused_moe.tuning.harness import Harness
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.neighbours import difference
from fused_moe.tuning.search import FORWARD, TABLE, Search, Space, Trial
from fused_moe.tuning.tuner import Tuner, Winner

_MAX_JOBS = 32  # each compiler takes about a gigabyte


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add_bucket_argument(parser)
    add = parser.add_argument
    add("--budget", type=float, default=110, metavar="SECONDS", help="for each shape (default: 110)")
    add("--candidates", type=int, metavar="N", help="the most configs that a bucket tries, with its default")
    add("--output", metavar="FOLDER", help=f"default: ${tables.CACHE_VARIABLE}, or the user's cache")
    add(
        "--backward", action="store_true", help="tune the backward pass's kernel, in place of the forward one"
    )
    add("--force", action="store_true", help="also tune the buckets that the table already holds")
    add("--jobs", type=int, metavar="N", help="compilers to run at once (default: one less than the cores)")
    add("--timeout", type=float, metavar="SECONDS", help="after which a kernel counts as hung (default: 20)")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a bucket got no entry."""
    return 0 if planned(arguments).carry_out() else 1


class Plan(NamedTuple):
    """What a command line asks for, once it has been checked."""

    card: Card
    device: torch.device
    folder: Path
    tables: list[str]  # their paths within the folder
    searches: dict[Path, tuple[str, Harness, Search]]  # for the tables that lack buckets, each with a label
    budget: float
    jobs: int

    def carry_out(self) -> bool:
        """Tune each shape, and say whether every bucket got an entry."""
        if self.device.type != "cuda":
            print("Triton's interpreter is on: the times say nothing about a GPU, and no GPU uses the table.")
        complete = True
        for path, (label, harness, search) in self.searches.items():
            print(f"{label}: {summary(search.shape)} on {self.card.name}")
            complete &= tune(harness, search, path, self.budget, self.jobs)
        if self.folder.resolve() not in (tables.cache_folder().resolve(), tables.SHIPPED.resolve()):
            print(f"To use the tables in {self.folder}, point {tables.CACHE_VARIABLE} at that folder.")
        return complete


def planned(arguments: argparse.Namespace, default: Sequence[str] = ()) -> Plan:
    """Raise a ValueError for bad input. `default` has the presets to tune if no shape is named."""
    shapes, buckets = shapes_from(arguments, default), buckets_of(arguments.tokens, "--tokens")
    for name in ("budget", "timeout", "candidates", "jobs"):
        value = getattr(arguments, name)
        require(value is None or value > 0, f"--{name} must be positive; got {value}")
    require(arguments.candidates != 1, "--candidates counts the default, so it must be at least 2")
    card, device = _target(next(iter(shapes.values())))
    folder = local_path(arguments.output) if arguments.output else tables.cache_folder()
    timeout, searches = arguments.timeout or (20 if device.type == "cuda" else 240), {}
    space, harness = (backward.SPACE, backward.BackwardHarness) if arguments.backward else (FORWARD, Harness)
    for label, shape in shapes.items():
        path = folder / space.tables.file_name(card, shape)
        _require_writable(path.parent)
        known = _tuned(space, path, card, shape)
        todo = [tokens for tokens in buckets if arguments.force or tokens not in known]
        if len(todo) < len(buckets):
            print(f"{path} already holds {len(buckets) - len(todo)} of the buckets; --force redoes them")
        if todo:  # two models may have one shape
            search = Search(card, shape, todo, arguments.candidates or math.inf, space)
            searches[path] = label, harness(card, shape, device, timeout), search
    names = list(dict.fromkeys(space.tables.file_name(card, shape) for shape in shapes.values()))
    return Plan(card, device, folder, names, searches, arguments.budget, arguments.jobs or _jobs(device))


def tune(harness: Harness, search: Search, path: Path, budget: float, jobs: int) -> bool:
    """Tune a search's buckets into the table at `path`, and say whether all of them got an entry."""
    card, shape, journal, start = search.card, search.shape, Journal(path), time.monotonic()
    if timings := journal.replay(search):
        print(f"resuming from {timings} timings in {journal.path}")
    # An earlier winner, the user's or a shipped one, must be beaten to go.
    for configs in (_tuned(search.space, path, card, shape), *search.space.tables.related(card, shape)):
        for tokens, config in configs.items():
            search.enter(Trial(tokens, config, TABLE))
    layout = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with (
        Pool(jobs, niceness=5) as compilers,  # they give way to the timing process, which feeds the GPU
        Pool(1) as timer,
        tqdm(total=1, bar_format=layout, leave=False, disable=None) as bar,
    ):
        tuner = Tuner(harness, search, journal, compilers, timer)

        def progress(share: float) -> None:
            bar.set_postfix_str(f"{len(tuner.built)} compiled, {len(search.failures)} skipped", False)
            bar.update(share - bar.n)

        exhausted = tuner.climb(budget, progress)
        bar.set_postfix_str("confirming the winners")
        # Only --force tunes a bucket again, so one that has compared nothing stays out of the table.
        decided = tuner.confirm([tokens for tokens in search.trials if exhausted or search.compared(tokens)])
    winners = {tokens: winner for tokens, winner in decided.items() if winner is not None}
    for tokens, winner in winners.items():
        notes: dict[str, Any] = {"measured": _measured(winner)}
        if search.space is FORWARD:  # for `fused-moe verdict`
            notes["gains"] = report.gains(search, tokens)
        search.space.tables.store(path, card, shape, tokens, winner.config, notes)
    print(*_outcome(search, decided), sep="\n")
    if complete := len(winners) == len(search.trials):
        journal.discard()
    elif not exhausted:
        print("Time ran out. The same command goes on from here, and a larger --budget gets further.")
    took = f"{len(tuner.built)} kernels in {time.monotonic() - start:.0f} s"
    print(f"{took}; wrote {len(winners)} of {len(search.trials)} buckets to {path}")
    return complete


def _outcome(search: Search, winners: Mapping[int, Winner | None]) -> Iterator[str]:
    row = "{:>6} {:>5} {:>11} {:>11}  {}".format
    yield row("tokens", "raced", "default us", "tuned us", "change")
    for tokens, default in search.defaults.items():
        raced = len(search.times(tokens))
        if (winner := winners.get(tokens)) is None:
            yield row(tokens, raced, "-", "-", "no config works" if tokens in winners else "unfinished")
        else:
            before = "failed" if winner.default_us is None else f"{winner.default_us:.1f}"
            change = settings(difference(default, winner.config)) or "the default stays"
            yield row(tokens, raced, before, f"{winner.us:.1f}", change)
        if reason := search.failures.get(search.default_kernel(tokens)):
            yield f"       the default failed: {reason}"
    for reason, count in Counter(search.failures.values()).most_common():
        yield f"skipped {count}: {reason}"


def _measured(winner: Winner) -> dict[str, Any]:
    import triton

    return {
        "us": round(winner.us, 2),
        "default_us": winner.default_us and round(winner.default_us, 2),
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


def _tuned(space: Space, path: Path, card: Card, shape: Shape) -> dict[int, Config]:
    """What a table holds. One that was edited wrongly is the user's to mend, not ours to overwrite."""
    try:
        configs, problems = space.tables.read_configs(path, card, shape) if path.exists() else ({}, [])
        require(not problems, "; ".join(problems))
    except ValueError as error:
        raise ValueError(f"{error}. Mend or remove it, then tune again") from None
    return configs

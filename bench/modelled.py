"""Modelled times of the compiled kernel, from the tests' simulator. It needs g++ and no GPU.

    python bench/modelled.py granite-1b qwen3-30b:int4 --tokens 1 16 --timeline
    python bench/modelled.py --hidden 1024 --width 256 --experts 64 --top-k 6 --card b200
    python bench/modelled.py qwen3-30b --scheme Q3_K --lora 16
    python bench/modelled.py granite-1b --tokens 1 64 --compare

No time that it models is a measurement. docs/simulator.md says how far they can be trusted.
"""

import argparse
import contextlib
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from torch import Tensor

import fused_moe
from fused_moe.bench import results
from fused_moe.bench.presets import PRESETS
from fused_moe.checks import require
from fused_moe.cli.arguments import add_shape_arguments, shapes_from
from fused_moe.config import tables
from fused_moe.config.config import Config
from fused_moe.core.shapes import FORMATS, summary
from fused_moe.core.spec import MAX_TOKENS, Shape
from fused_moe.runtime import registry

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gpusim import CARDS, simulated
from tests.gpusim.layers import Layer
from tests.support.schemes import SCHEMES

RESULTS = Path(__file__).with_name("results") / "h200.json"
HEADING = (
    "tokens  modelled µs   error  DRAM MB    L2 MB  tensor   issue  shared  registers  spilled  resident"
)


class Call(NamedTuple):
    tokens: int
    config: Config | None = None  # the registry's own, if none
    measured: float | None = None  # µs
    origin: str = ""


def measurements(card: str, race: Path, folder: Path) -> Iterator[tuple[Shape, Call]]:
    """What was timed on a card, by the tuner and in the race, with the config that ran."""
    for path in sorted(folder.glob("*.json")):
        its, shape, buckets = tables.read_any(path)
        for tokens, entry in buckets.items() if its.name == card else ():
            if entry.measured:
                yield shape, Call(tokens, entry.config, entry.measured.us, "table")
    for run in results.load(race):
        for case in run.cases if run.device == card else ():
            if case.routing == "uniform" and case.ours and case.ours.graph:
                config = tables.parse_config(case.config)
                yield case.shape, Call(case.tokens, config, case.ours.graph.median, "race")


def simulate(layer: Layer, call: Call, card: str, time_only: bool) -> tuple[Any, Tensor, Tensor]:
    """The simulator's record of one call, its input and its output."""
    shape, x = layer.shape, layer.tokens(call.tokens)
    # Enough for the router, whose results decide what the experts do.
    budget = 3 * max(len(x), 128) * shape.hidden * max(shape.experts, 128)
    with (
        simulated(card, graph=True, flop_budget=budget if time_only else math.inf) as gpu,
        registry.override(backend="triton", config=call.config),
    ):
        y = layer.module(x)
    (run,) = gpu.runs
    return run, x, y


def model(layer: Layer, call: Call, arguments: argparse.Namespace) -> tuple[float, bool]:
    """Print a call's row. Returns its modelled µs, and whether its output was wrong."""
    with fused_moe.timeline.record() if arguments.timeline else contextlib.nullcontext() as timeline:
        run, x, y = simulate(layer, call, arguments.card, arguments.time_only)
    us, error = run.ns / 1e3, None if run.skipped_math else layer.error(x, y, rows=8)
    sms = CARDS[arguments.card].sms
    busy = (each / run.ns / sms for each in (run.tensor_busy, run.issue_busy, run.shared_busy))
    columns = [
        f"{len(x):6} {us:12.1f} {'' if error is None else f'{error:.4f}':>7}",
        f"{(run.dram_read + run.dram_written) / 1e6:8.1f} {(run.l2_read + run.l2_written) / 1e6:8.1f}",
        *(f"{each:7.0%}" for each in busy),
        f"{run.code.registers:10} {run.code.spilled:8} {run.resident:9}",
    ]
    if call.measured:
        columns.append(f"{call.measured:12.1f} {us / call.measured - 1:+10.1%}  {call.origin}")
    print(*columns, flush=True)
    if timeline is not None:
        print(f"Modelled timeline:\n{timeline.summary()}")
    return us, error is not None and not error < layer.tolerance


def chosen_calls(arguments: argparse.Namespace) -> dict[Shape, list[Call]]:
    for tokens in arguments.tokens or ():
        require(1 <= tokens <= MAX_TOKENS, f"--tokens must be from 1 to {MAX_TOKENS}; got {tokens}")
    if not arguments.compare:
        wanted = shapes_from(arguments).values()
        return {shape: [*map(Call, arguments.tokens or [1])] for shape in wanted}
    require(not (arguments.scheme or arguments.lora), "--scheme and --lora have no measurements to compare")
    every = [f"{preset}:{format}" for preset in PRESETS for format in FORMATS]
    wanted, calls = shapes_from(arguments, default=every).values(), {}
    for shape, call in measurements(CARDS[arguments.card].name, arguments.results, arguments.tables):
        if shape in wanted and call.tokens in (arguments.tokens or [call.tokens]):
            calls.setdefault(shape, []).append(call)
    require(calls, f"the {arguments.card} was not measured at these shapes and token counts")
    return calls


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_shape_arguments(parser)
    parser.add_argument("--tokens", type=int, nargs="+", metavar="T", help="default: 1, or all to compare")
    parser.add_argument("--card", type=str.lower, default="h200", choices=CARDS)
    parser.add_argument("--scheme", choices=SCHEMES, metavar="NAME", help=f"one of: {', '.join(SCHEMES)}")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="add an adapter to every matrix")
    parser.add_argument("--time-only", action="store_true", help="skip the experts' arithmetic in long calls")
    parser.add_argument("--timeline", action="store_true", help="show when each phase runs")
    parser.add_argument("--compare", action="store_true", help="model the calls that were timed on the card")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FILE", help="the race to compare")
    parser.add_argument("--tables", type=Path, default=tables.SHIPPED, metavar="FOLDER", help="to compare")
    arguments, gaps, failed = parser.parse_args(argv), [], False
    try:
        for shape, calls in chosen_calls(arguments).items():
            layer = Layer(shape, arguments.scheme, arguments.lora)
            parts = summary(shape), arguments.scheme, arguments.lora and f"LoRA of rank {arguments.lora}"
            name = ", ".join(filter(None, parts))
            print(f"{name}: a model of {arguments.card}, with Triton {triton.__version__}")
            print(HEADING + "  measured µs  difference" * arguments.compare)
            for call in calls:
                us, wrong = model(layer, call, arguments)
                failed |= wrong
                gaps += [abs(us / call.measured - 1)] if call.measured else []
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if gaps:
        median = statistics.median(gaps)
        print(f"{len(gaps)} calls: the median difference is {median:.1%}, and the worst {max(gaps):.1%}")
    if failed:
        print("Some outputs are wrong: see the error column.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())

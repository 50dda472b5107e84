"""Results as Markdown tables: every case, and each speed target beside what was measured."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fused_moe.bench.floor import Ceilings, operands
from fused_moe.bench.peers import OURS, PEERS
from fused_moe.bench.presets import PRESETS
from fused_moe.bench.results import Case, Run
from fused_moe.checks import require
from fused_moe.config import tables
from fused_moe.config.config import weight_bits
from fused_moe.core.shapes import summary
from fused_moe.tuning.report import heuristic_ratios

_EAGER_US = 25
# By layer and token count: the µs to reach on an H200. They were set as modelled times.
GOALS = {
    "qwen3-30b": {1: 23.5, 8192: 1080},
    "qwen3-30b:int4": {1: 14, 4: 27, 16: 66, 64: 95, 1024: 215},
    "qwen3-next-tp4": {1: 11, 4: 22, 16: 60, 256: 205, 8192: 480},
    "qwen3-30b:fp8-a8": {1: 16, 8192: 800},
    "granite-1b": {1: 10.5},
}


class Target(NamedTuple):
    text: str
    applies: Callable[[Case], object]
    figure: Callable[[Case], float | None]
    least: float | None = None
    most: float | None = None
    layout: str = "{:.2f}"


def _us(case: Case) -> float:
    return case.times(case.mode)[OURS.name]


def _four_bit(case: Case) -> bool:
    return weight_bits(case.shape, case.shape.format) == 4


def _bound(case: Case) -> float:
    return (1.2 if _four_bit(case) else 1.05) * case.floor + 6


def over_bound(case: Case) -> float:
    return _us(case) / _bound(case)


def _speed_up(peer: str | None = None) -> Callable[[Case], float | None]:
    return lambda case: case.speed_up(case.mode, peer)


def _room(case: Case, least_us: float) -> float:
    """The speed-up over the best peer that a time of `least_us` would be."""
    return (case.speed_up(case.mode) or 0) * _us(case) / least_us


def _rate(preset: str, least: float) -> Target:
    return Target(
        f"`{preset}` at 8192 tokens: {least} TFLOP/s",
        lambda case: case.shape == PRESETS[preset] and case.tokens == 8192,
        lambda case: case.flops / _us(case) / 1e6,
        least,
        layout="{:.0f}",
    )


TARGETS = (
    Target(
        "Up to 256 tokens, floats: time / (1.05 x floor + 6 µs) at most 1",
        lambda case: case.tokens <= 256 and not case.shape.format,
        over_bound,
        most=1,
    ),
    Target(
        "The same in block FP8",
        lambda case: case.tokens <= 256 and case.shape.code == "e4m3",
        over_bound,
        most=1,
    ),
    Target(
        "Twice the best peer's speed, where that bound leaves room",
        lambda case: case.tokens <= 256 and not _four_bit(case) and _room(case, _bound(case)) >= 2,
        _speed_up(),
        2,
    ),
    Target("Never behind the best peer", bool, _speed_up(), 1),
    Target(
        "512 to 4096 tokens: 1.2 times the best peer's speed, where the floor leaves room",
        lambda case: 512 <= case.tokens <= 4096 and _room(case, case.floor) >= 1.2,
        _speed_up(),
        1.2,
    ),
    _rate("mixtral", 650),
    _rate("qwen3-30b", 550),
    Target(
        "8192 tokens, floats: 1.4 times vLLM's speed",
        lambda case: case.tokens >= 8192,
        _speed_up("vllm"),
        1.4,
    ),
    Target(
        "Up to 64 tokens, 4 bits: time / (1.2 x floor + 6 µs) at most 1",
        lambda case: case.tokens <= 64 and _four_bit(case),
        over_bound,
        most=1,
    ),
    Target(
        "Up to 4 tokens: twice Marlin's speed", lambda case: case.tokens <= 4, _speed_up("vllm-marlin"), 2
    ),
    Target("Block FP8: never behind vLLM", bool, _speed_up("vllm-fp8"), 1),
    Target(
        f"An eager call at one token: {_EAGER_US} µs of host time",
        lambda case: case.tokens == 1 and _us(case) < _EAGER_US,  # or the GPU would set the eager time
        lambda case: case.times("eager")[OURS.name],
        most=_EAGER_US,
        layout="{:.0f}",
    ),
    Target(
        "LoRA of rank 16: at most 15% more time",
        lambda case: case.lora and case.lora.rank == 16,
        lambda case: case.lora.adapted / case.lora.plain - 1 if case.lora else None,
        most=0.15,
        layout="{:+.0%}",
    ),
)
_UNTUNED = Target("Untuned: at most 1.1 times the tuned time", bool, lambda _: None, most=1.1)


def against_targets(runs: Sequence[Run], tuned: Iterable[Path] = ()) -> str:
    """`tuned` are tables, whose searches timed the heuristic's configs too."""
    cases, rows = _cases(runs), []
    for target in TARGETS:
        figures = {_name(case): target.figure(case) for case in cases if case.ours and target.applies(case)}
        rows.append(_row(target, {name: figure for name, figure in figures.items() if figure is not None}))
    if ratios := dict(_untuned(tuned, runs[0].device)):
        rows.append(_row(_UNTUNED, ratios))
    if failed := [_name(case) for case in cases if not case.ours]:
        rows.append(
            ["Every case runs", f"{len(cases) - len(failed)} of {len(cases)}", "", "", "; ".join(failed)]
        )
    return _table(["Target", "Met in", "Best", "Worst", "Worst case"], "---|---:|---:|---:|---", rows)


def floor_with_partials(case: Case, ceilings: Ceilings) -> float:
    """The floor if x, y and each chosen expert's output pass through DRAM too, as they do in a long call."""
    row = case.shape.hidden * getattr(torch, case.shape.dtype).itemsize
    return ceilings.floor(case.weight_bytes + 2 * case.tokens * row * (case.shape.top_k + 1), case.flops)


def against_goals(runs: Sequence[Run]) -> str:
    """The cases of `GOALS` that were raced."""
    rows = []
    for run, case in ((each, case) for each in runs for case in each.cases):
        if case.routing == "uniform" and (goal := GOALS.get(case.title, {}).get(case.tokens)):
            times, ceilings = case.times(case.mode), Ceilings(**run.ceilings[operands(case.shape)])
            floors = case.floor, floor_with_partials(case, ceilings)
            figures = (times.get(OURS.name), goal, times.get(case.best_peer(case.mode) or ""), *floors)
            rows.append([_name(case), *("" if us is None else f"{us:.{int(us < 1000)}f}" for us in figures)])
    header = ["Case, in µs", OURS.name, "Goal on an H200", "Best peer", "Floor", "With partial outputs"]
    return _table(header, "---" + "|---:" * 5, rows)


def layers(runs: Sequence[Run]) -> str:
    rows, last = [], None
    for case in _cases(runs):
        times, ratio = case.times(case.mode), case.speed_up(case.mode)
        packages = {PEERS[name].package: us for name, us in times.items() if name in PEERS}
        figures = (case.floor, times.get(OURS.name), packages.get("vllm"), packages.get("sglang"))
        cells = ["" if us is None else f"{us:.{int(us < 1000)}f}" for us in figures]
        lead = "" if ratio is None else f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"
        layer = _layer(case)
        rows.append([layer * (layer != last), str(case.tokens), *cells, lead if case.ours else "**failed**"])
        last = layer
    return _table(
        ["Layer", "Tokens", "Floor", OURS.name, "vLLM", "SGLang", "Speed-up"], "---" + "|---:" * 6, rows
    )


def whole_model(speeds: Mapping[str, Mapping[str, float]]) -> str:
    """`speeds` has each implementation's tokens a second, by batch size."""
    batches = list(speeds[OURS.name])
    rows = [
        [
            "Patched" if name == OURS.name else f"Stock, `{name}`",
            *(f"{speed[batch]:.0f}" for batch in batches),
        ]
        for name, speed in speeds.items()
    ]
    return _table(["Tokens per second at a batch of", *batches], "---" + "|---:" * len(batches), rows)


def _cases(runs: Sequence[Run]) -> list[Case]:
    devices = {run.device for run in runs}
    require(len(devices) == 1, f"the results must be of one device; got {sorted(devices)}")
    return [case for run in runs for case in run.cases]


def _untuned(paths: Iterable[Path], device: str) -> Iterator[tuple[str, float]]:
    for card, shape, entries in map(tables.read_any, paths):
        for tokens, ratio in heuristic_ratios(entries).items() if card.name == device else ():
            yield f"{summary(shape)} at {tokens}", ratio


def _layer(case: Case) -> str:
    return f"`{case.title}`" + f", {case.routing}" * (case.routing != "uniform")


def _name(case: Case) -> str:
    return f"{_layer(case)} at {case.tokens}"


def _row(target: Target, figures: Mapping[str, float]) -> list[str]:
    if not figures:
        return [target.text, "no case", "", "", ""]
    ranked = sorted(figures, key=figures.__getitem__, reverse=target.most is None)
    met = sum((target.least or figure) <= figure <= (target.most or figure) for figure in figures.values())
    ends = (target.layout.format(figures[name]) for name in (ranked[0], ranked[-1]))
    return [target.text, f"{met} of {len(figures)}", *ends, ranked[-1]]


def _table(header: list[str], rule: str, rows: list[list[str]]) -> str:
    head, *body = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)
    )
    return "\n".join([head, f"|{rule}|", *body])

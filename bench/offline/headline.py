"""The README's chart: this package against the fastest peer and the floor, for a few layers."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fused_moe.bench.peers import OURS
from fused_moe.bench.results import Case, Run
from fused_moe.checks import require

_OURS, _PEER = "#c8372d", "#b4b9c0"
_BAR = 0.38  # of a row's height


def draw(runs: Sequence[Run], titles: Sequence[str]) -> Figure:
    """A panel for each title, such as "qwen3-30b:int4"."""
    compared = [case for run in runs for case in run.cases if case.speed_up("graph")]
    panels = [
        [case for case in compared if (case.title, case.routing) == (title, "uniform")] for title in titles
    ]
    for title, cases in zip(titles, panels, strict=True):
        require(cases, f"the results have no graph times of {title} and a peer, with uniform routing")
    tokens = sorted({case.tokens for cases in panels for case in cases})
    figure = Figure(figsize=(max(3.6 * len(titles), 8), 5.6), dpi=150, layout="constrained")
    for axes, cases in zip(
        figure.subplots(1, len(titles), sharey=True, squeeze=False)[0], panels, strict=True
    ):
        _panel(axes, cases, tokens)
    legend = [*axes.containers, *axes.collections]
    figure.legend(handles=legend, loc="outside upper center", ncols=3, frameon=False)
    caption = textwrap.fill(_caption(runs[0], compared), int(14.5 * figure.get_figwidth()))
    figure.supxlabel(caption, x=0.01, ha="left", fontsize=9, color="#444444", parse_math=False)
    return figure


def _panel(axes: Axes, cases: list[Case], tokens: list[int]) -> None:
    """Times span two orders of magnitude, so each pair of bars has its own scale, set by the peer's time."""
    rows = [tokens.index(case.tokens) for case in cases]
    for row in set(range(len(tokens))) - set(rows):
        axes.text(0, row, "not timed", va="center", fontsize=9, color="#888888")
    ours = [case.times("graph")[OURS.name] for case in cases]
    peer = [case.times("graph")[case.best_peer("graph")] for case in cases]
    for times, shift, colour, name in ((ours, -1, _OURS, OURS.name), (peer, 1, _PEER, "the fastest peer")):
        lengths = [us / scale for us, scale in zip(times, peer, strict=True)]
        bars = axes.barh([row + shift * _BAR / 2 for row in rows], lengths, _BAR, color=colour, label=name)
        axes.bar_label(bars, [f"{us:.{int(us < 100)}f} µs" for us in times], padding=3, fontsize=9)
    floors = [case.floor / scale for case, scale in zip(cases, peer, strict=True)]
    ends = ([row + side * _BAR for row in rows] for side in (-1, 1))
    axes.vlines(floors, *ends, color="black", linewidth=2, label="the floor: the hardware's limit")
    axes.set_yticks(range(len(tokens)), [f"{count} token{'s' * (count > 1)}" for count in tokens])
    axes.set(xticks=[], xlim=(0, 1.25 * max(1, *(a / b for a, b in zip(ours, peer, strict=True)))))
    axes.set_ylim(len(tokens) - 0.5, -0.5)
    peers = " or ".join(dict.fromkeys(case.best_peer("graph") for case in cases))
    axes.set_title(f"{cases[0].title}\nagainst {peers}", loc="left", fontsize=11, parse_math=False)
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def _caption(run: Run, compared: list[Case]) -> str:
    worst = min(compared, key=lambda case: case.speed_up("graph"))
    ahead = sum(case.speed_up("graph") > 1 for case in compared)
    return (
        f"Time of one MoE layer, router included, on an {run.device}; shorter is better."
        " Each pair of bars has its own scale. CUDA graph replays, random weights that are not in the cache,"
        " uniform routing, bf16 unless a format is named. The floor is the time to read the chosen experts"
        " from memory, or to multiply by them if that takes longer."
        f" Of all {len(compared)} cases timed, {OURS.name} led in {ahead}; its worst was {worst.title}"
        f" at {worst.tokens} tokens, with {worst.speed_up('graph'):.2f} times the peer's speed."
    )

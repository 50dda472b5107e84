"""Results as a chart: a panel for each shape and routing, with every contender's time over the floor."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fused_moe.bench.peers import OURS, PEERS
from fused_moe.bench.results import Case, Run
from fused_moe.core.files import Source, save_figure

_COLOURS = dict(zip((OURS.name, *PEERS), ("C3", "C0", "C2", "C4", "C5", "C7", "C9", "C8", "C1"), strict=True))


def draw(runs: Sequence[Run]) -> Figure:
    """The chart as a figure."""
    panels: dict[tuple[str, str, str], list[Case]] = {}
    for run in runs:
        for case in run.cases:
            panels.setdefault((run.device, case.title, case.routing), []).append(case)
    rows = math.ceil(max(len(panels), 1) / 4)
    columns = math.ceil(max(len(panels), 1) / rows)
    figure = Figure(figsize=(4.6 * columns, 3.5 * rows + 0.3), dpi=130, layout="constrained")
    for place, ((device, label, routing), cases) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        mode = cases[0].mode
        title = f"{label}, {routing} routing\n{device}, {cases[0].backend}, {mode}"
        axes.set_title(title, fontsize=9, parse_math=False)
        _panel(axes, sorted(cases, key=lambda case: case.tokens), mode)
    return figure


def save(path: Source, runs: Sequence[Run]) -> None:
    """Write the chart as PNG, SVG or PDF, by the path's suffix."""
    save_figure(draw(runs), path)


def _panel(axes: Axes, cases: list[Case], mode: str) -> None:
    axes.axhline(1, color="black", linestyle=":", linewidth=1, label="floor")
    for name, colour in _COLOURS.items():
        ratios = [case.times(mode).get(name, math.nan) / case.floor for case in cases]
        if not all(map(math.isnan, ratios)):
            width = 2.4 if name == OURS.name else 1.2
            axes.plot([case.tokens for case in cases], ratios, "o-", c=colour, lw=width, ms=3.5, label=name)
    axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel="time / floor (lower is better)")
    axes.set_xticks([case.tokens for case in cases], [str(case.tokens) for case in cases])
    axes.set_xticks([], minor=True)
    # A peer that is far behind runs off the top, so that the leaders stay apart.
    leaders = [
        case.times(mode).get(name or "", 0) / case.floor
        for case in cases
        for name in (OURS.name, case.best_peer(mode))
    ]
    axes.set_ylim(0.9 * min([1, *filter(None, leaders)]), 2.5 * max(1, *leaders))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend(fontsize=7)

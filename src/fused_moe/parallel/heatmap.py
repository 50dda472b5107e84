"""A recording as heat maps."""

import importlib.util
from pathlib import Path

from torch import Tensor

from fused_moe.checks import require, require_choice
from fused_moe.core.files import CHART, require_writable, save_figure


def check(path: Path) -> None:
    """Raise a ValueError unless a heat map can be written there."""
    require_choice("a heat map's suffix", path.suffix.lower(), (".png", ".svg", ".pdf"))
    require(importlib.util.find_spec("matplotlib"), "a heat map needs matplotlib: pip install matplotlib")
    require_writable(path, CHART)


def draw(path: Path, layer: int, counts: Tensor, together: Tensor, successive: Tensor | None) -> None:
    """Draw every layer's `counts`, and the pairs of `layer`. The names are those of a `Recording`."""
    check(path)
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    here = f"expert of layer {layer}"
    panels = [
        ("Load", counts / counts.mean(1, keepdim=True), "expert", "layer", "times the layer's mean"),
        ("Chosen together", together, here, here, "tokens"),
    ]
    if successive is not None:
        panels.append(("Chosen in succession", successive, f"expert of layer {layer + 1}", here, "tokens"))
    figure = Figure(figsize=(5.5 * len(panels), 4.5), layout="constrained")
    for axes, (title, values, x, y, unit) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        image = axes.imshow(values.numpy(), aspect="auto", cmap="Blues", vmin=0, interpolation="nearest")
        axes.set(title=title, xlabel=x, ylabel=y)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.colorbar(image, label=unit)
    save_figure(figure, path, dpi=150)

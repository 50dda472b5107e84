"""`fused-moe place`."""

import argparse
import importlib.util
import time
from pathlib import Path

from fused_moe.checks import require
from fused_moe.core.files import local_path, require_chart, require_writable
from fused_moe.parallel.placement import PLACEMENTS, save_placements
from fused_moe.parallel.recording import Recording
from fused_moe.parallel.traffic import OBJECTIVES, Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recording", type=local_path, help="a saved recording, or a safetensors file of routes")
    add("--gpus", type=int, required=True, help="ranks in all")
    add("--nodes", type=int, default=1, help="each holds an equal run of the ranks (default: 1)")
    add(
        "--out", type=local_path, help="the placement file to write; without it, only the figures are printed"
    )
    add("--replicas", type=int, default=0, help="extra copies of experts in each layer (default: 0)")
    add(
        "--objective",
        choices=OBJECTIVES,
        default="together",
        help="the traffic to cut: that of ExpertParallel (together, the default), or that between layers",
    )
    add("--tolerance", type=float, default=0.01, help="imbalance to trade for less traffic (default: 0.01)")
    limit = "reading and a first placement cannot be cut short (default: 30)"
    add("--time-limit", type=float, default=30.0, metavar="SECONDS", help=limit)
    add("--experts", type=int, help="of a layer, for a file of routes (default: its highest id plus one)")
    add("--heatmap", type=local_path, metavar="FILE", help="also draw the recording, as PNG, SVG or PDF")


def run(arguments: argparse.Namespace) -> None:
    start, limit = arguments.started, arguments.time_limit
    require(limit > 0, f"--time-limit must be a positive number of seconds; got {limit}")
    _check_outputs(arguments.out, arguments.heatmap)
    require(importlib.util.find_spec("scipy"), "the solver needs SciPy: pip install scipy")
    from fused_moe.parallel.solver import place

    recording = Recording.load(arguments.recording, arguments.experts)
    if arguments.heatmap:
        recording.draw(arguments.heatmap)
    solution = place(
        recording,
        arguments.gpus,
        arguments.nodes,
        replicas=arguments.replicas,
        objective=arguments.objective,
        tolerance=arguments.tolerance,
        seconds=max(limit - (time.monotonic() - start), limit / 4),
    )
    if arguments.out:
        save_placements(solution.placements, arguments.out)
    sizes = {
        "layers": recording.layers,
        "experts": recording.experts,
        "replicas": len(solution.placements[0].physical_to_logical) - recording.experts,
        "GPUs": arguments.gpus,
        "nodes": arguments.nodes,
        "sampled tokens": recording.routes.shape[1],
    }
    print(", ".join(f"{name}: {value:,}" for name, value in sizes.items()))
    print(f"\n{'':<44}{'contiguous':>14}{'placed':>14}")
    before, after = (_figures(each, arguments.objective) for each in (solution.before, solution.after))
    for name in before:
        print(f"{name:<44}{before[name]:>14}{after[name]:>14}")
    kept = "Found nothing better than contiguous placement. " if solution.after is solution.before else ""
    written = f"Wrote {arguments.out}" if arguments.out else "Pass --out to keep the placement"
    print(f"\n{kept}Took {time.monotonic() - start:.1f} s. {written}")


def _figures(prediction: Prediction, objective: str) -> dict[str, str]:
    what = "tokens sent" if objective == "together" else "successive pairs"
    figures = {
        "busiest rank / mean, average layer": f"{prediction.imbalance.mean():.3f}",
        "busiest rank / mean, worst layer": f"{prediction.imbalance.max():.3f}",
        f"{what} between ranks, all layers": f"{prediction.between_ranks:,.0f}",
    }
    if prediction.nodes > 1:
        figures["  of them between nodes"] = f"{prediction.between_nodes:,.0f}"
    return figures


def _check_outputs(out: Path | None, picture: Path | None) -> None:
    """Before the time is spent."""
    if out:
        require_writable(out, PLACEMENTS)
    if picture:
        require_chart(picture, "a heat map")
        require(not out or out.resolve() != picture.resolve(), "--out and --heatmap name the same file")

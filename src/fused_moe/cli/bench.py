"""`fused-moe bench`."""

import argparse
import contextlib
import datetime
import importlib.metadata
import platform
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fused_moe.bench import dram, floor, report, results, training
from fused_moe.bench.benchmark import Benchmark, reason
from fused_moe.bench.peers import PEERS, Contender
from fused_moe.bench.results import Run
from fused_moe.bench.routes import routing_from
from fused_moe.bench.workload import require_room
from fused_moe.checks import require, require_choice
from fused_moe.cli.arguments import add_shape_arguments, shapes_from
from fused_moe.core.files import CHART_SUFFIXES, local_path, require_chart, require_writable
from fused_moe.core.spec import Shape
from fused_moe.integrations.transformers.patch import patch
from fused_moe.runtime import registry

GPU_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
_CPU_TOKENS, _QUICK_TOKENS = (1, 16, 256), (1, 16)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add = parser.add_argument
    add("--tokens", type=int, nargs="+", metavar="N", help="default: 1 to 8192 on a GPU, 1 to 256 on a CPU")
    add("--routing", nargs="+", default=["uniform"], help="uniform (default), skewed, or a file of routes")
    add(
        "--peers",
        nargs="*",
        choices=list(PEERS | training.PEERS),
        help="default: all that can run here; give no name for none",
    )
    add("--peer-configs", type=int, default=6, metavar="N", help="shipped configs to try (default: 6)")
    add("--lora", type=int, metavar="RANK", help="also time adapters of this rank on every expert matrix")
    add("--lora-slots", type=int, default=1, metavar="N", help="adapters in each call (default: 1)")
    add("--backward", action="store_true", help="time forward plus backward, and count their peak memory")
    add("--device", choices=("cuda", "cpu"), help="default: cuda, if there is one")
    add("--no-dram", action="store_true", help="do not count DRAM bytes with Nsight Compute")
    add("--json", type=local_path, metavar="FILE", help="write every figure here, after each line")
    add("--chart", type=local_path, metavar="FILE", help=f"draw a chart: {', '.join(CHART_SUFFIXES)}")
    parser.epilog = "With no shape, it checks and times Granite's layer at 1 and 16 tokens."


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if this package failed in any case, or a peer that was asked for by name did not run."""
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    require(device.type == "cpu" or torch.cuda.is_available(), "--device is cuda, but torch sees no GPU")
    require(arguments.peer_configs >= 0, "--peer-configs must be 0 or more")
    lora = None if arguments.lora is None else (arguments.lora, arguments.lora_slots)
    require(
        min(lora) >= 1 if lora else arguments.lora_slots == 1,
        "--lora-slots needs --lora; both must be positive",
    )
    if arguments.backward:
        return _run_backward(arguments, device)
    require("liger" not in (arguments.peers or ()), "liger is a peer of --backward only")
    if arguments.json:
        require_writable(arguments.json, results.RESULTS)
    if arguments.chart:
        require_chart(arguments.chart, "--chart")
    quick = not arguments.models and arguments.hidden is None
    usual = _QUICK_TOKENS if quick else GPU_TOKENS if device.type == "cuda" else _CPU_TOKENS
    shapes, tokens = _sizes(arguments, "granite-1b", usual, device)
    sources, routings = _labelled(arguments.routing), {}
    for label, shape in shapes.items():
        registry.choose(shape, 1, device)  # raises if a forced backend cannot run
        routings[label] = {name: routing_from(source, shape) for name, source in sources.items()}

    def peers_for(shape: Shape) -> list[str]:
        suitable = [name for name, peer in PEERS.items() if shape.format in peer.formats]
        return suitable if arguments.peers is None else arguments.peers

    outcome, ready = _start([name for shape in shapes.values() for name in peers_for(shape)], device)
    _print(report.preamble(outcome))
    for label, shape in shapes.items():
        outcome.ceilings[floor.operands(shape)] = asdict(floor.ceilings(device, floor.operands(shape)))
        cases, peers = [], [peer for peer in ready if peer.name in peers_for(shape)]
        limit = arguments.peer_configs
        for case in Benchmark(label, shape, tokens, routings[label], peers, limit, device, lora).cases():
            cases.append(case)
            outcome.cases.append(case)
            _save(arguments, outcome)
            _print(report.heading(outcome, case) if case.tokens == tokens[0] else ())
            _print([report.line(case)])
            _print(report.footnotes(cases[-len(tokens) :]) if case.tokens == tokens[-1] else ())
        if device.type == "cuda" and dram.available() and not (quick or arguments.no_dram):
            torch.cuda.empty_cache()
            try:
                dram.count(cases, sources)
            except (ValueError, OSError, KeyError) as error:
                _print([f"no DRAM counts: {reason(error)}"])
            _save(arguments, outcome)
            _print(report.dram(cases))
    if arguments.chart:
        from fused_moe.bench import chart

        chart.save(arguments.chart, [outcome])
    missed = _missed(arguments, outcome.cases)
    return int(missed or any(case.ours is None or (lora and not case.lora) for case in outcome.cases))


def _run_backward(arguments: argparse.Namespace, device: torch.device) -> int:
    unused = {"--chart": arguments.chart, "--routing": arguments.routing != ["uniform"]}
    for flag, given in (unused | {"--lora-slots": arguments.lora_slots > 1}).items():
        require(not given, f"{flag} cannot go with --backward")
    for name in arguments.peers or ():
        require_choice("a peer of --backward", name, training.PEERS)
    if arguments.json:
        require_writable(arguments.json, training.RESULTS)
    model, usual = ("qwen3-30b", (1024, 8192)) if device.type == "cuda" else ("granite-1b", _CPU_TOKENS)
    shapes, tokens = _sizes(arguments, model, usual, device)
    wanted = list(training.PEERS) if arguments.peers is None else arguments.peers
    peers, missing = training.available(wanted, device)
    start = _start((), device)[0]
    versions = start.versions | {training.PEERS[name]: version for name, version in peers.items()}
    outcome = training.TrainingRun(start.date, start.device, versions, missing, [])
    _print([outcome.device, *(f"{name} is not run: {why}" for name, why in missing.items())])
    for label, shape in shapes.items():
        for case in training.cases(label, shape, tokens, list(peers), device, arguments.lora, patch):
            outcome.cases.append(case)
            _print([case.line()])
            if arguments.json:
                outcome.save(arguments.json)
    missed = _missed(arguments, outcome.cases)
    return int(missed or any(training.OURS not in case.results for case in outcome.cases))


def _sizes(
    arguments: argparse.Namespace, model: str, tokens: Sequence[int], device: torch.device
) -> tuple[dict[str, Shape], list[int]]:
    """The shapes and the token counts, by default these. All must fit on the device."""
    shapes, counts = shapes_from(arguments, [model]), sorted(set(arguments.tokens or tokens))
    for shape in shapes.values():
        for count in (counts[0], counts[-1]):
            require_room(shape, count, device)
    return shapes, counts


def _missed(arguments: argparse.Namespace, cases: Sequence[Any]) -> bool:
    """Whether a peer that was named has no result at all."""
    return any(all(name not in case.results for case in cases) for name in arguments.peers or ())


def _labelled(sources: Sequence[str]) -> dict[str, str]:
    """Each routing under its file's name, or under its path if two names are alike."""
    names = {Path(source).name: source for source in sources}
    return names if len(names) == len(set(sources)) else {source: source for source in sources}


def _start(names: Iterable[str], device: torch.device) -> tuple[Run, list[Contender]]:
    """An empty record of the run, and the peers that can take part."""
    versions = {"torch": str(torch.__version__)}
    for package in ("fused-moe", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    peers, not_raced = [], {}
    for peer in (PEERS[name] for name in dict.fromkeys(names)):
        try:
            versions[peer.package] = peer.version(device)
            peers.append(peer)
        except Exception as error:
            missing = isinstance(error, ModuleNotFoundError) and error.name == peer.package
            not_raced[peer.name] = "not installed" if missing else reason(error)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Run(now, name, versions, not_raced), peers


def _save(arguments: argparse.Namespace, outcome: Run) -> None:
    if arguments.json:
        results.save(arguments.json, [outcome])


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)

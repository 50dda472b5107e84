"""Time the contenders of a race again, and the ceilings: from an idle GPU, and then under a lasting load.

A card that reaches its power limit lowers its clock, so a short timing flatters heavy calls. Here all get
the same load, each at the setting that won its race, and the clock, power and temperature are logged.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

import targets
from fused_moe.bench import floor, results, timing
from fused_moe.bench.peers import contender
from fused_moe.bench.precompile import Candidate, precompile
from fused_moe.bench.workload import Workload
from fused_moe.core.files import Kind, read_as, replacing, require_writable

_SLICES = 10  # of the load. The clocks are read in each, and the last half is timed
_BURST = 0.01  # seconds, as in the tuner
_KIND = Kind("sustained timings", lambda path: "ceiling_probes" in read_as(path, dict))


@dataclass
class Loaded:
    """One thing's µs for a call. A reading is the SM clock in MHz, the power in W and the degrees Celsius."""

    burst: float
    sustained: float
    readings: list[tuple[float, ...]] = field(default_factory=list)

    def __str__(self) -> str:
        late = map(statistics.median, zip(*self.readings[_SLICES // 2 :], strict=True))
        clocks = ", {:.0f} MHz, {:.0f} W, {:.0f} C".format(*late) if self.readings else ""
        return f"{self.burst:9.1f} us from idle, {self.sustained:9.1f} under load{clocks}"


def reading() -> list[tuple[float, ...]]:
    """One, or none where NVML does not answer."""
    try:
        return [(torch.cuda.clock_rate(), torch.cuda.power_draw() / 1e3, torch.cuda.temperature())]
    except Exception as error:
        warnings.warn(f"cannot read the clocks: {error}", stacklevel=1)
        return []


def under_load(calls: timing.Calls, device: torch.device, seconds: float) -> Loaded:
    """Rest for a third of `seconds`, time a burst, then keep the device busy for `seconds`."""
    if device.type != "cuda":  # a rehearsal
        return Loaded(*[timing.eager(calls[:1], device, give_up=0).median] * 2)
    graph, readings, times = timing.Graph(calls), [], []
    torch.cuda.synchronize()
    time.sleep(seconds / 3)
    burst = graph.time(_BURST).median
    replays = max(1, round(seconds / _SLICES * 1e6 / (burst * len(calls))))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_SLICES + 1)]
    for place, event in enumerate(events):
        event.record()
        for _ in range(replays):
            graph.replay()
        if place:  # the next slice is queued, so the GPU stays busy while the host waits and reads
            event.synchronize()
            readings += reading()
            times.append(events[place - 1].elapsed_time(event) * 1e3 / (replays * len(calls)))
    torch.cuda.synchronize()
    return Loaded(burst, statistics.median(times[_SLICES // 2 :]), readings * (len(readings) == _SLICES))


@torch.no_grad()
def contenders(
    cases: Sequence[results.Case], device: torch.device, seconds: float
) -> Iterator[dict[str, Loaded]]:
    """For each of one shape's cases, by name."""
    shape, gpu = cases[0].shape, device.type == "cuda"
    entries = [
        Candidate(name, case.tokens, each.setting) for case in cases for name, each in case.results.items()
    ]
    failed = [entries[place] for place in precompile(shape, entries, device)] if gpu else []
    workload = Workload(shape, device, min(case.tokens for case in cases), 32 if gpu else 1)
    for case in cases:
        batch, found = workload.batch(case.tokens), {}
        for name, result in case.results.items():
            if Candidate(name, case.tokens, result.setting) in failed or (gpu and not result.graph):
                print(f"{name} cannot be replayed at {case.tokens} tokens")
                continue
            who = contender(name)
            layers = [who.build(weights, shape) for weights in workload.weights[: batch.depth]]
            with who.using(result.setting):
                found[name] = under_load(batch.calls(layers), device, seconds)
        yield found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=Path, help="of fused-moe bench or gpu_host.py, from this card")
    add("--models", nargs="+", metavar="PRESET[:FORMAT]", help="default: all that were raced")
    add("--tokens", type=int, nargs="+", default=[256, 8192], metavar="T", help="default: 256 8192")
    add("--seconds", type=float, default=1.5, help="of load for each (default: 1.5)")
    add("--json", type=Path, metavar="FILE", help="for every time and reading")
    arguments, by_shape = parser.parse_args(argv), {}
    try:
        if arguments.json:
            require_writable(arguments.json, _KIND)
        raced = [case for run in results.load(arguments.results) for case in run.cases]
    except (ValueError, OSError) as error:
        parser.error(str(error))
    for case in raced:
        named = case.title in (arguments.models or [case.title])
        if named and case.routing == "uniform" and case.tokens in arguments.tokens:
            by_shape.setdefault(case.shape, []).append(case)
    if not by_shape:
        parser.error(f"{arguments.results} has none of these cases")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    probes: list[Loaded] = []
    record = {"device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU", "cases": []}

    def probe(calls: timing.Calls, device: torch.device) -> timing.Timing:
        probes.append(loaded := under_load(calls, device, arguments.seconds))
        print(f"{'a ceiling':14}{loaded}")
        return timing.Timing(loaded.sustained, 0, 1)

    for shape, cases in by_shape.items():
        ceilings = floor.ceilings(device, floor.operands(shape), probe)
        print(f"under load: {ceilings.bandwidth / 1e9:.0f} GB/s and {ceilings.rate / 1e12:.3g} TFLOP/s")
        for case, found in zip(cases, contenders(cases, device, arguments.seconds), strict=True):
            least = ceilings.floor(case.weight_bytes, case.flops)
            with_partials = targets.floor_with_partials(case, ceilings)
            print(f"{case.title} at {case.tokens}: floor {least:.1f} us, {with_partials:.1f} with partials")
            print(*(f"{name:14}{loaded}" for name, loaded in found.items()), sep="\n", flush=True)
            row = {"model": case.title, "tokens": case.tokens, "ceilings": asdict(ceilings)}
            row |= {"floor": least, "floor_with_partials": with_partials}
            record["cases"].append(row | {"times": {name: asdict(each) for name, each in found.items()}})
            if arguments.json:
                with replacing(arguments.json, _KIND) as draft:
                    text = json.dumps(record | {"ceiling_probes": [*map(asdict, probes)]})
                    draft.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

"""Results as text, one line for each case."""

from collections.abc import Iterator, Sequence

from fused_moe.bench.floor import operands
from fused_moe.bench.peers import OURS
from fused_moe.bench.results import Case, Run
from fused_moe.core.shapes import summary

# Column -> width.
_COLUMNS = {"tokens": 6, "us": 10, "spread": 7, "GB/s": 7, "TFLOP/s": 8, "x floor": 8, "error": 8}
_PEER = {"best peer": 14, "its us": 10, "speed-up": 9}
_GRAPH = {"eager us": 10, "speed-up ": 10, "launches": 9, "scratch MB": 14}


def preamble(run: Run) -> Iterator[str]:
    """The machine, and the peers that cannot run on it."""
    yield f"{run.device}; " + ", ".join(f"{name} {version}" for name, version in run.versions.items())
    for why in dict.fromkeys(run.not_raced.values()):
        yield f"not run: {', '.join(name for name in run.not_raced if run.not_raced[name] == why)} ({why})"


def heading(run: Run, case: Case) -> Iterator[str]:
    """What comes above the lines of one shape and routing."""
    ceilings = run.ceilings[operands(case.shape)]
    yield ""
    yield f"{case.label} ({summary(case.shape)}), {case.routing} routing"
    timed = "CUDA graph replays" if case.mode == "graph" else "eager calls"
    floor = f"{ceilings['bandwidth'] / 1e9:.0f} GB/s and {ceilings['rate'] / 1e12:.3g} TFLOP/s"
    yield f"backend: {case.backend}; timing {timed}; floor from {floor}"
    yield "".join(name.rjust(width + 1) for name, width in _columns(case).items()).rstrip()


def line(case: Case) -> str:
    """One case's figures."""
    ours, mode = case.ours, case.mode
    if ours is None:
        return f"{case.tokens:7}  FAILED: {case.absent[OURS.name]}"
    timing, peer = getattr(ours, mode), case.best_peer(mode)
    cells = [
        str(case.tokens),
        f"{timing.median:.1f}",
        f"{timing.spread / timing.median:.1%}",
        f"{case.weight_bytes / timing.median / 1e3:.0f}",
        f"{case.flops / timing.median / 1e6:.3g}",
        f"{timing.median / case.floor:.2f}",
        f"{ours.error:.1e}",
        peer or "-",
        f"{case.times(mode)[peer]:.1f}" if peer else "-",
        _speed_up(case, mode),
    ]
    if mode == "graph":
        both = [ours, case.results[peer]] if peer else [ours]
        cells += [
            f"{ours.eager.median:.1f}",
            _speed_up(case, "eager"),
            " / ".join(str(result.launches or "-") for result in both),
            " / ".join("-" if result.scratch is None else f"{result.scratch / 1e6:.1f}" for result in both),
        ]
    return "".join(
        " " + cell.rjust(width) for cell, width in zip(cells, _columns(case).values(), strict=True)
    )


def footnotes(cases: Sequence[Case]) -> Iterator[str]:
    """What qualifies the lines of one shape and routing."""
    for case in cases:
        if lora := case.lora:
            times = f"{lora.adapted:.1f} us against {lora.plain:.1f}, {lora.adapted / lora.plain - 1:+.1%}"
            what = f"{lora.slots} x LoRA of rank {lora.rank} at {case.tokens} tokens"
            yield f"{what}: {times}, error {lora.error:.1e}"
    if warm := [case.tokens for case in cases if not case.cold]:
        yield f"the weights stay in the cache at {_counts(warm)} tokens, so the floor does not bind there"
    absences: dict[tuple[str, str], list[int]] = {}
    for case in cases:
        for name, why in case.absent.items():
            if name != OURS.name:
                absences.setdefault((name, why), []).append(case.tokens)
    for (name, why), tokens in absences.items():
        yield f"no {name} at {_counts(tokens)} tokens: {why}"


def dram(cases: Sequence[Case]) -> Iterator[str]:
    """The counts of Nsight Compute."""
    for case in cases:
        extra = {name: result.extra_dram for name, result in case.results.items()}
        if cells := [f"{name} {nbytes / 1e6:.2f}" for name, nbytes in extra.items() if nbytes is not None]:
            yield f"DRAM MB beyond the weights, {case.routing}, {case.tokens} tokens: {', '.join(cells)}"


def _columns(case: Case) -> dict[str, int]:
    return _COLUMNS | _PEER | (_GRAPH if case.mode == "graph" else {})


def _speed_up(case: Case, mode: str) -> str:
    return f"{ratio:.2f}" if (ratio := case.speed_up(mode)) else "-"


def _counts(tokens: list[int]) -> str:
    return ", ".join(map(str, tokens))

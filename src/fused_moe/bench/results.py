"""What a benchmark found, and its JSON file. Times are in µs and sizes in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fused_moe.bench.peers import OURS, Setting
from fused_moe.bench.timing import Timing
from fused_moe.core.files import Kind, Source
from fused_moe.core.shapes import format_name
from fused_moe.core.spec import Shape
from fused_moe.core.stored import read_stored, write_stored

FORMAT = "fused-moe results"
VERSION = 1


@dataclass
class Result:
    """One contender in one case, at its best setting."""

    setting: Setting
    tried: int  # settings that ran and were right
    error: float  # of the worst token, relative to its norm
    eager: Timing
    graph: Timing | None = None
    launches: int | None = None
    scratch: int | None = None
    extra_dram: float | None = None  # what one call reads and writes beyond the chosen weights


@dataclass
class Adapted:
    """This package with adapters on every expert matrix, and timed beside it without."""

    rank: int
    slots: int  # adapters that the tokens of each call are divided among
    error: float
    plain: float
    adapted: float


@dataclass
class Case:
    """One shape, routing and token count, with every contender's result."""

    label: str
    shape: Shape
    routing: str
    tokens: int
    weight_bytes: float  # of the router and the distinct chosen experts
    flops: int
    floor: float
    cold: bool  # whether the weights left the cache between two uses
    busiest: float  # the busiest expert's tokens over the mean
    backend: str
    config: dict[str, Any] | None
    origin: str | None  # of the config
    results: dict[str, Result] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # contender -> why it has no result
    lora: Adapted | None = None

    @property
    def title(self) -> str:
        """The label with the format, whichever way that was given."""
        suffix = f":{format_name(self.shape)}" * bool(self.shape.format)
        return self.label.removesuffix(suffix) + suffix

    @property
    def ours(self) -> Result | None:
        """This package's result."""
        return self.results.get(OURS.name)

    @property
    def mode(self) -> str:
        """The timing that leads: "graph" where this package has one, else "eager"."""
        deciding = [self.ours] if self.ours else self.results.values()
        return "graph" if any(result.graph for result in deciding) else "eager"

    def times(self, mode: str) -> dict[str, float]:
        """Each contender's median, as "graph" or "eager" calls."""
        timings = {name: getattr(result, mode) for name, result in self.results.items()}
        return {name: timing.median for name, timing in timings.items() if timing}

    def best_peer(self, mode: str) -> str | None:
        """The name of the fastest peer, if any has a time."""
        times = self.times(mode)
        return min((name for name in times if name != OURS.name), key=times.__getitem__, default=None)

    def speed_up(self, mode: str, peer: str | None = None) -> float | None:
        """Over `peer`, or else the fastest one. None unless both sides have a time."""
        times, peer = self.times(mode), peer or self.best_peer(mode)
        return times[peer] / times[OURS.name] if peer in times and OURS.name in times else None


@dataclass
class Machine:
    """What a command ran on, and when."""

    date: str
    device: str
    versions: dict[str, str]
    not_raced: dict[str, str]  # the peers that cannot run there, and why


@dataclass
class Run(Machine):
    """One command's cases."""

    ceilings: dict[str, dict[str, float]] = field(default_factory=dict)  # by `floor.operands`
    cases: list[Case] = field(default_factory=list)


@dataclass
class _File:
    runs: list[Run]


def save(path: Source, runs: Sequence[Run]) -> None:
    """Replace the file in one step, so that a run that is killed leaves its last whole version."""
    write_stored(path, RESULTS, {"format": FORMAT, "version": VERSION, "runs": list(runs)})


def load(path: Source) -> list[Run]:
    """The runs in a file of `fused-moe bench --json`."""
    return read_stored(path, _File, FORMAT, VERSION).runs


RESULTS = Kind("results", lambda path: load(path) is not None)  # even of no runs

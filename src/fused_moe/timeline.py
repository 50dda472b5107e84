"""When each program started, waited for and finished each work item."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fused_moe.checks import require
from fused_moe.core.files import Kind, Source
from fused_moe.core.stored import write_stored
from fused_moe.runtime import plans, registry


@dataclass(frozen=True)
class Span:
    """One work item. Times are microseconds from when its launch's first item was taken."""

    launch: int
    ticket: int  # the item's index in its launch
    program: int
    phase: str
    drawn: float  # the program took the item
    ready: float  # its inputs existed from here on
    done: float


class Timeline:
    """The traces of the launches that ran inside `record`."""

    def __init__(self) -> None:
        self._traces: list[Tensor] = []

    def add(self, trace: Tensor) -> None:
        """Take the buffer in which one launch records its items."""
        self._traces.append(trace)

    def spans(self) -> list[Span]:
        """Every work item, by launch and then in the order in which programs took them."""
        require(self._traces, "the timeline is empty: no call went through the Triton kernel")
        from fused_moe.kernels import phases, sync

        columns = [column.value for column in (sync.PROGRAM, sync.PHASE, sync.DRAWN, sync.READY, sync.DONE)]
        spans = []
        for launch, trace in enumerate(self._traces):
            if trace.is_cuda:  # the launch may have been on another stream
                torch.cuda.synchronize(trace.device)
            rows = trace.cpu()[:, columns]
            rows = rows[rows[:, 4] > 0]  # tickets past the last item are never done
            times = (rows[:, 2:] - rows[:, 2].min()).double() / 1000
            for ticket, (row, moments) in enumerate(zip(rows.tolist(), times.tolist(), strict=True)):
                spans.append(Span(launch, ticket, row[0], phases.NAMES[row[1]], *moments))
        return spans

    def summary(self) -> str:
        """For each launch and phase: when it ran, and the mean wait and work of its items."""
        phases: dict[tuple[int, str], list[Span]] = {}
        for span in self.spans():
            phases.setdefault((span.launch, span.phase), []).append(span)
        titles = ("items", "start µs", "end µs", "wait µs", "work µs")
        lines = [f"launch {'phase':<15}" + "".join(f"{title:>12}" for title in titles)]
        for (launch, phase), spans in phases.items():
            figures = (
                min(span.ready for span in spans),
                max(span.done for span in spans),
                sum(span.ready - span.drawn for span in spans) / len(spans),
                sum(span.done - span.ready for span in spans) / len(spans),
            )
            lines.append(f"{launch:>6} {phase:<15}{len(spans):>12}" + "".join(f"{x:>12.1f}" for x in figures))
        return "\n".join(lines)

    def save(self, path: Source) -> None:
        """Write Chrome's trace format, which Perfetto opens: a process a launch, and a thread a program."""
        events = [
            {"name": name, "cat": span.phase, "ph": "X", "ts": start, "dur": end - start}
            | {"pid": span.launch + 1, "tid": span.program + 1, "args": {"ticket": span.ticket}}
            for span in self.spans()
            for name, start, end in (("wait", span.drawn, span.ready), (span.phase, span.ready, span.done))
        ]
        trace = {"traceEvents": events, "displayTimeUnit": "ns"}
        write_stored(path, Kind("timeline", _is_timeline), trace, indent=None)


def _is_timeline(path: Path) -> bool:
    """By its first event, since a long trace has gigabytes."""
    start = b'{"traceEvents": [{"name": "wait", "cat": '
    with path.open("rb") as file:
        return file.read(len(start)) == start


@contextmanager
def record() -> Iterator[Timeline]:
    """Trace this thread's eager calls. They run a second compiled kernel, which has the clock reads."""
    timeline = Timeline()
    try:
        with registry.override(timeline=timeline):
            yield timeline
    finally:
        plans.forget()  # they hold the timeline, and so its traces

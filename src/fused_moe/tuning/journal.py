"""Every result of a search, one a line, so that a run that is killed loses at most one."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fused_moe.core.files import decode, writing
from fused_moe.tuning.search import Kernel, Search, Trial

VERSION = 1


class _Line(msgspec.Struct):
    """A trial with its time, or a kernel with its failure."""

    version: int
    tokens: int
    config: dict[str, Any]
    move: str = ""
    parent: dict[str, Any] | None = None
    us: Annotated[float, msgspec.Meta(gt=0)] | None = None
    failure: str | None = None


class Journal:
    """The journal that lies beside a table while its search is unfinished."""

    def __init__(self, table: Path) -> None:
        self.path = table.with_suffix(".journal")

    def timed(self, trial: Trial) -> None:
        """Note a trial's time."""
        self._append(asdict(trial))

    def failed(self, kernel: Kernel, reason: str) -> None:
        """Note why a kernel has no time."""
        self._append({"tokens": kernel.tokens, "config": asdict(kernel.config), "failure": reason})

    def replay(self, search: Search) -> int:
        """Restore what an earlier run found, and return how many timings that was."""
        failures: dict[Kernel, str] = {}
        parse_config = search.space.tables.parse_config
        for text in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with contextlib.suppress(ValueError):  # a torn line costs only the timing that it held
                line = decode(text, _Line)
                if line.version != VERSION:
                    continue
                config = parse_config(line.config)
                if line.failure is not None:
                    failures[Kernel(config, line.tokens)] = line.failure
                else:
                    parent = parse_config(line.parent) if line.parent else None
                    search.enter(Trial(line.tokens, config, line.move, parent, line.us))
        timings = sum(len(search.times(tokens)) for tokens in search.trials)
        # If nothing ever ran, the machine was at fault, and may have been mended since.
        if timings:
            search.failures |= failures
        return timings

    def discard(self) -> None:
        """Remove the file, once the table holds every bucket."""
        self.path.unlink(missing_ok=True)

    def _append(self, record: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            # The newline comes first, so that a torn line cannot swallow the next one.
            file.write("\n" + json.dumps({"version": VERSION, **record}))

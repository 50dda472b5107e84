"""Every result of a search, one a line, so that a run that is killed loses at most one."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fused_moe.config.tables import parse_config
from fused_moe.core.files import writing
from fused_moe.tuning.search import Kernel, Search, Trial

VERSION = 1


class Journal:
    def __init__(self, table: Path) -> None:
        self.path = table.with_suffix(".journal")

    def timed(self, trial: Trial) -> None:
        self._append(asdict(trial))

    def failed(self, kernel: Kernel, reason: str) -> None:
        self._append({"tokens": kernel.tokens, "config": asdict(kernel.config), "failure": reason})

    def replay(self, search: Search) -> int:
        """Restore what an earlier run found, and return how many timings that was."""
        failures: dict[Kernel, str] = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            try:
                record = json.loads(line)
                if record["version"] != VERSION:
                    continue
                config = parse_config(record["config"])
                if "failure" in record:
                    failures[Kernel(config, record["tokens"])] = str(record["failure"])
                else:
                    parent = record["parent"] and parse_config(record["parent"])
                    search.enter(Trial(record["tokens"], config, record["move"], parent, float(record["us"])))
            except (ValueError, KeyError, TypeError):
                continue  # a torn line costs only the timing that it held
        timings = sum(len(search.times(tokens)) for tokens in search.trials)
        # If nothing ever ran, the machine was at fault, and may have been mended since.
        if timings:
            search.failures |= failures
        return timings

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    def _append(self, record: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            # The newline comes first, so that a torn line cannot swallow the next one.
            file.write("\n" + json.dumps({"version": VERSION, **record}))

"""Starts a plugin, and tells the user what it took."""

import importlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fused_moe.checks import require_choice


class Outcome(NamedTuple):
    """What became of one MoE layer."""

    taken: bool
    detail: str  # what the launch covers, or why the layer was left

    @classmethod
    def of(cls, take: Callable[[], str]) -> "Outcome":
        """`take` returns what the launch covers, or raises a ValueError that says why the layer is left."""
        try:
            return cls(True, take())
        except ValueError as reason:
            return cls(False, str(reason))
        except AttributeError as change:
            return cls(False, f"this version's layers differ from those tested: {change}")


@dataclass(frozen=True)
class Host:
    """A serving engine that has a plugin."""

    name: str
    version: str  # that the plugin was tested with
    switch: str  # the environment variable: 0, 1 or strict
    logger: str  # a host shows only the loggers under its own name

    @property
    def setting(self) -> str:
        """The switch's value."""
        setting = os.environ.get(self.switch) or "0"
        require_choice(self.switch, setting, ("0", "1", "strict"))
        return setting

    def start(self, module: str) -> None:
        """If the switch is on, call `module.install`, which must check all its hooks before it sets any."""
        if self.setting == "0":
            return
        try:
            importlib.import_module(module).install()
        except (ImportError, AttributeError, TypeError, ValueError) as change:
            tested = f"the plugin is written for {self.name} {self.version}, and this one differs"
            self._complain(f"fused_moe takes no layers: {tested}: {change}")

    def report(self, outcomes: Sequence[Outcome]) -> str:
        """Log one line about a model's MoE layers, and return it."""
        taken, left = (
            Counter(each.detail for each in outcomes if each.taken is kind) for kind in (True, False)
        )
        parts = [f"fused_moe took {taken.total()} of {len(outcomes)} MoE layers"]
        parts += [f"one launch covers {detail} in {count}" for detail, count in taken.items()]
        parts += [f"left {count} to {self.name}: {detail}" for detail, count in left.items()]
        line = "; ".join(parts)
        if left:
            self._complain(line)
        elif taken:
            logging.getLogger(self.logger).info(line)
        return line

    def _complain(self, line: str) -> None:
        if self.setting == "strict":
            raise RuntimeError(f"{line}. {self.switch}=strict makes this an error")
        logging.getLogger(self.logger).warning(line)

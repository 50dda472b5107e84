"""A model's settings, read with errors that name the key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fused_moe.checks import require, require_choice, require_count


@dataclass(frozen=True)
class Settings:
    origin: str
    values: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        require(key in self.values, f"{self.origin} has no {key}")
        return self.values[key]

    def count(self, *spellings: str) -> int:
        """A positive integer under any of these keys."""
        found = {key: self.values[key] for key in spellings if key in self.values}
        require(found, f"{self.origin} has no {' or '.join(spellings)}")
        for key, value in found.items():
            require_count(f"{key} in {self.origin}", value)
        require(len(set(found.values())) == 1, f"{self.origin} contradicts itself: {found}")
        return next(iter(found.values()))

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self[key] else 0

    def flag(self, key: str) -> bool:
        require_choice(f"{key} in {self.origin}", self[key], (True, False))
        return bool(self[key])

    def number(self, key: str) -> float:
        require(
            isinstance(self[key], int | float), f"{key} in {self.origin} must be a number; got {self[key]!r}"
        )
        return float(self[key])

    def section(self, key: str) -> dict[str, Any]:
        """The object under `key`, or an empty one."""
        section = self.values.get(key) or {}
        require(isinstance(section, dict), f"{key} in {self.origin} must be an object; got {section!r}")
        return section

    def within(self, key: str) -> "Settings":
        return Settings(f"{key} of {self.origin}", self.section(key))


def read_json(path: Path) -> Settings:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(values, dict), f"{path} must hold a JSON object")
    return Settings(str(path), values)

"""A model's settings, read with errors that name the key. No one schema fits every family."""

import json
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from fused_moe.checks import blaming, require, require_choice, require_count
from fused_moe.core.files import convert, decode

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Settings:
    """A table of values. `origin` names it in errors."""

    origin: str
    values: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        require(key in self.values, f"{self.origin} has no {key}")
        return self.values[key]

    def typed(self, key: str, schema: type[T]) -> T:
        """A value as any type that msgspec decodes."""
        value = self[key]
        with blaming(f"{key} in {self.origin} is {reprlib.repr(value)}"):
            return convert(value, schema)

    def decoded(self, key: str, schema: type[T]) -> T:
        """The same for a value that is a JSON object in a text. It may be absent."""
        with blaming(key):
            return decode(self.values.get(key, "{}"), schema)

    def count(self, *spellings: str) -> int:
        """A positive integer under any of these keys."""
        found = {key: self.values[key] for key in spellings if key in self.values}
        require(found, f"{self.origin} has no {' or '.join(spellings)}")
        for key, value in found.items():
            require_count(f"{key} in {self.origin}", value)
        require(len(set(found.values())) == 1, f"{self.origin} contradicts itself: {found}")
        return next(iter(found.values()))

    def count_or_zero(self, key: str) -> int:
        """The same, where null is zero."""
        return self.count(key) if self[key] else 0

    def choice(self, key: str, choices: Collection[T]) -> T:
        """A value that must be among these."""
        require_choice(f"{key} in {self.origin}", self[key], tuple(choices))
        return self[key]

    def flag(self, key: str) -> bool:
        """True or false."""
        return bool(self.choice(key, (True, False)))

    def number(self, key: str) -> float:
        """An integer or a float, as a float."""
        return self.typed(key, float)

    def require_values(self, values: Mapping[str, Any]) -> None:
        """Raise if any of these keys is set to another value."""
        for key, value in values.items():
            found = self.values.get(key, value)
            require(found == value, f"{self.origin} sets {key} to {found!r}; only {value!r} is supported")

    def section(self, key: str) -> dict[str, Any]:
        """The object under `key`, or an empty one."""
        section = self.values.get(key) or {}
        require(isinstance(section, dict), f"{key} in {self.origin} must be an object; got {section!r}")
        return section

    def within(self, key: str) -> "Settings":
        """The same as settings of their own."""
        return Settings(f"{key} of {self.origin}", self.section(key))


def read_settings(path: Path) -> Settings:
    """A model's JSON file. As in transformers, the last of two equal keys wins."""
    with blaming(f"{path} is not valid JSON"):
        values = json.loads(path.read_bytes())
    require(isinstance(values, dict), f"{path} must hold a JSON object")
    return Settings(str(path), values)

"""Tuned tables: one JSON file for each kernel, card and shape, with a config for each token bucket."""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from fused_moe.checks import blaming, require
from fused_moe.config import backward
from fused_moe.config.config import BUCKETS, CARDS, Card, Config
from fused_moe.config.limits import check
from fused_moe.core.files import convert, read_as, replacing, taking_turns
from fused_moe.core.spec import Shape
from fused_moe.core.stored import read_stored

VERSION = 1
CACHE_VARIABLE = "FUSED_MOE_CACHE"
SHIPPED = Path(__file__).parents[1] / "configs"
MAX_BYTES = 1 << 20
# Fields that `Config` had in a release and has no more. Reading a table or a journal drops them.
RETIRED = ("gate_up_sweep", "down_sweep")

K = TypeVar("K")
V = TypeVar("V")
C = TypeVar("C", Config, backward.BackwardConfig)


class _Table(msgspec.Struct, Generic[K, V]):
    card: Card
    shape: Shape
    buckets: dict[K, V]


class Measured(msgspec.Struct):
    """The µs of a bucket's config, and of the heuristic's unless that failed."""

    us: Annotated[float, msgspec.Meta(gt=0)]
    default_us: float | None = None


class Entry(msgspec.Struct):
    """One bucket of a table."""

    config: Any  # a `Config`, once the entry is made
    measured: Measured | None = None
    gains: dict[str, float | str] = {}  # by move: the share of the time that it saved, or why it failed

    def __post_init__(self) -> None:
        self.config = parse_config(self.config)


class TableWarning(UserWarning):
    """A table, or a bucket of one, cannot be used."""


def cache_folder() -> Path:
    """Where the user's own tables lie."""
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(folder))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "fused-moe")


@dataclass(frozen=True)
class Tables(Generic[C]):
    """The tables of one kernel."""

    format: str  # the value of a file's "format"
    config: type[C]
    check: Callable[[C, Card, Shape, int], None]  # raises unless the config can serve the bucket
    folder: str = ""  # within a folder of tables

    def file_name(self, card: Card, shape: Shape) -> str:
        """The path of the table for this card and shape, within a folder of tables."""
        name = "-".join(re.findall("[a-z0-9]+", card.name.lower()))
        shared = f"-S{shape.shared_width}" if shape.shared_width else ""
        sizes = f"H{shape.hidden}-I{shape.width}-E{shape.experts}-k{shape.top_k}{shared}"
        types = shape.dtype + (shape.format and f"_{shape.format}")
        return f"{self.folder}{name}-{card.sms}sm_{sizes}_{types}.json"

    def search_paths(self, card: Card, shape: Shape) -> list[Path]:
        """Where `lookup` looks, in order."""
        return [folder / self.file_name(card, shape) for folder in (cache_folder(), SHIPPED)]

    def lookup(self, card: Card, shape: Shape, tokens: int) -> tuple[C, Path] | None:
        """The tuned config for the bucket `tokens`, and the file that holds it.

        A table only ever buys speed, so one that cannot be used costs a warning and never the call.
        """
        for path in self.search_paths(card, shape):
            try:
                status = path.stat()
            except OSError:
                continue
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
            configs, problems = _cached_configs(self, path, card, shape, stamp)
            for problem in problems:
                warnings.warn(f"fused_moe ignores {problem}", TableWarning, stacklevel=1)
            if tokens in configs:
                return configs[tokens], path
        return None

    def related(self, card: Card, shape: Shape) -> Iterator[dict[int, C]]:
        """The usable configs in the shape's tables for this card, and for others of its capability."""
        for other in dict.fromkeys((card, *CARDS.values())):
            for path in self.search_paths(other, shape) if other.capability == card.capability else ():
                with contextlib.suppress(ValueError):
                    yield self.read_configs(path, other, shape)[0]

    def read_configs(self, path: Path, card: Card, shape: Shape) -> tuple[dict[int, C], list[str]]:
        """A table's legal configs by bucket, and what is wrong with the others. Raises if it is no table."""
        configs, problems = {}, []
        for key, entry in self._buckets(path, card, shape).items():
            try:
                require(key in map(str, BUCKETS), f"a bucket is a power of two from 1 to {BUCKETS[-1]}")
                require(isinstance(entry, dict) and "config" in entry, 'it has no "config"')
                config = self.parse_config(entry["config"])
                self.check(config, card, shape, int(key))
                configs[int(key)] = config
            except ValueError as error:
                problems.append(f"bucket {key!r} of {path}: {error}")
        return configs, problems

    def store(
        self, path: Path, card: Card, shape: Shape, tokens: int, config: C, notes: Mapping[str, Any]
    ) -> None:
        """Set one bucket and keep the rest. Readers see the old table or the new, and writers take turns."""
        self.check(config, card, shape, tokens)
        with taking_turns(path.parent):
            table: dict[str, Any] = dict(format=self.format, version=VERSION, card=card, shape=shape)
            if path.exists():
                self._buckets(path, card, shape)  # raises for a file that is not this table
                table = read_as(path, dict[str, Any])
            buckets = table.get("buckets", {}) | {str(tokens): {**notes, "config": config}}
            table["buckets"] = {key: buckets[key] for key in sorted(buckets, key=lambda key: (len(key), key))}
            with replacing(path) as draft:
                draft.write_text(_text(table), encoding="utf-8")

    def parse_config(self, values: object) -> C:
        """The inverse of `asdict`. `check` judges the values.

        A field that is left out takes its default, so a table stays valid when a field is added.
        """
        known = [field.name for field in fields(self.config)]
        with blaming("config"):
            given = {key: value for key, value in convert(values, dict).items() if key not in RETIRED}
            for name in given:  # msgspec would skip a misspelt field of a dataclass
                require(name in known, f"it has no field {name!r}; its fields are {', '.join(known)}")
            return replace(convert(given, self.config))  # msgspec leaves defaults out of `vars`

    def _buckets(self, path: Path, card: Card, shape: Shape) -> dict[str, Any]:
        """The buckets as they stand in the file, so that a damaged one need not spoil the others."""
        require(os.path.isfile(path), f"{path}: it is not a file")
        try:
            table = read_stored(path, _Table[str, Any], self.format, VERSION, MAX_BYTES)
        except OSError as error:
            raise ValueError(f"{path}: {error}") from None
        for found, expected in ((table.card, card), (table.shape, shape)):
            require(found == expected, f"{path}: it was tuned for {found}, not for {expected}")
        return table.buckets


FORWARD = Tables("fused-moe table", Config, check)
BACKWARD = Tables("fused-moe backward table", backward.BackwardConfig, backward.check, "backward/")
# Most callers mean the forward kernel's.
file_name, search_paths, lookup = FORWARD.file_name, FORWARD.search_paths, FORWARD.lookup
read_configs, store, parse_config = FORWARD.read_configs, FORWARD.store, FORWARD.parse_config


def read_any(path: Path) -> tuple[Card, Shape, dict[int, Entry]]:
    """Whatever card and shape a forward table is for, and its buckets. Their configs need not be legal."""
    table = read_stored(path, _Table[int, Entry], FORWARD.format, VERSION, MAX_BYTES)
    return table.card, table.shape, table.buckets


@functools.lru_cache(maxsize=256)
def _cached_configs(tables: Tables[Any], path: Path, card: Card, shape: Shape, stamp: object) -> Any:
    try:
        return tables.read_configs(path, card, shape)
    except ValueError as error:
        return {}, [str(error)]


def _text(table: dict[str, Any]) -> str:
    """Indented JSON, with each innermost object on one line."""
    text = json.dumps(table, indent=2, default=asdict)
    return re.sub(r"\{[^{}]*\}", lambda match: re.sub(r"\n *", " ", match[0]), text) + "\n"

"""Tuned tables: one JSON file for each card and shape, with a config for each token bucket."""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from fused_moe.checks import require
from fused_moe.config.config import BUCKETS, CARDS, Card, Config, check
from fused_moe.core.files import read_json, replacing, taking_turns
from fused_moe.core.spec import Shape

FORMAT = "fused-moe table"
VERSION = 1
CACHE_VARIABLE = "FUSED_MOE_CACHE"
SHIPPED = Path(__file__).parents[1] / "configs"
MAX_BYTES = 1 << 20


class TableWarning(UserWarning):
    """A table, or a bucket of one, cannot be used."""


def cache_folder() -> Path:
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(folder))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "fused-moe")


def file_name(card: Card, shape: Shape) -> str:
    name = "-".join(re.findall("[a-z0-9]+", card.name.lower()))
    shared = f"-S{shape.shared_width}" if shape.shared_width else ""
    sizes = f"H{shape.hidden}-I{shape.width}-E{shape.experts}-k{shape.top_k}{shared}"
    return f"{name}-{card.sms}sm_{sizes}_{shape.dtype}{shape.format and '_' + shape.format}.json"


def search_paths(card: Card, shape: Shape) -> list[Path]:
    """Where `lookup` looks, in order."""
    return [folder / file_name(card, shape) for folder in (cache_folder(), SHIPPED)]


def lookup(card: Card, shape: Shape, tokens: int) -> tuple[Config, Path] | None:
    """The tuned config for the bucket `tokens`, and the file that holds it.

    A table only ever buys speed, so one that cannot be used costs a warning and never the call.
    """
    for path in search_paths(card, shape):
        try:
            status = path.stat()
        except OSError:
            continue
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
        configs, problems = _cached_configs(path, card, shape, stamp)
        for problem in problems:
            warnings.warn(f"fused_moe ignores {problem}", TableWarning, stacklevel=1)
        if tokens in configs:
            return configs[tokens], path
    return None


def related(card: Card, shape: Shape) -> Iterator[dict[int, Config]]:
    """The usable configs in the shape's tables for this card, and for others of its capability."""
    for other in dict.fromkeys((card, *CARDS.values())):
        for path in search_paths(other, shape) if other.capability == card.capability else ():
            with contextlib.suppress(ValueError):
                yield read_configs(path, other, shape)[0]


def read_any(path: Path) -> tuple[Card, Shape, dict[str, Any]]:
    """Whatever card and shape a table is for, and its buckets as they stand in the file."""
    table = _read(path)
    return table["card"], table["shape"], table["buckets"]


def read_configs(path: Path, card: Card, shape: Shape) -> tuple[dict[int, Config], list[str]]:
    """A table's legal configs by bucket, and what is wrong with the others. Raises if it is no table."""
    configs, problems = {}, []
    for key, entry in _read(path, card, shape)["buckets"].items():
        try:
            require(key in map(str, BUCKETS), f"a bucket is a power of two from 1 to {BUCKETS[-1]}")
            require(isinstance(entry, dict) and "config" in entry, 'it has no "config"')
            config = parse_config(entry["config"])
            check(config, card, shape, int(key))
            configs[int(key)] = config
        except ValueError as error:
            problems.append(f"bucket {key!r} of {path}: {error}")
    return configs, problems


def store(
    path: Path, card: Card, shape: Shape, tokens: int, config: Config, notes: Mapping[str, Any]
) -> None:
    """Set one bucket and keep the rest. Readers see the old table or the new one, and writers take turns."""
    check(config, card, shape, tokens)
    with taking_turns(path.parent):
        table = _read(path, card, shape) if path.exists() else _empty(card, shape)
        buckets = table["buckets"] | {str(tokens): {**notes, "config": config}}
        table["buckets"] = {key: buckets[key] for key in sorted(buckets, key=lambda key: (len(key), key))}
        with replacing(path) as draft:
            draft.write_text(_text(table), encoding="utf-8")


def parse_config(values: object) -> Config:
    """The inverse of `asdict`. `config.check` judges the values."""
    return _parse(Config, values, "config")


def _parse(kind: Any, values: object, where: str) -> Any:
    """A field that is left out takes its default, so a table stays valid when a field is added."""
    if not isinstance(values, dict):
        raise ValueError(f"{where} must be an object; got {values!r}")
    known = {field.name: field for field in fields(kind)}
    for name in values:
        require(name in known, f"{where} has no field {name!r}; its fields are {', '.join(known)}")
    parsed = dict(values)
    for name, field in known.items():
        if name not in values:
            require(field.default is not MISSING, f"{where} lacks {name!r}")
        elif is_dataclass(field.type):
            parsed[name] = _parse(field.type, values[name], f"{where}.{name}")
    return kind(**parsed)


@functools.lru_cache(maxsize=256)
def _cached_configs(
    path: Path, card: Card, shape: Shape, stamp: object
) -> tuple[dict[int, Config], list[str]]:
    try:
        return read_configs(path, card, shape)
    except ValueError as error:
        return {}, [str(error)]


def _empty(card: Card, shape: Shape) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "card": card, "shape": shape, "buckets": {}}


def _read(path: Path, card: Card | None = None, shape: Shape | None = None) -> dict[str, Any]:
    try:
        require(path.is_file(), "it is not a file")
        table = read_json(path, MAX_BYTES)
        require(isinstance(table, dict) and table.get("format") == FORMAT, f"it is not a {FORMAT}")
        version = table.get("version")
        require(version == VERSION, f"its version is {version!r}, and this release reads version {VERSION}")
        for name, kind, expected in (("card", Card, card), ("shape", Shape, shape)):
            table[name] = found = _parse(kind, table.get(name), name)
            require(expected in (None, found), f"it was tuned for {found}, not for {expected}")
        require(isinstance(table.get("buckets"), dict), 'it has no "buckets"')
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: {error}") from None
    return table


def _text(table: dict[str, Any]) -> str:
    """Indented JSON, with each innermost object on one line."""
    text = json.dumps(table, indent=2, default=asdict)
    return re.sub(r"\{[^{}]*\}", lambda match: re.sub(r"\n *", " ", match[0]), text) + "\n"

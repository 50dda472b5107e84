"""Tuned configs of the backward kernel. Its tables lie in a folder within the forward pass's."""

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from fused_moe.checks import require
from fused_moe.config import backward, tables
from fused_moe.config.backward import BackwardConfig
from fused_moe.config.config import Card, bucket
from fused_moe.core.files import replacing, taking_turns
from fused_moe.core.spec import Shape
from fused_moe.core.stored import read_stored

FORMAT = "fused-moe backward table"
VERSION = 1


class _Entry(msgspec.Struct):
    config: BackwardConfig
    measured: dict[str, Any] | None = None


class _Table(msgspec.Struct):
    format: str
    version: int
    card: Card
    shape: Shape
    buckets: dict[int, _Entry]


def choose(
    card: Card, shape: Shape, tokens: int, routed: int = 0, forced: BackwardConfig | None = None
) -> tuple[BackwardConfig, str]:
    """The config for a backward pass, and where it came from. `routed` is as in `Spec`."""
    if forced is not None:
        backward.check(forced, card, shape)
        return forced, "override"
    for path, configs in _usable(card, shape):
        if bucket(tokens) in configs:
            return configs[bucket(tokens)], str(path)
    return backward.heuristic(card, shape, bucket(tokens), routed), "heuristic"


def file_name(card: Card, shape: Shape) -> str:
    """The table's path within a folder of tables."""
    return f"backward/{tables.file_name(card, shape)}"


def related(card: Card, shape: Shape) -> Iterator[dict[int, BackwardConfig]]:
    """The configs of the tables that `choose` reads."""
    return (configs for _, configs in _usable(card, shape))


def read_configs(path: Path, card: Card, shape: Shape) -> tuple[dict[int, BackwardConfig], list[str]]:
    """A table's legal configs by bucket, and what is wrong with the others. Raises if it is no table."""
    configs, problems = {}, []
    for tokens, entry in _read(path, card, shape).buckets.items():
        try:
            backward.check(entry.config, card, shape)
            configs[tokens] = entry.config
        except ValueError as error:
            problems.append(f"bucket {tokens} of {path}: {error}")
    return configs, problems


def store(
    path: Path, card: Card, shape: Shape, tokens: int, config: BackwardConfig, notes: Mapping[str, Any]
) -> None:
    """Set one bucket and keep the rest. Readers see the old table or the new one, and writers take turns."""
    backward.check(config, card, shape)
    with taking_turns(path.parent):
        table = _read(path, card, shape) if path.exists() else _Table(FORMAT, VERSION, card, shape, {})
        table.buckets = dict(
            sorted((table.buckets | {tokens: _Entry(config, notes.get("measured"))}).items())
        )
        with replacing(path) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(table)) + b"\n")


def parse_config(values: object) -> BackwardConfig:
    """The inverse of `asdict`."""
    try:
        return msgspec.convert(values, BackwardConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"config: {error}") from None


def _read(path: Path, card: Card, shape: Shape) -> _Table:
    try:
        table = read_stored(path, _Table, FORMAT, VERSION, tables.MAX_BYTES)
    except OSError as error:
        raise ValueError(f"{path}: {error}") from None
    for found, expected in ((table.card, card), (table.shape, shape)):
        require(found == expected, f"{path}: it was tuned for {found}, not for {expected}")
    return table


def _usable(card: Card, shape: Shape) -> Iterator[tuple[Path, dict[int, BackwardConfig]]]:
    """A table only ever buys speed, so one that cannot be used costs a warning and never the call."""
    for path in (folder / file_name(card, shape) for folder in (tables.cache_folder(), tables.SHIPPED)):
        try:
            configs, problems = read_configs(path, card, shape) if os.path.isfile(path) else ({}, [])
        except ValueError as error:
            configs, problems = {}, [str(error)]
        for problem in problems:
            warnings.warn(f"fused_moe ignores {problem}", tables.TableWarning, stacklevel=1)
        yield path, configs

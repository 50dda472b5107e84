"""The JSON files that this package writes. Each says which version of its format it holds."""

import json
from dataclasses import asdict
from typing import Any, TypeVar

from fused_moe.checks import blaming, require
from fused_moe.core.files import MAX_BYTES, Kind, Source, convert, read_as, replacing

T = TypeVar("T")


def read_stored(path: Source, schema: type[T], format: str | None, version: int, limit: int = MAX_BYTES) -> T:
    """A file whose keys "format" and "version" have these values. A ValueError names the file and the key."""
    content = read_as(path, dict[str, Any], limit)
    with blaming(path):
        require(format in (None, content.get("format")), f'its "format" is not "{format}"')
        found = content.get("version")
        require(found == version, f"its version is {found!r}, and this release reads version {version}")
        return convert(content, schema)


def write_stored(path: Source, kind: Kind, content: dict[str, Any], indent: int | None = 1) -> None:
    """Replace a file of this kind in one step. `content` may hold dataclasses."""
    with replacing(path, kind) as draft:
        draft.write_text(json.dumps(content, indent=indent, default=asdict) + "\n", encoding="utf-8")

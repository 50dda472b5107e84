"""The JSON files that this package writes. Each says which version of its format it holds."""

from typing import Any, TypeVar

import msgspec

from fused_moe.checks import require
from fused_moe.core.files import MAX_BYTES, Source, read_as

T = TypeVar("T")


def read_stored(path: Source, schema: type[T], format: str | None, version: int, limit: int = MAX_BYTES) -> T:
    """A file whose keys "format" and "version" have these values. A ValueError names the file and the key."""
    content = read_as(path, dict[str, Any], limit)
    try:
        require(format in (None, content.get("format")), f'its "format" is not "{format}"')
        found = content.get("version")
        require(found == version, f"its version is {found!r}, and this release reads version {version}")
        return msgspec.convert(content, schema, str_keys=True)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{path}: {error}") from None

"""One GGUF file's header. This is the only module that imports `gguf`, for its tables of types.

`gguf.GGUFReader` takes seconds to make an array of each word in a vocabulary, and it names no tensor when one
is cut short or has a type newer than the package.
"""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from fused_moe.checkpoints.gguf.stored import MAGIC, Stored
from fused_moe.checks import require, require_count

_VERSIONS = (2, 3)
# The format's own limits. It allows a tensor's name 64 bytes, which some writers exceed.
_MAX_KEY, _MAX_NAME, _MAX_AXES = 65535, 256, 4
# Far above any model's. An item is a text or an array within an array, and these are walked one by one.
_MAX_KEYS, _MAX_TENSORS, _MAX_ITEMS = 1 << 16, 1 << 18, 1 << 23
_MAX_LAYERS = 1024
_LENGTH = struct.Struct("<Q")
_SCALARS = {
    GGUFValueType[name]: code
    for name, code in dict(
        UINT8="B", INT8="b", UINT16="H", INT16="h", UINT32="I", INT32="i", UINT64="Q", INT64="q",
        FLOAT32="f", FLOAT64="d", BOOL="?",
    ).items()
}  # fmt: skip


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.place, self.items = data, 0, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.place)
        self.place += struct.calcsize(f"<{layout}")
        return values

    def text(self, what: str, limit: int) -> str:
        (length,) = self.take("Q")
        _require_at_most(limit, length, f"bytes in {what}")
        return self.take(f"{length}s")[0].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            (length,) = _LENGTH.unpack_from(self.data, self.place)
            if length <= _MAX_KEY:
                return self.text("a value", _MAX_KEY)
            self.take(f"Q{length}x")
            return "a long text"  # such as a whole tokenizer
        if kind != GGUFValueType.ARRAY:
            return self.take(_SCALARS[GGUFValueType(kind)])[0]
        item, count = self.take("IQ")
        self.items += 0 if item in _SCALARS else count
        _require_at_most(_MAX_ITEMS, self.items, "items in its arrays")
        if item == GGUFValueType.FLOAT32 and count <= _MAX_LAYERS:  # such as each layer's clamp
            return self.take(f"{count}f")
        if item in _SCALARS:
            self.take(f"{count * struct.calcsize(_SCALARS[item])}x")
        elif item == GGUFValueType.STRING:  # a vocabulary, so this loop takes most of the time
            for _ in range(count):
                self.place += 8 + _LENGTH.unpack_from(self.data, self.place)[0]
        else:
            for _ in range(count):
                self.value(item)
        return "an array"  # no other bears on a layer

    def entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape, type, and offset among the tensors."""
        name, (axes,) = self.text("a tensor's name", _MAX_NAME), self.take("I")
        _require_at_most(_MAX_AXES, axes, f"axes for {name}")
        *dims, kind, offset = self.take(f"{axes}QIQ")
        return name, tuple(reversed(dims)), kind, offset


def _require_at_most(limit: int, count: int, what: str) -> None:
    require(count <= limit, f"its header is damaged: it claims {count:,} {what}, and the limit is {limit:,}")


def read_header(path: Path) -> tuple[dict[str, Any], list[Stored]]:
    """The metadata, and the tensors in the file's order."""
    size = path.stat().st_size
    with path.open("rb") as file:
        require(file.read(4) == MAGIC, f"{path} is truncated, or is not a GGUF file")
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                metadata, tensors = _parse(path, _Cursor(data))
        except (OverflowError, RecursionError, struct.error) as error:
            raise ValueError(f"{path} is truncated or damaged: its header does not end") from error
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from error
    for tensor in tensors:
        end = tensor.offset + tensor.nbytes
        require(end <= size, f"{path} is truncated: it has {size:,} bytes, and {tensor.name} ends at {end:,}")
    for first, second in pairwise(sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))):
        apart = first.offset + first.nbytes <= second.offset
        require(apart, f"{path} is damaged: {first.name} overlaps {second.name}")
    return metadata, tensors


def _parse(path: Path, cursor: _Cursor) -> tuple[dict[str, Any], list[Stored]]:
    version, tensors, keys = cursor.take("4xIQQ")
    require(version & 0xFFFF, "it is big-endian; convert it with gguf-convert-endian")
    require(version in _VERSIONS, f"it has GGUF version {version}; the known ones are {_VERSIONS}")
    _require_at_most(_MAX_KEYS, keys, "keys")
    _require_at_most(_MAX_TENSORS, tensors, "tensors")
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key = cursor.text("a key", _MAX_KEY)
        require(key not in metadata, f"it sets {key!r:.200} twice")
        metadata[key] = cursor.value(*cursor.take("I"))
    entries = []
    for _ in range(tensors):
        entries.append(cursor.entry())
        require(entries[-1][0], "a tensor has no name")  # as in a download that is still all zeros
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    require_count("general.alignment", alignment)
    for name, _, _, at in entries:
        require(
            at % alignment == 0, f"{name} has the offset {at:,}, which is not aligned to {alignment} bytes"
        )
    start = cursor.place + -cursor.place % alignment
    return metadata, [_locate(path, name, shape, kind, start + at) for name, shape, kind, at in entries]


def _locate(path: Path, name: str, shape: tuple[int, ...], kind: int, offset: int) -> Stored:
    if kind not in GGML_QUANT_SIZES:
        return Stored(name, f"type {kind}", shape, path, offset, int(all(shape)))  # a byte at the least
    known = GGMLQuantizationType(kind)
    values, nbytes = GGML_QUANT_SIZES[known]
    return Stored(name, known.name, shape, path, offset, math.prod(shape) * nbytes // values)

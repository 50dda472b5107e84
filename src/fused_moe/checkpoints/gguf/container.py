"""One GGUF file's header, through the `gguf` package. This is the only module that imports it."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType

from fused_moe.checkpoints.gguf.stored import Stored
from fused_moe.options import require

_LENGTH = struct.Struct("<Q")
_ARRAY = struct.Struct("<IQ")  # the items' type and their count


class _BigEndianError(Exception):
    pass


class _Header(GGUFReader):
    """Steps over arrays and leaves the tensors unmapped.

    The stock reader takes many seconds to make arrays of a vocabulary's every entry, and it names no
    tensor when one is cut short or has a type newer than the package.
    """

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != GGUFEndian.LITTLE:
            raise _BigEndianError
        self.data = self.data.view(np.ndarray)  # type: ignore[assignment]  # slices of a memmap are slow
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item, count = _ARRAY.unpack_from(data, orig_offs)
        if count > len(data):
            raise IndexError("an array runs past the end of the file")
        end = orig_offs + _ARRAY.size
        if item in self.gguf_scalar_to_np:
            end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        elif item == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + _LENGTH.unpack_from(data, end)[0]
        else:
            for _ in range(count):
                end += self._get_field_parts(end, item)[0]
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        self.entries = [
            (name, int(kind[0]), tuple(reversed(dims.tolist())), int(start_offs) + int(offset[0]))
            for name, (*_, dims, kind, offset) in ((field.name, field.parts) for field in fields)
        ]


def read_header(path: Path) -> tuple[dict[str, Any], list[Stored]]:
    """The metadata that can bear on a layer, with arrays left empty, and the tensors in the file's order."""
    try:
        header = _Header(path)
        metadata = {
            key: field.contents()
            for key, field in header.fields.items()
            if key == "general.architecture" or not key.startswith(("general.", "tokenizer."))
        }
    except _BigEndianError:
        raise ValueError(f"{path} is big-endian; convert it with gguf-convert-endian") from None
    except (IndexError, OverflowError, RecursionError, struct.error) as error:
        raise ValueError(f"{path} is truncated or damaged: its header does not end") from error
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is truncated, or is not a GGUF file that can be read: {error}") from error
    tensors = [_locate(path, *entry) for entry in header.entries]
    for tensor in tensors:
        end, size = tensor.offset + tensor.nbytes, len(header.data)
        require(end <= size, f"{path} is truncated: it has {size:,} bytes, and {tensor.name} ends at {end:,}")
    return metadata, tensors


def _locate(path: Path, name: str, kind: int, shape: tuple[int, ...], offset: int) -> Stored:
    if kind not in GGML_QUANT_SIZES:
        return Stored(name, f"type {kind}", shape, path, offset, 0)
    known = GGMLQuantizationType(kind)
    values, nbytes = GGML_QUANT_SIZES[known]
    return Stored(name, known.name, shape, path, offset, math.prod(shape) * nbytes // values)

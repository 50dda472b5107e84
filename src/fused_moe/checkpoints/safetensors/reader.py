"""Reads safetensors files a piece at a time, so that memory peaks little above the size of a layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.layer import Unread
from fused_moe.checkpoints.layouts import Layout, is_per_expert
from fused_moe.checks import require
from fused_moe.core.roles import halves_of, role_of
from fused_moe.core.spec import FLOATS

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
# Pages read from a mapped file count as memory until it closes, so it is reopened this often during a layer.
_REOPENINGS = 16


def open_file(path: Path) -> Any:
    """As `safe_open`, or a ValueError that names the file."""
    from safetensors import SafetensorError, safe_open  # the ops alone need only torch and Triton

    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error


class Reader:
    """Tensors by name, given the file of each. It reads only the headers at first."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths, self._files = paths, {path: open_file(path) for path in set(paths.values())}
        held = {path: set(file.keys()) for path, file in self._files.items()}
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        for name, path in paths.items():
            require(name in held[path], f"{name} is missing from {path}, where the index puts it")
            header = self._files[path].get_slice(name)
            kind = header.get_dtype()
            require(kind in _DTYPES, f"{name} is {kind}; the supported types are {', '.join(_DTYPES)}")
            self.shapes[name], self.dtypes[name] = header.get_shape(), _DTYPES[kind]
        self._budget = sum(math.prod(self.shapes[n]) * self.dtypes[n].itemsize for n in paths) // _REOPENINGS
        self._mapped = 0

    def entries(
        self, layout: Layout, role: str, experts: int, stored: torch.dtype, wanted: torch.dtype
    ) -> dict[str, Unread]:
        """Of an unquantised role, whose full name is in `layout`. `stored` is the dtype of the model."""
        template, count = layout.names[role], layout.count(role, experts)

        def pieces(name: str, places: Sequence[int], _: torch.device) -> Iterator[Tensor]:
            for place in places:
                alone = "{}" in template
                piece = (
                    self.piece(template.format(place))[None] if alone else self.piece(template, place, count)
                )
                view = layout.views({role: piece}, 1)[name]
                yield view[0] if is_per_expert(role) else view

        own, traits = self.dtypes[template.format(0)], role_of(role)
        # A router, bias, norm or adapter that is stored in fp32 beside 16-bit experts stays in fp32.
        wider = not traits.quantizable and own == torch.float32 != stored
        dtype = own if traits.exact or wider or own not in FLOATS else wanted
        return {name: Unread(template, partial(pieces, name), dtype) for name in halves_of(role)}

    def piece(self, name: str, index: int = 0, count: int = 1) -> Tensor:
        """One of `count` equal parts of a tensor, still backed by its file."""
        if self._mapped > self._budget:
            self._files.clear()
            self._mapped = 0
        if (path := self._paths[name]) not in self._files:
            self._files[path] = open_file(path)
        stored = self._files[path].get_slice(name)
        with torch.device("cpu"):
            rows = self.shapes[name][0] // count if count > 1 else 0
            piece = stored[index * rows : (index + 1) * rows] if rows else stored[...]
        self._mapped += piece.nbytes
        return piece

"""Copies a layer out of safetensors files an expert at a time, so that memory peaks little above its size."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.layouts import Layout, is_per_expert
from fused_moe.checkpoints.subset import Subset
from fused_moe.checks import require
from fused_moe.core import pairing
from fused_moe.core.spec import EXACT, FLOATS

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
# The pages read from a mapped file count as the process's memory until it closes. So it is closed this often.
_CLOSINGS = 16


def open_file(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open  # the ops alone need only torch and Triton

    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error


def stored_names(template: str, experts: int) -> list[str]:
    return [template.format(expert) for expert in range(experts)] if "{}" in template else [template]


class Reader:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        """`paths` gives the file of each tensor to read. Only the headers are read here."""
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
        self._budget = sum(math.prod(self.shapes[n]) * self.dtypes[n].itemsize for n in paths) // _CLOSINGS
        self._mapped = 0

    def read(
        self,
        layout: Layout,
        subset: Subset,
        device: torch.device,
        dtype: torch.dtype | None,
        stored_dtype: torch.dtype | None = None,
    ) -> dict[str, Tensor]:
        """New contiguous tensors by their names in `spec`. `layout.names` holds the full stored names.

        `stored_dtype` is the model's own type, where quantised experts do not show it.
        """
        stored_dtype = stored_dtype or self.dtypes[layout.names["down"].format(0)]
        tensors: dict[str, Tensor] = {}
        paired = "gate_up" in layout.names or layout.names.keys() >= {*pairing.NAMES}
        for role, template in layout.names.items():
            count, places = layout.count(role, subset.stored), subset.places if is_per_expert(role) else [0]
            for slot, index in enumerate(places):
                alone = "{}" in template
                piece = (
                    self.piece(template.format(index))[None] if alone else self.piece(template, index, count)
                )
                for name, view in layout.views({role: piece}, 1).items():
                    if name not in tensors:
                        kind = _dtype_of(name, view.dtype, stored_dtype, dtype or stored_dtype)
                        size = len(places) * len(view), *view.shape[1:]
                        if paired and name in pairing.NAMES:
                            tensors |= pairing.empty(size, kind, device)
                        else:
                            tensors[name] = torch.empty(size, dtype=kind, device=device)
                    tensors[name].narrow(0, slot * len(view), len(view)).copy_(view)
        return tensors | subset.map_on(device)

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


def _dtype_of(name: str, own: torch.dtype, experts: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    if name in EXACT or own not in FLOATS:
        return own
    # A router, bias, norm or adapter that is stored wider than the experts was meant to be exact.
    small = name.endswith(("router", "bias", "weight", "_lora_a", "_lora_b"))
    return own if small and own == torch.float32 != experts else wanted

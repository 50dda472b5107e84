"""Runs on a framework's own FP8 tensors. The codes are never copied."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fused_moe.formats.packed import Format, pack
from fused_moe.formats.plain import Grid, Quantized
from fused_moe.options import Options, require
from fused_moe.spec import PLANE_NAMES

Blocks = Mapping[str, tuple[int, int]]  # by matrix, the rows and columns that share a scale


class BlockFp8:
    """Turns views named like `up` and `up_scales` into a call's tensors.

    Small planes that the kernel derives from the scales are kept until the scales change.
    """

    def __init__(self, blocks: Blocks, views: Mapping[str, Tensor]) -> None:
        self._blocks = blocks
        self._formats = self._pack({name: view.detach().to("meta") for name, view in views.items()})[0]
        self._key: list[object] = []
        self._scales: list[Tensor] = []  # held, so that other scales cannot get their addresses
        self._planes: dict[str, Tensor] = {}

    def add_to(self, options: Options) -> Options:
        """Both frameworks quantise the activations of such experts."""
        formats = tuple(sorted(self._formats.items()))
        return replace(options, formats=formats, quantize_activations="up" in self._blocks)

    def tensors(self, views: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scales = [views[f"{name}_scales"] for name in self._blocks]
        if torch.compiler.is_compiling() or scales[0].is_meta:
            return {**views, **self._pack(views)[1]}
        key: list[object] = [(s.data_ptr(), s.dtype, s.is_inference() or s._version) for s in scales]
        if key != self._key:
            self.refresh(views)
            self._key = key
        return {**views, **{name: views[name].view(torch.uint8) for name in self._blocks}, **self._planes}

    def refresh(self, views: Mapping[str, Tensor]) -> None:
        """Derived planes keep their addresses, which a CUDA graph may hold."""
        with torch.inference_mode(False):
            formats, planes = self._pack(views)
            require(formats == self._formats, "the type or size of a layer's FP8 matrices has changed")
            shared = {scales.untyped_storage().data_ptr() for scales in self._scales}
            for name, plane in planes.items():
                old = self._planes.get(name)
                if old is None or old.device != plane.device or old.untyped_storage().data_ptr() in shared:
                    continue
                planes[name] = old.copy_(plane)
        self._planes = {name: plane for name, plane in planes.items() if name not in self._blocks}
        self._scales, self._key = [views[f"{name}_scales"].detach() for name in self._blocks], []

    def _pack(self, views: Mapping[str, Tensor]) -> tuple[dict[str, Format], dict[str, Tensor]]:
        formats: dict[str, Format] = {}
        planes: dict[str, Tensor] = {}
        for name, block in self._blocks.items():
            codes, scales = views[name].detach(), Grid(views[f"{name}_scales"].detach(), *block)
            require(codes.dtype == torch.float8_e4m3fn, f"{name} has FP8 scales, but is {codes.dtype}")
            try:
                packed = pack(Quantized("e4m3", codes.view(torch.uint8), scales))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            formats[name] = packed.format
            planes |= {PLANE_NAMES[name][plane]: tensor for plane, tensor in packed.planes.items()}
        return formats, planes

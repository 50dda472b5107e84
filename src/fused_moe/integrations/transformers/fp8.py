"""Runs on transformers' own FP8 tensors. The codes are never copied."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checks import require
from fused_moe.core.options import Options
from fused_moe.core.roles import PLANE_NAMES, halves_of
from fused_moe.formats.packed import Format, pack
from fused_moe.formats.plain import Grid, Quantized

SCALES = "_scale_inv"  # after the name of a weight
FP8_SETTINGS = ("block_size", "activation_scheme")
Blocks = Mapping[str, tuple[int, int]]  # by matrix, the rows and columns that share a scale


class BlockFp8:
    """Turns views named like `up` and `up_scales` into a call's tensors.

    Planes that are not views of the scales are derived on every call: torch records no write to `.data`.
    """

    def __init__(self, blocks: Blocks, views: Mapping[str, Tensor]) -> None:
        self._blocks = blocks
        self._formats = self._pack({name: view.detach().to("meta") for name, view in views.items()})[0]
        self._key: list[object] = []
        self._views: dict[str, Tensor] = {}  # of the scales, which so keep their addresses

    def add_to(self, options: Options) -> Options:
        """`options` with the formats, and with quantised activations, as transformers runs such experts."""
        formats = tuple(sorted(self._formats.items()))
        return replace(options, formats=formats, quantize_activations="up" in self._blocks)

    def tensors(self, views: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`views`, with each FP8 matrix as its planes."""
        scales = [views[f"{name}_scales"] for name in self._blocks]
        if torch.compiler.is_compiling() or scales[0].is_meta:
            return {**views, **self._pack(views)[1]}
        key: list[object] = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in scales]
        if key == self._key:
            return {**views, **{name: views[name].view(torch.uint8) for name in self._blocks}, **self._views}
        with torch.inference_mode(False):
            formats, planes = self._pack(views)
        require(formats == self._formats, "the type or size of a layer's FP8 matrices has changed")
        others = {name: plane for name, plane in planes.items() if name not in self._blocks}
        in_place = {plane.data_ptr() for plane in others.values()} <= {each.data_ptr() for each in scales}
        self._key, self._views = (key, others) if in_place else ([], {})
        return {**views, **planes}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_key": [], "_views": {}}  # a copy's scales lie elsewhere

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


def is_fp8(module: nn.Module) -> bool:
    """Whether it is one of transformers' fine-grained FP8 modules."""
    kind = type(module)
    home = kind.__module__ == "transformers.integrations.finegrained_fp8"
    return home and kind.__name__ in ("FP8Experts", "FP8Linear")


def scale_blocks(module: Any, role: str) -> dict[str, tuple[int, int]]:
    """For each matrix in a role's tensor, the rows and columns that share a scale."""
    require(module.block_size, f"{role} has one FP8 scale; only scales in blocks are supported")
    fp4 = getattr(getattr(module, "down_proj", None), "dtype", None) == torch.int8
    require(not fp4, f"{role} is torch.int8, as FP4 experts are; fused_moe.from_pretrained repacks those")
    rows, cols = module.block_size
    matrices = halves_of(role)
    require(
        len(matrices) == 1 or module.intermediate_dim % rows == 0, f"a block of {rows} rows spans gate and up"
    )
    return dict.fromkeys(matrices, (rows, cols))

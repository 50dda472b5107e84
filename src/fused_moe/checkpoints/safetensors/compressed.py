"""Writes routed experts as compressed-tensors does: a Linear for each matrix of each expert."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.checkpoints.family import Family
from fused_moe.checkpoints.layouts import is_per_expert
from fused_moe.core.spec import EIGHT_BIT, FLOAT_NAMES
from fused_moe.formats import bitstream
from fused_moe.formats.packed import Format, Packed, unpack
from fused_moe.formats.plain import BITS, Grid, Quantized

_WORDS, _BYTES, _FP8, _MXFP4 = "pack-quantized", "int-quantized", "float-quantized", "mxfp4-pack-quantized"
_ALL_BUT_EXPERTS = r"re:(?!.*\.experts(\.|$)).*"
# transformers takes experts that it cannot decode for missing, and fills them with random numbers. It
# validates the status and servers do not read it, so this one stops transformers alone, and says why.
_REFUSAL = "use fused_moe.from_pretrained"


@dataclass(frozen=True)
class Compression:
    """One scheme that holds every routed matrix of a model exactly."""

    format: str
    weights: dict[str, Any]
    eight_bit: bool  # the activations are quantised too
    whole_groups: bool

    @classmethod
    def of(cls, formats: Collection[Format], eight_bit: bool) -> "Compression | None":
        """None if compressed-tensors has no such scheme."""
        eight_bit = eight_bit and all(format.code in EIGHT_BIT for format in formats)
        kinds, strategy = {_kind(format, eight_bit) for format in formats}, _strategy(formats)
        if len(kinds) != 1 or (kind := kinds.pop()) is None or strategy is None:
            return None
        format, bits, symmetric = kind
        number = "int" if format in (_WORDS, _BYTES) else "float"
        weights = {"num_bits": bits, "type": number, "symmetric": symmetric, "dynamic": False, **strategy}
        if format == _MXFP4:
            weights["scale_dtype"] = "torch.uint8"
        return cls(format, weights, eight_bit, all(each.k % each.cols == 0 for each in formats))

    def _suits_transformers(self) -> bool:
        """It decodes experts without zero points or blocks of scales."""
        strategies = ("tensor", "channel") if self.format == _FP8 else ("channel", "group")
        simple = self.weights["symmetric"] and self.weights["strategy"] in strategies and self.whole_groups
        return simple and self.format != _BYTES

    def config(self, stacks: bool) -> dict[str, Any]:
        """The `quantization_config`. transformers decodes experts only where it `stacks` them as it loads."""
        inputs = {"num_bits": 8, "type": self.weights["type"], "symmetric": True, "dynamic": True}
        if self.weights["strategy"] == "block":
            inputs |= {"strategy": "group", "group_size": self.weights["block_structure"][1]}
        group = {"targets": ["Linear"], "format": self.format, "weights": self.weights}
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed" if stacks and self._suits_transformers() else _REFUSAL,
            "config_groups": {
                "group_0": group
                | {"input_activations": {"strategy": "token"} | inputs if self.eight_bit else None}
            },
            "ignore": [_ALL_BUT_EXPERTS],
        }

    def tensors(
        self, family: Family, prefix: str, experts: Mapping[str, Tensor | Packed]
    ) -> Iterator[tuple[str, Tensor]]:
        """One layer's matrices and their biases, on the CPU. `prefix` is that of its decoder layer."""
        layout = family.disk if "{}" in family.disk.names["down"] else family.disk.unfused()
        for role, template in layout.in_layer({}).items():
            for expert in range(experts[role].shape[0] if is_per_expert(role) else 0):
                name, held = prefix + template.format(expert), experts[role][expert]
                parts = {"": held} if isinstance(held, Tensor) else self._encoded(unpack(held))
                for suffix, part in parts.items():
                    yield name + suffix, part.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _encoded(self, matrix: Quantized) -> dict[str, Tensor]:
        codes, scales, bits = matrix.codes, matrix.scales.values, BITS[matrix.code]
        if self.format == _MXFP4:
            return {"_packed": bitstream.squeeze(codes, 4), "_scale": scales.view(torch.uint8)}
        parts = {"_scale": scales.view(1) if self.weights["strategy"] == "tensor" else scales}
        if self.format != _WORDS:
            return parts | {"": codes.view(torch.float8_e4m3fn if self.format == _FP8 else torch.int8)}
        if isinstance(matrix.zeros, Grid):
            parts["_zero_point"] = _words(matrix.zeros.values.T, bits).T
        shape = torch.tensor(codes.shape, device="cpu")
        return parts | {
            "_packed": _words(codes ^ 128 if matrix.code == "int8" else codes, bits),
            "_shape": shape,
        }


def _kind(format: Format, eight_bit: bool) -> tuple[str, int, bool] | None:
    """Its name for the encoding, the bits, and whether it is symmetric."""
    extras = (format.mins, format.outer_scales, format.widths, format.order, format.sharing("scales") > 1)
    if any(extras):
        return None
    if format.code == "e2m1":
        standard = (format.scales, format.rows, format.cols) == ("float8_e8m0fnu", 1, 32)
        return (_MXFP4, 4, True) if standard else None
    if format.scales not in FLOAT_NAMES.values():
        return None
    if format.code == "e4m3":
        return _FP8, 8, True
    if format.rows != 1:
        return None
    if format.code == "int8":
        return _BYTES if eight_bit else _WORDS, 8, True
    if format.code in ("uint4", "uint8") and format.zeros:
        return _WORDS, format.bits, False
    return (_WORDS, 4, True) if (format.code, format.zero) == ("uint4", 8) else None


def _strategy(formats: Collection[Format]) -> dict[str, Any] | None:
    """Which weights share a scale."""
    blocks = {(each.rows, each.cols) for each in formats}
    if all((each.rows, each.cols, each.bits) == (1, each.k, 8) for each in formats):
        return {"strategy": "channel"}
    if len(blocks) == 1:
        ((rows, cols),) = blocks
        if rows == 1:
            return {"strategy": "group", "group_size": cols}
        return {"strategy": "block", "block_structure": [rows, cols]}
    if all(each.cols == each.k for each in formats):
        if all(each.rows == 1 for each in formats):
            return {"strategy": "channel"}
        if all(each.rows == each.n for each in formats):
            return {"strategy": "tensor"}
    return None


def _words(fields: Tensor, bits: int) -> Tensor:
    """Each row's fields in 32-bit words, low bits first."""
    padded = F.pad(fields, (0, -fields.shape[1] % (32 // bits))).contiguous()
    return bitstream.squeeze(padded, bits).flatten().view(torch.int32).view(len(fields), -1)

"""A whole model's checkpoint, as its routed experts, a layer at a time, and all its other tensors.

Experts that compressed-tensors cannot hold are stored as in a saved layer, under "<layer>.fused_moe.". The
config then names no `quant_method`, which transformers refuses. It would skip one that it does not know.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from fused_moe.checkpoints import saved
from fused_moe.checkpoints.families import identify
from fused_moe.checkpoints.family import Family
from fused_moe.checkpoints.layer import LAYER, Request, find_layer, moe_layers
from fused_moe.checkpoints.layouts import Layout, is_per_expert
from fused_moe.checkpoints.safetensors import loading
from fused_moe.checkpoints.safetensors.compressed import Compression
from fused_moe.checkpoints.safetensors.encodings import decode, first_fit
from fused_moe.checkpoints.safetensors.parts import Parts, find_parts
from fused_moe.checkpoints.safetensors.reader import Reader
from fused_moe.checkpoints.safetensors.schemes import Scheme, read_schemes
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checks import require
from fused_moe.core.roles import ROLES
from fused_moe.formats.packed import Format, Packed, stack
from fused_moe.formats.plain import Quantized

OWN = "fused_moe"  # the key in `quantization_config`, and the step in the tensors' names
_VERSION = 1


class Experts(NamedTuple):
    """One layer's routed matrices and their biases, by their names in a layer."""

    tensors: dict[str, Any]
    quantize_activations: bool = False

    @property
    def formats(self) -> dict[str, Format]:
        """Of those that are packed."""
        return {name: each.format for name, each in self.tensors.items() if isinstance(each, Packed)}


@dataclass(frozen=True)
class Lazy:
    """A tensor that is read only when it is indexed, as transformers does with a slice of a file."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


class _Layer(msgspec.Struct):
    matrices: dict[str, saved.StoredMatrix]
    quantize_activations: bool


class ModelFiles:
    """Reads a folder in transformers' format."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.family, self._settings = identify(checkpoint.config())
        config = self._settings.within("quantization_config")
        self._own = None
        if OWN in config.values:
            require(config[OWN] == _VERSION, f"{checkpoint.name} is of a later version; upgrade fused_moe")
            self._own = config.typed("layers", dict[str, _Layer])
        self._schemes = [] if OWN in config.values else read_schemes(checkpoint, self._settings)
        self.quantized = OWN in config.values or bool(self._schemes)
        self._reader: Reader | None = None

    @property
    def reader(self) -> Reader:
        """Of all its tensors. The first use fetches the weights."""
        if self._reader is None:
            files = loading.files_by_tensor(self.checkpoint)
            self._reader = Reader({name: self.checkpoint.path(file) for name, file in files.items()})
        return self._reader

    def layers(self) -> dict[int, str]:
        """The prefix of each MoE layer, by its index."""
        return prefixes(self.checkpoint.name, self.family, self.reader.shapes)

    def experts(self, layer: int, device: torch.device, dtype: torch.dtype | None) -> Experts:
        """Read those of one layer."""
        if self._own is None:
            data = loading.read(self.checkpoint, Request(layer, device, dtype, False, None))
            return Experts(routed(data.tensors), data.options.quantize_activations)
        require(str(layer) in self._own, f"{self._settings.origin} does not describe layer {layer}")
        described, count = self._own[str(layer)], self.family.shape(self._settings).experts
        reader: Any = _Within(self.reader, f"{self.layers()[layer]}{OWN}.")
        held = {key for name, matrix in described.matrices.items() for key in matrix.tensors(name)}
        for key in held:
            require(key in reader.shapes, f"{self.checkpoint.name} lacks {reader.prefix}{key}")
        tensors = {key: reader.piece(key).to(device, dtype, copy=True) for key in reader.shapes.keys() - held}
        for name, matrix in described.matrices.items():
            tensors[name] = stack(
                saved.read_pieces(reader, name, matrix, range(count), device), count, device, matrix.sharing
            )
        return Experts(tensors, described.quantize_activations)

    def others(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Lazy]:
        """The tensors outside the routed experts. Those of `shapes` that are quantised come as floats."""
        layouts = self.family.layouts
        names = [each.in_layer({}) for each in (*layouts, *(layout.unfused() for layout in layouts))]
        templates = [name for each in names for role, name in each.items() if is_per_expert(role)]
        stems = [re.escape(name.partition("{}")[0].removesuffix("weight")) for name in templates]
        # A selection bias may lie beside the numbered experts.
        stems = [stem + r"\d" * ("{}" in name) for stem, name in zip(stems, templates, strict=True)]
        routed_name = re.compile("|".join([rf"{OWN}\.", *stems]))
        found = {
            name: Lazy(partial(self.reader.piece, name))
            for name in self.reader.shapes
            if not ((match := LAYER.match(name)) and routed_name.match(name, match.end()))
        }
        if not self._schemes:
            return found
        decoded, reserved = {}, {name for name, shape in shapes.items() if len(shape) < 2}
        for name in (name for name, shape in shapes.items() if len(shape) == 2):
            if (parts := find_parts(name, found, reserved)) != {"codes": name}:
                decoded[name] = Lazy(partial(self._dequantized, parts, *shapes[name]))
                for part in parts.values():
                    found.pop(part, None)
        # Codes that found no scales are left out, or transformers would take them for the weights.
        codes = (torch.float8_e4m3fn, torch.int8, torch.uint8)
        return {name: each for name, each in found.items() if self.reader.dtypes[name] not in codes} | decoded

    def _dequantized(self, names: Mapping[str, str], n: int, k: int) -> Tensor:
        def read(scheme: Scheme) -> Quantized:
            return decode(Parts(self.reader, names, n, k, torch.device("cpu")), scheme)

        _, matrix = first_fit(reversed(self._schemes), read)  # the experts' own is the least likely
        return matrix.dequantize()


class _Within:
    """A reader's tensors under one prefix."""

    def __init__(self, reader: Reader, prefix: str) -> None:
        self._reader, self.prefix = reader, prefix
        self.shapes = {
            name[len(prefix) :]: size for name, size in reader.shapes.items() if name.startswith(prefix)
        }

    def piece(self, name: str, *part: int) -> Tensor:
        return self._reader.piece(self.prefix + name, *part)


class ExpertWriter:
    """Turns experts into a checkpoint's tensors, a layer at a time, and then gives their config."""

    def __init__(self, family: Family, layers: Collection[Experts]) -> None:
        """`layers` need only show the formats that will be written."""
        self._family = family
        self._layers: dict[str, _Layer] = {}
        matrices = [
            each for layer in layers for name, each in layer.tensors.items() if ROLES[name].quantizable
        ]
        eight_bit = {layer.quantize_activations for layer in layers}
        self._compression = None
        if len(eight_bit) == 1 and all(isinstance(each, Packed) for each in matrices):
            self._compression = Compression.of({each.format for each in matrices}, eight_bit.pop())

    def tensors(self, layer: int, prefix: str, experts: Experts) -> Iterator[tuple[str, Tensor]]:
        """One layer's, under their names in the checkpoint."""
        if self._compression is not None:
            yield from self._compression.tensors(self._family, prefix, experts.tensors)
            return
        floats = {name: each for name, each in experts.tensors.items() if name not in experts.formats}
        stored = {
            name: each.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, each in floats.items()
        }
        matrices = {name: saved.store_matrix(name, experts.tensors[name], stored) for name in experts.formats}
        self._layers[str(layer)] = _Layer(matrices, experts.quantize_activations)
        yield from ((f"{prefix}{OWN}.{name}", tensor) for name, tensor in stored.items())

    def config(self, float_names: Collection[str]) -> dict[str, Any]:
        """The `quantization_config` of config.json, given the names in a float checkpoint of the model."""
        if self._compression is not None:
            template = self._family.disk.in_layer({})["down"]
            stacks = "{}" in template and any(name.endswith(template.format(0)) for name in float_names)
            return self._compression.config(stacks)
        return unreadable() | {"layers": msgspec.to_builtins(self._layers)}


def unreadable() -> dict[str, Any]:
    """A `quantization_config` that other libraries refuse."""
    return {OWN: _VERSION, "open_with": "fused_moe.from_pretrained"}


def routed(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a layer's tensors that have a part for each routed expert."""
    return {name: each for name, each in tensors.items() if is_per_expert(name)}


def spelled(family: Family, prefix: str, names: Collection[str]) -> Family:
    """With the spelling that a layer's tensors have among `names` as its `disk`."""

    def found(layout: Layout) -> int:
        return sum(prefix + name in names for name in layout.in_layer({}).values())

    return replace(family, disk=max(family.layouts, key=found))


def prefixes(source: str, family: Family, names: Collection[str]) -> dict[int, str]:
    """The prefix of each MoE layer among these tensors' names, by its index."""
    marks = [layout.in_layer({})["router"] for layout in family.layouts]
    routers = [name for name in names if any(mark.removesuffix("weight") in name for mark in marks)]
    return {index: find_layer(source, routers, marks, index) for index in sorted(moe_layers(routers, marks))}

"""A host's expert parameters as a call's tensors, with no second copy.

Floats and most 8-bit codes are used as they were loaded. Other formats are decoded an expert at a time and
written back, in the kernel's order, over that expert's own bytes. So each parameter keeps its shape and its
address, and a host can still reload it, offload it or move an expert to another rank. Only a small plane that
has no room there, such as the gains, becomes a new parameter.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.safetensors.encodings import decode
from fused_moe.checkpoints.safetensors.parts import Parts, find_parts
from fused_moe.checks import require
from fused_moe.core.options import Options
from fused_moe.core.roles import PLANE_NAMES
from fused_moe.formats.packed import Format, format_of, pack, planes_of
from fused_moe.formats.plain import Quantized
from fused_moe.integrations.serving.storage import Storage

# The parts whose bytes a plane may take over.
_ROOM = {
    "codes": ("codes",),
    "scales": ("scales",),
    "zeros": ("zeros",),
    "outer_scales": ("multiplier", "divisor"),
}
_DECODED = frozenset(("groups", *(part for parts in _ROOM.values() for part in parts)))


@dataclass(frozen=True)
class Slice:
    """One rank's part of each expert. The parameters may be padded beyond it, for a host's own kernels."""

    hidden: int
    width: int
    gated: bool = True
    interleaved: bool = False  # gate has the even rows of w13, not its first half

    @property
    def stacks(self) -> dict[str, tuple[str, ...]]:
        """The matrices that each of the host's names holds."""
        return {"w13": ("gate", "up") if self.gated else ("up",), "w2": ("down",)}

    def size(self, stack: str) -> tuple[int, int]:
        """Of each matrix in a stack."""
        return (self.width, self.hidden) if stack == "w13" else (self.hidden, self.width)

    def split(self, stack: str, tensor: Tensor, dim: int) -> dict[str, Tensor]:
        """Views by their matrices' names, where `dim` runs along the stack's rows. Padding is included."""
        names = self.stacks[stack]
        if len(names) == 1:
            return {names[0]: tensor}
        halves = tensor.unflatten(dim, (-1, 2)).unbind(dim + 1) if self.interleaved else tensor.chunk(2, dim)
        return dict(zip(names, halves, strict=True))


@dataclass(frozen=True)
class _Place:
    """Where a plane of one stack lies."""

    parameter: str
    size: tuple[int, ...]  # for one expert: matrices, rows, columns
    dtype: torch.dtype

    def view(self, layer: nn.Module) -> Tensor:
        stored = getattr(layer, self.parameter).data
        each = stored.view(len(stored), -1).view(self.dtype)
        return each[:, : math.prod(self.size)].unflatten(1, self.size)


class HostWeights:
    """Reads the parameters of one layer. It holds none of them, since a host may replace any."""

    def __init__(self, layer: nn.Module, storage: Storage, part: Slice) -> None:
        """Raises a ValueError if they are not what `storage` says, or have no room for the kernel's order."""
        self.storage, self.slice = storage, part
        present = {name.replace("_", ".", 1) for name, _ in layer.named_parameters(recurse=False)}
        found = {stack: find_parts(f"{stack}.weight", present, ()) for stack in part.stacks}
        self._parts = {
            stack: {kind: name.replace(".", "_") for kind, name in names.items()}
            for stack, names in found.items()
        }
        self._formats: dict[str, Format] = {}
        self._places: dict[tuple[str, str], _Place] = {}
        if storage.scheme is None:
            require(all(len(names) == 1 for names in found.values()), "its float experts have scales")
            return
        require(
            not part.interleaved or storage.scheme.encoding == "mxfp4", "its codes interleave gate and up"
        )
        for stack in part.stacks:
            formats = {name: format_of(matrix) for name, matrix in self._decode(layer, stack, 0).items()}
            self._formats |= formats
            self._places |= dict(self._find_room(layer, stack, formats[part.stacks[stack][0]]))

    @property
    def parameters(self) -> set[str]:
        """The names of the layer's parameters that are accounted for, apart from biases."""
        loaded = {name for names in self._parts.values() for name in names.values()}
        return loaded | {place.parameter for place in self._places.values()}

    def codes(self, layer: nn.Module, stack: str) -> Any:
        """The largest parameter of a stack."""
        return getattr(layer, self._parts[stack]["codes"])

    def sources(self, layer: nn.Module) -> list[Any]:
        """The parameters that `repack` decodes."""
        return [getattr(layer, name) for stack in self._parts for name in self._decoded(stack).values()]

    def example_tokens(self, layer: nn.Module, tokens: int, dtype: torch.dtype, padded: int = 0) -> Tensor:
        """An uninitialised x, perhaps cut from rows that are `padded` wide."""
        hidden, device = self.slice.hidden, self.codes(layer, "w2").device
        return torch.empty(tokens, padded or hidden, dtype=dtype, device=device)[:, :hidden]

    def add_to(self, options: Options) -> Options:
        """`options` with the matrices' formats."""
        eight_bit = self.storage.scheme is not None and self.storage.scheme.quantizes_activations
        return replace(options, formats=tuple(sorted(self._formats.items())), quantize_activations=eight_bit)

    def repack(self, layer: nn.Module) -> bool:
        """Call this once after each load. Returns whether the parameters now differ from what was loaded."""
        for place in self._places.values():
            if not hasattr(layer, place.parameter):
                codes = self.codes(layer, "w2")
                plane = torch.empty(len(codes), *place.size, dtype=place.dtype, device=codes.device)
                layer.register_parameter(place.parameter, nn.Parameter(plane, requires_grad=False))
        return any([self._repack(layer, stack) for stack in self.slice.stacks if self._places])

    def tensors(self, layer: nn.Module, biases: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        """Views, by their names in a call. `biases` gives those of "w13" and "w2"."""
        views: dict[str, Tensor] = {}
        for stack in self.slice.stacks:
            n, k = self.slice.size(stack)
            if not self._places:
                halves = self.slice.split(stack, self.codes(layer, stack).data, 1)
                views |= {name: half[:, :n, :k] for name, half in halves.items()}
            if (bias := biases.get(stack)) is not None:
                halves = self.slice.split(stack, bias.data, 1)
                views |= {f"{name}_bias": half[:, :n] for name, half in halves.items()}
        for (stack, plane), place in self._places.items():
            planes = zip(self.slice.stacks[stack], place.view(layer).unbind(1), strict=True)
            views |= {PLANE_NAMES[name][plane]: half for name, half in planes}
        return views

    def _find_room(
        self, layer: nn.Module, stack: str, format: Format
    ) -> Iterator[tuple[tuple[str, str], _Place]]:
        for plane, (size, dtype) in planes_of(format, (len(self.slice.stacks[stack]),)).items():
            room = f"{stack}_{plane}_plane"
            for name in map(self._parts[stack].get, _ROOM.get(plane, ())):
                each = getattr(layer, name).data[0].nbytes if name else 0
                if name and each >= math.prod(size) * dtype.itemsize and each % dtype.itemsize == 0:
                    room = name
            grows = plane == "codes" and room != self._parts[stack]["codes"]
            require(
                not grows, f"its {format.n}x{format.k} matrices are not whole 16x64 tiles, so they would grow"
            )
            yield (stack, plane), _Place(room, size, dtype)

    def _repack(self, layer: nn.Module, stack: str) -> bool:
        targets = {
            plane: place.view(layer) for (owner, plane), place in self._places.items() if owner == stack
        }
        for expert in range(len(targets["codes"])):
            packed = [pack(matrix).planes for matrix in self._decode(layer, stack, expert).values()]
            pairs = [(target[expert], [each[plane] for each in packed]) for plane, target in targets.items()]
            if all(all(map(_is_same_view, target, planes)) for target, planes in pairs):
                return False  # the order is the kernel's already, in every expert as in this one
            # All are copied before any is written, as they may be views of the bytes that they replace.
            for target, planes in [(target, torch.stack(planes)) for target, planes in pairs]:
                target.copy_(planes)
        return True

    def _decode(self, layer: nn.Module, stack: str, expert: int) -> dict[str, Quantized]:
        """The matrices of one expert, from the bytes as they were loaded."""
        scheme, transposed = self.storage.scheme, self.storage.transposed
        assert scheme is not None
        names = self._decoded(stack)
        stored = {name: getattr(layer, name).data[expert] for name in names.values()}
        halves = {
            name: self.slice.split(stack, tensor, int(transposed and tensor.ndim == 2))
            for name, tensor in stored.items()
        }
        n, k = (self._rows(layer, each) for each in (stack, "w2" if stack == "w13" else "w13"))
        require(self.slice.width <= (n if stack == "w13" else k), "its slices cut through blocks of scales")
        matrices = {}
        for matrix in self.slice.stacks[stack]:
            reader: Any = _Loaded({name: halves[name][matrix] for name in stored})
            parts = Parts(reader, names, n, k, stored[names["codes"]].device, transposed=transposed)
            matrices[matrix] = _crop(decode(parts, scheme), *self.slice.size(stack))
        return matrices

    def _decoded(self, stack: str) -> dict[str, str]:
        kinds = _DECODED.difference(self.storage.unread)
        return {kind: name for kind, name in self._parts[stack].items() if kind in kinds}

    def _rows(self, layer: nn.Module, stack: str) -> int:
        """Of each matrix in a stack, with the padding. Those of one stack are the columns of the other."""
        require("scales" in self._parts[stack], f"its {stack} has no scales")
        part, dim = ("scales", 2) if self.storage.transposed else ("codes", 1)  # the other may be packed
        return int(getattr(layer, self._parts[stack][part]).shape[dim]) // len(self.slice.stacks[stack])


class _Loaded:
    """Gives the decoders tensors that are in memory, as a `Reader` gives them those in a file."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}

    def piece(self, name: str, *_: int) -> Tensor:
        return self._tensors[name]


def _crop(matrix: Quantized, n: int, k: int) -> Quantized:
    grids: dict[str, Any] = {
        name: replace(grid, values=grid.values[: -(-n // grid.rows), : -(-k // grid.cols)])
        for name, grid in matrix.grids.items()
    }
    return replace(matrix, codes=matrix.codes[:n, :k], **grids)


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.is_contiguous() and other.is_contiguous()

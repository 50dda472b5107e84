"""A random layer's weights, as floats or quantised, and its result in float64."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.factors import Factors
from fused_moe.core.options import Options
from fused_moe.core.roles import ROUTED, SHARED, Bank
from fused_moe.core.shapes import plain_matrices
from fused_moe.core.spec import Shape
from fused_moe.formats.packed import Packed, pack, unpack
from fused_moe.formats.plain import Grid, Quantized
from fused_moe.formats.rounding import FORMATS, TYPICAL, outline
from fused_moe.nn.moe import MoE

_CHUNK = 1 << 25  # weights to convert at once: expert by expert, a GPU would mostly wait for the host


@dataclass(frozen=True)
class Weights:
    """What every contender builds its layer from."""

    router: Tensor  # [E, H]
    matrices: dict[str, Tensor | Packed]  # named as in a layer; float gate and up are halves of one tensor
    quantize_activations: bool = False

    def layer(self, top_k: int) -> MoE:
        """This package's layer, which shares them."""
        options = Options(top_k, quantize_activations=self.quantize_activations)
        return MoE.from_tensors(options, {"router": self.router, **self.matrices})

    def exact(self, x: Tensor, top_k: int, adapter: Mapping[str, Factors] | None = None) -> Tensor:
        """The layer in float64. Beyond dequantising, it shares no code with the backends that it judges."""

        def matrix(name: str, index: int | None) -> Tensor:
            whole = self.matrices[name]
            wide = _wide(whole if index is None else whole[index])
            if not adapter:
                return wide
            a, b = (_wide(each if index is None else each[index]) for each in adapter[name][:2])
            return wide + adapter[name].scale * b @ a

        def expert(rows: Tensor, bank: Bank, index: int | None) -> Tensor:
            gate, up, down = (matrix(name, index) for name in bank.matrices)
            return F.linear(F.silu(F.linear(rows, gate)) * F.linear(rows, up), down)

        x = x.double()
        logits, ids = F.linear(x, self.router.double()).topk(top_k)
        shares, y = logits.softmax(1), torch.zeros_like(x)
        if SHARED.up in self.matrices:
            y += expert(x, SHARED, None)
        for index in ids.unique().tolist():
            rows, choices = torch.where(ids == index)
            y[rows] += shares[rows, choices, None] * expert(x[rows], ROUTED, index)
        return y


def _wide(matrix: Tensor | Packed) -> Tensor:
    return (matrix if isinstance(matrix, Tensor) else unpack(matrix).dequantize()).double()


def weight_bytes(shape: Shape, experts: float) -> float:
    """What a call must read if it chooses this many distinct experts."""
    router = shape.experts * shape.hidden * getattr(torch, shape.dtype).itemsize
    return router + experts * _expert_bytes(shape, shape.width) + _expert_bytes(shape, shape.shared_width)


@functools.cache
def _expert_bytes(shape: Shape, width: int) -> int:
    dtype = getattr(torch, shape.dtype)
    if not shape.format or not width:
        return 3 * width * shape.hidden * dtype.itemsize
    sizes = ((width, shape.hidden), (width, shape.hidden), (shape.hidden, width))
    return sum(outline(size, TYPICAL[shape.code], dtype).nbytes for size in sizes)


def chunks(size: torch.Size) -> list[slice]:
    """Runs of the experts of matrices [E, N, K]."""
    step = math.ceil(_CHUNK / size[1:].numel())
    return [slice(start, min(start + step, size[0])) for start in range(0, size[0], step)]


def random_weights(shape: Shape, generator: torch.Generator) -> Weights:
    """The plain layer of `shape`, on the generator's device."""

    def floats(*size: int) -> Tensor:
        empty = torch.empty(size, dtype=getattr(torch, shape.dtype), device=generator.device)
        return empty.normal_(std=size[-1] ** -0.5, generator=generator)

    def quantized(*size: int) -> Packed:
        """The floats of a whole matrix are never held: many workers may be doing this at once."""
        if len(size) == 2:
            return pack(_rounded(floats(*size), shape.code))
        parts = [
            pack(_rounded(floats(run.stop - run.start, *size[1:]), shape.code))
            for run in chunks(torch.Size(size))
        ]
        planes = {name: torch.cat([part.planes[name] for part in parts]) for name in parts[0].planes}
        return Packed(parts[0].format, planes)

    router = floats(shape.experts, shape.hidden)
    if shape.experts <= shape.hidden:  # orthonormal rows let a workload set each logit on its own
        router.copy_(torch.linalg.qr(router.T.float().cpu()).Q.T)
    return Weights(router, plain_matrices(shape, floats, quantized), shape.quantizes_activations)


def _rounded(floats: Tensor, code: str) -> Quantized:
    matrices = FORMATS[TYPICAL[code]](floats, False)
    if code == "uint4" and isinstance(zeros := matrices.zeros, Grid):
        # This package still reads each zero point, and Marlin's symmetric kernel can run the same weights.
        return replace(matrices, zeros=replace(zeros, values=torch.full_like(zeros.values, 8)))
    return matrices

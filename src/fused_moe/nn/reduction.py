"""`reduce_rank`: each expert matrix becomes the two factors of its truncated SVD."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fused_moe.checks import require, require_count
from fused_moe.core.factors import Factors
from fused_moe.core.roles import FACTORS, RANKS, ROUTED
from fused_moe.core.spec import EIGHT_BIT
from fused_moe.formats.packed import Packed, unpack
from fused_moe.nn.lora import aligned
from fused_moe.nn.moe import MoE
from fused_moe.nn.quantization import copy_of_the_rest


@dataclass(frozen=True)
class Reduction:
    """What `reduce_rank` cost and saved."""

    errors: dict[str, float]  # of each reduced matrix over all its experts, relative to its Frobenius norm
    bytes_before: int  # of the layer
    bytes_after: int

    @property
    def bytes_saved(self) -> int:
        """Before less after."""
        return self.bytes_before - self.bytes_after

    def __str__(self) -> str:
        errors = ", ".join(f"{name} {error:.3f}" for name, error in self.errors.items())
        saved, before = self.bytes_saved, self.bytes_before
        return f"saves {saved:,} of {before:,} bytes ({saved / before:.0%}); relative errors: {errors}"


@torch.no_grad()
def reduce_rank(layer: MoE, rank: int) -> tuple[MoE, Reduction]:
    """A copy of `layer` whose expert matrices have this rank, and what that cost and saved.

    A matrix whose factors would be no smaller than it stays as it is.
    """
    require(isinstance(layer, MoE), f"reduce_rank takes a fused_moe.MoE; got {type(layer).__name__}")
    require_count("rank", rank)
    require(not layer.spec.ranks, "this layer has adapters or is reduced already; reduce the plain layer")
    matrices, dtype = layer.matrices, layer.dtype

    def saves(name: str) -> bool:
        *lead, rows, columns = matrices[name].shape
        return math.prod(lead) * aligned(rank) * (rows + columns) * dtype.itemsize < matrices[name].nbytes

    # Gate and up go together.
    chosen = [
        name for name in matrices if all(saves(each) for each in matrices if RANKS[each] == RANKS[name])
    ]
    require(chosen, f"rank {rank} saves no bytes in any matrix of this layer; choose a lower one")
    tensors: dict[str, Tensor | Packed] = {**copy_of_the_rest(layer)}
    errors = {}
    for name, matrix in matrices.items():
        if name in chosen:
            a, b, errors[name] = _factorize(name, matrix, rank, dtype)
            tensors[name] = b.new_empty(*b.shape[:-1], 0)
            parts = a.unsqueeze(-3), b.unsqueeze(-3), a.new_ones(1, dtype=torch.float32)
            tensors |= dict(zip(FACTORS[name], parts, strict=True))
        elif isinstance(matrix, Packed):
            tensors[name] = Packed(
                matrix.format, {key: plane.clone() for key, plane in matrix.planes.items()}
            )
        else:
            tensors[name] = matrix.clone()
    kept = [
        format.code
        for name, format in layer.options.formats
        if name not in chosen and name in ROUTED.matrices
    ]
    eight_bit = layer.options.quantize_activations and any(code in EIGHT_BIT for code in kept)
    options = replace(layer.options, formats=(), quantize_activations=eight_bit)
    reduced = MoE.from_tensors(options, tensors, dtype, layer.origin)
    return reduced, Reduction(errors, layer.nbytes, reduced.nbytes)


def _factorize(
    name: str, matrices: Tensor | Packed, rank: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, float]:
    """A and B, and the error that is left once they are rounded."""
    *lead, _, _ = matrices.shape
    pairs, lost, total = [], 0.0, 0.0
    for expert in range(math.prod(lead)):
        one = matrices[expert] if lead else matrices
        matrix = (unpack(one).dequantize() if isinstance(one, Packed) else one).float()
        require(matrix.isfinite().all(), f"{name} holds NaN or infinity, so it has no SVD")
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        roots = values[:rank].sqrt()  # shared between the factors, for fp16's range
        a, b, _ = Factors(
            (roots[:, None] * right[:rank]).to(dtype), (left[:, :rank] * roots).to(dtype), 1
        ).padded(aligned(rank))
        lost += (b.float() @ a.float() - matrix).square().sum().item()
        total += matrix.square().sum().item()
        pairs.append((a, b))
    a, b = (torch.stack(each).view(*lead, *each[0].shape) for each in zip(*pairs, strict=True))
    return a, b, math.sqrt(lost / total) if total else 0.0

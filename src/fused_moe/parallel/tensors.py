"""`TensorParallel`: each rank keeps a slice of every expert's width, and the ranks add their results."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_moe.checks import require
from fused_moe.core.call import Call, example_inputs, inputs_of
from fused_moe.core.roles import PARAMETERS, PLANE_NAMES, ROLES
from fused_moe.formats.packed import Format, Packed, pack, planes_of, stack, unpack
from fused_moe.formats.plain import Grid, Quantized
from fused_moe.nn.moe import MoE
from fused_moe.parallel import exchange, shards
from fused_moe.parallel.exchange import Group
from fused_moe.parallel.partitions import Partition
from fused_moe.parallel.placement import even_slots
from fused_moe.parallel.state import Split
from fused_moe.reference.routing import is_padding

# The tensors that have the experts' width or the shared expert's: which one, and as which dimension.
_SLICED = {name: sliced for name in PARAMETERS if (sliced := ROLES[name].sliced)}
_ALIGNMENT = 16  # columns, so that the rows of a slice of `down` still load asynchronously


class TensorParallel(shards.Shard):
    """An `MoE` whose experts are cut along their width. All ranks bring one x, and get one y.

    It copies this rank's slice of `layer` and keeps no reference to the rest. Every rank of the group
    must build it, call it and run its backward pass together.
    """

    local: MoE  # the router and what else every rank has, with this rank's slices

    def __init__(self, layer: MoE, group: Group = None) -> None:
        super().__init__()

        def prepare() -> shards.Facts:
            shards.require_known(layer, self)
            facts = self._hold(_slice(layer, dist.get_rank(group), dist.get_world_size(group)), group)
            self._whole_formats = dict(layer.options.formats)
            held = layer.tensors.get("expert_map")
            return shards.facts_of(layer) | facts | {"expert_map": None if held is None else held.tolist()}

        self._show(shards.agree(group, prepare))

    def _split(self, name: str, ranks: Sequence[shards.Held]) -> Split | None:
        matrix = shards.matrix_name(name)
        if matrix not in _SLICED:
            return None
        dim = _SLICED[matrix][1]
        if matrix in ranks[0].formats:
            whole = self._whole_format(matrix, ranks)
            if not all(map(_is_row_major, (whole, *(held.formats[matrix] for held in ranks)))):
                return self._end_to_end(name, ranks)
            sizes = planes_of(whole, ())
            if any(
                PLANE_NAMES[matrix][plane] == name and size[dim] == 1 for plane, (size, _) in sizes.items()
            ):
                return None  # one block spans the width
        lengths = [held.shapes[name][dim] for held in ranks]
        return Split(Partition.of_slices(self.group, dim % len(ranks[0].shapes[name]), lengths))

    def _whole_format(self, matrix: str, ranks: Sequence[shards.Held]) -> Format:
        return self._whole_formats[matrix]

    def _plan(self) -> None:
        options = self.local.options
        cause = "an all-reduce adds in an order that depends on its size"
        require(not options.batch_invariant, f"TensorParallel cannot be batch_invariant: {cause}")
        elsewhere = options.identity_experts > 0 and self.rank > 0
        self._options = replace(options, residual=None, identities_elsewhere=elsewhere)

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        valid: Tensor | None = None,
        protect: Tensor | None = None,
        outputs: Sequence[str] = (),
    ) -> Any:
        """As `MoE.forward`: one launch and one all-reduce."""
        shards.check_outputs(outputs)
        inputs = inputs_of(x, logits=logits, ids=ids, weights=weights, valid=valid, protect=protect)
        partial, *others = self._run_routed(self._options, self._tensors(inputs), ("y", *outputs))
        (y,) = exchange.linear(self._add, tuple, partial)
        if (residual := self.local.options.residual) is not None:
            y = torch.add(x.contiguous(), y, alpha=residual).to(y.dtype)
            if valid is not None:
                y = y.masked_fill(is_padding(x, valid), 0)
        if not outputs:
            return y
        return y, *exchange.in_backward(self._count_once, dict(zip(outputs, others, strict=True))).values()

    def example_calls(self, tokens: int) -> list[Call]:
        """What `warmup` compiles."""
        inputs = example_inputs(self.local.options, self.local.tensors, tokens, self.local.dtype)
        return [Call(self._options, self._tensors(inputs))]

    def _tensors(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of a call, wired so that what every rank has whole gets the whole gradient."""
        self._refresh()
        tensors = inputs | self.local.tensors
        if torch.is_grad_enabled():
            whole = {name: tensor for name, tensor in tensors.items() if name not in _SLICED}
            tensors |= exchange.sum_gradients(whole, self.group)
        bias = tensors.pop("down_bias", None) if self.rank else None
        if bias is not None and bias.requires_grad and torch.is_grad_enabled():
            tensors["down_bias"] = bias * 0  # rank 0 adds it, but every rank's backward pass must reach it
        return tensors

    def _add(self, partial: Sequence[Tensor]) -> Sequence[Tensor]:
        total = partial[0].clone() if partial[0].requires_grad else partial[0]
        dist.all_reduce(total, group=self.group)
        return [total]

    def _count_once(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Every rank has these results whole, and their gradients are summed over the ranks later."""
        return [torch.zeros_like(gradient) for gradient in gradients] if self.rank else gradients

    def extra_repr(self) -> str:
        return f"rank={self.rank}"


def _is_row_major(format: Format) -> bool:
    """Whether slicing a matrix of this format is the same as slicing its planes."""
    grids = format.layouts().values()
    return (
        format.code_bits == 8
        and not (format.has_gains or format.order)
        and not any(grid.groups for grid in grids)
    )


def _slice(layer: MoE, rank: int, ranks: int) -> MoE:
    axes = sorted({_SLICED[name][0] for name in layer.matrices})
    spans = {axis: _span(layer, axis, rank, ranks) for axis in axes}

    def cut(name: str, whole: Tensor | Packed) -> Tensor | Packed:
        if name not in _SLICED:
            return whole
        axis, dim = _SLICED[name]
        if isinstance(whole, Tensor):
            return whole.narrow(dim, *spans[axis])
        if len(whole.shape) == 2:
            return pack(_narrow(unpack(whole), dim, *spans[axis]))
        count, format = whole.shape[0], whole.format
        pieces = (_narrow(unpack(whole[expert]), dim, *spans[axis]) for expert in range(count))
        return stack(pieces, count, whole.planes["codes"].device, (format.experts, format.outer_experts))

    return shards.rebuild(layer, cut)


def _span(layer: MoE, axis: str, rank: int, ranks: int) -> tuple[int, int]:
    """The start and length of a rank's slice. It cuts no block of scales that is narrower than the whole."""
    matrices = {name: matrix for name, matrix in layer.matrices.items() if _SLICED[name][0] == axis}
    blocks = {}
    for name, matrix in matrices.items():
        dim = _SLICED[name][1]
        width = matrix.shape[dim]
        scattered = isinstance(matrix, Packed) and matrix.format.order and dim == -1 and ranks > 1
        require(not scattered, f"cannot slice {name}, whose columns are reordered; use ExpertParallel")
        grids = matrix.format.layouts().values() if isinstance(matrix, Packed) else ()
        blocks[name] = math.lcm(*(size for grid in grids if (size := (grid.rows, grid.cols)[dim]) < width))
    unit, coarsest = math.lcm(*blocks.values()), max(blocks, key=blocks.__getitem__)
    cause = f", and the blocks of its scales let it be cut only every {unit}" * (unit > 1)
    require(
        width > unit * (ranks - 1), f"cannot slice {coarsest} for {ranks} ranks: its width is {width}{cause}"
    )
    if width >= math.lcm(unit, _ALIGNMENT) * ranks:
        unit = math.lcm(unit, _ALIGNMENT)
    counts = even_slots(-(-width // unit), ranks)
    start = unit * sum(counts[:rank])
    return start, min(unit * counts[rank], width - start)


def _narrow(matrix: Quantized, dim: int, start: int, length: int) -> Quantized:
    def cut(grid: Grid) -> Grid:
        if grid.values.shape[dim] == 1:
            return grid
        block = (grid.rows, grid.cols)[dim]
        return replace(grid, values=grid.values.narrow(dim, start // block, -(-length // block)))

    grids: dict[str, Any] = {name: cut(grid) for name, grid in matrix.grids.items()}
    return replace(matrix, codes=matrix.codes.narrow(dim, start, length), **grids)

"""Rounds a matrix a column at a time, and lets the later columns make up for the errors, as GPTQ does.

With the inputs' second moments H = L D L', a column's error times its row of L goes into the columns before
it. What remains of the output's error is then each column's rounding error, weighted by D alone.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fused_moe.formats.plain import Grid, Quantized
from fused_moe.formats.rounding import FORMATS, TYPICAL

_BLOCK = 32  # columns whose errors move on in one matrix product


def rounded(matrix: Tensor, width: int, search: bool = True) -> Quantized:
    """To the nearest unsigned codes of so many bits."""
    return FORMATS[TYPICAL[f"uint{width}"]](matrix, search)


def compensated(matrices: Sequence[Tensor], widths: Sequence[int], moments: Tensor) -> list[Quantized]:
    """As `rounded`, for matrices [N, K] whose common inputs have these positive definite moments [K, K].

    The scales stay those of plain rounding, so the columns with the largest inputs can go first, and yet no
    column order has to be stored.
    """
    plain = [rounded(matrix, width) for matrix, width in zip(matrices, widths, strict=True)]
    order, sizes = moments.diagonal().argsort(stable=True), [len(matrix) for matrix in matrices]
    lower = torch.linalg.cholesky(moments[order][:, order])
    lower /= lower.diagonal().clone()

    def columns(grids: Sequence[Grid | int]) -> tuple[Tensor, ...]:
        return (
            torch.cat([grid.values for grid in grids if isinstance(grid, Grid)])
            .T.float()
            .contiguous()
            .unbind()
        )

    scales, zeros = columns([each.scales for each in plain]), columns([each.zeros for each in plain])
    tops = torch.cat([moments.new_full((n,), (1 << bits) - 1) for n, bits in zip(sizes, widths, strict=True)])
    lows, highs = [-each for each in zeros], [tops - each for each in zeros]
    groups = (order // plain[0].scales.cols).tolist()
    # Each row holds a column's weights, until it is rounded.
    errors = torch.cat(list(matrices)).T[order].float().contiguous()
    targets = errors.clone()  # and then its codes, less their zero points
    for end in range(len(order), 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        targets[start:end].addmm_(lower[end:, start:end].T, errors[end:])
        for column in reversed(range(start, end)):
            group, later = groups[column], slice(column + 1, end)
            target = targets[column].addmv_(errors[later].T, lower[later, column])
            target.div_(scales[group]).round_().clamp_(lows[group], highs[group])
            errors[column].addcmul_(target, scales[group], value=-1)
    codes = targets.add_(torch.stack(zeros)[groups]).to(torch.uint8)[order.argsort()].T.split(sizes)
    return [replace(each, codes=own.contiguous()) for each, own in zip(plain, codes, strict=True)]

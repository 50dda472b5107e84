"""One layer's counts and sample on its device, and their sum over layers and ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_moe.checks import require
from fused_moe.nn.layer import is_capturing
from fused_moe.parallel.recording import Recording, count_pairs, thin

# A CUDA graph writes to the addresses that it captured, however long it outlives the recorder.
_CAPTURED: set["Tally"] = set()


class Tally:
    """The last row of each table takes what must not count, so that no size depends on the data."""

    def __init__(self, experts: int, top_k: int, sample: int, device: torch.device) -> None:
        self.experts, self.top_k, self.sample, self.device = experts, top_k, sample, device
        with torch.inference_mode(False), torch.device(device):
            self.tokens = torch.zeros((), dtype=torch.int64)
            self.counts = torch.zeros(experts + 1, dtype=torch.int64)
            self.together = torch.zeros(experts + 1, experts + 1, dtype=torch.int64)
            self.arrivals = torch.zeros_like(self.together)  # from the layer before
            self.routes = torch.zeros(sample + 1, top_k, dtype=torch.int16)
            self.numbers = torch.zeros(sample + 1, dtype=torch.int64)  # of the sampled tokens, from 1

    def reset(self) -> None:
        """In place, since a CUDA graph may hold the addresses."""
        for tensor in (self.tokens, self.counts, self.together, self.arrivals, self.numbers):
            tensor.zero_()

    def add(self, ids: Tensor, before: Tensor | None) -> None:
        """Count ids [T, k], where `experts` is a masked choice. `before` has the previous layer's."""
        if is_capturing(ids):
            _CAPTURED.add(self)
        self.counts.index_add_(0, ids.flatten(), ids.new_ones(()).expand(ids.numel()))
        count_pairs(self.together, ids, ids)
        if before is not None:
            count_pairs(self.arrivals, before.to(self.device), ids)
        # Reservoir sampling. A token's number alone draws its row, so all layers keep the same tokens.
        real = (ids < self.experts).any(1)
        numbers = self.tokens + real.cumsum(0)
        rows = torch.where(numbers <= self.sample, numbers - 1, _scrambled(numbers) % numbers.clamp(min=1))
        rows = torch.where(real, rows.clamp(max=self.sample), self.sample)
        self.numbers.scatter_reduce_(0, rows, numbers, "amax")
        self.routes.index_copy_(0, torch.where(self.numbers[rows] == numbers, rows, self.sample), ids.short())
        self.tokens += real.sum()

    def sampled(self) -> Tensor:
        """[sample, k]: the routes in the order in which they came, then empty rows."""
        numbers = self.numbers[:-1]
        routes = self.routes[:-1].masked_fill(
            (self.routes[:-1] == self.experts) | (numbers == 0)[:, None], -1
        )
        return routes[numbers.where(numbers > 0, self.tokens + 1).argsort()].cpu()


def gather(tallies: Sequence[Tally], groups: Sequence[Any]) -> Recording:
    """Sum over the ranks of the one process group in `groups`, if there is one."""
    rank, size = (dist.get_rank(groups[0]), dist.get_world_size(groups[0])) if groups else (0, 1)

    def total(tensor: Tensor) -> Tensor:
        if groups:
            dist.all_reduce(tensor := tensor.to(tallies[0].device), group=groups[0])
        return tensor.cpu()

    def stacked(name: str) -> Tensor:
        return total(torch.stack([getattr(tally, name).cpu() for tally in tallies]))

    sample, mine = tallies[0].sample, max(int(tally.tokens) for tally in tallies)
    here = torch.arange(size, device="cpu") == rank
    tokens, samples = (total(here * each).tolist() for each in (mine, sample))
    require(len(set(samples)) == 1, f"sample must be the same on all ranks; got {samples}")
    require(sum(tokens), "no token was recorded")
    # Each rank fills a part of the sample, in proportion to its tokens.
    kept = min(sample, sum(tokens))
    bounds = torch.tensor(
        [sum(tokens[:each]) * kept // sum(tokens) for each in range(size + 1)], device="cpu"
    )
    start, stop = bounds[rank : rank + 2].tolist()
    routes = torch.zeros(len(tallies), kept, tallies[0].top_k, dtype=torch.int32, device="cpu")
    chosen = thin(min(mine, sample), stop - start)
    routes[:, start:stop] = torch.stack([tally.sampled()[chosen] for tally in tallies])
    together = stacked("together")[:, :-1, :-1]
    together.diagonal(dim1=1, dim2=2).zero_()
    successive = stacked("arrivals")[1:, :-1, :-1]
    return Recording(stacked("counts")[:, :-1], total(routes).short(), bounds.diff(), together, successive)


def _scrambled(numbers: Tensor) -> Tensor:
    """62 bits that look random. torch's generators are left alone, so sampled text does not change."""
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        numbers = (numbers * factor) & (2**62 - 1)
        numbers = numbers ^ (numbers >> 31)
    return numbers

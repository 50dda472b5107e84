"""`Layout`: where one rank's tensor lies in the tensor that one process would hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fused_moe.checks import require
from fused_moe.parallel import exchange
from fused_moe.parallel.exchange import Group


class Run(NamedTuple):
    whole: int  # where it starts in the whole tensor
    local: int  # and in the rank's
    length: int


@dataclass(frozen=True)
class Layout:
    group: Group = field(compare=False)
    dim: int  # the dimension that is split
    length: int  # of that dimension in the whole tensor
    held: tuple[Run, ...]
    owned: tuple[Run, ...] = field(compare=False)  # those that no lower rank holds too
    even: bool = field(compare=False)  # the ranks' parts are those of `torch.chunk`
    stored: bool = field(default=False, compare=False)  # it was unpickled, and so has lost its group

    @classmethod
    def of_slices(cls, group: Group, dim: int, lengths: Sequence[int]) -> Self:
        rank = dist.get_rank(group)
        runs = (Run(sum(lengths[:rank]), 0, lengths[rank]),)
        return cls(group, dim, sum(lengths), runs, runs, _is_even(lengths))

    @classmethod
    def of_experts(cls, group: Group, ranks: Sequence[Sequence[int]]) -> Self:
        rank, everyone = dist.get_rank(group), [expert for held in ranks for expert in held]
        earlier, slots = set[int]().union(*ranks[:rank]), list(enumerate(ranks[rank]))
        owned = _runs((slot, expert) for slot, expert in slots if expert not in earlier)
        copies = _runs((slot, expert) for slot, expert in slots if expert in earlier)
        held = tuple(sorted(owned + copies, key=lambda run: run.local))
        even = everyone == list(range(len(everyone))) and all(ranks) and _is_even(list(map(len, ranks)))
        return cls(group, 0, max(everyone) + 1, held, owned, even)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a process group cannot be copied

    def ranks(self) -> Group:
        require(
            not self.stored, "this part came from a file, and knows no other ranks; load it into its layer"
        )
        return self.group

    def shape(self, local: Tensor) -> torch.Size:
        """Of the whole tensor."""
        return torch.Size((*local.shape[: self.dim], self.length, *local.shape[self.dim + 1 :]))

    def cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part. A rank with no experts has one that it never uses."""
        runs = self.held or [Run(0, 0, 1)]
        return torch.cat([whole.narrow(self.dim, run.whole, run.length) for run in runs], self.dim)

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor. Every rank must call it."""

        def join(parts: Sequence[Tensor]) -> Sequence[Tensor]:
            whole = local.new_zeros(self.shape(local))
            for start, slot, length in self.owned:
                whole.narrow(self.dim, start, length).copy_(parts[0].narrow(self.dim, slot, length))
            dist.all_reduce(exchange.as_bytes(whole), group=self.ranks())  # a byte has one owner: it is exact
            return [whole]

        return exchange.linear(join, lambda gradients: [self.cut(gradients[0])], local)[0]


def _runs(slots: Iterable[tuple[int, int]]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for slot, expert in slots:
        if runs and expert - runs[-1].whole == slot - runs[-1].local == runs[-1].length:
            runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
        else:
            runs.append(Run(expert, slot, 1))
    return tuple(runs)


def _is_even(lengths: Sequence[int]) -> bool:
    most = -(-sum(lengths) // len(lengths))
    return all(length == most for length in lengths[:-1])

"""`Partition`: where one rank's tensor lies in the tensor that one process would hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fused_moe.checks import require
from fused_moe.parallel import exchange
from fused_moe.parallel.exchange import Group


class Segment(NamedTuple):
    """Consecutive places along the split dimension."""

    whole: int  # where it starts in the whole tensor
    local: int  # and in the rank's
    length: int


@dataclass(frozen=True)
class Partition:
    """The segments that one rank holds."""

    group: Group = field(compare=False)
    dim: int  # the dimension that is split
    length: int  # of that dimension in the whole tensor
    held: tuple[Segment, ...]
    owned: tuple[Segment, ...] = field(compare=False)  # those that no lower rank holds too
    even: bool = field(compare=False)  # the ranks' parts are those of `torch.chunk`
    stored: bool = field(default=False, compare=False)  # it was unpickled, and so has lost its group

    @classmethod
    def of_slices(cls, group: Group, dim: int, lengths: Sequence[int]) -> Self:
        """Each rank holds the next slice of `dim`."""
        rank = dist.get_rank(group)
        segments = (Segment(sum(lengths[:rank]), 0, lengths[rank]),)
        return cls(group, dim, sum(lengths), segments, segments, _is_even(lengths))

    @classmethod
    def of_experts(cls, group: Group, ranks: Sequence[Sequence[int]]) -> Self:
        """Each rank holds the experts that `ranks` lists for it."""
        rank, everyone = dist.get_rank(group), [expert for held in ranks for expert in held]
        earlier, slots = set[int]().union(*ranks[:rank]), list(enumerate(ranks[rank]))
        owned = _segments((slot, expert) for slot, expert in slots if expert not in earlier)
        copies = _segments((slot, expert) for slot, expert in slots if expert in earlier)
        held = tuple(sorted(owned + copies, key=lambda each: each.local))
        even = everyone == list(range(len(everyone))) and all(ranks) and _is_even(list(map(len, ranks)))
        return cls(group, 0, max(everyone) + 1, held, owned, even)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a process group cannot be copied

    def ranks(self) -> Group:
        """The process group, or a ValueError if it has been lost."""
        require(
            not self.stored, "this part came from a file, and knows no other ranks; load it into its layer"
        )
        return self.group

    def shape(self, local: Tensor) -> torch.Size:
        """Of the whole tensor."""
        return torch.Size((*local.shape[: self.dim], self.length, *local.shape[self.dim + 1 :]))

    def cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part. A rank with no experts has one that it never uses."""
        segments = self.held or [Segment(0, 0, 1)]
        return torch.cat([whole.narrow(self.dim, each.whole, each.length) for each in segments], self.dim)

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor. Every rank must call it."""

        def join(parts: Sequence[Tensor]) -> Sequence[Tensor]:
            whole = local.new_zeros(self.shape(local))
            for start, slot, length in self.owned:
                whole.narrow(self.dim, start, length).copy_(parts[0].narrow(self.dim, slot, length))
            dist.all_reduce(exchange.as_bytes(whole), group=self.ranks())  # a byte has one owner: it is exact
            return [whole]

        return exchange.linear(join, lambda gradients: [self.cut(gradients[0])], local)[0]


def _segments(slots: Iterable[tuple[int, int]]) -> tuple[Segment, ...]:
    segments: list[Segment] = []
    for slot, expert in slots:
        if segments and expert - segments[-1].whole == slot - segments[-1].local == segments[-1].length:
            segments[-1] = segments[-1]._replace(length=segments[-1].length + 1)
        else:
            segments.append(Segment(expert, slot, 1))
    return tuple(segments)


def _is_even(lengths: Sequence[int]) -> bool:
    most = -(-sum(lengths) // len(lengths))
    return all(length == most for length in lengths[:-1])

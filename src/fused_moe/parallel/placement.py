"""Which ranks hold each expert of a layer, where a token goes for it, and the file that says so."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Self

import torch
from torch import Tensor

from fused_moe.checks import blaming, require
from fused_moe.core.files import Kind, Source
from fused_moe.core.spec import MAX_EXPERTS
from fused_moe.core.stored import read_stored, write_stored

VERSION = 1
MAX_RANKS = 1024


@dataclass(frozen=True)
class Placement:
    """One layer's experts on each rank, in slot order. An expert may be on several ranks.

    The ranks form `nodes` equal runs. A token uses the nearest copy of an expert.
    """

    ranks: tuple[tuple[int, ...], ...]
    nodes: int = 1

    def __post_init__(self) -> None:
        listed = isinstance(self.ranks, Sequence) and all(isinstance(held, Sequence) for held in self.ranks)
        require(listed, "ranks must list the experts of each rank, such as [[0, 1], [2, 3]]")
        object.__setattr__(self, "ranks", tuple(map(tuple, self.ranks)))
        check_cluster(len(self.ranks), self.nodes)
        for rank, held in enumerate(self.ranks):
            named = all(type(expert) is int and 0 <= expert < MAX_EXPERTS for expert in held)
            require(named, f"rank {rank}: experts must be integers below {MAX_EXPERTS}; got {list(held)}")
            require(len(set(held)) == len(held), f"rank {rank} holds an expert twice: {list(held)}")
        require(any(self.ranks), "no rank holds an expert")
        missing = sorted(set(range(self.experts)) - set(self.physical_to_logical))
        require(not missing, f"no rank holds the experts {missing}")

    @classmethod
    def contiguous(cls, experts: int, ranks: int, nodes: int = 1) -> Self:
        """Runs of consecutive experts. The first ranks hold one more if the count does not divide."""
        check_cluster(ranks, nodes)
        return cls.from_map(range(experts), even_slots(experts, ranks), nodes)

    @classmethod
    def from_map(cls, physical_to_logical: Sequence[int], slots: Sequence[int], nodes: int = 1) -> Self:
        """Cut a physical-to-logical map into ranks of `slots[rank]` experts."""
        counts = all(type(count) is int and count >= 0 for count in slots)
        require(counts, f"slots must be integers, zero or more; got {list(slots)}")
        fits = sum(slots) == len(physical_to_logical)
        require(fits, f"the slots {list(slots)} do not add up to the map's {len(physical_to_logical)}")
        bounds = pairwise(accumulate(slots, initial=0))
        return cls(tuple(tuple(physical_to_logical[start:stop]) for start, stop in bounds), nodes)

    @functools.cached_property
    def physical_to_logical(self) -> tuple[int, ...]:
        """The expert in each slot of rank 0, then of rank 1, and so on."""
        return tuple(chain.from_iterable(self.ranks))

    @functools.cached_property
    def experts(self) -> int:
        """The number of different experts."""
        return max(self.physical_to_logical) + 1

    def dispatch(self, ids: Tensor, source_rank: int | Tensor) -> tuple[Tensor, Tensor]:
        """The rank and the slot, both int64 [T, k], that serve ids [T, k]; -1 where an id is no expert.

        `source_rank` holds the tokens: one rank, or [T]. A pair takes a copy on that rank, or else on its
        node, or else anywhere. The token's own ids choose among equally near copies, so the rest of the
        batch has no say. The first call on a device copies tables there; later calls can be captured.
        """
        nearest, places = self._tables(ids.device)
        ids = torch.where((ids >= 0) & (ids < self.experts), ids.long(), self.experts)
        if nearest is None:
            copies = ids
        else:
            source = source_rank[:, None] if isinstance(source_rank, Tensor) else source_rank
            first, count = nearest[source, ids].unbind(-1)
            copies = first + (ids.sum(-1, keepdim=True) + source) % count
        ranks, slots = places[:, copies]
        return ranks, slots

    def _tables(self, device: torch.device) -> tuple[Tensor | None, Tensor]:
        if device not in self._on_device:
            with torch.device("cpu"), torch.inference_mode(False):
                nearest, places = self._make_tables()
                self._on_device[device] = None if nearest is None else nearest.to(device), places.to(device)
        return self._on_device[device]

    def _make_tables(self) -> tuple[Tensor | None, Tensor]:
        """The (first, count) of the nearest copies by source and expert, and each copy's rank and slot."""
        size = len(self.ranks)
        copies = [
            (each, rank, slot) for rank, held in enumerate(self.ranks) for slot, each in enumerate(held)
        ]
        table = torch.tensor([*sorted(copies), (self.experts, -1, -1)]).T.contiguous()
        if len(copies) == self.experts:
            return None, table[1:]
        # In this order the copies on a rank, on a node and anywhere are each one run.
        keys, nearest = table[0] * size + table[1].clamp(min=0), torch.tensor(0)
        for span in (size, size // self.nodes, 1):
            low = torch.arange(self.experts + 1) * size + torch.arange(size)[:, None] // span * span
            first, stop = torch.searchsorted(keys, low), torch.searchsorted(keys, low + span)
            nearest = torch.where((stop > first)[..., None], torch.stack((first, stop - first), -1), nearest)
        return nearest, table[1:]

    @functools.cached_property
    def _on_device(self) -> dict[torch.device, tuple[Tensor | None, Tensor]]:
        return {}


def even_slots(total: int, ranks: int) -> list[int]:
    """How many of `total` each rank holds. The first ranks take the remainder."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def check_cluster(ranks: int, nodes: int) -> None:
    """Raise a ValueError unless the ranks can form `nodes` equal runs."""
    require(
        type(ranks) is int and 1 <= ranks <= MAX_RANKS, f"there must be 1 to {MAX_RANKS} ranks; got {ranks}"
    )
    even = type(nodes) is int and nodes >= 1 and ranks % nodes == 0
    require(even, f"nodes must divide the {ranks} ranks; got {nodes!r}")


@dataclass
class _File:
    nodes: int
    slots: list[int]
    physical_to_logical_map: list[list[int]]


def save_placements(placements: Sequence[Placement], path: Source) -> None:
    """Write the placements of a model's layers, which must have the same experts, nodes and slots."""
    layouts = {(each.experts, each.nodes, tuple(map(len, each.ranks))) for each in placements}
    require(len(layouts) == 1, "a file needs one layer or more, all with the same experts, nodes and slots")
    ((_, nodes, slots),) = layouts
    maps = [each.physical_to_logical for each in placements]
    content = {"version": VERSION, "nodes": nodes, "slots": slots, "physical_to_logical_map": maps}
    write_stored(path, PLACEMENTS, content, indent=None)


def load_placements(path: Source) -> list[Placement]:
    """The placement of each layer, from a file of `fused-moe place`."""
    file = read_stored(path, _File, None, VERSION)
    with blaming(path):
        layers = [Placement.from_map(each, file.slots, file.nodes) for each in file.physical_to_logical_map]
        require(layers, "it has no layers")
        experts = sorted({each.experts for each in layers})
        require(len(experts) == 1, f"its layers have {experts} experts")
    return layers


PLACEMENTS = Kind("placement", load_placements)

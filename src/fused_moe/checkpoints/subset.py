"""Which of a layer's stored experts to keep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fused_moe.checks import require
from fused_moe.formats.packed import Packed

# Experts by their ids, a function of the layer's count of experts that gives those, or None for all.
Wanted = Sequence[int] | Callable[[int], Sequence[int]] | None


@dataclass(frozen=True)
class Subset:
    """The experts to keep, out of `stored`."""

    stored: int
    places: Sequence[int]  # of the kept experts among the stored ones
    expert_map: list[int] | None = None  # None if nothing was chosen, so that all stay as they are

    def sharing(self, runs: Sequence[int]) -> tuple[int, int]:
        """`Format.experts` and `outer_experts` of the kept experts, from those of the stored ones."""
        places = self.places

        def longest(run: int) -> int:
            starts = [new for new in range(1, len(places)) if places[new] // run != places[new - 1] // run]
            return math.gcd(run, *starts)

        return longest(runs[0]), longest(runs[1])

    def take(self, whole: Tensor | Packed) -> Tensor | Packed:
        """A copy of the kept experts' part."""
        if isinstance(whole, Tensor):
            return whole[list(self.places)]
        if (old := whole.format).widths:
            return whole[torch.tensor(self.places, device="cpu")]
        inner, outer = self.sharing((old.experts, old.outer_experts))
        new = replace(old, experts=inner, outer_experts=outer)
        planes = {
            name: plane[[place // old.sharing(name) for place in self.places[:: new.sharing(name)]]]
            for name, plane in whole.planes.items()
        }
        return Packed(new, planes)

    def map_on(self, device: torch.device) -> dict[str, Tensor]:
        """The layer's `expert_map` by name, if it needs one."""
        if self.expert_map is None:
            return {}
        return {"expert_map": torch.tensor(self.expert_map, dtype=torch.int32, device=device)}


def choose(wanted: Wanted, stored: int, expert_map: Tensor | None = None) -> Subset:
    """`expert_map` is that of the stored experts, if they are a subset themselves."""
    if wanted is None:
        return Subset(stored, range(stored))
    places = range(stored) if expert_map is None else expert_map.tolist()
    ids = wanted(len(places)) if callable(wanted) else wanted
    named = isinstance(ids, Sequence) and all(type(each) is int and 0 <= each < len(places) for each in ids)
    require(named, f"experts must list integers from 0 to {len(places) - 1}; got {ids!r}")
    kept_at = {expert: place for place, expert in enumerate(ids)}
    require(len(kept_at) == len(ids), f"experts may name each expert once; got {list(ids)}")
    absent = [expert for expert in ids if not 0 <= places[expert] < stored]
    require(not absent, f"the layer's expert_map says that it does not hold the experts {absent}")
    # A layer cannot be empty, so a subset of none keeps one expert that nothing maps to.
    kept = [places[expert] for expert in ids] or [0]
    return Subset(stored, kept, [kept_at.get(expert, -1) for expert in range(len(places))])

"""The load and the traffic that placements give on a recording."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice
from fused_moe.parallel.placement import Placement
from fused_moe.parallel.recording import Recording

OBJECTIVES = ("together", "successive")
NODE_COST = 8  # of a token sent to another node, in tokens sent inside one


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a model's layers would do.

    loads  [layers, ranks]              pairs of a token and an expert that each rank computes
    sent   [steps, source, destination] "together": the sample's tokens, in each layer's dispatch;
                                        "successive": pairs of experts, from each layer to the next
    """

    loads: Tensor
    sent: Tensor
    nodes: int

    @property
    def imbalance(self) -> Tensor:
        """Each layer's busiest rank over its mean rank."""
        return imbalance(self.loads)

    @property
    def between_ranks(self) -> float:
        """All that leaves its rank."""
        return float(self.sent.sum(0)[distances(self.loads.shape[1], self.nodes) > 0].sum())

    @property
    def between_nodes(self) -> float:
        """All that leaves its node."""
        return float(self.sent.sum(0)[distances(self.loads.shape[1], self.nodes) == NODE_COST].sum())

    @property
    def cost(self) -> float:
        """The traffic, with each token that leaves its node counted `NODE_COST` times."""
        return self.between_ranks + (NODE_COST - 1) * self.between_nodes


def predict(recording: Recording, placements: Sequence[Placement], objective: str = "together") -> Prediction:
    """The ranks' loads and their traffic on the recorded routes, given a placement for each layer."""
    require_choice("objective", objective, OBJECTIVES)
    layers, experts = recording.counts.shape
    fits = len(placements) == layers and all(each.experts == experts for each in placements)
    require(fits, f"the recording needs placements for {layers} layers of {experts} experts")
    require(len({(len(each.ranks), each.nodes) for each in placements}) == 1, "the layers' clusters differ")
    ranks = len(placements[0].ranks)
    sources = recording.sources(ranks)
    layers_of = list(zip(placements, recording.routes, strict=True))
    split = [shares(placement, ids, sources) for placement, ids in layers_of]
    loads = torch.stack(
        [counts.double() @ each for counts, each in zip(recording.counts, split, strict=True)]
    )
    if objective == "together":
        sent = torch.stack([tokens_sent(placement, ids, sources) for placement, ids in layers_of])
    else:
        sent = loads.new_zeros(layers - 1, ranks, ranks)
        for layer in range(layers - 1):
            sent[layer] = split[layer].T @ recording.pairs(layer, following=True).double() @ split[layer + 1]
    return Prediction(loads, sent, placements[0].nodes)


def tokens_sent(placement: Placement, ids: Tensor, sources: Tensor) -> Tensor:
    """[source, destination]: the rows that `ExpertParallel` sends for ids [T, k] on the ranks `sources` [T].

    The diagonal holds those that stay. As many rows come back.
    """
    ranks = len(placement.ranks)
    visits = placement.dispatch(ids, sources)[0]
    visited = ids.new_zeros(len(ids), ranks + 1, dtype=torch.bool).scatter_(1, visits + 1, True)[:, 1:]
    return ids.new_zeros(ranks, ranks, dtype=torch.int64).index_add_(0, sources, visited.long())


def shares(placement: Placement, ids: Tensor, sources: Tensor) -> Tensor:
    """[experts, ranks]: the part of each expert's tokens that each rank serves."""
    ranks = len(placement.ranks)
    held = ids.new_zeros(placement.experts, ranks, dtype=torch.float64)
    holders = [rank for rank, experts in enumerate(placement.ranks) for _ in experts]
    held[list(placement.physical_to_logical), holders] = 1
    if len(holders) > placement.experts:
        visits = placement.dispatch(ids, sources)[0]
        served = (ids.long() * ranks + visits)[visits >= 0].bincount(minlength=held.numel()).view_as(held)
        held = torch.where(served.any(1, keepdim=True), served, held)
    return held / held.sum(1, keepdim=True)


def imbalance(loads: Tensor) -> Tensor:
    """The busiest rank over the mean rank. A layer that no token reached is balanced."""
    return (loads.amax(-1) / loads.mean(-1)).nan_to_num(1.0)


def distances(ranks: int, nodes: int) -> Tensor:
    """[source, destination]: the cost of sending one token."""
    node = torch.arange(ranks, device="cpu") // (ranks // nodes)
    return torch.where(node[:, None] == node, 1, NODE_COST).fill_diagonal_(0).double()

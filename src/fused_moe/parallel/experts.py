"""`ExpertParallel`: each rank keeps some experts, and tokens travel to them and back."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fused_moe import checkpoints
from fused_moe.checkpoints.sources import Source
from fused_moe.checkpoints.subset import choose
from fused_moe.module import MoE
from fused_moe.ops import run_layer
from fused_moe.options import Options, require, require_count
from fused_moe.parallel import exchange, shards
from fused_moe.parallel.exchange import Exact, Exchange, Fixed, Group, Traffic
from fused_moe.parallel.placement import Placement, load_placements

PlacementLike = Placement | str | os.PathLike[str] | None


class ExpertParallel(nn.Module):
    """An `MoE` whose experts are spread over a process group. Each rank brings tokens of its own.

    It copies this rank's part of `layer` and keeps no reference to the rest. Every rank of the group
    must build it, call it and run its backward pass together.

    placement  a `Placement`, or the path of a placement file; by default runs of consecutive experts
    index      which of that file's layers this is, if it has several
    """

    local: MoE  # the router and what else every rank has, with this rank's experts
    placement: Placement
    traffic: Traffic | None = None  # of the last call

    def __init__(
        self, layer: MoE, group: Group = None, placement: PlacementLike = None, *, index: int | None = None
    ) -> None:
        self._set_up(lambda: layer, group, placement, index)

    @classmethod
    def load(
        cls,
        source: Source,
        layer: int | None = None,
        *,
        group: Group = None,
        placement: PlacementLike = None,
        index: int | None = None,
        **keywords: Any,
    ) -> Self:
        """As `fused_moe.load`, whose keywords it takes, but it reads only this rank's experts."""

        def mine(count: int) -> Sequence[int]:
            return _placement(placement, index, count, group).ranks[dist.get_rank(group)]

        self = cls.__new__(cls)
        self._set_up(
            lambda: checkpoints.load(source, layer, experts=mine, **keywords), group, placement, index
        )
        return self

    def _set_up(
        self, get: Callable[[], MoE], group: Group, placement: PlacementLike, index: int | None
    ) -> None:
        super().__init__()

        def prepare() -> shards.Facts:
            shards.require_known(layer := get(), self)
            self.group, self.rank, routed = group, dist.get_rank(group), layer.spec.routed
            self.placement = _placement(placement, index, routed, group)
            self.local = _keep(layer, self.placement.ranks[self.rank])
            where = {f"the placement of rank {r}": held for r, held in enumerate(self.placement.ranks)}
            return {"the placement's nodes": self.placement.nodes, **where, **shards.facts_of(layer)}

        shards.agree(group, prepare)
        self.train(self.local.training)
        self._stride = max(map(len, self.placement.ranks))
        self._plan()

    def _plan(self) -> None:
        """Derive what a call needs from the local layer's options and the names of its tensors."""
        layer, options = self.local, self.local.options
        shards.require_known(layer, self)
        self._planned = shards.outline(layer)
        plain = Options(**{name: getattr(options, name) for name in shards.EXPERT_OPTIONS})
        formats = tuple(pair for pair in options.formats if pair[0] in shards.EXPERT_TENSORS)
        self._experts_json = replace(plain, formats=formats).to_json()
        self._router_json = replace(options, formats=(), quantize_activations=False).to_json()
        self._home_json = options.to_json()
        self._only_routes = not any(name in shards.ONCE_A_TOKEN for name in shards.in_use(layer))
        self._nowhere: dict[torch.device, Tensor] = {}

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        valid: Tensor | None = None,
        outputs: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Any:
        """As `MoE.forward`, on this rank's tokens. There may be none.

        max_tokens  the most tokens of any rank, stated alike on all. Buffers then have a fixed size and the
                    host waits for nothing, so a CUDA graph can capture the call.
        """
        inputs = {"x": x, "logits": logits, "ids": ids, "weights": weights, "valid": valid}
        try:
            common, experts = self._tensors()
            home = self._at_home(shards.check_call(inputs, outputs) | common, experts, outputs)
        except Exception:
            if max_tokens is None:
                Exact.refuse(self.local.tensors["up"].device, self.group)
            raise
        rows, weights, ids = (_rows(each) for each in (home.get("normed", x), home["weights"], home["ids"]))
        ranks, slots = self.placement.dispatch(ids, self.rank)
        # One number for a rank and a slot, so a token's row is the same wherever it goes. Zero is no expert.
        message = rows, weights, (torch.add(slots, ranks, alpha=self._stride) + 1).int()
        trip = Exact(ranks, message, self.group) if max_tokens is None else self._fixed(len(rows), max_tokens)

        rows, weights, places = trip.spread(*message)
        # Other ranks' slots fall outside the local experts' ids, and so are empty.
        arrived = {"x": rows, "weights": weights, "ids": places - (self.rank * self._stride + 1)}
        (results,) = run_layer({**arrived, **experts}, self._experts_json)
        y = trip.collect(results).view(x.shape)

        sizes = exchange.row_bytes(message), results.shape[1] * results.itemsize
        self.traffic = Traffic(tuple(trip.sent), tuple(trip.received), *sizes)
        if "y" in home:
            residual = self.local.options.residual
            y = torch.add(home["y"], y, alpha=1 if residual is None else residual)
        return (y, *(home[name] for name in outputs)) if outputs else y

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Those that every rank has, and the experts', wired so that all copies get the whole gradient."""
        if self._planned != shards.outline(self.local):
            self._plan()
        tensors = self.local.tensors
        experts = {name: tensors.pop(name) for name in shards.EXPERT_TENSORS if name in tensors}
        del tensors["expert_map"]
        if torch.is_grad_enabled():
            tensors = exchange.sum_gradients(tensors, self.group)
            if len(self.placement.physical_to_logical) > self.placement.experts:
                experts = exchange.in_backward(self._sum_replicas, experts)
        return tensors, experts

    def _at_home(
        self, tensors: dict[str, Tensor], experts: dict[str, Tensor], outputs: Sequence[str]
    ) -> dict[str, Tensor]:
        """The whole layer but its routed experts, in one launch."""
        names = ["ids", "weights", *outputs]
        if self._only_routes and "router" in tensors and tensors.keys().isdisjoint(("ids", "logits")):
            options, x, dtype = self._router_json, tensors["x"], self.local.dtype
            fits = x.dtype == dtype or torch.is_autocast_enabled(x.device.type)
            require(fits, f"x must be {dtype}, as the layer is; got {x.dtype}")
        else:
            options = self._home_json
            names += ["y"] + ["normed"] * (self.local.options.norm is not None)
            unread = {name: tensor.detach() for name, tensor in experts.items()}
            tensors = tensors | unread | {"expert_map": self._map_to_nowhere(experts["up"].device)}
        names = list(dict.fromkeys(names))
        return dict(zip(names, run_layer({**tensors}, options, " ".join(names)), strict=True))

    def _map_to_nowhere(self, device: torch.device) -> Tensor:
        if device not in self._nowhere:
            with torch.inference_mode(False):  # a later call may save it for its backward pass
                self._nowhere[device] = torch.full((self.placement.experts,), -1, device=device)
        return self._nowhere[device]

    def _fixed(self, tokens: int, size: int) -> Exchange:
        require_count("max_tokens", size)
        require(tokens <= size, f"x has {tokens} tokens, but max_tokens is {size}")
        return Fixed(tokens, size, self.group)

    def _sum_replicas(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each copy of an expert adds all the copies' gradients in one order, so they keep equal bits."""
        ranks = self.placement.ranks
        slots = {expert: slot for slot, expert in enumerate(ranks[self.rank])}
        common = [slots.keys() & held if rank != self.rank else set() for rank, held in enumerate(ranks)]
        copied = sorted(set().union(*common))
        common[self.rank] = set(copied)
        order, counts = [expert for each in common for expert in sorted(each)], list(map(len, common))
        device = gradients[0].device
        sent, kept, targets = (
            torch.tensor(values, dtype=torch.int64, device=device)
            for values in (
                [slots[e] for e in order],
                [slots[e] for e in copied],
                list(map(copied.index, order)),
            )
        )

        def whole(gradient: Tensor) -> Tensor:
            parts = exchange.swap(gradient[sent], counts, counts, self.group)
            total = gradient.new_zeros(len(copied), *gradient.shape[1:], dtype=torch.float32)
            for target, part in zip(targets.split(counts), parts.split(counts), strict=True):
                total.index_add_(0, target, part.float())
            return gradient.index_copy(0, kept, total.to(gradient.dtype))

        return list(map(whole, gradients))

    def extra_repr(self) -> str:
        return f"rank={self.rank}, experts={self.placement.ranks[self.rank]}"


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _placement(given: PlacementLike, index: int | None, experts: int, group: Group) -> Placement:
    ranks = dist.get_world_size(group)
    if isinstance(given, str | os.PathLike):
        layers = load_placements(given)
        picks = len(layers) == 1 if index is None else type(index) is int and 0 <= index < len(layers)
        require(picks, f"{given} places {len(layers)} layers; index must say which this is, and is {index}")
        placement = layers[index or 0]
    else:
        require(index is None, "index chooses a layer of a placement file, and no file was given")
        placement = Placement.contiguous(experts, ranks) if given is None else given
    kind = type(placement).__name__
    require(isinstance(placement, Placement), f"placement must be a Placement or a file's path; got {kind}")
    made_for = f"the placement is for {placement.experts} experts on {len(placement.ranks)} ranks"
    fits = (placement.experts, len(placement.ranks)) == (experts, ranks)
    require(fits, f"{made_for}, but the layer has {experts} and the group {ranks}")
    return placement


def _keep(layer: MoE, experts: Sequence[int]) -> MoE:
    tensors, stored = layer.tensors, layer.spec.shape.experts
    subset, device = choose(experts, stored, tensors.get("expert_map")), tensors["up"].device
    held = tensors["expert_map"].tolist() if "expert_map" in tensors else None
    if held == subset.expert_map and len(subset.places) == stored:
        return layer

    def cut(name: str, whole: Any) -> Any:
        return subset.take(whole) if name in shards.EXPERT_TENSORS else whole

    return shards.rebuild(layer, cut, **subset.map_on(device))

"""`ExpertParallel`: each rank keeps some experts, and tokens travel to them and back."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fused_moe.checkpoints.subset import choose
from fused_moe.checks import require, require_count
from fused_moe.core.call import Call, example_inputs, example_routes, inputs_of
from fused_moe.core.files import Source
from fused_moe.core.options import Options, options_with
from fused_moe.core.roles import Stage
from fused_moe.nn import io
from fused_moe.nn.moe import MoE
from fused_moe.parallel import exchange, shards
from fused_moe.parallel.exchange import Exact, Exchange, Fixed, Group, Traffic
from fused_moe.parallel.partitions import Partition
from fused_moe.parallel.placement import Placement, load_placements
from fused_moe.parallel.state import Split
from fused_moe.reference.routing import room_for
from fused_moe.runtime.dispatch import run

PlacementLike = Placement | str | os.PathLike[str] | None


class ExpertParallel(shards.Shard):
    """An `MoE` whose experts are spread over a process group. Each rank brings tokens of its own.

    It copies this rank's part of `layer` and keeps no reference to the rest. Every rank of the group
    must build it, call it and run its backward pass together.

    placement  a `Placement`, or the path of a placement file; by default runs of consecutive experts
    index      which of that file's layers this is, if it has several
    """

    local: MoE  # the router and what else every rank has, with this rank's experts
    placement: Placement
    traffic: Traffic | None = None  # of the last call
    _derived = ("expert_map",)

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
        self._set_up(lambda: io.load(source, layer, experts=mine, **keywords), group, placement, index)
        return self

    def _set_up(
        self, get: Callable[[], Any], group: Group, placement: PlacementLike, index: int | None
    ) -> None:
        super().__init__()

        def prepare() -> shards.Facts:
            shards.require_known(layer := get(), self)
            self.placement = _placement(placement, index, layer.spec.real, group)
            self._stride = max(map(len, self.placement.ranks))
            self._has_replicas = len(self.placement.physical_to_logical) > self.placement.experts
            mine = self.placement.ranks[dist.get_rank(group)]
            facts = self._hold(_keep(layer, mine), group, mine)
            where = {f"the placement of rank {r}": held for r, held in enumerate(self.placement.ranks)}
            return {"the placement's nodes": self.placement.nodes, **where, **shards.facts_of(layer), **facts}

        self._show(shards.agree(group, prepare))

    def _split(self, name: str, ranks: Sequence[shards.Held]) -> Split | None:
        if name not in shards.EXPERT_TENSORS:
            return None
        formats = (held.formats.get(shards.matrix_name(name)) for held in ranks)
        if any(each and (each.widths or max(each.experts, each.outer_experts) > 1) for each in formats):
            return self._end_to_end(name, ranks)  # experts share their scales, or a pool of bits
        return Split(Partition.of_experts(self.group, self.placement.ranks))

    @torch.inference_mode(False)
    def _derive(self) -> None:
        subset = choose(self.placement.ranks[self.rank], self.placement.experts)
        (fresh,) = subset.map_on(self.local.tensors["up"].device).values()
        held = self.local.get_buffer("expert_map")
        if held.is_meta or held.device != fresh.device or held.tolist() != subset.expert_map:
            self.local.expert_map = fresh  # only if it differs, since a CUDA graph may read the old one

    def _plan(self) -> None:
        layer, self._spec = self.local, self.local.spec
        options = replace(layer.options, capacity_factor=None)  # `forward` applies it, before tokens travel
        plain = Options(**{name: getattr(options, name) for name in options_with(Stage.EXPERTS)})
        formats = tuple(pair for pair in options.formats if pair[0] in shards.EXPERT_TENSORS)
        self._expert_options = replace(plain, formats=formats)
        self._router_options = replace(options, formats=(), quantize_activations=False)
        self._home_options = options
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
        protect: Tensor | None = None,
        outputs: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Any:
        """As `MoE.forward`, on this rank's tokens. There may be none.

        max_tokens  the most tokens of any rank, stated alike on all. Buffers then have a fixed size and the
                    host waits for nothing, so a CUDA graph can capture the call.
        """
        try:
            common, experts = self._tensors()
            shards.check_outputs(outputs)
            inputs = inputs_of(x, logits=logits, ids=ids, weights=weights, valid=valid, protect=protect)
            call = self._home_call(inputs | common, experts, outputs)
            home = dict(zip(call.outputs, self._run_routed(*call), strict=True))
        except Exception:
            if max_tokens is None:
                Exact.refuse(self.local.tensors["up"].device, self.group)
            raise
        ids = home["ids"]
        if room := room_for(self._spec, call.tensors, self.placement.experts):
            over = room.overflow(ids)
            ids, home["weights"] = ids.masked_fill(over, -1), home["weights"].masked_fill(over, 0)
        if "dropped" in outputs:
            home["dropped"] = room.dropped if room else ids.new_zeros(())
        rows, weights, ids = (_rows(each) for each in (home.get("normed", x), home["weights"], ids))
        if self._has_replicas or max_tokens is None:
            ranks, slots = self.placement.dispatch(ids, self.rank)
        if self._has_replicas:  # an id now names a rank and a slot, so all ranks can be sent the same row
            ids = torch.add(slots, ranks, alpha=self._stride).int()
        message = rows, weights, ids
        trip = Exact(ranks, message, self.group) if max_tokens is None else self._fixed(len(rows), max_tokens)
        (results,) = run(self._expert_options, self._arrived(*trip.spread(*message)) | experts)
        y = trip.collect(results).view(x.shape)

        sizes = exchange.row_bytes(message), results.shape[1] * results.itemsize
        self.traffic = Traffic(tuple(trip.sent), tuple(trip.received), *sizes)
        if "y" in home:
            residual = self.local.options.residual
            if residual is not None and self.local.options.batch_invariant:
                y, residual = y * residual, None  # with alpha, a CPU rounds the last elements another way
            y = torch.add(home["y"], y, alpha=1 if residual is None else residual)
        return (y, *(home[name] for name in outputs)) if outputs else y

    def example_calls(self, tokens: int) -> list[Call]:
        """What `warmup` compiles."""
        (common, experts), top_k = self._tensors(), self.local.options.top_k
        inputs = example_inputs(self.local.options, self.local.tensors, tokens, self.local.dtype)
        ids, weights = example_routes(inputs["x"], top_k).values()
        arrived = self._arrived(*exchange.as_one([inputs["x"], weights, ids], torch.empty_like))
        return [self._home_call(inputs | common, experts, ()), Call(self._expert_options, arrived | experts)]

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Those that every rank has, and the experts', wired so that all copies get the whole gradient."""
        self._refresh()
        tensors = self.local.tensors
        experts = {name: tensors.pop(name) for name in shards.EXPERT_TENSORS if name in tensors}
        del tensors["expert_map"]
        if torch.is_grad_enabled():
            tensors = exchange.sum_gradients(tensors, self.group)
            if self._has_replicas:
                experts = exchange.in_backward(self._sum_replicas, experts)
        return tensors, experts

    def _home_call(
        self, tensors: dict[str, Tensor], experts: dict[str, Tensor], outputs: Sequence[str]
    ) -> Call:
        """One launch for the whole layer but its routed experts."""
        names, x = ["ids", "weights", *(name for name in outputs if name != "dropped")], tensors["x"]
        autocasts = torch.is_autocast_enabled(x.device.type)
        if self._only_routes and "router" in tensors and tensors.keys().isdisjoint(("ids", "logits")):
            options, dtype = self._router_options, self.local.dtype
            require(x.dtype == dtype or autocasts, f"x must be {dtype}, as the layer is; got {x.dtype}")
        else:
            options = self._home_options
            names += ["y"] + ["normed"] * (self.local.options.norm is not None)
            # A call with a norm or a shared expert must have routed ones too, though none is read.
            unread = {name: each.detach() if each.requires_grad else each for name, each in experts.items()}
            if autocasts:  # which would copy them all
                unread = {name: each[:1] for name, each in unread.items()}
            tensors = tensors | unread | {"expert_map": self._map_to_nowhere(experts["up"].device)}
        return Call(options, tensors, tuple(dict.fromkeys(names)))

    def _arrived(self, rows: Tensor, weights: Tensor, ids: Tensor) -> dict[str, Tensor]:
        """The inputs of the local experts. A choice that another rank serves is masked."""
        if self._has_replicas:
            return {"x": rows, "weights": weights, "ids": ids - self.rank * self._stride}
        return {"x": rows, "weights": weights, "ids": ids, "expert_map": self.local.get_buffer("expert_map")}

    def _map_to_nowhere(self, device: torch.device) -> Tensor:
        if device not in self._nowhere:
            with torch.inference_mode(False):  # a later call may save it for its backward pass
                self._nowhere[device] = torch.full((self.placement.experts,), -1, device=device)
        return self._nowhere[device]

    def _fixed(self, tokens: int, size: int) -> Exchange:
        require_count("max_tokens", size)
        require(tokens <= size, f"x has {tokens} tokens, but max_tokens is {size}")
        return Fixed(tokens, size, self.group, self.local.options.batch_invariant)

    def _sum_replicas(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each copy of an expert adds all the copies' gradients in one order, so they keep equal bits."""
        ranks = self.placement.ranks
        slots = {expert: slot for slot, expert in enumerate(ranks[self.rank])}
        common = [slots.keys() & held if rank != self.rank else set() for rank, held in enumerate(ranks)]
        copied = sorted(set().union(*common))
        common[self.rank] = set(copied)
        order, counts = [expert for each in common for expert in sorted(each)], list(map(len, common))
        device = gradients[0].device
        indices = [slots[e] for e in order], [slots[e] for e in copied], list(map(copied.index, order))
        sent, kept, targets = (torch.tensor(each, dtype=torch.int64, device=device) for each in indices)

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

"""What both kinds of parallel layer share: the state, and the ranks' agreement."""

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fused_moe.checks import require
from fused_moe.core import pairing
from fused_moe.core.options import options_with
from fused_moe.core.roles import ADAPTERS, HELD, PLANE_NAMES, ROLES, ROUTED, Stage
from fused_moe.formats.packed import Format, Packed
from fused_moe.nn import packing
from fused_moe.nn.layer import Layer
from fused_moe.nn.moe import MoE
from fused_moe.parallel.exchange import Group, as_bytes
from fused_moe.parallel.partitions import Partition
from fused_moe.parallel.state import Split, SplitDict

# A layer that uses anything with no stage is refused, since that could be lost or applied twice.
_TENSORS = {name: ROLES[name].stage for name in HELD if name not in ADAPTERS}
EXPERT_TENSORS = tuple(name for name, stage in _TENSORS.items() if stage is Stage.EXPERTS)
ONCE_A_TOKEN = (
    *options_with(Stage.TOKEN),
    *(name for name, stage in _TENSORS.items() if stage is Stage.TOKEN),
)
KNOWN = frozenset((*options_with(*Stage), *_TENSORS, packing.NAME))
OUTPUTS = ("logits", "ids", "weights", "normed", "dropped")

Facts = dict[str, Any]  # what must be equal on all the ranks that state it


def matrix_name(name: str) -> str:
    """Of a quantised plane, that of its matrix. Any other tensor's is its own."""
    return (name in ROLES and ROLES[name].matrix) or name


class Held(NamedTuple):
    """What one rank tells the others of its local layer."""

    shapes: dict[str, torch.Size]
    formats: dict[str, Format]
    part: list[int]  # its rank, the number of ranks, and a checksum of its experts


class Shard(Layer):
    """One rank's part of a layer. A call uses the plain tensors of `local`, which is no submodule.

    The parameters, buffers and `state_dict` show them as the whole layer's: DTensors, where ranks differ.
    """

    local: MoE
    packing = None  # torch.distributed.checkpoint looks each key of a state up as an attribute
    _derived: tuple[str, ...] = ()  # the local buffers that follow from the split, and so are no state

    def _hold(self, local: MoE, group: Group, experts: Sequence[int] = ()) -> Facts:
        vars(self)["local"], self.group, self.rank = local, group, dist.get_rank(group)
        self._part = [self.rank, dist.get_world_size(group), zlib.crc32(repr(experts).encode())]
        self._planned: object = None
        self.train(local.training)
        self._refresh()
        shapes = {name: tensor.shape for name, tensor in local.tensors.items()}
        return {f"rank {self.rank}": Held(shapes, dict(local.options.formats), self._part)}

    def _show(self, facts: Facts) -> None:
        """Register the tensors, once the ranks agree."""
        ranks: list[Held] = [facts[f"rank {rank}"] for rank in range(dist.get_world_size(self.group))]
        names = dict.fromkeys(name for held in ranks for name in held.shapes)
        splits = {name: split for name in names if (split := self._split(name, ranks))}
        self._formats = tuple((name, self._whole_format(name, ranks)) for name in ranks[0].formats)
        trained = {name: splits.pop(name) for name in self.local._parameters if name in splits}
        vars(self)["_parameters"] = SplitDict(self.local._parameters, trained, ())
        vars(self)["_buffers"] = SplitDict(self.local._buffers, splits, (packing.NAME, *self._derived))

    def _split(self, name: str, ranks: Sequence[Held]) -> Split | None:
        """How a local tensor lies in the whole. None if every rank has it all."""
        raise NotImplementedError

    def _whole_format(self, matrix: str, ranks: Sequence[Held]) -> Format:
        return ranks[0].formats[matrix]

    def _end_to_end(self, name: str, ranks: Sequence[Held]) -> Split:
        """Concatenate planes that are packed rank by rank. The key names the split, so no other loads it."""
        lengths = [math.prod(held.shapes.get(name, [0])) for held in ranks]
        formats = (held.formats[matrix_name(name)] for held in ranks)
        sizes = [(each.n, each.k, each.experts, each.outer_experts, *each.widths) for each in formats]
        split = zlib.crc32(repr([sizes, [held.part for held in ranks]]).encode())
        return Split(
            Partition.of_slices(self.group, 0, lengths), f"_packed_for_{len(ranks)}_ranks_{split:08x}"
        )

    def _plan(self) -> None:
        """Derive what a call needs from the local layer's options and the names of its tensors."""
        raise NotImplementedError

    def _route_sizes(self) -> tuple[int, int]:
        return self.local._route_sizes()

    def _derive(self) -> None:
        """Write the `_derived` buffers, of which `to_empty` and the meta device leave nothing."""

    def _refresh(self) -> None:
        local = self.local
        counts = len(local._parameters), len(local._buffers)
        if (outline := (local.options, counts, *local.tensors, *local._modules)) != self._planned:
            require_known(local, self)
            self._plan()
            self._planned = outline

    def __setattr__(self, name: str, value: Any) -> None:
        if name in KNOWN and name != packing.NAME and not any(name in each for each in self._dicts()):
            raise AttributeError(f"a call would ignore {name} of a split layer; set it on layer.local")
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        self.local.train(mode)
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.local._apply(fn, recurse)
        self._derive()
        for held in self._dicts():
            held.follow()
        return self

    def _dicts(self) -> tuple[SplitDict, SplitDict]:
        return vars(self)["_parameters"], vars(self)["_buffers"]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._refresh()  # refuses what was added to the local layer, and would be left out
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._formats:
            destination[prefix + packing.NAME] = packing.as_tensor(
                self._formats, self.local.tensors["up"].device
            )

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
        tensors = self._from_one_rank(given, prefix) if "part" in given else self._from_whole(given, prefix)
        tensors |= {name: self.local.get_buffer(name) for name in self._derived}
        metadata = {key: value for key, value in metadata.items() if key != "version"}
        named = {prefix + name: tensor for name, tensor in tensors.items()}
        self.local._load_from_state_dict(named, prefix, metadata, *others)
        self._derive()

    def _from_whole(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        packing.check(self._formats, state.pop(packing.NAME, None), prefix=prefix)
        tensors: dict[str, Any] = {}
        for key, value in state.items():
            held = next((each for each in self._dicts() if key in each), None)
            advice = "load the whole layer, and split that"
            foreign = held is None and key in self.local.tensors
            require(not foreign, f"{prefix}{key} cannot be cut for this rank as it is packed; {advice}")
            tensors |= {key: value} if held is None else held.to_local(key, value, prefix)
        return tensors

    def _from_one_rank(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Version 0.2.0 stored the local layer, and whose it was."""
        if (found := state.pop("part").tolist()) != self._part:
            whose = f"rank {found[0]} of {found[1]}" if found[:2] != self._part[:2] else "another placement"
            raise ValueError(f"{prefix}local: rank {self.rank} was given the state_dict of {whose}")
        for parameter in self._parameters.values():
            if hasattr(parameter, "resumed"):
                parameter.resumed = True  # type: ignore[union-attr]
        return {key.removeprefix("local."): value for key, value in state.items()}


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """torch's own, for a model. It finds the norm that one process would, so every rank must call it."""
    require(isinstance(model, nn.Module), f"clip_grad_norm_ takes the model; got {type(model).__name__}")
    return nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def in_use(layer: MoE) -> list[str]:
    """The names of a layer's tensors and submodules, and of its options that are not at their defaults."""
    stored = (name for name, each in (layer._parameters | layer._buffers).items() if each is not None)
    return [*layer.options.in_use(), *stored, *dict(layer.named_children())]


def require_known(layer: MoE, owner: nn.Module) -> None:
    """Raise a ValueError unless `owner` can split everything that the layer uses."""
    kind = type(owner).__name__
    require(isinstance(layer, MoE), f"{kind} takes a fused_moe.MoE; got {type(layer).__name__}")
    require(type(layer).forward is MoE.forward, f"{kind} would skip the forward of {type(layer).__name__}")
    require(not layer.spec.ranks, f"{kind} cannot split a layer that has adapters or a reduced rank")
    require(not layer._computes, f"{kind} cannot split a layer that uses parametrizations or pruning")
    unknown = [name for name in in_use(layer) if name not in KNOWN]
    require(not unknown, f"{kind} cannot split a layer that uses {', '.join(unknown)}")


def check_outputs(outputs: Collection[str]) -> None:
    """Raise a ValueError unless a split layer has these outputs."""
    listed = not isinstance(outputs, str) and all(name in OUTPUTS for name in outputs)
    require(listed, f"the outputs of a parallel layer may list {', '.join(OUTPUTS)}; got {outputs!r}")


def rebuild(layer: MoE, cut: Callable[[str, Any], Tensor | Packed], **added: Tensor) -> MoE:
    """A layer of `cut(name, tensor)` for each tensor or quantised matrix, which shares no memory with it."""

    def own(name: str, whole: Tensor | Packed) -> Tensor | Packed:
        part = cut(name, whole)
        if isinstance(part, Packed):
            return Packed(part.format, {plane: each.clone() for plane, each in part.planes.items()})
        copy = part.clone(memory_format=torch.contiguous_format)
        return nn.Parameter(copy, whole.requires_grad) if isinstance(whole, nn.Parameter) else copy

    planes = {name for matrix, _ in layer.options.formats for name in PLANE_NAMES[matrix].values()}
    held = {name: tensor for name, tensor in layer.tensors.items() if name not in planes} | layer.matrices
    with torch.no_grad():
        tensors = {name: own(name, whole) for name, whole in held.items()}
    part = MoE.from_tensors(layer.options, tensors | added, layer.dtype)
    pairing.gather(part._parameters)
    return part.train(layer.training)


def agree(group: Group, prepare: Callable[[], Facts]) -> Facts:
    """All the ranks' `prepare()`. If it fails on any, or two ranks' facts differ, raise on every rank."""
    ready = dist.is_available() and dist.is_initialized()
    require(ready, "call torch.distributed.init_process_group before splitting a layer")
    is_group = group is None or isinstance(group, dist.ProcessGroup | int)  # a non-member is given a number
    require(is_group, f"group must be a process group; got {group!r}")
    require(dist.get_rank(group) >= 0, "this process is not a member of the group")
    reports: list[Any] = [None] * dist.get_world_size(group)
    try:
        facts = prepare()
    except Exception as error:
        dist.all_gather_object(reports, f"{type(error).__name__}: {error}", group)
        raise
    dist.all_gather_object(reports, facts, group)
    for rank, report in enumerate(reports):
        require(not isinstance(report, str), f"rank {rank} could not set up its layer: {report}")
    first: dict[str, tuple[int, Any]] = {}
    for rank, report in enumerate(reports):
        for name, value in report.items():
            other, known = first.setdefault(name, (rank, value))
            if value != known:
                raise ValueError(f"ranks {other} and {rank} disagree on {name}: {known} and {value}")
    return {name: value for name, (_, value) in first.items()}


def facts_of(layer: MoE) -> Facts:
    """Experts are compared by their first and last rows, which tell one checkpoint or seed from another."""
    tensors, options = layer.tensors, layer.options
    facts: Facts = {"the type": (str(layer.dtype), tensors["up"].device.type)}
    facts["the tensors"] = sorted(tensors.keys() - {"expert_map"})
    facts |= {
        f"the option {name}": repr(getattr(options, name))
        for name in options_with(*Stage)
        if name != "formats"
    }
    facts["the tensors that need gradients"] = sorted(name for name in tensors if tensors[name].requires_grad)
    for name, matrix in layer.matrices.items():
        code = matrix.format.code if isinstance(matrix, Packed) else "floats"
        facts[f"the form of {name}"] = (list(matrix.shape[-2:]), code)
    if tensors["up"].is_meta:
        return facts
    for name in tensors.keys() - {*EXPERT_TENSORS, "expert_map"}:
        facts[f"the checksum of {name}"] = _checksum([tensors[name]])
    rows = [tensors[name][:, [0, -1]].cpu() for name in ROUTED.matrices if name in tensors]
    places = tensors["expert_map"].tolist() if "expert_map" in tensors else range(len(rows[0]))
    for expert, place in enumerate(places):
        if 0 <= place < len(rows[0]):
            facts[f"the checksum of expert {expert}"] = _checksum(each[place] for each in rows)
    return facts


def _checksum(tensors: Iterable[Tensor]) -> str:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(as_bytes(tensor.detach().cpu()).numpy().data, total)
    return f"{total:08x}"

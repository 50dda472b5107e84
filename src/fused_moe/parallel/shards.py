"""What both kinds of parallel layer need at set-up: the role of each setting, and the ranks' agreement."""

import dataclasses
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fused_moe import pairing
from fused_moe.calls import by_token
from fused_moe.formats.packed import Packed
from fused_moe.module import MoE
from fused_moe.options import require
from fused_moe.parallel.exchange import Group
from fused_moe.spec import PLANE_NAMES


def _with_planes(*matrices: str) -> tuple[str, ...]:
    return tuple(name for matrix in matrices for name in PLANE_NAMES[matrix].values())


# Options and tensors, by where they act. One in no list could be lost or applied twice, so it is refused.
ROUTING = (
    "top_k", "score", "renormalize", "epsilon", "scale", "groups",
    "router", "router_bias", "select_bias", "expert_scale",
    "null_experts", "prune_below", "prune_renormalize", "capacity_factor",
)  # fmt: skip
EXPERT_OPTIONS = (
    "top_k",
    "activation",
    "weight_on_input",
    "formats",
    "quantize_activations",
    "batch_invariant",
)
EXPERT_TENSORS = (*_with_planes("gate", "up", "down"), "gate_bias", "up_bias", "down_bias")
ONCE_A_TOKEN = (
    "norm", "norm_epsilon", "norm_offset", "norm_weight", "norm_bias", "residual", "identity_experts",
    *_with_planes("shared_gate", "shared_up", "shared_down"), "shared_router",
)  # fmt: skip
KNOWN = frozenset((*ROUTING, *EXPERT_OPTIONS, *EXPERT_TENSORS, *ONCE_A_TOKEN, "expert_map"))
OUTPUTS = ("logits", "ids", "weights", "normed", "dropped")

Facts = dict[str, Any]  # what must be equal on all the ranks that state it


class Shard(nn.Module):
    """One rank's part of a layer. It refuses another rank's tensors, which have the same names and shapes."""

    local: MoE
    part: Tensor  # says whose tensors these are, and travels with them

    def _hold(self, local: MoE, group: Group, experts: Sequence[int] = ()) -> None:
        self.local, self.group, self.rank = local, group, dist.get_rank(group)
        self._part = [self.rank, dist.get_world_size(group), zlib.crc32(repr(experts).encode())]
        with torch.inference_mode(False):  # so that it counts the writes to it
            self.register_buffer("part", torch.tensor(self._part, device=local.tensors["up"].device))
        self._planned: object = None
        self.train(local.training)
        self._refresh()

    def _plan(self) -> None:
        """Derive what a call needs from the local layer's options and the names of its tensors."""
        raise NotImplementedError

    def owned(self, name: str) -> slice | list[int]:
        """The part of a local tensor's first axis that no lower rank has a copy of."""
        return slice(0 if self.rank else None)

    def _refresh(self) -> None:
        local, part = self.local, self.part
        writes = 0 if part.is_inference() else part._version
        if (outline := (writes, local.options, *local.tensors, *local._modules)) != self._planned:
            require_known(local, self)
            cause = "keep DistributedDataParallel and other broadcasts away from this layer"
            own = part.is_meta or part.tolist() == self._part
            require(own, f"the tensors of rank {self.rank} were overwritten with another rank's; {cause}")
            self._plan()
            self._planned = outline

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        if (part := state.get(f"{prefix}part")) is not None and (found := part.tolist()) != self._part:
            whose = f"rank {found[0]} of {found[1]}" if found[:2] != self._part[:2] else "another placement"
            raise ValueError(f"{prefix}local: rank {self.rank} was given the state_dict of {whose}")
        super()._load_from_state_dict(state, prefix, *others)


def in_use(layer: MoE) -> list[str]:
    """The names of a layer's tensors and submodules, and of its options that are not at their defaults."""
    plain = type(layer.options)(1)
    options = [
        field.name
        for field in dataclasses.fields(layer.options)
        if getattr(layer.options, field.name) != getattr(plain, field.name)
    ]
    return [*options, *layer.tensors, *dict(layer.named_children())]


def require_known(layer: MoE, owner: nn.Module) -> None:
    kind = type(owner).__name__
    require(isinstance(layer, MoE), f"{kind} takes a fused_moe.MoE; got {type(layer).__name__}")
    require(type(layer).forward is MoE.forward, f"{kind} would skip the forward of {type(layer).__name__}")
    require(not layer.spec.ranks, f"{kind} cannot split a layer that has adapters or a reduced rank")
    require(not layer._computes, f"{kind} cannot split a layer that uses parametrizations or pruning")
    unknown = [name for name in in_use(layer) if name not in KNOWN]
    require(not unknown, f"{kind} cannot split a layer that uses {', '.join(unknown)}")


def check_call(
    x: Any, logits: Any, ids: Any, weights: Any, valid: Any, protect: Any, outputs: Collection[str]
) -> dict[str, Tensor]:
    """The inputs that were given."""
    inputs = {"x": x, "logits": logits, "ids": ids, "weights": weights, "valid": valid, "protect": protect}
    listed = not isinstance(outputs, str) and all(name in OUTPUTS for name in outputs)
    require(listed, f"the outputs of a parallel layer may list {', '.join(OUTPUTS)}; got {outputs!r}")
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None or name == "x"}
    for name, tensor in given.items():
        require(isinstance(tensor, Tensor), f"{name} must be a tensor; got {type(tensor).__name__}")
    if "protect" in given:
        given["protect"] = by_token("protect", "boolean", given["protect"], given["x"])
    return given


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


def agree(group: Group, prepare: Callable[[], Facts]) -> None:
    """Run `prepare`. If it fails on any rank, or two ranks' facts differ, raise on every rank."""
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


def facts_of(layer: MoE) -> Facts:
    """Experts are compared by their first and last rows, which tell one checkpoint or seed from another."""
    tensors, options = layer.tensors, layer.options
    facts: Facts = {"the type": (str(layer.dtype), tensors["up"].device.type)}
    facts["the tensors"] = sorted(tensors.keys() - {"expert_map"})
    facts |= {f"the option {name}": repr(value) for name, value in vars(options).items() if name != "formats"}
    facts["the tensors that need gradients"] = sorted(name for name in tensors if tensors[name].requires_grad)
    for name, matrix in layer.matrices.items():
        code = matrix.format.code if isinstance(matrix, Packed) else "floats"
        facts[f"the form of {name}"] = (list(matrix.shape[-2:]), code)
    if tensors["up"].is_meta:
        return facts
    for name in tensors.keys() - {*EXPERT_TENSORS, "expert_map"}:
        facts[f"the checksum of {name}"] = _checksum([tensors[name]])
    rows = [tensors[name][:, [0, -1]].cpu() for name in ("gate", "up", "down") if name in tensors]
    places = tensors["expert_map"].tolist() if "expert_map" in tensors else range(len(rows[0]))
    for expert, place in enumerate(places):
        if 0 <= place < len(rows[0]):
            facts[f"the checksum of expert {expert}"] = _checksum(each[place] for each in rows)
    return facts


def _checksum(tensors: Iterable[Tensor]) -> str:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"

"""The steps that every file format shares: find a layer, check its tensors' names, and assemble it."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_moe.checkpoints.layouts import is_per_expert
from fused_moe.checkpoints.subset import Subset, Wanted
from fused_moe.checks import blaming, require
from fused_moe.core import pairing
from fused_moe.core.options import Activation, Options
from fused_moe.core.origin import Origin
from fused_moe.formats.packed import Packed, stack

# A decoder layer of the language model, and so not of a vision tower or a draft head.
LAYER = re.compile(
    r"(?:(?:model|language_model|backbone|transformer|thinker)\.)*(?:layers|blocks|blk)\.(\d+)\."
)


class Request(NamedTuple):
    """What to read of a source. `fused_moe.load` documents the fields."""

    layer: int | None
    device: torch.device
    dtype: torch.dtype | None
    block: bool
    experts: Wanted


class Outside(NamedTuple):
    """The settings of a block that is more than one launch. Its tensors have the roles of `OUTSIDE`."""

    shared_activation: Activation
    epsilon: float  # of its norms


class LayerData(NamedTuple):
    """What a reader returns and a writer takes: the arguments of `MoE.from_tensors`, or of a `Block`."""

    options: Options
    tensors: Mapping[str, Tensor | Packed]
    dtype: torch.dtype | None
    origin: Origin
    outside: Outside | None = None


class Unread(NamedTuple):
    """One of a layer's tensors in a file, found and checked but not yet read."""

    stored_name: str
    # Yields these experts' parts one at a time, each a `Tensor` or a `Quantized`, on the device or the CPU.
    # A tensor with no expert axis is read as expert 0.
    read: Callable[[Sequence[int], torch.device], Iterator[Any]]
    dtype: torch.dtype | None = None  # to convert to
    quantized: bool = False
    sharing: tuple[int, int] = (1, 1)  # `Format.experts` and `outer_experts`, as stored


def moe_layers(names: Iterable[str], marks: Sequence[str]) -> dict[int, set[str]]:
    """By index, the name prefixes of the decoder layers that hold one of the tensors `marks`."""
    stems = tuple(mark.removesuffix("weight") for mark in marks)  # quantised tensors have other suffixes
    found: dict[int, set[str]] = {}
    for match in filter(None, map(LAYER.match, names)):
        if match.string.startswith(stems, match.end()):
            found.setdefault(int(match[1]), set()).add(match[0])
    return found


def find_layer(source: str, names: Collection[str], marks: Sequence[str], layer: int | None) -> str:
    """The prefix of an MoE layer's tensors' names. `marks` starts with the router's."""
    found = moe_layers(names, marks)
    require(found, f"{source} has no MoE layer: no decoder layer has a tensor named like {marks[0]}")
    if layer is None or layer not in found:
        ordered = sorted(found)
        unbroken = len(ordered) == ordered[-1] - ordered[0] + 1 > 2
        listed = f"{ordered[0]} to {ordered[-1]}" if unbroken else ", ".join(map(str, ordered))
        dense = [match[0] for match in map(LAYER.match, names) if match and int(match[1]) == layer]
        remark = f", which has no {dense[0]}{marks[0]} and so is dense" if dense else ""
        raise ValueError(f"layer must be one of the MoE layers of {source} ({listed}); got {layer}{remark}")
    prefixes = sorted(found[layer])
    require(len(prefixes) == 1, f"{source} has layer {layer} more than once: {', '.join(prefixes)}")
    return prefixes[0]


def require_names(source: str, needed: Collection[str], held: Collection[str]) -> None:
    """The block must hold just the needed tensors, since ignoring another would change the result."""
    for wrong, message in (
        ([name for name in needed if name not in held], "lacks {}, which its config calls for"),
        ([name for name in held if name not in needed], "holds {}, which its config has no place for"),
    ):
        some = " and ".join(wrong[:1] + [f"{len(wrong) - 1} more"] * (len(wrong) > 1))
        require(not wrong, f"{source} {message.format(some)}")


def assemble(entries: Mapping[str, Unread], subset: Subset, device: torch.device) -> dict[str, Any]:
    """Copy the kept experts into new tensors, one at a time, so that memory peaks little above their size."""
    paired = all(name in entries and not entries[name].quantized for name in pairing.NAMES)
    tensors: dict[str, Any] = {}
    for name, entry in entries.items():
        kept = subset if is_per_expert(name) else Subset(1, [0])
        pieces, count = entry.read(kept.places, device), len(kept.places)
        if entry.quantized:
            with blaming(f"cannot load {entry.stored_name}"):
                tensors[name] = stack(pieces, count, device, kept.sharing(entry.sharing))
            continue
        for place, piece in enumerate(pieces):
            size, dtype = (count, *piece.shape), entry.dtype or piece.dtype
            if name not in tensors and paired and name in pairing.NAMES:
                tensors |= pairing.empty(size, dtype, device)
            elif name not in tensors:
                tensors[name] = torch.empty(size, dtype=dtype, device=device)
            tensors[name][place].copy_(piece)
    layer = {name: whole if is_per_expert(name) else whole[0] for name, whole in tensors.items()}
    return layer | subset.map_on(device)

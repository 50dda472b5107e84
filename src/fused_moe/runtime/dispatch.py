"""Makes a call through torch's dispatcher. An op's schema has no dicts, so names and options become text."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice
from fused_moe.core.call import Call
from fused_moe.core.options import Options
from fused_moe.core.roles import ROLES

# The arguments of `torch.ops.fused_moe.layer`: tensors, their names, the options' JSON, the outputs' names
Encoded = tuple[Sequence[Tensor], str, str, str]

library = torch.library.Library("fused_moe", "DEF")
library.define(
    "layer(Tensor[] tensors, str names, str options, str outputs) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LAYER = torch.ops.fused_moe.layer.default


def run(
    options: Options, tensors: Mapping[str, Tensor | None], outputs: Sequence[str] = ("y",)
) -> list[Tensor]:
    """Make a call, given as the fields of a `Call`. Tensors that are None are left out."""
    return _LAYER(*encode(options, tensors, outputs))


def encode(options: Options, tensors: Mapping[str, Tensor | None], outputs: Sequence[str]) -> Encoded:
    """A call as an op's arguments."""
    names, present = [], []
    for name, tensor in tensors.items():
        if tensor is not None:
            names.append(name)
            present.append(tensor)
    return present, " ".join(names), options._json, " ".join(outputs)


def decode(tensors: Sequence[Tensor], names: str, options: str, outputs: str) -> Call:
    """The inverse of `encode`."""
    keys, settings = _parse(names, options)
    return Call(settings, dict(zip(keys, tensors, strict=True)), tuple(outputs.split()))


@functools.lru_cache(maxsize=1024)
def _parse(names: str, options: str) -> tuple[list[str], Options]:
    keys = names.split()
    for name in keys:
        require_choice("a tensor's name", name, ROLES)
    require(len(set(keys)) == len(keys), f"names may list each tensor once; got {names!r}")
    require({"x", "logits"} & set(keys), "a call needs x or logits")
    return keys, Options.from_json(options)

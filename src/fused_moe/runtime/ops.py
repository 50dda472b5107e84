"""`torch.ops.fused_moe`: three short signatures, and `layer`, which takes every option."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_moe.core.options import Activation, Options
from fused_moe.runtime.library import Call, define
from fused_moe.runtime.plans import Recipe, recipe_of

_ROUTING = 'str score="softmax", bool renormalize=True, Tensor? select_bias=None, float scale=1.0'
_EXPERTS = "Tensor? gate, Tensor up, Tensor down"
_ACTIVATION = 'str activation="silu"'


@functools.lru_cache(maxsize=1024)
def _short_recipe(names: str, outputs: str, top_k: int, activation: str, *routing: Any) -> Recipe:
    fields = dict(zip(("score", "renormalize", "scale"), routing, strict=False))
    options = Options(top_k, activation=Activation(activation), **fields)
    return Recipe(options, tuple(names.split()), tuple(outputs.split()))


def _moe(
    x: Tensor,
    router: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    top_k: int,
    score: str = "softmax",
    renormalize: bool = True,
    select_bias: Tensor | None = None,
    scale: float = 1.0,
    activation: str = "silu",
) -> Call:
    names, tensors = "x router up down", [x, router, up, down]
    if gate is not None:
        names, tensors = names + " gate", [*tensors, gate]
    if select_bias is not None:
        names, tensors = names + " select_bias", [*tensors, select_bias]
    return _short_recipe(names, "y", top_k, activation, score, renormalize, scale), tensors


def _route(
    x: Tensor,
    router: Tensor | None,
    top_k: int,
    score: str = "softmax",
    renormalize: bool = True,
    select_bias: Tensor | None = None,
    scale: float = 1.0,
) -> Call:
    names, tensors = ("logits", [x]) if router is None else ("x router", [x, router])
    if select_bias is not None:
        names, tensors = names + " select_bias", [*tensors, select_bias]
    return _short_recipe(names, "ids weights", top_k, "silu", score, renormalize, scale), tensors


def _experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    activation: str = "silu",
) -> Call:
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ValueError(f"ids must be [..., K] with at least one choice; got {list(ids.shape)}")
    names, tensors = "x ids weights up down", [x, ids, weights, up, down]
    if gate is not None:
        names, tensors = names + " gate", [*tensors, gate]
    return _short_recipe(names, "y", int(ids.shape[-1]), activation), tensors


def _layer(tensors: Sequence[Tensor], names: str, options: str, outputs: str) -> Call:
    return recipe_of(names, options, outputs), tensors


def _only(outputs: list[Tensor]) -> Tensor:
    return outputs[0]


define(
    f"moe(Tensor x, Tensor router, {_EXPERTS}, int top_k, {_ROUTING}, {_ACTIVATION}) -> Tensor", _moe, _only
)
define(f"route(Tensor x, Tensor? router, int top_k, {_ROUTING}) -> (Tensor, Tensor)", _route, tuple)
define(f"experts(Tensor x, Tensor ids, Tensor weights, {_EXPERTS}, {_ACTIVATION}) -> Tensor", _experts, _only)
define("layer(Tensor[] tensors, str names, str options, str outputs) -> Tensor[]", _layer, list)
_LAYER = torch.ops.fused_moe.layer.default


def run_layer(tensors: dict[str, Tensor | None], options: str, outputs: str = "y") -> list[Tensor]:
    """Call `torch.ops.fused_moe.layer` on tensors named as in `spec`, leaving out those that are None.

    `options` is `Options.to_json()`, and `outputs` a list of names with spaces between them.
    """
    names, present = [], []
    for name, tensor in tensors.items():
        if tensor is not None:
            names.append(name)
            present.append(tensor)
    return _LAYER(present, " ".join(names), options, outputs)

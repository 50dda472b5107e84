"""`torch.ops.fused_moe`: three short signatures, and `layer`, which takes every option."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_moe.core.options import Activation, Options
from fused_moe.core.spec import principal
from fused_moe.runtime import compat
from fused_moe.runtime.autocast import cast_call
from fused_moe.runtime.autograd import differentiable
from fused_moe.runtime.dispatch import Encoded, decode, library
from fused_moe.runtime.plans import execute

_ROUTING = 'str score="softmax", bool renormalize=True, Tensor? select_bias=None, float scale=1.0'
_EXPERTS = "Tensor? gate, Tensor up, Tensor down"
_ACTIVATION = 'str activation="silu"'
_requires_grad = operator.attrgetter("requires_grad")
BINDERS: dict[str, Callable[..., Encoded]] = {}  # by op: turns its arguments into those of `layer`


@functools.lru_cache(maxsize=1024)
def _options(top_k: int, activation: str, *routing: Any) -> str:
    fields = dict(zip(("score", "renormalize", "scale"), routing, strict=False))
    return Options(top_k, activation=Activation(activation), **fields).to_json()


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
) -> Encoded:
    names, tensors = "x router up down", [x, router, up, down]
    if gate is not None:
        names, tensors = names + " gate", [*tensors, gate]
    if select_bias is not None:
        names, tensors = names + " select_bias", [*tensors, select_bias]
    return tensors, names, _options(top_k, activation, score, renormalize, scale), "y"


def _route(
    x: Tensor,
    router: Tensor | None,
    top_k: int,
    score: str = "softmax",
    renormalize: bool = True,
    select_bias: Tensor | None = None,
    scale: float = 1.0,
) -> Encoded:
    names, tensors = ("logits", [x]) if router is None else ("x router", [x, router])
    if select_bias is not None:
        names, tensors = names + " select_bias", [*tensors, select_bias]
    return tensors, names, _options(top_k, "silu", score, renormalize, scale), "ids weights"


def _experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    activation: str = "silu",
) -> Encoded:
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ValueError(f"ids must be [..., K] with at least one choice; got {list(ids.shape)}")
    names, tensors = "x ids weights up down", [x, ids, weights, up, down]
    if gate is not None:
        names, tensors = names + " gate", [*tensors, gate]
    return tensors, names, _options(int(ids.shape[-1]), activation), "y"


def _layer(*encoded: Any) -> Any:
    return encoded


def _implement(name: str, bind: Callable[..., Encoded], pack: Callable[[list[Tensor]], Any]) -> None:
    """`bind` turns an op's arguments into those of `layer`, and `pack` the outputs into its result."""
    BINDERS[name] = bind

    def real(*args: Any) -> Any:
        return pack(execute(*bind(*args)))

    def fake(*args: Any) -> Any:
        call = decode(*bind(*args))
        spec, first = call.describe(), principal(call.tensors)
        types = spec.output_types(first.shape[:-1])
        return pack([first.new_empty(size, dtype=dtype) for size, dtype in types])

    def autograd(keys: torch.DispatchKeySet, *args: Any) -> Any:
        encoded: Any = args if bind is _layer else bind(*args)
        if compat.has_tangents(encoded[0]):  # torch would drop them in silence
            raise NotImplementedError("fused_moe has no forward-mode derivative; use backward")
        if torch.is_grad_enabled() and any(map(_requires_grad, encoded[0])):
            return pack(differentiable(decode(*encoded)))
        if compat.only_device_is_left(keys):  # a second trip through the dispatcher would only cost time
            return pack(execute(*encoded))
        return compat.redispatch(getattr(torch.ops.fused_moe, name).default, keys, args)

    def autocast(device: str, *args: Any) -> Any:
        return pack(cast_call(decode(*bind(*args)), device))

    library.impl(name, real, "CompositeExplicitAutograd")
    library.impl(name, autograd, "Autograd", with_keyset=True)
    for device in ("cpu", "cuda"):
        library.impl(name, functools.partial(autocast, device), f"Autocast{device.upper()}")
    torch.library.register_fake(f"fused_moe::{name}", fake, lib=library)


def _define(schema: str, bind: Callable[..., Encoded], pack: Callable[[list[Tensor]], Any]) -> None:
    _implement(library.define(schema, tags=(torch.Tag.pt2_compliant_tag,)), bind, pack)


_only = operator.itemgetter(0)
_define(
    f"moe(Tensor x, Tensor router, {_EXPERTS}, int top_k, {_ROUTING}, {_ACTIVATION}) -> Tensor", _moe, _only
)
_define(f"route(Tensor x, Tensor? router, int top_k, {_ROUTING}) -> (Tensor, Tensor)", _route, tuple)
_define(
    f"experts(Tensor x, Tensor ids, Tensor weights, {_EXPERTS}, {_ACTIVATION}) -> Tensor", _experts, _only
)
_implement("layer", _layer, list)

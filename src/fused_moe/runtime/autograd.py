"""Ties the fused forward pass to the backward pass, in eager mode and under `torch.compile`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_moe.core.spec import FACTORS, INPUTS, Spec
from fused_moe.core.views import join
from fused_moe.reference.backward.layer import gradients
from fused_moe.reference.backward.projection import BOTH
from fused_moe.runtime.plans import Recipe, recipe_of

_library = torch.library.Library("fused_moe", "FRAGMENT")
# One opaque op, because the pass may read the routes on the host. `outputs` names the seeds.
_library.define(
    "layer_backward(Tensor[] tensors, str names, str options, Tensor ids, Tensor[] seeds, str outputs,"
    " str wanted) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def differentiable(recipe: Recipe, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run a call, and keep only its inputs and its routes."""
    return list(_Layer.apply(recipe, *tensors)[: len(recipe.outputs)])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(recipe.names, tensors, strict=True))
        outputs = recipe.outputs if "ids" in (*recipe.outputs, *named) else (*recipe.outputs, "ids")
        results = recipe.call(tensors, outputs)
        ids = named["ids"] if "ids" in named else results[outputs.index("ids")]
        kept = {name: tensor for name, tensor in named.items() if name not in _idle(named)}
        ctx.save_for_backward(ids, *kept.values())
        ctx.set_materialize_grads(False)
        ctx.recipe, ctx.kept, ctx.outputs = recipe, list(kept), outputs
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("fused_moe has no double backward, so create_graph must be False")
        (ids, *tensors), names = ctx.saved_tensors, ctx.recipe.names
        seeds = {name: seed for name, seed in zip(ctx.outputs, given, strict=True) if seed is not None}
        seeds.pop("ids", None)
        needs = dict(zip(names, ctx.needs_input_grad[1:], strict=True))
        wanted = [name for name in ctx.kept if needs[name]]
        if not seeds or not wanted:
            return (None,) * (1 + len(names))
        named = dict(zip(ctx.kept, tensors, strict=True))
        if joined := _split_by_autograd(named, wanted):
            wanted = [BOTH, *(name for name in wanted if name not in ("gate", "up"))]
        call = tensors, " ".join(named), ctx.recipe.options_json, ids, list(seeds.values()), " ".join(seeds)
        found = dict(zip(wanted, torch.ops.fused_moe.layer_backward(*call, " ".join(wanted)), strict=True))
        if joined:
            found |= {"gate": found[BOTH][:, joined[1]], "up": found[BOTH][:, joined[2]]}
        return None, *map(found.get, names)


def _split_by_autograd(named: dict[str, Tensor], wanted: list[str]) -> tuple[Tensor, slice, slice] | None:
    """Gate and up that were cut from one parameter get the halves of one gradient, for `views.split`."""
    halves = [named[name] for name in wanted if name in ("gate", "up")]
    if len(halves) < 2 or any(type(half) is not Tensor or half.is_leaf for half in halves):
        return None
    return join(named["gate"], named["up"])


def _idle(named: dict[str, Tensor]) -> tuple[str, ...]:
    """What has no gradient and is not needed for one. A training loop may then update it at any time."""
    router = ("router", "router_bias", *FACTORS["router"]) if "ids" in named or "logits" in named else ()
    return ("select_bias", *router, *(("expert_scale",) if "ids" in named else ()))


@contextlib.contextmanager
def _plain_autograd(device: torch.device) -> Iterator[None]:
    """An op may be entered with autograd switched off in the dispatcher, or with autocast on."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False),
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        yield


def _real(
    tensors: list[Tensor],
    names: str,
    options: str,
    ids: Tensor,
    seeds: list[Tensor],
    outputs: str,
    wanted: str,
) -> list[Tensor]:
    with _plain_autograd(ids.device):
        named = {name: tensor.detach() for name, tensor in zip(names.split(), tensors, strict=True)}
        sizes = ((0, each.shape[-1]) if name in INPUTS else each.shape for name, each in named.items())
        spec = _describe(names, options, tuple(sizes), tuple(each.dtype for each in tensors))
        if BOTH in wanted.split() and (joined := join(named["gate"], named["up"])):
            named[BOTH] = joined[0]
        found = gradients(spec, named, ids, dict(zip(outputs.split(), seeds, strict=True)), wanted.split())
        return [_own(found[name], named[name], seeds) for name in wanted.split()]


@functools.lru_cache(maxsize=1024)
def _describe(names: str, options: str, sizes: tuple[tuple[int, ...], ...], dtypes: tuple[Any, ...]) -> Spec:
    """Validating takes as long as ten launches, during which a GPU would idle."""
    stand_ins = [torch.empty(s, dtype=dtype, device="meta") for s, dtype in zip(sizes, dtypes, strict=True)]
    return recipe_of(names, options, "y" if "up" in names.split() else "ids").describe(stand_ins)[0]


def _own(gradient: Tensor, tensor: Tensor, seeds: list[Tensor]) -> Tensor:
    """An op's result has the layout that its fake kernel gives, and shares no memory with its arguments."""
    fits = (
        gradient.stride() == torch.empty_like(tensor, device="meta").stride()
        and not gradient.storage_offset()
    )
    own, *others = (each.untyped_storage().data_ptr() for each in (gradient, *seeds))
    if fits and own not in others:
        return gradient
    return torch.empty_like(tensor).copy_(gradient)


def _fake(tensors: list[Tensor], names: str, *others: Any) -> list[Tensor]:
    named = dict(zip(names.split(), tensors, strict=True))
    return [torch.empty_like(named[name]) for name in others[-1].split()]


_library.impl("layer_backward", _real, "CompositeExplicitAutograd")
torch.library.register_fake("fused_moe::layer_backward", _fake, lib=_library)

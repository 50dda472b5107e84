"""Ties the fused forward pass to the backward pass, in eager mode and under `torch.compile`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_moe.core.call import Call
from fused_moe.core.roles import INPUTS
from fused_moe.core.spec import Spec
from fused_moe.core.views import join
from fused_moe.reference.backward.experts import BOTH
from fused_moe.reference.backward.layer import gradients, idle, saved_outputs, wanted_of
from fused_moe.runtime import dispatch, registry
from fused_moe.runtime.backward.plans import experts

# One opaque op, because the fallback reads the routes on the host. Each list comes before its tensors' names.
dispatch.library.define(
    "layer_backward(Tensor[] tensors, str names, str options, Tensor[] saved, str saved_names,"
    " Tensor[] seeds, str seed_names, str wanted) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def differentiable(call: Call) -> list[Tensor]:
    """Make a call, and keep what its backward pass needs."""
    return list(_Layer.apply(call.options, tuple(call.tensors), call.outputs, *call.tensors.values()))


def recording(call: Call) -> Call:
    """The call that the forward pass makes when it records a gradient."""
    return call._replace(outputs=tuple(dict.fromkeys([*call.outputs, *saved_outputs(call.tensors)])))


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, names: Any, outputs: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = recording(Call(options, dict(zip(names, tensors, strict=True)), outputs))
        results = dict(zip(call.outputs, dispatch.run(*call), strict=True))
        kept = {name: tensor for name, tensor in call.tensors.items() if name not in idle(call.tensors)}
        ctx.kept, ctx.saved = list(kept), saved_outputs(names)
        ctx.save_for_backward(*kept.values(), *(results[name] for name in ctx.saved))
        ctx.set_materialize_grads(False)
        ctx.options, ctx.names, ctx.outputs, ctx.override = options, names, outputs, registry.OVERRIDE.get()
        return tuple(results[name] for name in outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("fused_moe has no double backward, so create_graph must be False")
        every = ctx.saved_tensors
        tensors, saved = dict(zip(ctx.kept, every, strict=False)), every[len(ctx.kept) :]
        seeds = {name: seed for name, seed in zip(ctx.outputs, given, strict=True) if seed is not None}
        seeds.pop("ids", None)
        needs = [name for name, needed in zip(ctx.names, ctx.needs_input_grad[3:], strict=True) if needed]
        if not seeds or not (wanted := wanted_of(tensors, needs)):
            return (None,) * (3 + len(ctx.names))
        # Autograd may run this in another thread, which knows nothing of a forced backend.
        with registry.override(**ctx.override._asdict()):
            results = torch.ops.fused_moe.layer_backward(
                *dispatch.encode(ctx.options, tensors, ())[:3],
                *(list(saved), " ".join(ctx.saved)),
                *(list(seeds.values()), " ".join(seeds)),
                " ".join(wanted),
            )
        found = dict(zip(wanted, results, strict=True))
        if BOTH in found and (joined := join(tensors["gate"], tensors["up"])):
            found |= {"gate": found[BOTH][:, joined[1]], "up": found[BOTH][:, joined[2]]}
        return None, None, None, *map(found.get, ctx.names)


@contextlib.contextmanager
def _plain_autograd(device: torch.device) -> Iterator[None]:
    """Undo what the op's caller may have set: autograd switched off in the dispatcher, or autocast."""
    with (
        torch.inference_mode(False),  # which switches autograd back on
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        yield


def _real(
    tensors: list[Tensor],
    names: str,
    options: str,
    saved: list[Tensor],
    saved_names: str,
    seeds: list[Tensor],
    seed_names: str,
    wanted: str,
) -> list[Tensor]:
    with _plain_autograd(tensors[0].device):
        named, by_output, by_seed = (
            {name: tensor.detach() for name, tensor in zip(keys.split(), values, strict=True)}
            for keys, values in ((names, tensors), (saved_names, saved), (seed_names, seeds))
        )
        sizes = ((0, each.shape[-1]) if name in INPUTS else each.shape for name, each in named.items())
        spec = _describe(names, options, tuple(sizes), tuple(each.dtype for each in tensors))
        if BOTH in wanted.split() and (joined := join(named["gate"], named["up"])):
            named[BOTH] = joined[0]
        found = gradients(
            spec, named, by_output, by_seed, wanted.split(), experts, registry.OVERRIDE.get().chunk
        )
        return [_own(found[name], named[name], seeds) for name in wanted.split()]


@functools.lru_cache(maxsize=1024)
def _describe(names: str, options: str, sizes: tuple[tuple[int, ...], ...], dtypes: tuple[Any, ...]) -> Spec:
    """Cached, because validating takes as long as ten launches, during which the GPU would idle."""
    stand_ins = [torch.empty(s, dtype=dtype, device="meta") for s, dtype in zip(sizes, dtypes, strict=True)]
    return dispatch.decode(stand_ins, names, options, "y" if "up" in names.split() else "ids").describe()


def _own(gradient: Tensor, tensor: Tensor, seeds: list[Tensor]) -> Tensor:
    """The gradient, copied unless it has the fake kernel's layout and shares no memory with a seed."""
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


dispatch.library.impl("layer_backward", _real, "CompositeExplicitAutograd")
torch.library.register_fake("fused_moe::layer_backward", _fake, lib=dispatch.library)

"""`--lora`: what adapters on every expert matrix add to the layer's time."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_moe.bench import timing
from fused_moe.bench.results import Adapted
from fused_moe.bench.workload import Batch, Layer
from fused_moe.core.roles import ADAPTERS
from fused_moe.nn.moe import MoE

_SECONDS = 0.05
LORA = "lora"  # its name among the contenders


def with_adapters(layer: MoE, rank: int, slots: int) -> MoE:
    """A layer of the same weights. Each update is half as large as its matrix, so a missing one shows."""
    adapted = MoE.from_tensors(layer.options, layer.tensors, layer.dtype)
    adapted.reserve_lora(slots, rank)
    generator = torch.Generator(layer.tensors["up"].device).manual_seed(0)
    for name, tensor in adapted.tensors.items():
        if name in ADAPTERS and tensor.ndim == 1:
            tensor.fill_(0.5)
        elif name in ADAPTERS:
            tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)
    return adapted


def _chosen(x: Tensor, slots: int) -> Tensor:
    """Each adapter gets a run of tokens, as a sequence would give it."""
    return torch.arange(len(x), device=x.device) * slots // len(x)


def divided(adapted: MoE, slots: int, x: Tensor) -> Layer:
    """The layer for calls as long as `x`, with their tokens divided among its adapters."""
    return functools.partial(adapted, adapters=_chosen(x, slots)) if slots > 1 else adapted


@torch.no_grad()
def measure(plain: Sequence[MoE], adapted: Sequence[MoE], rank: int, slots: int, batch: Batch) -> Adapted:
    """Check the adapted layers against float64, then time both kinds in turn."""
    x = batch.inputs[0]
    chosen, layers = _chosen(x, slots), [divided(layer, slots, x) for layer in adapted]
    top_k, used = adapted[0].options.top_k, chosen.unique().tolist()
    expected = torch.cat(
        [batch.weights.exact(x[chosen == slot], top_k, adapted[0].lora(slot)) for slot in used]
    )
    error = batch.judge([layers[0](x)], expected=[expected])
    rounds = [
        [timing.measure(batch.calls(each), x.device, _SECONDS) for each in (plain, layers)] for _ in range(2)
    ]
    without, with_them = (min(each.median for each in times) for times in zip(*rounds, strict=True))
    return Adapted(rank, slots, error, without, with_them)

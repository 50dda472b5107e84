"""Noisy top-k gating: in training, the layer routes on its logits plus Gaussian noise."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_moe.checks import require
from fused_moe.core.call import inputs_of
from fused_moe.nn.moe import MoE
from fused_moe.reference import routing
from fused_moe.reference.products import exact_linear


class NoisyTopK(nn.Module):
    """Wraps a layer. The noise comes from torch's generator for x's device, and there is none in eval mode.

    std      of the noise
    learned  multiply it by `softplus(noise_router @ x)`, where `noise_router` [E, H] starts at zero
    """

    def __init__(self, layer: MoE, std: float = 1.0, *, learned: bool = False) -> None:
        super().__init__()
        require(isinstance(layer, MoE), f"NoisyTopK takes a fused_moe.MoE; got {type(layer).__name__}")
        require("router" in layer.tensors, "NoisyTopK needs a layer with a router")
        require(isinstance(std, int | float) and 0 <= std < math.inf, f"std must be 0 or more; got {std!r}")
        self.layer, self.std, self._spec = layer, std, layer.spec
        self.noise_router = nn.Parameter(torch.zeros_like(layer.tensors["router"])) if learned else None

    def forward(
        self,
        x: Tensor,
        *,
        valid: Tensor | None = None,
        adapters: Tensor | None = None,
        protect: Tensor | None = None,
        outputs: Sequence[str] = (),
    ) -> Any:
        """As the layer's own. The "logits" among the outputs include the noise."""
        logits = self._logits(x, valid, adapters) if self.training else None
        return self.layer(x, logits=logits, valid=valid, adapters=adapters, protect=protect, outputs=outputs)

    def _logits(self, x: Tensor, valid: Tensor | None, adapters: Tensor | None) -> Tensor:
        spec, tensors = self._spec, self.layer.tensors
        require(x.shape[-1:] == (spec.shape.hidden,), f"x must be [..., {spec.shape.hidden}]")
        tensors |= inputs_of(x, adapters=adapters)
        if valid is not None:  # NaN in the padding would reach the router's gradient
            x = x.masked_fill(routing.is_padding(x, valid), 0)
        with torch.autocast(x.device.type, enabled=False):
            normed = x if spec.options.norm is None else routing.normalize(spec, {**tensors, "x": x})
            logits = routing.logits_of(spec, normed, tensors)
            noise = torch.randn_like(logits) * self.std
            if self.noise_router is not None:
                noise = noise * F.softplus(exact_linear(normed, self.noise_router))
        return logits + noise

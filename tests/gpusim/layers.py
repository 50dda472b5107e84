"""Random layers at real sizes, made quickly: a few experts repeat, each copy at an address of its own."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from fused_moe.bench.adapters import with_adapters
from fused_moe.bench.weights import Weights, random_weights
from fused_moe.core.spec import Shape
from fused_moe.formats.packed import pack
from tests.support import schemes


class Layer:
    """A `scheme` of the tests replaces the shape's format. With a `rank`, every matrix has an adapter."""

    def __init__(self, shape: Shape, scheme: str = "", rank: int = 0) -> None:
        self.shape, generator = shape, torch.Generator().manual_seed(0)
        # A scheme's widths repeat every three or four experts.
        distinct = min(shape.experts, 12 if scheme else 7 if shape.hidden * shape.width < 1 << 24 else 3)
        few = random_weights(replace(shape, experts=distinct), generator)
        which, matrices = torch.arange(shape.experts) % distinct, dict(few.matrices)
        if scheme:
            torch.manual_seed(0)
            matrices = {name: pack(schemes.random(scheme, *each.shape)) for name, each in matrices.items()}
        if shape.format or scheme:
            matrices |= {name: matrices[name][which] for name in ("gate", "up")}
        else:
            both = torch.cat((matrices["gate"], matrices["up"]), 1)[which]
            matrices["gate"], matrices["up"] = both.chunk(2, 1)
        matrices["down"] = matrices["down"][which]
        router = F.normalize(torch.randn(shape.experts, shape.hidden, generator=generator), dim=1)
        self.weights = Weights(router.to(few.router.dtype), matrices, few.quantize_activations)
        module = self.weights.layer(shape.top_k)
        self.module = (with_adapters(module, rank, 1) if rank else module).requires_grad_(False)
        self.adapter = self.module.lora(0) if rank else None
        # The worst row's error that rounding explains.
        self.tolerance = 0.08 if few.quantize_activations else 0.015

    def tokens(self, count: int) -> torch.Tensor:
        """Of several draws, the one that chooses the usual number of distinct experts."""
        shape, router, generator = self.shape, self.weights.router, torch.Generator().manual_seed(count)
        usual = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** count)

        def oddity(x: torch.Tensor) -> float:
            return abs(F.linear(x, router).topk(shape.top_k).indices.unique().numel() - usual)

        draws = max(1, min(32, 1024 // count))
        return min(torch.randn(draws, count, shape.hidden, generator=generator).to(router.dtype), key=oddity)

    def error(self, x: torch.Tensor, y: torch.Tensor, rows: int = 64) -> float:
        """The worst of evenly spread rows against float64, by its norm. NaN if any output is not finite."""
        if not y.isfinite().all():
            return float("nan")
        step = max(1, len(x) // rows)
        right = self.weights.exact(x[::step], self.shape.top_k, self.adapter)
        return ((y[::step] - right).norm(dim=1) / right.norm(dim=1)).max().item()

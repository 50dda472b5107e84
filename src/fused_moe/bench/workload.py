"""Random layers and inputs to time, and the check that comes before any timing."""

import copy
import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.bench.routes import Routing, require_steerable, uniform
from fused_moe.bench.weights import Weights, random_weights, weight_bytes
from fused_moe.checks import require
from fused_moe.core.spec import MAX_TOKENS, Shape

Layer = Callable[[Tensor], Tensor]

# The most that any one token's output may be off, relative to its norm.
TOLERANCE = {torch.bfloat16: 0.025, torch.float16: 0.004, torch.float32: 1e-4}
_COARSE_TOLERANCE = 0.1  # with activations of 8 bits: two roundings to FP8 leave about 5%
_CPU_CACHE = 32 << 20
_CACHE_TURNS = 3  # how often the cache is overwritten before a weight is read again
MAX_LAYERS = 32


class WrongOutput(ArithmeticError):
    """A layer's output is too far from the float64 result."""


def call_bytes(shape: Shape, tokens: int) -> int:
    """An estimate of what making one input and running any contender on it takes."""
    values = 6 * (shape.hidden + shape.experts) + shape.top_k * (shape.hidden + 3 * shape.width)
    return tokens * (values + 3 * shape.shared_width) * getattr(torch, shape.dtype).itemsize


def free_bytes(device: torch.device) -> float:
    """What a GPU has free, or all the memory of a CPU."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def require_room(shape: Shape, tokens: int, device: torch.device) -> None:
    """Raise a ValueError unless one layer, a call of it and its check fit on the device."""
    require(1 <= tokens <= MAX_TOKENS, f"tokens must be from 1 to {MAX_TOKENS}; got {tokens}")
    check = 24 * shape.hidden * shape.width + 64 * tokens * (shape.hidden + shape.width + shape.shared_width)
    needed = (weight_bytes(shape, shape.experts) + call_bytes(shape, tokens) + check) / 1e9
    free = free_bytes(device) / 1e9
    require(needed < free, f"this layer needs {needed:.1f} GB at {tokens} tokens; {device} has {free:.1f} GB")


@dataclass
class Batch:
    """Inputs of one length, each with routes of its own. Call i runs on layer i, modulo their number."""

    weights: Weights
    inputs: list[Tensor]
    ids: list[Tensor]  # the experts that each input chooses
    depth: int  # layers that the calls rotate through

    def calls(self, layers: Sequence[Layer]) -> list[Callable[[], Tensor]]:
        """One for each input."""
        return [functools.partial(layers[i % self.depth], x) for i, x in enumerate(self.inputs)]

    def check(self, layers: Sequence[Layer], coarse: bool = False) -> float:
        """Run the first calls and return the worst token's error, or raise `WrongOutput`.

        `coarse` says that these layers quantise their activations, whether or not the shape asks for it.
        """
        return self.judge([call() for call in self.calls(layers)[:2]], coarse)

    def judge(
        self, outputs: Sequence[Tensor], coarse: bool = False, expected: Sequence[Tensor] = ()
    ) -> float:
        """As `check`, for outputs that the calls already gave. It overwrites them."""
        errors = []
        for y, right in zip(outputs, expected or self._expected, strict=False):
            errors.append(((y - right).norm(dim=1) / right.norm(dim=1)).max())
            y.fill_(math.nan)  # or the allocator would hand a right answer to a layer that writes nothing
        error, tolerance = torch.stack(errors).max().item(), TOLERANCE[self.inputs[0].dtype]
        if coarse or self.weights.quantize_activations:
            tolerance = _COARSE_TOLERANCE
        if not error <= tolerance:
            raise WrongOutput(f"wrong output: a token is off by {error:.3g} of its norm; {tolerance} passes")
        return error

    @functools.cached_property
    def _expected(self) -> Sequence[Tensor]:
        tokens, top_k = self.ids[0].shape
        return self.weights.exact(torch.cat(self.inputs[:2]), top_k).float().split(tokens)


class Workload:
    """Copies of one random layer, enough of them that no call finds its weights in the cache.

    `shortest` is the least token count that will be asked for: longer calls need fewer copies.
    `most` caps the copies.
    """

    def __init__(
        self, shape: Shape, device: torch.device | str, shortest: int = 1, most: int = MAX_LAYERS
    ) -> None:
        self.shape, self.device = shape, torch.device(device)
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._cache, room = _CPU_CACHE, min(free_bytes(self.device) / 3, 4 << 30)
        if self.device.type == "cuda":
            self._cache = torch.cuda.get_device_properties(self.device).L2_cache_size
            room = free_bytes(self.device) / 3  # some peers keep a reordered copy
        require_room(shape, shortest, self.device)
        size = weight_bytes(shape, shape.experts)
        first = random_weights(shape, self._generator)
        copies = min(self._depth(shortest), int(room / size), most)
        self.weights = [first, *(copy.deepcopy(first) for _ in range(copies - 1))]
        self.layers = [weights.layer(shape.top_k) for weights in self.weights]

    def is_cold(self, batch: Batch) -> bool:
        """Whether the batch's weights leave the cache between uses. Those of a tiny layer do not."""
        read = weight_bytes(self.shape, batch.ids[0].unique().numel())
        return batch.depth * read >= _CACHE_TURNS * self._cache

    def batch(self, tokens: int, routing: Routing = uniform, most: int = MAX_LAYERS) -> Batch:
        """At most `most` calls: many if they are short, so that the graph's own launch adds little."""
        depth = min(self._depth(tokens), len(self.layers), most)
        wanted = min(4e9 / self._bytes(tokens), 8192 / tokens) if self.device.type == "cuda" else 4
        count = min(depth * math.ceil(max(wanted, 2) / depth), most // depth * depth)
        generator = torch.Generator().manual_seed(tokens)
        self._generator.manual_seed(tokens)
        if self.shape.experts > self.shape.hidden:
            require_steerable(self.shape, routing)
            pairs = [self._unsteered(tokens) for _ in range(count)]
        else:
            pairs = [self._steered(routing(self.shape, tokens, generator)) for _ in range(count)]
        return Batch(self.weights[0], [x for x, _ in pairs], [ids for _, ids in pairs], depth)

    def _bytes(self, tokens: int) -> float:
        """What a call reads on average under uniform routing."""
        experts, top_k = self.shape.experts, self.shape.top_k
        return weight_bytes(self.shape, experts * (1 - (1 - top_k / experts) ** tokens))

    def _depth(self, tokens: int) -> int:
        return 1 + math.ceil(_CACHE_TURNS * self._cache / self._bytes(tokens))

    def _normal(self, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device).normal_(generator=self._generator)

    def _steered(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Random tokens for which the router chooses `ids`, by a margin that survives rounding."""
        router = self.weights[0].router
        x = self._normal(len(ids), self.shape.hidden)
        logits = F.linear(x, router.float())
        chosen = 2 + self._normal(*ids.shape).sigmoid()
        wanted = logits.clamp(max=1.5).scatter_(1, ids.to(self.device), chosen)
        return x.addmm_(wanted - logits, router.float()).to(router.dtype), ids

    def _unsteered(self, tokens: int) -> tuple[Tensor, Tensor]:
        """With too few dimensions to steer by, keep the random tokens that are furthest from a tie."""
        router, top_k = self.weights[0].router, self.shape.top_k
        x = self._normal(16 * tokens + 64, self.shape.hidden, dtype=router.dtype)
        logits, ids = F.pad(F.linear(x.float(), router.float()), (0, 1), value=-math.inf).topk(top_k + 1)
        clearest = (logits[:, -2] - logits[:, -1]).topk(tokens).indices
        return x[clearest], ids[clearest, :top_k].cpu()

"""Which experts the tokens of a benchmark choose."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Generator, Tensor

from fused_moe.checks import require
from fused_moe.core.spec import Shape

# Draws [tokens, top_k] expert ids on the CPU, distinct within each row.
Routing = Callable[[Shape, int, Generator], Tensor]

_SKEW = 0.8  # gives Granite's busiest expert about three times the mean load, as real text does


def uniform(shape: Shape, tokens: int, generator: Generator) -> Tensor:
    return _draw(torch.ones(shape.experts, device="cpu"), shape.top_k, tokens, generator)


def skewed(shape: Shape, tokens: int, generator: Generator) -> Tensor:
    """The experts' popularity is log-normal."""
    ranks = torch.randperm(shape.experts, generator=generator, device="cpu")
    popularity = (_SKEW * torch.special.ndtri((ranks + 0.5) / shape.experts)).exp()
    return _draw(popularity, shape.top_k, tokens, generator)


def _draw(popularity: Tensor, top_k: int, tokens: int, generator: Generator) -> Tensor:
    return torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)


class Recorded:
    """A model's own routes. Each call replays consecutive tokens of one of its layers.

    The file holds expert ids as [layers, tokens, top_k] or [tokens, top_k], one tensor for each text.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            texts = load(path.read_bytes())
        except SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from None
        require(texts, f"{path} holds no tensors")
        for name, ids in texts.items():
            fits = ids.ndim in (2, 3) and ids.numel() and not (ids.is_floating_point() or ids.is_complex())
            require(fits, f"{path}: {name} must be integers of shape [layers, tokens, top_k]")
        parts = [ids.long().view(-1, *ids.shape[-2:]) for _, ids in sorted(texts.items())]
        require(len({ids.shape[::2] for ids in parts}) == 1, f"{path}: its tensors differ in layers or top_k")
        self.ids = torch.cat(parts, 1)
        require(self.ids.min() >= 0, f"{path} holds a negative expert id")
        require(self.ids.sort().values.diff().all(), f"{path}: a token chooses one expert twice")

    def check(self, shape: Shape) -> None:
        top_k, highest = self.ids.shape[-1], int(self.ids.max())
        require(top_k == shape.top_k, f"{self.path} has top_k {top_k}; the layer has {shape.top_k}")
        require(highest < shape.experts, f"{self.path} names expert {highest}; the layer has {shape.experts}")

    def __call__(self, shape: Shape, tokens: int, generator: Generator) -> Tensor:
        self.check(shape)
        layers, length, _ = self.ids.shape
        layer, start = (
            int(torch.randint(size, (), generator=generator, device="cpu")) for size in (layers, length)
        )
        return self.ids[layer, torch.arange(start, start + tokens, device="cpu") % length]


def require_steerable(shape: Shape, routing: Routing) -> None:
    """Inputs can dictate the routes only if they have a dimension for each expert."""
    free = routing is uniform or shape.experts <= shape.hidden
    require(free, "a layer with more experts than its hidden size takes uniform routing only")


def routing_from(name: str, shape: Shape) -> Routing:
    """The routing called "uniform" or "skewed", or the one recorded in the file `name`."""
    if name in (named := {"uniform": uniform, "skewed": skewed}):
        require_steerable(shape, named[name])
        return named[name]
    require(Path(name).is_file(), f"routing must be uniform, skewed or a file; there is no file {name}")
    recorded = Recorded(Path(name))
    recorded.check(shape)
    require_steerable(shape, recorded)
    return recorded

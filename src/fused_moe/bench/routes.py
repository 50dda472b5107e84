"""Which experts the tokens of a benchmark choose."""

import functools
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from fused_moe.checkpoints.routes import read_routes
from fused_moe.checks import require
from fused_moe.core.files import local_path
from fused_moe.core.spec import Shape

# Draws [tokens, top_k] expert ids on the CPU, distinct within each row.
Routing = Callable[[Shape, int, Generator], Tensor]

_SKEW = 0.8  # gives Granite's busiest expert about three times the mean load, as real text does


def uniform(shape: Shape, tokens: int, generator: Generator) -> Tensor:
    """All experts are equally popular."""
    return _draw(torch.ones(shape.experts, device="cpu"), shape.top_k, tokens, generator)


def skewed(shape: Shape, tokens: int, generator: Generator) -> Tensor:
    """The experts' popularity is log-normal."""
    places = torch.randperm(shape.experts, generator=generator, device="cpu")
    popularity = (_SKEW * torch.special.ndtri((places + 0.5) / shape.experts)).exp()
    return _draw(popularity, shape.top_k, tokens, generator)


def _draw(popularity: Tensor, top_k: int, tokens: int, generator: Generator) -> Tensor:
    return torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)


def _replay(ids: Tensor, shape: Shape, tokens: int, generator: Generator) -> Tensor:
    """Consecutive tokens of one layer of a model's own routes, `ids` [layers, length, top_k]."""
    layer, start = (int(torch.randint(size, (), generator=generator, device="cpu")) for size in ids.shape[:2])
    return ids[layer, torch.arange(start, start + tokens, device="cpu") % ids.shape[1]]


def require_steerable(shape: Shape, routing: Routing) -> None:
    """Inputs can dictate the routes only if they have a dimension for each expert."""
    free = routing is uniform or shape.experts <= shape.hidden
    require(free, "a layer with more experts than its hidden size takes uniform routing only")


def routing_from(name: str, shape: Shape) -> Routing:
    """The routing called "uniform" or "skewed", or the one recorded in the file `name`."""
    routing: Routing | None = {"uniform": uniform, "skewed": skewed}.get(name)
    if routing is None:
        path = local_path(name)
        require(path.is_file(), f"routing must be uniform, skewed or a file; there is no file {name}")
        ids = read_routes(path)
        top_k, highest = ids.shape[-1], int(ids.max())
        require(top_k == shape.top_k, f"{path} has top_k {top_k}; the layer has {shape.top_k}")
        require(highest < shape.experts, f"{path} names expert {highest}; the layer has {shape.experts}")
        routing = functools.partial(_replay, ids)
    require_steerable(shape, routing)
    return routing

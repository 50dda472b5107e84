"""`tune --backward`: the backward kernel's moves, and the jobs that compile, check and time its configs."""

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fused_moe.bench import routes, timing
from fused_moe.bench.weights import random_weights
from fused_moe.bench.workload import WrongOutput
from fused_moe.config import backward, tables
from fused_moe.config.backward import TILES, BackwardConfig
from fused_moe.config.config import Card
from fused_moe.core.call import Call
from fused_moe.core.roles import MATRICES, SAVED
from fused_moe.core.shapes import plain_call
from fused_moe.core.spec import Shape
from fused_moe.reference.backward import experts as reference
from fused_moe.runtime import registry
from fused_moe.runtime.backward import plans
from fused_moe.runtime.backward.examples import Example, example
from fused_moe.tuning.harness import Harness, poisoned_allocations
from fused_moe.tuning.neighbours import Change, flip, resize, scale
from fused_moe.tuning.search import Space

if TYPE_CHECKING:
    from fused_moe.runtime.offline import Resources

_TOLERANCE = 0.03  # of a gradient's norm: a few roundings to 16 bits
_SAMPLED = 61  # every so many elements of a gradient are compared. It is prime, so they fall in every tile

# A short budget ends before the moves do, so the likeliest wins come first.
MOVES: dict[str, Change] = {
    "more programs": resize(programs=1),
    "fewer programs": resize(programs=-1),
    "fewer rows": lambda config: {"rows": config.rows // 2, "tail": 0},
    "more rows": scale("rows", 2),
    "tail": lambda config: {"tail": 0 if config.tail else config.rows // 2},
    "tma": flip("tma"),
    "ahead": flip("ahead"),
    "shorter sweep": scale("sweep", 0.5),
    "longer sweep": scale("sweep", 2),
    **{f"narrower {name}": resize(name, n=0.5) for name in TILES},
    **{f"wider {name}": resize(name, n=2) for name in TILES},
    **{f"finer {name}": resize(name, k=0.5, stages=2) for name in TILES},
    **{f"deeper {name}": resize(name, k=2, stages=-1) for name in TILES},
    "fewer outer rows": scale("outer_rows", 0.5),
    "more outer rows": scale("outer_rows", 2),
    "warps": lambda config: {"warps": 8 if config.warps == 4 else 4},
    "larger group": scale("group", 4),
    "smaller group": scale("group", 0.25),
}


def serves(config: BackwardConfig, card: Card, shape: Shape, tokens: int) -> bool:
    """Whether the tuner may give `config` to a bucket."""
    try:
        backward.check(config, card, shape)
    except ValueError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def around(
    config: BackwardConfig, card: Card, shape: Shape, tokens: int
) -> tuple[tuple[str, BackwardConfig], ...]:
    """Each move's name and the legal config that it leads to."""
    found = []
    for name, change in MOVES.items():
        # Quantised matrices are frozen, so their layer never runs the loop of a gradient.
        if shape.format and ("outer" in name or "sweep" in name or name == "tma"):
            continue
        moved = replace(config, **change(config))
        with suppress(ValueError):
            backward.check(moved, replace(card, shared=1 << 30), shape)  # `fit` makes room
            found.append((name, backward.fit(moved, card, shape)))
    return tuple((name, each) for name, each in found if each != config and serves(each, card, shape, tokens))


SPACE = Space(backward.heuristic, around, serves, tables.BACKWARD)


@dataclass(frozen=True)
class BackwardHarness(Harness):
    """It times the experts' backward pass of the plain layer, with every gradient that it can have."""

    forces = "backward"

    def _compile(self, config: Any, tokens: int) -> "Resources":
        from fused_moe.runtime import offline

        given = _example(Call(*plain_call(self.shape, 2)), "meta")
        return offline.resources(offline.compile_backward(self.card, config, given), self.card)

    def prepare(self) -> None:
        _layer(self.shape, self.device)

    def check(self, tokens: int, config: Any) -> None:
        given = _inputs(self.shape, self.device, tokens, 0)
        if self.device.type == "cuda":  # before the timeout starts, in case the disk cache has missed
            with registry.override(backend="triton", backward=config):
                given.plan().compile()
        with self._running(config), poisoned_allocations():
            found = plans.experts(*given)
        for name, expected in _expected(self.shape, self.device, tokens).items():
            error = float((_sample(found[name]) - expected).norm() / expected.norm())
            if not (error < _TOLERANCE and found[name].isfinite().all()):
                raise WrongOutput(f"the gradient of {name} is wrong")

    def _timed_calls(self, tokens: int, config: Any) -> timing.Calls:
        return [functools.partial(_discarding, _inputs(self.shape, self.device, tokens, n)) for n in range(2)]

    def _check_replay(self, tokens: int, graph: timing.Graph) -> None:
        """These calls keep no gradient to check."""


def _discarding(given: Example) -> None:
    """Run the pass and free its gradients, so that a graph holds only one set of them."""
    plans.experts(*given)


def _example(call: Call, device: Any) -> Example:
    """As in a patched model, float gate and up get one gradient."""
    trained = [] if call.options.formats else [name for name in MATRICES if name in call.tensors]
    found = example(call, trained, device)
    if "gate" not in found.wanted:
        return found
    return found._replace(wanted=[reference.BOTH, *(n for n in found.wanted if n not in ("gate", "up"))])


@functools.cache
def _layer(shape: Shape, device: torch.device) -> Any:
    return random_weights(shape, torch.Generator(device).manual_seed(0)).layer(shape.top_k)


@functools.lru_cache(maxsize=4)
def _inputs(shape: Shape, device: torch.device, tokens: int, turn: int) -> Example:
    """Turns alternate between skewed and uniform routes, so that a winner is good at both."""
    layer, generator = _layer(shape, device), torch.Generator(device).manual_seed(tokens)
    x = torch.empty(tokens, shape.hidden, dtype=layer.dtype, device=device)
    given = _example(Call(layer.options, {"x": x, **layer.tensors}), device)
    for name in (name for name in ("x", "weights", "d_y", *SAVED) if name in given.tensors):
        given.tensors[name].normal_(generator=generator)
    routing = routes.uniform if turn % 2 else routes.skewed
    given.tensors["ids"].copy_(routing(shape, tokens, torch.Generator("cpu").manual_seed(tokens)))
    return given


@functools.cache
def _expected(shape: Shape, device: torch.device, tokens: int) -> dict[str, Tensor]:
    given = _inputs(shape, device, tokens, 0)
    with torch.no_grad():
        found = reference.gradients(given.spec, plans.operands(*given)[0], given.wanted)
    return {name: _sample(gradient) for name, gradient in found.items()}


def _sample(gradient: Tensor) -> Tensor:
    return gradient.flatten()[:: _SAMPLED if gradient.numel() > 1 << 20 else 1].float()

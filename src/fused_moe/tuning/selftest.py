"""The checks of `fused-moe check`. Each runs the kernel on a small random layer, and compares with float64.

They raise when something is wrong, and run in a `Pool`, so that a fault or a hang ends only their process.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fused_moe.bench import adapters, routes, timing
from fused_moe.bench.pool import watched
from fused_moe.bench.presets import PRESETS
from fused_moe.bench.weights import Weights
from fused_moe.bench.workload import Batch, Workload, WrongOutput
from fused_moe.core.roles import FACTORS
from fused_moe.core.shapes import FORMATS
from fused_moe.core.spec import Shape
from fused_moe.nn.moe import MoE
from fused_moe.runtime import registry
from fused_moe.tuning.harness import poisoned_allocations

REPLAYS = 1000
BUSY_SIDE = 4096  # of the matrices that the other stream multiplies
_RANK = 16
_GRADIENT_TOLERANCE = 0.03  # of a gradient's norm: a few roundings to 16 bits


class Check(NamedTuple):
    """One function of this module, on one layer and call."""

    function: Callable[[MoE, Batch], None]
    shape: Shape
    tokens: int

    def run(self, device: torch.device, timeout: float) -> None:
        """`timeout` is in seconds, and includes compiling."""
        workload = Workload(self.shape, device, most=1)
        batch = workload.batch(self.tokens, routes.skewed, most=2 if device.type == "cuda" else 1)
        with watched(timeout), registry.backend("triton"), torch.no_grad():
            self.function(workload.layers[0], batch)


def checks(device: torch.device) -> Iterator[Check]:
    """The slowest to compile come first. The interpreter gets tiny layers, and has no graphs."""
    gpu = device.type == "cuda"
    plain = PRESETS["granite-1b" if gpu else "tiny"]
    # The schedule for few tokens, then the other one with short tiles and with long ones.
    counts = one, some, many = (1, 40, 1500) if gpu else (1, 10, 80)

    def of(format: str) -> Shape:
        return replace(plain, format=FORMATS[format])

    yield from (Check(backward, shape, many) for shape in (plain, of("int4")))
    yield from (Check(adapted, plain, tokens) for tokens in (one, many))
    for format in ("none", "int4", "fp8-a8", "int8-a8", "mxfp4"):
        yield from (Check(forward, of(format), tokens) for tokens in counts)
    yield from (Check(forward, shape, some) for shape in (of("int3"), of("nf4")))
    yield Check(forward, replace(plain, dtype="float16", shared_width=plain.width), 4)
    if gpu:  # experts this narrow take both products in one item
        yield from (Check(forward, replace(plain, width=128, experts=128), tokens) for tokens in (4, many))
        yield Check(forward, of("int4"), 256)  # in tiles of 80 rows, on Hopper
        yield from (Check(replays, plain, tokens) for tokens in counts)
    yield Check(fresh_thread, plain, many)


def forward(layer: MoE, batch: Batch) -> None:
    """The layer's ordinary call."""
    with poisoned_allocations():
        outputs = [call() for call in batch.calls([layer])]
    batch.judge(outputs)


def adapted(layer: MoE, batch: Batch) -> None:
    """With an adapter on every expert matrix."""
    layer, x = adapters.with_adapters(layer, _RANK, 1), batch.inputs[0]
    batch.judge([layer(x)], expected=[batch.weights.exact(x, layer.options.top_k, layer.lora())])


@torch.enable_grad()
def backward(layer: MoE, batch: Batch) -> None:
    """Every float matrix trains. Over quantised ones, adapters do."""
    layer = adapters.with_adapters(layer, _RANK, 1) if layer.options.formats else layer
    x, floats = batch.inputs[0], [] if layer.options.formats else list(layer.matrices)
    factors = {name: each._replace(a=_leaf(each.a), b=_leaf(each.b)) for name, each in layer.lora().items()}
    wide = {name: _leaf(layer.tensors[name]) for name in ("router", *floats)} | {"x": _leaf(x)}
    for name, each in factors.items():
        wide |= zip(FACTORS[name], (each.a, each.b), strict=False)
    exact = Weights(wide["router"], layer.matrices | {name: wide[name] for name in floats})
    seed = x.roll(1, 1)
    exact.exact(wide["x"], layer.options.top_k, factors).backward(seed.double())
    ours = [(layer.tensors | {"x": x})[name].requires_grad_() for name in wide]
    for (name, leaf), found in zip(wide.items(), torch.autograd.grad(layer(x), ours, seed), strict=True):
        assert leaf.grad is not None
        error = float((found.reshape(leaf.shape) - leaf.grad).norm() / leaf.grad.norm())
        if not error < _GRADIENT_TOLERANCE:
            raise WrongOutput(f"the gradient of {name} is off by {error:.3g} of its norm")


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_()


def replays(layer: MoE, batch: Batch) -> None:
    """A CUDA graph gives the same bits each time, while another stream competes for the SMs."""
    graph, busy, x = timing.Graph(batch.calls([layer])), torch.cuda.Stream(), batch.inputs[0]
    first, matrix = torch.stack(graph.outputs), x.new_ones(BUSY_SIDE, BUSY_SIDE)
    wrong = x.new_zeros((), dtype=torch.int64)
    batch.judge(graph.outputs)
    for turn in range(REPLAYS):
        if turn % 5 == 0:
            with torch.cuda.stream(busy):
                torch.mm(matrix, matrix)
        graph.replay()
        wrong += (torch.stack(graph.outputs) != first).any()
        for y in graph.outputs:
            y.fill_(torch.nan)
    torch.cuda.synchronize()
    if wrong:
        raise WrongOutput(f"{int(wrong)} of {REPLAYS} replays gave other bits than the first")


def fresh_thread(layer: MoE, batch: Batch) -> None:
    """The launch is a thread's first use of CUDA, so the thread has no context yet."""
    (call, *_), in_thread = batch.calls([layer]), registry.backend("triton")
    call().fill_(torch.nan)  # its memory stays in torch's cache, so the thread allocates nothing

    def run() -> Tensor:
        with in_thread:
            return call()

    with ThreadPoolExecutor(1) as pool:
        batch.judge([pool.submit(run).result()])

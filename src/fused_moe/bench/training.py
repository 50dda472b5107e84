"""`bench --backward`: the time and the peak memory of a layer's forward plus backward pass."""

import functools
import importlib.metadata
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from fused_moe.bench import floor, timing
from fused_moe.bench.benchmark import reason
from fused_moe.bench.peers import qwen3_block
from fused_moe.bench.results import Machine
from fused_moe.bench.weights import Weights, random_weights
from fused_moe.checks import require
from fused_moe.core.files import Kind, Source
from fused_moe.core.spec import Shape
from fused_moe.core.stored import read_stored, write_stored
from fused_moe.nn.moe import MoE
from fused_moe.runtime.registry import backend

FORMAT = "fused-moe training results"
VERSION = 1
OURS, PATCHED = "MoE", "patched"
PEERS = {"grouped_mm": "transformers", "liger": "liger-kernel"}  # and the package of each
Patch = Callable[[nn.Module], object]  # `fused_moe.patch`, which `bench` may not import
_TURNS = 3  # the contenders take turns, and each keeps its best, in case a neighbour is busy
_WRONG = 0.25  # of a gradient's norm. In 16 bits a few tokens' routes differ, which explains much less


@dataclass
class TrainingResult:
    """One contender's step."""

    ms: float
    peak_mib: float  # what the step allocates, its gradients included
    error: float  # of the input's gradient against the torch backend's, relative to its norm


@dataclass
class TrainingCase:
    """One layer at one token count."""

    model: str
    shape: Shape
    tokens: int
    forward_ms: float  # of this package, without gradients
    results: dict[str, TrainingResult]
    failures: dict[str, str]
    products: int  # each of the three matrices has two, and a third if it trains

    @property
    def teraflops(self) -> float:
        """Of this package."""
        return floor.flops(self.shape, self.tokens) * self.products / 3 / self.results[OURS].ms / 1e9

    def line(self) -> str:
        """The case as a line of the report."""
        cells = [f"{name} {each.ms:.2f} ms {each.peak_mib:.0f} MiB" for name, each in self.results.items()]
        if OURS in self.results:
            ratio = self.results[OURS].ms / self.forward_ms
            cells.append(f"{self.teraflops:.3g} TFLOP/s, {ratio:.2f}x the forward pass")
        cells += [f"{name} failed: {why}" for name, why in self.failures.items()]
        return "   ".join([f"{self.model} {self.tokens:6}", *cells])


@dataclass
class TrainingRun(Machine):
    """One command's cases."""

    cases: list[TrainingCase]

    def save(self, path: Source) -> None:
        """Write it as JSON."""
        write_stored(path, RESULTS, {"format": FORMAT, "version": VERSION, **vars(self)})


RESULTS = Kind("training results", lambda path: read_stored(path, TrainingRun, FORMAT, VERSION))


def available(names: Sequence[str], device: torch.device) -> tuple[dict[str, str], dict[str, str]]:
    """The version of each of these peers that can run here, and the reason for each that cannot."""
    versions, missing = {}, {}
    for name in names:
        try:
            importlib.metadata.version("transformers")  # every peer runs within its Qwen3 block
            versions[name] = importlib.metadata.version(PEERS[name])
        except importlib.metadata.PackageNotFoundError as error:
            missing[name] = f"{error.name} is not installed"
    if device.type != "cuda" and "liger" in versions:
        del versions["liger"]
        missing["liger"] = "it needs a GPU"
    return versions, missing


def cases(
    model: str,
    shape: Shape,
    counts: Sequence[int],
    peers: Sequence[str],
    device: torch.device,
    rank: int | None,
    patch: Patch,
) -> Iterator[TrainingCase]:
    """Every float matrix trains or, with a `rank`, only adapters. Peers take plain layers of floats."""
    weights = random_weights(shape, torch.Generator(device).manual_seed(0))
    layer, plain = weights.layer(shape.top_k), not (rank or shape.format or shape.shared_width)
    names = [*peers, PATCHED] if peers and plain else []
    blocks = {name: functools.cache(functools.partial(_block, weights, shape, name, patch)) for name in names}
    if rank:
        layer.add_lora(rank)
    else:
        layer.requires_grad_()
    for tokens in counts:
        generator = torch.Generator(device).manual_seed(tokens)
        x, seed = torch.randn(2, 1, tokens, shape.hidden, generator=generator, device=device).to(layer.dtype)
        results, failures = _compare({**blocks, OURS: lambda: layer}, layer, x.clone().requires_grad_(), seed)
        with torch.no_grad():
            forward = _milliseconds(functools.partial(layer, x), device)
        yield TrainingCase(model, shape, tokens, forward, results, failures, 6 if rank or shape.format else 9)


def _block(weights: Weights, shape: Shape, name: str, patch: Patch) -> nn.Module:
    """transformers' Qwen3 block, with the experts of a peer or of this package."""
    block = qwen3_block(weights, shape, "grouped_mm", liger=name == "liger").requires_grad_()
    if name == PATCHED:
        patch(block)
    return block


def _compare(
    makers: dict[str, Callable[[], nn.Module]], layer: MoE, x: Tensor, seed: Tensor
) -> tuple[dict[str, TrainingResult], dict[str, str]]:
    with backend("torch"):
        expected = _step(layer, x, seed).float()
    calls, errors, failures = {}, {}, {}
    for name, make in makers.items():
        try:
            call = functools.partial(_step, make(), x, seed)
            errors[name] = error = float((call() - expected).norm() / expected.norm())
            require(error < _WRONG, f"the input's gradient is off by {error:.2g} of its norm")
            calls[name] = call
        except Exception as failure:
            failures[name] = reason(failure)
    turns = [{name: _milliseconds(call, x.device) for name, call in calls.items()} for _ in range(_TURNS)]
    results = {
        name: TrainingResult(
            min(turn[name] for turn in turns), peak_bytes(call, x.device) / 2**20, errors[name]
        )
        for name, call in calls.items()
    }
    return results, failures


def _step(module: nn.Module, x: Tensor, seed: Tensor) -> Tensor:
    """Returns the gradient of x, and frees the others."""
    module(x).backward(seed)
    gradient, x.grad = x.grad, None
    module.zero_grad()
    assert gradient is not None
    return gradient


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda" or torch.get_num_threads() > 1:
        return timing.eager([call], device).median / 1e3
    # One thread's own time does not count what else the machine is running.
    return 1e3 * min(timeit.repeat(call, timer=time.process_time, repeat=3, number=1))


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that a call has allocated at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))

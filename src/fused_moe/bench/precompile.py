"""Runs everything once in parallel processes before the benchmark.

That fills Triton's disk cache on all cores, and finds what faults or hangs where it can do no harm.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fused_moe.bench import adapters
from fused_moe.bench.peers import Setting, contender
from fused_moe.bench.pool import Failure, Pool, watched
from fused_moe.bench.weights import weight_bytes
from fused_moe.bench.workload import Layer, Workload, call_bytes, free_bytes
from fused_moe.core.spec import Shape

_TIMEOUT = 120  # seconds for one job, compiling included
_CONTEXT_BYTES = 1e9  # of device memory that a process takes for CUDA itself


class Candidate(NamedTuple):
    """One contender at one setting and token count."""

    name: str
    tokens: int
    setting: Setting


def precompile(shape: Shape, entries: Sequence[Candidate], device: torch.device) -> dict[int, str]:
    """Why entries failed, by their place in `entries`. The setting of "lora" is its rank and slots."""
    jobs = {place: (_run, shape, entry, device) for place, entry in enumerate(entries)}
    return in_parallel(jobs, shape, max((entry.tokens for entry in entries), default=1), device)


def in_parallel(jobs: Mapping[int, tuple], shape: Shape, tokens: int, device: torch.device) -> dict[int, str]:
    """Run each job, a function and its arguments, and say why some failed. Each may hold one layer."""
    copies = 4 if shape.format else 2  # quantising and reordering take room too
    each = copies * weight_bytes(shape, shape.experts) + call_bytes(shape, tokens) + _CONTEXT_BYTES
    size = max(1, int(min(os.cpu_count() or 1, 32, free_bytes(device) / each)))
    with Pool(size) as pool:
        ended = pool.map({label: (_watched, *job) for label, job in jobs.items()})
        progress = tqdm(ended, "compiling", len(jobs), leave=False, disable=None if jobs else True)
        return {label: result.reason for label, result in progress if isinstance(result, Failure)}


def _watched(function: Callable[..., Any], *arguments: Any) -> None:
    with watched(_TIMEOUT):
        function(*arguments)


@functools.lru_cache(maxsize=1)
def _workload(shape: Shape, device: torch.device) -> Workload:
    return Workload(shape, device, most=1)


@functools.lru_cache(maxsize=1)
def _layer(name: str, shape: Shape, device: torch.device) -> Layer:
    return contender(name).build(_workload(shape, device).weights[0], shape)


@torch.no_grad()
def _run(shape: Shape, entry: Candidate, device: torch.device) -> None:
    (x,) = _workload(shape, device).batch(entry.tokens, most=1).inputs
    if entry.name == adapters.LORA:
        adapted = adapters.with_adapters(_workload(shape, device).layers[0], **entry.setting)
        y = adapters.divided(adapted, entry.setting["slots"], x)(x)
    else:
        with contender(entry.name).using(entry.setting):
            y = _layer(entry.name, shape, device)(x)
    y.sum().item()  # reading the result brings a fault to light
    torch.cuda.empty_cache()

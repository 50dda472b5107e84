"""Stands in for `runtime.cuda`, so that calls on CPU tensors take the package's real path to a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any
from unittest import mock

import torch

from fused_moe.runtime import cuda, plans

from .driver import Gpu, thread


@contextmanager
def simulated(*card: Any, graph: bool = False, **settings: Any) -> Iterator[Gpu]:
    """Takes the arguments of `Gpu`. With `graph`, each call launches as if it were being captured."""
    gpu, kept = Gpu(*card, **settings), []

    def poisoned(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty_strided(size, stride, dtype=dtype)
        tensor.untyped_storage().fill_(255)  # NaN or -1
        return tensor

    def zeroed(index: int, size: int) -> int:
        kept.append(torch.zeros(size, dtype=torch.uint8))
        return kept[-1].data_ptr()

    def attach_thread(index: int) -> None:
        thread.device, thread.has_context = index, True

    stand_ins = {
        "index_of": lambda device: gpu.home if device.type == "cpu" else None,
        "properties": lambda _: astuple(gpu.cards[gpu.home])[:4],
        "unusable": lambda: None,
        "current_device": gpu.get_current_device,
        "current_stream": lambda _: int(graph),
        "capturing": lambda: graph,
        "selected": gpu.selected,
        "attach_thread": attach_thread,
        "empty_strided": poisoned,
        "zeroed": zeroed,
    }
    plans.forget()  # a plan for CPU tensors is about to mean something else
    try:
        with gpu, mock.patch.multiple(cuda, **stand_ins):
            yield gpu
    finally:
        plans.forget()

"""Host time of an eager call, up to the launch itself. It needs no GPU: the launcher is a stub.

    python bench/host_time.py

The tensors are on the CPU, so its allocator stands in for CUDA's. Triton's launcher, the driver and the
queries for the device, the stream and a capture are not counted.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple
from unittest import mock

import torch

import fused_moe
from fused_moe.config.config import CARDS
from fused_moe.core.call import flatten
from fused_moe.formats.rounding import outline
from fused_moe.runtime import cuda, launch, plans, registry, semaphores
from fused_moe.runtime.launcher import Launcher


@contextlib.contextmanager
def stub_gpu(run: Callable[..., None]) -> Iterator[None]:
    """Send CPU tensors down the path of an H100, with `run` in place of Triton's launcher."""
    launcher = Launcher(run, (None,) * 5)
    with (
        mock.patch.multiple(
            cuda,
            index_of=lambda _: 0,
            properties=lambda _: astuple(CARDS["h100"]),
            unusable=type(None),
            current_device=bool,
            current_stream=bool,
            capturing=bool,
            selected=contextlib.nullcontext,
            attach_thread=bool,
            empty_strided=torch._C._dynamo.guards._empty_strided_cpu,
            zeroed=lambda *_: 4096,
        ),
        mock.patch.object(registry, "interpreting", bool),
        mock.patch.multiple(launch, _bound={}, _thread=launch._Thread()),
        mock.patch.multiple(semaphores, _unused={}, _of_stream={}),
        mock.patch.object(launch.Compiled, "load", lambda *_: launcher),
        mock.patch.multiple(plans, _plans={}),
    ):
        yield


def microseconds(call: Callable[[], object]) -> float:
    """CPU time in the fastest batch, which other processes disturbed least."""

    def batch() -> float:
        start = time.process_time()
        for _ in range(100):
            call()
        return (time.process_time() - start) * 1e4

    return min(batch() for _ in range(101))


def main() -> None:
    hidden, width, experts, top_k = 2048, 768, 128, 8
    gate, up = torch.empty(experts, 2 * width, hidden, dtype=torch.bfloat16).chunk(2, dim=1)
    router, down = gate.new_empty(experts, hidden), gate.new_empty(experts, hidden, width)
    x, layer = gate.new_empty(1, hidden), fused_moe.MoE(router, gate, up, down, top_k)
    matrices = {name: outline(matrix.shape, "int4") for name, matrix in layer.matrices.items()}
    options, planes = flatten(layer.options, matrices)
    planes = {name: torch.empty_like(plane, device="cpu") for name, plane in planes.items()}
    quantized = fused_moe.MoE.from_tensors(options, {"router": router, **planes})
    calls = {
        "op": lambda: torch.ops.fused_moe.moe(x, router, gate, up, down, top_k),
        "module": lambda: layer(x),
        "int4 module": lambda: quantized(x),
    }
    with stub_gpu(lambda *_: None):
        for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
            with mode():
                figures = (f"{name} {microseconds(call):5.1f} µs" for name, call in calls.items())
                print(f"{mode.__name__:<16}", *figures, sep="   ")


if __name__ == "__main__":
    main()

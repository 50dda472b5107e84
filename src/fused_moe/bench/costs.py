"""What a call on a GPU costs besides time."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from fused_moe.bench import timing

Call = Callable[[], Tensor]


def reads_back(call: Call) -> bool:
    """Whether the host waits for the GPU, which no graph can hold. A failed capture would harm later ones."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError as error:
            if "called a synchronizing CUDA operation" in str(error):
                return True
            raise
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False


def launches(call: Call) -> int:
    """Kernels, copies and memsets: the nodes of the call's graph."""
    from cuda.bindings import driver

    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with timing.capturing(graph):
        call()
    status, _, count = driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuGraphGetNodes failed: {status}")
    return count


def scratch(call: Call) -> int:
    """The most bytes that it holds from torch's allocator, apart from its output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - y.nbytes

"""Enough of torch.cuda to walk the benchmark's GPU branches on a CPU, with a clock that the test knows.

It finds slips in our own code, and shows nothing about a real GPU.
"""

import contextlib
import importlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

REPLAY_MS = 3.2
NODES = 5


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return torch.device("cpu") if value == torch.device("cuda") else value

        if function is torch.device:
            return function(*args)
        args = [moved(value) if isinstance(value, torch.device) else value for value in args]
        return function(
            *args, **{key: moved(v) if key == "device" else v for key, v in (kwargs or {}).items()}
        )


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "fused_moe":
            self.tensors += result
        return result


@contextlib.contextmanager
def fake_cuda():
    """A replay writes again what fused_moe's ops returned during the capture."""
    importlib.import_module("torch._dynamo")  # a dispatch mode imports it, and it must see the real torch
    state = SimpleNamespace(now=0.0)

    class Graph:
        def __init__(self, keep_graph=False):
            self.raw_cuda_graph = lambda: 1 if keep_graph else None

        def replay(self):
            state.now += REPLAY_MS
            for tensor, value in self.written:
                tensor.copy_(value)

    @contextlib.contextmanager
    def capture(graph):
        with _Recorder() as recorder:
            yield
        graph.written = [(tensor, tensor.clone()) for tensor in recorder.tensors]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = state.now

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return end.at - self.at

    answers = {
        "is_available": True,
        "get_device_name": "Fake GPU",
        "get_device_properties": SimpleNamespace(L2_cache_size=1 << 14),
        "mem_get_info": (1 << 33, 1 << 33),
        "memory_stats": {"requested_bytes.all.current": 1 << 20, "requested_bytes.all.peak": 1 << 22},
        "stream": contextlib.nullcontext(),
    }
    silent = "synchronize empty_cache current_stream reset_peak_memory_stats _sleep"
    answers |= dict.fromkeys([*silent.split(), "get_sync_debug_mode", "set_sync_debug_mode"])
    generator = torch.Generator
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():  # autospec holds each call to torch's real signature
            stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True, return_value=answer))
        stack.enter_context(mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture, Event=Event))
        stack.enter_context(mock.patch("torch.cuda.profiler.profile", contextlib.nullcontext))
        stack.enter_context(mock.patch("torch.Generator", lambda device=None: generator()))
        stack.enter_context(mock.patch("cuda.bindings.driver.cuGraphGetNodes", return_value=(0, [], NODES)))
        stack.enter_context(_OnCpu())
        yield

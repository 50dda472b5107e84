"""All that the runtime asks of CUDA, beside Triton's driver. The tests' simulator replaces this module."""

import importlib.util
from typing import Any

import torch

from fused_moe.runtime import compat

current_device = compat.current_device
current_stream = compat.current_stream
empty_strided = compat.empty_strided
capturing = torch.cuda.is_current_stream_capturing
selected = torch.cuda.device


def index_of(device: torch.device) -> int | None:
    """The GPU that holds the tensors of `device`, if one does. A bare "cuda" is -1, the current one."""
    if device.type != "cuda":
        return None
    return -1 if device.index is None else device.index


def properties(device: torch.device) -> tuple[str, int, int, int]:
    """The fields of a `Card`."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin


def unusable() -> str | None:
    """Why the rest of this module cannot work here."""
    if torch.version.hip is not None:  # ROCm's GPUs are called "cuda" too
        return "the kernel needs an NVIDIA GPU"
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        return "cuda-bindings is not installed"
    return None


def attach_thread(index: int) -> None:
    """Make a GPU the current thread's. A new thread has no context, and cannot encode a TMA map without."""
    from cuda.bindings import driver

    torch.cuda.set_device(index)  # it may do nothing for the GPU that a thread starts with
    if not int(_call(driver.cuCtxGetCurrent)):
        _call(driver.cuCtxSetCurrent, _primary_context(index))


def zeroed(index: int, size: int) -> int:
    """Allocate zeroed memory that is never freed, even while a graph is being captured.

    It comes straight from the driver, because a graph's pool in torch refuses memory that outlives it.
    """
    from cuda.bindings import driver

    _call(driver.cuCtxPushCurrent, _primary_context(index))
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = _call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        memory = _call(driver.cuMemAlloc, size)
        stream = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        _call(driver.cuMemsetD8Async, memory, 0, size, stream)
        _call(driver.cuStreamSynchronize, stream)
        _call(driver.cuStreamDestroy, stream)
    finally:
        _call(driver.cuThreadExchangeStreamCaptureMode, mode)
        _call(driver.cuCtxPopCurrent)
    return int(memory)


def _primary_context(index: int) -> Any:
    from cuda.bindings import driver

    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, index))


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status != type(status).CUDA_SUCCESS:
        raise RuntimeError(f"fused_moe could not prepare its launch: {function.__name__} gave {status!r}")
    return results[0] if results else None

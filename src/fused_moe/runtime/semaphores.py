"""Semaphore buffers: the few words of device memory that outlive a launch. `kernels.sync` describes them.

Launches that can overlap must not share one. Eager calls have one for each stream. A captured call
keeps a fresh one for good, because graphs that were captured on one stream may replay on several.
"""

import threading
from collections.abc import Iterator

from fused_moe.kernels.sync import SEMAPHORE_WORDS
from fused_moe.runtime import cuda

_BYTES = 4 * SEMAPHORE_WORDS
_SLAB_BYTES = (15 << 17) // _BYTES * _BYTES  # just under the driver's 2 MiB page
_PER_THREAD_STREAM = 2  # CUDA's one handle for every thread's own default stream

_lock = threading.Lock()
_unused: dict[int, Iterator[int]] = {}
_of_stream: dict[tuple[int, int, int], int] = {}


def buffer_for(device: int, stream: int) -> tuple[int, bool]:
    """An address, and whether this launch alone uses it. `stream` and `device` are the current ones."""
    if stream and cuda.capturing():  # CUDA cannot capture its default stream
        return _fresh(device), True
    key = (device, stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
    return _of_stream.get(key) or _of_stream.setdefault(key, _fresh(device)), False


def _fresh(device: int) -> int:
    with _lock:
        address = next(_unused.get(device, iter(())), None)
        if address is None:
            address = cuda.zeroed(device, _SLAB_BYTES)
            _unused[device] = iter(range(address + _BYTES, address + _SLAB_BYTES, _BYTES))
        return address

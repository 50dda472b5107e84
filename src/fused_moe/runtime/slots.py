"""The few words of device memory that outlive a launch; `kernels.sync` describes what they hold.

Launches that can overlap must not share a slot. Eager calls have one for each stream. A captured call
keeps a fresh one for good, because graphs that were captured on one stream may replay on several.
"""

import threading
from collections.abc import Iterator

from fused_moe.kernels.sync import SLOT_WORDS
from fused_moe.runtime import cuda

_SLOT_BYTES = 4 * SLOT_WORDS
_SLAB_SLOTS = 960  # just under the driver's 2 MiB page
_PER_THREAD_STREAM = 2  # CUDA's one handle for every thread's own default stream

_lock = threading.Lock()
_unused: dict[int, Iterator[int]] = {}
_of_stream: dict[tuple[int, int, int], int] = {}


def slot_for(device: int, stream: int) -> tuple[int, bool]:
    """A slot's address, and whether this launch alone uses it. `stream` and `device` are the current ones."""
    if stream and cuda.capturing():  # CUDA cannot capture its default stream
        return _fresh(device), True
    key = (device, stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
    return _of_stream.get(key) or _of_stream.setdefault(key, _fresh(device)), False


def _fresh(device: int) -> int:
    with _lock:
        slot = next(_unused.get(device, iter(())), None)
        if slot is None:
            slot = cuda.zeroed(device, _SLAB_SLOTS * _SLOT_BYTES)
            _unused[device] = iter(range(slot + _SLOT_BYTES, slot + _SLAB_SLOTS * _SLOT_BYTES, _SLOT_BYTES))
        return slot

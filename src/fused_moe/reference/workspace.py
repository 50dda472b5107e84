"""The CPU buffers that a band of a matrix is converted in.

Each thread keeps its own between calls, because faulting in fresh pages takes longer than the conversion.
"""

import math
import threading

import torch
from torch import Tensor

BAND_WEIGHTS = 1 << 20  # converted at once: few enough to be still in cache for their product

_kept = threading.local()


def buffer(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised memory, valid until this thread next asks for the same dtype."""
    if math.prod(size) > 2 * BAND_WEIGHTS:
        return torch.empty(size, dtype=dtype, device="cpu")
    # A storage, unlike a tensor, is not tied to inference mode. `set_` grows it as needed.
    storage = vars(_kept).setdefault(str(dtype), torch.UntypedStorage(0, device="cpu"))
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, (math.prod(size),), (1,)).view(size)

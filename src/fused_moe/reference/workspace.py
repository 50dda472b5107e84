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
    count, kept = math.prod(size), vars(_kept)
    if count > 2 * BAND_WEIGHTS:
        return torch.empty(size, dtype=dtype, device="cpu")
    if str(dtype) not in kept or kept[str(dtype)].numel() < count:
        with torch.inference_mode(False):  # or only inference mode could write to it
            kept[str(dtype)] = torch.empty(count, dtype=dtype, device="cpu")
    return kept[str(dtype)][:count].view(size)

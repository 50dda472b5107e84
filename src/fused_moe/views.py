"""Recognises weights that are views of one tensor."""

from torch import Tensor


def join(gate: Tensor, up: Tensor) -> tuple[Tensor, slice, slice] | None:
    """The [E, 2I, H] tensor that gate and up were cut from, if there is one, and the rows of each in it."""
    if gate.stride() != up.stride() or gate.untyped_storage().data_ptr() != up.untyped_storage().data_ptr():
        return None
    (experts, width, hidden), (across, step, along) = up.shape, up.stride()
    gap = int(up.storage_offset() - gate.storage_offset())
    if abs(gap) == width * step:
        first, second = slice(width), slice(width, None)
    elif 2 * abs(gap) == step:
        first, second, step = slice(0, None, 2), slice(1, None, 2), step // 2
    else:
        return None
    both = (gate if gap > 0 else up).as_strided((experts, 2 * width, hidden), (across, step, along))
    return (both, first, second) if gap > 0 else (both, second, first)

"""Sums of rows. `tl.sum` adds in an order that follows the tensor's layout, and so the token count."""

import triton
import triton.language as tl

from .bundles import Job


@triton.jit
def row_sums(job: Job, x: tl.tensor) -> tl.tensor:
    """[rows, 1]. A batch-invariant layer adds neighbours two at a time, which leaves no choice of order."""
    if job.layer.controls.batch_invariant and x.shape[1] > 2:
        return row_sums(job, tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2))
    else:
        return tl.sum(x, 1, keep_dims=True)

"""Spends a budget of bytes where it removes the most error: a multiple-choice knapsack, solved by HiGHS."""

import numpy as np
from numpy.typing import NDArray

_GAP = 1e-3  # of the least error; the errors themselves are only estimates


def allocate(errors: NDArray[np.float64], sizes: NDArray[np.float64], budget: float) -> list[int]:
    """The choice in each row of [matrices, choices] that has the least total error within the budget.

    Sizes grow along a row, and the first choices must fit together.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import eye_array, kron

    count, choices = errors.shape
    # HiGHS's tolerances are absolute, so a typical error and the smallest step in size both become about 1.
    typical = np.median(errors[errors > 0]) if errors.any() else 1.0
    extra = sizes - sizes[:, :1]
    unit = extra[:, 1:].min(initial=np.inf)
    result = milp(
        (errors / typical).clip(max=1e9).ravel(),
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(kron(eye_array(count), np.ones((1, choices))), 1, 1),
            LinearConstraint(extra.ravel() / unit, 0, (budget - sizes[:, 0].sum()) / unit),
        ],
        options={"mip_rel_gap": _GAP, "presolve": False},  # its presolve is quadratic in the budget's row
    )
    if result.x is None:
        raise RuntimeError(f"HiGHS found no widths: {result.message}")
    return result.x.reshape(count, choices).argmax(1).tolist()

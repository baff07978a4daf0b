"""Constraints on the values of boxes."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.constraints import Constraint, check_rows
from pointserve.core.run import Run


@Constraint
def require_valid_boxes(run: Run, name: str, boxes: Array) -> None:
    """Require finite values and non-negative sizes in the first 7 columns of `boxes`."""

    def is_valid(block: Array) -> Array:
        mask = np.isfinite(block)
        mask[:, 3:6] &= block[:, 3:6] >= 0
        return mask

    expected = "a finite number, and 0 or more for a size (columns 3 to 5)"
    check_rows(name, boxes[:, :7], is_valid, expected)


@Constraint
def require_finite_centers(run: Run, name: str, boxes: Array) -> None:
    check_rows(name, boxes[:, :2], np.isfinite, f"a finite {boxes.dtype} number")

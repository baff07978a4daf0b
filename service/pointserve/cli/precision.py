"""Keep a float64 attribute, such as a timestamp, from changing the dtype of a scan's geometry.

An array has one dtype, and an operator computes cells in that dtype. So `call` passes float32
coordinates with row numbers, and looks up the attributes of the points that the operator returns.
"""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.io import Table

# float32 represents every integer up to this.
_ROW_NUMBER_BASE = 2**24


def has_wider_attributes(table: Table, points: Array) -> bool:
    """Return whether `points`, read from `table`, is float64 while its x, y and z are narrower."""
    if points.dtype != np.float64 or points.ndim != 2 or points.shape[1] <= 3:
        return False
    return table.get_coordinate_dtype() in (np.float16, np.float32)


def replace_attributes_with_row_numbers(points: Array) -> Array:
    """Return float32 [N,5]: x, y, z and a two-digit row number. Row 0 is reserved for padding."""
    digits = np.divmod(np.arange(1, len(points) + 1), _ROW_NUMBER_BASE)
    return np.column_stack([points[:, :3], *digits]).astype(np.float32)


def restore_attributes(numbered_points: Array, points: Array) -> Array:
    """Return the rows of `points` that `numbered_points` refers to, with zeros for padding."""
    high, low = (numbered_points[..., column].astype(np.int64) for column in (3, 4))
    return np.pad(points, [(1, 0), (0, 0)])[high * _ROW_NUMBER_BASE + low]

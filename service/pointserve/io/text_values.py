"""Choose float32 or float64 for numbers parsed from text, so that they keep their written value."""

from collections.abc import Sequence

import numpy as np

from pointserve.core.arrays import Array

# 0.1 mm for coordinates in meters.
_MAX_FLOAT32_ERROR = 1e-4
# Larger values are not coordinates. They include sentinels, such as float32's maximum.
MAX_COORDINATE = 1e12


def narrow_floats(columns: Sequence[Array], *, ignore_extra_digits: bool = False) -> list[Array]:
    """Return all `columns` as float32 if that preserves their values, and otherwise unchanged.

    `ignore_extra_digits` accepts an error of up to 1e-4 in digits that float32 does not have.
    """
    if all(_fits_float32(column, ignore_extra_digits) for column in columns):
        return [column.astype(np.float32) for column in columns]
    return list(columns)


def _fits_float32(values: Array, ignore_extra_digits: bool) -> bool:
    error = np.abs(values.astype(np.float32) - values)
    is_large_error = error > _MAX_FLOAT32_ERROR
    if np.any(np.isinf(error) | (is_large_error & (np.abs(values) < MAX_COORDINATE))):
        return False
    is_checked = is_large_error if ignore_extra_digits else error > 0
    # A printed float32 ends at a decimal position that is at least twice its error.
    multiples = values[is_checked] / 10 ** np.ceil(np.log10(1.99999 * error[is_checked]))
    return np.allclose(multiples, np.rint(multiples), rtol=1e-14, atol=0)

"""Infer the dtype and the column count of headerless binary data.

The columns of a scan differ in distribution. So the column count is the shortest period at which
a value's position explains as much of the values' variance as any longer period does.
"""

from typing import Any, NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.io.text_values import MAX_COORDINATE

SAMPLE_BYTES = 2**17

_FLOAT_DTYPES = tuple(map(np.dtype, ("<f4", "<f8", ">f4", ">f8")))
_MAX_COLUMN_COUNT = 64
_MAX_COMMON_COLUMN_COUNT = 16
_MIN_ROW_COUNT = 4
_MIN_COORDINATE = 1e-30
_MAX_IMPLAUSIBLE_FRACTION = 0.02
# A period must explain this fraction of what the best one does.
_MIN_RELATIVE_VARIANCE = 0.9
_MIN_COMMON_RELATIVE_VARIANCE = 2 / 3
# The most that the mean rank (0 to 1) of x or y differs between interleaved lasers.
_MAX_INTERLEAVED_RANK_DIFFERENCE = 0.15


class Layout(NamedTuple):
    """None means unknown. `is_confirmed` is False if the values only permit `column_count`."""

    dtype: np.dtype[Any] | None
    column_count: int | None
    is_confirmed: bool = False


def infer_layout(data: bytes, stated: Layout, default_column_count: int | None) -> Layout:
    """Complete `stated` from the start of a file."""
    for dtype in _FLOAT_DTYPES if stated.dtype is None else [stated.dtype]:
        values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        layout = Layout(dtype, stated.column_count)
        if stated.column_count is None:
            layout = Layout(dtype, *_infer_column_count(values, default_column_count))
        if stated.dtype is not None or _has_plausible_coordinates(values, layout.column_count):
            return layout
    return Layout(None, None)


def _has_plausible_coordinates(values: Array, column_count: int | None) -> bool:
    """Check x, y and z only, because other columns can contain packed colors or padding."""
    column_indices = np.arange(len(values)) % min(column_count or 2, 2**31)
    if values.dtype == "<f4" and len(values) >= 32 and (column_count or 2) % 2 == 0:
        # float64 values converted from float32 alternate with words whose low 29 bits are 0.
        low_bits = values.view("<u4") & (2**29 - 1)
        is_low_word = (column_indices == 0) | (column_indices == 2)
        if not low_bits[is_low_word].any() and low_bits[column_indices == 1].any():
            return False
    magnitudes = np.abs(values[column_indices < 3])
    # Drivers write NaN, infinity or the largest float32 for a ray without a return.
    is_too_large = (magnitudes > MAX_COORDINATE) & (magnitudes < 3.4e38)
    is_too_large |= np.isfinite(magnitudes) & (magnitudes > np.finfo(np.float32).max)
    is_too_small = (magnitudes > 0) & (magnitudes < _MIN_COORDINATE)
    implausible_count = np.count_nonzero(is_too_large | is_too_small)
    return bool(implausible_count <= _MAX_IMPLAUSIBLE_FRACTION * len(magnitudes))


def _infer_column_count(values: Array, default_count: int | None) -> tuple[int | None, bool]:
    """Return the column count or None, and whether the values confirm it."""
    periods = range(3, min(_MAX_COLUMN_COUNT, len(values) // _MIN_ROW_COUNT) + 1)
    values = values.astype(np.float64)
    magnitude_ranks = _rank_values(np.abs(values))
    features = np.stack([magnitude_ranks, _rank_values(values)])
    estimates = {period: _estimate_explained_variance(features, period) for period in periods}
    lower_bounds = {period: value - error for period, (value, error) in estimates.items()}
    best_variance = max(lower_bounds.values(), default=0)
    if best_variance <= 0:
        return default_count, False
    # A spinning sensor's rings add long periods, which must explain much more to be chosen.
    common_best = max(v for period, v in lower_bounds.items() if period <= _MAX_COMMON_COLUMN_COUNT)
    if common_best >= _MIN_COMMON_RELATIVE_VARIANCE * best_variance:
        best_variance = common_best
    variances = {period: v for period, (v, _) in estimates.items() if lower_bounds[period] > 0}
    column_count = next(
        period for period, v in variances.items() if v >= _MIN_RELATIVE_VARIANCE * best_variance
    )
    if column_count % 2 == 0:
        two_column_variance, _ = _estimate_explained_variance(features, 2)
        if two_column_variance > 0.98 * variances[column_count]:
            return None, False
    # Lasers that fire in an interleaved order also make a multiple of the count a period.
    divisors = [d for d in range(3, column_count) if column_count % d == 0]
    candidates = [d for d in divisors if _repeats_xy(magnitude_ranks, d, column_count)]
    if not candidates:
        return column_count, True
    if default_count == candidates[0] and variances.get(candidates[0], 0) > best_variance / 4:
        return default_count, False
    return None, False


def _rank_values(values: Array) -> Array:
    """Return ranks from 0 to 1, which outliers do not affect. Ties share their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse] / max(len(values), 1)


def _estimate_explained_variance(features: Array, period: int) -> tuple[float, float]:
    """Return the variance between the columns of this period, and its maximum sampling error."""
    row_count = features.shape[1] // period
    rows = features[:, : row_count * period].reshape(len(features), row_count, period)
    noise = rows.var(axis=1, ddof=1).mean(axis=1).sum() / row_count
    variance = rows.mean(axis=1).var(axis=1).sum() - noise * (period - 1) / period
    # The first term is the error without any column structure, and the second grows with it.
    error = 12 * noise / period**0.5 + 4 * (max(variance, 0) * noise / period) ** 0.5
    return float(variance), float(error)


def _repeats_xy(ranks: Array, column_count: int, period: int) -> bool:
    """Return whether x and y are distributed alike in all rows of `column_count` in a period."""
    rows = ranks[: len(ranks) // period * period].reshape(-1, period // column_count, column_count)
    xy_means = rows[:, :, :2].mean(axis=0)
    return bool(np.ptp(xy_means, axis=0).max() < _MAX_INTERLEAVED_RANK_DIFFERENCE)

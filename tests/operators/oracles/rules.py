"""The rules that hold for all operators."""

from typing import NamedTuple

import numpy as np


class Approximate(NamedTuple):
    """The float64 value, its tolerance before the final rounding, and the output's dtype."""

    exact: np.ndarray
    error: np.ndarray | float
    dtype: np.dtype


def get_result_dtype(*arrays):
    """Return the promoted dtype of a result. Integers count as float64."""
    dtypes = [array.dtype for array in arrays if array is not None]
    return np.result_type(*[dtype if dtype.kind == "f" else np.float64 for dtype in dtypes])


def get_compute_type(*arrays):
    return np.promote_types(get_result_dtype(*arrays), np.float32).type


def approximate_sum(compute_expected, *terms):
    """Return sums with a tolerance of 1e-5 of their terms' magnitudes, or 1e-12 in float64."""
    float64_terms = [None if term is None else term.astype(np.float64) for term in terms]
    magnitudes = [None if term is None else np.abs(term) for term in float64_terms]
    dtype = get_result_dtype(*terms)
    return Approximate(
        compute_expected(*float64_terms),
        (1e-12 if dtype == np.float64 else 1e-5) * compute_expected(*magnitudes),
        dtype,
    )


def find_first_max(values):
    """Return each column's maximum or first NaN, and its lowest row."""
    maxima, row = values[0].copy(), np.zeros(values.shape[1], np.int32)
    for i, candidate in enumerate(values):
        is_better = ~np.isnan(maxima) & (np.isnan(candidate) | (candidate > maxima))
        maxima[is_better], row[is_better] = candidate[is_better], i
    return maxima, row


def reduce_members(features, members, reduction):
    """Return the sum, mean or max of each list of rows in `members`, and for max the argmax."""
    shape = (len(members), features.shape[1])
    if reduction == "max":
        out, argmax = np.zeros(shape, get_result_dtype(features)), np.full(shape, -1, np.int32)
        for group, rows in enumerate(members):
            if rows:
                out[group], winners = find_first_max(features[rows])
                argmax[group] = np.array(rows)[winners]
        return out, argmax

    def compute_expected(values):
        out = np.zeros(shape)
        for group, rows in enumerate(members):
            if rows:
                out[group] = values[rows].sum(axis=0) / (len(rows) if reduction == "mean" else 1)
        return out

    return approximate_sum(compute_expected, features), None


def route_gradients(grad, argmax, rows):
    """Return [rows,C], with each entry of `grad` [G,C] added to its row in `argmax`."""
    out = np.zeros((rows, grad.shape[1]))
    for values, winners in zip(grad, argmax, strict=True):
        channels = np.flatnonzero(winners >= 0)
        out[winners[channels], channels] += values[channels]
    return out


def compute_sample_ids(points, ptr, batch):
    if ptr is not None:
        return np.repeat(np.arange(len(ptr) - 1), np.diff(ptr))
    return np.zeros(points, int) if batch is None else np.broadcast_to(batch, points)


def compute_squared_distances(points, point):
    """Return squared distances in the points' dtype, summed in dimension order."""
    total = np.zeros(len(points), points.dtype)
    for d in range(points.shape[1]):
        difference = points[:, d] - point[d]
        total = total + difference * difference
    return total


def to_index_array(rows, *shape):
    return np.array(rows, np.int32).reshape(len(rows), *shape)


def expand_to_axes(value):
    return (value,) * 3 if isinstance(value, int) else tuple(value)

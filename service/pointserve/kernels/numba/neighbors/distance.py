"""Squared distances from a point to a vector of points, or to a vector of bounding boxes.

One rule covers every dimension count: points are padded with zeros to `UNROLLED_DIMS` coordinates,
those are unrolled, and a loop adds the others. Adding a zero does not change d2.
"""

from typing import Any

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import (
    LANES,
    load,
    load_as,
    load_vector,
    reduce_max,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.lanes import reduce_min

UNROLLED_DIMS = 3


def pad_coordinates(run: Run, points: Array) -> Array:
    if points.shape[1] >= UNROLLED_DIMS:
        return points
    padded = run.zeros((len(points), UNROLLED_DIMS), points.dtype)
    padded[:, : points.shape[1]] = points
    return padded


@inline
def load_point(points: Array, row: int) -> Any:
    """Return the unrolled coordinates of `points[row]`, and the location of the others."""
    offset = row * points.shape[1]
    return load(points, offset), load(points, offset + 1), load(points, offset + 2), points, offset


@inline
def store_point(point: Any, planes: Array, index: int) -> None:
    """Store a `load_point` result in a column of `planes` [D,N]."""
    x, y, z, points, offset = point
    plane_size = planes.shape[1]
    store(planes, index, x)
    store(planes, plane_size + index, y)
    store(planes, 2 * plane_size + index, z)
    for d in range(UNROLLED_DIMS, len(planes)):
        store(planes, d * plane_size + index, load(points, offset + d))


@inline
def compute_distances(width: Any, planes: Array, first: int, point: Any) -> Any:
    """Return d2 from a `load_point` result to the columns of `planes` [D,N] from `first` on."""
    x, y, z, points, offset = point
    plane_size = planes.shape[1]
    dx = load_as(width, planes, first) - x
    dy = load_as(width, planes, plane_size + first) - y
    dz = load_as(width, planes, 2 * plane_size + first) - z
    d2 = dx * dx + dy * dy + dz * dz
    for d in range(UNROLLED_DIMS, len(planes)):
        delta = load_as(width, planes, d * plane_size + first) - load(points, offset + d)
        d2 = d2 + delta * delta
    return d2


@inline
def store_bounds(planes: Array, begin: int, end: int, bounds: Array, box: int) -> None:
    """Store the bounding box of the columns `begin:end` of `planes`, at least `LANES` of them.

    The column `box` of `bounds` [2D,B] gets the minimum coordinates, and then the maximum ones.
    """
    dims, stride = len(planes), bounds.shape[1]
    for d in range(dims):
        offset, last = d * planes.shape[1] + begin, d * planes.shape[1] + end - LANES
        low = high = load_vector(planes, last)
        while offset < last:
            values = load_vector(planes, offset)
            low, high = where(values < low, values, low), where(values > high, values, high)
            offset += LANES
        store(bounds, d * stride + box, reduce_min(low))
        store(bounds, (dims + d) * stride + box, reduce_max(high))


@inline
def compute_box_distances(bounds: Array, first: int, point: Any) -> Any:
    """Return a lower bound on d2 from a `load_point` result to `LANES` boxes from `first` on.

    Rounding is monotonic, so the computed d2 to a point in a box is never smaller.
    """
    x, y, z, points, offset = point
    dims, stride = points.shape[1], bounds.shape[1]
    d2 = _compute_squared_gap(bounds, first, x) + _compute_squared_gap(bounds, stride + first, y)
    d2 = d2 + _compute_squared_gap(bounds, 2 * stride + first, z)
    for d in range(UNROLLED_DIMS, dims):
        d2 = d2 + _compute_squared_gap(bounds, d * stride + first, load(points, offset + d))
    return d2


@inline
def _compute_squared_gap(bounds: Array, offset: int, value: Any) -> Any:
    low, high = load_vector(bounds, offset), load_vector(bounds, offset + (bounds.size >> 1))
    gap = where(low - value > value - high, low - value, value - high)
    gap = where(gap > 0, gap, 0)
    return gap * gap


@inline
def is_finite_row(points: Array, row: int) -> bool:
    """Return whether all coordinates are finite. Only then is each value minus itself 0."""
    x, y, z, _, offset = load_point(points, row)
    total = (x - x) + (y - y) + (z - z)
    for d in range(UNROLLED_DIMS, points.shape[1]):
        total += load(points, offset + d) - load(points, offset + d)
    return total == 0

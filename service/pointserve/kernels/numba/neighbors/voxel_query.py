"""Voxel query as a skip scan over the sorted sites.

The scan reads the sites inside the query's window in order. At a site outside it, an exponential
search skips to the window's next row, so the work follows the occupied rows and not `max_range`.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import int64, load, store
from pointserve.kernels.numba.neighbors.distance import is_finite_row
from pointserve.kernels.numba.neighbors.hits import pad_row
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT, run_resumable
from pointserve.operators.neighbors.primitives import search
from pointserve.operators.neighbors.primitives.search import VoxelClouds, square_radius

# The cost of one step of the scan, in nanoseconds or units of work, and a typical step count.
_STEP_COST, _STEPS_PER_QUERY = 16, 32
# Two coordinates form one key. With non-negative sites, a bound below 2^32 fits the lower half.
_KEY_SHIFT = 32


@search.find_voxel_neighbors.register("numba")
def find_voxel_neighbors(
    run: Run, clouds: VoxelClouds, max_range: tuple[int, int, int], r: float, k: int
) -> tuple[Array, Array]:
    query_count, r2 = len(clouds.y), square_radius(r, clouds.x)
    table, counts = run.empty((query_count, k), np.int32), run.empty(query_count, np.int32)
    arguments = (run, _search, *clouds, max_range, r2, table, counts)
    ns_per_query = _STEP_COST * _STEPS_PER_QUERY + k
    run.distribute_tasks("search", query_count, ns_per_query, run_resumable, *arguments)
    return table, counts


@kernel
def _search(
    start: int,
    stop: int,
    x: Array,
    sites: Array,
    order: Array,
    y: Array,
    y_sites: Array,
    max_range: tuple[int, int, int],
    r2: Any,
    table: Array,
    counts: Array,
) -> int:
    site_count, k, work = len(x), table.shape[1], 0
    while start < stop and work < WORK_PER_CHECKPOINT:
        batch, count = int64(y_sites[start, 0]), 0
        z_min, z_max = _compute_window(y_sites[start, 1], max_range[0])
        y_min, y_max = _compute_window(y_sites[start, 2], max_range[1])
        x_min, x_max = _compute_window(y_sites[start, 3], max_range[2])
        index = site_count
        if min(batch, z_max, y_max, x_max) >= 0 and is_finite_row(y, start):
            index = _bisect_sites(sites, 0, site_count, _pack_site(batch, z_min, y_min, x_min))
        while index < site_count and count < k:
            site_batch, site_z, site_y, site_x = _load_site(sites, index)
            if site_batch > batch or site_z > z_max:
                break
            if site_y > y_max:
                index = _skip_sites(sites, index, _pack_site(batch, site_z + 1, y_min, x_min))
            elif site_y < y_min or site_x < x_min:
                target = _pack_site(batch, site_z, max(site_y, y_min), x_min)
                index = _skip_sites(sites, index, target)
            elif site_x > x_max:
                next_row = (site_z, site_y + 1) if site_y < y_max else (site_z + 1, y_min)
                index = _skip_sites(sites, index, _pack_site(batch, *next_row, x_min))
            else:
                row = load(order, index)
                dx, dy = x[row, 0] - y[start, 0], x[row, 1] - y[start, 1]
                dz = x[row, 2] - y[start, 2]
                if dx * dx + dy * dy + dz * dz <= r2 and is_finite_row(x, row):
                    store(table, start * k + count, row)
                    count += 1
                index += 1
            work += _STEP_COST
        pad_row(table, start, count)
        store(counts, start, count)
        start += 1
    return start


@inline
def _compute_window(center: int, half_width: int) -> tuple[int, int]:
    return max(center - half_width, 0), center + half_width


@inline
def _load_site(sites: Array, index: int) -> tuple[int, int, int, int]:
    stride = sites.shape[1]
    batch, z = int64(load(sites, index)), int64(load(sites, stride + index))
    return batch, z, int64(load(sites, 2 * stride + index)), int64(load(sites, 3 * stride + index))


@inline
def _pack_site(batch: int, z: int, y: int, x: int) -> tuple[int, int]:
    """Return two keys that are ordered as the sites are."""
    return batch << _KEY_SHIFT | z, y << _KEY_SHIFT | x


@inline
def _is_site_below(sites: Array, index: int, target: tuple[int, int]) -> bool:
    major, minor = _pack_site(*_load_site(sites, index))
    return (major < target[0]) | ((major == target[0]) & (minor < target[1]))


@inline
def _bisect_sites(sites: Array, low: int, high: int, target: tuple[int, int]) -> int:
    """Return the first index in `low:high` whose site is not below `target`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if _is_site_below(sites, middle, target) else (low, middle)
    return low


@inline
def _skip_sites(sites: Array, index: int, target: tuple[int, int]) -> int:
    """Return the first index after `index` whose site is not below `target`, or the site count."""
    step = 1
    while index + step < sites.shape[1] and _is_site_below(sites, index + step, target):
        index, step = index + step, 2 * step
    return _bisect_sites(sites, index + 1, min(index + step, sites.shape[1]), target)

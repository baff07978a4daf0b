"""Neighbor search by brute force: every query against every point of its sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size
from pointserve.operators.grouping.primitives.keys import rank_among_equals
from pointserve.operators.neighbors.primitives.batches import (
    compute_max_sample_size,
    find_finite_rows,
)

# The Python overhead of a query that is alone in its sample, in array elements.
_QUERY_OVERHEAD = 64


class Clouds(NamedTuple):
    """The candidates `x`, the queries `y`, and the offsets of their samples."""

    x: Array
    y: Array
    ptr_x: Array
    ptr_y: Array


class VoxelClouds(NamedTuple):
    """The candidates `x` and the queries `y`, with their sites.

    Column i of `sorted_sites` [4,Nx] is the site of `x[order[i]]`. `y_sites` is [Ny,4].
    """

    x: Array
    sorted_sites: Array
    order: Array
    y: Array
    y_sites: Array


def compute_squared_distances(queries: Array, points: Array) -> Array:
    """Return d2 [Q,P], summed in dimension order."""
    total = np.zeros((len(queries), len(points)), points.dtype)
    for d in range(points.shape[1]):
        total += np.square(points[:, d] - queries[:, d, None])
    return total


def square_radius(r: float, points: Array) -> np.floating:
    """Return r * r, computed in the dtype of `points`."""
    rounded: np.floating = points.dtype.type(r)
    return rounded * rounded


def _iterate_samples(clouds: Clouds, start: int, stop: int) -> Iterator[tuple[int, int, Array]]:
    """Yield (first query, first point, d2) for each sample with queries in `start:stop`."""
    x, y, ptr_x, ptr_y = clouds
    while start < stop:
        sample = ptr_y.searchsorted(np.int32(start), "right") - 1
        end, first_point = min(stop, ptr_y[sample + 1]), ptr_x[sample]
        points = x[first_point : ptr_x[sample + 1]]
        yield start, first_point, compute_squared_distances(y[start:end], points)
        start = end


def _reserve_tile(run: Run, y: Array, candidate_count: int) -> int:
    """Return the number of queries per tile, after reserving one tile's temporary arrays."""
    tile_size = choose_numpy_tile_size(candidate_count * y.shape[1] + _QUERY_OVERHEAD)
    run.reserve((min(tile_size, len(y)), candidate_count), np.int64, copies=4)
    return tile_size


def _select_edges(run: Run, is_hit: Array, max_count: int) -> Array:
    """Return the (row, column) [2,E] of the first `max_count` true entries in each row."""
    rows, columns = np.nonzero(is_hit)
    is_kept = rank_among_equals(rows) < max_count
    run.reserve((2, int(np.count_nonzero(is_kept))), np.int32, copies=2)
    return np.array([rows[is_kept], columns[is_kept]], np.int32)


def _fill_table(run: Run, table: Array, queries: Array, points: Array) -> tuple[Array, Array]:
    """Write the edges to `table`, padded with each row's first hit or -1. Also return counts."""
    run.reserve(len(queries), np.int64, copies=5)
    run.reserve(len(table), np.int32, copies=3)
    slots = rank_among_equals(queries)
    table[:] = -1
    table[queries[slots == 0]] = points[slots == 0, None]
    table[queries, slots] = points
    return table, np.bincount(queries, minlength=len(table)).astype(np.int32)


def _find_edges(run: Run, clouds: Clouds, min_radius: float, r: float, max_count: int) -> Array:
    min_r2, r2 = square_radius(min_radius, clouds.x), square_radius(r, clouds.x)
    parts = [np.empty((2, 0), np.int32)]

    def search_tile(start: int, stop: int) -> None:
        for first_query, first_point, d2 in _iterate_samples(clouds, start, stop):
            edges = _select_edges(run, (d2 < r2) & ((d2 >= min_r2) | (d2 == 0)), max_count)
            parts.append(edges + np.array([[first_query], [first_point]], np.int32))

    tile_size = _reserve_tile(run, clouds.y, compute_max_sample_size(run, clouds.ptr_x))
    run.tiles("search", len(clouds.y), tile_size, search_tile, serial=True)
    return np.concatenate(parts, axis=1)


@Primitive
def find_radius_edges(run: Run, clouds: Clouds, r: float, max_count: int) -> Array:
    """Return the edges [2,E] from each query to its first `max_count` points with d2 < r * r."""
    return _find_edges(run, clouds, 0, r, max_count)


@Primitive
def find_ball_neighbors(
    run: Run, clouds: Clouds, min_radius: float, r: float, k: int
) -> tuple[Array, Array]:
    """Return each query's first `k` hits as a padded table [Ny,k], and the hit counts.

    A hit has d2 < r * r, and either d2 >= min_radius * min_radius or d2 == 0.
    """
    table = run.empty((len(clouds.y), k), np.int32)
    return _fill_table(run, table, *_find_edges(run, clouds, min_radius, r, k))


@Primitive
def find_voxel_neighbors(
    run: Run, clouds: VoxelClouds, max_range: tuple[int, int, int], r: float, k: int
) -> tuple[Array, Array]:
    """Return each query's first `k` hits in site order as a padded table, and the hit counts.

    A hit has d2 <= r * r, and a site in the query's sample within `max_range` of the query's.
    """
    x, sorted_sites, order, y, y_sites = clouds
    table = run.empty((len(y), k), np.int32)
    run.reserve(x.shape, x.dtype, copies=2)
    points, parts = x[order], [np.empty((2, 0), np.int32)]
    is_finite = np.isfinite(points).all(axis=1)

    def search_tile(start: int, stop: int) -> None:
        is_hit = compute_squared_distances(y[start:stop], points) <= square_radius(r, x)
        is_hit &= is_finite & np.isfinite(y[start:stop]).all(axis=1, keepdims=True)
        for axis, limit in enumerate((0, *max_range)):
            offsets = sorted_sites[axis] - y_sites[start:stop, axis, None].astype(np.int64)
            is_hit &= abs(offsets) <= limit
        queries, columns = _select_edges(run, is_hit, k)
        parts.append(np.array([queries + start, order[columns]]))

    run.tiles("search", len(y), _reserve_tile(run, y, len(x)), search_tile, serial=True)
    return _fill_table(run, table, *np.concatenate(parts, axis=1))


@Primitive
def find_nearest_neighbors(run: Run, clouds: Clouds, k: int) -> tuple[Array, Array]:
    """Return the indices and d2 of each query's `k` nearest finite points, or -1 and infinity."""
    x, y, ptr_x, ptr_y = clouds
    indices, dist2 = run.full((len(y), k), -1, np.int32), run.full((len(y), k), np.inf, y.dtype)
    finite_rows, ptr_x = find_finite_rows(run, x, ptr_x)
    run.reserve(x.shape, x.dtype)
    finite_clouds = Clouds(x[finite_rows], y, ptr_x, ptr_y)

    def search_tile(start: int, stop: int) -> None:
        for first_query, first_point, d2 in _iterate_samples(finite_clouds, start, stop):
            if not (count := min(k, d2.shape[1])):
                continue
            query, point = np.nonzero(d2 <= np.partition(d2, count - 1)[:, count - 1, None])
            order = np.lexsort((d2[query, point], query))
            query, point, slot = query[order], point[order], rank_among_equals(query)
            is_kept = (slot < k) & np.isfinite(y[first_query + query]).all(axis=1)
            query, point, slot = query[is_kept], point[is_kept], slot[is_kept]
            indices[first_query + query, slot] = finite_rows[first_point + point]
            dist2[first_query + query, slot] = d2[query, point]

    tile_size = _reserve_tile(run, y, compute_max_sample_size(run, ptr_x))
    run.tiles("search", len(y), tile_size, search_tile, serial=True)
    return indices, dist2


@Primitive
def compute_distance_gradients(
    run: Run, grad_out: Array, x: Array, y: Array, indices: Array
) -> tuple[Array, Array]:
    """Return the gradients for `x` and `y` of the d2 from `y[q]` to `x[indices[q, j]]`."""
    grad_x, grad_y = run.zeros(x.shape, np.float64), run.zeros(y.shape, np.float64)
    run.reserve((len(x) + len(y), x.shape[1]), x.dtype)

    def accumulate_tile(start: int, stop: int) -> None:
        queries, slots = np.nonzero(indices[start:stop] >= 0)
        queries += start
        points = indices[queries, slots]
        terms = 2 * (x[points].astype(np.float64) - y[queries]) * grad_out[queries, slots, None]
        np.add.at(grad_x, points, terms)
        np.subtract.at(grad_y, queries, terms)

    tile_size = _reserve_tile(run, y, indices.shape[1] * x.shape[1])
    run.tiles("accumulate", len(y), tile_size, accumulate_tile, serial=True)
    return grad_x.astype(x.dtype, copy=False), grad_y.astype(y.dtype, copy=False)

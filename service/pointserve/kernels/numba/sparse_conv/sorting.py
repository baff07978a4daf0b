"""Sorting sites. One pass copies them to columns and finds whether they are already sorted.

Sites whose bounding box and row count together overflow a key fall back to the specification.
"""

import operator

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.attributes import Triple
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.numba.grouping.unique import Int4, KeyEncoder, encode_cell
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import LANES, int64, load, store, where
from pointserve.operators.grouping.primitives.keys import KEY_LIMIT
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import pad_to_3d
from pointserve.operators.sparse_conv.primitives import SortedSites

UNIT_STRIDE = (1, 1, 1)
# Follows the last key, so that a scan needs no bounds check.
_SENTINEL_KEY = np.iinfo(np.int64).max
_NS_PER_BOUNDED_COORDINATE, _NS_PER_KEY, _NS_PER_SITE = 0.1, 1, 3
# A partition costs a third of a sort, so only long ranges are worth splitting between threads.
_MAX_SORTED_RANGE = 1 << 15


@primitives.sort_sites.register("numba")
def sort_sites(run: Run, indices: Array) -> SortedSites:
    sites, is_sorted = copy_to_columns(run, indices)
    if is_sorted:
        return sites
    encoder = KeyEncoder(*compute_bounds(run, sites.columns))
    order, row_bits = sites.order, len(indices).bit_length()
    if encoder.span << row_bits > KEY_LIMIT:
        return primitives.sort_sites.run_reference(run, indices)
    keys = encode_sites(run, sites.columns, UNIT_STRIDE, encoder)[: len(indices)]

    def append_rows(start: int, stop: int) -> None:
        keys[start:stop] <<= row_bits
        keys[start:stop] |= order[start:stop]

    def partition_range(start: int, stop: int, lower_size: int) -> None:
        if start + lower_size < stop:
            keys[start:stop].partition(lower_size)

    def sort_range(start: int, stop: int) -> None:
        keys[start:stop].sort()
        np.bitwise_and(
            keys[start:stop], (1 << row_bits) - 1, out=order[start:stop], casting="unsafe"
        )

    run.distribute_tasks("tag", len(keys), _NS_PER_KEY, append_rows)
    level_count = (ceil_div(len(keys), _MAX_SORTED_RANGE) - 1).bit_length()
    range_size = ceil_div(len(keys), 1 << level_count)
    for level in reversed(range(level_count)):
        run.tiles(
            "partition", len(keys), 2 * range_size << level, partition_range, range_size << level
        )
    run.tiles("sort", len(keys), range_size, sort_range)
    return _gather_columns(run, indices, order, sites.columns, False)[0]


def copy_to_columns(run: Run, indices: Array) -> tuple[SortedSites, bool]:
    """Return `indices` as `SortedSites` in their given order, and whether that order ascends."""
    order, columns = run.empty(len(indices), np.int32), run.empty((4, len(indices)), np.int32)
    return _gather_columns(run, indices, order, columns, True)


def _gather_columns(
    run: Run, indices: Array, order: Array, columns: Array, is_identity: bool
) -> tuple[SortedSites, bool]:
    arguments = (indices, order, is_identity, columns)
    counts = run.distribute_tasks("columns", len(indices), _NS_PER_SITE, _write_columns, *arguments)
    repeat_count = np.array(sum(repeats for repeats, _ in counts), np.int32)
    return SortedSites(columns, order, repeat_count), not any(descents for _, descents in counts)


@kernel
def _write_columns(
    start: int, stop: int, indices: Array, order: Array, is_identity: bool, columns: Array
) -> tuple[int, int]:
    """Return how many sites equal their predecessor, and how many are below it.

    With `is_identity`, `order` is an output.
    """
    site_count, width = indices.shape
    repeat_count = descent_count = 0
    last_high = last_low = -1
    for i in range(start - (start > 0), stop):
        offset = (i if is_identity else load(order, i)) * width
        batch, c0 = load(indices, offset), load(indices, offset + 1) * (width - 3)
        c1, c2 = load(indices, offset + width - 2), load(indices, offset + width - 1)
        high, low = int64(batch) << 32 | c0, int64(c1) << 32 | c2
        repeat_count += (high == last_high) & (low == last_low)
        descent_count += (high < last_high) | (high == last_high) & (low < last_low)
        last_high, last_low = high, low
        if i >= start:
            store(columns, i, batch)
            store(columns, site_count + i, c0)
            store(columns, 2 * site_count + i, c1)
            store(columns, 3 * site_count + i, c2)
            if is_identity:
                store(order, i, i)
    return repeat_count, descent_count


@primitives.require_sites_in_grid.register("numba")
def require_sites_in_grid(
    run: Run, name: str, indices: Array, columns: Array, spatial_shape: tuple[int, ...]
) -> None:
    _, (_, *highest) = compute_bounds(run, columns)
    if any(map(operator.ge, highest, pad_to_3d(spatial_shape))):
        primitives.require_sites_in_grid.run_reference(run, name, indices, columns, spatial_shape)


def compute_bounds(run: Run, columns: Array) -> tuple[list[int], list[int]]:
    """Return the minimum and the maximum of each coordinate, or zeros if there are no sites."""
    bounds = np.zeros((2, len(columns)), np.int32)
    ns_per_axis = _NS_PER_BOUNDED_COORDINATE * columns.shape[1]
    run.distribute_tasks("bounds", len(columns), ns_per_axis, _write_bounds, columns, bounds)
    low, high = bounds.tolist()
    return low, high


@kernel
def _write_bounds(start: int, stop: int, columns: Array, bounds: Array) -> None:
    axis_count, site_count = columns.shape
    for axis in range(start, stop if site_count else start):
        low = high = load(columns, axis * site_count)
        for offset in range(axis * site_count, (axis + 1) * site_count):
            value = load(columns, offset)
            low, high = where(value < low, value, low), where(value > high, value, high)
        store(bounds, axis, low)
        store(bounds, axis_count + axis, high)


def encode_sites(run: Run, columns: Array, stride: Triple, encoder: KeyEncoder) -> Array:
    """Return the keys of the sites times `stride`, followed by more than a vector of sentinels."""
    site_count = columns.shape[1]
    keys = run.empty(site_count + LANES + 1, np.int64)
    keys[site_count:] = _SENTINEL_KEY
    arguments = (columns, stride, encoder.low, encoder.steps, keys)
    run.distribute_tasks("encode", site_count, _NS_PER_KEY, _write_keys, *arguments)
    return keys


@kernel
def _write_keys(
    start: int, stop: int, columns: Array, stride: Triple, low: Int4, steps: Int4, keys: Array
) -> None:
    site_count = columns.shape[1]
    for i in range(start, stop):
        cell = (
            int64(load(columns, i)),
            load(columns, site_count + i) * stride[0],
            load(columns, 2 * site_count + i) * stride[1],
            load(columns, 3 * site_count + i) * stride[2],
        )
        store(keys, i, encode_cell(cell, low, steps))

"""Collecting a query's first `max_count` hits from ranges of points whose rows ascend.

A range's hits need no sorting, only a merge with the earlier ones, and its scan stops at the last
row that can still be among them. `scratch` holds three lists: one range's hits, and the source and
target of the merge, which alternate. Without room for the lists, hits are only counted.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDE_LANES,
    WIDTH_8,
    WIDTH_16,
    count_bits,
    fill_as,
    int64,
    load,
    load_vector,
    make_prefix_mask,
    pack_mask,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.distance import compute_distances
from pointserve.kernels.numba.neighbors.lanes import list_lanes, merge_vectors, permute

# The hit count, the offset of the hits in `scratch`, and the range of rows that can still be hits.
type HitList = tuple[int, int, int, int]


def allocate_scratch(max_count: int) -> Array:
    """Return three lists, each with padding for sentinels, or none if `max_count` is 0."""
    return np.empty(max_count and 3 * (max_count + WIDE_LANES), np.int32)


@inline
def create_hit_list(scratch: Array, ptr: Array, sample: int) -> HitList:
    return int64(0), len(scratch) // 3, int64(load(ptr, sample)), int64(load(ptr, sample + 1))


@inline
def add_hits(
    hit_list: HitList,
    point: Any,
    ids: Array,
    planes: Array,
    begin: int,
    end: int,
    d2_range: Any,
    max_count: int,
    scratch: Array,
) -> tuple[HitList, int]:
    """Add the hits among the points `begin:end`. Return the new list, and the points tested."""
    count, offset, first_row, end_row = hit_list
    min_r2, r2 = d2_range
    index, new_count = begin, 0
    while (index < end) & (new_count < max_count) and load(ids, index) < end_row:
        d2, rows = compute_distances(WIDTH_8, planes, index, point), load_vector(ids, index)
        mask = pack_mask((d2 < r2) & (rows >= first_row) & (rows < end_row))
        if min_r2:
            mask &= pack_mask((d2 >= min_r2) | (d2 == 0))
        mask &= make_prefix_mask(end - index, LANES)
        if len(scratch):
            store(scratch, new_count, permute(rows, list_lanes(mask)))
        new_count += count_bits(mask)
        index += LANES
    merged_count = min(count + new_count, max_count)
    if new_count and len(scratch):
        store(scratch, min(new_count, max_count), fill_as(WIDTH_16, scratch, INT32_MAX))
        store(scratch, offset + count, fill_as(WIDTH_16, scratch, INT32_MAX))
        _merge_lists(scratch, offset, len(scratch) - offset, merged_count)
        offset = len(scratch) - offset
    if merged_count == max_count:
        end_row = load(scratch, offset + max_count - 1) if len(scratch) else first_row
    return (merged_count, offset, first_row, end_row), index - begin


@inline
def store_hits(hit_list: HitList, scratch: Array, hits: Array, target: int) -> int:
    """Copy the hits to `hits[target:]`, unless they are only counted, and return their count."""
    count, offset, _, _ = hit_list
    copy_rows(scratch, offset, count if len(scratch) else 0, hits, target)
    return count


@inline
def copy_rows(source: Array, offset: int, count: int, target: Array, target_offset: int) -> None:
    for i in range(count):
        store(target, target_offset + i, load(source, offset + i))


@inline
def pad_row(table: Array, row: int, count: int) -> None:
    """Fill a row of `table` after its `count` hits with the first hit, or with -1."""
    offset = row * table.shape[1]
    padding = load(table, offset) if count else -1
    for i in range(count, table.shape[1]):
        store(table, offset + i, padding)


@inline
def _merge_lists(scratch: Array, source: int, target: int, count: int) -> None:
    """Store the lowest `count` rows of the lists at 0 and at `source`, which end in sentinels."""
    pending, new, end = load_vector(scratch, int64(0)), LANES, target + count
    next_offset, source = source, source + LANES
    while target < end:
        lowest, pending = merge_vectors(pending, load_vector(scratch, next_offset))
        store(scratch, target, lowest)
        target += LANES
        is_new_lower = load(scratch, new) < load(scratch, source)
        next_offset = where(is_new_lower, new, source)
        new, source = new + LANES * is_new_lower, source + LANES * (1 - is_new_lower)

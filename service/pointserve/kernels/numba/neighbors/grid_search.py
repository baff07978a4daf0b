"""The search of a ball, in the up to eight buckets of the hash grid that it intersects."""

from typing import Any

from pointserve.core.arrays import Array
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    find_lowest_bit,
    int64,
    load,
    make_prefix_mask,
    pack_mask,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.distance import (
    compute_box_distances,
    is_finite_row,
    load_point,
)
from pointserve.kernels.numba.neighbors.grid import (
    CHUNK_SIZE,
    compute_bucket,
    find_cells,
    find_sample,
)
from pointserve.kernels.numba.neighbors.hits import add_hits, create_hit_list, store_hits
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT


@kernel
def search_grid(
    start: int,
    stop: int,
    total: int,
    y: Array,
    ptr_x: Array,
    ptr_y: Array,
    starts: Array,
    ids: Array,
    planes: Array,
    bounds: Array,
    axes: tuple[int, int, int],
    cells_per_unit: float,
    shift: int,
    radius: float,
    d2_range: Any,
    counts: Array,
    max_count: int,
    scratch: Array,
    hits: Array,
    buckets: Array,
) -> tuple[int, int]:
    """Write `counts`, and append to the `total` entries of `hits`. `buckets` is scratch.

    Return the query at which to resume, and the new total.
    """
    sample, work = find_sample(ptr_y, start), 0
    while start < stop and work < WORK_PER_CHECKPOINT:
        while load(ptr_y, sample + 1) <= start:
            sample += 1
        point, offset = load_point(y, start), start * y.shape[1]
        a0, a1 = find_cells(load(y, offset + axes[0]), radius, cells_per_unit)
        b0, b1 = find_cells(load(y, offset + axes[1]), radius, cells_per_unit)
        c0, c1 = find_cells(load(y, offset + axes[2]), radius, cells_per_unit)
        repeated_axes, bucket_count = (a0 == a1) << 2 | (b0 == b1) << 1 | (c0 == c1), 0
        for corner in range(8):
            a, b = where(corner & 4 > 0, a1, a0), where(corner & 2 > 0, b1, b0)
            bucket = compute_bucket(sample, a, b, where(corner & 1 > 0, c1, c0), shift)
            store(buckets, bucket_count, bucket)
            is_occupied = load(starts, bucket) < load(starts, bucket + 1)
            bucket_count += is_occupied & (corner & repeated_axes == 0)
        hit_list = create_hit_list(scratch, ptr_x, sample)
        for position in range(bucket_count * is_finite_row(y, start)):
            bucket = load(buckets, position)
            begin, end = int64(load(starts, bucket)), int64(load(starts, bucket + 1))
            if end - begin >= CHUNK_SIZE:
                first_near = _skip_far_chunks(
                    point, d2_range[1], hit_list[3], ids, bounds, begin, end
                )
                work += (first_near - begin) // CHUNK_SIZE
                begin = first_near
            hit_list, point_count = add_hits(
                hit_list, point, ids, planes, begin, end, d2_range, max_count, scratch
            )
            work += point_count * len(planes)
        store(counts, start, store_hits(hit_list, scratch, hits, total))
        total += load(counts, start)
        start += 1
    return start, total


@inline
def _skip_far_chunks(
    point: Any, r2: Any, end_row: int, ids: Array, bounds: Array, begin: int, end: int
) -> int:
    """Return the start of the first chunk in `begin:end` that can have a hit, or `end`."""
    first, chunk_count, chunk = begin // CHUNK_SIZE, (end - begin) // CHUNK_SIZE, 0
    if not pack_mask(compute_box_distances(bounds, (bounds.shape[1] >> 1) + first, point) < r2) & 1:
        return end
    while chunk < chunk_count and load(ids, begin + chunk * CHUNK_SIZE) < end_row:
        lanes = pack_mask(compute_box_distances(bounds, first + chunk, point) < r2)
        lanes &= make_prefix_mask(chunk_count - chunk, LANES)
        if lanes:
            return begin + (chunk + find_lowest_bit(lanes)) * CHUNK_SIZE
        chunk += LANES
    return end

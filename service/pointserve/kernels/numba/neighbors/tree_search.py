"""The search of a ball, or of a spherical shell and its center, on the k-d tree.

Unlike the grid, the tree prunes on every axis, and skips a dense cluster inside the inner radius.
Children are visited in the order of their lowest rows, so that a cap ends the search early.
"""

from typing import Any

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDTH_8,
    fill_as,
    find_lowest_bit,
    load,
    load_vector,
    maximum,
    pack_mask,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.distance import (
    compute_box_distances,
    is_finite_row,
    load_point,
)
from pointserve.kernels.numba.neighbors.grid import find_sample
from pointserve.kernels.numba.neighbors.hits import add_hits, create_hit_list, store_hits
from pointserve.kernels.numba.neighbors.lanes import reduce_min
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT
from pointserve.kernels.numba.neighbors.tree import BEGIN, CHILD, END, MIN_ROW, get_field

# Each leaf with a hit costs a merge, and scanning is cheaper than that.
LEAF_SIZE = 128
_LEVEL_SIZE = LANES + 1


@kernel
def search_tree(
    start: int,
    stop: int,
    total: int,
    y: Array,
    ptr_x: Array,
    ptr_y: Array,
    nodes: Array,
    bounds: Array,
    ids: Array,
    planes: Array,
    d2_range: Any,
    counts: Array,
    max_count: int,
    scratch: Array,
    hits: Array,
    stack: Array,
) -> tuple[int, int]:
    """Do what `search_grid` does, for hits that also need `d2_range[0] <= d2` or `d2 == 0`.

    A level of `stack` has the lowest rows of the children that are pending, and the first child.
    """
    sample, work = find_sample(ptr_y, start), 0
    while start < stop and work < WORK_PER_CHECKPOINT:
        while load(ptr_y, sample + 1) <= start:
            sample += 1
        point, hit_list = load_point(y, start), create_hit_list(scratch, ptr_x, sample)
        node, size = where(is_finite_row(y, start), sample, -1), 0
        while node >= 0:
            child = get_field(nodes, CHILD, node)
            if child:
                min_rows = load_vector(nodes, MIN_ROW * nodes.shape[1] + child)
                is_candidate = _intersect_shell(bounds, child, point, d2_range)
                store(stack, size, where(is_candidate, min_rows, INT32_MAX))
                store(stack, size + LANES, child)
                size += _LEVEL_SIZE
            else:
                begin, end = get_field(nodes, BEGIN, node), get_field(nodes, END, node)
                hit_list, _ = add_hits(
                    hit_list, point, ids, planes, begin, end, d2_range, max_count, scratch
                )
                work += (end - begin) * len(planes)
            node = -1
            while size and node < 0:
                min_rows = load_vector(stack, size - _LEVEL_SIZE)
                if pack_mask(min_rows < hit_list[3]):
                    is_next = min_rows == reduce_min(min_rows)
                    store(stack, size - _LEVEL_SIZE, where(is_next, INT32_MAX, min_rows))
                    node = load(stack, size - 1) + find_lowest_bit(pack_mask(is_next))
                else:
                    size -= _LEVEL_SIZE
        store(counts, start, store_hits(hit_list, scratch, hits, total))
        total += load(counts, start)
        start += 1
    return start, total


@inline
def _intersect_shell(bounds: Array, first: int, point: Any, d2_range: Any) -> Any:
    """Return which of the `LANES` boxes from `first` on can hold a hit."""
    points, offset = point[3], point[4]
    min_d2, max_d2 = compute_box_distances(bounds, first, point), fill_as(WIDTH_8, bounds, 0)
    for d in range(points.shape[1] if d2_range[0] else 0):
        value, low_offset = load(points, offset + d), d * bounds.shape[1] + first
        high = load_vector(bounds, low_offset + (bounds.size >> 1))
        delta = maximum(high - value, value - load_vector(bounds, low_offset))
        max_d2 = max_d2 + delta * delta
    return (min_d2 < d2_range[1]) & ((min_d2 == 0) | (max_d2 >= d2_range[0]))

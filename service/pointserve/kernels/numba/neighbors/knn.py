"""Nearest neighbors, by a depth-first search of the k-d tree that visits near children first.

A leaf's points that precede the current bound are appended to a list of candidates. Whenever that
list has grown by half of k, the surplus is discarded, which tightens the bound.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.run import Run
from pointserve.core.tiling import NUMPY_TILE_ELEMENTS
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDE_LANES,
    WIDTH_8,
    fill_as,
    find_lowest_bit,
    int64,
    load,
    load_vector,
    pack_mask,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.distance import (
    compute_box_distances,
    compute_distances,
    is_finite_row,
    load_point,
    pad_coordinates,
)
from pointserve.kernels.numba.neighbors.grid import find_sample
from pointserve.kernels.numba.neighbors.lanes import reduce_min, view_as_integers
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT, run_resumable
from pointserve.kernels.numba.neighbors.top_k import (
    append_candidates,
    discard_candidates,
    is_before,
    load_bound,
    sort_candidates,
)
from pointserve.kernels.numba.neighbors.tree import (
    BEGIN,
    CHILD,
    END,
    MAX_DEPTH,
    MIN_ROW,
    build_tree,
    get_field,
)
from pointserve.operators.neighbors.primitives import search
from pointserve.operators.neighbors.primitives.search import Clouds

# A leaf holds about k points, within these limits.
_MIN_LEAF_SIZE, _MAX_LEAF_SIZE = 32, 128
# Up to this many candidates, sorting them costs no more than discarding some.
_MAX_EAGER_SORT_COUNT = 32
# Fewer new candidates than this are not worth another sort.
_MIN_SURPLUS = 4
# Above this k, NumPy sorts a query's candidates faster than `sort_candidates`.
_MAX_KERNEL_SORT_K = 2048
# The result of a query is reused for its repetitions if it took this much work per neighbor.
_MIN_REUSED_WORK = 512
# The time of a search per coordinate, and per coordinate and neighbor.
_QUERY_NS, _NEIGHBOR_NS = 60, 8
# By item size: the integer type for the bits of a d2, and the bits of infinity.
_KEY_TYPES = {4: (np.int32, 0x7F80 << 16), 8: (np.int64, 0x7FF0 << 48)}


@search.find_nearest_neighbors.register("numba")
def find_nearest_neighbors(run: Run, clouds: Clouds, k: int) -> tuple[Array, Array]:
    shape, dtype = (len(clouds.y), k), clouds.y.dtype
    indices, dist2 = run.empty(shape, np.int32), run.empty(shape, dtype)
    if not indices.size:
        return indices, dist2
    x, y = pad_coordinates(run, clouds.x), pad_coordinates(run, clouds.y)
    k = max(min(k, len(x)), 1)
    leaf_size = min(max(k, _MIN_LEAF_SIZE), _MAX_LEAF_SIZE)
    tree = build_tree(run, x, clouds.ptr_x, leaf_size)
    key_type, infinite_key = _KEY_TYPES[dtype.itemsize]
    max_count = max(k + k // 4, _MAX_EAGER_SORT_COUNT)
    capacity = max_count + k // 2 + _MIN_SURPLUS + leaf_size + WIDE_LANES
    run.reserve(capacity, np.int64, copies=8 * min(run.thread_count, len(y)))

    def search_tile(start: int, stop: int) -> None:
        keys, rows = np.empty(2 * capacity, key_type), np.empty(2 * capacity, np.int32)
        stack = np.empty(MAX_DEPTH * LANES, key_type), np.empty(MAX_DEPTH, np.int32)
        scratch = keys, rows, np.empty(capacity, np.int32), *stack, np.array([-1])
        arguments = y, clouds.ptr_y, k, max_count, infinite_key, *tree, *scratch
        if k <= _MAX_KERNEL_SORT_K:
            run_resumable(start, stop, run, _search, *arguments, 0, dist2.view(key_type), indices)
            return
        d2, candidates = np.empty((1, max_count), dtype), np.empty((1, max_count), np.int32)
        for query in range(start, stop):
            run.checkpoint()
            _search(query, query + 1, *arguments, query, d2.view(key_type), candidates)
            _write_nearest(run, d2[0], candidates[0], dist2[query], indices[query])

    ns_per_query = x.shape[1] * (_QUERY_NS + _NEIGHBOR_NS * k) + shape[1]
    run.distribute_tasks("search", len(y), ns_per_query, search_tile)
    return indices, dist2


def _write_nearest(run: Run, d2: Array, rows: Array, dist2: Array, indices: Array) -> None:
    """Sort one query's candidates, and write the first of them to its `dist2` and `indices`."""
    # Complex numbers are ordered lexicographically. As uint32, the padding of -1 is last.
    pairs = np.empty(len(d2), np.complex128)
    pairs.real, pairs.imag = d2, rows.view(np.uint32)
    _sort_interruptibly(run, pairs)
    pairs = pairs[: len(indices)]
    dist2[: len(pairs)], indices.view(np.uint32)[: len(pairs)] = pairs.real, pairs.imag
    dist2[len(pairs) :], indices[len(pairs) :] = np.inf, -1


def _sort_interruptibly(run: Run, values: Array) -> None:
    run.checkpoint()
    if len(values) <= NUMPY_TILE_ELEMENTS:
        values.sort()
        return
    values.partition(middle := len(values) // 2)
    _sort_interruptibly(run, values[:middle])
    _sort_interruptibly(run, values[middle:])


@kernel
def _search(
    query: int,
    stop: int,
    y: Array,
    ptr_y: Array,
    k: int,
    max_count: int,
    infinite_key: int,
    nodes: Array,
    bounds: Array,
    ids: Array,
    planes: Array,
    keys: Array,
    rows: Array,
    ranks: Array,
    stack_keys: Array,
    stack_nodes: Array,
    costly_query: Array,
    first_query: int,
    key_table: Array,
    row_table: Array,
) -> int:
    """Write the neighbors of `query:stop` to the tables, whose row 0 is that of `first_query`.

    Above `_MAX_KERNEL_SORT_K`, they are up to `max_count` unsorted candidates instead. Return the
    query at which to resume. `costly_query` holds the latest query whose result may be reused.
    """
    sample, width, work = find_sample(ptr_y, query), row_table.shape[1], 0
    while query < stop and work < WORK_PER_CHECKPOINT:
        while load(ptr_y, sample + 1) <= query:
            sample += 1
        target, earlier = (query - first_query) * width, load(costly_query, 0)
        work += width
        # Padding repeats one query, whose search can visit every point.
        if earlier >= max(load(ptr_y, sample), first_query) and _are_rows_equal(y, query, earlier):
            source = (earlier - first_query) * width
            for column in range(width):
                store(key_table, target + column, load(key_table, source + column))
                store(row_table, target + column, load(row_table, source + column))
            query += 1
            continue

        point, node = load_point(y, query), where(is_finite_row(y, query), sample, -1)
        bound = fill_as(WIDTH_8, keys, infinite_key), fill_as(WIDTH_8, rows, INT32_MAX)
        base = count = sorted_count = depth = step_count = int64(0)
        limit = k
        while True:
            child = get_field(nodes, CHILD, node) if node >= 0 else 0
            if child:
                box_keys = view_as_integers(compute_box_distances(bounds, child, point))
                store(stack_keys, depth * LANES, box_keys)
                store(stack_nodes, depth, child)
                depth += 1
                lanes = pack_mask(box_keys == 0)
                if (count == 0) & (lanes != 0):  # The first descent needs no comparison.
                    node = child + find_lowest_bit(lanes)
                    store(stack_keys, (depth - 1) * LANES + node - child, infinite_key + 1)
                    continue
            elif node >= 0:
                begin, end = get_field(nodes, BEGIN, node), get_field(nodes, END, node)
                step_count += end - begin
                while begin < end:
                    new_keys = view_as_integers(compute_distances(WIDTH_8, planes, begin, point))
                    new_rows = load_vector(ids, begin)
                    count = append_candidates(
                        new_keys, new_rows, end - begin, bound, keys, rows, base, count
                    )
                    begin += LANES
            if count >= limit or (node < 0 and count != sorted_count):
                sorted_count = 0
                while count > max_count:
                    count, bound = discard_candidates(keys, rows, base, count, k, step_count, bound)
                    step_count += 1
                if count <= _MAX_EAGER_SORT_COUNT or (node < 0 and k <= _MAX_KERNEL_SORT_K):
                    base = sort_candidates(keys, rows, base, count, ranks)
                    work += count * count // LANES
                    sorted_count = count = min(count, k)
                    bound = load_bound(keys, rows, base + count - 1)
                limit = count + k // 2 + _MIN_SURPLUS
            if node < 0:
                break
            node, depth = _pop_nearest(nodes, stack_keys, stack_nodes, depth, bound, infinite_key)

        for column in range(count):
            store(key_table, target + column, load(keys, base + column))
            store(row_table, target + column, load(rows, base + column))
        for column in range(count, width):
            store(key_table, target + column, infinite_key)
            store(row_table, target + column, -1)
        work += step_count * len(planes)
        if step_count * len(planes) >= _MIN_REUSED_WORK * k:
            store(costly_query, 0, query)
        query += 1
    return query


@inline
def _pop_nearest(
    nodes: Array, stack_keys: Array, stack_nodes: Array, depth: int, bound: Any, infinite_key: int
) -> tuple[int, int]:
    """Return the nearest pending node of the deepest level that precedes `bound`, and its depth.

    The node is -1 if there is none. A visited node gets a key above `infinite_key`.
    """
    while depth:
        first, offset = int64(load(stack_nodes, depth - 1)), (depth - 1) * LANES
        box_keys = load_vector(stack_keys, offset)
        min_rows = load_vector(nodes, MIN_ROW * nodes.shape[1] + first)
        if pack_mask(is_before(box_keys, min_rows, bound[0], bound[1])):
            is_nearest = box_keys == reduce_min(box_keys)
            lanes = pack_mask(is_nearest)
            if lanes & lanes - 1:
                lanes = pack_mask(min_rows == reduce_min(where(is_nearest, min_rows, INT32_MAX)))
            store(stack_keys, offset + find_lowest_bit(lanes), infinite_key + 1)
            return first + find_lowest_bit(lanes), depth
        depth -= 1
    return -1, 0


@inline
def _are_rows_equal(points: Array, row: int, other_row: int) -> bool:
    dims, is_equal = points.shape[1], True
    for d in range(dims):
        is_equal &= load(points, row * dims + d) == load(points, other_row * dims + d)
    return is_equal

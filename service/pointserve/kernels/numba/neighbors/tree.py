"""A k-d tree per sample, over its finite points, with `LANES` children per node.

The children of a node result from repeatedly splitting the largest one on its longest axis, and a
search tests them as one vector. Splits are stable: the rows within a leaf ascend. Bounds are
computed from the points themselves, so a poor split affects a search's speed and never its result.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.run import Run
from pointserve.core.tiling import choose_tile_size
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDE_LANES,
    WIDTH_8,
    count_bits,
    fill_as,
    find_lowest_bit,
    int64,
    load,
    load_vector,
    load_wide,
    make_prefix_mask,
    pack_mask,
    reduce_max,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.distance import (
    is_finite_row,
    load_point,
    store_bounds,
    store_point,
)
from pointserve.kernels.numba.neighbors.lanes import list_lanes, permute
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT, run_resumable

# The fields of a node. It holds the points `BEGIN:END`, whose lowest row is MIN_ROW. Unless CHILD
# is 0, its children are the LANES nodes from CHILD on, of which some may be empty.
BEGIN, END, CHILD, MIN_ROW, _FIELD_COUNT = range(5)
# Each side of a split has at least this fraction of the points, and at least LANES of them.
_MIN_SPLIT_DIVISOR = 32
# So seven splits leave at most (31/32)^7 of the points in a child, which bounds the depth.
MAX_DEPTH = 100
# The nodes that are pending in a depth-first traversal, and padding for a vector store.
STACK_SIZE = (MAX_DEPTH + 1) * LANES
# Splitting in the middle of the axis gives compact boxes. The median is used instead if a side
# would get less than this fraction of the points.
_MIN_MIDPOINT_DIVISOR = 8
# One task builds a subtree of up to this many points, and only the children of a larger node.
_MAX_SUBTREE_SIZE = 1 << 14
# The time per coordinate to copy it, and to build a subtree, in nanoseconds.
_COPY_NS, _SUBTREE_NS = 0.6, 4


class Tree(NamedTuple):
    """Point i of the tree is the row `ids[i]`, at `planes[:, i]`. Both arrays end in padding.

    Node n is the column n of `nodes`, and of `bounds` as in `store_bounds`. Node b is the root of
    sample b, and has no bounds if it is a leaf. An empty node is infinitely far from any point.
    """

    nodes: Array
    bounds: Array
    ids: Array
    planes: Array


def build_tree(run: Run, points: Array, ptr: Array, leaf_size: int) -> Tree:
    """Build the tree of `points`, with at most `leaf_size` >= 32 points per leaf."""
    ids, planes, ptr = _copy_finite_points(run, points, ptr)
    point_count, dims = points.shape
    root_count = len(ptr) + -len(ptr) % LANES
    node_count = root_count + LANES * (2 * point_count // leaf_size)
    nodes = run.empty((_FIELD_COUNT, node_count), np.int32)
    tree = Tree(nodes, run.empty((2 * dims, node_count), points.dtype), ids, planes)
    buffers = run.empty(point_count, points.dtype), *run.empty((2, point_count), np.int32)
    run.reserve(len(ptr), np.int32)
    pending, pending_size = np.arange(len(ptr) - 1, dtype=np.int32), point_count

    def build_tile(start: int, stop: int) -> None:
        arguments = pending, ptr, root_count, leaf_size, *tree, *buffers
        run_resumable(start, stop, run, _build_subtrees, *arguments, np.empty(STACK_SIZE, np.int32))

    while len(pending):
        ns_per_node = _SUBTREE_NS * dims * pending_size / len(pending)
        run.distribute_tasks("split", len(pending), ns_per_node, build_tile)
        if pending_size <= _MAX_SUBTREE_SIZE:
            break
        run.check_allocation(len(pending), np.int32, copies=4)
        begins, ends, children = nodes[:MIN_ROW].take(pending, axis=1)
        sizes = ends - begins
        is_unfinished = sizes > max(_MAX_SUBTREE_SIZE, leaf_size)
        pending = (children[is_unfinished, None] + np.arange(LANES, dtype=np.int32)).ravel()
        pending_size = int(sizes[is_unfinished].sum())
    return tree


def get_rows(tree: Tree, sample_count: int) -> Array:
    """Return the finite rows in the order of the tree."""
    return tree.ids[: tree.nodes[END, sample_count - 1]]


@inline
def get_field(nodes: Array, field: int, node: int) -> int:
    return int64(load(nodes, field * nodes.shape[1] + node))


def _copy_finite_points(run: Run, points: Array, ptr: Array) -> tuple[Array, Array, Array]:
    """Return the finite rows, their coordinate planes, and the samples' offsets in them."""
    point_count, dims = points.shape
    ids = run.empty(point_count + WIDE_LANES, np.int32)
    planes = run.empty((dims, len(ids)), points.dtype)
    tile_size = choose_tile_size(point_count, _COPY_NS * dims)

    def copy_tiles(targets: Any) -> list[int]:
        def copy_tile(start: int, stop: int) -> int:
            return _copy_points(start, stop, targets[start // tile_size], points, ids, planes)

        return run.tiles("copy", point_count, tile_size, copy_tile)

    counts = copy_tiles(range(0, point_count, tile_size))
    if sum(counts) == point_count:
        return ids, planes, ptr
    copy_tiles([0, *accumulate(counts)])  # Again, without gaps between the tiles.
    run.reserve(len(ptr), np.int32, copies=3)
    return ids, planes, ids[: sum(counts)].searchsorted(ptr).astype(np.int32)


@kernel
def _copy_points(
    start: int, stop: int, target: int, points: Array, ids: Array, planes: Array
) -> int:
    """Copy the finite rows in `start:stop` to the columns from `target` on. Return their count."""
    index = target
    for row in range(start, stop):
        if is_finite_row(points, row):
            store(ids, index, row)
            store_point(load_point(points, row), planes, index)
            index += 1
    return index - target


@kernel
def _build_subtrees(
    start: int,
    stop: int,
    pending: Array,
    ptr: Array,
    root_count: int,
    leaf_size: int,
    nodes: Array,
    bounds: Array,
    ids: Array,
    planes: Array,
    value_buffer: Array,
    row_buffer: Array,
    masks: Array,
    stack: Array,
) -> int:
    """Split the nodes `pending[start:stop]`, and return the position at which to resume.

    A subtree of n points has fewer than 2n / `leaf_size` inner nodes. Each gets a range of `nodes`
    for that many, and uses the buffers only at its points' indices, so subtrees are independent.
    """
    stride, work = nodes.shape[1], 0
    while start < stop and work < WORK_PER_CHECKPOINT:
        root = int64(load(pending, start))
        start += 1
        if root < root_count:
            begin, end = int64(load(ptr, root)), int64(load(ptr, root + 1))
            _store_node(root, begin, end, nodes, bounds, ids, planes)
            child = root_count + LANES * (2 * begin // leaf_size)
            store(nodes, CHILD * stride + root, where(end - begin > leaf_size, child, 0))
        root_size = get_field(nodes, END, root) - get_field(nodes, BEGIN, root)
        work += root_size * len(planes) * _SUBTREE_NS
        store(stack, 0, root)
        depth = int64(root_size > leaf_size)
        while depth:
            depth -= 1
            source = int64(load(stack, depth))
            first = target = get_field(nodes, CHILD, source)
            _clear_nodes(first, nodes, bounds)
            for sibling in range(first + 1, first + LANES):
                begin, end = get_field(nodes, BEGIN, source), get_field(nodes, END, source)
                if end - begin <= leaf_size:
                    break
                axis, midpoint = _find_longest_axis(bounds, source)
                middle = _split_points(
                    begin, end, axis, midpoint, ids, planes, value_buffer, row_buffer, masks
                )
                for node, low, high in (target, begin, middle), (sibling, middle, end):
                    _store_node(node, low, high, nodes, bounds, ids, planes)
                sizes = load_vector(nodes, END * stride + first) - load_vector(nodes, first)
                source = target = first + find_lowest_bit(pack_mask(sizes == reduce_max(sizes)))
            child = first + LANES
            for node in range(first, first + LANES):
                size = get_field(nodes, END, node) - get_field(nodes, BEGIN, node)
                if size > leaf_size:
                    store(nodes, CHILD * stride + node, child)
                    child += LANES * (2 * size // leaf_size - 1)
                    store(stack, depth, node)
                    depth += root_size <= _MAX_SUBTREE_SIZE
    return start


@inline
def _clear_nodes(first: int, nodes: Array, bounds: Array) -> None:
    for field in range(_FIELD_COUNT):
        value = where(field == MIN_ROW, INT32_MAX, 0)
        store(nodes, field * nodes.shape[1] + first, fill_as(WIDTH_8, nodes, value))
    for side in range(len(bounds)):
        bound = where(2 * side < len(bounds), np.inf, -np.inf)
        store(bounds, side * bounds.shape[1] + first, fill_as(WIDTH_8, bounds, bound))


@inline
def _store_node(
    node: int, begin: int, end: int, nodes: Array, bounds: Array, ids: Array, planes: Array
) -> None:
    store(nodes, BEGIN * nodes.shape[1] + node, begin)
    store(nodes, END * nodes.shape[1] + node, end)
    store(nodes, MIN_ROW * nodes.shape[1] + node, load(ids, begin))
    if end - begin >= LANES:
        store_bounds(planes, begin, end, bounds, node)


@inline
def _find_longest_axis(bounds: Array, node: int) -> tuple[int, float]:
    """Return the longest axis of a node's box, and the midpoint on it."""
    axis, max_extent, midpoint = 0, -1.0, 0.0
    for d in range(len(bounds) >> 1):
        offset = d * bounds.shape[1] + node
        low, high = load(bounds, offset) * 0.5, load(bounds, offset + (bounds.size >> 1)) * 0.5
        is_longest = high - low > max_extent
        axis, midpoint = where(is_longest, d, axis), where(is_longest, low + high, midpoint)
        max_extent = where(is_longest, high - low, max_extent)
    return axis, midpoint


@inline
def _split_points(
    begin: int,
    end: int,
    axis: int,
    pivot: float,
    ids: Array,
    planes: Array,
    value_buffer: Array,
    row_buffer: Array,
    masks: Array,
) -> int:
    """Partition the points `begin:end` at `pivot`, or else near their median. Return the boundary.

    Ties are broken by row, so duplicate points are balanced too.
    """
    plane, size, pivot_row = axis * len(ids), end - begin, 0
    for divisor in _MIN_MIDPOINT_DIVISOR, _MIN_SPLIT_DIVISOR:
        lower_count = 0
        for block in range((size + LANES - 1) // LANES):
            index = begin + block * LANES
            values, rows = load_vector(planes, plane + index), load_vector(ids, index)
            mask = pack_mask((values < pivot) | ((values == pivot) & (rows < pivot_row)))
            mask &= make_prefix_mask(end - index, LANES)
            store(masks, begin + block, mask)
            lower_count += count_bits(mask)
        if min(lower_count, size - lower_count) >= max(size // divisor, LANES):
            _partition(ids, begin, size, masks, begin, row_buffer)
            for d in range(len(planes)):
                _partition(planes, d * len(ids) + begin, size, masks, begin, value_buffer)
            return begin + lower_count
        median = _estimate_median(planes, plane, begin, size, value_buffer)
        pivot, pivot_row = load(planes, plane + median), load(ids, median)
    return begin + size // 2


@inline
def _estimate_median(planes: Array, plane: int, begin: int, size: int, buffer: Array) -> int:
    """Return the index of the median among `WIDE_LANES` evenly spaced points."""
    for lane in range(WIDE_LANES):
        store(buffer, begin + lane, load(planes, plane + begin + lane * size // WIDE_LANES))
    values, median = load_wide(buffer, begin), 0
    for lane in range(WIDE_LANES):
        value = load(buffer, begin + lane)
        rank = count_bits(pack_mask(values < value) | pack_mask(values == value) & (1 << lane) - 1)
        median = where(rank == WIDE_LANES // 2, lane, median)
    return begin + median * size // WIDE_LANES


@inline
def _partition(
    array: Array, offset: int, size: int, masks: Array, begin: int, buffer: Array
) -> None:
    """Move the elements with a set bit in `masks[begin:]` to the front, stably.

    Each side has at least `LANES` elements, so no vector store leaves the range.
    """
    lower, upper = offset, begin
    for block in range((size + LANES - 1) // LANES):
        values, mask = load_vector(array, offset + block * LANES), int64(load(masks, begin + block))
        store(array, lower, permute(values, list_lanes(mask)))
        store(buffer, upper, permute(values, list_lanes(mask ^ (1 << LANES) - 1)))
        lower += count_bits(mask)
        upper += LANES - count_bits(mask)
    last, index = offset + size - lower - LANES, 0
    while index < last:
        store(array, lower + index, load_vector(buffer, begin + index))
        index += LANES
    store(array, lower + last, load_vector(buffer, begin + last))

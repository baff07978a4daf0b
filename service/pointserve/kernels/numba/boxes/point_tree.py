"""A bounding volume hierarchy over points, which rotated boxes query with SIMD tests.

The tree is implicit. A group is LANES sibling nodes: group g holds the nodes from g * LANES. The
first TOP_GROUP_COUNT groups have no parent, and the children of node n are group
TOP_GROUP_COUNT + n. Each leaf holds LEAF_SIZE consecutive entries of `rows`.
"""

from typing import Any, NamedTuple

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    load,
    load_vector,
    maximum,
    pack_mask,
    reduce_max,
    store,
    where,
)
from pointserve.operators.boxes.primitives import frames
from pointserve.operators.boxes.primitives.frames import FRAME_SIZE

# One bit per point in an int64 mask.
LEAF_SIZE = 64
# The steps that one leaf test takes.
LEAF_STEPS = LEAF_SIZE // LANES
# Enough subtrees to distribute over threads, and few enough to test them all for every box.
TOP_GROUP_COUNT = 32
# The top groups, and the siblings that are pending on each of at most 7 levels below them.
STACK_SIZE = TOP_GROUP_COUNT + 8 * LANES
_NS_PER_LEAF = 80

locate_points = inline(frames.locate_points)


class PointTree(NamedTuple):
    """`planes` [leaves, 3, LEAF_SIZE] holds the coordinates of `rows`, padded with NaN.

    `bounds` [groups, 2, 3, LANES] and `row_bounds` [groups, 2, LANES] hold each node's minimum and
    maximum coordinates and rows. An empty node has the minimum row INT32_MAX.
    """

    rows: Array
    planes: Array
    bounds: Array
    row_bounds: Array
    first_leaf_group: int
    top_group_count: int


def build_point_tree(run: Run, points: Array, rows: Array) -> PointTree:
    """Build the tree of `points[rows]`. Queries are fast if adjacent rows are close in space."""
    leaf_count = ceil_div(len(rows), LEAF_SIZE)
    leaf_group_count = top_group_count = ceil_div(leaf_count, LANES)
    first_leaf_group = 0
    while top_group_count > TOP_GROUP_COUNT:
        top_group_count = ceil_div(top_group_count, LANES)
        first_leaf_group = TOP_GROUP_COUNT + LANES * first_leaf_group
    group_count = first_leaf_group + leaf_group_count
    tree = PointTree(
        rows,
        run.empty((leaf_count, 3, LEAF_SIZE), points.dtype),
        run.empty((group_count, 2, 3, LANES), points.dtype),
        run.empty((group_count, 2, LANES), np.int32),
        first_leaf_group,
        top_group_count,
    )
    run.distribute_tasks(
        "build", leaf_group_count, LANES * _NS_PER_LEAF, _fill_leaves, points, tree
    )
    _fill_inner_nodes(tree)
    return tree


@inline
def _minimum(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


@inline
def get_row_bound_offset(node: int) -> int:
    """Return the offset of a node's minimum in `row_bounds`. Its maximum is LANES further."""
    return node + (node & -LANES)


@inline
def _store_range(bounds: Array, node: int, axis: int, low: Any, high: Any) -> None:
    offset = (node & -LANES) * 6 + axis * LANES + (node & (LANES - 1))
    store(bounds, offset, low)
    store(bounds, offset + 3 * LANES, high)


@kernel
def _fill_leaves(start: int, stop: int, points: Array, tree: PointTree) -> None:
    rows, planes, infinity = tree.rows, tree.planes, points.dtype.type(np.inf)
    for leaf in range(start * LANES, stop * LANES):
        node = tree.first_leaf_group * LANES + leaf
        min_row, max_row, leaf_offset = INT32_MAX, -1, 3 * leaf * LEAF_SIZE
        point_count = min(len(rows) - leaf * LEAF_SIZE, LEAF_SIZE)
        for index in range(point_count):
            row = load(rows, leaf * LEAF_SIZE + index)
            min_row, max_row = min(min_row, row), max(max_row, row)
            for axis in range(3):
                value = load(points, row * points.shape[1] + axis)
                store(planes, leaf_offset + axis * LEAF_SIZE + index, value)
        store(tree.row_bounds, get_row_bound_offset(node), min_row)
        store(tree.row_bounds, get_row_bound_offset(node) + LANES, max_row)
        for axis in range(3):
            low, high, offset = infinity, -infinity, leaf_offset + axis * LEAF_SIZE
            if point_count > 0:
                for index in range(point_count, LEAF_SIZE):
                    store(planes, offset + index, np.nan)
                # Comparisons are false for NaN, so it never becomes a bound.
                lows = _minimum(load_vector(planes, offset), low)
                highs = maximum(load_vector(planes, offset), high)
                for index in range(LANES, LEAF_SIZE, LANES):
                    values = load_vector(planes, offset + index)
                    lows, highs = _minimum(values, lows), maximum(values, highs)
                low, high = -reduce_max(lows * -1), reduce_max(highs)
            _store_range(tree.bounds, node, axis, low, high)


@kernel
def _fill_inner_nodes(tree: PointTree) -> None:
    bounds, row_bounds = tree.bounds, tree.row_bounds
    for node in range(tree.first_leaf_group * LANES - 1, -1, -1):
        children, offset = TOP_GROUP_COUNT + node, get_row_bound_offset(node)
        has_children = children < len(bounds)
        min_row, max_row = INT32_MAX, -1
        if has_children:
            min_row = -reduce_max(load_vector(row_bounds, 2 * LANES * children) * -1)
            max_row = reduce_max(load_vector(row_bounds, 2 * LANES * children + LANES))
        store(row_bounds, offset, min_row)
        store(row_bounds, offset + LANES, max_row)
        for axis in range(3):
            low, high, offset = np.inf, -np.inf, (6 * children + axis) * LANES
            if has_children:
                low = -reduce_max(load_vector(bounds, offset) * -1)
                high = reduce_max(load_vector(bounds, offset + 3 * LANES))
            _store_range(bounds, node, axis, low, high)


@inline
def load_frame(table: Array, box: int) -> Any:
    offset = box * FRAME_SIZE
    center = load(table, offset), load(table, offset + 1)
    heights = load(table, offset + 2), load(table, offset + 3)
    half_sizes = load(table, offset + 4), load(table, offset + 5), load(table, offset + 6)
    return (*center, *heights, *half_sizes, load(table, offset + 7), load(table, offset + 8))


@inline
def push_top_groups(stack: Array, start: int, stop: int) -> int:
    """Start a traversal of the top groups from `start` to `stop`, and return the stack's size."""
    for index in range(stop - start):
        store(stack, index, stop - 1 - index)
    return stop - start


@inline
def visit_next_group(
    tree: PointTree, frame: Any, start_row: int, stop_row: int, stack: Array, size: int
) -> tuple[int, int, int]:
    """Pop a group, and push the children of its nodes that may hold a point of the box.

    Return the stack's size, a leaf, and the mask of candidate leaves from that one on. Leaves are
    visited in ascending order.
    """
    size -= 1
    group = load(stack, size)
    candidates = _find_candidate_nodes(tree, frame, start_row, stop_row, group)
    if group >= tree.first_leaf_group:
        return size, (group - tree.first_leaf_group) * LANES, candidates
    for lane in range(LANES - 1 if candidates else -1, -1, -1):
        store(stack, size, TOP_GROUP_COUNT + group * LANES + lane)
        size += candidates >> lane & 1
    return size, 0, 0


@inline
def _find_candidate_nodes(
    tree: PointTree, frame: Any, start_row: int, stop_row: int, group: int
) -> int:
    """Return the mask of a group's nodes that no axis separates from the box.

    Each test rejects on a true comparison, so a NaN from an overflow rejects nothing.
    """
    center_x, center_y, _, center_z, half_x, half_y, half_z, cos, sin = frame
    bounds, offset = tree.bounds, 6 * LANES * group
    low_x = load_vector(bounds, offset) - center_x
    low_y = load_vector(bounds, offset + LANES) - center_y
    high_x = load_vector(bounds, offset + 3 * LANES) - center_x
    high_y = load_vector(bounds, offset + 4 * LANES) - center_y
    # This exceeds the rounding errors of `locate_points`, relative and subnormal.
    slack = (half_x + half_y) * np.float32(2**-10) + np.float32(2**-126)
    extent_x = half_x * abs(cos) + half_y * abs(sin) + slack
    extent_y = half_x * abs(sin) + half_y * abs(cos) + slack
    rejected = (low_x > extent_x) | (high_x < -extent_x) | (low_y > extent_y) | (high_y < -extent_y)
    if pack_mask(rejected) == (1 << LANES) - 1:
        return 0

    # Rounding is monotonic, so `locate_points` has its extremes at the corners of a node. These
    # tests therefore need no slack, and decide exactly for a node of equal points.
    x_cos, x_sin = _scale_range(low_x, high_x, cos), _scale_range(low_x, high_x, sin)
    y_cos, y_sin = _scale_range(low_y, high_y, cos), _scale_range(low_y, high_y, sin)
    rejected = rejected | (x_cos[0] + y_sin[0] >= half_x) | (x_cos[1] + y_sin[1] <= -half_x)
    rejected = rejected | (y_cos[0] - x_sin[1] >= half_y) | (y_cos[1] - x_sin[0] <= -half_y)
    rejected = rejected | (load_vector(bounds, offset + 2 * LANES) - center_z > half_z)
    rejected = rejected | (load_vector(bounds, offset + 5 * LANES) - center_z < -half_z)
    min_rows = load_vector(tree.row_bounds, 2 * LANES * group)
    max_rows = load_vector(tree.row_bounds, 2 * LANES * group + LANES)
    return pack_mask((min_rows < stop_row) & (max_rows >= start_row)) & ~pack_mask(rejected)


@inline
def _scale_range(low: Any, high: Any, factor: Any) -> tuple[Any, Any]:
    return (low * factor, high * factor) if factor >= 0 else (high * factor, low * factor)


@inline
def find_leaf_points(tree: PointTree, frame: Any, start_row: int, stop_row: int, leaf: int) -> int:
    """Return the mask of a leaf's points that are inside the box and in the range of rows."""
    inside = 0
    for index in range(0, LEAF_SIZE, LANES):
        offset = 3 * leaf * LEAF_SIZE + index
        x, y = load_vector(tree.planes, offset), load_vector(tree.planes, offset + LEAF_SIZE)
        z = load_vector(tree.planes, offset + 2 * LEAF_SIZE)
        inside |= pack_mask(locate_points(frame, x, y, z)[0]) << index
    offset = get_row_bound_offset(tree.first_leaf_group * LANES + leaf)
    min_row, max_row = load(tree.row_bounds, offset), load(tree.row_bounds, offset + LANES)
    if inside and (min_row < start_row or max_row >= stop_row):
        for index in range(min(len(tree.rows) - leaf * LEAF_SIZE, LEAF_SIZE)):
            row = load(tree.rows, leaf * LEAF_SIZE + index)
            inside &= ~(((row < start_row) | (row >= stop_row)) << index)
    return inside


@inline
def remove_leaf(tree: PointTree, leaf: int) -> None:
    """Mark a leaf as empty, and likewise each ancestor that has no other descendant."""
    node = tree.first_leaf_group * LANES + leaf
    while node >= 0:
        store(tree.row_bounds, get_row_bound_offset(node), INT32_MAX)
        group = node // LANES
        if pack_mask(load_vector(tree.row_bounds, 2 * LANES * group) != INT32_MAX):
            return
        node = group - TOP_GROUP_COUNT

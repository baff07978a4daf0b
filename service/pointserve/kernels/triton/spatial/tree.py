"""An implicit 32-ary bounding volume hierarchy over points or axis-aligned boxes in Morton order.

Leaf i covers the positions from 32 * i, and node i of a higher level covers the nodes from 32 * i
of the level below. A query tests 32 nodes or items at once, and needs no stack. All samples share
the tree: a query ignores the positions outside its sample's range.

In the device functions, a value per query has the shape [Q,1].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.device import IS_INTERPRETED
from pointserve.kernels.triton.launch import allocate, launch
from pointserve.kernels.triton.spatial.common import (
    INF,
    NO_ROW,
    find_sample,
    is_any,
    load_sample_range,
)
from pointserve.kernels.triton.spatial.morton import sort_by_morton_key

ARITY_BITS = tl.constexpr(5)
ARITY = tl.constexpr(32)
# Larger than any leaf index.
NO_LEAF = tl.constexpr(1 << 26)
# A search runs one warp per program, so that its loops need no barrier. The interpreter's cost is
# per operation and not per element.
QUERIES_PER_PROGRAM = tl.constexpr(512 if IS_INTERPRETED else 4)
# Up to this many items, visiting every leaf is cheaper than sorting.
MAX_UNSORTED_COUNT = 256


class Tree(NamedTuple):
    """The arrays of a tree. L is `leaf_capacity`, a multiple of 32."""

    planes: Tensor  # [D, 32 * L]: the points, or the boxes' lower corners, by position.
    rows: Tensor  # [32 * L]: the row at each position; NO_ROW if it is padding or not finite.
    bounds: Tensor  # [2 * D, levels * L]: each node's minima, and then its maxima.
    min_rows: Tensor  # [levels * L]: each node's lowest row.
    leaf_capacity: int
    node_capacity: int


def build_tree(run: Run, lows: Tensor, highs: Tensor, ptr: Tensor) -> tuple[Tree, Tensor | None]:
    """Return the tree of the boxes from `lows` to `highs` [N,D], and their keys if it sorted them.

    For points, pass the same tensor twice. N must be positive.
    """
    item_count, dims = lows.shape
    arity = ARITY.value
    keys = order = None
    if item_count > MAX_UNSORTED_COUNT:
        keys, order = sort_by_morton_key(run, lows, ptr)
    level_sizes = [ceil_div(item_count, arity**2) * arity]
    while level_sizes[-1] > arity:
        level_sizes.append(ceil_div(level_sizes[-1], arity**2) * arity)
    leaf_capacity = level_sizes[0]
    node_capacity = len(level_sizes) * leaf_capacity
    tree = Tree(
        allocate(run, (dims, leaf_capacity * arity), lows.dtype),
        allocate(run, leaf_capacity * arity, torch.int32),
        allocate(run, (2 * dims, node_capacity), lows.dtype),
        allocate(run, node_capacity, torch.int32),
        leaf_capacity,
        node_capacity,
    )
    arguments = tree, lows, highs, order, item_count
    launch(run, _build_leaves_kernel, leaf_capacity, arity, *arguments, dims=dims)
    for level, child_count in enumerate(level_sizes[:-1], 1):
        size = level_sizes[level]
        launch(run, _build_level_kernel, size, arity, tree, level, child_count, dims=dims)
    return tree, keys


@triton.jit
def _get_bounds(tree, axis, dims: tl.constexpr):
    """Return the pointers to the nodes' minima and maxima on `axis`."""
    stride = tl.cast(tree.node_capacity, tl.int64)
    return tree.bounds + axis * stride, tree.bounds + (dims + axis) * stride


@triton.jit(do_not_specialize=["item_count"])
def _build_leaves_kernel(tree, lows, highs, order, item_count, dims: tl.constexpr):
    leaves = tl.program_id(0) * ARITY + tl.arange(0, ARITY)
    positions = leaves[:, None] * ARITY + tl.arange(0, ARITY)[None, :]
    is_valid = positions < item_count
    rows = positions.to(tl.int64)
    if order is not None:
        rows = tl.load(order + positions, is_valid, other=0)
    for axis in range(dims):
        is_valid &= tl.abs(tl.load(lows + rows * dims + axis, is_valid, other=0)) < INF
    valid_rows = tl.where(is_valid, rows.to(tl.int32), NO_ROW)
    tl.store(tree.rows + positions, valid_rows)
    tl.store(tree.min_rows + leaves, tl.min(valid_rows, 1))
    for axis in range(dims):
        low = tl.load(lows + rows * dims + axis, is_valid, other=INF)
        high = tl.load(highs + rows * dims + axis, is_valid, other=-INF)
        tl.store(
            tree.planes + tl.cast(axis, tl.int64) * tree.leaf_capacity * ARITY + positions, low
        )
        minima, maxima = _get_bounds(tree, axis, dims)
        tl.store(minima + leaves, tl.min(low, 1))
        tl.store(maxima + leaves, tl.max(high, 1))


@triton.jit(do_not_specialize=["level", "child_count"])
def _build_level_kernel(tree, level, child_count, dims: tl.constexpr):
    nodes = tl.program_id(0) * ARITY + tl.arange(0, ARITY)
    children = nodes[:, None] * ARITY + tl.arange(0, ARITY)[None, :]
    mask = children < child_count
    children += (level - 1) * tree.leaf_capacity
    nodes += level * tree.leaf_capacity
    min_rows = tl.load(tree.min_rows + children, mask, other=NO_ROW)
    tl.store(tree.min_rows + nodes, tl.min(min_rows, 1))
    for axis in range(dims):
        minima, maxima = _get_bounds(tree, axis, dims)
        tl.store(minima + nodes, tl.min(tl.load(minima + children, mask, other=INF), 1))
        tl.store(maxima + nodes, tl.max(tl.load(maxima + children, mask, other=-INF), 1))


@triton.jit
def load_queries(
    points,
    ptr_points,
    ptr_items,
    point_count,
    item_count,
    sample_count,
    stride,
    dims: tl.constexpr,
):
    """Return this program's rows, pointers to their coordinates, and their ranges of positions.

    The range is empty for a query that is not finite, and for a row past `point_count`.
    """
    rows = tl.program_id(0) * QUERIES_PER_PROGRAM + tl.arange(0, QUERIES_PER_PROGRAM)[:, None]
    query = points + tl.minimum(rows, point_count - 1).to(tl.int64) * stride
    is_valid = rows < tl.where(sample_count > 0, point_count, 0)
    for axis in range(dims):
        is_valid &= tl.abs(tl.load(query + axis)) < INF
    samples = find_sample(ptr_points, sample_count, rows)
    begin, end = load_sample_range(ptr_items, samples, is_valid, item_count)
    return rows, query, begin, end


@triton.jit
def find_next_leaf(tree, query, leaf, end, min_d2, max_d2, tie_row, row_limit, dims: tl.constexpr):
    """Return the first leaf from `leaf` on, and before the position `end`, that may have a match.

    A match has (d2, row) < (`max_d2`, `tie_row`) and row < `row_limit`. Unless `min_d2` is None, it
    also has d2 >= `min_d2` or d2 == 0. Rounding is monotonic, so the d2 to a node's box, computed
    like that to a point, is an exact bound. The result is NO_LEAF if there is no such leaf.
    """
    last_leaf = (end - 1) >> ARITY_BITS
    node = leaf
    level = leaf * 0
    result = level + NO_LEAF
    is_searching = node <= last_leaf
    while is_any(is_searching):
        group = tl.where(is_searching, node >> ARITY_BITS, 0)
        nodes = group * ARITY + tl.arange(0, ARITY)[None, :]
        offsets = level * tree.leaf_capacity + nodes
        near_d2 = tl.full(nodes.shape, 0, query.dtype.element_ty)
        far_d2 = near_d2
        for axis in range(dims):
            minima, maxima = _get_bounds(tree, axis, dims)
            value = tl.load(query + axis)
            below, above = tl.load(minima + offsets) - value, value - tl.load(maxima + offsets)
            gap, span = tl.maximum(tl.maximum(below, above), 0), tl.minimum(below, above)
            near_d2 += gap * gap
            far_d2 += span * span
        min_rows = tl.load(tree.min_rows + offsets)
        may_match = (near_d2 < max_d2) | ((near_d2 == max_d2) & (min_rows < tie_row))
        may_match &= (min_rows < row_limit) & (nodes >= node) & is_searching
        may_match &= nodes <= (last_leaf >> (level * ARITY_BITS))
        if min_d2 is not None:
            may_match &= (far_d2 >= min_d2) | (near_d2 == 0)

        # Descend into the first match, or else continue after the parent of this group.
        first = tl.min(tl.where(may_match, nodes, NO_LEAF), 1, keep_dims=True)
        is_found = first != NO_LEAF
        is_leaf = is_found & (level == 0)
        result = tl.where(is_leaf, first, result)
        is_searching &= ~is_leaf
        node = tl.where(is_found, first << ARITY_BITS, group + 1)
        level = tl.where(is_searching, tl.where(is_found, level - 1, level + 1), 0)
        is_searching &= node <= (last_leaf >> (level * ARITY_BITS))
        level = tl.where(is_searching, level, 0)
    return result


@triton.jit
def load_leaf(tree, leaf, begin, end):
    """Return the positions [Q,32] of `leaf`, and their rows: NO_ROW outside `begin : end`."""
    is_leaf = leaf != NO_LEAF
    positions = tl.where(is_leaf, leaf, 0) * ARITY + tl.arange(0, ARITY)[None, :]
    is_in_range = is_leaf & (positions >= begin) & (positions < end)
    return positions, tl.where(is_in_range, tl.load(tree.rows + positions), NO_ROW)


@triton.jit
def compute_squared_distances(tree, query, positions, dims: tl.constexpr):
    """Return the d2 from `query` to the points at `positions`, summed in dimension order."""
    d2 = tl.full(positions.shape, 0, query.dtype.element_ty)
    for axis in range(dims):
        plane = tree.planes + tl.cast(axis, tl.int64) * tree.leaf_capacity * ARITY
        offsets = tl.load(plane + positions) - tl.load(query + axis)
        d2 += offsets * offsets
    return d2

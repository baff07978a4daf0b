"""Greedy non-maximum suppression by IoU: each kept box finds its neighbors in a k-d tree."""

import math
from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.boxes.bev_boxes import (
    compute_bev_boxes,
    find_candidates,
    load_bev_box,
)
from pointserve.kernels.numba.boxes.duplicates import find_earlier_duplicates
from pointserve.kernels.numba.boxes.ranking import sort_by_score
from pointserve.kernels.numba.boxes.scheduling import STEPS_PER_CHECKPOINT, run_traversals
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    count_bits,
    find_lowest_bit,
    int64,
    load,
    load_vector,
    maximum,
    pack_mask,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.lanes import list_lanes
from pointserve.kernels.numba.neighbors.tree import (
    BEGIN,
    CHILD,
    END,
    STACK_SIZE,
    build_tree,
    get_field,
    get_rows,
)
from pointserve.operators.boxes.primitives import nms as primitives
from pointserve.operators.boxes.primitives.bev_boxes import (
    BEV_BOX_SIZE,
    HALF_X,
    HALF_Y,
    IOU,
    RADIUS,
    SCALE,
    X,
    Y,
    compute_overlap,
    compute_relative_pose,
    may_overlap,
)
from pointserve.operators.boxes.primitives.nms import take_rows

# Scanning this many circles with SIMD costs about as much as descending further.
_LEAF_SIZE = 128
# The steps that clipping one pair of boxes takes.
_CLIP_STEPS = 16
# Up to this many boxes, comparing all pairs is faster than building a tree.
_MAX_ALL_PAIRS_COUNT = 2048
# Exceeds the rounding error of a scaled area, which is at most about 4.
_AREA_SLACK = 2.0**-40


_NO_INDICES = np.empty(0, np.int32)
# What `_sort_into_tree` returns before the BEV boxes, for boxes that are not in a tree.
_NO_TREE = np.empty((0, 0), np.int32), np.empty((0, 0)), _NO_INDICES, _NO_INDICES


@primitives.suppress_by_iou.register("numba")
def suppress_by_iou(
    run: Run, boxes: Array, scores: Array, threshold: float, rotated: bool
) -> Array:
    order = sort_by_score(run, scores)
    if threshold >= 1:
        return order
    bev_boxes = compute_bev_boxes(run, take_rows(run, boxes, order), rotated=rotated)
    count, has_tree = len(order), len(order) > _MAX_ALL_PAIRS_COUNT
    earlier = find_earlier_duplicates(run, bev_boxes.T) if has_tree else _NO_INDICES
    _exclude_decided_boxes(bev_boxes, earlier, is_kept := run.empty(count, np.uint8))
    index = _sort_into_tree(run, bev_boxes) if has_tree else (*_NO_TREE, bev_boxes)
    arguments = run, STACK_SIZE, _suppress_neighbors, *index, float(threshold), is_kept
    run.tiles("suppress", count, count or 1, run_traversals, *arguments)
    return order[is_kept.view(bool)]


def _sort_into_tree(run: Run, bev_boxes: Array) -> tuple[Array, ...]:
    """Return the arguments from `nodes` to `pending` of `_suppress_neighbors`.

    The tree splits on x, y and radius, so that a large box widens only its own nodes.
    """
    count = bev_boxes.shape[1]
    circles = run.empty((count, 3), np.float64)
    circles[:] = bev_boxes[:HALF_X].T
    tree = build_tree(run, circles, np.array([0, count], np.int32), _LEAF_SIZE)
    ranks = get_rows(tree, 1)
    run.reserve((BEV_BOX_SIZE + 2, len(ranks)), np.float64)
    positions = run.full(count, -1, np.int32)
    positions[ranks] = np.arange(len(ranks), dtype=np.int32)
    return tree.nodes, tree.bounds, ranks, positions, bev_boxes.take(ranks, 1)


@kernel
def _exclude_decided_boxes(bev_boxes: Array, earlier: Array, is_kept: Array) -> None:
    """Initialize `is_kept`, and set x to NaN for the boxes that need no search.

    A box without area neither suppresses nor is suppressed. Any other duplicate is suppressed, by
    its original or by the box that suppresses the original.
    """
    for box in range(len(is_kept)):
        scale = bev_boxes[SCALE, box]
        area = (bev_boxes[HALF_X, box] * scale) * (bev_boxes[HALF_Y, box] * scale)
        is_degenerate = area == 0
        is_kept[box] = is_degenerate or not len(earlier) or earlier[box] < 0
        if is_degenerate or not is_kept[box]:
            bev_boxes[X, box] = np.nan


@kernel
def _suppress_neighbors(
    rank: int,
    stop: int,
    stack: Array,
    nodes: Array,
    bounds: Array,
    ranks: Array,
    positions: Array,
    pending: Array,
    threshold: float,
    is_kept: Array,
) -> int:
    """Let each kept box from `rank` on suppress its neighbors, and return the next rank.

    `ranks` and `positions` map between the order of the tree and that of the scores. `pending` has
    the BEV boxes in the former. A box that is decided gets an x of NaN, and is skipped.
    """
    has_tree, step_count = nodes.size > 0, 0
    while rank < stop and step_count < STEPS_PER_CHECKPOINT:
        position, rank = int64(load(positions, rank)) if has_tree else rank, rank + 1
        if position < 0 or math.isnan(load(pending, position)):
            continue
        bev_box = load_bev_box(pending, position)
        store(pending, position, np.nan)
        stack[0], size = 0, 1
        while size:
            size -= 1
            node = int64(load(stack, size))
            child = get_field(nodes, CHILD, node) if has_tree else 0
            if child:
                lanes = _find_near_nodes(bev_box, bounds, child)
                store(stack, size, list_lanes(lanes) + child)
                size += count_bits(lanes)
                continue
            end = get_field(nodes, END, node) if has_tree else len(is_kept)
            for first in range(get_field(nodes, BEGIN, node) if has_tree else rank, end, LANES):
                candidates = find_candidates(bev_box, pending, first, end)
                step_count += 1 + _CLIP_STEPS * count_bits(candidates)
                while candidates:
                    other = first + find_lowest_bit(candidates)
                    candidates &= candidates - 1
                    if _exceeds_iou(bev_box, load_bev_box(pending, other), threshold):
                        store(is_kept, load(ranks, other) if has_tree else other, 0)
                        store(pending, other, np.nan)
    return rank


@inline
def _exceeds_iou(a: Any, b: Any, threshold: float) -> bool:
    """Clip only if the bounding rectangle of `b`, in the frame of `a`, does not decide it."""
    ax, ay, bx, by, x, y, cos, sin = compute_relative_pose(a, b)
    extent_x, extent_y = bx * abs(cos) + by * abs(sin), bx * abs(sin) + by * abs(cos)
    width = max(min(ax, x + extent_x) - max(-ax, x - extent_x), 0.0)
    length = max(min(ay, y + extent_y) - max(-ay, y - extent_y), 0.0)
    max_excess = width * length * (1 + threshold) - threshold * 4 * (ax * ay + bx * by)
    # If the boxes are parallel, the bounding rectangle is `b` itself.
    if max_excess < -_AREA_SLACK or (sin == 0 and max_excess > _AREA_SLACK):
        return max_excess > 0
    return compute_overlap(a, b, IOU) > threshold


@inline
def _find_near_nodes(bev_box: Any, bounds: Array, first: int) -> int:
    """Test `bev_box` against each node's largest circle, centered on its nearest point."""
    stride, high = bounds.shape[1], first + (bounds.size >> 1)
    x = _clamp(bev_box[X], bounds, first + X * stride)
    y = _clamp(bev_box[Y], bounds, first + Y * stride)
    radius = load_vector(bounds, high + RADIUS * stride)
    return pack_mask(may_overlap(bev_box, x, y, radius) & (radius >= 0))


@inline
def _clamp(value: float, bounds: Array, offset: int) -> Any:
    raised = maximum(load_vector(bounds, offset), value)
    high = load_vector(bounds, offset + (bounds.size >> 1))
    return where(raised < high, raised, high)

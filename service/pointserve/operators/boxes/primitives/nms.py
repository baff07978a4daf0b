"""Greedy non-maximum suppression."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.boxes.primitives.bev_boxes import (
    IOU,
    compute_bev_boxes,
    compute_overlap,
    may_overlap,
)
from pointserve.operators.boxes.primitives.overlap import TEMPORARIES_PER_PAIR


def _sort_by_score(run: Run, scores: Array) -> Array:
    """Return the rows in stable descending order of `scores`."""
    run.reserve(len(scores), np.int64, copies=4)
    with run.one_tile("sort", len(scores)):
        return (-scores).argsort(kind="stable").astype(np.int32)


def take_rows(run: Run, boxes: Array, order: Array) -> Array:
    run.reserve(boxes.shape, boxes.dtype, copies=2)
    return boxes.take(order, axis=0)


def is_within_distance(x: Any, y: Any, other_x: Any, other_y: Any, dist2_threshold: Any) -> Any:
    offset_x, offset_y = other_x - x, other_y - y
    return offset_x * offset_x + offset_y * offset_y <= dist2_threshold


def _suppress_greedily(run: Run, count: int, is_suppressed: Callable[[int], Array]) -> Array:
    """Return the mask of kept boxes. `is_suppressed(i)` masks the boxes after i that it drops."""
    is_kept = run.full(count, True, bool)
    with run.one_tile("suppress", count):
        for box in range(count):
            if is_kept[box]:
                run.checkpoint()
                is_kept[box + 1 :] &= ~is_suppressed(box)
    return is_kept


@Primitive
def suppress_by_iou(
    run: Run, boxes: Array, scores: Array, threshold: float, rotated: bool
) -> Array:
    """Return, by descending score, the rows with no IoU above `threshold` with an earlier one."""
    order = _sort_by_score(run, scores)
    bev_boxes = compute_bev_boxes(run, take_rows(run, boxes[:, :7], order), rotated=rotated)
    run.reserve(len(boxes), np.float64, TEMPORARIES_PER_PAIR)

    def is_suppressed(box: int) -> Array:
        bev_box, others = bev_boxes[:, box], bev_boxes[:, box + 1 :]
        mask: Array = may_overlap(bev_box, *others[:3])
        mask[mask.copy()] = compute_overlap(bev_box, others[:, mask], IOU) > threshold
        return mask

    return order[_suppress_greedily(run, len(boxes), is_suppressed)]


@Primitive
def suppress_by_distance(run: Run, boxes: Array, scores: Array, dist2_threshold: float) -> Array:
    """Return, by descending score, the rows with no earlier one within the squared distance."""
    order = _sort_by_score(run, scores)
    centers = take_rows(run, boxes[:, :2], order)
    threshold = centers.dtype.type(dist2_threshold)
    run.reserve(len(centers), centers.dtype, copies=5)

    def is_suppressed(box: int) -> Array:
        (x, y), (other_x, other_y) = centers[box], centers[box + 1 :].T
        return np.asarray(is_within_distance(x, y, other_x, other_y, threshold))

    return order[_suppress_greedily(run, len(centers), is_suppressed)]

"""Boxes: mmcv, and a loop for circle NMS."""

from functools import cache
from typing import Any

import numpy as np

from benchmarks.agreement import Array, Outputs, check_close, match_outputs
from benchmarks.peers.registry import (
    LazyModule,
    Variant,
    Variants,
    mmcv,
    register_peer,
    to_tensors,
    torch,
)

numba = LazyModule("numba")


def _to_bev_boxes(boxes: Array) -> Array:
    return np.ascontiguousarray(boxes[:, [0, 1, 3, 4, 6]])


@register_peer("mmcv", "points_in_boxes")
def _prepare_points_in_boxes(points: Array, boxes: Array) -> Variants:
    """mmcv returns a mask of points by boxes. Finding each point's first box is not timed."""

    def check_outputs(ours: Outputs, theirs: Array) -> None:
        inside = np.asarray(theirs[0])
        first = np.where(inside.any(axis=1), inside.argmax(axis=1), -1)
        check_close("box_index", ours["box_index"], first, max_mismatch=1e-4)

    arguments = to_tensors(points[None], boxes[None])
    yield Variant(lambda: mmcv.points_in_boxes_cpu(*arguments), check_outputs)


@register_peer("mmcv", "points_in_boxes_all")
def _prepare_points_in_boxes_all(points: Array, boxes: Array) -> Variants:
    """Converting mmcv's mask to edges is not timed."""

    def check_outputs(ours: Outputs, theirs: Array) -> None:
        inside = np.zeros(theirs[0].shape, np.int32)
        inside[tuple(ours["edges"])] = 1
        check_close("edges", inside, np.asarray(theirs[0]), max_mismatch=1e-6)

    arguments = to_tensors(points[None], boxes[None])
    yield Variant(lambda: mmcv.points_in_boxes_cpu(*arguments), check_outputs)


@register_peer("mmcv", "roipoint_pool3d")
def _prepare_roipoint_pool(points: Array, boxes: Array, num_sampled_points: int) -> Variants:
    """On a CPU, mmcv has only the mask. Selecting each box's rows is not timed."""

    def check_outputs(ours: Outputs, theirs: Array) -> None:
        box_rows = [np.flatnonzero(mask) for mask in np.asarray(theirs[0]).T]
        indices = [np.resize(rows if len(rows) else -1, num_sampled_points) for rows in box_rows]
        check_close("indices", ours["indices"], np.array(indices), max_mismatch=0.02)

    arguments = to_tensors(points[None], boxes[None])
    yield Variant(lambda: mmcv.points_in_boxes_cpu(*arguments), check_outputs)


@register_peer("mmcv", "boxes_iou_bev")
def _prepare_iou(a: Array, b: Array) -> Variants:
    arguments = to_tensors(*(_to_bev_boxes(boxes).astype(np.float32) for boxes in (a, b)))
    yield Variant(lambda: mmcv.box_iou_rotated(*arguments), match_outputs("iou", max_mismatch=1e-4))


@register_peer("mmcv", "boxes_iou3d")
def _prepare_iou3d(a: Array, b: Array, aligned: bool = False) -> Variants:
    """mmcv's own 3-D IoU needs a GPU, so this derives it from the bird's-eye IoU."""
    bev_boxes = to_tensors(*(_to_bev_boxes(boxes).astype(np.float32) for boxes in (a, b)))
    first, second = to_tensors(a if aligned else a[:, None], b)

    def compute_iou() -> Any:
        iou = mmcv.box_iou_rotated(*bev_boxes, aligned=aligned)
        area_a, area_b = first[..., 3] * first[..., 4], second[:, 3] * second[:, 4]
        top = torch.minimum(first[..., 2] + first[..., 5], second[:, 2] + second[:, 5])
        height = (top - torch.maximum(first[..., 2], second[:, 2])).clamp(min=0)
        volume = iou * (area_a + area_b) / (1 + iou) * height
        return volume / (area_a * first[..., 5] + area_b * second[:, 5] - volume)

    yield Variant(compute_iou, match_outputs("iou", max_mismatch=2e-3))


@register_peer("mmcv", "nms3d")
def _prepare_nms(
    boxes: Array, scores: Array, iou_threshold: float, rotated: bool = True
) -> Variants:
    centers, half_sizes = boxes[:, :2], boxes[:, 3:5] / 2
    corners = np.hstack([centers - half_sizes, centers + half_sizes])
    arguments = to_tensors(_to_bev_boxes(boxes) if rotated else corners, scores)
    suppress = mmcv.nms_rotated if rotated else mmcv.nms
    yield Variant(lambda: suppress(*arguments, iou_threshold)[1], match_outputs("keep"))


def _suppress_in_loop(x: Array, y: Array, scores: Array, dist2_threshold: float) -> Array:
    order = np.argsort(-scores)
    is_kept = np.ones(len(order), np.bool_)
    for rank, row in enumerate(order):
        if is_kept[rank]:
            for later in range(rank + 1, len(order)):
                if is_kept[later]:
                    dist2 = (x[row] - x[order[later]]) ** 2 + (y[row] - y[order[later]]) ** 2
                    is_kept[later] = dist2 > dist2_threshold
    return order[is_kept]


@cache
def _compile_suppression_loop() -> Any:
    return numba.njit(_suppress_in_loop)


@register_peer("Numba loop", "circle_nms")
def _prepare_circle_nms(boxes: Array, scores: Array, dist2_threshold: float) -> Variants:
    """A compiled double loop, which is how mmdet3d implements it."""
    suppress, (x, y) = _compile_suppression_loop(), boxes[:, :2].T.copy()
    yield Variant(lambda: suppress(x, y, scores, dist2_threshold), match_outputs("keep"))

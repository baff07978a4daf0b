"""`mmcv.ops.diff_iou_rotated`. The original builds each intersection polygon with torch."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.mmcv.box_formats import convert_centered_boxes, convert_rotated_boxes

__all__ = ["diff_iou_rotated_2d", "diff_iou_rotated_3d"]

KNOWN_DIFFERENCES = {
    "diff_iou_rotated_2d, diff_iou_rotated_3d": (
        "The IoU has no derivative where two sides coincide. Such a side counts half, so equal "
        "boxes get a gradient of 0. Two boxes without area have an IoU of 0, not NaN."
    ),
}


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """Return the IoU [B,N] of each pair of (x, y, w, h, angle) boxes."""
    a, b = torch.broadcast_tensors(convert_rotated_boxes(box1), convert_rotated_boxes(box2))  # type: ignore[no-untyped-call]
    return pt.boxes_iou_bev(a.flatten(0, 1), b.flatten(0, 1), aligned=True).iou.view(a.shape[:2])


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    """Return the IoU [B,N] of each pair of boxes, whose z is the center."""
    a, b = torch.broadcast_tensors(convert_centered_boxes(box3d1), convert_centered_boxes(box3d2))  # type: ignore[no-untyped-call]
    return pt.boxes_iou3d(a.flatten(0, 1), b.flatten(0, 1), aligned=True).iou.view(a.shape[:2])

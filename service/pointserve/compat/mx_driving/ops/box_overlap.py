"""Intersections of rotated boxes, and non-maximum suppression."""

from typing import Literal

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.mmcv.box_formats import clamp_sizes, convert_rotated_boxes
from pointserve.compat.mmcv.diff_iou_rotated import diff_iou_rotated_2d
from pointserve.compat.placeholders import create_placeholder
from pointserve.core.errors import check_known

__all__ = [
    "box_iou_quadri",
    "box_iou_rotated",
    "boxes_iou_bev",
    "boxes_overlap_bev",
    "diff_iou_rotated_2d",
    "nms3d",
    "nms3d_normal",
    "npu_boxes_overlap_bev",
    "npu_nms3d",
    "npu_nms3d_normal",
    "npu_rotated_iou",
    "npu_rotated_overlaps",
]

KNOWN_DIFFERENCES = {
    "Box intersections": (
        "They are exact, so `nms3d` has no corner margin of 0.01, and the tolerances `margin`, "
        "`v_threshold` and `e_threshold` have no effect. Two corners may be in either order, a "
        "negative size counts as 0, and a box that is not finite raises `InputError`."
    ),
}

type OverlapMode = Literal["overlap", "iou", "iof"]

box_iou_quadri = create_placeholder("mx_driving.box_iou_quadri")


def compute_overlap(
    boxes_a: Tensor,
    boxes_b: Tensor,
    mode: OverlapMode,
    *,
    has_corners: bool = False,
    in_degrees: bool = False,
    clockwise: bool = True,
    aligned: bool = False,
) -> Tensor:
    """Return [A,B], or [A] if `aligned`, for boxes of 5 columns (2-D) or 7 columns (3-D).

    The columns are the center and the sizes, or two opposite corners if `has_corners`, and then
    the angle.
    """

    def convert_boxes(boxes: Tensor) -> Tensor:
        if boxes.shape[1:] not in ((5,), (7,)):
            raise ValueError(f"the boxes have shape {list(boxes.shape)}; expected [N,5] or [N,7]")
        first, second, angles = torch.split(boxes.detach().double(), boxes.shape[1] // 2, 1)
        if has_corners:
            first, second = (first + second) / 2, (second - first).abs()
        angles = angles.deg2rad() if in_degrees else angles
        columns = first[:, :2], second[:, :2], angles if clockwise else -angles
        return convert_rotated_boxes(torch.cat(columns, 1))

    result = pt.boxes_iou_bev(
        convert_boxes(boxes_a), convert_boxes(boxes_b), mode=mode, aligned=aligned
    )
    return result.iou.to(boxes_a.dtype)


def box_iou_rotated(
    boxes_a: Tensor,
    boxes_b: Tensor,
    mode: Literal["iou", "iof"] = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """Return the IoU of (x, y, w, h, angle) boxes."""
    check_known("mode", mode, ("iou", "iof"), "mode")
    return compute_overlap(boxes_a, boxes_b, mode, clockwise=clockwise, aligned=aligned)


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the intersection areas. Five columns are (x1, y1, x2, y2, -yaw)."""
    is_2d = boxes_a.shape[-1] == 5
    return compute_overlap(boxes_a, boxes_b, "overlap", has_corners=is_2d, clockwise=not is_2d)


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the IoU in bird's-eye view of (x, y, z, dx, dy, dz, yaw) boxes."""
    return compute_overlap(boxes_a, boxes_b, "iou")


def npu_rotated_iou(
    boxes: Tensor,
    query_boxes: Tensor,
    trans: bool = False,
    mode: int = 0,
    is_cross: bool = True,
    v_threshold: float = 0.0,
    e_threshold: float = 0.0,
) -> Tensor:
    """Return the IoU (`mode` 0) or the IoF (1) as [B,N,M], or as [B,N] unless `is_cross`."""
    return _compute_batched_overlap(
        boxes, query_boxes, "iof" if mode else "iou", trans, not is_cross
    )


def npu_rotated_overlaps(boxes: Tensor, query_boxes: Tensor, trans: bool = False) -> Tensor:
    """Return the intersection areas [B,N,M]."""
    return _compute_batched_overlap(boxes, query_boxes, "overlap", trans, aligned=False)


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return the int64 indices of the kept `boxes` [N,7], by descending score."""
    return pt.nms3d(clamp_sizes(boxes), scores, iou_threshold=float(iou_threshold)).keep.long()


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return `nms3d` with every yaw taken as 0."""
    result = pt.nms3d(clamp_sizes(boxes), scores, iou_threshold=float(iou_threshold), rotated=False)
    return result.keep.long()


npu_boxes_overlap_bev = boxes_overlap_bev
npu_nms3d = nms3d
npu_nms3d_normal = nms3d_normal


def _compute_batched_overlap(
    boxes: Tensor, query_boxes: Tensor, mode: OverlapMode, has_corners: bool, aligned: bool
) -> Tensor:
    """Apply `compute_overlap` to each sample of [B,N,5] boxes, whose angles are in degrees."""
    overlaps = [
        compute_overlap(a, b, mode, has_corners=has_corners, in_degrees=True, aligned=aligned)
        for a, b in zip(boxes, query_boxes, strict=True)
    ]
    return torch.stack(overlaps)

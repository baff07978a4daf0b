"""Overlaps and non-maximum suppression of boxes (x, y, z, dx, dy, dz, yaw), in bird's-eye view."""

from typing import Literal

import torch
from torch import Tensor

import pointserve.torch as pt

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]

KNOWN_DIFFERENCES = {
    "overlaps, IoU and NMS": (
        "Rectangles are clipped exactly. The original also counts a corner up to 0.01 outside the "
        "other box, so its overlap differs slightly for nearly coinciding sides."
    ),
}


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor, /) -> int:
    """Fill `out` [A, B] with the intersection area of each pair."""
    return _fill_overlaps(boxes_a, boxes_b, out, "overlap", aligned=False)


def boxes_aligned_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor, /) -> int:
    """Fill `out` [N, 1] with the intersection area of `boxes_a[i]` and `boxes_b[i]`."""
    return _fill_overlaps(boxes_a, boxes_b, out, "overlap", aligned=True)


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor, /) -> int:
    """Fill `out` [A, B] with the IoU of each pair."""
    return _fill_overlaps(boxes_a, boxes_b, out, "iou", aligned=False)


def boxes_aligned_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor, /) -> int:
    """Fill `out` [N, 1] with the IoU of `boxes_a[i]` and `boxes_b[i]`."""
    return _fill_overlaps(boxes_a, boxes_b, out, "iou", aligned=True)


boxes_iou_bev_cpu = boxes_iou_bev_gpu
paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float, /) -> int:
    """Write the kept rows of the score-sorted `boxes` to `keep`, and return their count."""
    return _fill_kept_rows(boxes, keep, threshold, rotated=True)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float, /) -> int:
    """Run `nms_gpu` with every yaw taken as 0."""
    return _fill_kept_rows(boxes, keep, threshold, rotated=False)


@torch.no_grad()
def _fill_overlaps(
    boxes_a: Tensor, boxes_b: Tensor, out: Tensor, mode: Literal["iou", "overlap"], aligned: bool
) -> int:
    out.copy_(pt.boxes_iou_bev(boxes_a, boxes_b, mode=mode, aligned=aligned).iou.view_as(out))
    return 1


@torch.no_grad()
def _fill_kept_rows(boxes: Tensor, keep: Tensor, threshold: float, rotated: bool) -> int:
    scores = -torch.arange(len(boxes), device=boxes.device)
    rows = pt.nms3d(boxes, scores, iou_threshold=threshold, rotated=rotated).keep
    keep[: len(rows)].copy_(rows)
    return len(rows)

"""The functions of `iou3d_nms_utils` that allocate on CUDA. A box's z is its center."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.pcdet import iou3d_nms_cuda
from pointserve.compat.pcdet.conventions import to_bottom_origin

__all__ = [
    "boxes_aligned_iou3d_gpu",
    "boxes_iou3d_gpu",
    "boxes_iou_bev",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_iou3d_gpu",
]

KNOWN_DIFFERENCES = {
    "boxes_iou3d_gpu, boxes_aligned_iou3d_gpu, paired_boxes_iou3d_gpu": (
        "The result has no gradient. The original has a partial one, which treats the "
        "intersection area as a constant."
    ),
}


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the bird's-eye-view IoU [A, B] of each pair."""
    return pt.boxes_iou_bev(boxes_a.detach(), boxes_b.detach()).iou


def boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the 3-D IoU [A, B] of each pair."""
    return pt.boxes_iou3d(to_bottom_origin(boxes_a), to_bottom_origin(boxes_b)).iou


def paired_boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the 3-D IoU [N] of `boxes_a[i]` and `boxes_b[i]`."""
    return pt.boxes_iou3d(to_bottom_origin(boxes_a), to_bottom_origin(boxes_b), aligned=True).iou


def boxes_aligned_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return `paired_boxes_iou3d_gpu` as [N, 1]."""
    return paired_boxes_iou3d_gpu(boxes_a, boxes_b)[:, None]


# Callers pass their whole NMS configuration as `kwargs`, which the original does not read either.
def nms_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, pre_maxsize: int | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Return the kept rows among the `pre_maxsize` highest scores, and None."""
    return _suppress_boxes(iou3d_nms_cuda.nms_gpu, boxes, scores, thresh, pre_maxsize), None


def nms_normal_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """Return the kept rows with every yaw taken as 0, and None."""
    return _suppress_boxes(iou3d_nms_cuda.nms_normal_gpu, boxes, scores, thresh, None), None


def _suppress_boxes(
    fill_kept_rows: Callable[[Tensor, Tensor, float], int],
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    max_count: int | None,
) -> Tensor:
    order = scores.argsort(dim=0, descending=True, stable=True)[:max_count]
    keep = torch.empty_like(order)
    kept_count = fill_kept_rows(boxes[order], keep, threshold)
    return order[keep[:kept_count]]

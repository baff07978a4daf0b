"""Replaces the `numba.cuda` kernel of the KITTI and ONCE evaluations, and runs on the CPU."""

from typing import Any

import torch
from torch import Tensor

import pointserve.torch as pt

__all__ = ["rotate_iou_gpu_eval"]

_MODES = {-1: "iou", 0: "iof", 1: "iof"}


def rotate_iou_gpu_eval(
    boxes: Any, query_boxes: Any, criterion: int = -1, device_id: int = 0
) -> Any:
    """Return the overlaps [N, K] of two NumPy arrays of (x, y, dx, dy, clockwise angle).

    The intersection is divided by the union for `criterion` -1, by the query box's area for 0, by
    the box's area for 1, and by nothing for any other value.
    """
    rows, columns = _to_boxes(boxes), _to_boxes(query_boxes)
    mode: Any = _MODES.get(criterion, "overlap")
    if criterion == 0:
        return pt.boxes_iou_bev(columns, rows, mode=mode).iou.T.contiguous().numpy()
    return pt.boxes_iou_bev(rows, columns, mode=mode).iou.numpy()


def _to_boxes(rectangles: Any) -> Tensor:
    x, y, dx, dy, angle = torch.tensor(rectangles, dtype=torch.float32).unbind(1)
    zeros = torch.zeros_like(x)
    # KITTI's DontCare labels have the size -1.
    return torch.stack([x, y, zeros, dx.abs(), dy.abs(), zeros, -angle], dim=1)

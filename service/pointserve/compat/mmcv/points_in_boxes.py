"""`mmcv.ops.points_in_boxes`. The originals select a CUDA device."""

import torch
from torch import Tensor

from pointserve.compat.mmcv.extension.box_points import (
    points_in_boxes_all_forward,
    prepare_boxes,
)
from pointserve.compat.padded_batches import find_containing_boxes

__all__ = ["points_in_boxes_all", "points_in_boxes_part"]


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """Return [B,N], the first of `boxes` [B,T,7] that contains each point, or -1."""
    return find_containing_boxes(points, prepare_boxes(points, boxes))


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """Return an int32 mask [B,N,T] of the `boxes` [B,T,7] that contain each point."""
    mask = points.new_zeros(*points.shape[:2], boxes.shape[1], dtype=torch.int32)
    points_in_boxes_all_forward(boxes, points, mask)
    return mask

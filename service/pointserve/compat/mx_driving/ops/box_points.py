"""Points in boxes, and RoI pooling. Points are [B,N,3] and boxes [B,T,7]."""

import torch
from torch import Tensor

from pointserve.compat.mmcv import points_in_boxes as mmcv_points_in_boxes
from pointserve.compat.mmcv.box_formats import convert_centered_boxes
from pointserve.compat.mmcv.extension.box_points import roipoint_pool3d_forward
from pointserve.compat.mmcv.roiaware_pool3d import RoIAwarePool3dFunction
from pointserve.compat.padded_batches import find_containing_boxes

__all__ = [
    "npu_points_in_box",
    "npu_points_in_box_all",
    "points_in_box",
    "points_in_boxes_all",
    "roiaware_pool3d",
    "roipoint_pool3d",
]

KNOWN_DIFFERENCES = {
    "points_in_box": "To include the side faces, they are moved outward by 1e-6.",
    "roiaware_pool3d": "A maximum below -1e10 is returned as it is; the NPU returns -1e10.",
}


def points_in_box(boxes: Tensor, pts: Tensor) -> Tensor:
    """Return [B,N], the first box that contains each point, or -1. A box's z is its center."""
    return find_containing_boxes(pts, convert_centered_boxes(boxes), margin=1e-6)


def points_in_boxes_all(boxes: Tensor, pts: Tensor) -> Tensor:
    """Return the int32 mask [B,N,T] of boxes that contain each point. A box's z is its bottom."""
    return mmcv_points_in_boxes.points_in_boxes_all(pts, boxes)


@torch.no_grad()
def roipoint_pool3d(
    num_sampled_points: int, points: Tensor, point_features: Tensor, boxes3d: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each box's points and features [B,T,k,3+C], and an int32 flag [B,T] if it is empty."""
    shape = boxes3d.shape[:2]
    pooled = point_features.new_empty(*shape, num_sampled_points, 3 + point_features.shape[2])
    is_empty = points.new_empty(shape, dtype=torch.int32)
    roipoint_pool3d_forward(points, boxes3d, point_features, pooled, is_empty)
    return pooled, is_empty


npu_points_in_box = points_in_box
npu_points_in_box_all = points_in_boxes_all
roiaware_pool3d = RoIAwarePool3dFunction.apply

"""Points in boxes. Points are [B,N,3] and boxes [B,T,7], with z at the bottom."""

from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.mmcv.box_formats import clamp_sizes
from pointserve.compat.padded_batches import find_containing_boxes, flatten_batches, pool_box_points


def prepare_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    """Check both shapes, and return `boxes` without negative sizes."""
    if (points.shape[2:], boxes.shape[2:], len(points)) != ((3,), (7,), len(boxes)):
        raise ValueError(
            f"points and boxes have shapes {list(points.shape)} and {list(boxes.shape)}; "
            "expected [B,N,3] and [B,T,7]"
        )
    return clamp_sizes(boxes)


def points_in_boxes_part_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor
) -> None:
    boxes = prepare_boxes(pts_tensor, boxes_tensor)
    box_idx_of_points_tensor.copy_(find_containing_boxes(pts_tensor, boxes))


def points_in_boxes_all_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor
) -> None:
    boxes = prepare_boxes(pts_tensor, boxes_tensor)
    point_rows, box_rows = pt.points_in_boxes_all(*flatten_batches(pts_tensor, boxes)).edges
    _, point_count, box_count = box_idx_of_points_tensor.shape
    indices = point_rows // point_count, point_rows % point_count, box_rows % box_count
    box_idx_of_points_tensor[indices] = 1


def points_in_boxes_cpu_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, pts_indices_tensor: Tensor
) -> None:
    """Fill the mask [T,N] of one sample."""
    mask = pts_indices_tensor.zero_().T
    points_in_boxes_all_forward(boxes_tensor[None], pts_tensor[None], mask[None])


def roipoint_pool3d_forward(
    xyz: Tensor,
    boxes3d: Tensor,
    pts_feature: Tensor,
    pooled_features: Tensor,
    pooled_empty_flag: Tensor,
) -> None:
    boxes = prepare_boxes(xyz, boxes3d)
    pooled_empty_flag.copy_(pool_box_points(xyz, boxes, pts_feature, pooled_features))

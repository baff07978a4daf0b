"""Conversions from mmcv's boxes to (x, y, z, dx, dy, dz, yaw), with z at the bottom."""

import torch
from torch import Tensor

KNOWN_DIFFERENCES = {
    "Boxes": (
        "A negative size counts as 0, and a box that is not finite raises `InputError`. "
        "Intersections are exact: `boxes_iou3d`, `boxes_overlap_bev` and `nms3d` do not have "
        "mmcv's corner margin of 0.01."
    ),
}


def clamp_sizes(boxes: Tensor) -> Tensor:
    """Return `boxes` [...,7] with negative sizes, which untrained heads predict, set to 0."""
    return torch.cat([boxes[..., :3], boxes[..., 3:6].clamp(min=0), boxes[..., 6:7]], -1)


def convert_centered_boxes(boxes: Tensor) -> Tensor:
    """Convert `boxes` [...,7] whose z is the center."""
    bottom = boxes[..., 2:3] - boxes[..., 5:6] / 2
    return clamp_sizes(torch.cat([boxes[..., :2], bottom, boxes[..., 3:]], -1))


def convert_rotated_boxes(boxes: Tensor) -> Tensor:
    """Convert `boxes` [...,5+], which are (x, y, w, h, angle) with `clockwise=True`."""
    x, y, width, height, angle = boxes[..., :5].unbind(-1)
    zeros = torch.zeros_like(x)
    return clamp_sizes(torch.stack([x, y, zeros, width, height, zeros, angle], -1))


def convert_corner_boxes(boxes: Tensor, offset: int) -> Tensor:
    """Convert `boxes` [N,4], which are (x1, y1, x2, y2). `offset` is added to each size."""
    # In float64, the centers and sizes are not rounded.
    low, high = boxes[:, :2].double(), boxes[:, 2:].double()
    angles = low.new_zeros(len(boxes), 1)
    return convert_rotated_boxes(torch.cat([(low + high) / 2, high - low + offset, angles], 1))

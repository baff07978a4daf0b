"""Pooling of a fixed number of points per box. A box's z is its center."""

import torch
from torch import Tensor

from pointserve.compat.padded_batches import pool_box_points
from pointserve.compat.pcdet.conventions import CUDA_MARGIN, to_bottom_origin

__all__ = ["forward"]


@torch.no_grad()
def forward(
    points: Tensor, boxes: Tensor, features: Tensor, pooled: Tensor, empty_flags: Tensor, /
) -> int:
    """Fill `pooled` [B, R, k, 3 + C] with the coordinates and features of each box's points.

    A box with fewer than k points repeats them. An empty box gets zeros, and 1 in `empty_flags`.
    """
    is_empty = pool_box_points(points, to_bottom_origin(boxes), features, pooled, CUDA_MARGIN)
    empty_flags.copy_(is_empty)
    return 1

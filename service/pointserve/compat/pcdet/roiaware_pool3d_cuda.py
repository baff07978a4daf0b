"""RoI-aware pooling and point-in-box tests. A box's z is its center.

`cell_points` [R, X, Y, Z, S] holds each cell's point count, and then the rows of those points.
"""

import math
from typing import Literal

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.padded_batches import find_containing_boxes
from pointserve.compat.pcdet.conventions import CUDA_MARGIN, to_bottom_origin
from pointserve.compat.pcdet.roiaware_pool3d_utils import convert_rois

__all__ = ["backward", "forward", "points_in_boxes_cpu", "points_in_boxes_gpu"]

_CPU_MARGIN = 1e-2


@torch.no_grad()
def points_in_boxes_gpu(boxes: Tensor, points: Tensor, box_indices: Tensor, /) -> int:
    """Fill `box_indices` [B, N] with the sample's lowest box that contains each point, or -1."""
    box_indices.copy_(find_containing_boxes(points, to_bottom_origin(boxes), CUDA_MARGIN))
    return 1


@torch.no_grad()
def points_in_boxes_cpu(boxes: Tensor, points: Tensor, mask: Tensor, /) -> int:
    """Fill `mask` [boxes, points] with 1 where the box contains the point, and otherwise 0."""
    edges = pt.points_in_boxes_all(points, to_bottom_origin(boxes), margin=_CPU_MARGIN).edges
    mask.zero_()[edges[1], edges[0]] = 1
    return 1


@torch.no_grad()
def forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    cell_points: Tensor,
    pooled: Tensor,
    pool_method: int,
    /,
) -> int:
    """Fill `pooled` [R, X, Y, Z, C], `cell_points` and, if `pool_method` is 0 (max), `argmax`."""
    boxes = convert_rois(rois)
    result = pt.roiaware_pool3d(
        boxes,
        points,
        features,
        out_size=tuple(cell_points.shape[1:4]),
        max_pts_per_voxel=cell_points.shape[4],
        mode=_get_mode(pool_method),
    )
    pooled.copy_(result.pooled)
    if result.argmax is not None:
        argmax.copy_(result.argmax)
    for box, box_cell_points in zip(boxes, cell_points, strict=True):
        _fill_cell_points(box, points, box_cell_points)
    return 1


@torch.no_grad()
def backward(
    cell_points: Tensor,
    argmax: Tensor,
    grad_out: Tensor,
    grad_features: Tensor,
    pool_method: int,
    /,
) -> int:
    """Add the gradient of `forward` to `grad_features` [N, C]."""
    point_count = len(grad_features)
    if _get_mode(pool_method) == "max":
        grad_features += pt.roiaware_maxpool3d_grad(argmax, grad_out, npoints=point_count).grad_in
        return 1
    table = cell_points.flatten(0, 3)
    counts = table[:, 0]
    is_used = torch.arange(table.shape[1] - 1, device=table.device) < counts[:, None]
    cells, slots = is_used.nonzero(as_tuple=True)
    grad_features += pt.bev_pool(
        grad_out.flatten(0, 3),
        ranks_bev=table[cells, slots + 1],
        depth=counts[cells].to(grad_out.dtype).reciprocal(),
        ranks_feat=cells,
        num_cells=point_count,
    ).out
    return 1


def _get_mode(pool_method: int) -> Literal["max", "avg"]:
    if pool_method not in (0, 1):
        raise ValueError(f"pool_method is {pool_method!r}; expected 0 (max) or 1 (avg)")
    return "avg" if pool_method else "max"


def _fill_cell_points(box: Tensor, points: Tensor, cell_points: Tensor) -> None:
    """Fill `cell_points` [X, Y, Z, S] for one box.

    No operator returns a point's cell. The gradient of average pooling gives a kept point its
    cell's gradient divided by the cell's count, so the gradient (1, cell index) identifies it.
    """
    *grid_shape, slot_count = cell_points.shape
    cell_indices = torch.arange(math.prod(grid_shape), dtype=torch.float64, device=box.device)
    grad_out = torch.stack([torch.ones_like(cell_indices), cell_indices], dim=1)
    weights, weighted_cells = pt.roiaware_avgpool3d_grad(
        box[None], points, grad_out.view(1, *grid_shape, 2), max_pts_per_voxel=slot_count
    ).grad_in.unbind(1)
    [rows] = weights.nonzero(as_tuple=True)
    cells = (weighted_cells[rows] / weights[rows]).round().int()
    groups = pt.unique_voxel(cells[:, None])
    table = cell_points.view(-1, slot_count)
    table[groups.voxel_coors[:, 0], 0] = groups.count.to(table.dtype)
    table[cells, groups.rank + 1] = rows.to(table.dtype)

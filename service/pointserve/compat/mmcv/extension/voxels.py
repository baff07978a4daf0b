"""Voxelization and `DynamicScatter`."""

# ruff: noqa: N803

from typing import Any, Literal

from torch import Tensor

import pointserve.torch as pt

KNOWN_DIFFERENCES = {
    "Voxelization": (
        "The result is that of mmcv's CPU kernel on every device: a point outside the range gets "
        "-1 on all three axes, and `deterministic=False` has no effect."
    ),
    "DynamicScatter": "A NaN feature makes its voxel's maximum NaN, where mmcv skips it.",
}

Reduction = Literal["max", "mean", "sum"]


def _get_grid_attributes(voxel_size: Tensor, coors_range: Tensor, ndim: int) -> dict[str, Any]:
    if ndim != 3:
        raise NotImplementedError(f"NDim is {ndim}; only 3 is implemented")
    return {"voxel_size": voxel_size.tolist(), "coors_range": coors_range.tolist()}


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    grid = _get_grid_attributes(voxel_size, coors_range, NDim)
    coors.copy_(pt.dynamic_voxelize(points, **grid).coors)


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    grid = _get_grid_attributes(voxel_size, coors_range, NDim)
    result = pt.hard_voxelize(points, max_points=max_points, max_voxels=max_voxels, **grid)
    voxel_count = len(result.coors)
    voxels[:voxel_count] = result.voxels
    coors[:voxel_count] = result.coors
    num_points_per_voxel[:voxel_count] = result.num_points
    voxel_num.fill_(voxel_count)


def dynamic_point_to_voxel_forward(
    feats: Tensor, coors: Tensor, reduce_type: Reduction
) -> list[Tensor]:
    result = pt.dynamic_scatter(feats, coors, reduce_type=reduce_type)
    voxel_coors = result.voxel_coors.to(coors.dtype)
    return [result.voxel_feats, voxel_coors, result.point_to_voxel, result.count]


def dynamic_point_to_voxel_backward(
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: Reduction,
) -> None:
    argmax = None
    if reduce_type == "max":
        argmax = pt.scatter_max(feats, coors_idx, dim_size=len(reduced_feats)).argmax
    result = pt.dynamic_scatter_grad(grad_reduced_feats, coors_idx, argmax, reduce_type=reduce_type)
    grad_feats.copy_(result.grad_feats)

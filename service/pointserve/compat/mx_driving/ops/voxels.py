"""Voxelization, and the grouping of packed voxel keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.core.errors import check_known

__all__ = ["unique_voxel", "voxelization"]

KNOWN_DIFFERENCES = {
    "voxelization": (
        "A coordinate is divided by the voxel size. In hard voxelization the NPU multiplies by the "
        "float32 reciprocal, which can move a point on a voxel's boundary to its neighbor. An "
        "extent of 2.5 voxels has 3 of them, not 2. The result is always deterministic."
    ),
}


@torch.no_grad()
def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = -1,
    max_voxels: int = -1,
    deterministic: bool = True,
    layout: str = "XYZ",
) -> Tensor | tuple[int, Tensor, Tensor, Tensor]:
    """Return the voxel count, the voxels, their coordinates in `layout`, and their point counts.

    If `max_points` or `max_voxels` is -1, return only each point's voxel, always as (z, y, x).
    """
    if -1 in (max_points, max_voxels):
        return locate_points(points, voxel_size, coors_range)
    return hard_voxelize(points, voxel_size, coors_range, max_points, max_voxels, layout)


def locate_points(
    points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float]
) -> Tensor:
    """Return each point's voxel as (z, y, x), or -1 outside the grid."""
    sizes, extent = _to_floats(voxel_size), _to_floats(coors_range)
    return pt.dynamic_voxelize(points, voxel_size=sizes, coors_range=extent).coors


def hard_voxelize(
    points: Tensor,
    voxel_sizes: Sequence[float],
    coor_ranges: Sequence[float],
    max_points: int,
    max_voxels: int,
    layout: str,
) -> tuple[int, Tensor, Tensor, Tensor]:
    check_layout(layout)
    result = pt.hard_voxelize(
        points,
        voxel_size=_to_floats(voxel_sizes),
        coors_range=_to_floats(coor_ranges),
        max_points=max_points,
        max_voxels=max_voxels,
    )
    coors = result.coors.flip(1) if layout == "XYZ" else result.coors
    return len(coors), result.voxels, coors, result.num_points


def unique_voxel(voxels: Tensor) -> tuple[int, Tensor, Tensor, Tensor, Tensor]:
    """Group the int32 keys `voxels` [N], which may be viewed as float32.

    Returns the number of distinct keys, the keys, each key's start in sorted order, that order, and
    each key's first row. Negative keys are dropped, and come first in the order.
    """
    result = pt.unique_voxel(view_as_int32(voxels)[:, None])
    order = result.point_to_voxel.argsort(stable=True).int()
    starts = (result.count.cumsum(0) - result.count + len(voxels) - result.count.sum()).int()
    return len(starts), result.voxel_coors[:, 0], starts, order, order[starts]


def check_layout(layout: str) -> None:
    check_known("layout", layout, ("XYZ", "ZYX"), "layout")


def view_as_int32(values: Tensor) -> Tensor:
    """Return the bits of float32 `values` as int32, and integer `values` unchanged."""
    return values.view(torch.int32) if values.dtype == torch.float32 else values


def _to_floats(values: Sequence[float]) -> list[float]:
    return [float(value) for value in values]

"""`RoIAwarePool3d` without the original's table of each cell's points."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

import pointserve.torch as pt
from pointserve.compat.pcdet.conventions import CUDA_MARGIN, to_bottom_origin

__all__ = ["RoIAwarePool3d"]

KNOWN_DIFFERENCES = {
    "RoIAwarePool3d, roiaware_pool3d_cuda.forward": (
        "The margin of 1e-5 in x and y enlarges the grid as well as the box, so a point within "
        "1e-5 of a cell boundary may be pooled into the adjacent cell."
    ),
}


class RoIAwarePool3d(nn.Module):
    """Pools the features of the first `max_pts_each_voxel - 1` points in each cell of each box."""

    def __init__(self, out_size: int | Sequence[int], max_pts_each_voxel: int = 128) -> None:
        super().__init__()
        self.out_size = out_size
        self.max_pts_each_voxel = max_pts_each_voxel

    def forward(
        self,
        rois: Tensor,
        pts: Tensor,
        pts_feature: Tensor,
        pool_method: Literal["max", "avg"] = "max",
    ) -> Tensor:
        """Return the pooled features [R, X, Y, Z, C]."""
        return pt.roiaware_pool3d(
            convert_rois(rois),
            pts.detach(),
            pts_feature,
            out_size=self.out_size,
            max_pts_per_voxel=self.max_pts_each_voxel,
            mode=pool_method,
            outputs=["pooled"],
        ).pooled


def convert_rois(rois: Tensor) -> Tensor:
    """Return `rois` with z at the bottom, and with the margin added to dx and dy."""
    boxes = to_bottom_origin(rois)
    boxes[:, 3:5] += 2 * CUDA_MARGIN
    return boxes

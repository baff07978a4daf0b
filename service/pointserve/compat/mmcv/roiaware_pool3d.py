"""`mmcv.ops.roiaware_pool3d`. The original allocates `max_pts_per_voxel` indices for every cell."""

from typing import Literal

from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.mmcv.box_formats import clamp_sizes

__all__ = ["RoIAwarePool3dFunction"]

_MODES: tuple[Literal["max", "avg"], ...] = ("max", "avg")


class RoIAwarePool3dFunction:
    @staticmethod
    def apply(
        rois: Tensor,
        pts: Tensor,
        pts_feature: Tensor,
        out_size: int | tuple[int, int, int],
        max_pts_per_voxel: int,
        mode: int,
    ) -> Tensor:
        """Return [R,X,Y,Z,C]. As in mmcv, only `pts_feature` gets a gradient."""
        return pt.roiaware_pool3d(
            clamp_sizes(rois.detach()),
            pts.detach(),
            pts_feature,
            out_size=out_size,
            max_pts_per_voxel=max_pts_per_voxel,
            mode=_MODES[mode],
        ).pooled

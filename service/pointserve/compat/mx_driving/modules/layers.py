"""The layers without parameters."""

from collections.abc import Sequence

from torch import Tensor, nn

from pointserve.compat.mx_driving.ops.box_points import roipoint_pool3d
from pointserve.compat.mx_driving.ops.voxels import voxelization

__all__ = ["RoIPointPool3d", "Voxelization"]


class Voxelization(nn.Module):
    """Applies `voxelization`. `max_voxels` may be a pair: for training, and for evaluation."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
        layout: str = "XYZ",
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.max_num_points, self.deterministic, self.layout = max_num_points, deterministic, layout
        self.max_voxels = (
            tuple(max_voxels) if isinstance(max_voxels, Sequence) else (max_voxels, max_voxels)
        )

    def forward(self, points: Tensor) -> Tensor | tuple[int, Tensor, Tensor, Tensor]:
        limits = self.max_num_points, self.max_voxels[0 if self.training else 1]
        return voxelization(
            points, self.voxel_size, self.point_cloud_range, *limits, layout=self.layout
        )


class RoIPointPool3d(nn.Module):
    """Applies `roipoint_pool3d`."""

    def __init__(self, num_sampled_points: int = 512) -> None:
        super().__init__()
        self.num_sampled_points = num_sampled_points

    def forward(
        self, points: Tensor, point_features: Tensor, boxes3d: Tensor
    ) -> tuple[Tensor, Tensor]:
        return roipoint_pool3d(self.num_sampled_points, points, point_features, boxes3d)

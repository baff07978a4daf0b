"""`spconv.utils`: the voxelizers of spconv 2.x and 1.x that work on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import torch

from pointserve.compat.cumm import tensorview
from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.spconv.pytorch.utils import PointToVoxel

__all__ = [
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelGPU3d",
    "VoxelGenerator",
    "VoxelGeneratorV2",
    "non_max_suppression_cpu",
    "rbbox_intersection",
    "rbbox_iou",
    "rotate_non_max_suppression_cpu",
]

Point2VoxelCPU2d = create_placeholder("spconv.utils.Point2VoxelCPU2d")
Point2VoxelGPU3d = create_placeholder("spconv.utils.Point2VoxelGPU3d")
non_max_suppression_cpu = create_placeholder("spconv.utils.non_max_suppression_cpu")
rbbox_intersection = create_placeholder("spconv.utils.rbbox_intersection")
rbbox_iou = create_placeholder("spconv.utils.rbbox_iou")
rotate_non_max_suppression_cpu = create_placeholder("spconv.utils.rotate_non_max_suppression_cpu")


class Point2VoxelCPU3d(PointToVoxel):
    """`PointToVoxel` on the tensors of `cumm.tensorview`."""

    def point_to_voxel(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return tuple(map(tensorview.Tensor, self(points.data)))

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return tuple(map(tensorview.Tensor, self(points.data, empty_mean=True)))


class VoxelGenerator:
    """The voxelizer of spconv 1.x. With `full_mean`, a voxel is padded with its mean."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = True,
    ) -> None:
        self.voxel_size = torch.tensor(voxel_size, dtype=torch.float32).numpy()
        self.point_cloud_range = torch.tensor(point_cloud_range, dtype=torch.float32).numpy()
        self.max_num_points_per_voxel = max_num_points
        self._max_voxels, self._full_mean = max_voxels, full_mean
        self.grid_size = torch.tensor(self._create_voxelizer(3, None).grid_size[::-1]).numpy()

    def generate(self, points: Any, max_voxels: int | None = None) -> Any:
        """Return the voxels, their (z, y, x) coordinates and their point counts."""
        voxelize = self._create_voxelizer(points.shape[1], max_voxels)
        outputs = voxelize(torch.from_numpy(points), empty_mean=self._full_mean)
        voxels, coordinates, counts = (output.numpy() for output in outputs)
        return voxels.astype(points.dtype, copy=False), coordinates, counts

    def _create_voxelizer(self, column_count: int, max_voxels: int | None) -> PointToVoxel:
        limits = max_voxels or self._max_voxels, self.max_num_points_per_voxel
        grid = self.voxel_size.tolist(), self.point_cloud_range.tolist()
        return PointToVoxel(*grid, column_count, *limits)


class VoxelGeneratorV2(VoxelGenerator):
    """`VoxelGenerator`, with a dictionary as its result."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        block_factor: int = 8,
        block_size: int = 3,
        height_threshold: float = 0.1,
        height_high_threshold: float = 2.0,
    ) -> None:
        if block_filtering:
            raise NotImplementedError("block_filtering is True; only False is implemented")
        super().__init__(voxel_size, point_cloud_range, max_num_points, max_voxels, full_mean)

    def generate(self, points: Any, max_voxels: int | None = None) -> dict[str, Any]:
        voxels, coordinates, counts = super().generate(points, max_voxels)
        is_used = torch.arange(voxels.shape[1]) < torch.from_numpy(counts)[:, None]
        return {
            "voxels": voxels,
            "coordinates": coordinates,
            "num_points_per_voxel": counts,
            "voxel_point_mask": is_used[..., None].numpy().astype(voxels.dtype),
            "voxel_num": len(voxels),
        }

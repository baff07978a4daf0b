"""`spconv.pytorch.utils`: voxelization of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import pointserve.torch as pt

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]

KNOWN_DIFFERENCES = {
    "PointToVoxel": (
        "Only 3-D grids are implemented. Unused slots are always overwritten, whatever "
        "`clear_voxels` is. On every device, voxels are in order of first appearance."
    ),
}


class PointToVoxel:
    """Hard voxelization. Coordinates are (z, y, x), and voxels are float32."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.ndim, self.device = len(vsize_xyz), torch.device(device)
        if self.ndim != 3:
            raise NotImplementedError(f"vsize_xyz has {self.ndim} values; only 3 are implemented")
        self.num_point_features = num_point_features
        self.max_num_voxels = int(max_num_voxels)
        self.max_num_points_per_voxel = int(max_num_points_per_voxel)
        size, extent = tuple(map(float, vsize_xyz)), tuple(map(float, coors_range_xyz))
        self._grid: dict[str, Any] = {"voxel_size": size, "coors_range": extent}
        # spconv's attributes are in (z, y, x) order.
        lower, upper = extent[2::-1], extent[:2:-1]
        self.vsize, self.coors_range = list(size[::-1]), [*lower, *upper]
        axes = zip(lower, upper, self.vsize, strict=True)
        self.grid_size = [int((high - low) / step + 0.5) for low, high, step in axes]

    @torch.no_grad()
    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the voxels, coordinates and point counts. `empty_mean` pads with the mean."""
        if pc.shape[1:] != (self.num_point_features,):
            raise ValueError(
                f"points has shape {list(pc.shape)}; "
                f"expected [N, num_point_features={self.num_point_features}]"
            )
        result = pt.hard_voxelize(
            pc,
            max_points=self.max_num_points_per_voxel,
            max_voxels=self.max_num_voxels,
            **self._grid,
        )
        voxels, counts = result.voxels.float(), result.num_points
        if empty_mean:
            sizes = counts[:, None, None]
            is_used = torch.arange(voxels.shape[1], device=pc.device)[:, None] < sizes
            voxels = voxels.where(is_used, voxels.sum(1, keepdim=True) / sizes)
        return voxels, result.coors, counts

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also return each point's voxel index, which is -1 if its voxel is not kept."""
        voxels, coors, counts = self(pc, clear_voxels, empty_mean)
        point_coors = pt.dynamic_voxelize(pc.detach(), **self._grid).coors
        cells = pt.unique_voxel(torch.cat([coors, point_coors]))
        voxel_cells, point_cells = cells.point_to_voxel.tensor_split([len(coors)])
        # The extra entry is for the cell index -1, which marks a point outside the grid.
        cell_to_voxel = torch.full((len(cells.voxel_coors) + 1,), -1, device=pc.device)
        cell_to_voxel[voxel_cells] = torch.arange(len(coors), device=pc.device)
        return voxels, coors, counts, cell_to_voxel[point_cells]


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Return each point's row of `seg_res_features`, or `invalid_value` for the index -1."""
    last_row = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, last_row])[pc_voxel_id.to(seg_res_features.device)]

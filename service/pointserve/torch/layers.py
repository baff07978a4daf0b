"""The scatters and RoI-aware pooling as layers. Each stores its function's attributes."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from pointserve.torch import functional

__all__ = ["DynamicScatter", "RoIAwarePool3d", "ScatterAdd", "ScatterMax", "ScatterMean"]


class _Layer(nn.Module):
    def __init__(self, **attrs: Any) -> None:
        super().__init__()
        self.attrs = attrs

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.attrs.items())


class DynamicScatter(_Layer):
    """Calls `dynamic_scatter`, and returns `voxel_feats` and `voxel_coors`."""

    def __init__(self, reduce_type: Literal["sum", "mean", "max"] = "max") -> None:
        super().__init__(reduce_type=reduce_type)

    def forward(self, feats: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        voxels = functional.dynamic_scatter(feats, coors, **self.attrs)
        return voxels.voxel_feats, voxels.voxel_coors


class _Scatter(_Layer):
    def __init__(self, dim: int = 0) -> None:
        super().__init__(dim=dim)


class ScatterMean(_Scatter):
    """Calls `scatter_mean`, and returns `out`."""

    def forward(self, src: Tensor, index: Tensor, dim_size: int | None = None) -> Tensor:
        return functional.scatter_mean(src, index, dim_size=dim_size, **self.attrs).out


class ScatterAdd(_Scatter):
    """Calls `scatter_add`, and returns `out`."""

    def forward(self, src: Tensor, index: Tensor, dim_size: int | None = None) -> Tensor:
        return functional.scatter_add(src, index, dim_size=dim_size, **self.attrs).out


class ScatterMax(_Scatter):
    """Calls `scatter_max`, and returns `out`."""

    def forward(self, src: Tensor, index: Tensor, dim_size: int | None = None) -> Tensor:
        return functional.scatter_max(
            src, index, dim_size=dim_size, outputs=["out"], **self.attrs
        ).out


class RoIAwarePool3d(_Layer):
    """Calls `roiaware_pool3d`, and returns `pooled`."""

    def __init__(
        self,
        out_size: int | Sequence[int],
        max_pts_per_voxel: int | None = None,
        mode: Literal["max", "avg"] = "max",
    ) -> None:
        super().__init__(out_size=out_size, max_pts_per_voxel=max_pts_per_voxel, mode=mode)

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        return functional.roiaware_pool3d(
            rois, pts, pts_feature, outputs=["pooled"], **self.attrs
        ).pooled

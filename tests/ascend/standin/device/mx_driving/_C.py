# ruff: noqa: N999
from mx_driving.convolution import npu_sparse_conv3d, npu_sparse_inverse_conv3d
from mx_driving.means import npu_scatter_mean, npu_scatter_mean_grad
from mx_driving.points import npu_roiaware_pool3d_forward, radius, roiaware_pool3d_grad
from mx_driving.voxels import (
    npu_dynamic_scatter,
    npu_dynamic_scatter_grad,
    point_to_voxel,
    unique_voxel,
    voxel_to_point,
)

__all__ = [
    "npu_dynamic_scatter",
    "npu_dynamic_scatter_grad",
    "npu_roiaware_pool3d_forward",
    "npu_scatter_mean",
    "npu_scatter_mean_grad",
    "npu_sparse_conv3d",
    "npu_sparse_inverse_conv3d",
    "point_to_voxel",
    "radius",
    "roiaware_pool3d_grad",
    "unique_voxel",
    "voxel_to_point",
]

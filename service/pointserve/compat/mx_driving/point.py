"""`mx_driving.point`: an older import path for some of the top-level names."""

from pointserve.compat.mx_driving import (  # noqa: F401
    Voxelization,
    bev_pool,
    bev_pool_v2,
    bev_pool_v3,
    furthest_point_sample_with_dist,
    furthest_point_sampling,
    group_points,
    npu_dynamic_scatter,
    npu_furthest_point_sampling,
    npu_group_points,
    npu_voxel_pooling_train,
    voxelization,
)

"""`mmcv._ext`, with the parameter names of the compiled module.

Most functions fill tensors that the caller allocates. Their size parameters, such as `b` and `n`,
repeat the tensors' shapes. Any other name is a placeholder.
"""

from typing import Any

from pointserve.compat.mmcv.extension.attention import (
    ms_deform_attn_backward,
    ms_deform_attn_forward,
)
from pointserve.compat.mmcv.extension.box_overlap import (
    box_iou_rotated,
    diff_iou_rotated_sort_vertices_forward,
    iou3d_boxes_overlap_bev_forward,
    iou3d_nms3d_forward,
    iou3d_nms3d_normal_forward,
    nms,
    nms_match,
    nms_rotated,
    softnms,
)
from pointserve.compat.mmcv.extension.box_points import (
    points_in_boxes_all_forward,
    points_in_boxes_cpu_forward,
    points_in_boxes_part_forward,
    roipoint_pool3d_forward,
)
from pointserve.compat.mmcv.extension.focal_loss import (
    sigmoid_focal_loss_backward,
    sigmoid_focal_loss_forward,
)
from pointserve.compat.mmcv.extension.grouping import (
    assign_score_withk_backward,
    assign_score_withk_forward,
    gather_points_backward,
    gather_points_forward,
    group_points_backward,
    group_points_forward,
    stack_group_points_backward,
    stack_group_points_forward,
    three_interpolate_backward,
    three_interpolate_forward,
)
from pointserve.compat.mmcv.extension.neighbors import (
    ball_query_forward,
    chamfer_distance_backward,
    chamfer_distance_forward,
    furthest_point_sampling_forward,
    furthest_point_sampling_with_dist_forward,
    knn_forward,
    stack_ball_query_forward,
    three_nn_forward,
)
from pointserve.compat.mmcv.extension.voxels import (
    dynamic_point_to_voxel_backward,
    dynamic_point_to_voxel_forward,
    dynamic_voxelize_forward,
    hard_voxelize_forward,
)
from pointserve.compat.placeholders import create_placeholder

__all__ = [
    "assign_score_withk_backward",
    "assign_score_withk_forward",
    "ball_query_forward",
    "box_iou_rotated",
    "chamfer_distance_backward",
    "chamfer_distance_forward",
    "diff_iou_rotated_sort_vertices_forward",
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "get_compiler_version",
    "get_compiling_cuda_version",
    "group_points_backward",
    "group_points_forward",
    "hard_voxelize_forward",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "knn_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "nms_match",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "roipoint_pool3d_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
    "softnms",
    "stack_ball_query_forward",
    "stack_group_points_backward",
    "stack_group_points_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]

KNOWN_DIFFERENCES = {
    "Installation": (
        "Install `mmcv-lite`, which has no compiled extension. mmdet3d 1.4 requires "
        "`mmcv-lite<2.2`; tests/compat/requirements.txt lists the packages its models import."
    ),
    "mmcv.ops": (
        "Besides the names above, these run on them: `assign_score_withk`, `ball_query`, "
        "`batched_nms`, `box_iou_rotated`, `boxes_iou3d`, `boxes_overlap_bev`, `chamfer_distance`, "
        "`DynamicScatter`, `furthest_point_sample_with_dist`, `gather_points`, `GroupAll`, "
        "`grouping_operation`, `MultiScaleDeformableAttention`, "
        "`MultiScaleDeformableAttnFunction`, `nms`, `nms3d`, `nms3d_normal`, `nms_rotated`, "
        "`nms_match`, `sigmoid_focal_loss`, `soft_nms`, "
        "`oriented_box_intersection_2d`, `points_in_boxes_cpu`, `PointsSampler`, `QueryAndGroup`, "
        "`RoIAwarePool3d`, `RoIPointPool3d`, `three_interpolate`, `three_nn` and `Voxelization`. "
        "The other compiled operators, such as `RoIAlign` and `DeformConv2d`, "
        "raise `NotImplementedError` when they run."
    ),
}


def get_compiler_version() -> str:
    return "not available"


def get_compiling_cuda_version() -> str:
    return "not available"


def __getattr__(name: str) -> Any:
    """Return a placeholder, since importing `mmcv.ops` asserts that every function exists."""
    if name.startswith("_"):
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")
    return create_placeholder(f"mmcv._ext.{name}")

"""`mx_driving.detection`: an older import path for some of the top-level names."""

from pointserve.compat.mx_driving import (  # noqa: F401
    border_align,
    box_iou_quadri,
    boxes_overlap_bev,
    nms3d,
    nms3d_normal,
    npu_boxes_overlap_bev,
    npu_nms3d,
    npu_nms3d_normal,
    npu_rotated_iou,
    npu_rotated_overlaps,
    pixel_group,
    roi_align_rotated,
    roiaware_pool3d,
)

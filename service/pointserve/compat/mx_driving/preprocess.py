"""`mx_driving.preprocess`: an older import path for some of the top-level names."""

from pointserve.compat.mx_driving import (  # noqa: F401
    RoIPointPool3d,
    npu_points_in_box,
    npu_points_in_box_all,
    points_in_boxes_all,
    roipoint_pool3d,
)

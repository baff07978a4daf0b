"""`mx_driving.common`: an older import path for some of the top-level names."""

from pointserve.compat.mx_driving import (  # noqa: F401
    assign_score_withk,
    hypot,
    knn,
    scatter_max,
    scatter_mean,
    three_interpolate,
    three_nn,
)

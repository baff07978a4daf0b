import numpy as np

from pointserve.core.operator import Example
from pointserve.operators.roi_pool.declarations import (
    roiaware_avgpool3d_grad,
    roiaware_maxpool3d_grad,
    roiaware_pool3d,
)

# One box of two cells along x. Two points lie in the first, one in the second, and one outside.
_SCENE = {
    "rois": [[0, 0, 0, 4, 2, 2, 0]],
    "pts": [[-1, 0, 1], [1, 0, 1], [-0.5, 0.5, 0.5], [5, 0, 1]],
}
_POOL = {**_SCENE, "pts_feature": [[1], [-3], [2], [9]], "out_size": (2, 1, 1)}


def _build_cells(first: float, second: float) -> list[object]:
    return [[[[[first]]], [[[second]]]]]


EXAMPLES = [
    Example(roiaware_pool3d, _POOL, {"pooled": _build_cells(2, -3), "argmax": _build_cells(2, 1)}),
    Example(
        roiaware_pool3d,
        {**_POOL, "mode": "avg", "max_pts_per_voxel": 4},
        {"pooled": _build_cells(1.5, -3)},
    ),
    Example(
        roiaware_pool3d,
        {**_POOL, "max_pts_per_voxel": 2},
        {"pooled": _build_cells(1, -3), "argmax": _build_cells(0, 1)},
    ),
    Example(
        roiaware_maxpool3d_grad,
        {"argmax": _build_cells(2, 1), "grad_out": _build_cells(4, 6), "npoints": 4},
        {"grad_in": [[0], [6], [4], [0]]},
    ),
    Example(
        roiaware_maxpool3d_grad,
        {"argmax": np.zeros((1, 5, 5, 5, 1)), "grad_out": np.ones((1, 5, 5, 5, 1)), "npoints": 2},
        {"grad_in": [[125], [0]]},
    ),
    Example(
        roiaware_avgpool3d_grad,
        {**_SCENE, "grad_out": _build_cells(4, 6)},
        {"grad_in": [[2], [6], [2], [0]]},
    ),
]

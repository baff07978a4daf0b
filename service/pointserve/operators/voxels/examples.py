from pointserve.core.operator import Example
from pointserve.operators.voxels.declarations import (
    dynamic_voxelize,
    hard_voxelize,
    hard_voxelize_grad,
)

_POINTS = [[3.5, 0.5, 0.5], [0.5, 1.5, 0.5], [9, 0, 0], [3, 0, 0]]
_GRID = {"points": _POINTS, "voxel_size": (1, 1, 1), "coors_range": (0, 0, 0, 4, 2, 1)}

EXAMPLES = [
    Example(dynamic_voxelize, _GRID, {"coors": [[0, 0, 3], [0, 1, 0], [-1, -1, -1], [0, 0, 3]]}),
    Example(
        hard_voxelize,
        {**_GRID, "max_points": 2, "max_voxels": 8},
        {
            "voxels": [[[3.5, 0.5, 0.5], [3, 0, 0]], [[0.5, 1.5, 0.5], [0, 0, 0]]],
            "coors": [[0, 0, 3], [0, 1, 0]],
            "num_points": [2, 1],
        },
    ),
    Example(
        hard_voxelize,
        {**_GRID, "batch": [0, 0, 1, 1], "max_points": 1, "max_voxels": 1},
        {
            "voxels": [[[3.5, 0.5, 0.5]], [[3, 0, 0]]],
            "coors": [[0, 0, 0, 3], [1, 0, 0, 3]],
            "num_points": [1, 1],
        },
    ),
    Example(
        hard_voxelize_grad,
        {"grad_out": [[[1, 2, 3], [4, 5, 6]]], **_GRID, "max_points": 2, "max_voxels": 1},
        {"grad_points": [[1, 2, 3], [0, 0, 0], [0, 0, 0], [4, 5, 6]]},
    ),
]

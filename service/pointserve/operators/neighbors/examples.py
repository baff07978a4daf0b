from pointserve.core.operator import Example
from pointserve.operators.neighbors.declarations import (
    ball_query,
    furthest_point_sampling,
    knn,
    knn_grad,
    radius,
    voxel_query,
)

_LINE = [[0, 0, 0], [1, 0, 0], [2, 0, 0], [3, 0, 0]]

EXAMPLES = [
    Example(
        radius,
        {"x": _LINE, "y": [[0.5, 0, 0], [3, 1, 0]], "r": 1.5},
        {"edges": [[0, 0, 1, 1], [0, 1, 2, 3]]},
    ),
    Example(
        radius,
        {
            "x": _LINE,
            "y": _LINE[1:3],
            "ptr_x": [0, 1, 4],
            "batch_y": [0, 1],
            "r": 9,
            "max_num_neighbors": 2,
        },
        {"edges": [[0, 1, 1], [0, 1, 2]]},
    ),
    Example(
        ball_query,
        {"x": _LINE, "y": [[2.5, 0, 0], [9, 0, 0]], "r": 1, "k": 3},
        {"indices": [[2, 3, 2], [-1, -1, -1]], "count": [2, 0]},
    ),
    Example(
        ball_query,
        {"x": [[0], [1], [2], [3]], "y": [[0]], "r": 3, "k": 3, "min_radius": 2},
        {"indices": [[0, 2, 0]], "count": [2]},
    ),
    Example(
        voxel_query,
        {
            "x": [[3.5, 0, 0], [0.5, 0, 0], [2.5, 0, 0]],
            "x_sites": [[0, 0, 0, 3], [0, 0, 0, 0], [0, 0, 0, 2]],
            "y": [[2.5, 0, 0]],
            "y_sites": [[0, 0, 0, 2]],
            "max_range": 2,
            "r": 1,
            "k": 3,
        },
        {"indices": [[2, 0, 2]], "count": [2]},
    ),
    Example(
        knn,
        {"x": _LINE, "y": [[1.5, 0, 0], [4, 0, 0]], "k": 3},
        {"indices": [[1, 2, 0], [3, 2, 1]], "dist2": [[0.25, 0.25, 2.25], [1, 4, 9]]},
    ),
    Example(
        knn_grad,
        {"grad_out": [[1, 10, 5]], "x": [[0], [3]], "y": [[1]], "indices": [[0, 1, -1]]},
        {"grad_x": [[-2], [40]], "grad_y": [[-38]]},
    ),
    Example(furthest_point_sampling, {"points": _LINE, "num_points": 3}, {"indices": [0, 3, 1]}),
    Example(
        furthest_point_sampling,
        {"points": [[0], [1], [3]], "num_points": 5, "allow_repeats": True},
        {"indices": [0, 2, 1, 0, 0]},
    ),
    Example(
        furthest_point_sampling,
        {"points": _LINE, "batch": [0, 1, 1, 1], "counts": [1, 2], "start": [0, 3]},
        {"indices": [0, 3, 1]},
    ),
    Example(
        furthest_point_sampling,
        {"points": [[0, 1, 9], [1, 0, 4], [9, 4, 0]], "num_points": 3, "precomputed": True},
        {"indices": [0, 2, 1]},
    ),
]

import math

from pointserve.core.operator import Example
from pointserve.operators.scatter.declarations import (
    dynamic_scatter,
    dynamic_scatter_grad,
    scatter_add,
    scatter_add_grad,
    scatter_max,
    scatter_max_grad,
    scatter_mean,
    scatter_mean_grad,
    scatter_min,
    scatter_out_grad,
    scatter_softmax,
    scatter_softmax_grad,
    segment_csr,
    segment_csr_grad,
    unique_voxel,
)

_FEATS = [[1, 8], [2, 4], [5, 6], [9, 9]]
_POINTS = {"feats": _FEATS, "coors": [[0, 2, 1], [0, 0, 3], [0, 2, 1], [-1, 0, 0]]}
_VOXELS = {"voxel_coors": [[0, 0, 3], [0, 2, 1]], "point_to_voxel": [1, 0, 1, -1], "count": [1, 2]}
_GRAD = {"grad_voxel_feats": [[1, 2], [4, 6]], "point_to_voxel": [1, 0, 1, -1]}
_WIDE_ROWS = [[1, 2, 3, 4, 5], [2, 2, 2, 0, 0]]
_SEGMENTS = {"src": [1, 3, 5, 7], "ptr": [0, 2, 2, 3]}

EXAMPLES = [
    Example(
        dynamic_scatter,
        {**_POINTS, "return_argmax": True},
        {"voxel_feats": [[2, 4], [5, 8]], **_VOXELS, "argmax": [[1, 1], [2, 0]]},
    ),
    Example(
        dynamic_scatter,
        {**_POINTS, "reduce_type": "sum"},
        {"voxel_feats": [[2, 4], [6, 14]], **_VOXELS},
    ),
    Example(
        dynamic_scatter,
        {
            "feats": _FEATS[:3],
            "coors": [[90000, 0, 0], [0, 90000, 70], [90000, 0, 0]],
            "reduce_type": "mean",
        },
        {
            "voxel_feats": [[2, 4], [3, 7]],
            "voxel_coors": [[0, 90000, 70], [90000, 0, 0]],
            "point_to_voxel": [1, 0, 1],
            "count": [1, 2],
        },
    ),
    Example(
        dynamic_scatter,
        {"feats": _WIDE_ROWS, "coors": [[0, 0, 900], [0, 0, 0]]},
        {
            "voxel_feats": _WIDE_ROWS[::-1],
            "voxel_coors": [[0, 0, 0], [0, 0, 900]],
            "point_to_voxel": [1, 0],
            "count": [1, 1],
        },
    ),
    Example(
        dynamic_scatter_grad,
        {**_GRAD, "argmax": [[1, 1], [2, 0]]},
        {"grad_feats": [[0, 6], [1, 2], [4, 0], [0, 0]]},
    ),
    Example(
        dynamic_scatter_grad,
        {**_GRAD, "reduce_type": "mean"},
        {"grad_feats": [[2, 3], [1, 2], [2, 3], [0, 0]]},
    ),
    Example(
        dynamic_scatter_grad,
        {**_GRAD, "reduce_type": "sum"},
        {"grad_feats": [[4, 6], [1, 2], [4, 6], [0, 0]]},
    ),
    Example(
        scatter_mean,
        {"src": _FEATS, "index": [2, 0, 2, 0]},
        {"out": [[5.5, 6.5], [0, 0], [3, 7]], "count": [2, 0, 2]},
    ),
    Example(
        scatter_mean,
        {"src": [[1, 3, 5], [2, 4, 8]], "index": [[0, 0, 1], [1, 0, 1]], "dim": 1},
        {"out": [[2, 5], [4, 5]], "count": [[2, 1], [1, 2]]},
    ),
    Example(
        scatter_mean_grad,
        {"grad_out": [1, 5, 6, 7], "index": [0, 2, 2, 2], "count": [1, 0, 3, 0]},
        {"grad_in": [1, 2, 2, 2]},
    ),
    Example(
        scatter_mean_grad,
        {"grad_out": [[2, 4], [5, 7]], "index": [0, 1, 0], "count": [2, 1]},
        {"grad_in": [[1, 2], [5, 7], [1, 2]]},
    ),
    Example(
        scatter_mean_grad,
        {"grad_out": [[2, 4], [5, 7]], "index": [[0, 1], [0, 0]], "count": [[2, 1], [0, 1]]},
        {"grad_in": [[1, 7], [1, 4]]},
    ),
    Example(scatter_add, {"src": _FEATS, "index": [1, 0, 1, -1]}, {"out": [[2, 4], [6, 14]]}),
    Example(
        scatter_max,
        {"src": [-3, -1, -2], "index": [0, 0, 2]},
        {"out": [-1, 0, -2], "argmax": [1, -1, 2]},
    ),
    Example(
        scatter_max_grad,
        {"grad_out": [4, 5, 6], "argmax": [1, -1, 2], "size": 3},
        {"grad_in": [0, 4, 6]},
    ),
    Example(
        scatter_max_grad,
        {"grad_out": [4, 5], "argmax": [1, 1], "size": 2},
        {"grad_in": [0, 9]},
    ),
    Example(
        scatter_mean,
        {"src": [2, 4], "index": [0, 0], "out": [10, 7]},
        {"out": [8, 7], "count": [2, 0]},
    ),
    Example(scatter_add, {"src": [2, 4], "index": [0, 0], "out": [10, 7]}, {"out": [16, 7]}),
    Example(
        scatter_add_grad, {"grad_out": [4, 5], "index": [1, 0, 1, -1]}, {"grad_in": [5, 4, 5, 0]}
    ),
    Example(
        scatter_max,
        {"src": [-3, -1, -2], "index": [0, 0, 2], "out": [-5, 4, 6]},
        {"out": [-1, 4, 6], "argmax": [1, -1, -1]},
    ),
    Example(scatter_add, {"src": _WIDE_ROWS, "index": [0, 0]}, {"out": [[3, 4, 5, 4, 5]]}),
    Example(scatter_add_grad, {"grad_out": _WIDE_ROWS, "index": [1]}, {"grad_in": _WIDE_ROWS[1:]}),
    Example(
        scatter_mean_grad,
        {"grad_out": _WIDE_ROWS[1:], "index": [0, 0], "count": [2]},
        {"grad_in": [[1, 1, 1, 0, 0]] * 2},
    ),
    Example(
        scatter_max_grad,
        {"grad_out": [[1] * 16], "argmax": [[0, 1] * 8], "size": 2},
        {"grad_in": [[1, 0] * 8, [0, 1] * 8]},
    ),
    Example(
        scatter_min,
        {"src": [3, 1, 1, 2], "index": [0, 0, 0, 2]},
        {"out": [1, 0, 2], "argmin": [1, -1, 3]},
    ),
    Example(scatter_out_grad, {"grad_out": [4, 5], "count": [2, 0]}, {"grad_in": [2, 5]}),
    Example(scatter_out_grad, {"grad_out": [4, 5], "argmax": [1, -1]}, {"grad_in": [0, 5]}),
    Example(
        scatter_softmax, {"src": [0, 5, math.log(3)], "index": [0, 1, 0]}, {"out": [0.25, 1, 0.75]}
    ),
    Example(
        scatter_softmax_grad,
        {"grad_out": [1, 0, 0], "out": [0.25, 1, 0.75], "index": [0, 1, 0]},
        {"grad_in": [0.1875, 0, -0.1875]},
    ),
    Example(segment_csr, _SEGMENTS, {"out": [4, 0, 5]}),
    Example(segment_csr, {**_SEGMENTS, "reduce": "mean"}, {"out": [2, 0, 5]}),
    Example(segment_csr, {"src": _WIDE_ROWS, "ptr": [0, 2]}, {"out": [[3, 4, 5, 4, 5]]}),
    Example(segment_csr, {**_SEGMENTS, "reduce": "max"}, {"out": [3, 0, 5], "argmax": [1, -1, 2]}),
    Example(segment_csr, {**_SEGMENTS, "reduce": "min"}, {"out": [1, 0, 5], "argmax": [0, -1, 2]}),
    Example(
        segment_csr_grad,
        {"grad_out": [4, 5, 6], **_SEGMENTS, "reduce": "mean"},
        {"grad_src": [2, 2, 6, 0]},
    ),
    Example(
        unique_voxel,
        {"coors": [[2, 0], [0, 5], [2, 0]]},
        {
            "voxel_coors": [[0, 5], [2, 0]],
            "point_to_voxel": [1, 0, 1],
            "count": [1, 2],
            "rank": [0, 0, 1],
        },
    ),
]

from pointserve.core.operator import Example
from pointserve.operators.weighted_gather.declarations import (
    bev_pool,
    bev_pool_grad,
    deformable_aggregation,
    deformable_aggregation_grad,
    multi_scale_deformable_attn,
    multi_scale_deformable_attn_grad,
    three_interpolate,
    three_interpolate_grad,
)

# The map [[1, 2], [3, 4]], sampled at its centre and on its left edge.
_ATTENTION = {
    "value": [[[[1]], [[2]], [[3]], [[4]]]],
    "spatial_shapes": [[2, 2]],
    "level_start_index": [0],
    "sampling_locations": [[[[[[0.5, 0.5]]]], [[[[0, 0.25]]]]]],
    "attention_weights": [[[[[2]]], [[[2]]]]],
}
_AGGREGATION = {
    "feat": [[[1], [2], [3], [4]]],
    "spatial_shapes": [[[2, 2]]],
    "scale_start_index": [[0]],
    "sampling_locations": [[[[[0.5, 0.5]]], [[[0, 0.25]]]]],
    "weights": [[[[[[2]]]], [[[[2]]]]]],
}
_POOLING = {
    "feat": [[4], [8]],
    "ranks_bev": [1, 0, 1],
    "depth": [0.25, 0.75, 1],
    "ranks_feat": [0, 0, 1],
    "num_cells": 2,
}
_SHARED_DEPTH = {**_POOLING, "ranks_bev": [0, 1, 1], "depth": [0.5, 2], "ranks_depth": [0, 0, 1]}
_WITHOUT_DEPTH = {"feat": [[4], [8], [1]], "ranks_bev": [1, -1, 1], "num_cells": 2}
_INTERPOLATION = {"features": [[1], [2], [5]], "indices": [[2, 0]], "weights": [[0.25, 0.75]]}

EXAMPLES = [
    Example(multi_scale_deformable_attn, _ATTENTION, {"out": [[[5], [1]]]}),
    Example(
        multi_scale_deformable_attn_grad,
        {"grad_out": [[[1], [0]]], **_ATTENTION},
        {
            "grad_value": [[[[0.5]], [[0.5]], [[0.5]], [[0.5]]]],
            "grad_sampling_locations": [[[[[[4, 8]]]], [[[[0, 0]]]]]],
            "grad_attention_weights": [[[[[2.5]]], [[[0]]]]],
        },
    ),
    Example(deformable_aggregation, _AGGREGATION, {"out": [[[5], [0]]]}),
    Example(
        deformable_aggregation_grad,
        {"grad_out": [[[1], [1]]], **_AGGREGATION},
        {
            "grad_feat": [[[0.5], [0.5], [0.5], [0.5]]],
            "grad_sampling_locations": [[[[[4, 8]]], [[[0, 0]]]]],
            "grad_weights": [[[[[[2.5]]]], [[[[0]]]]]],
        },
    ),
    Example(bev_pool, _POOLING, {"out": [[3], [9]]}),
    Example(bev_pool, _SHARED_DEPTH, {"out": [[2], [18]]}),
    Example(bev_pool, _WITHOUT_DEPTH, {"out": [[0], [5]]}),
    Example(
        bev_pool_grad,
        {"grad_out": [[1], [10]], **_POOLING},
        {"grad_feat": [[3.25], [10]], "grad_depth": [40, 4, 80]},
    ),
    Example(
        bev_pool_grad,
        {"grad_out": [[1], [10]], **_SHARED_DEPTH},
        {"grad_feat": [[5.5], [20]], "grad_depth": [44, 80]},
    ),
    Example(
        bev_pool_grad, {"grad_out": [[1], [10]], **_WITHOUT_DEPTH}, {"grad_feat": [[10], [0], [10]]}
    ),
    Example(three_interpolate, _INTERPOLATION, {"out": [[2]]}),
    Example(
        three_interpolate_grad,
        {"grad_out": [[4]], **_INTERPOLATION},
        {"grad_features": [[3], [0], [1]], "grad_weights": [[20, 4]]},
    ),
]

"""Turns the arguments of a call on one scan into those of a call on a batch of its copies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.agreement import Array
from benchmarks.workloads.registry import Arguments

BATCH_SIZE = 8


def _repeat_rows(array: Array) -> Array:
    return np.concatenate([array] * BATCH_SIZE)


def _repeat_index(index: Array, size: int) -> Array:
    return np.concatenate([index + sample * size for sample in range(BATCH_SIZE)])


def _create_batch_ids(row_count: int) -> Array:
    return np.arange(BATCH_SIZE, dtype=np.int32).repeat(row_count)


def _repeat_samples(batch_names: dict[str, str], **arguments: Any) -> Arguments:
    """`batch_names` maps each tensor to repeat to the argument that takes its batch ids."""
    for name, batch_name in batch_names.items():
        arguments[batch_name] = _create_batch_ids(len(arguments[name]))
        arguments[name] = _repeat_rows(arguments[name])
    return arguments


def _batch_scatter(src: Array, index: Array, dim_size: int) -> Arguments:
    index = _repeat_index(index, dim_size)
    return dict(src=_repeat_rows(src), index=index, dim_size=BATCH_SIZE * dim_size)


def _batch_dynamic_scatter(feats: Array, coors: Array, **attrs: object) -> Arguments:
    coors = np.column_stack([_create_batch_ids(len(coors)), _repeat_rows(coors[:, -3:])])
    return dict(attrs, feats=_repeat_rows(feats), coors=coors)


def _batch_attention(**arguments: Array) -> Arguments:
    names = "value", "sampling_locations", "attention_weights"
    return arguments | {name: _repeat_rows(arguments[name]) for name in names}


def _batch_bev_pool(
    feat: Array,
    ranks_bev: Array,
    depth: Array,
    ranks_depth: Array,
    ranks_feat: Array,
    num_cells: int,
) -> Arguments:
    return dict(
        feat=_repeat_rows(feat),
        ranks_bev=_repeat_index(ranks_bev, num_cells),
        depth=_repeat_rows(depth),
        ranks_depth=_repeat_index(ranks_depth, len(depth)),
        ranks_feat=_repeat_index(ranks_feat, len(feat)),
        num_cells=BATCH_SIZE * num_cells,
    )


# By workload name. Each function takes the workload's arguments by name.
BATCH_FUNCTIONS: dict[str, Callable[..., Arguments]] = {
    **dict.fromkeys(("scatter_add", "scatter_mean", "scatter_max"), _batch_scatter),
    **dict.fromkeys(
        ("dynamic_voxelize", "hard_voxelize", "furthest_point_sampling"),
        partial(_repeat_samples, {"points": "batch"}),
    ),
    **dict.fromkeys(
        ("radius", "ball_query", "knn"), partial(_repeat_samples, {"x": "batch_x", "y": "batch_y"})
    ),
    "points_in_boxes": partial(_repeat_samples, {"points": "batch_points", "boxes": "batch_boxes"}),
    "dynamic_scatter": _batch_dynamic_scatter,
    "multi_scale_deformable_attn": _batch_attention,
    "bev_pool": _batch_bev_pool,
}

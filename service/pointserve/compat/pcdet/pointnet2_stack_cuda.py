"""The extension functions for `pointnet2_stack_utils` and `voxel_query_utils`.

The leading size arguments repeat the tensors' shapes. A `*_grad_wrapper` adds to `grad_features`.
"""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.pcdet import pointnet2_stack_utils as stack_utils
from pointserve.compat.pcdet.pointnet2_batch_cuda import farthest_point_sampling_wrapper
from pointserve.compat.pcdet.vector_pool import (
    query_stacked_local_neighbor_idxs_wrapper_stack,
    query_three_nn_by_stacked_local_idxs_wrapper_stack,
    vector_pool_grad_wrapper,
    vector_pool_wrapper,
)
from pointserve.compat.pcdet.voxel_query_utils import voxel_query

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
    "voxel_query_wrapper",
]


def stack_farthest_point_sampling_wrapper(
    points: Tensor, scratch: Tensor, point_counts: Tensor, rows: Tensor, pick_counts: Tensor, /
) -> int:
    """Fill `rows` with the global rows of each sample's picks."""
    rows.copy_(stack_utils.stack_farthest_point_sample(points, point_counts, pick_counts))
    return 1


def ball_query_wrapper(
    batch_size: int,
    query_count: int,
    radius: float,
    slot_count: int,
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    point_counts: Tensor,
    indices: Tensor,
    /,
) -> int:
    """Fill `indices` [M, slot_count] with local indices. An empty ball is -1, and then zeros."""
    table, is_empty = stack_utils.ball_query(
        radius, slot_count, points, point_counts, queries, query_counts
    )
    indices.copy_(table)[:, 0].masked_fill_(is_empty, -1)
    return 1


def voxel_query_wrapper(
    query_count: int,
    z_size: int,
    y_size: int,
    x_size: int,
    slot_count: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    queries: Tensor,
    points: Tensor,
    query_sites: Tensor,
    row_grid: Tensor,
    rows: Tensor,
    /,
) -> int:
    """Fill `rows` [M, slot_count] with global rows. An empty query is -1, and then zeros."""
    table, is_empty = voxel_query(
        (z_range, y_range, x_range), radius, slot_count, points, queries, query_sites, row_grid
    )
    rows.copy_(table)[:, 0].masked_fill_(is_empty, -1)
    return 1


def three_nn_wrapper(
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    point_counts: Tensor,
    squared_distances: Tensor,
    rows: Tensor,
    /,
) -> None:
    """Fill `squared_distances` and the global `rows` [M, 3] for the nearest points."""
    nearest = stack_utils.find_three_nearest(queries, query_counts, points, point_counts)
    squared_distances.copy_(nearest[0])
    rows.copy_(nearest[1])


@torch.no_grad()
def group_points_wrapper(
    batch_size: int,
    query_count: int,
    channel_count: int,
    slot_count: int,
    features: Tensor,
    point_counts: Tensor,
    indices: Tensor,
    query_counts: Tensor,
    out: Tensor,
    /,
) -> int:
    """Fill `out` [M, C, slot_count] with the features of the local `indices`."""
    out.copy_(stack_utils.grouping_operation(features, point_counts, indices, query_counts))
    return 1


@torch.no_grad()
def group_points_grad_wrapper(
    batch_size: int,
    query_count: int,
    channel_count: int,
    point_count: int,
    slot_count: int,
    grad_out: Tensor,
    indices: Tensor,
    query_counts: Tensor,
    point_counts: Tensor,
    grad_features: Tensor,
    /,
) -> int:
    """Add the gradient of `group_points_wrapper` to `grad_features` [N, C]."""
    rows = stack_utils.to_global_rows(indices, point_counts, query_counts).flatten()
    grad_features += pt.scatter_add(grad_out.mT.flatten(0, 1), rows, dim_size=point_count).out
    return 1


@torch.no_grad()
def three_interpolate_wrapper(
    features: Tensor, rows: Tensor, weights: Tensor, out: Tensor, /
) -> None:
    """Fill `out` [M, C] with the weighted sums of the global `rows` [M, 3]."""
    out.copy_(stack_utils.three_interpolate(features, rows, weights))


@torch.no_grad()
def three_interpolate_grad_wrapper(
    grad_out: Tensor, rows: Tensor, weights: Tensor, grad_features: Tensor, /
) -> None:
    """Add the gradient of `three_interpolate_wrapper` to `grad_features` [N, C]."""
    # The requested output depends only on the shape of the second argument.
    grad_features += pt.three_interpolate_grad(
        grad_out, grad_features, rows, weights, outputs=["grad_features"]
    ).grad_features

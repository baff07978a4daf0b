"""The extension functions for `pointnet2_batch_utils`.

The leading size arguments repeat the tensors' shapes. A `*_grad_wrapper` adds to `grad_features`.
"""

import torch
from torch import Tensor

from pointserve.compat import padded_batches

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]


def farthest_point_sampling_wrapper(
    batch_size: int,
    point_count: int,
    pick_count: int,
    points: Tensor,
    scratch: Tensor,
    indices: Tensor,
    /,
) -> int:
    """Fill `indices` [B, pick_count] with the picks."""
    indices.copy_(padded_batches.sample_furthest_points(points, pick_count))
    return 1


def ball_query_wrapper(
    batch_size: int,
    point_count: int,
    query_count: int,
    radius: float,
    slot_count: int,
    queries: Tensor,
    points: Tensor,
    indices: Tensor,
    /,
) -> int:
    """Fill `indices` [B, M, slot_count] with the first points within `radius`."""
    indices.copy_(padded_batches.query_ball(points, queries, radius, slot_count))
    return 1


@torch.no_grad()
def three_nn_wrapper(
    batch_size: int,
    query_count: int,
    point_count: int,
    queries: Tensor,
    points: Tensor,
    squared_distances: Tensor,
    indices: Tensor,
    /,
) -> None:
    """Fill `squared_distances` and `indices` [B, M, 3] for the nearest points."""
    nearest = padded_batches.find_nearest_neighbors(points, queries, 3)
    squared_distances.copy_(nearest[0])
    indices.copy_(nearest[1])


@torch.no_grad()
def gather_points_wrapper(
    batch_size: int,
    channel_count: int,
    point_count: int,
    query_count: int,
    features: Tensor,
    indices: Tensor,
    out: Tensor,
    /,
) -> int:
    """Fill `out` [B, C, M] with the features of the points `indices` [B, M]."""
    padded_batches.gather_features(features, indices, out)
    return 1


@torch.no_grad()
def gather_points_grad_wrapper(
    batch_size: int,
    channel_count: int,
    point_count: int,
    query_count: int,
    grad_out: Tensor,
    indices: Tensor,
    grad_features: Tensor,
    /,
) -> int:
    """Add the gradient of `gather_points_wrapper` to `grad_features` [B, C, N]."""
    grad_features += padded_batches.compute_gather_gradient(grad_out, indices, point_count)
    return 1


@torch.no_grad()
def group_points_wrapper(
    batch_size: int,
    channel_count: int,
    point_count: int,
    query_count: int,
    slot_count: int,
    features: Tensor,
    indices: Tensor,
    out: Tensor,
    /,
) -> int:
    """Fill `out` [B, C, M, slot_count] with the features of the points `indices`."""
    padded_batches.gather_features(features, indices, out)
    return 1


@torch.no_grad()
def group_points_grad_wrapper(
    batch_size: int,
    channel_count: int,
    point_count: int,
    query_count: int,
    slot_count: int,
    grad_out: Tensor,
    indices: Tensor,
    grad_features: Tensor,
    /,
) -> int:
    """Add the gradient of `group_points_wrapper` to `grad_features` [B, C, N]."""
    grad_features += padded_batches.compute_gather_gradient(grad_out, indices, point_count)
    return 1


@torch.no_grad()
def three_interpolate_wrapper(
    batch_size: int,
    channel_count: int,
    point_count: int,
    query_count: int,
    features: Tensor,
    indices: Tensor,
    weights: Tensor,
    out: Tensor,
    /,
) -> None:
    """Fill `out` [B, C, M] with the weighted sums of the points `indices` [B, M, 3]."""
    out.copy_(padded_batches.interpolate_features(features, indices, weights))


@torch.no_grad()
def three_interpolate_grad_wrapper(
    batch_size: int,
    channel_count: int,
    query_count: int,
    point_count: int,
    grad_out: Tensor,
    indices: Tensor,
    weights: Tensor,
    grad_features: Tensor,
    /,
) -> None:
    """Add the gradient of `three_interpolate_wrapper` to `grad_features` [B, C, N]."""
    grad_features += padded_batches.compute_interpolation_gradient(
        grad_out, indices, weights, point_count
    )

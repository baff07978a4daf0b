"""Gathering, grouping and interpolation of point features. Each backward adds to its output."""

# ruff: noqa: N803, E741

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.padded_batches import (
    compute_gather_gradient,
    compute_interpolation_gradient,
    compute_offsets,
    gather_features,
    interpolate_features,
)
from pointserve.compat.stacked_batches import compute_stacked_offsets, gather_rows

KNOWN_DIFFERENCES = {
    "gather_points, grouping_operation, three_interpolate": (
        "An index outside its sample raises an error, or gives zeros in a stacked batch. "
        "mmcv reads other memory."
    ),
}


def gather_points_forward(
    points_tensor: Tensor,
    idx_tensor: Tensor,
    out_tensor: Tensor,
    b: int,
    c: int,
    n: int,
    npoints: int,
) -> None:
    gather_features(points_tensor, idx_tensor, out_tensor)


def gather_points_backward(
    grad_out_tensor: Tensor,
    idx_tensor: Tensor,
    grad_points_tensor: Tensor,
    b: int,
    c: int,
    n: int,
    npoints: int,
) -> None:
    grad_points_tensor.add_(compute_gather_gradient(grad_out_tensor, idx_tensor, n))


def group_points_forward(
    points_tensor: Tensor,
    idx_tensor: Tensor,
    out_tensor: Tensor,
    b: int,
    c: int,
    n: int,
    npoints: int,
    nsample: int,
) -> None:
    gather_features(points_tensor, idx_tensor, out_tensor)


def group_points_backward(
    grad_out_tensor: Tensor,
    idx_tensor: Tensor,
    grad_points_tensor: Tensor,
    b: int,
    c: int,
    n: int,
    npoints: int,
    nsample: int,
) -> None:
    grad_points_tensor.add_(compute_gather_gradient(grad_out_tensor, idx_tensor, n))


def _find_stacked_rows(indices: Tensor, query_counts: Tensor, point_counts: Tensor) -> Tensor:
    """Return the flattened global rows of `indices` [M,k], with -1 outside a sample."""
    samples = torch.repeat_interleave(query_counts, output_size=len(indices))[:, None]
    rows = indices + compute_stacked_offsets(point_counts)[samples]
    return rows.where((indices >= 0) & (indices < point_counts[samples]), -1).flatten()


def stack_group_points_forward(
    features_tensor: Tensor,
    features_batch_cnt_tensor: Tensor,
    idx_tensor: Tensor,
    idx_batch_cnt_tensor: Tensor,
    out_tensor: Tensor,
    b: int,
    c: int,
    m: int,
    nsample: int,
) -> None:
    rows = _find_stacked_rows(idx_tensor, idx_batch_cnt_tensor, features_batch_cnt_tensor)
    out_tensor.copy_(gather_rows(features_tensor, rows).view(m, nsample, c).mT)


def stack_group_points_backward(
    grad_out_tensor: Tensor,
    idx_tensor: Tensor,
    idx_batch_cnt_tensor: Tensor,
    features_batch_cnt_tensor: Tensor,
    grad_features_tensor: Tensor,
    b: int,
    c: int,
    m: int,
    n: int,
    nsample: int,
) -> None:
    rows = _find_stacked_rows(idx_tensor, idx_batch_cnt_tensor, features_batch_cnt_tensor)
    grad_rows = grad_out_tensor.mT.flatten(0, 1)
    grad_features_tensor.add_(pt.scatter_add(grad_rows, rows, dim_size=n).out)


def three_interpolate_forward(
    points_tensor: Tensor,
    idx_tensor: Tensor,
    weight_tensor: Tensor,
    out_tensor: Tensor,
    b: int,
    c: int,
    m: int,
    n: int,
) -> None:
    out_tensor.copy_(interpolate_features(points_tensor, idx_tensor, weight_tensor))


def three_interpolate_backward(
    grad_out_tensor: Tensor,
    idx_tensor: Tensor,
    weight_tensor: Tensor,
    grad_points_tensor: Tensor,
    b: int,
    c: int,
    n: int,
    m: int,
) -> None:
    gradient = compute_interpolation_gradient(grad_out_tensor, idx_tensor, weight_tensor, m)
    grad_points_tensor.add_(gradient)


def _find_score_rows(points: Tensor, knn_idx: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows [B*N1*K, M] of `points.flatten(0, 2)` for each neighbor and its center.

    The center is a query's first neighbor. Both are -1 for a neighbor outside its sample.
    """
    _, point_count, matrix_count, _ = points.shape
    is_valid = ((knn_idx >= 0) & (knn_idx < point_count))[..., None]
    first_rows = (knn_idx + compute_offsets(points)[:-1, None, None]) * matrix_count
    rows = (first_rows[..., None] + torch.arange(matrix_count, device=points.device)).where(
        is_valid, -1
    )
    return rows.flatten(0, 2), rows[:, :, :1].where(is_valid, -1).flatten(0, 2)


def assign_score_withk_forward(
    points: Tensor,
    centers: Tensor,
    scores: Tensor,
    knn_idx: Tensor,
    output: Tensor,
    B: int,
    N0: int,
    N1: int,
    M: int,
    K: int,
    O: int,
    aggregate: int,
) -> None:
    """Add the weighted differences to `output` [B,O,N1,K]. mmcv sums for every `aggregate`."""
    neighbor_rows, center_rows = _find_score_rows(points, knn_idx)
    for features, rows, sign in (points, neighbor_rows, 1), (centers, center_rows, -1):
        sums = pt.three_interpolate(features.flatten(0, 2), rows, scores.flatten(0, 2)).out
        output.add_(sums.view(B, N1, K, O).movedim(3, 1), alpha=sign)


def assign_score_withk_backward(
    grad_out: Tensor,
    points: Tensor,
    centers: Tensor,
    scores: Tensor,
    knn_idx: Tensor,
    grad_points: Tensor,
    grad_centers: Tensor,
    grad_scores: Tensor,
    B: int,
    N0: int,
    N1: int,
    M: int,
    K: int,
    O: int,
    aggregate: int,
) -> None:
    neighbor_rows, center_rows = _find_score_rows(points, knn_idx)
    grad_sums = grad_out.movedim(1, 3).flatten(0, 2)
    for features, grad_features, rows, sign in (
        (points, grad_points, neighbor_rows, 1),
        (centers, grad_centers, center_rows, -1),
    ):
        gradients = pt.three_interpolate_grad(
            grad_sums, features.flatten(0, 2), rows, scores.flatten(0, 2)
        )
        grad_features.add_(gradients.grad_features.view_as(features), alpha=sign)
        grad_scores.add_(gradients.grad_weights.view_as(scores), alpha=sign)

"""Neighbor searches and furthest point sampling."""

from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.padded_batches import (
    find_nearest_neighbors,
    query_ball,
    sample_furthest_points,
    to_global_rows,
)
from pointserve.compat.stacked_batches import compute_stacked_offsets

# mmcv's `knn` starts every squared distance at this value.
_KNN_PADDING = 1e10


def ball_query_forward(
    new_xyz_tensor: Tensor,
    xyz_tensor: Tensor,
    idx_tensor: Tensor,
    b: int,
    n: int,
    m: int,
    min_radius: float,
    max_radius: float,
    nsample: int,
) -> None:
    idx_tensor.copy_(query_ball(xyz_tensor, new_xyz_tensor, max_radius, nsample, min_radius))


def stack_ball_query_forward(
    new_xyz_tensor: Tensor,
    new_xyz_batch_cnt: Tensor,
    xyz_tensor: Tensor,
    xyz_batch_cnt: Tensor,
    idx_tensor: Tensor,
    max_radius: float,
    nsample: int,
) -> None:
    """Fill `idx_tensor` [M, nsample] with local indices. An empty ball is -1 and then zeros."""
    offsets, query_offsets = map(compute_stacked_offsets, (xyz_batch_cnt, new_xyz_batch_cnt))
    rows = pt.ball_query(
        xyz_tensor, new_xyz_tensor, offsets, query_offsets, r=max_radius, k=nsample
    ).indices
    starts = offsets[:-1].repeat_interleave(new_xyz_batch_cnt, output_size=len(rows))
    idx_tensor.copy_((rows - starts[:, None]).clamp_(min=0))
    idx_tensor[:, 0].masked_fill_(rows[:, 0] < 0, -1)


def knn_forward(
    xyz_tensor: Tensor,
    new_xyz_tensor: Tensor,
    idx_tensor: Tensor,
    dist2_tensor: Tensor,
    b: int,
    n: int,
    m: int,
    nsample: int,
) -> None:
    dist2, indices = find_nearest_neighbors(xyz_tensor, new_xyz_tensor, nsample)
    idx_tensor.copy_(indices)
    dist2_tensor.copy_(dist2).clamp_(max=_KNN_PADDING)


def three_nn_forward(
    unknown_tensor: Tensor,
    known_tensor: Tensor,
    dist2_tensor: Tensor,
    idx_tensor: Tensor,
    b: int,
    n: int,
    m: int,
) -> None:
    dist2, indices = find_nearest_neighbors(known_tensor, unknown_tensor, 3)
    dist2_tensor.copy_(dist2)
    idx_tensor.copy_(indices)


def furthest_point_sampling_forward(
    points_tensor: Tensor, temp_tensor: Tensor, idx_tensor: Tensor, b: int, n: int, m: int
) -> None:
    idx_tensor.copy_(sample_furthest_points(points_tensor, m))


def furthest_point_sampling_with_dist_forward(
    points_tensor: Tensor, temp_tensor: Tensor, idx_tensor: Tensor, b: int, n: int, m: int
) -> None:
    idx_tensor.copy_(sample_furthest_points(points_tensor, m, precomputed=True))


def chamfer_distance_forward(
    xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor
) -> None:
    if xyz1.shape[2] != 2:
        raise ValueError(f"xyz1 has shape {list(xyz1.shape)}; expected [B,N,2]")
    for queries, points, distances, indices in (xyz1, xyz2, dist1, idx1), (xyz2, xyz1, dist2, idx2):
        nearest_dist2, nearest_indices = find_nearest_neighbors(points, queries, 1)
        distances.copy_(nearest_dist2[..., 0])
        indices.copy_(nearest_indices[..., 0])


def chamfer_distance_backward(
    xyz1: Tensor,
    xyz2: Tensor,
    idx1: Tensor,
    idx2: Tensor,
    graddist1: Tensor,
    graddist2: Tensor,
    gradxyz1: Tensor,
    gradxyz2: Tensor,
) -> None:
    for queries, points, indices, grad_out, grad_queries, grad_points in (
        (xyz1, xyz2, idx1, graddist1, gradxyz1, gradxyz2),
        (xyz2, xyz1, idx2, graddist2, gradxyz2, gradxyz1),
    ):
        rows = to_global_rows(indices, points.shape[1]).view(-1, 1)
        gradients = pt.knn_grad(
            grad_out.reshape(-1, 1), points.flatten(0, 1), queries.flatten(0, 1), rows
        )
        grad_points.add_(gradients.grad_x.view_as(points))
        grad_queries.add_(gradients.grad_y.view_as(queries))

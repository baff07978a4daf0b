"""Neighbor search, sampling and grouping. Indices are int32."""

from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.mmcv.knn import knn
from pointserve.compat.padded_batches import (
    find_nearest_neighbors,
    gather_features,
    interpolate_features,
    sample_furthest_points,
)

__all__ = [
    "furthest_point_sample_with_dist",
    "furthest_point_sampling",
    "group_points",
    "knn",
    "npu_furthest_point_sampling",
    "npu_group_points",
    "radius",
    "three_interpolate",
    "three_nn",
]

KNOWN_DIFFERENCES = {
    "knn, three_nn": "Equally distant points are in ascending order; the NPU's is unspecified.",
}


def radius(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, r: float, max_num_neighbors: int
) -> Tensor:
    """Return the pairs closer than `r` as [2,E]: row 0 indexes `y`, and row 1 indexes `x`."""
    return pt.radius(x, y, ptr_x, ptr_y, r=float(r), max_num_neighbors=max_num_neighbors).edges


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distances and indices [B,M,3] of the points of `source` nearest to `target`."""
    squared_distances, indices = find_nearest_neighbors(source.detach(), target.detach(), 3)
    return squared_distances.sqrt(), indices


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """Return [B,C,M]. As in the original, only `features` [B,C,N] gets a gradient."""
    return interpolate_features(features, indices, weight.detach().type_as(features)).contiguous()


def furthest_point_sampling(point_xyz: Tensor, num_points: int) -> Tensor:
    """Return the indices [B, num_points] into `point_xyz` [B,N,3], starting at 0."""
    return sample_furthest_points(point_xyz, num_points)


def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """Return `furthest_point_sampling` for the distance matrices `points_dist` [B,N,N]."""
    return sample_furthest_points(points_dist, num_points, precomputed=True)


group_points = npu_group_points = gather_features
npu_furthest_point_sampling = furthest_point_sampling

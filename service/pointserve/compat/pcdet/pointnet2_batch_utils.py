"""PointNet++ on equal-sized samples: points [B, N, 3], features [B, C, N], and local indices."""

from torch import Tensor

from pointserve.compat import padded_batches

__all__ = [
    "ball_query",
    "farthest_point_sample",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]

KNOWN_DIFFERENCES = {
    "farthest point sampling": (
        "A tie selects the lowest row; the original's choice depends on the CUDA block size. The "
        "extension functions neither read nor write their scratch tensor of distances."
    ),
}

gather_operation = grouping_operation = padded_batches.gather_features


def farthest_point_sample(points: Tensor, pick_count: int, /) -> Tensor:
    """Return the picks [B, pick_count]. The first pick, and any surplus pick, is row 0."""
    return padded_batches.sample_furthest_points(points, pick_count)


furthest_point_sample = farthest_point_sample


def ball_query(radius: float, slot_count: int, points: Tensor, queries: Tensor, /) -> Tensor:
    """Return the first points [B, M, slot_count] within `radius`. An empty ball is all 0."""
    return padded_batches.query_ball(points, queries, radius, slot_count)


def three_nn(queries: Tensor, points: Tensor, /) -> tuple[Tensor, Tensor]:
    """Return the distances and indices [B, M, 3] of the nearest points, padded with inf and 0."""
    squared_distances, indices = padded_batches.find_nearest_neighbors(points, queries, 3)
    return squared_distances.detach().sqrt(), indices


def three_interpolate(features: Tensor, indices: Tensor, weights: Tensor, /) -> Tensor:
    """Return the weighted sums [B, C, M] of the points `indices`. `weights` gets no gradient."""
    return padded_batches.interpolate_features(features, indices, weights.detach()).contiguous()

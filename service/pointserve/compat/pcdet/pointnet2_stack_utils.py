"""PointNet++ on stacked samples: points [N, 3], features [N, C], and each sample's row count."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.pcdet.pointnet2_batch_utils import (
    farthest_point_sample,
    furthest_point_sample,
)
from pointserve.compat.stacked_batches import compute_stacked_offsets, gather_rows

__all__ = [
    "ball_query",
    "farthest_point_sample",
    "furthest_point_sample",
    "grouping_operation",
    "stack_farthest_point_sample",
    "three_interpolate",
    "three_nn",
]

KNOWN_DIFFERENCES = {
    "stacked ball_query": (
        "It keeps the lowest rows, so PV-RCNN's features depend on the row order of strided "
        "convolutions. That order is ascending here, and unspecified in spconv."
    ),
    "stacked grouping_operation": (
        "A sample without points gives zeros. The original reads the next sample's first row."
    ),
}


def stack_farthest_point_sample(
    points: Tensor, point_counts: Tensor, pick_counts: Tensor | list[int] | int, /
) -> Tensor:
    """Return the global rows of each sample's picks, concatenated."""
    return pt.furthest_point_sampling(
        points.detach(),
        compute_stacked_offsets(point_counts),
        counts=torch.as_tensor(pick_counts, device=points.device).expand(len(point_counts)),
        allow_repeats=True,
    ).indices


def ball_query(
    radius: float,
    slot_count: int,
    points: Tensor,
    point_counts: Tensor,
    queries: Tensor,
    query_counts: Tensor,
    /,
) -> tuple[Tensor, Tensor]:
    """Return the local indices [M, slot_count] within `radius`, and the mask of empty balls.

    An empty ball is all 0.
    """
    offsets = compute_stacked_offsets(point_counts), compute_stacked_offsets(query_counts)
    hits = pt.ball_query(points.detach(), queries.detach(), *offsets, r=radius, k=slot_count)
    starts = offsets[0].int()[_list_query_samples(query_counts, len(queries))]
    return hits.indices.sub_(starts).clamp_(min=0), hits.count == 0


def grouping_operation(
    features: Tensor, point_counts: Tensor, indices: Tensor, query_counts: Tensor, /
) -> Tensor:
    """Return the features [M, C, k] of the local `indices` [M, k]."""
    rows = to_global_rows(indices, point_counts, query_counts)
    return gather_rows(features, rows).mT.contiguous()


def three_nn(
    queries: Tensor, query_counts: Tensor, points: Tensor, point_counts: Tensor, /
) -> tuple[Tensor, Tensor]:
    """Return the distances and global rows [M, 3] of the nearest points.

    They are padded with infinity and the sample's first row.
    """
    squared_distances, rows = find_three_nearest(queries, query_counts, points, point_counts)
    return squared_distances.sqrt(), rows


def find_three_nearest(
    queries: Tensor, query_counts: Tensor, points: Tensor, point_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs of `three_nn`, with the distances squared."""
    offsets = compute_stacked_offsets(point_counts), compute_stacked_offsets(query_counts)
    nearest = pt.knn(points.detach(), queries.detach(), *offsets, k=3)
    starts = offsets[0].int()[_list_query_samples(query_counts, len(queries))]
    return nearest.dist2, nearest.indices.maximum(starts)


def three_interpolate(features: Tensor, rows: Tensor, weights: Tensor, /) -> Tensor:
    """Return the weighted sums [M, C] of the global `rows` [M, 3]. `weights` gets no gradient."""
    return pt.three_interpolate(features, rows, weights.detach()).out


def to_global_rows(indices: Tensor, point_counts: Tensor, query_counts: Tensor) -> Tensor:
    """Return the local `indices` [M, k] as global rows, with -1 in a sample without points."""
    samples = _list_query_samples(query_counts, len(indices))
    starts = compute_stacked_offsets(point_counts).int()[samples]
    return (indices + starts).masked_fill_(point_counts[samples] == 0, -1)


def _list_query_samples(query_counts: Tensor, query_count: int) -> Tensor:
    """Return each query's sample index, as [M, 1]."""
    return torch.repeat_interleave(query_counts, output_size=query_count)[:, None]

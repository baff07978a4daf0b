"""PointNet++ operators on batches of equal samples, as mmcv, OpenPCDet and mx_driving have them.

Points are [B,N,3], features are [B,C,N], and indices are int32 and local to their sample.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

import pointserve.torch as pt


def compute_offsets(batch: Tensor) -> Tensor:
    """Return the `ptr` [B+1] of `batch.flatten(0, 1)`."""
    return torch.arange(len(batch) + 1, dtype=torch.int32, device=batch.device) * batch.shape[1]


def to_local_indices(rows: Tensor, source: Tensor, shape: Sequence[int], padding: int) -> Tensor:
    """Convert `rows` of `source.flatten(0, 1)` in place to local indices of `shape` [B,...].

    A row of -1 becomes `padding`, which is 0 or -1.
    """
    indices = rows.view(shape)
    return indices.sub_(_compute_sample_starts(indices, source.shape[1])).clamp_(min=padding)


def to_global_rows(indices: Tensor, row_count: int) -> Tensor:
    """Convert `indices` [B,...] in samples of `row_count` rows to rows of the flattened batch."""
    for bound in map(int, torch.aminmax(indices) if indices.numel() else ()):
        if not 0 <= bound < row_count:
            raise IndexError(f"indices has {bound}; expected 0 to {row_count - 1}")
    return indices + _compute_sample_starts(indices, row_count)


def query_ball(points: Tensor, queries: Tensor, r: float, k: int, min_radius: float = 0) -> Tensor:
    """Return the first `k` neighbors of each query, [B,M,k]. An empty ball is all 0."""
    rows = pt.ball_query(*flatten_batches(points, queries), r=r, k=k, min_radius=min_radius).indices
    return to_local_indices(rows, points, (*queries.shape[:2], k), 0)


def find_nearest_neighbors(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the squared distances and the indices, both [B,M,k], padded with infinity and 0."""
    neighbors = pt.knn(*flatten_batches(points, queries), k=k)
    shape = *queries.shape[:2], k
    return neighbors.dist2.view(shape), to_local_indices(neighbors.indices, points, shape, 0)


def sample_furthest_points(points: Tensor, num_points: int, precomputed: bool = False) -> Tensor:
    """Return [B, num_points], which starts at row 0 and repeats it once every point is picked."""
    rows = pt.furthest_point_sampling(
        points.detach().flatten(0, 1),
        compute_offsets(points),
        num_points=num_points,
        allow_repeats=True,
        precomputed=precomputed,
    ).indices
    return to_local_indices(rows, points, (len(points), num_points), 0)


def find_containing_boxes(points: Tensor, boxes: Tensor, margin: float = 0) -> Tensor:
    """Return [B,N], the first of `boxes` [B,T,7] that contains each point, or -1."""
    rows = pt.points_in_boxes(*flatten_batches(points, boxes), margin=margin).box_index
    return to_local_indices(rows, boxes, points.shape[:2], -1)


def pool_box_points(
    points: Tensor, boxes: Tensor, features: Tensor, pooled: Tensor, margin: float = 0
) -> Tensor:
    """Fill `pooled` [B,T,k,3+C] from each box's points, and return the mask of empty boxes.

    `features` is [B,N,C]. A box with fewer than k points repeats them, and an empty one gets zeros.
    """
    samples = pt.roipoint_pool3d(
        *flatten_batches(points, boxes), num_sampled_points=pooled.shape[2], margin=margin
    )
    # The index -1 selects an added row of zeros.
    table = pad(torch.cat([points, features], 2).flatten(0, 1).to(pooled.dtype), (0, 0, 1, 0))
    rows = samples.indices.flatten() + 1
    torch.index_select(table.detach(), 0, rows, out=pooled.view(len(rows), table.shape[1]))
    return (samples.count == 0).view(boxes.shape[:2])


def gather_features(features: Tensor, indices: Tensor, out: Tensor | None = None) -> Tensor:
    """Return [B,C,...], the columns `indices` [B,...] of `features`, in `out` if it is given."""
    index = indices.flatten(1).long().unsqueeze(1).expand(-1, features.shape[1], -1)
    columns = torch.gather(features, 2, index, out=None if out is None else out.view(index.shape))
    return torch.unflatten(columns, 2, indices.shape[1:])


def compute_gather_gradient(grad_out: Tensor, indices: Tensor, point_count: int) -> Tensor:
    """Return the gradient [B,C,point_count] of `gather_features`."""
    index = indices.flatten(1).unsqueeze(1)
    return pt.scatter_add(grad_out.flatten(2), index, dim=2, dim_size=point_count).out


def interpolate_features(features: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return [B,C,M], the columns `indices` [B,M,k] of `features` summed with `weights`."""
    rows = to_global_rows(indices, features.shape[2]).flatten(0, 1)
    out = pt.three_interpolate(features.mT.flatten(0, 1), rows, weights.flatten(0, 1)).out
    return torch.unflatten(out, 0, indices.shape[:2]).mT


def compute_interpolation_gradient(
    grad_out: Tensor, indices: Tensor, weights: Tensor, point_count: int
) -> Tensor:
    """Return the gradient [B,C,point_count] of `interpolate_features`."""
    batch_size, channel_count, _ = grad_out.shape
    gradients = pt.three_interpolate_grad(
        grad_out.mT.flatten(0, 1),
        # The values of the features affect only the weights' gradient.
        grad_out.new_zeros(batch_size * point_count, channel_count),
        to_global_rows(indices, point_count).flatten(0, 1),
        weights.flatten(0, 1),
    )
    return torch.unflatten(gradients.grad_features, 0, (batch_size, point_count)).mT


def flatten_batches(points: Tensor, queries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return both batches as rows, and then the `ptr` of each."""
    offsets = compute_offsets(points), compute_offsets(queries)
    return points.flatten(0, 1), queries.flatten(0, 1), *offsets


def _compute_sample_starts(indices: Tensor, row_count: int) -> Tensor:
    """Return each sample's first row, in a shape that broadcasts against `indices` [B,...]."""
    starts = torch.arange(len(indices), dtype=indices.dtype, device=indices.device) * row_count
    return starts.view(len(indices), *[1] * (indices.ndim - 1))

"""The extension functions of PV-RCNN++'s vector pooling, on stacked samples.

A query's neighborhood is a ball if `neighbor_type` is 1, and otherwise a cube; both include their
boundary. A positive `max_count` keeps the lowest rows. A function whose index buffer is too small
reports the required size, and its caller calls it again.
"""

import math

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.stacked_batches import compute_stacked_offsets, look_up_rows

# The size of the original's per-query buffer.
_MAX_LOCAL_NEIGHBOR_COUNT = 1000
# `radius` excludes its boundary, so candidates come from a slightly larger ball.
_RADIUS_MARGIN = 1.001


@torch.no_grad()
def query_stacked_local_neighbor_idxs_wrapper_stack(
    points: Tensor,
    point_counts: Tensor,
    queries: Tensor,
    query_counts: Tensor,
    neighbor_rows: Tensor,
    ranges: Tensor,
    total_count: Tensor,
    mean_capacity: int,
    radius: float,
    max_count: int,
    neighbor_type: int,
    /,
) -> int:
    """Concatenate the queries' neighbors in `neighbor_rows`. `ranges` [M, 2] is (start, count)."""
    edges, _ = _find_neighbors(points, point_counts, queries, query_counts, radius, neighbor_type)
    if not 0 < max_count < _MAX_LOCAL_NEIGHBOR_COUNT:
        max_count = _MAX_LOCAL_NEIGHBOR_COUNT
    query_rows, point_rows = edges[:, _compute_ranks(edges[0]) < max_count]
    counts = query_rows.bincount(minlength=len(queries))
    ranges.copy_(torch.stack([compute_stacked_offsets(counts)[:-1], counts], 1))
    total_count += len(point_rows)
    neighbor_rows[: len(point_rows)] = point_rows[: len(neighbor_rows)]
    return 0


@torch.no_grad()
def query_three_nn_by_stacked_local_idxs_wrapper_stack(
    points: Tensor,
    queries: Tensor,
    cell_centers: Tensor,
    rows: Tensor,
    squared_distances: Tensor,
    neighbor_rows: Tensor,
    ranges: Tensor,
    query_count: int,
    cell_count: int,
    /,
) -> int:
    """Fill `rows` and `squared_distances` [M, cells, 3] from the neighbors of each cell's query.

    Missing entries repeat the nearest one, which is -1 and infinity if there is no neighbor.
    """
    nearest = pt.knn(
        points.index_select(0, neighbor_rows),
        cell_centers.flatten(0, 1),
        compute_stacked_offsets(ranges[:, 1]),
        torch.arange(query_count + 1, device=points.device) * cell_count,
        k=3,
    )
    is_found = nearest.indices >= 0
    slots = nearest.indices.where(is_found, nearest.indices[:, :1])
    rows.copy_(look_up_rows(neighbor_rows, slots, -1).view_as(rows))
    squared_distances.copy_(nearest.dist2.where(is_found, nearest.dist2[:, :1]).view_as(rows))
    return 0


@torch.no_grad()
def vector_pool_wrapper(
    points: Tensor,
    point_counts: Tensor,
    features: Tensor,
    queries: Tensor,
    query_counts: Tensor,
    feature_sums: Tensor,
    offset_sums: Tensor,
    cell_sizes: Tensor,
    members: Tensor,
    x_count: int,
    y_count: int,
    z_count: int,
    radius: float,
    use_xyz: int,
    capacity: int,
    max_count: int,
    neighbor_type: int,
    pooling_type: int,
    /,
) -> int:
    """Sum the points in each cell of each query's grid, or take the first if `pooling_type` is 1.

    A row of `members` is (point, query, cell). Returns the number of members.
    """
    if pooling_type not in (0, 1):
        raise ValueError(f"pooling_type is {pooling_type!r}; expected 0 (mean) or 1 (first point)")
    edges, offsets = _find_neighbors(
        points, point_counts, queries, query_counts, radius, neighbor_type
    )
    cell_count = x_count * y_count * z_count
    cell_extents = offsets.new_tensor(2 * radius) / offsets.new_tensor([x_count, y_count, z_count])
    x, y, z = ((offsets + radius) / cell_extents).floor().int().unbind(1)
    cells = ((x * y_count + y) * z_count + z).clamp_(0, cell_count - 1)
    groups = edges[0] * cell_count + cells
    kept = torch.arange(len(groups), device=groups.device)
    # [N, C / D, D], for D channels per cell. The first point contributes only its last D channels.
    chunks = features.unflatten(1, (-1, feature_sums.shape[1] // cell_count))  # type: ignore[no-untyped-call]
    if pooling_type == 1:
        kept = kept[_compute_ranks(groups) == 0]
        chunks = chunks[:, -1:]
    if max_count > 0:
        kept = kept[_compute_ranks(edges[0, kept]) < max_count]
    if len(kept) > capacity:
        return len(kept)
    (query_rows, point_rows), groups = edges[:, kept], groups[kept]
    group_count = cell_sizes.numel()
    members[: len(kept)] = torch.stack([point_rows, query_rows, cells[kept]], 1)
    cell_sizes.copy_(groups.bincount(minlength=group_count).view_as(cell_sizes))
    sums = pt.bev_pool(chunks.sum(1), groups, ranks_feat=point_rows, num_cells=group_count).out
    feature_sums.copy_(sums.view_as(feature_sums))
    if use_xyz:
        sums = pt.scatter_add(offsets[kept], groups, dim_size=group_count).out
        offset_sums.copy_(sums.view_as(offset_sums))
    return len(kept)


@torch.no_grad()
def vector_pool_grad_wrapper(
    grad_out: Tensor, cell_sizes: Tensor, members: Tensor, grad_features: Tensor, /
) -> int:
    """Add the gradient of each cell's mean to `grad_features` [N, C]."""
    point_rows, query_rows, cells = members.unbind(1)
    cell_gradients = grad_out.view(cell_sizes.numel(), -1) / cell_sizes.view(-1, 1).clamp(min=1)
    groups = query_rows * cell_sizes.shape[1] + cells
    sums = pt.bev_pool(cell_gradients, point_rows, ranks_feat=groups, num_cells=len(grad_features))
    grad_features.view(len(grad_features), -1, cell_gradients.shape[1]).add_(sums.out[:, None])
    return 1


def _find_neighbors(
    points: Tensor,
    point_counts: Tensor,
    queries: Tensor,
    query_counts: Tensor,
    radius: float,
    neighbor_type: int,
) -> tuple[Tensor, Tensor]:
    """Return the sorted (query, point) edges [2, E], and each point's offset from its query."""
    is_ball = neighbor_type == 1
    search_radius = radius * _RADIUS_MARGIN * (1 if is_ball else math.sqrt(3))
    sample_offsets = compute_stacked_offsets(point_counts), compute_stacked_offsets(query_counts)
    edges = pt.radius(points, queries, *sample_offsets, r=search_radius).edges
    offsets = points.index_select(0, edges[1]).sub_(queries.index_select(0, edges[0]))
    limit = offsets.new_tensor(radius)
    is_inside = offsets.square().sum(1) <= limit**2 if is_ball else offsets.abs().amax(1) <= limit
    [inside] = is_inside.nonzero(as_tuple=True)
    return edges.index_select(1, inside), offsets.index_select(0, inside)


def _compute_ranks(groups: Tensor) -> Tensor:
    """Return each entry's index within its group."""
    return pt.unique_voxel(groups[:, None], outputs=["rank"]).rank

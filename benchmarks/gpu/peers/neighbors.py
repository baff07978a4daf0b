"""Neighbor search and sampling in plain torch, as models without CUDA extensions write them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from benchmarks.gpu.peers import register_peer

# Bounds the size of a distance matrix.
_QUERIES_PER_CHUNK = 8192


def _count_samples(batch: Tensor | None) -> int:
    return 1 if batch is None else int(batch[-1]) + 1


def _iterate_distances(x: Tensor, y: Tensor, sample_count: int) -> Iterator[tuple[int, Tensor]]:
    """Yield a sample's first row and a chunk of its distances. The samples have equal sizes."""
    samples = zip(x.chunk(sample_count), y.chunk(sample_count), strict=True)
    for sample, (points, queries) in enumerate(samples):
        for chunk in torch.split(queries, _QUERIES_PER_CHUNK):
            yield sample * len(points), torch.cdist(chunk, points)


def _find_lowest_hits(x: Tensor, y: Tensor, batch_x: Tensor | None, r: float, k: int) -> Tensor:
    """Return each query's `k` lowest rows within `r`, padded with len(x)."""
    tables = []
    for first_row, distances in _iterate_distances(x, y, _count_samples(batch_x)):
        rows = torch.arange(distances.shape[1], dtype=torch.int32, device=x.device) + first_row
        tables.append(torch.where(distances < r, rows, len(x)).topk(k, largest=False).values)
    return torch.cat(tables)


@register_peer("torch", "radius")
def run_radius(
    x: Tensor,
    y: Tensor,
    r: float,
    max_num_neighbors: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
) -> Mapping[str, Tensor]:
    table = _find_lowest_hits(x, y, batch_x, r, max_num_neighbors)
    queries, slots = (table < len(x)).nonzero(as_tuple=True)
    # `cdist` uses a matrix product, whose rounding can change the number of edges.
    return {"edges": torch.stack([queries, table[queries, slots]])}


@register_peer("torch", "ball_query")
def run_ball_query(
    x: Tensor,
    y: Tensor,
    r: float,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
) -> Mapping[str, Tensor]:
    table = _find_lowest_hits(x, y, batch_x, r, k)
    is_hit = table < len(x)
    padding = torch.where(is_hit[:, :1], table[:, :1], -1)
    return {"indices": torch.where(is_hit, table, padding), "count": is_hit.sum(1)}


@register_peer("torch", "knn")
def run_knn(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Mapping[str, Tensor]:
    chunks = _iterate_distances(x, y, _count_samples(batch_x))
    nearest = [distances.topk(k, largest=False).values for _, distances in chunks]
    return {"dist2": torch.cat(nearest).square()}


@register_peer("torch", "knn_grad")
def run_knn_grad(grad_out: Tensor, x: Tensor, y: Tensor, indices: Tensor) -> Mapping[str, Tensor]:
    terms = 2 * grad_out[..., None] * (x[indices] - y[:, None])
    grad_x = torch.zeros_like(x).index_add_(0, indices.flatten(), terms.flatten(0, 1))
    return {"grad_x": grad_x, "grad_y": -terms.sum(1)}


@register_peer("torch", "furthest_point_sampling")
def run_furthest_point_sampling(
    points: Tensor, num_points: int, batch: Tensor | None = None
) -> Mapping[str, Tensor]:
    clouds = points.view(_count_samples(batch), -1, points.shape[1])
    samples = torch.arange(len(clouds), device=points.device)
    min_d2, picks = torch.full_like(clouds[..., 0], torch.inf), [torch.zeros_like(samples)]
    for _ in range(num_points - 1):
        d2 = (clouds - clouds[samples, picks[-1]][:, None]).square().sum(2)
        picks.append(torch.minimum(min_d2, d2, out=min_d2).argmax(1))
    return {"indices": (torch.stack(picks, 1) + samples[:, None] * clouds.shape[1]).flatten()}

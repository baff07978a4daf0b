"""`torch_cluster.knn`."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.torch_cluster.conventions import (
    check_batches,
    convert_to_graph,
    to_point_rows,
)

__all__ = ["knn", "knn_graph"]


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return each query's `k` nearest points as [2,E]: row 0 indexes `y`, and row 1 indexes `x`.

    A query whose sample has fewer than `k` points has fewer edges.
    """
    if not x.numel() or not y.numel():
        return x.new_empty((2, 0), dtype=torch.long)
    batch_x, batch_y = check_batches(batch_x, batch_y, batch_size)
    x, y = to_point_rows(x), to_point_rows(y)
    if cosine:
        # Between unit vectors, the Euclidean and the cosine distance give the same order.
        x, y = x / x.norm(dim=1, keepdim=True), y / y.norm(dim=1, keepdim=True)
    indices = pt.knn(x, y, batch_x=batch_x, batch_y=batch_y, k=min(int(k), len(x))).indices
    edges = x.new_empty((2, *indices.shape), dtype=torch.long)
    edges[0], edges[1] = torch.arange(len(y), device=y.device)[:, None], indices
    edges = edges.flatten(1)
    return edges[:, edges[1] >= 0] if indices.numel() and indices.min() < 0 else edges


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the edges to each point's `k` nearest points. By default, row 1 is the query."""
    edges = knn(x, x, k + int(not loop), batch, batch, cosine, num_workers, batch_size)
    return convert_to_graph(edges, loop, flow)

"""`torch_cluster.radius`."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.torch_cluster.conventions import (
    check_batches,
    convert_to_graph,
    to_point_rows,
)

__all__ = ["radius", "radius_graph"]


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Return the pairs closer than `r` as [2,E]: row 0 indexes `y`, and row 1 indexes `x`."""
    if not x.numel() or not y.numel():
        return x.new_empty((2, 0), dtype=torch.long)
    batch_x, batch_y = check_batches(batch_x, batch_y, batch_size)
    x, y = to_point_rows(x), to_point_rows(y)
    max_count = int(max_num_neighbors) + ignore_same_index
    edges = pt.radius(
        x, y, batch_x=batch_x, batch_y=batch_y, r=float(r), max_num_neighbors=max_count
    ).edges.long()
    if not ignore_same_index:
        return edges
    edges = edges[:, edges[0] != edges[1]]
    # A query that had no loop still has one surplus edge.
    queries = edges[0].contiguous()
    ranks = torch.arange(len(queries), device=x.device) - torch.searchsorted(queries, queries)
    return edges[:, ranks < max_num_neighbors]


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the edges between points closer than `r`. By default, row 1 is the query.

    Loops are removed after a search for `max_num_neighbors` + 1, so a node can keep that many.
    """
    edges = radius(
        x, x, r, batch, batch, max_num_neighbors + int(not loop), num_workers, batch_size
    )
    return convert_to_graph(edges, loop, flow)

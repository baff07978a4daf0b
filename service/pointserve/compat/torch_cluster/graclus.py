"""`torch_cluster.graclus`."""

import torch
from torch import Tensor

import pointserve.torch as pt

__all__ = ["graclus_cluster"]


def graclus_cluster(
    row: Tensor, col: Tensor, weight: Tensor | None = None, num_nodes: int | None = None
) -> Tensor:
    """Return a random maximal matching that prefers heavy edges, as each pair's lower node.

    In each round, a random half of the unmatched nodes select their heaviest edge to the other
    half, and a node that several select takes the heaviest of those edges.
    """
    if num_nodes is None:
        num_nodes = int(torch.maximum(row, col).max()) + 1
    clusters = torch.arange(num_nodes, device=row.device)
    is_matched = torch.zeros_like(clusters, dtype=torch.bool)
    weights = torch.rand(len(row), device=row.device) if weight is None else weight.detach()
    while len(live := ((row != col) & ~is_matched[row] & ~is_matched[col]).nonzero()[:, 0]):
        row, col, weights = row[live], col[live], weights[live]
        is_source = torch.rand(num_nodes, device=row.device) < 0.5
        edges = (is_source[row] & ~is_source[col]).nonzero()[:, 0]
        for nodes in row, col:
            heaviest = pt.scatter_max(weights[edges], nodes[edges], dim_size=num_nodes).argmax
            edges = edges[heaviest[heaviest >= 0]]
        pairs = torch.stack([row[edges], col[edges]])
        clusters[pairs], is_matched[pairs] = pairs.amin(0), True
    return clusters

"""The argument and result conventions that torch_cluster's functions share."""

import torch
from torch import Tensor


def to_point_rows(points: Tensor) -> Tensor:
    """Return `points` as [N,D], detached. A 1-D tensor has one coordinate per point."""
    return (points[:, None] if points.dim() == 1 else points.flatten(1)).detach()


def check_batches(
    batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor | None, Tensor | None]:
    """Return the batch ids for an operator. A single sample may be given for only one side."""
    given = [batch for batch in (batch_x, batch_y) if batch is not None]
    if batch_size is not None and any((batch >= batch_size).any() for batch in given):
        raise ValueError(f"batch_size is {batch_size}; expected more than the largest batch id")
    if len(given) == 1 and not given[0].any():
        return None, None
    return batch_x, batch_y


def convert_to_graph(edges: Tensor, loop: bool, flow: str) -> Tensor:
    """Return the (query, neighbor) `edges` in the direction `flow`, without loops unless `loop`."""
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow is '{flow}'; expected 'source_to_target' or 'target_to_source'")
    queries, neighbors = edges
    rows = (neighbors, queries) if flow == "source_to_target" else (queries, neighbors)
    if loop:
        return torch.stack(rows)
    [kept] = (queries != neighbors).nonzero(as_tuple=True)
    return torch.stack([row.index_select(0, kept) for row in rows])

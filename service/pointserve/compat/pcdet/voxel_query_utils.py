"""Voxel R-CNN's neighbor search."""

from collections.abc import Sequence

from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.stacked_batches import look_up_rows

__all__ = ["voxel_query"]


def voxel_query(
    max_range: Sequence[int],
    radius: float,
    slot_count: int,
    points: Tensor,
    queries: Tensor,
    query_sites: Tensor,
    row_grid: Tensor,
    /,
) -> tuple[Tensor, Tensor]:
    """Return the global rows [M, slot_count] near each query, and the mask of empty queries.

    `row_grid` [B, Z, Y, X] holds each voxel's row of `points`, or -1. An empty query is all 0.
    """
    sites = (row_grid >= 0).nonzero()
    site_rows = row_grid[sites.unbind(1)]
    hits = pt.voxel_query(
        points.detach()[site_rows],
        sites,
        queries.detach(),
        query_sites,
        max_range=max_range,
        r=radius,
        k=slot_count,
    )
    return look_up_rows(site_rows, hits.indices, 0), hits.count == 0

"""`torch_cluster.grid`."""

import torch
from torch import Tensor

from pointserve.compat.torch_cluster.conventions import to_point_rows

__all__ = ["grid_cluster"]


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """Return each point's cell id in a grid of cells of `size`. The first axis varies fastest.

    `start` and `end` default to the minimum and the maximum of `pos`.
    """
    pos = to_point_rows(pos)
    if size.shape != pos.shape[1:]:
        raise ValueError(f"size has shape {list(size.shape)}; expected [{pos.shape[1]}], like pos")
    dtype = torch.promote_types(torch.result_type(pos, size), torch.float32)
    # torch vectorizes along the last axis only.
    columns, size = pos.T.contiguous().to(dtype), size.to(dtype)
    start = columns.amin(1) if start is None else start.to(dtype)
    end = columns.amax(1) if end is None else end.to(dtype)
    cell_counts = ((end - start) / size).long() + 1
    cells = (columns - start[:, None]).div_(size[:, None])
    if len(pos) and not ((cells.amin(1) >= 0) & (cells.amax(1) < cell_counts)).all():
        raise ValueError(
            f"pos has a point outside the grid from {start.tolist()} to {end.tolist()}"
        )
    strides = cell_counts.cumprod(0) // cell_counts
    return cells.long().mul_(strides[:, None]).sum(0)

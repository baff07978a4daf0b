"""BEVFusion's pooling of image features into BEV cells.

An interval is a range of rows that share a cell. `coordinates` [N, 4] are (h, w, d, b).
"""

import math

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.stacked_batches import compute_stacked_offsets

__all__ = ["bev_pool_backward", "bev_pool_forward"]


@torch.no_grad()
def bev_pool_forward(
    features: Tensor,
    coordinates: Tensor,
    interval_lengths: Tensor,
    interval_starts: Tensor,
    /,
    *grid_shape: int,
) -> Tensor:
    """Return the sum [B, D, H, W, C] of each interval's `features`. `grid_shape` is B, D, H, W."""
    rows, cells = _expand_intervals(coordinates, interval_lengths, interval_starts, *grid_shape)
    pooled = pt.bev_pool(features, cells, ranks_feat=rows, num_cells=math.prod(grid_shape)).out
    return pooled.view(*grid_shape, features.shape[1])


@torch.no_grad()
def bev_pool_backward(
    grad_out: Tensor,
    coordinates: Tensor,
    interval_lengths: Tensor,
    interval_starts: Tensor,
    /,
    *grid_shape: int,
) -> Tensor:
    """Return the gradient [N, C] of `bev_pool_forward`: the same pooling, from cells to rows."""
    rows, cells = _expand_intervals(coordinates, interval_lengths, interval_starts, *grid_shape)
    cell_gradients = grad_out.flatten(0, 3)
    return pt.bev_pool(cell_gradients, rows, ranks_feat=cells, num_cells=len(coordinates)).out


def _expand_intervals(
    coordinates: Tensor,
    lengths: Tensor,
    starts: Tensor,
    batch_size: int,
    depth: int,
    height: int,
    width: int,
) -> tuple[Tensor, Tensor]:
    """Return the rows of all intervals, and the flat cell of each."""
    h, w, d, b = coordinates[starts].long().unbind(1)
    cells = (((b * depth + d) * height + h) * width + w).repeat_interleave(lengths)
    shifts = (starts - compute_stacked_offsets(lengths)[:-1]).repeat_interleave(lengths)
    return torch.arange(len(shifts), device=shifts.device) + shifts, cells

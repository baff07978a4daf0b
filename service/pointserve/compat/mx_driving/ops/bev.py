"""Pooling of image features into a bird's-eye-view grid."""

# ruff: noqa: N803

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import pointserve.torch as pt

__all__ = ["bev_pool", "bev_pool_v2", "bev_pool_v3", "npu_voxel_pooling_train"]

KNOWN_DIFFERENCES = {
    "bev_pool, bev_pool_v2, bev_pool_v3": (
        "A coordinate outside the grid raises `IndexError`, and a rank outside it `InputError`, "
        "except that -1 is skipped. `bev_pool_v2` pools by `ranks_bev`, and raises `ValueError` "
        "unless its intervals are consecutive runs of equal ranks. Repeated entries of "
        "`ranks_depth` add their gradients."
    ),
}


def bev_pool(feat: Tensor, geom_feat: Tensor, B: int, D: int, H: int, W: int) -> Tensor:
    """Return [B,C,D,H,W], the sums of `feat` [N,C] at the cells `geom_feat`, as (h, w, d, b)."""
    return bev_pool_v3(None, feat, None, None, geom_feat.int(), (B, D, H, W, feat.shape[1]))


def bev_pool_v2(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[int],
    interval_starts: Tensor,
    interval_lengths: Tensor,
) -> Tensor:
    """Return `bev_pool_v3` in float32."""
    ranks = ranks_depth.int(), ranks_feat.int(), ranks_bev.int()
    check_intervals(ranks[2], interval_starts.long(), interval_lengths.long())
    return bev_pool_v3(depth.float(), feat.float(), *ranks, bev_feat_shape)


def bev_pool_v3(
    depth: Tensor | None,
    feat: Tensor,
    ranks_depth: Tensor | None,
    ranks_feat: Tensor | None,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[int],
) -> Tensor:
    """Return [B,C,D,H,W] for a `bev_feat_shape` of (B, D, H, W, C).

    Without `depth`, `ranks_bev` is [N,4], and has the cell (h, w, d, b) of each row of `feat`.
    """
    grid_shape = [int(size) for size in bev_feat_shape[:4]]
    if depth is None:
        ranks_bev = _flatten_cells(ranks_bev, grid_shape)
    pooled = pool_features(depth, feat, ranks_depth, ranks_feat, ranks_bev, *grid_shape)
    return pooled.movedim(4, 1).contiguous()


def npu_voxel_pooling_train(
    geom_xyz: Tensor, input_features: Tensor, voxel_num: Sequence[int] | Tensor
) -> Tensor:
    """Return [B,C,Y,X], the sums over z. Points outside the grid `voxel_num` are skipped."""
    width, height, depth = map(int, voxel_num)
    cells = geom_xyz.flatten(1, -2).long()
    is_inside = ((cells >= 0) & (cells < cells.new_tensor([width, height, depth]))).all(2)
    samples = torch.arange(len(cells), device=cells.device)[:, None]
    ranks = ((samples * height + cells[..., 1]) * width + cells[..., 0]).where(is_inside, -1)
    pooled = pool_features(
        None, input_features, None, None, ranks.flatten(), len(cells), height, width
    )
    return pooled.movedim(3, 1)


def pool_features(
    depth: Tensor | None,
    feat: Tensor,
    ranks_depth: Tensor | None,
    ranks_feat: Tensor | None,
    ranks_bev: Tensor,
    /,
    *grid_shape: int,
) -> Tensor:
    """Return [*grid_shape, C]. The ranks index the flattened `depth`, `feat` and grid."""
    weights = None if depth is None else depth.flatten()
    result = pt.bev_pool(
        feat.flatten(0, -2),
        ranks_bev,
        weights,
        ranks_depth,
        ranks_feat,
        num_cells=math.prod(grid_shape),
    )
    return torch.unflatten(result.out, 0, grid_shape)


def check_intervals(ranks: Tensor, starts: Tensor, lengths: Tensor) -> None:
    """Raise unless the intervals partition `ranks` into runs, so that they add no information."""
    if not (
        int(lengths.sum()) == len(ranks)
        and (lengths > 0).all()
        and (lengths.cumsum(0) - lengths == starts).all()
        and (ranks[starts].repeat_interleave(lengths) == ranks).all()
    ):
        raise ValueError(
            "interval_starts and interval_lengths must partition ranks_bev into runs of equal ranks"
        )


def _flatten_cells(cells: Tensor, grid_shape: Sequence[int]) -> Tensor:
    """Return the ranks of `cells` [N,4], which are (h, w, d, b), in a grid of (B, D, H, W)."""
    if cells.shape[1:] != (4,):
        raise ValueError(f"the cells have shape {list(cells.shape)}; expected [N,4] without depth")
    batch_size, depth, height, width = grid_shape
    sizes = [height, width, depth, batch_size]
    is_outside = ((cells < 0) | (cells >= cells.new_tensor(sizes))).any(1)
    if is_outside.any():
        raise IndexError(f"the cell {cells[is_outside][0].tolist()} is outside the grid {sizes}")
    h, w, d, b = cells.long().unbind(1)
    return ((b * depth + d) * height + h) * width + w

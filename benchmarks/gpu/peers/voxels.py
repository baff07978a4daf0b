"""The voxelizers in plain torch, and spconv's."""

from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.peers import register_peer
from benchmarks.gpu.peers.scatter import Outputs, pack_coordinates, rank_within_groups


@lru_cache(maxsize=1)
def _upload_grid(device: torch.device, *voxel_size_and_range: float) -> Sequence[Tensor]:
    size, low, high = torch.tensor(voxel_size_and_range, device=device).view(3, 3)
    return low, size, ((high - low) / size + 0.5).floor()


@register_peer("torch", "dynamic_voxelize")
def _run_dynamic_voxelize(
    points: Tensor, voxel_size: Any, coors_range: Any, batch: Tensor | None = None
) -> Outputs:
    low, size, cell_counts = _upload_grid(points.device, *voxel_size, *coors_range)
    cells = ((points[:, :3] - low) / size).floor_()
    is_inside = ((cells >= 0) & (cells < cell_counts)).all(1, keepdim=True)
    coors = cells.flip(1).int()
    if batch is not None:
        coors = torch.cat([batch[:, None], coors], 1)
    return {"coors": torch.where(is_inside, coors, -1)}


@register_peer("torch", "hard_voxelize")
def _run_hard_voxelize(points: Tensor, max_points: int, max_voxels: int, **grid: Any) -> Outputs:
    """The voxels are in sorted order and `max_voxels` is ignored, so no output is comparable."""
    coors = _run_dynamic_voxelize(points, **grid)["coors"]
    rows = (coors[:, 0] >= 0).nonzero()[:, 0]
    points, coors = points[rows], coors[rows]
    keys, index, count = pack_coordinates(coors).unique(return_inverse=True, return_counts=True)
    # The last slot receives the dropped points.
    voxels = points.new_zeros(len(keys), max_points + 1, points.shape[1])
    voxels[index, rank_within_groups(index, count).clamp_max_(max_points)] = points
    coors.new_empty(len(keys), coors.shape[1]).index_copy_(0, index, coors)
    count.clamp_max_(max_points)
    return {}


@lru_cache(maxsize=1)
def _create_voxelizer(voxel_size: Any, coors_range: Any, *sizes: Any) -> Any:
    voxelizer_type = import_module("spconv.pytorch.utils").PointToVoxel
    return voxelizer_type(list(voxel_size), list(coors_range), *sizes)


@lru_cache(maxsize=1)
def _split_samples(points: Tensor, batch: Tensor | None) -> Sequence[Tensor]:
    return [points] if batch is None else points.split(batch.bincount().tolist())


def _run_spconv(
    points: Tensor,
    voxel_size: Any,
    coors_range: Any,
    max_points: int,
    max_voxels: int,
    batch: Tensor | None = None,
) -> Outputs:
    """spconv takes one sample at a time, and its order of voxels differs between runs."""
    sizes = points.shape[1], max_voxels, max_points, points.device
    voxelize = _create_voxelizer(tuple(voxel_size), tuple(coors_range), *sizes)
    for sample in _split_samples(points, batch):
        voxelize(sample)
    return {}


if find_spec("spconv"):
    register_peer("spconv", "hard_voxelize")(_run_spconv)

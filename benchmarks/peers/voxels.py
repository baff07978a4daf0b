"""Voxelization: mmcv and spconv, which both take one sample at a time."""

from typing import Any

from benchmarks.agreement import Array, match_outputs
from benchmarks.peers.registry import LazyModule, Variant, Variants, mmcv, register_peer, to_tensors

spconv_utils = LazyModule("spconv.pytorch.utils")

_CHECK_HARD_VOXELS = match_outputs("voxels", "coors", "num_points")


@register_peer("mmcv", "dynamic_voxelize", "hard_voxelize")
def _prepare_mmcv(
    points: Array,
    voxel_size: Any,
    coors_range: Any,
    max_points: int = -1,
    max_voxels: int = -1,
) -> Variants:
    [cloud] = to_tensors(points)
    settings = voxel_size, coors_range, max_points, max_voxels
    check = _CHECK_HARD_VOXELS if max_points > 0 else match_outputs("coors")
    yield Variant(lambda: mmcv.voxelization(cloud, *settings), check)


@register_peer("spconv", "hard_voxelize")
def _prepare_spconv(
    points: Array,
    voxel_size: Any,
    coors_range: Any,
    max_points: int,
    max_voxels: int,
) -> Variants:
    """spconv reuses its dense grid and its buffers across calls."""
    [cloud] = to_tensors(points)
    voxelize = spconv_utils.PointToVoxel(
        list(voxel_size), coors_range, points.shape[1], max_voxels, max_points
    )
    yield Variant(lambda: voxelize(cloud), _CHECK_HARD_VOXELS)

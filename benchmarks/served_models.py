"""The models of the served-model rows. Both the benchmark and its server import this module."""

import torch

import pointserve
import pointserve.compat.spconv.pytorch as spconv
import pointserve.torch as pt
from benchmarks.backbones import create_backbone
from benchmarks.workloads.backbones import KITTI_GRID
from examples.detector.network import Detector

_POINTS = {"points": ("float32", (-1, 4))}
_SPATIAL_SHAPE = [41, 1600, 1408]

with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    _detector = Detector().eval()


def _run_second(points: torch.Tensor) -> dict[str, torch.Tensor]:
    voxel_size, extent = KITTI_GRID
    voxels, indices, counts = pt.hard_voxelize(
        points, 0, voxel_size=voxel_size, coors_range=extent, max_points=5, max_voxels=40_000
    )
    x = spconv.SparseConvTensor(voxels.sum(dim=1) / counts[:, None], indices, _SPATIAL_SHAPE, 1)
    return {"features": create_backbone(spconv, "SECOND", False)(x).features}


def _run_detector(points: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return every cell's box, since untrained weights give no score above the threshold."""
    return {"boxes": _detector.predict_cells(points[:, :3])[1]}


second = pointserve.Model(_run_second, inputs=_POINTS, outputs={"features": ("float32", (-1, -1))})
detector = pointserve.Model(_run_detector, inputs=_POINTS, outputs={"boxes": ("float32", (-1, 7))})

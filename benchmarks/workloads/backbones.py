"""Whole sparse backbones, through the spconv drop-in module. They need torch."""

import os
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.agreement import Outputs
from benchmarks.scenes import Scene
from benchmarks.workloads.registry import (
    IN_PROCESS,
    KITTI,
    NUSCENES,
    Arguments,
    Interface,
    ShapeRange,
    Target,
    register_program,
)
from pointserve import ops

# Each model's voxel size and range, as in OpenPCDet's configurations for KITTI and nuScenes.
KITTI_GRID = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)
_NUSCENES_GRID = (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3)
_MODELS = {
    "SECOND": (KITTI, *KITTI_GRID),
    "CenterPoint": (NUSCENES, *_NUSCENES_GRID),
    "U-Net": (KITTI, *KITTI_GRID),
}
_OPENPCDET_MODELS = {
    "VoxelBackBone8x": _MODELS["SECOND"],
    "VoxelResBackBone8x": _MODELS["CenterPoint"],
    "UNetV2": _MODELS["U-Net"],
}


def _create_arguments(scene: Scene, name: str = "SECOND") -> Arguments:
    _, voxel_size, extent = (_MODELS | _OPENPCDET_MODELS)[name]
    voxels, indices, counts = ops.hard_voxelize(
        scene.points, 0, voxel_size=voxel_size, coors_range=extent, max_points=5, max_voxels=160_000
    )
    x, y, z = np.rint((np.array(extent[3:]) - extent[:3]) / voxel_size).astype(int).tolist()
    features = (voxels.sum(axis=1) / counts[:, None]).astype(np.float32)
    return dict(name=name, features=features, indices=indices, spatial_shape=[z + 1, y, x])


def _run_backbone(function_name: str, api: Any, **arguments: Any) -> Outputs:
    spconv = import_module("pointserve.compat.spconv.pytorch")
    # `pointserve.torch` calls `ops.engine`, so a `PrivateEngine` takes its place.
    with mock.patch.object(ops, "engine", ops.engine if api is IN_PROCESS else api):
        output = getattr(import_module("benchmarks.backbones"), function_name)(spconv, **arguments)
    return {"features": output.features.detach().numpy(), "indices": output.indices.numpy()}


def _create_targets(models: dict[str, Any], has_draws: bool) -> list[Target]:
    forward_shapes = ShapeRange(max_scale=1, min_scale=0.1) if has_draws else None
    return [
        Target(workload, "", scene, goals, {"name": name}, shapes, name, Interface.DROP_IN)
        for workload, goals, shapes in [
            ("backbone", {"spconv": 3}, forward_shapes),
            ("backbone_training", {"backbone": 1 / 3.5}, None),
        ]
        for name, (scene, *_) in models.items()
    ]


TARGETS: list[Target] = []
if find_spec("torch"):
    register_program("backbone", _create_arguments, partial(_run_backbone, "run_forward"))
    register_program(
        "backbone_training", _create_arguments, partial(_run_backbone, "run_training_step")
    )
    _has_checkout = bool(os.environ.get("POINTSERVE_OPENPCDET"))
    TARGETS += _create_targets(_MODELS, has_draws=not _has_checkout)
    TARGETS += _create_targets(_OPENPCDET_MODELS, has_draws=True) if _has_checkout else []

"""The example programs. Each timed call records its pipeline and runs it."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.agreement import Outputs
from benchmarks.scenes import Scene
from benchmarks.workloads.registry import (
    KITTI,
    NUSCENES,
    Arguments,
    Interface,
    ShapeRange,
    Target,
    as_pipeline,
    create_http_target,
    register_program,
)
from examples import part_a2, pillar_encoder, set_abstraction
from pointserve import ops


def _register_example(example: ModuleType, create_inputs: Callable[[Scene], Arguments]) -> None:
    register_program(
        example.__name__.removeprefix("examples."),
        lambda scene: dict(create_inputs(scene), weights=example.create_random_weights()),
        lambda api, **arguments: api.run(example.build_pipeline(**arguments)).outputs,
    )


def _create_two_scans(scene: Scene) -> Arguments:
    mirrored = scene.points * np.array([1, -1, 1, 1], np.float32)
    return dict(scans=[scene.points, mirrored], rois=part_a2.generate_proposals(scene.points))


def _create_unet_inputs(scene: Scene) -> Arguments:
    features, voxels = part_a2.voxelize_scans(ops, _create_two_scans(scene)["scans"])
    return dict(features=features, voxels=voxels, weights=part_a2.create_random_weights())


def _run_unet(api: Any, **arguments: Any) -> Outputs:
    names = "voxel_features", "bev_features", "bev_sites"
    return dict(zip(names, part_a2.apply_sparse_unet(api, **arguments), strict=True))


_register_example(pillar_encoder, lambda scene: dict(points=scene.points))
_register_example(set_abstraction, lambda scene: dict(points=scene.points))
_register_example(part_a2, _create_two_scans)
register_program("part_a2_unet", _create_unet_inputs, as_pipeline(_run_unet))

_create_target = partial(Target, interface=Interface.PIPELINE)
_UNET_SHAPES = ShapeRange(max_scale=0.4, min_scale=0.02)
_UNET_TARGET = _create_target("part_a2_unet", "2 scans", KITTI, shapes=_UNET_SHAPES)
TARGETS = [
    _create_target("pillar_encoder", "", KITTI),
    # The example samples a fixed number of centres.
    _create_target("set_abstraction", "", NUSCENES, shapes=ShapeRange(min_scale=0.1)),
    _create_target("part_a2", "2 scans", KITTI, shapes=_UNET_SHAPES),
    _UNET_TARGET,
    create_http_target(_UNET_TARGET, {"spconv": 3}),
]

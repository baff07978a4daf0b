"""RoI-aware pooling."""

import numpy as np

from benchmarks.agreement import Array
from benchmarks.scenes import Scene
from benchmarks.workloads.registry import KITTI, Arguments, ShapeRange, Target, register_workload
from pointserve import ops


def _create_rois(scene: Scene) -> Arguments:
    return dict(rois=scene.draw_boxes(scene.scale_count(128), per_object=8), pts=scene.xyz)


def _draw_grid_size(scene: Scene) -> int:
    return scene.draw_integer(14, 6, 14)


def _draw_pooled_grad(scene: Scene) -> Array:
    grid = [_draw_grid_size(scene)] * 3
    return scene.draw_values(scene.scale_count(128), *grid, scene.channels)


@register_workload
def roiaware_pool3d(scene: Scene, mode: str = "max") -> Arguments:
    features, size = scene.draw_features(len(scene.xyz)), _draw_grid_size(scene)
    return dict(_create_rois(scene), pts_feature=features, out_size=size, mode=mode)


@register_workload
def roiaware_maxpool3d_grad(scene: Scene, is_synthetic: bool = False) -> Arguments:
    """A synthetic `argmax` has 85% empty cells, and random winners that repeat."""
    point_count = len(scene.xyz)
    if not is_synthetic:
        argmax = ops.roiaware_pool3d(**roiaware_pool3d(scene)).argmax
        return dict(argmax=argmax, grad_out=_draw_pooled_grad(scene), npoints=point_count)
    rng, shape = scene.create_rng(), (scene.scale_count(100), 12, 12, 12, scene.channels)
    argmax = rng.integers(point_count, size=shape, dtype=np.int32)
    argmax[rng.random(shape[:-1]) < 0.85] = -1
    return dict(argmax=argmax, grad_out=scene.draw_values(*shape), npoints=point_count)


@register_workload
def roiaware_avgpool3d_grad(scene: Scene) -> Arguments:
    return dict(_create_rois(scene), grad_out=_draw_pooled_grad(scene))


_SHAPES = ShapeRange((1, 256), max_scale=2)
TARGETS = [
    *(
        Target("roiaware_pool3d", mode, KITTI, None, {"mode": mode}, _SHAPES)
        for mode in ("max", "avg")
    ),
    Target("roiaware_maxpool3d_grad", "", KITTI, {"torch": 4}, shapes=_SHAPES),
    Target(
        "roiaware_maxpool3d_grad",
        "100 x 12^3 x 24, repeated winners",
        Scene("KITTI", 24),
        {"torch": 4},
        {"is_synthetic": True},
        _SHAPES,
    ),
    Target("roiaware_avgpool3d_grad", "", KITTI, shapes=_SHAPES),
]

"""Neighbor search and sampling."""

from collections.abc import Callable

import numpy as np

from benchmarks.agreement import Array
from benchmarks.scenes import VOXEL_SIZE, Scene
from benchmarks.workloads.registry import (
    FASTEST_PEER,
    KITTI,
    NUSCENES,
    STREET,
    Arguments,
    Goals,
    ShapeRange,
    Target,
    create_http_target,
    register_program,
    register_workload,
)
from pointserve import ops


def _create_clouds(scene: Scene, query_step: int) -> Arguments:
    return dict(x=scene.xyz, y=scene.xyz[::query_step].copy())


@register_workload
def radius(scene: Scene, query_step: int = 8, r: float = 0.8) -> Arguments:
    clouds = _create_clouds(scene, scene.draw_integer(query_step, 4, 16))
    return dict(clouds, r=r, max_num_neighbors=scene.draw_integer(32, 8, 64))


@register_workload
def ball_query(scene: Scene) -> Arguments:
    clouds = _create_clouds(scene, scene.draw_integer(8, 4, 16))
    return dict(clouds, r=0.8, k=scene.draw_integer(32, 8, 64))


@register_workload
def knn(scene: Scene, k: int = 16) -> Arguments:
    return dict(_create_clouds(scene, scene.draw_integer(1, 1, 4)), k=scene.draw_integer(k, 2, 32))


@register_workload
def knn_grad(scene: Scene) -> Arguments:
    arguments = knn(scene)
    indices = ops.knn(**arguments).indices
    grad_out = scene.draw_values(*indices.shape)
    return dict(grad_out=grad_out, x=arguments["x"], y=arguments["y"], indices=indices)


@register_workload
def voxel_query(scene: Scene) -> Arguments:
    """Voxel R-CNN's RoI pooling: a 6 x 6 x 6 grid of queries in each of 100 proposals."""
    voxel_size, origin = np.array(VOXEL_SIZE), scene.xyz.min(axis=0)
    boxes = scene.draw_boxes(scene.scale_count(100))[:, None]
    offsets = (np.argwhere(np.ones((6, 6, 6))) / 6 - [5 / 12, 5 / 12, -1 / 12]) * boxes[..., 3:6]
    rotated = (offsets[..., 0] + 1j * offsets[..., 1]) * np.exp(1j * boxes[..., 6])
    y = (boxes[..., :3] + np.dstack([rotated.real, rotated.imag, offsets[..., 2]])).reshape(-1, 3)
    y_sites = np.pad(((y - origin) // voxel_size)[:, ::-1], [(0, 0), (1, 0)]).astype(np.int32)
    x = (origin + (scene.sites[:, :0:-1] + 0.5) * voxel_size).astype(np.float32)
    queries = dict(y=y.astype(np.float32), y_sites=y_sites)
    return dict(x=x, x_sites=scene.sites, **queries, max_range=4, r=0.4, k=16)


@register_workload
def furthest_point_sampling(scene: Scene) -> Arguments:
    pick_count = scene.scale_count(scene.draw_integer(4096, 1024, 8192))
    return dict(points=scene.xyz, num_points=pick_count)


def _draw_points(scene: Scene, count: int) -> Array:
    """Return a random subset of the scene, as a point-based detector takes it."""
    return scene.create_rng().permutation(scene.xyz)[: scene.scale_count(count)]


def _create_dilated_query(scene: Scene) -> Arguments:
    """3DSSD's first layer: 4,096 queries in 16,384 points."""
    x = _draw_points(scene, 16_384)
    return dict(x=x, y=x[::4].copy(), r=0.8, k=64, min_radius=0.4)


def _create_sector_sampling(scene: Scene) -> Arguments:
    """PV-RCNN++: 4,096 picks, divided among six sectors in proportion to their points."""
    angles = np.arctan2(scene.xyz[:, 1], scene.xyz[:, 0])
    sectors = np.unique((angles + np.pi) // (np.pi / 3) % 6, return_inverse=True)[1]
    share = min(scene.scale_count(4096) / len(sectors), 1)
    counts = np.ceil(np.bincount(sectors) * share).astype(np.int32)
    order = np.argsort(sectors, kind="stable")
    return dict(points=scene.xyz[order], batch=sectors[order].astype(np.int32), counts=counts)


def _create_feature_sampling(scene: Scene) -> Arguments:
    """3DSSD's second layer: 512 of 4,096 points, by their positions and 64 features."""
    xyz = _draw_points(scene, 4096)
    return dict(
        points=np.hstack([xyz, 8 * scene.draw_features(len(xyz))]), num_points=len(xyz) // 8
    )


def _create_matrix_sampling(scene: Scene) -> Arguments:
    """The same layer, from the matrix of squared distances that mmcv's sampler takes."""
    arguments = _create_feature_sampling(scene)
    points = arguments["points"][:4096]
    norms = np.square(points).sum(axis=1)
    matrix = norms + norms[:, None] - 2 * points @ points.T
    return dict(points=matrix, num_points=len(matrix) // 8, precomputed=True)


def _register_variant(name: str, operator: str, create_arguments: Callable[..., Arguments]) -> None:
    register_program(
        name, create_arguments, lambda api, **arguments: getattr(api, operator)(**arguments).outputs
    )


_register_variant("dilated_ball_query", "ball_query", _create_dilated_query)
_register_variant("sector_sampling", "furthest_point_sampling", _create_sector_sampling)
_register_variant("feature_sampling", "furthest_point_sampling", _create_feature_sampling)
_register_variant("matrix_sampling", "furthest_point_sampling", _create_matrix_sampling)

_RADIUS_GOALS: Goals = {("pykdtree", "SciPy"): 3, "torch_cluster": 10}
RADIUS_TARGETS = [
    Target("radius", "r=0.8", NUSCENES, _RADIUS_GOALS, shapes=ShapeRange(max_scale=2)),
    Target(
        "radius",
        "r=0.4",
        STREET,
        _RADIUS_GOALS,
        {"query_step": 12, "r": 0.4},
        ShapeRange(max_scale=1.5),
    ),
]
_SAMPLING_SHAPES = ShapeRange(max_scale=1.3)
_FEATURE_SCENE = Scene("KITTI", 64)
TARGETS = [
    *RADIUS_TARGETS,
    Target("ball_query", "r=0.8", NUSCENES, shapes=ShapeRange(max_scale=2)),
    *(Target("knn", f"k={k}", NUSCENES, options={"k": k}) for k in (16, 12)),
    Target("knn_grad", "k=16", NUSCENES),
    Target("dilated_ball_query", "r=0.4 to 0.8", KITTI),
    Target("voxel_query", "21,600 queries", KITTI, shapes=ShapeRange(max_scale=0.15)),
    Target(
        "furthest_point_sampling", "4,096", NUSCENES, {FASTEST_PEER: 3}, shapes=_SAMPLING_SHAPES
    ),
    Target("sector_sampling", "4,096 in 6 sectors", NUSCENES, shapes=_SAMPLING_SHAPES),
    Target(
        "feature_sampling", "512 of 4,096, D=67", _FEATURE_SCENE, shapes=ShapeRange((1, 256), 2, 32)
    ),
    Target("matrix_sampling", "512 of 4,096", _FEATURE_SCENE, shapes=ShapeRange(max_scale=1)),
    *(create_http_target(target, {"torch_cluster": 1}) for target in RADIUS_TARGETS),
]

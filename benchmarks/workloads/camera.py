"""Camera-to-BEV operators and interpolation, at the shapes of the models that use them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.agreement import Array
from benchmarks.scenes import Scene
from benchmarks.workloads.registry import (
    ALL_CHANNELS,
    WORKLOADS,
    Arguments,
    Goals,
    ShapeRange,
    Target,
    Workload,
    register_workload,
)
from pointserve import ops

# (H, W) of each pyramid level.
_BEVFORMER_LEVELS = (116, 200), (58, 100), (29, 50), (15, 25)
_SPARSE4D_LEVELS = (64, 176), (32, 88), (16, 44), (8, 22)


def _create_maps(scene: Scene, levels: Any) -> tuple[Array, Array, int]:
    shapes = np.ceil(np.array(levels) * min(scene.scale, 1) ** 0.5).astype(np.int32)
    sizes = shapes.prod(axis=1, dtype=np.int32)
    return shapes, sizes.cumsum(dtype=np.int32) - sizes, int(sizes.sum())


@register_workload
def multi_scale_deformable_attn(scene: Scene, tiny: bool = False) -> Arguments:
    """BEVFormer's cross-attention: each query samples a few pixels around its projection."""
    shapes, starts, row_count = _create_maps(scene, _BEVFORMER_LEVELS[3 * tiny :])
    query_count = scene.scale_count(600 if tiny else 9700)
    shape = (6, query_count, 8, len(shapes), 8)
    centres = np.linspace(0, [query_count**0.5, 1], query_count) % 1
    offsets = scene.draw_values(*shape, 2) * (16 / shapes[:, None, ::-1]).astype(np.float32)
    return dict(
        value=scene.draw_values(6, row_count, 8, scene.channels),
        spatial_shapes=shapes,
        level_start_index=starts,
        sampling_locations=offsets + centres[:, None, None, None].astype(np.float32),
        attention_weights=scene.draw_values(*shape),
    )


@register_workload
def deformable_aggregation(scene: Scene) -> Arguments:
    """Sparse4D: six cameras, of which about one sees each anchor."""
    shapes, starts, row_count = _create_maps(scene, _SPARSE4D_LEVELS * 6)
    anchor_count = scene.scale_count(900)
    centres = scene.draw_values(1, anchor_count, 1, 6, 2) * np.array([6, 1], np.float32) + 0.5
    return dict(
        feat=scene.draw_values(1, row_count, 8 * scene.channels),
        spatial_shapes=shapes.reshape(6, 4, 2),
        scale_start_index=starts.reshape(6, 4),
        sampling_locations=centres + scene.draw_values(1, anchor_count, 13, 6, 2) / 10,
        weights=scene.draw_values(1, anchor_count, 13, 6, 4, 8),
    )


@register_workload
def bev_pool(scene: Scene, is_sorted: bool = True) -> Arguments:
    """BEVFusion: six cameras' 32 x 88 pixels, each lifted to 95 depths, in 360 x 360 cells."""
    shape = (6, scene.scale_count(95), 32, 88)
    camera, depth, row, column = np.indices(shape).reshape(4, -1)
    angle = (camera + column / 75) * np.pi / 3
    x, y = (180 + (depth + 1) / shape[1] * 179 * f(angle) for f in (np.cos, np.sin))
    cells = y.astype(np.int32) * 360 + x.astype(np.int32)
    order = np.argsort(cells, kind="stable") if is_sorted else np.arange(len(cells))
    return dict(
        feat=scene.draw_values(6 * 32 * 88, scene.channels),
        ranks_bev=cells[order],
        depth=scene.draw_values(len(cells)) + 0.5,
        ranks_depth=order.astype(np.int32),
        ranks_feat=((camera * 32 + row) * 88 + column)[order].astype(np.int32),
        num_cells=360 * 360,
    )


@register_workload
def three_interpolate(scene: Scene) -> Arguments:
    """PointRCNN's last propagation layer: from every fourth point to all."""
    points = scene.xyz[: max(scene.scale_count(16_384), 12)]
    indices = ops.knn(points[::4], points, k=3).indices
    features = scene.draw_features(len(points[::4]))
    return dict(features=features, indices=indices, weights=scene.draw_values(*indices.shape))


@register_workload
def draw_gaussian_to_heatmap(scene: Scene) -> Arguments:
    rng, count = scene.create_rng(), scene.scale_count(500)
    return dict(
        centers=rng.integers(180, size=(count, 2), dtype=np.int32),
        radii=rng.integers(2, 9, count, dtype=np.int32),
        labels=rng.integers(10, size=count, dtype=np.int32),
        shape=(10, 180, 180),
    )


def _add_grad_out(forward: Callable[..., Arguments], scene: Scene, **options: Any) -> Arguments:
    arguments = forward(scene, **options)
    out = getattr(ops, forward.__name__)(**arguments).out
    return dict(arguments, grad_out=scene.draw_values(*out.shape))


for _forward in multi_scale_deformable_attn, deformable_aggregation, bev_pool, three_interpolate:
    _name = f"{_forward.__name__}_grad"
    WORKLOADS[_name] = Workload(_name, partial(_add_grad_out, _forward))


def _count_no_index(_: Arguments) -> int:
    """Allow only for the per-thread buffers."""
    return 1 << 20


def _create_sampling_targets(
    operator: str, model: str, slow_peer: str, shapes: ShapeRange, **options: Any
) -> list[Target]:
    """Return the targets of an operator and its gradient. `channels` counts those of one head."""
    goals: Goals = {slow_peer: 8, "embedding_bag": 2}
    scene = Scene(channels=32)
    return [
        Target(name, model, scene, goals, options, shapes, count_index_bytes=_count_no_index)
        for name in (operator, f"{operator}_grad")
    ]


_ATTENTION = "multi_scale_deformable_attn"
_BEV_SCENE, _BEV_SHAPES = Scene(channels=80), ShapeRange((1, 256), max_scale=0.5)
_POINT_SCENE = Scene("KITTI", 256)
TARGETS = [
    *_create_sampling_targets(_ATTENTION, "BEVFormer-tiny", "mmcv", ShapeRange((1, 64)), tiny=True),
    *_create_sampling_targets(_ATTENTION, "BEVFormer-base", "mmcv", ShapeRange((1, 64), 0.04)),
    *_create_sampling_targets(
        "deformable_aggregation", "Sparse4D", "grid_sample", ShapeRange((1, 32), 0.3)
    ),
    Target(
        "bev_pool", "BEVFusion", _BEV_SCENE, {"embedding_bag": 1, "index_add_": 3}, {}, _BEV_SHAPES
    ),
    Target(
        "bev_pool",
        "BEVFusion",
        _BEV_SCENE,
        {"index_add_": 3},
        {"is_sorted": False},
        _BEV_SHAPES,
        variant="unsorted",
    ),
    Target(
        "bev_pool_grad",
        "BEVFusion",
        _BEV_SCENE,
        {("embedding_bag", "index_add_"): 3},
        shapes=_BEV_SHAPES,
    ),
    *(
        Target(
            name, "C=256", _POINT_SCENE, goals, shapes=replace(ALL_CHANNELS, full_size_channels=96)
        )
        for name, goals in [
            ("three_interpolate", {"embedding_bag": 1, "index_add_": 3}),
            ("three_interpolate_grad", {("embedding_bag", "index_add_"): 3}),
        ]
    ),
    Target("draw_gaussian_to_heatmap", "500 objects", Scene()),
]

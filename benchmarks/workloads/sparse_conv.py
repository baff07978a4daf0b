"""Sparse convolution and pooling."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.agreement import Array, Outputs
from benchmarks.scenes import VOXEL_SIZE, Scene
from benchmarks.workloads.registry import (
    STREET,
    WORKLOADS,
    Arguments,
    Interface,
    ShapeRange,
    Target,
    as_pipeline,
    create_http_target,
    create_street_target,
    register_program,
    register_workload,
)
from pointserve import ops

DOWNSAMPLING: Arguments = dict(stride=2, padding=1)


@register_workload
def subm_conv3d(scene: Scene) -> Arguments:
    weight = scene.draw_values(3, 3, 3, scene.channels, scene.channels)
    return dict(features=scene.draw_features(len(scene.sites)), indices=scene.sites, weight=weight)


@register_workload
def sparse_conv3d(scene: Scene) -> Arguments:
    return dict(subm_conv3d(scene), spatial_shape=scene.grid, **DOWNSAMPLING)


@register_workload
def sparse_conv3d_rulebook(scene: Scene) -> Arguments:
    return dict(indices=scene.sites, spatial_shape=scene.grid, kernel_size=3, **DOWNSAMPLING)


def _compute_coarse_sites(scene: Scene) -> Array:
    return np.asarray(ops.sparse_conv3d_rulebook(**sparse_conv3d_rulebook(scene)).out_indices)


@register_workload
def sparse_inverse_conv3d(scene: Scene) -> Arguments:
    coarse = _compute_coarse_sites(scene)
    arguments = dict(
        features=scene.draw_features(len(coarse)), indices=coarse, out_indices=scene.sites
    )
    return subm_conv3d(scene) | arguments | DOWNSAMPLING


@register_workload
def sparse_inverse_conv3d_img2col(scene: Scene) -> Arguments:
    rulebook = ops.sparse_conv3d_rulebook(**sparse_conv3d_rulebook(scene)).outputs
    return dict(
        features=scene.draw_features(len(rulebook.pop("out_indices"))), **rulebook, kernel_size=3
    )


@register_workload
def subm_conv3d_grad(scene: Scene) -> Arguments:
    return dict(subm_conv3d(scene), grad_out=scene.draw_features(len(scene.sites)))


@register_workload
def sparse_conv3d_grad(scene: Scene) -> Arguments:
    return dict(
        sparse_conv3d(scene), grad_out=scene.draw_features(len(_compute_coarse_sites(scene)))
    )


@register_workload
def sparse_inverse_conv3d_grad(scene: Scene) -> Arguments:
    return dict(sparse_inverse_conv3d(scene), grad_out=scene.draw_features(len(scene.sites)))


@register_workload
def sparse_conv_transpose3d(scene: Scene) -> Arguments:
    """FCAF3D's upsampling, which expands each site to its eight children."""
    coarse = scene.find_distinct_sites(scene.sites // np.array([1, 4, 4, 4], np.int32))
    weight = scene.draw_values(2, 2, 2, scene.channels, scene.channels)
    return _create_layer(scene, coarse, weight) | _create_grid(coarse) | dict(stride=2)


@register_workload
def sparse_conv_transpose3d_grad(scene: Scene) -> Arguments:
    arguments = sparse_conv_transpose3d(scene)
    return dict(arguments, grad_out=scene.draw_features(8 * len(arguments["indices"])))


@register_workload
def sparse_pool3d(scene: Scene) -> Arguments:
    """Part-A2's RoI head: 100 grids of 14^3 cells, 15% occupied, with features after a ReLU."""
    is_occupied = scene.create_rng().random((scene.scale_count(100), 14, 14, 14)) < 0.15
    indices = np.ascontiguousarray(np.argwhere(is_occupied), np.int32)
    features = scene.draw_features(len(indices)) + 1
    return dict(features=features, indices=indices, spatial_shape=[14] * 3, kernel_size=2, stride=2)


@register_workload
def sparse_pool3d_grad(scene: Scene) -> Arguments:
    arguments = sparse_pool3d(scene)
    output_count = len(ops.sparse_pool3d(**arguments).indices)
    return dict(arguments, grad_out=scene.draw_features(output_count))


def _create_layer(scene: Scene, indices: Array, weight: Array) -> Arguments:
    return dict(features=scene.draw_features(len(indices)), indices=indices, weight=weight)


def _create_grid(indices: Array) -> Arguments:
    return dict(spatial_shape=(indices[:, 1:].max(axis=0) + 1).tolist())


def _create_2d_layer(scene: Scene) -> Arguments:
    """PillarNet's stages: the cell size doubles with the channels, from 0.1 m at 32 channels."""
    size = VOXEL_SIZE[0] * max(scene.channels // 32, 1)
    pillars = scene.compute_cells((size, size, np.inf)).take([0, 2, 3], axis=1)
    weight = scene.draw_values(3, 3, scene.channels, scene.channels)
    return _create_layer(scene, scene.find_distinct_sites(pillars), weight)


def _create_repeated_layer(scene: Scene) -> Arguments:
    """Two scenes merged into one sample, as in PTv3's batches: the scan and its mirror image."""
    mirrored = scene.sites.copy()
    mirrored[:, 3] = scene.grid[2] - 1 - mirrored[:, 3]
    layer = _create_layer(scene, np.vstack([scene.sites, mirrored]), subm_conv3d(scene)["weight"])
    return dict(layer, allow_duplicates=True)


def _register_site_form(name: str, create_layer: Callable[[Scene], Arguments]) -> None:
    """Register the programs `subm_conv_<name>` and `sparse_conv_<name>`."""

    def create_strided_layer(scene: Scene) -> Arguments:
        layer = create_layer(scene)
        return layer | _create_grid(layer["indices"]) | DOWNSAMPLING

    register_program(f"subm_conv_{name}", create_layer, WORKLOADS["subm_conv3d"].run)
    register_program(f"sparse_conv_{name}", create_strided_layer, WORKLOADS["sparse_conv3d"].run)


_register_site_form("2d", _create_2d_layer)
_register_site_form("repeated", _create_repeated_layer)


def _run_down_and_up(api: Any, indices: Array, weight: Array, **attributes: Any) -> Outputs:
    down = api.sparse_conv3d(indices=indices, weight=weight, **attributes)
    up = api.sparse_inverse_conv3d(down.features, down.indices, indices, weight, **DOWNSAMPLING)
    return {"features": up.features}


register_program("down_and_up", sparse_conv3d, _run_down_and_up)
register_program("down_and_up_pipeline", sparse_conv3d, as_pipeline(_run_down_and_up))

_SHAPES = ShapeRange((1, 256), max_scale=1.2, full_size_channels=16)
# The NumPy backend is several times slower than spconv.
_GRADIENT_SHAPES = replace(_SHAPES, max_scale=0.5)
_POOL_SCENE, _POOL_SHAPES = Scene(channels=128), ShapeRange((1, 256), full_size_channels=96)


def _create_width_targets(
    workload: str, narrow_goal: float, wide_goal: float, channel_counts: tuple[int, ...]
) -> list[Target]:
    """Return two rows, since the goal is lower where the matrix products dominate."""
    narrow = {"spconv": narrow_goal}, replace(_SHAPES, channels=(1, 32)), "C <= 32"
    wide = {"spconv": wide_goal}, replace(_SHAPES, channels=(33, 256)), "C > 32"
    return [
        create_street_target(workload, c, *(narrow if c <= 32 else wide)) for c in channel_counts
    ]


_CONVOLUTION_TARGETS = [
    *_create_width_targets("subm_conv3d", 5, 3, (16, 24, 48, 64)),
    *_create_width_targets("sparse_conv3d", 3, 2, (16, 64)),
    *(
        replace(target, interface=Interface.PIPELINE)
        for target in _create_width_targets("down_and_up_pipeline", 3, 2.5, (16, 64))
    ),
    *(create_street_target("sparse_inverse_conv3d", c, shapes=_SHAPES) for c in (16, 64)),
]
TARGETS = [
    *_CONVOLUTION_TARGETS,
    *_create_width_targets("down_and_up", 3, 2.5, (24, 48)),
    Target("sparse_conv3d_rulebook", "", STREET, shapes=ShapeRange(max_scale=1.2)),
    create_street_target("sparse_inverse_conv3d_img2col", 16, shapes=_GRADIENT_SHAPES),
    *(
        create_street_target(f"{kind}_conv3d_grad", c, shapes=_GRADIENT_SHAPES)
        for kind in ("subm", "sparse", "sparse_inverse")
        for c in (16, 64)
    ),
    *(
        create_street_target(name, c, shapes=ShapeRange((1, 256), 2, 96))
        for name, channel_counts in [
            ("subm_conv_2d", (32, 128, 256)),
            ("sparse_conv_2d", (32, 128)),
        ]
        for c in channel_counts
    ),
    *(
        create_street_target(name, 32, shapes=_GRADIENT_SHAPES)
        for name in ("subm_conv_repeated", "sparse_conv_repeated")
    ),
    create_street_target("sparse_conv_transpose3d", 64, shapes=_SHAPES),
    create_street_target("sparse_conv_transpose3d_grad", 64, shapes=_SHAPES),
    Target("sparse_pool3d", "100 x 14^3, C=128", _POOL_SCENE, shapes=_POOL_SHAPES),
    Target("sparse_pool3d_grad", "100 x 14^3, C=128", _POOL_SCENE, shapes=_POOL_SHAPES),
    *(
        create_http_target(replace(target, variant=""), {"spconv": 1})
        for target in _CONVOLUTION_TARGETS
        if target.scene.channels in (16, 64)
    ),
]

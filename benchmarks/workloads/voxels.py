"""Voxelization."""

import numpy as np

from benchmarks.scenes import VOXEL_SIZE, Scene
from benchmarks.workloads.registry import STREET, Arguments, Target, register_workload
from pointserve import ops


@register_workload
def dynamic_voxelize(scene: Scene, column_count: int = 3) -> Arguments:
    size = np.array(VOXEL_SIZE, np.float32).tolist()  # mmcv rounds it to float32.
    features = scene.draw_values(len(scene.xyz), scene.draw_integer(column_count, 3, 6) - 3)
    points = np.hstack([scene.xyz, features])
    return dict(points=points, voxel_size=size, coors_range=scene.extent)


@register_workload
def hard_voxelize(scene: Scene, column_count: int = 3) -> Arguments:
    return dict(
        dynamic_voxelize(scene, column_count),
        max_points=scene.draw_integer(5, 3, 10),
        max_voxels=min(len(scene.xyz), scene.scale_count(150_000)),
    )


@register_workload
def hard_voxelize_grad(scene: Scene) -> Arguments:
    arguments = hard_voxelize(scene)
    return dict(arguments, grad_out=scene.draw_values(*ops.hard_voxelize(**arguments).voxels.shape))


TARGETS = [
    Target("dynamic_voxelize", "", STREET),
    Target("hard_voxelize", "3 columns", STREET),
    Target("hard_voxelize", "5 columns", STREET, options={"column_count": 5}),
    Target("hard_voxelize_grad", "", STREET),
]

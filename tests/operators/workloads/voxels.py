import numpy as np

from pointserve import ops
from tests.operators.draw import INT32_MAX
from tests.operators.workloads.arrays import ones
from tests.operators.workloads.scenes import PILLARS, VOXELS


def generate_calls(scene):
    cloud = {"points": np.column_stack([scene.points, scene.features[:, :2]]), "batch": scene.batch}
    yield "dynamic_voxelize", {**cloud, **VOXELS}
    yield "dynamic_voxelize", {"points": scene.points, **PILLARS}
    yield "hard_voxelize", {**cloud, **VOXELS, "max_points": 5, "max_voxels": 10**6}
    pillars = {**cloud, **PILLARS, "max_points": 32, "max_voxels": 400}
    yield "hard_voxelize", pillars
    grad = scene.draw_values(*ops.hard_voxelize(**pillars, backend="numpy").voxels.shape)
    yield "hard_voxelize_grad", {"grad_out": grad, **pillars}


UNIT_GRID = {"voxel_size": (1, 1, 1), "coors_range": (0, 0, 0, 2, 2, 2)}


OVERSIZED_CALLS = [
    (
        "hard_voxelize",
        lambda: {"points": ones(1, 3), **UNIT_GRID, "max_points": INT32_MAX, "max_voxels": 1},
    ),
]
LONG_CALLS = []

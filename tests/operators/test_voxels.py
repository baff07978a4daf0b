import numpy as np
import pytest

from pointserve import ops
from tests.operators.draw import INT32_MAX, cast
from tests.operators.harness import assert_matches_oracle, assert_refused, call_oracle
from tests.operators.oracles import voxels as oracles


def draw_voxelization(draw):
    """Draw points in and around a grid, many of them within an ulp of a cell boundary."""
    rng, dtype, point_count = draw.rng, draw.draw_float_type(), draw.draw_size(200)
    size = rng.choice([0.05, 0.1, 0.16, 0.32, 1 / 3, 1, 4], 3)
    low = rng.choice([0, -3, -39.68, -75.2, 1000], 3)
    # A range need not be a whole number of cells.
    cells = rng.choice(draw.choose([1, 2, 3.4, 4.6], [1, 40, 1408], [5, 2**20, 2**30]), 3)
    positions = rng.uniform(0, cells, (draw.choose(3, 30, 200), 3))
    positions[:2] = draw.choose(positions[:2], [np.zeros(3), cells])
    boundaries = np.round(positions)[rng.integers(len(positions), size=point_count)]
    xyz = cast(
        low + (boundaries + rng.choice([0, 0, 0.5, 0.5, -0.3], (point_count, 3))) * size, dtype
    )
    xyz = np.nextafter(xyz, xyz + rng.integers(-1, 2, xyz.shape).astype(dtype))
    extra_columns = draw.draw_features((point_count, draw.choose(0, 1, 1, 2, 8, 14)), dtype)
    batch_ids = rng.choice(draw.choose([0, 1], [0, 3, 4, INT32_MAX]), point_count)
    return {
        "points": np.column_stack([draw.add_outliers(xyz), extra_columns]),
        "batch": draw.choose(
            None, None, None, np.sort(batch_ids), np.sort(batch_ids), batch_ids, np.array([2])
        ),
        "voxel_size": size.tolist(),
        "coors_range": [*low.tolist(), *(low + cells * size).tolist()],
    }


def test_dynamic_voxelize_matches_the_oracle(draw):
    assert_matches_oracle(oracles.dynamic_voxelize, draw, **draw_voxelization(draw))


def test_hard_voxelize_and_its_gradient_match_the_oracle(draw):
    arguments = draw_voxelization(draw) | {
        "max_points": draw.choose(1, 2, 5, 35),
        "max_voxels": draw.choose(1, 4, 20, INT32_MAX),
    }
    assert_matches_oracle(oracles.hard_voxelize, draw, **arguments)
    grad = draw.draw_features(call_oracle(oracles.hard_voxelize, **arguments)["voxels"].shape)
    assert_matches_oracle(oracles.hard_voxelize_grad, draw, grad_out=grad, **arguments)


def test_dynamic_voxelize_drops_a_point_that_rounds_past_the_range(backend):
    """Covers the symptom of open-mmlab/mmdetection3d#1633."""
    points = np.float32([(1, 39.999996, 0), (1, 0, 0)])
    grid = {"voxel_size": (0.05, 0.05, 0.05), "coors_range": (-40, -40, -40, 40, 40, 40)}
    coors = ops.dynamic_voxelize(points, **grid, backend=backend).coors
    assert coors.tolist() == [[-1, -1, -1], [800, 800, 820]]

    mean = {"reduce_type": "mean", "backend": backend}
    voxels = ops.dynamic_scatter(points, coors, **mean)
    assert voxels.voxel_feats.tolist() == [[1, 0, 0]]
    means = ops.scatter_mean(points, voxels.point_to_voxel, backend=backend)
    assert means.out.tolist() == [[1, 0, 0]]
    grad = ops.dynamic_scatter_grad([[1, 2, 3]], voxels.point_to_voxel, **mean)
    assert grad.grad_feats.tolist() == [[0, 0, 0], [1, 2, 3]]


GRID = {"points": np.zeros((3, 4)), "voxel_size": (1, 1, 1), "coors_range": (0, 0, 0, 4, 4, 4)}
VALID_ARGUMENTS = {
    "dynamic_voxelize": GRID,
    "hard_voxelize": {**GRID, "max_points": 2, "max_voxels": 2},
}
INVALID_VALUES = [
    ("points", np.zeros((3, 2)), None),
    ("batch", [0, 0], None),
    ("batch", [0, -2, 0], 1),
    ("batch", [0, 0, 2**31], 2),
    ("voxel_size", (1, 0, 1), None),
    ("voxel_size", (1, -1, 1), None),
    ("voxel_size", (1, np.nan, 1), None),
    ("voxel_size", (1, 1), None),
    ("coors_range", (0, 0, 0, 4, 4), None),
    ("coors_range", (0, 0, 0, 4, np.inf, 4), None),
    ("coors_range", (0, 4, 0, 4, 0, 4), None),
]


@pytest.mark.parametrize(
    ("name", "field", "value", "row"),
    [
        *[(name, *invalid) for name in VALID_ARGUMENTS for invalid in INVALID_VALUES],
        ("hard_voxelize", "max_points", -1, None),
        ("hard_voxelize", "max_voxels", -1, None),
    ],
)
def test_invalid_arguments_are_refused(name, field, value, row):
    assert_refused(name, VALID_ARGUMENTS[name] | {field: value}, field, row)


def test_hard_voxelize_grad_refuses_a_gradient_of_another_shape():
    arguments = {**VALID_ARGUMENTS["hard_voxelize"], "grad_out": np.zeros((2, 2, 4))}
    assert_refused("hard_voxelize_grad", arguments, "grad_out")

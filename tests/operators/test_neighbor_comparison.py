"""The comparison rules accept what rounding or a tie explains, and nothing else."""

import numpy as np
import pytest

from pointserve.testing import assert_outputs_close

BELOW_TWO = np.nextafter(np.float32(2), 0)

DILATED = {"x": np.float32([[BELOW_TWO], [0], [1], [2.5]]), "y": np.float32([[0]])}
DILATED |= {"r": 3, "min_radius": 2, "k": 3}

VOXELS = {
    "x": np.float32([[1, 0, 0], [2, 0, 0], [0, 1, 0], [0, 0, 0], [9, 0, 0]]),
    "x_sites": [[0, 0, 0, i] for i in (1, 0, 2, 3, 4)],
    "y": np.zeros((1, 3), np.float32),
    "y_sites": [[0, 0, 0, 2]],
    "max_range": 2,
    "r": 2,
    "k": 3,
}

LINE = np.float32([[5], [0], [1], [-1], [0.25]])
COUNTS = {"points": LINE, "ptr": [0, 1, 5], "counts": [1, 3]}
REPEATS = {"points": LINE[1:4], "num_points": 4, "allow_repeats": True}
MATRIX = {"points": np.square(LINE[1:] - LINE[1:].T), "num_points": 3, "precomputed": True}


@pytest.mark.parametrize(
    ("name", "arguments", "borderline", "incorrect"),
    [
        ("ball_query", DILATED, {"indices": [[0, 1, 3]]}, {"indices": [[1, 2, 3]]}),
        ("ball_query", DILATED, {"count": [3]}, {"count": [1]}),
        ("voxel_query", VOXELS, {"indices": [[0, 2, 3]]}, {"indices": [[1, 0, 3]]}),
        ("voxel_query", VOXELS, {"indices": [[0, 2, 3]]}, {"indices": [[0, 1, 2]]}),
        (
            "voxel_query",
            VOXELS | {"k": 4},
            {"indices": [[0, 2, 3, 0]]},
            {"indices": [[0, 2, 3, 4]]},
        ),
        ("voxel_query", VOXELS | {"k": 5}, {"count": [3]}, {"count": [5]}),
        ("furthest_point_sampling", COUNTS, [0, 1, 3, 2], [0, 1, 3, 4]),
        ("furthest_point_sampling", REPEATS, [0, 2, 1, 2], [0, 2, 2, 1]),
        ("furthest_point_sampling", MATRIX, [0, 2, 1], [0, 2, 3]),
    ],
)
def test_a_borderline_result_is_distinguished_from_an_incorrect_one(
    name, arguments, borderline, incorrect
):
    assert_outputs_close(name, borderline, allow_borderline=True, backend="numpy", **arguments)
    with pytest.raises(AssertionError):
        assert_outputs_close(name, borderline, backend="numpy", **arguments)
    with pytest.raises(AssertionError):
        assert_outputs_close(name, incorrect, allow_borderline=True, backend="numpy", **arguments)

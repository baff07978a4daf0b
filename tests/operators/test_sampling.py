import numpy as np
import pytest

from pointserve import ops
from tests.operators.draw import INT32_MAX, cast
from tests.operators.harness import assert_matches_oracle, assert_refused
from tests.operators.oracles import neighbors as oracles


def draw_arguments(draw, samples):
    """Return valid arguments for sampling from `samples`, with random options."""
    sizes = [len(sample) for sample in samples]
    ptr, batch = np.cumsum([0, *sizes]), np.repeat(np.arange(len(sizes)), sizes)
    forms = [{"ptr": ptr}, {"batch": batch}, *[{}] * (len(samples) == 1)]
    arguments = {"points": np.concatenate(samples), **draw.choose(*forms)}
    finite_rows = [np.flatnonzero(np.isfinite(sample).all(axis=1)) for sample in samples]
    limits = [min(len(rows), 200) for rows in finite_rows]
    if draw.draw_boolean(0.3):
        arguments["allow_repeats"], limits = True, [limit and limit + 5 for limit in limits]
    counts = np.array([draw.choose(limit, draw.draw_integer(0, limit)) for limit in limits])
    arguments |= draw.choose({"counts": counts}, {"num_points": int(counts.min())})
    if draw.draw_boolean(0.5):
        choices = [[*(first + rows), -1] for first, rows in zip(ptr, finite_rows, strict=False)]
        arguments["start"] = np.array([draw.choose(*rows) for rows in choices])
    return arguments


def test_sampling_matches_the_oracle(draw):
    dtype, dims = draw.draw_float_type(), draw.choose(1, 2, 3, 3, 3, 4, 19)
    max_size, sample_count = draw.choose(200, 200, 6000), draw.choose(1, 1, 2, 4)
    samples = [
        draw.draw_cloud(draw.draw_size(max_size), dims, dtype)[0] for _ in range(sample_count)
    ]
    assert_matches_oracle(oracles.furthest_point_sampling, draw, **draw_arguments(draw, samples))


def test_sampling_from_precomputed_distances_matches_the_oracle(draw):
    """The matrices are asymmetric, with ties and negative entries."""
    dtype, size = draw.draw_float_type(), draw.draw_size(70) + 1
    samples = [
        draw.draw_features((size, size), dtype, finite=True) for _ in range(draw.draw_integer(1, 3))
    ]
    arguments = draw_arguments(draw, samples)
    assert_matches_oracle(oracles.furthest_point_sampling, draw, **arguments, precomputed=True)


def test_precomputed_distances_give_the_picks_of_their_points(backend, rng):
    points = rng.integers(50, size=(4200, 2)).astype(np.float32)
    matrix = sum(np.square(column - column[:, None]) for column in points.T)
    options = {"num_points": len(points), "backend": backend}
    actual = ops.furthest_point_sampling(matrix, precomputed=True, **options).indices
    np.testing.assert_array_equal(actual, ops.furthest_point_sampling(points, **options).indices)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sampling_rounds_as_the_formula_does(draw, dtype):
    directions = draw.rng.normal(0, 1, (200, 3))
    sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    points = cast(np.vstack([np.zeros(3), sphere]) + draw.rng.normal(0, 0.1, 3), dtype)
    assert_matches_oracle(oracles.furthest_point_sampling, draw, points=points, num_points=8)


@pytest.mark.parametrize(
    ("change", "field", "row"),
    [
        ({"num_points": 4}, "num_points", None),
        ({"num_points": -1}, "num_points", None),
        ({"num_points": None}, "num_points", None),
        ({"ptr": [0, 2, 4]}, "num_points", None),
        ({"ptr": [0, 0, 4]}, "num_points", None),
        ({"ptr": [0, 2, 3, 4], "allow_repeats": True}, "num_points", None),
        ({"batch": [0, 0, 0, INT32_MAX]}, "num_points", None),
        ({"batch": [0, 1, 1, 0]}, "batch", 3),
        ({"ptr": [0, 5]}, "ptr", None),
        ({"points": np.zeros((4, 0))}, "points", None),
        ({"counts": [2]}, "counts", None),
        ({"num_points": None, "counts": [1, 1]}, "counts", None),
        ({"num_points": None, "counts": [-1]}, "counts", 0),
        ({"num_points": None, "counts": [2, 2], "ptr": [0, 2, 4]}, "counts", 1),
        ({"num_points": None, "counts": [1], "batch": [0, 0, 0, 1]}, "batch", 3),
        ({"start": [0, 0]}, "start", None),
        ({"start": [2]}, "start", 0),
        ({"start": [4]}, "start", 0),
        ({"start": [-2]}, "start", 0),
        ({"start": [0, 1], "ptr": [0, 2, 4], "num_points": 1}, "start", 1),
        ({"precomputed": True}, "points", None),
        ({"precomputed": True, "points": [[0, 1], [np.nan, 0]]}, "points", 1),
        ({"precomputed": True, "points": [[0]]}, "num_points", None),
    ],
)
def test_sampling_refuses_invalid_input(change, field, row):
    valid = {"points": [[0, 0, 0], [1, 0, 0], [2, np.nan, 0], [3, 0, 0]], "num_points": 2}
    assert_refused("furthest_point_sampling", valid | change, field, row)

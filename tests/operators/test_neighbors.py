import numpy as np
import pytest

from pointserve import LimitError, ops
from pointserve.core.memory import MIB
from pointserve.core.tiling import NUMPY_TILE_ELEMENTS
from tests.operators.draw import INT32_MAX, cast
from tests.operators.harness import (
    assert_gradient,
    assert_matches_oracle,
    assert_refused,
    run_with_settings,
)
from tests.operators.oracles import neighbors as oracles
from tests.support.memory import measure_memory


def draw_clouds(draw):
    """Return the tensors of a search, and a radius that often has points on its boundary."""
    dtype, dims = draw.draw_float_type(), draw.choose(1, 2, 3, 3, 3, 3, 4, 7, 17)
    x_count, y_count = draw.draw_size(draw.choose(300, 300, 6000)), draw.draw_size(40)
    points, step = draw.draw_cloud(x_count + y_count, dims, dtype)
    x, y = points[:x_count], cast(points[x_count:], draw.draw_second_dtype(dtype))
    if draw.draw_boolean(0.2):
        x = y = x[:100]
    tensors = {"x": x, "y": y}
    if draw.draw_boolean(0.5):
        sample_count = draw.choose(1, 2, 5, 30)
        forms = draw.choose(*[(a, b) for a in ("ptr", "batch") for b in ("ptr", "batch")])
        spacing = 1 if "ptr" in forms else draw.choose(1, INT32_MAX // sample_count)
        for side, form in zip("xy", forms, strict=True):
            ptr = draw.draw_offsets(len(tensors[side]), sample_count)
            ids = np.repeat(np.arange(sample_count) * spacing, np.diff(ptr))
            tensors[f"{form}_{side}"] = ptr if form == "ptr" else ids
    radii = [step * steps for steps in (1, 2, 3, 5, 2**0.5, 3**0.5, 0.01, 40)]
    return tensors, draw.choose(*radii, *radii, 0, 1e30, 1e300)


def test_radius_matches_the_oracle(draw):
    tensors, r = draw_clouds(draw)
    max_count = draw.choose(None, None, None, 0, 1, 3, 16, 33, 2**62)
    assert_matches_oracle(oracles.radius, draw, **tensors, r=r, max_num_neighbors=max_count)


def test_ball_query_matches_the_oracle(draw):
    tensors, r = draw_clouds(draw)
    k, min_radius = draw.choose(1, 2, 5, 16, 33, 400), r * draw.choose(0, 0, 0.5, 2 / 3, 1, 2)
    assert_matches_oracle(oracles.ball_query, draw, **tensors, r=r, k=k, min_radius=min_radius)


def test_knn_matches_the_oracle(draw):
    tensors, _ = draw_clouds(draw)
    assert_matches_oracle(
        oracles.knn, draw, **tensors, k=draw.choose(1, 2, 3, 8, 16, 17, 33, 70, 400)
    )


def test_knn_with_hundreds_of_neighbors_matches_the_oracle(draw):
    points, _ = draw.draw_cloud(
        draw.choose(300, 3000), draw.choose(2, 3, 5), draw.draw_float_type()
    )
    k = draw.choose(256, 600, 2048, 2049, 2500, 4000)
    assert_matches_oracle(oracles.knn, draw, x=points, y=points[::200], k=k)


def test_knn_runs_its_numba_kernel_for_a_large_k(rng):
    points = rng.random((2000, 3), np.float32)
    stages = ops.knn(points, points[:40], k=600, backend="numba").tiling.stages
    assert {"split", "search"} <= {stage.name for stage in stages}
    assert {stage.kernels for stage in stages} == {"numba"}


def test_knn_sorts_the_neighbors_of_one_query_in_blocks(rng):
    """There are more neighbors than NumPy sorts between two checkpoints, and many ties."""
    x = rng.integers(1000, size=(NUMPY_TILE_ELEMENTS + 1000, 1)).astype(np.float32)
    indices = ops.knn(x, [[0]], k=len(x) - 10, backend="numba").indices
    np.testing.assert_array_equal(indices[0], x[:, 0].argsort(kind="stable")[:-10])


def test_knn_grad_matches_the_oracle(draw):
    dtype, dims, k = draw.draw_float_type(), draw.choose(1, 2, 3, 3, 17), draw.choose(0, 1, 3, 20)
    x, y = (draw.draw_features((draw.draw_size(), dims), dtype, finite=True) for _ in range(2))
    grad_out = draw.draw_features((len(y), k), dtype, finite=True)
    indices = draw.draw_group_index((len(y), k), len(x))
    grad_out[indices < 0] = np.inf
    assert_matches_oracle(oracles.knn_grad, draw, grad_out=grad_out, x=x, y=y, indices=indices)


def test_knn_grad_matches_finite_differences(backend, rng):
    x, y, grad_out = rng.normal(size=(9, 4)), rng.normal(size=(5, 4)), rng.normal(size=(5, 3))
    result = ops.knn_grad(grad_out, x, y, ops.knn(x, y, k=3).indices, backend=backend)
    assert_gradient(result.grad_x, lambda x: ops.knn(x, y, k=3).dist2, x, grad_out)
    assert_gradient(result.grad_y, lambda y: ops.knn(x, y, k=3).dist2, y, grad_out)


def test_knn_grad_refuses_an_index_out_of_range():
    arguments = {"grad_out": [[1], [1]], "x": [[0]], "y": [[1], [2]], "indices": [[0], [1]]}
    assert_refused("knn_grad", arguments, "indices", row=1)


def test_voxel_query_matches_the_oracle(draw):
    dtype, extent = draw.draw_float_type(), draw.choose(2, 6, 12)
    origin = np.array([0, 1, 1, 1]) * draw.choose(0, 0, INT32_MAX - extent - 3)
    high = np.array([draw.choose(1, 3), extent, extent, extent])
    sites = np.unique(draw.rng.integers(high, size=(draw.draw_size(1500), 4)), axis=0)
    y_sites = origin + draw.rng.integers([-1, -3, -3, -3], high + 3, (draw.draw_size(60), 4))
    points, step = draw.draw_cloud(len(sites) + len(y_sites), 3, dtype)
    assert_matches_oracle(
        oracles.voxel_query,
        draw,
        x=points[: len(sites)],
        x_sites=origin + draw.rng.permutation(sites),
        y=points[len(sites) :],
        y_sites=draw.overwrite_entries(y_sites, [-INT32_MAX - 1, INT32_MAX], 0.02),
        max_range=draw.choose(draw.draw_axis_values(0, 4), draw.draw_axis_values(1, 4), INT32_MAX),
        r=draw.choose(0, step, 3 * step, 5 * step, 40 * step, 1e300),
        k=draw.choose(0, 1, 5, 16, 16, 200),
    )


@pytest.mark.parametrize(
    ("change", "field", "row"),
    [
        ({"x_sites": [[0, 0, 0, 1], [0, 0, 0, 1]]}, "x_sites", 1),
        ({"x_sites": [[0, 0, 0, 1], [0, -1, 0, 1]]}, "x_sites", 1),
        ({"y_sites": [[0, 0, 0]]}, "y_sites", None),
        ({"max_range": (1, -1, 1)}, "max_range", None),
    ],
)
def test_voxel_query_refuses_invalid_input(change, field, row):
    valid = {"x": np.zeros((2, 3)), "x_sites": [[0, 0, 0, 0], [0, 0, 0, 1]], "y": np.zeros((1, 3))}
    valid |= {"y_sites": [[0, 0, 0, 0]], "max_range": 1, "r": 1, "k": 2}
    assert_refused("voxel_query", valid | change, field, row)


@pytest.mark.parametrize("cell", [2**38, -(2**38), 2**39, 2**45, -(2**52)])
def test_radius_matches_the_oracle_at_large_cell_indices(draw, cell):
    x = cell * 2 * (1 + 2**-10) + draw.rng.uniform(-9, 9, (200, 1))
    assert_matches_oracle(oracles.radius, draw, x=x, y=x[::4], r=1)


@pytest.mark.parametrize("max_count", [None, 5])
def test_radius_finds_hits_anywhere_in_a_large_cell(draw, max_count):
    """The points ascend, so a query's hits begin after many chunks of its cell have none."""
    x = np.sort(draw.rng.uniform(0, 4, (3000, 1)), axis=0)
    y = draw.rng.uniform(-1, 5, (20, 1))
    assert_matches_oracle(oracles.radius, draw, x=x, y=y, r=1, max_num_neighbors=max_count)


def test_radius_on_one_point_samples_stays_within_the_memory_budget(backend):
    points, batch = np.zeros((10**6, 3), np.float32), np.arange(10**6, dtype=np.int32)
    arguments = {"x": points, "y": points, "batch_x": batch, "batch_y": batch, "r": 1}
    run_with_settings(
        "radius", {"x": points[:1], "y": points[:1], "r": 1}, backend, memory_limit=8 * MIB
    )
    with measure_memory() as get_peak:
        with pytest.raises(LimitError):
            run_with_settings("radius", arguments, backend, memory_limit=8 * MIB)
        assert get_peak() < 9 * MIB


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_radius_rounds_as_the_formula_does(draw, dtype):
    """On a sphere, fused or reordered arithmetic changes the result."""
    center, r = draw.rng.normal(0, 1, (1, 3)), draw.rng.uniform(0.5, 3)
    directions = draw.rng.normal(0, 1, (300, 3))
    sphere = center + r * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    x, y = sphere.astype(dtype), center.astype(dtype)
    assert_matches_oracle(oracles.radius, draw, x=x, y=y, r=r)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_knn_rounds_as_the_formula_does(draw, dtype):
    directions = draw.rng.normal(0, 1, (200, 3))
    sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    points = (np.vstack([np.zeros(3), sphere]) + draw.rng.normal(0, 0.1, 3)).astype(dtype)
    assert_matches_oracle(oracles.knn, draw, x=points, y=points[:1], k=20)


def test_radius_cap_keeps_the_lowest_indices_not_the_nearest(backend):
    """Covers the symptom of pyg-team/pytorch_geometric#9036."""
    x = [(i, 0) for i in range(40)]
    edges = ops.radius(x, [(39, 0)], r=100, max_num_neighbors=3, backend=backend).edges
    assert edges.tolist() == [[0, 0, 0], [0, 1, 2]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_radius_excludes_its_boundary(backend, dtype):
    """Covers the symptom of rusty1s/pytorch_cluster#96."""
    x, y = np.array([(3, 4), (3, 3.99)], dtype), np.zeros((1, 2), dtype)
    assert ops.radius(x, y, r=5, backend=backend).edges.tolist() == [[0], [1]]


@pytest.mark.parametrize("sign", [1, -1])
def test_radius_finds_a_point_once_at_the_limit_of_float64(backend, sign):
    x = [[0], [0], [0], [0], [sign * np.finfo(np.float64).max]]
    for r in np.arange(1, 101) * 1e298:
        assert ops.radius(x, x[4:], r=r, backend=backend).edges.tolist() == [[0], [4]], r


def test_radius_refuses_unsorted_batch_ids():
    """Covers the symptom of pyg-team/pytorch_geometric#10254."""
    points, batch = [[0], [1], [20], [21]], [0, 1, 0, 1]
    arguments = {"x": points, "y": points, "batch_x": batch, "batch_y": batch, "r": 5}
    assert_refused("radius", arguments, "batch_x", row=2)


SEARCHES = {"radius": {"r": 1}, "ball_query": {"r": 1, "k": 2}, "knn": {"k": 2}}


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.parametrize(
    ("change", "field", "row"),
    [
        ({"x": np.zeros(4)}, "x", None),
        ({"y": np.zeros((2, 2))}, "y", None),
        ({"x": np.zeros((4, 0)), "y": np.zeros((2, 0))}, "x", None),
        ({"ptr_x": [0, 4]}, "ptr_y", None),
        ({"batch_y": [0, 0]}, "ptr_x", None),
        ({"ptr_x": [0, 4], "batch_x": [0] * 4, "ptr_y": [0, 2]}, "batch_x", None),
        ({"ptr_x": [0, 3], "ptr_y": [0, 2]}, "ptr_x", None),
        ({"ptr_x": [1, 4], "ptr_y": [0, 2]}, "ptr_x", None),
        ({"ptr_x": [0, 9, 4], "ptr_y": [0, 1, 2]}, "ptr_x", 2),
        ({"ptr_x": [0, 1, 4], "ptr_y": [0, 2]}, "ptr_y", None),
        ({"ptr_x": [0, 4], "batch_y": [0, 1]}, "batch_y", 1),
        ({"batch_x": [0] * 4, "batch_y": [1, 0]}, "batch_y", 1),
        ({"batch_x": [-2, 0, 0, 0], "batch_y": [0, 0]}, "batch_x", 0),
        ({"batch_x": [0, 0, 2**32, 2**32], "batch_y": [0, 0]}, "batch_x", 2),
        ({"batch_x": [0.0] * 4, "batch_y": [0, 0]}, "batch_x", None),
        ({"batch_x": [0] * 3, "batch_y": [0, 0]}, "batch_x", None),
    ],
)
def test_searches_refuse_invalid_tensors(name, change, field, row):
    valid = {"x": np.zeros((4, 3)), "y": np.zeros((2, 3)), **SEARCHES[name]}
    assert_refused(name, valid | change, field, row)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        *[(name, "r", r) for name in ("radius", "ball_query") for r in (-1, np.nan, np.inf, "1")],
        *[(name, "k", k) for name in ("knn", "ball_query") for k in (-1, 1.5, None)],
        ("radius", "max_num_neighbors", -1),
        ("ball_query", "min_radius", -1),
    ],
)
def test_searches_refuse_invalid_attributes(name, field, value):
    valid = {"x": np.zeros((4, 3)), "y": np.zeros((2, 3)), **SEARCHES[name]}
    assert_refused(name, valid | {field: value}, field)

"""Inputs that are too large for the oracles, on which the Numba kernels take other paths."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointserve import ops
from pointserve.operators import OPERATORS
from tests.operators.harness import (
    annotate_failure,
    assert_outputs_match,
    describe_call,
    run_operator,
    run_with_settings,
)
from tests.operators.workloads import get_calls
from tests.operators.workloads.scenes import SCENES, get_scene


def has_float_sums(name, arguments):
    """Return whether the backends may round differently. All else must agree in every bit."""
    operator = OPERATORS[name]
    attrs = operator.bind_attributes(
        {k: v for k, v in arguments.items() if k in operator.attribute_names}
    )
    if reduction := operator.get_reduction(attrs):
        return reduction not in ("max", "min")
    is_exact_family = operator.family.endswith(("neighbors", "voxels", "glue"))
    return not is_exact_family or name == "linear" or name.endswith("_grad")


def get_bits(outputs):
    return {key: value.tobytes() for key, value in outputs.items()}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("scene_name", SCENES)
def test_numba_agrees_with_numpy_and_with_itself(scene_name, name):
    tolerance = 1e-12 if get_scene(scene_name).dtype == np.float64 else 1e-5
    for arguments in get_calls(scene_name, name):
        with annotate_failure(describe_call(name, arguments, "numba")):
            actual, reference = (
                run_operator(name, arguments, "numba"),
                run_with_settings(name, arguments, "numpy"),
            )
            assert_outputs_match(actual, reference, tolerance * has_float_sums(name, arguments))
            for threads in 1, 2, 5:
                repeated = run_with_settings(name, arguments, "numba", threads=threads)
                same_bits = get_bits(repeated) == get_bits(actual)
                assert same_bits, f"other bits on {threads} threads"


@pytest.mark.parametrize("name", OPERATORS)
def test_numpy_gives_the_same_bits_at_every_thread_count(name):
    for arguments in get_calls("batched", name):
        one, five = (
            run_with_settings(name, arguments, "numpy", threads=threads) for threads in (1, 5)
        )
        same_bits = get_bits(one) == get_bits(five)
        assert same_bits, describe_call(name, arguments, "numpy")


def test_concurrent_calls_give_the_sequential_results():
    calls = [(name, arguments) for name in OPERATORS for arguments in get_calls("scan", name)]

    def hash_outputs(call):
        return hash(tuple(get_bits(run_with_settings(*call, "numba", threads=2)).values()))

    sequential = list(map(hash_outputs, calls))
    with ThreadPoolExecutor(4) as executor:
        concurrent = executor.map(hash_outputs, [call for call in calls for _ in range(3)])
    assert np.reshape(list(concurrent), (-1, 3)).T.tolist() == [sequential] * 3


@pytest.mark.parametrize("scene_name", SCENES)
@pytest.mark.parametrize(
    ("name", "attributes"),
    [("knn", {"k": 16}), ("ball_query", {"r": 0.75, "k": 32})],
    ids=["knn", "ball_query"],
)
def test_a_cloud_searched_with_itself(scene_name, name, attributes):
    """NumPy checks a few of the queries, since all would take it seconds."""
    x, batch = get_scene(scene_name).points, get_scene(scene_name).batch
    is_sampled = np.random.default_rng(0).random(len(x)) < 60 / len(x)
    every_query = {"x": x, "y": x, "batch_x": batch, "batch_y": batch, **attributes}
    few_queries = every_query | {
        "y": x[is_sampled],
        "batch_y": None if batch is None else batch[is_sampled],
    }
    actual = run_with_settings(name, every_query, "numba", threads=5)
    picked = {key: value[is_sampled] for key, value in actual.items()}
    assert_outputs_match(picked, run_with_settings(name, few_queries, "numpy"), tolerance=0)


@pytest.mark.parametrize("scene_name", SCENES)
def test_radius_of_a_cloud_with_itself_is_ball_query_unpadded(scene_name):
    x, batch = get_scene(scene_name).points, get_scene(scene_name).batch
    clouds = {"x": x, "y": x, "batch_x": batch, "batch_y": batch, "r": 0.75, "backend": "numba"}
    balls = ops.ball_query(**clouds, k=32)
    query, slot = np.nonzero(np.arange(32) < balls.count[:, None])
    edges = ops.radius(**clouds, max_num_neighbors=32).edges
    np.testing.assert_array_equal(edges, [query, balls.indices[query, slot]])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["scatter_max", "scatter_mean"])
def test_a_million_rows_in_few_groups(rng, name, channels):
    """Such a reduction runs in many parts, and a tie between two of them goes to the earlier."""
    src = rng.integers(50, size=(1_000_000, channels)).astype(np.float32)
    src[rng.integers(len(src), size=3000), 0] = np.nan
    arguments = {"src": src, "index": rng.integers(-1, 5000, len(src), np.int32)}
    actual, reference = (
        run_with_settings(name, arguments, backend) for backend in ("numba", "numpy")
    )
    assert_outputs_match(actual, reference, tolerance=1e-6 * has_float_sums(name, arguments))


ROW_COUNT = 10_000_000
TENTH = float(np.float32(0.1))


def _broadcast_value(value, dtype, *shape):
    return np.broadcast_to(dtype(value), shape)


def _fill_tenths(*shape):
    return _broadcast_value(TENTH, np.float32, *shape)


def _fill_zeros(*shape):
    return _broadcast_value(0, np.int32, *shape)


CELLS = (ROW_COUNT // 1000, 10, 10, 10, 1)
LARGE_SUMS = {
    "scatter_add": (
        {"src": _fill_tenths(ROW_COUNT), "index": _fill_zeros(ROW_COUNT)},
        ROW_COUNT * TENTH,
    ),
    "scatter_mean": ({"src": _fill_tenths(ROW_COUNT, 1), "index": _fill_zeros(ROW_COUNT)}, TENTH),
    "dynamic_scatter": (
        {
            "feats": _fill_tenths(ROW_COUNT // 10, 4),
            "coors": _fill_zeros(ROW_COUNT // 10, 3),
            "reduce_type": "mean",
        },
        TENTH,
    ),
    "roiaware_pool3d": (
        {
            "rois": [[0, 0, 0, 1, 1, 1, 0]],
            "pts": _fill_tenths(ROW_COUNT // 10, 3),
            "pts_feature": _fill_tenths(ROW_COUNT // 10, 1),
            "out_size": 1,
            "mode": "avg",
        },
        TENTH,
    ),
    "roiaware_maxpool3d_grad": (
        {"argmax": _fill_zeros(*CELLS), "grad_out": _fill_tenths(*CELLS), "npoints": 1},
        ROW_COUNT * TENTH,
    ),
    "reduce": ({"a": _fill_tenths(ROW_COUNT, 2), "op": "sum", "axis": 0}, ROW_COUNT * TENTH),
}


@pytest.mark.parametrize("name", LARGE_SUMS)
def test_a_sum_over_millions_stays_accurate(backend, name):
    """A plain float32 loop is 9% off after ten million, and 1% after one."""
    arguments, exact = LARGE_SUMS[name]
    total, *_ = run_with_settings(name, arguments, backend).values()
    np.testing.assert_allclose(total, exact, rtol=1e-5)


def test_grad_bias_over_many_sites_stays_accurate(backend):
    sites = np.argwhere(np.ones((1, 60, 60, 60)))
    tenths, weight = _fill_tenths(len(sites), 2), _fill_tenths(1, 1, 1, 2, 2)
    grad_bias = ops.subm_conv3d_grad(tenths, tenths, sites, weight, backend=backend).grad_bias
    np.testing.assert_allclose(grad_bias, len(sites) * TENTH, rtol=1e-5)

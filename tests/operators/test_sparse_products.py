"""The Numba products: skipping zero features, and summing a weight gradient in segments."""

import numpy as np
import pytest

from pointserve import ops
from pointserve.kernels.numba.sparse_conv import microkernels
from tests.operators.harness import run_with_settings


def create_layer(rng, site_count, c_in, c_out, dtype=np.float32, density=0.2):
    """Return the arguments of `subm_conv3d` on shuffled 2-D sites, and a `grad_out`."""
    side = int(np.sqrt(2 * site_count)) + 1
    cells = rng.choice(side * side, site_count, replace=False)
    features = rng.normal(size=(site_count, c_in)) * (rng.random((site_count, c_in)) < density)
    layer = {
        "features": features.astype(dtype),
        "indices": np.column_stack(np.unravel_index(cells, (1, side, side))),
        "weight": rng.normal(size=(3, 3, c_in, c_out)).astype(dtype),
    }
    return layer, rng.normal(size=(site_count, c_out)).astype(dtype)


def compute_products(layer, grad_out, backend):
    forward = ops.subm_conv3d(**layer, backend=backend)
    backward = ops.subm_conv3d_grad(grad_out, **layer, outputs=["grad_weight"], backend=backend)
    return forward.features, backward.grad_weight


def skips_zeros(layer):
    stages = ops.subm_conv3d(**layer, backend="numba").tiling.stages
    return "nonzeros" in [stage.name for stage in stages]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("c_in", "c_out"), [(24, 1), (32, 32), (63, 48), (64, 64), (65, 100), (130, 96), (200, 129)]
)
def test_skipping_zeros_changes_no_value(monkeypatch, rng, dtype, c_in, c_out):
    layer, grad_out = create_layer(rng, 700, c_in, c_out, dtype, density=0.1)
    monkeypatch.setattr(microkernels, "_SPARSE_ROW_COST", 0)
    assert skips_zeros(layer)
    sparse = compute_products(layer, grad_out, "numba")
    monkeypatch.setattr(microkernels, "_SPARSE_ROW_COST", np.inf)
    assert not skips_zeros(layer)
    dense, reference = (compute_products(layer, grad_out, name) for name in ("numba", "numpy"))
    for actual, identical, close in zip(sparse, dense, reference, strict=True):
        np.testing.assert_array_equal(actual, identical)
        np.testing.assert_allclose(actual, close, atol=2000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("density", [0.2, 1])
def test_zeros_are_skipped_only_if_there_are_enough(rng, density):
    assert skips_zeros(create_layer(rng, 100, 64, 64, density=density)[0]) == (density < 1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["features", "weight", "grad_out"])
def test_a_value_that_is_not_finite_propagates_through_zero_features(rng, name, value):
    layer, grad_out = create_layer(rng, 100, 64, 64)
    {**layer, "grad_out": grad_out}[name].flat[-1] = value
    actual, expected = (compute_products(layer, grad_out, each) for each in ("numba", "numpy"))
    assert not all(np.isfinite(array).all() for array in expected)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-3)


@pytest.mark.parametrize("density", [0.1, 1])
def test_a_weight_gradient_of_several_segments_is_independent_of_the_threads(rng, density):
    layer, grad_out = create_layer(rng, 17_000, 70, 37, density=density)
    arguments = {**layer, "grad_out": grad_out, "outputs": ["grad_weight"]}
    one_thread, five_threads, reference = (
        run_with_settings("subm_conv3d_grad", arguments, backend, threads=threads)["grad_weight"]
        for backend, threads in [("numba", 1), ("numba", 5), ("numpy", 1)]
    )
    np.testing.assert_array_equal(one_thread, five_threads)
    np.testing.assert_allclose(one_thread, reference, atol=5e-3)

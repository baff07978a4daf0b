import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pointserve import ops
from tests.peers.remote import call_peer, in_peer_process

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def pillars(xyz):
    cells = np.floor(xyz / [0.32, 0.32, 1000]).astype(np.int64)
    return cells - cells.min(axis=0)


@in_peer_process
def differentiate_scatter(function_name, src, index, grad_out, **options):
    """Return torch_scatter's result and gradient in float64, so that only our rounding differs."""
    import torch_scatter

    src = src.double().requires_grad_()
    result = getattr(torch_scatter, function_name)(src, index, **options)
    (result[0] if isinstance(result, tuple) else result).backward(grad_out)
    return result, src.grad


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("reduce_type", ["sum", "mean", "max"])
def test_dynamic_scatter_agrees_with_torch(backend, pillars, rng, reduce_type):
    feats = rng.standard_normal((len(pillars), 5), np.float32)
    options = {"reduce_type": reduce_type, "backend": backend}
    actual = ops.dynamic_scatter(feats, pillars, return_argmax=True, **options)
    voxels, index, count = call_peer("torch.unique", pillars, True, True, True, dim=0)
    grad = rng.standard_normal((len(voxels), 5), np.float32)
    out, grad_in = differentiate_scatter("scatter", feats, index, grad, dim=0, reduce=reduce_type)
    assert_array_equal(actual.voxel_coors, voxels)
    assert_array_equal(actual.point_to_voxel, index)
    assert_array_equal(actual.count, count)
    assert_close(actual.voxel_feats, out)
    backward = ops.dynamic_scatter_grad(grad, actual.point_to_voxel, actual.argmax, **options)
    assert_close(backward.grad_feats, grad_in)


@pytest.mark.parametrize(
    ("shape", "index_shape", "dim"),
    [
        ((50_000,), (50_000,), 0),
        ((20_000, 17), (20_000,), 0),
        ((20_000, 4), (20_000, 1), 0),
        ((3, 900, 5), (900,), 1),
        ((3, 900, 5), (3, 900), -2),
        ((3, 900, 5), (3, 900, 5), 1),
        ((900, 4, 6), (900, 4), 0),
        ((2, 3, 90, 4), (2, 1, 90, 4), 2),
        ((2, 3, 90, 4), (1, 1, 90, 1), 2),
    ],
)
def test_scatters_agree_with_torch_scatter(backend, rng, shape, index_shape, dim):
    src, group_count = rng.standard_normal(shape, np.float32), shape[dim] // 3
    index, options = rng.integers(group_count, size=index_shape), {"dim": dim, "backend": backend}
    # torch_scatter's mean counts a negative dim from the index, and its sum from src.
    peer_options = {"dim": dim % len(shape), "dim_size": group_count}

    total = ops.scatter_add(src, index, dim_size=group_count, **options).out
    grad = rng.standard_normal(total.shape, np.float32)
    assert_close(total, differentiate_scatter("scatter_add", src, index, grad, **peer_options)[0])

    actual = ops.scatter_mean(src, index, dim_size=group_count, **options)
    out, grad_in = differentiate_scatter("scatter_mean", src, index, grad, **peer_options)
    assert_close(actual.out, out)
    assert_close(ops.scatter_mean_grad(grad, index, actual.count, **options).grad_in, grad_in)

    peer_arguments = src.astype(float), index, dim % len(shape), grad.astype(float)
    out = call_peer("torch_scatter.scatter_mean", *peer_arguments)
    assert_close(ops.scatter_mean(src, index, grad, **options).out, out)

    for name in "scatter_max", "scatter_min":
        actual_out, actual_argmax = getattr(ops, name)(src, index, dim_size=group_count, **options)
        (out, argmax), grad_in = differentiate_scatter(name, src, index, grad, **peer_options)
        assert_array_equal(actual_out, out)
        assert_array_equal(actual_argmax, np.where(argmax < shape[dim], argmax, -1))
        backward = ops.scatter_max_grad(grad, actual_argmax, size=shape[dim], **options)
        assert_close(backward.grad_in, grad_in)

        actual_out, actual_argmax = getattr(ops, name)(src, index, grad, **options)
        out, argmax = call_peer(f"torch_scatter.{name}", *peer_arguments)
        assert_array_equal(actual_out, out)
        assert_array_equal(actual_argmax, np.where(argmax < shape[dim], argmax, -1))

    softmax, grad = ops.scatter_softmax(src, index, **options).out, src[::-1].copy()
    out, grad_in = differentiate_scatter("scatter_softmax", src, index, grad, **peer_options)
    assert_close(softmax, out)
    assert_close(ops.scatter_softmax_grad(grad, softmax, index, **options).grad_in, grad_in)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_segment_csr_agrees_with_torch_scatter(backend, rng, reduce):
    src, grad = (rng.standard_normal((size, 11), np.float32) for size in (20_000, 5_000))
    ptr = np.sort([0, *rng.integers(len(src), size=len(grad) - 1), len(src)])
    options = {"reduce": reduce, "backend": backend}
    out, grad_src = differentiate_scatter("segment_csr", src, ptr, grad, reduce=reduce)
    assert_close(ops.segment_csr(src, ptr, **options).out, out)
    assert_close(ops.segment_csr_grad(grad, src, ptr, **options).grad_src, grad_src)


@pytest.mark.parametrize("column_count", [1, 2, 3])
def test_unique_voxel_agrees_with_torch(backend, pillars, column_count):
    coors = pillars[:, :column_count]
    expected = call_peer("torch.unique", coors, True, True, True, dim=0)
    *actual, _ = ops.unique_voxel(coors, backend=backend)
    for output, expected_output in zip(actual, expected, strict=True):
        assert_array_equal(output, expected_output)

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pointserve import ops
from tests.peers.remote import in_peer_process

pytestmark = pytest.mark.peers

GEOMETRIES = pytest.mark.parametrize(
    ("kernel", "geometry"),
    [
        ((3, 3, 3), {"stride": 2, "padding": 1, "dilation": 1}),
        ((3, 3, 3), {"stride": 2, "padding": (0, 1, 1), "dilation": 1}),
        ((3, 1, 1), {"stride": (2, 1, 1), "padding": 0, "dilation": 1}),
        ((1, 3, 3), {"stride": 1, "padding": (0, 2, 1), "dilation": (1, 2, 1)}),
    ],
)


@pytest.fixture(scope="module")
def sites(xyz):
    """Return the voxels of the scan's two halves as two samples, in point order."""
    grid = {"voxel_size": (0.1, 0.1, 0.15), "coors_range": (-75, -75, -3, 75, 75, 3)}
    batch = np.arange(len(xyz)) * 2 // len(xyz)
    return ops.hard_voxelize(xyz, batch, **grid, max_points=1, max_voxels=10**6).coors


SHAPE = [40, 1500, 1500]


@in_peer_process
def run_spconv_layers(features, indices, spatial_shape, layers):
    """Apply (class name, weight, options) in order, and return each one's features and indices."""
    import spconv.pytorch as spconv

    tensor, results = spconv.SparseConvTensor(features, indices, spatial_shape, 2), []
    for class_name, weight, options in layers:
        if weight is None:
            layer = getattr(spconv, class_name)(**options)
        else:
            *kernel, c_in, c_out = weight.shape
            layer = getattr(spconv, class_name)(c_in, c_out, kernel, bias=False, **options)
            layer.weight.data = weight.movedim(-1, 0).contiguous()
        tensor = layer.requires_grad_(False).eval()(tensor)
        results.append((tensor.features, tensor.indices))
    return results


def draw_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(("kernel", "dilation"), [((3, 3, 3), 1), ((1, 3, 3), 1), ((3, 3, 3), 2)])
def test_subm_conv3d_agrees_with_spconv(backend, sites, rng, kernel, dilation):
    features, weight = draw_normal(rng, len(sites), 16), draw_normal(rng, *kernel, 16, 8)
    layers = [("SubMConv3d", weight, {"dilation": dilation})]
    [(expected, _)] = run_spconv_layers(features, sites, SHAPE, layers)
    actual = ops.subm_conv3d(features, sites, weight, dilation=dilation, backend=backend)
    assert_close(actual.features, expected)


@GEOMETRIES
def test_strided_and_inverse_convolutions_agree_with_spconv(backend, sites, rng, kernel, geometry):
    features = draw_normal(rng, len(sites), 4)
    down, up = draw_normal(rng, *kernel, 4, 16), draw_normal(rng, *kernel, 16, 8)
    key = {"indice_key": "shared"}
    layers = [("SparseConv3d", down, geometry | key), ("SparseInverseConv3d", up, key)]
    (coarse, coarse_sites), (fine, _) = run_spconv_layers(features, sites, SHAPE, layers)

    options = {**geometry, "backend": backend}
    actual = ops.sparse_conv3d(features, sites, down, spatial_shape=SHAPE, **options)
    assert_same_by_site(actual, coarse, coarse_sites)
    restored = ops.sparse_inverse_conv3d(actual.features, actual.indices, sites, up, **options)
    assert_close(restored.features, fine)

    rulebook = ops.sparse_conv3d_rulebook(sites, spatial_shape=SHAPE, kernel_size=kernel, **options)
    out_indices, *slots = rulebook.outputs.values()
    assert_array_equal(out_indices, actual.indices)
    columns = ops.sparse_inverse_conv3d_img2col(
        actual.features, *slots, kernel_size=kernel, backend=backend
    )
    assert_close(columns.img2col @ up.reshape(-1, 8), fine)


def assert_same_by_site(actual, features, indices):
    ascending = np.lexsort(indices.T[::-1])
    assert_array_equal(actual.indices, indices[ascending])
    assert_close(actual.features, features[ascending])


def test_2d_convolutions_agree_with_spconv(backend, sites, rng):
    pillars = rng.permutation(np.unique(sites[:, [0, 2, 3]], axis=0))
    features, weight = draw_normal(rng, len(pillars), 8), draw_normal(rng, 3, 5, 8, 8) / 8
    geometry, key = {"stride": (2, 3), "padding": (1, 2)}, {"indice_key": "shared"}
    layers = [
        ("SubMConv2d", weight, {}),
        ("SparseConv2d", weight, geometry | key),
        ("SparseInverseConv2d", weight, key),
    ]
    submanifold, strided, inverse = run_spconv_layers(features, pillars, SHAPE[1:], layers)

    options = {**geometry, "backend": backend}
    features = ops.subm_conv3d(features, pillars, weight, backend=backend).features
    assert_close(features, submanifold[0])
    coarse = ops.sparse_conv3d(features, pillars, weight, spatial_shape=SHAPE[1:], **options)
    assert_same_by_site(coarse, *strided)
    fine = ops.sparse_inverse_conv3d(coarse.features, coarse.indices, pillars, weight, **options)
    assert_close(fine.features, inverse[0])


def test_convolutions_on_repeated_sites_agree_with_spconv(backend, sites, rng):
    """spconv's submanifold rule for repeated sites differs, so it is not compared."""
    repeated = rng.permutation(np.vstack([sites, sites[::3], sites[::7]]))
    features, weight = draw_normal(rng, len(repeated), 4), draw_normal(rng, 3, 3, 3, 4, 4)
    geometry, key = {"stride": 2, "padding": 1}, {"indice_key": "shared"}
    layers = [("SparseConv3d", weight, geometry | key), ("SparseInverseConv3d", weight, key)]
    strided, inverse = run_spconv_layers(features, repeated, SHAPE, layers)

    options = {**geometry, "allow_duplicates": True, "backend": backend}
    coarse = ops.sparse_conv3d(features, repeated, weight, spatial_shape=SHAPE, **options)
    assert_same_by_site(coarse, *strided)
    fine = ops.sparse_inverse_conv3d(coarse.features, coarse.indices, repeated, weight, **options)
    assert_close(fine.features, inverse[0])


@pytest.mark.parametrize(("kernel_size", "padding"), [(2, 0), (3, 1)])
def test_sparse_conv_transpose3d_agrees_with_spconv(backend, sites, rng, kernel_size, padding):
    """spconv's output grid ignores dilation, so only dense torch checks that."""
    features, weight = draw_normal(rng, len(sites), 4), draw_normal(rng, *[kernel_size] * 3, 4, 8)
    geometry = {"stride": 2, "padding": padding}
    layers = [("SparseConvTranspose3d", weight, geometry)]
    [expected] = run_spconv_layers(features, sites, SHAPE, layers)
    actual = ops.sparse_conv_transpose3d(
        features, sites, weight, spatial_shape=SHAPE, **geometry, backend=backend
    )
    assert_same_by_site(actual, *expected)


@GEOMETRIES
def test_max_pooling_agrees_with_spconv(backend, sites, rng, kernel, geometry):
    features = abs(draw_normal(rng, len(sites), 8))  # spconv's maximum starts at 0.
    windows = {"kernel_size": kernel, **geometry}
    [expected] = run_spconv_layers(features, sites, SHAPE, [("SparseMaxPool3d", None, windows)])
    actual = ops.sparse_pool3d(features, sites, spatial_shape=SHAPE, **windows, backend=backend)
    assert_same_by_site(actual, *expected)


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_pooling_and_its_gradient_agree_with_dense_torch(backend, rng, mode):
    torch = pytest.importorskip("torch")
    is_occupied = rng.random((2, 9, 9, 9)) < 0.15
    sites, windows = np.argwhere(is_occupied), {"kernel_size": 3, "stride": 2, "padding": 1}
    arguments = {"features": rng.normal(size=(len(sites), 5)), "indices": sites, "mode": mode}
    arguments |= {"spatial_shape": 9, **windows, "backend": backend}
    actual = ops.sparse_pool3d(**arguments)

    features = torch.tensor(arguments["features"], requires_grad=True)
    dense = torch.full((2, 9, 9, 9, 5), -np.inf if mode == "max" else 0, dtype=float)
    dense[tuple(sites.T)] = features
    pool, outputs = getattr(torch.nn.functional, f"{mode}_pool3d"), tuple(actual.indices.T)
    expected = pool(dense.movedim(4, 1), **windows).movedim(1, 4)[outputs]
    if mode == "avg":
        expected = (
            expected / pool(torch.tensor(is_occupied, dtype=float), **windows)[outputs][:, None]
        )
    grad = rng.normal(size=expected.shape)
    expected.backward(torch.from_numpy(grad))
    assert_close(actual.features, expected.detach().numpy())
    assert_close(ops.sparse_pool3d_grad(grad, **arguments).grad_features, features.grad.numpy())


@GEOMETRIES
@pytest.mark.parametrize(
    "name", ["sparse_conv3d", "subm_conv3d", "sparse_inverse_conv3d", "sparse_conv_transpose3d"]
)
def test_values_and_gradients_agree_with_dense_torch(backend, rng, name, kernel, geometry):
    torch = pytest.importorskip("torch")
    size, functional = 15, torch.nn.functional
    fine = rng.permutation(np.argwhere(rng.random((2, size, size, size)) < 0.15))
    coarse = ops.sparse_conv3d_rulebook(fine, spatial_shape=size, kernel_size=kernel, **geometry)
    inputs, outputs, attributes = fine, coarse.out_indices, {"spatial_shape": size, **geometry}
    convolve, weight_axes = functional.conv3d, (4, 3, 0, 1, 2)
    if name == "subm_conv3d":
        outputs, attributes = fine, {"dilation": geometry["dilation"]}
        geometry = {**attributes, "padding": "same"}
    elif name == "sparse_inverse_conv3d":
        inputs, outputs, attributes = outputs, fine, {"out_indices": fine, **geometry}
        convolve, weight_axes = functional.conv_transpose3d, (3, 4, 0, 1, 2)
    elif name == "sparse_conv_transpose3d":
        one_channel = np.ones((len(fine), 1)), fine, np.ones((*kernel, 1, 1))
        outputs = ops.sparse_conv_transpose3d(*one_channel, **attributes).indices
        convolve, weight_axes = functional.conv_transpose3d, (3, 4, 0, 1, 2)

    arrays = draw_normal(rng, len(inputs), 5), draw_normal(rng, *kernel, 5, 7), draw_normal(rng, 7)
    grad = draw_normal(rng, len(outputs), 7)
    features, weight, bias = (torch.tensor(a, dtype=float, requires_grad=True) for a in arrays)
    # Empty cells past the grid change nothing at the sites, and keep every site inside the output.
    dense = torch.zeros((2, size + 4, size + 4, size + 4, 5), dtype=float)
    dense[tuple(inputs.T)] = features
    out = convolve(dense.movedim(4, 1), weight.permute(weight_axes), bias, **geometry)
    expected = out.movedim(1, 4)[tuple(outputs.T)]
    expected.backward(torch.from_numpy(grad))

    arguments = {"features": arrays[0], "indices": inputs, "weight": arrays[1], **attributes}
    assert_close(
        getattr(ops, name)(**arguments, bias=arrays[2], backend=backend).features,
        expected.detach().numpy(),
    )
    gradients = getattr(ops, f"{name}_grad")(grad, **arguments, backend=backend)
    assert_close(gradients.grad_features, features.grad.numpy())
    assert_close(gradients.grad_weight, weight.grad.numpy())
    assert_close(gradients.grad_bias, bias.grad.numpy())

"""The spconv drop-in module gives spconv's outputs and gradients with weights saved from it."""

import inspect

import numpy as np
import pytest

from tests.peers.remote import in_peer_process

pytestmark = pytest.mark.peers


def run_network(spconv, name, features, indices, shape, weights=None):
    """Return the weights, and the dense output and the gradients. It runs in both interpreters."""
    import torch

    torch.manual_seed(0)
    layers = {
        kind: getattr(spconv, f"{kind}{len(shape)}d")
        for kind in (
            "SubMConv",
            "SparseConv",
            "SparseInverseConv",
            "SparseConvTranspose",
            "SparseMaxPool",
        )
    }
    subm, strided, inverse, transposed, pool = layers.values()
    network = spconv.SparseSequential(
        *{
            "submanifold": lambda: [
                subm(4, 8, 3, indice_key="a"),
                torch.nn.BatchNorm1d(8),
                subm(8, 8, 3, padding=1, indice_key="a"),
                subm(8, 6, 3, dilation=2),
                subm(6, 5, 5),
            ],
            "pointwise": lambda: [subm(4, 8, 1), strided(8, 8, 1), strided(8, 6, 1, stride=2)],
            "inverse": lambda: [
                strided(4, 8, 3, 2, 1, indice_key="a"),
                strided(8, 8, 2, 2, indice_key="b"),
                inverse(8, 6, 2, "b"),
                inverse(6, 5, 3, "a"),
            ],
            "anisotropic": lambda: [
                strided(
                    4, 6, (3, 1, 2)[: len(shape)], (2, 1, 1)[: len(shape)], (0, 0, 1)[: len(shape)]
                ),
                strided(6, 6, 3, dilation=2),
            ],
            "transposed": lambda: [transposed(4, 6, 3, 2, 1), transposed(6, 2, 2)],
            "pooling": lambda: [pool(3, 2, 1, indice_key="a"), inverse(4, 6, 3, "a"), pool(2)],
        }[name]()
    )
    if weights:
        network.load_state_dict({key: torch.as_tensor(value) for key, value in weights.items()})
    weights = {key: value.clone() for key, value in network.state_dict().items()}
    features = torch.as_tensor(features).requires_grad_()
    output = network(spconv.SparseConvTensor(features, torch.as_tensor(indices), shape, 2)).dense()
    output.square().sum().backward()
    gradients = {key: value.grad for key, value in network.named_parameters()}
    return weights, {"output": output.detach(), "features": features.grad, **gradients}


@in_peer_process
def run_real_network(source, *arguments):
    import spconv.pytorch

    # Its backward pass asks for a CUDA stream on a CPU too.
    spconv.pytorch.ops.get_current_stream = lambda: 0
    exec(source, namespace := {})
    return namespace["run_network"](spconv.pytorch, *arguments)


@pytest.mark.parametrize("shape", [[12, 20, 16], [24, 20]], ids=["3-D", "2-D"])
@pytest.mark.parametrize(
    "name", ["submanifold", "pointwise", "inverse", "anisotropic", "transposed", "pooling"]
)
def test_network_matches_spconv(name, shape):
    spconv = pytest.importorskip("pointserve.compat.spconv.pytorch")
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.argwhere(rng.random((2, *shape)) < 0.15)).astype(np.int32)
    # Few distinct values, so that pooling has ties.
    features = rng.integers(-3, 4, (len(indices), 4)).astype(np.float32)
    arguments = name, features, indices, shape
    weights, expected = run_real_network(inspect.getsource(run_network), *arguments)
    _, actual = run_network(spconv, *arguments, weights)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        tolerance = 1e-4 * max(np.abs(value).max(), 1)
        np.testing.assert_allclose(actual[key], value, rtol=0, atol=tolerance, err_msg=key)


@in_peer_process
def run_real_voxelizer(points, *arguments):
    from spconv.pytorch.utils import PointToVoxel

    voxelizer = PointToVoxel(*arguments)
    return voxelizer.generate_voxel_with_id(points), voxelizer.grid_size


def test_voxelizer_matches_spconv(xyz):
    torch = pytest.importorskip("torch")
    from pointserve.compat.spconv.pytorch.utils import PointToVoxel

    arguments = [0.1, 0.1, 0.2], [-20, -40, -3, 70.4, 40, 1], 3, 8000, 5
    expected, grid_size = run_real_voxelizer(xyz, *arguments)
    voxelizer = PointToVoxel(*arguments)
    assert voxelizer.grid_size == grid_size
    for output, value in zip(
        voxelizer.generate_voxel_with_id(torch.tensor(xyz)), expected, strict=True
    ):
        np.testing.assert_array_equal(output.numpy(), value, strict=True)

import pytest
from numpy.testing import assert_array_equal

from pointserve import ops
from tests.peers.remote import call_peer, in_peer_process

pytestmark = [
    pytest.mark.peers,
    pytest.mark.parametrize(
        "grid",
        [
            {"voxel_size": [0.05, 0.05, 0.1], "coors_range": [0, -40, -3, 70.4, 40, 1]},
            {"voxel_size": [0.32, 0.32, 6], "coors_range": [-74.88, -74.88, -2, 74.88, 74.88, 4]},
        ],
        ids=["voxels", "pillars"],
    ),
]
PARAMETRIZE_LIMITS = pytest.mark.parametrize(
    ("max_points", "max_voxels"), [(5, 200_000), (20, 1000)]
)


def test_dynamic_voxelize_agrees_with_mmcv(backend, points, grid):
    expected = call_peer("mmcv.ops.voxelization", points, *grid.values(), -1, -1)
    assert_array_equal(ops.dynamic_voxelize(points, **grid, backend=backend).coors, expected)


def assert_same_voxels(expected, points, **arguments):
    outputs = ops.hard_voxelize(points, **arguments).outputs
    for (name, output), expected_output in zip(outputs.items(), expected, strict=True):
        assert_array_equal(output, expected_output, name)


@PARAMETRIZE_LIMITS
def test_hard_voxelize_agrees_with_mmcv(backend, points, grid, max_points, max_voxels):
    expected = call_peer("mmcv.ops.voxelization", points, *grid.values(), max_points, max_voxels)
    limits = {"max_points": max_points, "max_voxels": max_voxels}
    assert_same_voxels(expected, points, **grid, **limits, backend=backend)


@in_peer_process
def voxelize_with_spconv(points, voxel_size, coors_range, max_points, max_voxels):
    from spconv.pytorch.utils import PointToVoxel

    return PointToVoxel(voxel_size, coors_range, points.shape[1], max_voxels, max_points)(points)


@PARAMETRIZE_LIMITS
def test_hard_voxelize_agrees_with_spconv(backend, points, grid, max_points, max_voxels):
    arguments = {**grid, "max_points": max_points, "max_voxels": max_voxels}
    assert_same_voxels(
        voxelize_with_spconv(points, **arguments), points, **arguments, backend=backend
    )

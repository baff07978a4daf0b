"""Rounding and hashing in the voxelizers' kernels."""

import numpy as np
import pytest

from tests.cuda.harness import assert_matches_numpy


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_points_on_cell_boundaries_have_the_cells_of_exact_division(dtype):
    boundaries = np.arange(-1, 102, dtype=dtype) * dtype(0.1)
    subnormal = np.finfo(dtype).smallest_subnormal
    neighbors = [np.nextafter(boundaries, dtype(limit)) for limit in (-99, 99)]
    x = np.concatenate([boundaries, *neighbors, dtype([-subnormal, -0.0, np.nan, np.inf, -np.inf])])
    arguments = dict(voxel_size=(0.1,) * 3, coors_range=(0, 0, 0, 10, 10, 10))
    outputs = assert_matches_numpy("dynamic_voxelize", dict(arguments, points=np.tile(x, (3, 1)).T))
    assert outputs["coors"][-5:, 0].tolist() == [-1, 0, -1, -1, -1]


@pytest.mark.parametrize("max_voxels", [1, 50, 1000])
def test_interleaved_samples_over_several_programs_keep_their_first_voxels(max_voxels):
    rng = np.random.default_rng(0)
    arguments = dict(
        points=rng.uniform(-0.5, 5, (500, 4)).astype(np.float32),
        batch=rng.choice([-1, 0, 7, 2**31 - 1], 500),
        voxel_size=(1, 1, 1),
        coors_range=(0, 0, 0, 5, 5, 5),
        max_points=2,
        max_voxels=max_voxels,
    )
    voxels = assert_matches_numpy("hard_voxelize", arguments)["voxels"]
    assert_matches_numpy("hard_voxelize_grad", dict(arguments, grad_out=voxels))

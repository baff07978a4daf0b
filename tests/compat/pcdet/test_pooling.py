"""OpenPCDet's RoI pooling, BEV pooling and group ranks, against literal expected values."""

import pytest
import torch

from pointserve.compat.pcdet import (
    bev_pool_ext,
    ingroup_inds_cuda,
    roiaware_pool3d_cuda,
    roipoint_pool3d_cuda,
)
from pointserve.compat.pcdet.roiaware_pool3d_utils import RoIAwarePool3d
from tests.compat.pcdet.tensors import (
    allocate_floats,
    allocate_indices,
    assert_values,
    to_float32,
    to_int32,
)

# With 2 cells along x, the boundaries are x = -2, 0, 2 and x = 1, 3, 5. z is from -1 to 1.
ROIS = to_float32([[0, 0, 0, 4, 2, 2, 0], [3, 0, 0, 4, 2, 2, 0]])
# Row 0 is above both boxes, row 2 is on a side, and row 4 exceeds its cell's 2 points.
POINTS = to_float32([[-1, 0, 1.5], [-1, 0, -0.5], [2, 0, 0], [-0.5, 0, 0], [-1.5, 0, 0]])
FEATURES = to_float32([[50], [-4], [6], [-2], [70]])
GRAD_OUT = to_float32([2, 10, 100, 1000]).view(2, 2, 1, 1, 1)
POOLING_CASES = [
    ("max", [-2, 6, 6, 0], [0, 0, 110, 2, 0]),
    ("avg", [-3, 6, 6, 0], [0, 1, 110, 1, 0]),
]


@pytest.mark.parametrize(("mode", "expected_pooled", "expected_gradient"), POOLING_CASES)
def test_roiaware_backward_needs_only_the_filled_tensors(mode, expected_pooled, expected_gradient):
    pool_method = ["max", "avg"].index(mode)
    pooled, argmax = allocate_floats(2, 2, 1, 1, 1), allocate_indices(2, 2, 1, 1, 1)
    cell_points = torch.zeros(2, 2, 1, 1, 3, dtype=torch.int32)
    roiaware_pool3d_cuda.forward(ROIS, POINTS, FEATURES, argmax, cell_points, pooled, pool_method)
    assert_values(pooled.flatten(), expected_pooled)
    assert cell_points.view(4, 3).tolist() == [[2, 1, 3], [1, 2, 0], [1, 2, 0], [0, 0, 0]]
    assert argmax.flatten().tolist() == ([3, 2, 2, -1] if mode == "max" else [-99] * 4)

    grad_features = torch.ones(5, 1)
    roiaware_pool3d_cuda.backward(cell_points, argmax, GRAD_OUT, grad_features, pool_method)
    assert_values(grad_features.flatten() - 1, expected_gradient)


@pytest.mark.parametrize(("mode", "expected_pooled", "expected_gradient"), POOLING_CASES)
def test_roiaware_layer_differentiates_only_the_features(mode, expected_pooled, expected_gradient):
    rois, features = ROIS.clone().requires_grad_(), FEATURES.clone().requires_grad_()
    pooled = RoIAwarePool3d((2, 1, 1), max_pts_each_voxel=3)(rois, POINTS, features, mode)
    pooled.backward(GRAD_OUT)
    assert_values(pooled.flatten(), expected_pooled)
    assert_values(features.grad.flatten(), expected_gradient)
    assert rois.grad is None


def test_roiaware_refuses_an_unknown_pool_method():
    indices = allocate_indices(2, 2, 1, 1, 1)
    with pytest.raises(ValueError, match="pool_method is 2"):
        roiaware_pool3d_cuda.backward(indices, indices, GRAD_OUT, torch.zeros(5, 1), 2)


def test_roipoint_pooling_repeats_points_and_flags_empty_boxes():
    points = to_float32([[[2, 0, -0.5], [0, 0, 1.5], [0, 0, 0]], [[9, 0, 0], [4, 0, 0], [9, 0, 0]]])
    features = to_float32([[[1], [2], [3]], [[4], [5], [6]]])
    pooled, empty_flags = allocate_floats(2, 2, 3, 4), allocate_indices(2, 2)
    roipoint_pool3d_cuda.forward(points, ROIS.expand(2, 2, 7), features, pooled, empty_flags)
    first, third, fifth, zeros = [2, 0, -0.5, 1], [0, 0, 0, 3], [4, 0, 0, 5], [0] * 4
    assert pooled.tolist() == [[[first, third, first], [first] * 3], [[zeros] * 3, [fifth] * 3]]
    assert empty_flags.tolist() == [[0, 0], [1, 0]]


def test_bev_pool_sums_each_interval_into_the_cell_of_its_first_row():
    grid_shape = 2, 3, 4, 5
    # (h, w, d, b). Row 2 is in no interval.
    coordinates = to_int32([[3, 4, 1, 0], [3, 4, 1, 0], [0, 0, 0, 0], [1, 2, 2, 1]])
    lengths, starts = to_int32([2, 1]), to_int32([0, 3])
    features = to_float32([[1], [2], [4], [8]])
    expected = torch.zeros(*grid_shape, 1)
    expected[0, 1, 3, 4], expected[1, 2, 1, 2] = 3, 8
    pooled = bev_pool_ext.bev_pool_forward(features, coordinates, lengths, starts, *grid_shape)
    torch.testing.assert_close(pooled, expected)
    gradient = bev_pool_ext.bev_pool_backward(
        expected + 1, coordinates, lengths, starts, *grid_shape
    )
    assert gradient.tolist() == [[4], [4], [0], [9]]


def test_ingroup_indices_count_the_earlier_rows_of_each_group():
    ranks = torch.full((5,), -1)
    ingroup_inds_cuda.forward(torch.tensor([7, 0, 7, 7, 0]), ranks)
    assert ranks.tolist() == [0, 0, 1, 2, 1]

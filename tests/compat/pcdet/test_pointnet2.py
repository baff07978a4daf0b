"""OpenPCDet's PointNet++ functions, against literal expected values."""

import math

import pytest
import torch

from pointserve.compat.pcdet import pointnet2_batch_cuda as batch_extension
from pointserve.compat.pcdet import pointnet2_batch_utils as batch_utils
from pointserve.compat.pcdet import pointnet2_stack_cuda as stack_extension
from pointserve.compat.pcdet import pointnet2_stack_utils as stack_utils
from pointserve.compat.pcdet.voxel_query_utils import voxel_query
from tests.compat.pcdet.tensors import (
    allocate_floats,
    allocate_indices,
    assert_values,
    create_points,
    to_float32,
    to_int32,
)

BATCH_POINTS = create_points(0, 1, 3, 0, 7, 6).view(2, 3, 3)
BATCH_QUERIES = create_points(1.25, 20, 6.25, 2).view(2, 2, 3)
BATCH_FEATURES = to_float32([[[1, 2, 3], [4, 5, 6]], [[10, 20, 30], [40, 50, 60]]])

STACK_POINTS, POINT_COUNTS = create_points(0, 1, 3, 7, 6), to_int32([3, 2])
STACK_QUERIES, QUERY_COUNTS = create_points(1.25, 6.25, 4), to_int32([1, 2])
STACK_FEATURES = to_float32([[1, 10], [2, 20], [3, 30], [4, 40], [5, 50]])


@pytest.mark.parametrize("extension", [batch_extension, stack_extension])
def test_farthest_point_sampling_is_local_and_repeats_row_0(extension):
    indices, scratch = allocate_indices(2, 4), torch.full((2, 3), 1e10)
    extension.farthest_point_sampling_wrapper(2, 3, 4, BATCH_POINTS, scratch, indices)
    assert indices.tolist() == [[0, 2, 1, 0], [0, 1, 2, 0]]
    torch.testing.assert_close(batch_utils.furthest_point_sample(BATCH_POINTS, 4), indices)


def test_batch_ball_query_excludes_the_radius_and_leaves_an_empty_ball_0():
    indices = allocate_indices(2, 2, 3)
    batch_extension.ball_query_wrapper(2, 3, 2, 2.0, 3, BATCH_QUERIES, BATCH_POINTS, indices)
    assert indices.tolist() == [[[0, 1, 2], [0, 0, 0]], [[1, 2, 1], [0, 0, 0]]]
    torch.testing.assert_close(batch_utils.ball_query(2.0, 3, BATCH_POINTS, BATCH_QUERIES), indices)
    on_radius = batch_utils.ball_query(1.0, 2, BATCH_POINTS, create_points(1, 7).view(2, 1, 3))
    assert on_radius.tolist() == [[[1, 1]], [[1, 1]]]


def test_batch_three_nn_pads_with_infinity_and_0():
    points, queries = BATCH_POINTS[:, 1:], create_points(4, 9).view(2, 1, 3).requires_grad_()
    squared_distances, indices = allocate_floats(2, 1, 3), allocate_indices(2, 1, 3)
    batch_extension.three_nn_wrapper(2, 1, 2, queries, points, squared_distances, indices)
    assert squared_distances.tolist() == [[[1, 9, math.inf]], [[4, 9, math.inf]]]
    assert indices.tolist() == [[[1, 0, 0]], [[0, 1, 0]]]
    distances, wrapper_indices = batch_utils.three_nn(queries, points)
    torch.testing.assert_close((distances**2, wrapper_indices), (squared_distances, indices))
    assert not distances.requires_grad


@pytest.mark.parametrize(
    ("name", "index_shape"), [("gather_points", [2]), ("group_points", [1, 2])]
)
def test_batch_gathers_and_their_gradients(name, index_shape):
    indices = to_int32([[2, 0], [1, 1]]).view(2, *index_shape)
    out, grad_features = allocate_floats(2, 2, *index_shape), torch.ones(2, 2, 3)
    sizes = 2, 2, 3, *index_shape
    getattr(batch_extension, f"{name}_wrapper")(*sizes, BATCH_FEATURES, indices, out)
    assert out.flatten(2).tolist() == [[[3, 1], [6, 4]], [[20, 20], [50, 50]]]
    getattr(batch_extension, f"{name}_grad_wrapper")(*sizes, out, indices, grad_features)
    assert (grad_features - 1).tolist() == [[[1, 0, 3], [4, 0, 6]], [[0, 40, 0], [0, 100, 0]]]


def test_batch_three_interpolate_and_its_gradient():
    indices = to_int32([[[2, 0, 1]], [[1, 1, 2]]])
    weights = to_float32([[[1, 2, 0]], [[1, 2, 4]]]).requires_grad_()
    out, grad_features = allocate_floats(2, 2, 1), torch.ones(2, 2, 3)
    batch_extension.three_interpolate_wrapper(2, 2, 3, 1, BATCH_FEATURES, indices, weights, out)
    assert out.tolist() == [[[5], [14]], [[180], [390]]]
    grad_out = to_float32([[[1], [10]], [[2], [20]]])
    batch_extension.three_interpolate_grad_wrapper(
        2, 2, 1, 3, grad_out, indices, weights, grad_features
    )
    expected_gradient = [[[2, 0, 1], [20, 0, 10]], [[0, 6, 8], [0, 60, 80]]]
    assert (grad_features - 1).tolist() == expected_gradient

    features = BATCH_FEATURES.clone().requires_grad_()
    batch_utils.three_interpolate(features, indices, weights).backward(grad_out)
    assert (features.grad.tolist(), weights.grad) == (expected_gradient, None)


def test_stack_farthest_point_sampling_is_global():
    rows, scratch = allocate_indices(5), torch.full((5,), 1e10)
    stack_extension.stack_farthest_point_sampling_wrapper(
        STACK_POINTS, scratch, POINT_COUNTS, rows, to_int32([2, 3])
    )
    assert rows.tolist() == [0, 2, 3, 4, 3]
    for pick_counts, expected in (2, [0, 2, 3, 4]), ([2, 1], [0, 2, 3]):
        actual = stack_utils.stack_farthest_point_sample(STACK_POINTS, POINT_COUNTS, pick_counts)
        assert actual.tolist() == expected


def test_stack_ball_query_is_local_and_marks_an_empty_ball():
    points, queries = (STACK_POINTS, POINT_COUNTS), (STACK_QUERIES, QUERY_COUNTS)
    indices = allocate_indices(3, 3)
    stack_extension.ball_query_wrapper(2, 3, 1.0, 3, *queries, *points, indices)
    assert indices.tolist() == [[1, 1, 1], [0, 1, 0], [-1, 0, 0]]
    indices, is_empty = stack_utils.ball_query(1.0, 3, *points, *queries)
    assert_values(indices, [[1, 1, 1], [0, 1, 0], [0, 0, 0]])
    assert (indices.dtype, is_empty.tolist()) == (torch.int32, [False, False, True])


def test_stack_three_nn_is_global_and_pads_with_the_first_row_of_the_sample():
    clouds = create_points(4, 4), to_int32([1, 1]), STACK_POINTS, POINT_COUNTS
    squared_distances, rows = allocate_floats(2, 3), allocate_indices(2, 3)
    stack_extension.three_nn_wrapper(*clouds, squared_distances, rows)
    assert squared_distances.tolist() == [[1, 9, 16], [4, 9, math.inf]]
    assert rows.tolist() == [[2, 1, 0], [4, 3, 3]]
    torch.testing.assert_close(stack_utils.three_nn(*clouds), (squared_distances.sqrt(), rows))


def test_stack_group_points_and_its_gradient():
    indices = to_int32([[2, 0], [1, 1], [0, 1]])
    out, grad_features = allocate_floats(3, 2, 2), torch.ones(5, 2)
    stack_extension.group_points_wrapper(
        2, 3, 2, 2, STACK_FEATURES, POINT_COUNTS, indices, QUERY_COUNTS, out
    )
    assert out.tolist() == [[[3, 1], [30, 10]], [[5, 5], [50, 50]], [[4, 5], [40, 50]]]
    stack_extension.group_points_grad_wrapper(
        2, 3, 2, 5, 2, out, indices, QUERY_COUNTS, POINT_COUNTS, grad_features
    )
    expected_gradient = [[1, 10], [0, 0], [3, 30], [4, 40], [15, 150]]
    assert (grad_features - 1).tolist() == expected_gradient

    features = STACK_FEATURES.clone().requires_grad_()
    stack_utils.grouping_operation(features, POINT_COUNTS, indices, QUERY_COUNTS).backward(out)
    assert features.grad.tolist() == expected_gradient


def test_stack_grouping_gives_zeros_for_a_sample_without_points():
    grouped = stack_utils.grouping_operation(
        STACK_FEATURES, to_int32([5, 0]), to_int32([[4], [0]]), to_int32([1, 1])
    )
    assert grouped.tolist() == [[[5], [50]], [[0], [0]]]


def test_stack_three_interpolate_and_its_gradient():
    rows, weights = to_int32([[4, 0, 4]]), to_float32([[1, 2, 4]])
    out, grad_features = allocate_floats(1, 2), torch.ones(5, 2)
    stack_extension.three_interpolate_wrapper(STACK_FEATURES, rows, weights, out)
    assert out.tolist() == [[27, 270]]
    stack_extension.three_interpolate_grad_wrapper(
        to_float32([[1, 10]]), rows, weights, grad_features
    )
    assert (grad_features - 1).tolist() == [[2, 20], [0, 0], [0, 0], [0, 0], [5, 50]]


def test_voxel_query_visits_sites_in_order_and_includes_the_radius():
    # Row 4 is absent from the grid.
    points = create_points(3.5, 0.5, 2.5, 2.5, 2.5)
    row_grid = to_int32([[1, -1, 2, 0], [-1, -1, 3, -1]]).view(2, 1, 1, 4)
    queries = create_points(2.5, 2.5, 2.5)
    query_sites = to_int32([[0, 0, 0, 2], [1, 0, 0, 2], [0, 0, -1, 2]])
    rows = allocate_indices(3, 3)
    stack_extension.voxel_query_wrapper(
        3, 1, 1, 4, 3, 1.0, 0, 0, 2, queries, points, query_sites, row_grid, rows
    )
    assert rows.tolist() == [[2, 0, 2], [3, 3, 3], [-1, 0, 0]]
    rows, is_empty = voxel_query([0, 0, 2], 1.0, 3, points, queries, query_sites, row_grid)
    assert rows.tolist() == [[2, 0, 2], [3, 3, 3], [0, 0, 0]]
    assert is_empty.tolist() == [False, False, True]

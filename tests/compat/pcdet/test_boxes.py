"""OpenPCDet's overlaps, NMS and point-in-box tests, against literal expected values."""

import math

import numpy as np
import pytest
import torch

from pointserve import InputError
from pointserve.compat.pcdet import iou3d_nms_cuda, iou3d_nms_utils, roiaware_pool3d_cuda
from pointserve.compat.rotate_iou import rotate_iou_gpu_eval
from tests.compat.pcdet.tensors import (
    allocate_floats,
    allocate_indices,
    assert_values,
    to_float32,
)

# From z = -1 to 1.
BOXES_A = to_float32([[0, 0, 0, 2, 2, 2, 0], [0, 0, 0, 4, 1, 2, math.pi / 2]])
# From z = -1 to 3, and from -0.5 to 0.5.
BOXES_B = to_float32([[1, 1, 1, 2, 2, 4, 0], [0, 2, 0, 2, 1, 1, 0]])
# Box 1 overlaps box 0 only if its yaw is ignored, and box 2 overlaps box 0 in both cases.
NMS_BOXES = to_float32(
    [[0, 0, 0, 4, 1, 1, 0], [0, 0, 0, 4, 1, 1, math.pi / 2], [1, 0, 9, 4, 1, 1, 0]]
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("boxes_overlap_bev_gpu", [[1, 0], [1, 0.5]]),
        ("boxes_iou_bev_gpu", [[1 / 7, 0], [1 / 7, 1 / 11]]),
        ("boxes_iou_bev_cpu", [[1 / 7, 0], [1 / 7, 1 / 11]]),
        ("boxes_aligned_overlap_bev_gpu", [[1], [0.5]]),
        ("paired_boxes_overlap_bev_gpu", [[1], [0.5]]),
        ("boxes_aligned_iou_bev_cpu", [[1 / 7], [1 / 11]]),
    ],
)
def test_overlap_functions_fill_their_output_without_a_gradient(name, expected):
    out = allocate_floats(2, len(expected[0]))
    assert getattr(iou3d_nms_cuda, name)(BOXES_A.clone().requires_grad_(), BOXES_B, out) == 1
    assert_values(out, expected)
    assert not out.requires_grad


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("boxes_iou_bev", [[1 / 7, 0], [1 / 7, 1 / 11]]),
        ("boxes_iou3d_gpu", [[1 / 11, 0], [1 / 11, 1 / 19]]),
        ("boxes_aligned_iou3d_gpu", [[1 / 11], [1 / 19]]),
        ("paired_boxes_iou3d_gpu", [1 / 11, 1 / 19]),
    ],
)
def test_iou_wrappers_take_z_as_the_center(name, expected):
    assert_values(getattr(iou3d_nms_utils, name)(BOXES_A, BOXES_B), expected)


def test_a_negative_size_is_refused():
    with pytest.raises(InputError, match="0 or more for a size"):
        iou3d_nms_utils.boxes_iou_bev(-BOXES_A, BOXES_B)


@pytest.mark.parametrize(("name", "expected"), [("nms_gpu", [0, 1]), ("nms_normal_gpu", [0])])
def test_nms_fills_a_prefix_of_keep_and_returns_its_length(name, expected):
    keep = torch.full((3,), -99)
    assert getattr(iou3d_nms_cuda, name)(NMS_BOXES, keep, 0.5) == len(expected)
    assert keep.tolist() == expected + [-99] * (3 - len(expected))


def test_nms_wrappers_sort_by_score_and_return_a_pair():
    scores = to_float32([0.2, 0.1, 0.3])
    keep, second_output = iou3d_nms_utils.nms_gpu(NMS_BOXES, scores, 0.5, NMS_TYPE="nms_gpu")
    assert (keep.tolist(), keep.dtype, second_output) == ([2, 1], torch.int64, None)
    assert iou3d_nms_utils.nms_gpu(NMS_BOXES, scores, 0.5, pre_maxsize=2)[0].tolist() == [2]
    assert iou3d_nms_utils.nms_normal_gpu(NMS_BOXES, scores, 0.5)[0].tolist() == [2]
    assert iou3d_nms_utils.nms_gpu(NMS_BOXES[:0], scores[:0], 0.5)[0].tolist() == []


# On a side, within only the CPU margin, outside both margins, on the bottom, and above the top.
MARGIN_POINTS = to_float32([[1, 0, 0], [0, 1.005, 0], [1.02, 0, 0], [0, 0, -1], [0, 0, 1.005]])


def test_points_in_boxes_gpu_returns_the_lowest_local_box():
    cube, padding = BOXES_A[0], torch.zeros(7)
    boxes = torch.stack([cube, cube, padding, cube]).view(2, 2, 7)
    box_indices = allocate_indices(2, 5)
    roiaware_pool3d_cuda.points_in_boxes_gpu(boxes, MARGIN_POINTS.expand(2, 5, 3), box_indices)
    assert box_indices.tolist() == [[0, -1, -1, 0, -1], [1, -1, -1, 1, -1]]


def test_points_in_boxes_gpu_accepts_samples_without_boxes():
    box_indices = allocate_indices(1, 5)
    roiaware_pool3d_cuda.points_in_boxes_gpu(torch.zeros(1, 0, 7), MARGIN_POINTS[None], box_indices)
    assert box_indices.tolist() == [[-1] * 5]


def test_points_in_boxes_cpu_has_a_row_per_box_and_a_wider_margin():
    mask = allocate_indices(2, 5)
    roiaware_pool3d_cuda.points_in_boxes_cpu(BOXES_A, MARGIN_POINTS, mask)
    assert mask.tolist() == [[1, 1, 0, 1, 0], [0, 1, 0, 1, 0]]


@pytest.mark.parametrize(("criterion", "expected"), [(-1, 0.05), (0, 1), (1, 0.05), (2, 0.25)])
def test_kitti_evaluation_overlap_uses_clockwise_angles(criterion, expected):
    boxes = np.array([[0, 0, 5, 1, math.pi / 4]])
    # The first is inside the box. The last has the size of a DontCare label.
    queries = np.array([[1, -1, 0.5, 0.5, 0], [1, 1, 0.5, 0.5, 0], [-1000, -1000, -1, -1, -10]])
    actual = rotate_iou_gpu_eval(boxes, queries, criterion)
    np.testing.assert_allclose(actual, [[expected, 0, 0]], rtol=1e-6)

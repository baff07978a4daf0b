"""The comparison rules of the box operators tell rounding and ties from real differences."""

import numpy as np
import pytest

from pointserve.testing import assert_outputs_close

BOX = [0, 0, 0, 4, 2, 2, 0]
# Row 0 is on a side of BOX, rows 1 and 3 are inside, and row 2 is outside.
POINTS = np.float32([[2, 0, 1], [1, 0, 1], [2.5, 0, 1], [-1, 0, 1]])


def classify_outputs(name, actual, **arguments):
    for verdict in "equal", "borderline":
        options = {"allow_borderline": verdict == "borderline", "backend": "numpy"}
        try:
            assert_outputs_close(name, actual, **arguments, **options)
        except AssertionError:
            continue
        return verdict
    return "real"


@pytest.mark.parametrize(
    ("options", "box_index", "verdict"),
    [
        ({"margin": 0.5}, [0, 0, 0, 0], "borderline"),
        ({"margin": 0.5}, [-1, 0, -1, 0], "real"),
        ({"batch_points": [0, 1, 1, 1], "batch_boxes": [1]}, [0, 0, -1, 0], "real"),
        ({"ptr_points": [0, 3, 4], "ptr_boxes": [0, 1, 1]}, [0, 0, -1, -1], "borderline"),
    ],
)
def test_points_in_boxes_with_a_margin_or_batches(options, box_index, verdict):
    arguments = {"points": POINTS, "boxes": [BOX], **options}
    assert classify_outputs("points_in_boxes", box_index, **arguments) == verdict


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [([3, 1], "equal"), ([0, 1, 3], "borderline"), ([1, 2, 3], "real"), ([1], "real")],
)
def test_points_in_boxes_all(rows, verdict):
    edges = [rows, [0] * len(rows)]
    assert classify_outputs("points_in_boxes_all", edges, points=POINTS, boxes=[BOX]) == verdict


@pytest.mark.parametrize(
    ("actual", "verdict"),
    [
        ({"indices": [[1, 3, 1, 3]], "count": [2]}, "equal"),
        ({"indices": [[0, 1, 3, 0]], "count": [3]}, "borderline"),
        ({"indices": [[1, 3, 1, 1]]}, "real"),
        ({"indices": [[1, 2, 3, 1]]}, "real"),
        ({"count": [1]}, "real"),
        ({"count": [4]}, "real"),
    ],
)
def test_roipoint_pool3d(actual, verdict):
    arguments = {"points": POINTS, "boxes": [BOX], "num_sampled_points": 4}
    assert classify_outputs("roipoint_pool3d", actual, **arguments) == verdict


@pytest.mark.parametrize(("volume", "verdict"), [(16.0001, "equal"), (16.01, "real")])
def test_the_tolerance_of_an_overlap_follows_the_volume(volume, verdict):
    arguments = {"a": np.float32([BOX]), "b": np.float32([BOX]), "mode": "overlap", "aligned": True}
    assert classify_outputs("boxes_iou3d", np.float32([volume]), **arguments) == verdict


@pytest.mark.parametrize(("by_dx", "verdict"), [(0, "equal"), (0.25, "borderline"), (1, "real")])
def test_a_one_sided_derivative_at_equal_boxes_is_borderline(by_dx, verdict):
    arguments = {"grad_out": np.float32([1]), "a": np.float32([BOX]), "b": np.float32([BOX])}
    grad_a = np.float32([[0, 0, 0, by_dx, 0, 0, 0]])
    assert classify_outputs("boxes_iou_bev_grad", grad_a, **arguments) == verdict


@pytest.mark.parametrize(
    ("keep", "verdict"),
    [([0, 2], "equal"), ([0, 1], "borderline"), ([0], "real"), ([0, 1, 2], "real")],
)
def test_circle_nms(keep, verdict):
    """Box 1 is exactly at the threshold from box 0, and box 2 is kept only without box 1."""
    arguments = {"boxes": np.float32([[0, 0], [1, 0], [1.5, 0]]), "scores": [3, 2, 1]}
    assert classify_outputs("circle_nms", keep, **arguments, dist2_threshold=1) == verdict


def test_axis_aligned_nms3d_ignores_the_yaw():
    boxes = np.float32([[0, 0, 0, 9, 1, 1, 0], [0, 0, 0, 9, 1, 1, 1.5]])
    arguments = {"boxes": boxes, "scores": [2, 1], "iou_threshold": 0.5, "rotated": False}
    assert classify_outputs("nms3d", [0, 1], **arguments) == "real"

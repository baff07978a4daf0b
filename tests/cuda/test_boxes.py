"""The paths of the box kernels that small inputs do not reach."""

import numpy as np
import pytest

from pointserve.kernels.triton.boxes import nms
from pointserve.kernels.triton.spatial.tree import MAX_UNSORTED_COUNT
from tests.cuda.harness import assert_matches_numpy, requires_gpu

NMS_ATTRIBUTES = {"nms3d": {"iou_threshold": 0.1}, "circle_nms": {"dist2_threshold": 4}}


def make_boxes(box_count, extent):
    low, high = [-extent, -extent, -1, 1, 1, 1, -4], [extent, extent, 0, 4, 3, 2, 4]
    return np.random.default_rng(0).uniform(low, high, (box_count, 7)).astype(np.float32)


def make_tied_scores(box_count):
    return np.random.default_rng(1).choice(np.float32([-1, -0.0, 0.0, 1]), box_count)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("points_in_boxes", {}),
        ("points_in_boxes_all", {"margin": 0.5}),
        ("roipoint_pool3d", {"num_sampled_points": 2}),
    ],
)
def test_points_in_a_sorted_tree_of_boxes(name, attributes):
    boxes = make_boxes(MAX_UNSORTED_COUNT + 40, 20)
    boxes[-1, 3:6] = np.finfo(np.float32).max
    points = boxes[::8, :3] + np.float32(0.6)
    offsets = {"ptr_points": [0, 5, len(points)], "ptr_boxes": [0, 40, len(boxes)]}
    outputs = assert_matches_numpy(
        name, {"points": points, "boxes": boxes, **offsets, **attributes}
    )
    assert next(iter(outputs.values())).max() > 5


@pytest.mark.parametrize("name", NMS_ATTRIBUTES)
def test_nms_in_several_chunks(monkeypatch, name):
    monkeypatch.setattr(nms, "WORDS_PER_CHUNK", 2)
    arguments = {"boxes": make_boxes(150, 15), "scores": make_tied_scores(150)}
    assert 64 < len(assert_matches_numpy(name, arguments | NMS_ATTRIBUTES[name])["keep"]) < 150


def test_nms_resolves_a_chain_of_conflicts():
    centers = np.arange(70, dtype=np.float32)[:, None].repeat(2, axis=1)
    arguments = {"boxes": centers, "scores": -centers[:, 0], "dist2_threshold": 2}
    assert assert_matches_numpy("circle_nms", arguments)["keep"].tolist() == [*range(0, 70, 2)]


@requires_gpu
@pytest.mark.parametrize("name", NMS_ATTRIBUTES)
def test_nms_of_many_boxes(name):
    arguments = {"boxes": make_boxes(9000, 60), "scores": make_tied_scores(9000)}
    assert_matches_numpy(name, arguments | NMS_ATTRIBUTES[name])

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pointserve import ops
from tests.peers.remote import call_peer, in_peer_process

pytestmark = pytest.mark.peers

BEV_COLUMNS = [0, 1, 3, 4, 6]


def draw_proposals(rng, xyz, object_count, boxes_per_object):
    """Car-sized boxes in clusters, like a detector's proposals."""
    cars = rng.uniform([0, 0, -1, 3.5, 1.5, 1.4, -4], [0, 0, -0.5, 5, 2, 2, 4], (object_count, 7))
    cars[:, :3] += rng.choice(xyz, object_count)
    boxes = np.repeat(cars, boxes_per_object, axis=0)
    return (boxes + rng.normal(0, 0.15, boxes.shape)).astype(np.float32)


def test_the_boxes_of_kitti_contain_their_labelled_points(backend, scan_directory):
    if scan_directory is None:
        pytest.skip("needs the real scans in POINTSERVE_SCANS")
    xyz = np.fromfile(scan_directory / "kitti.bin", "<f4").reshape(-1, 4)[:, :3]
    boxes, counts = np.load(scan_directory / "kitti_boxes.npy"), [1325, 1900, 881, 659, 55, 162]
    box_index = ops.points_in_boxes(xyz, boxes, backend=backend).box_index
    assert np.bincount(box_index[box_index >= 0]).tolist() == counts

    result = ops.roiaware_avgpool3d_grad(
        boxes, xyz, np.eye(6).reshape(6, 1, 1, 1, 6), backend=backend
    )
    assert np.count_nonzero(result.grad_in, axis=0).tolist() == counts


def test_points_in_boxes_and_pooling_agree_with_mmcv(backend, xyz, rng):
    """mmcv pools on a GPU only, so a box is one cell here, over the points that it finds."""
    boxes = draw_proposals(rng, xyz, 20, 3)
    inside = call_peer("mmcv.ops.points_in_boxes_cpu", xyz[None], boxes[None])[0].astype(bool)
    first = np.where(inside.any(axis=1), inside.argmax(axis=1), -1)
    assert_array_equal(ops.points_in_boxes(xyz, boxes, backend=backend).box_index, first)

    features = rng.random((len(xyz), 3))
    pooled = ops.roiaware_pool3d(boxes, xyz, features, out_size=1, mode="avg", backend=backend)
    means = inside.T @ features / np.maximum(inside.sum(axis=0), 1)[:, None]
    assert_allclose(pooled.pooled.reshape(-1, 3), means)


def test_boxes_iou_bev_agrees_with_mmcv(backend, xyz, rng):
    boxes = draw_proposals(rng, xyz, 30, 20)
    a, b = boxes[::2], boxes[1::2]
    expected = call_peer("mmcv.ops.box_iou_rotated", a[:, BEV_COLUMNS], b[:, BEV_COLUMNS])
    assert (expected > 0.5).sum() > 1000
    assert_allclose(ops.boxes_iou_bev(a, b, backend=backend).iou, expected, atol=1e-4)


@pytest.mark.parametrize("threshold", [0.01, 0.7])
def test_nms3d_agrees_with_mmcv(backend, xyz, rng, threshold):
    boxes = draw_proposals(rng, xyz, 50, 20)
    scores = rng.random(len(boxes), np.float32)
    _, keep = call_peer("mmcv.ops.nms_rotated", boxes[:, BEV_COLUMNS], scores, threshold)
    actual = ops.nms3d(boxes, scores, iou_threshold=threshold, backend=backend)
    assert_array_equal(actual.keep, keep)


def test_points_in_boxes_all_and_roipoint_pool3d_agree_with_mmcv(backend, xyz, rng):
    """mmcv samples on a GPU only, so the expected rows come from its point-in-box mask."""
    boxes = draw_proposals(rng, xyz, 20, 3)
    enlarged = boxes + np.float32([0, 0, 0, 0.5, 0.5, 0, 0])
    inside = call_peer("mmcv.ops.points_in_boxes_cpu", xyz[None], enlarged[None])[0]
    options = {"margin": 0.25, "backend": backend}
    assert_array_equal(ops.points_in_boxes_all(xyz, boxes, **options).edges, np.nonzero(inside))

    result = ops.roipoint_pool3d(xyz, boxes, num_sampled_points=128, **options)
    assert_array_equal(result.count, np.minimum(inside.sum(axis=0), 128))
    for rows, mask in zip(result.indices, inside.T, strict=True):
        assert_array_equal(rows, np.resize(np.flatnonzero(mask), 128) if mask.any() else -1)


@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_the_aligned_overlap_agrees_with_mmcv(backend, xyz, rng, mode):
    boxes = draw_proposals(rng, xyz, 300, 2)
    a, b = boxes[::2], boxes[1::2]
    bev_boxes = a[:, BEV_COLUMNS], b[:, BEV_COLUMNS]
    expected = call_peer("mmcv.ops.box_iou_rotated", *bev_boxes, mode=mode, aligned=True)
    actual = ops.boxes_iou_bev(a, b, mode=mode, aligned=True, backend=backend)
    assert_allclose(actual.iou, expected, atol=1e-4)


@in_peer_process
def differentiate_iou_with_mmcv(function_name, a, b):
    """Return mmcv's IoU and gradients. A sort by angle replaces its CUDA vertex sort."""
    from importlib import import_module
    from unittest.mock import patch

    import torch

    def sort_vertices(vertices, mask, valid_counts):
        angles = torch.atan2(vertices[..., 1], vertices[..., 0]).masked_fill(~mask, 9)
        order, slots = angles.argsort(dim=-1)[..., :9], torch.arange(9)
        # The polygon is closed with its first vertex, and then padded with that vertex.
        return torch.where(slots < valid_counts[..., None], order, order[..., :1])

    module = import_module("mmcv.ops.diff_iou_rotated")
    a, b = a.requires_grad_(), b.requires_grad_()
    with patch.object(module.SortVertices, "apply", sort_vertices):
        iou = getattr(module, function_name)(a[None], b[None])[0]
    return iou.detach(), *torch.autograd.grad(iou.sum(), (a, b))


def test_the_iou_and_its_gradients_agree_with_mmcv_autograd(backend, xyz, rng):
    boxes = draw_proposals(rng, xyz, 300, 2).astype(np.float64)
    a, b, ones = boxes[::2], boxes[1::2], np.ones(300)
    expected = differentiate_iou_with_mmcv(
        "diff_iou_rotated_2d", a[:, BEV_COLUMNS], b[:, BEV_COLUMNS]
    )
    iou = ops.boxes_iou_bev(a, b, aligned=True, backend=backend).iou
    result = ops.boxes_iou_bev_grad(ones, a, b, backend=backend)
    assert_allclose(iou, expected[0], atol=1e-6)
    assert_allclose(
        np.array([result.grad_a, result.grad_b])[..., BEV_COLUMNS], expected[1:], atol=1e-5
    )

    to_centered = np.eye(7)  # Here mmcv's z is the center.
    to_centered[5, 2] = 0.5
    expected = differentiate_iou_with_mmcv("diff_iou_rotated_3d", a @ to_centered, b @ to_centered)
    iou = ops.boxes_iou3d(a, b, aligned=True, backend=backend).iou
    result = ops.boxes_iou3d_grad(ones, a, b, backend=backend)
    assert_allclose(iou, expected[0], atol=1e-6)
    assert_allclose([result.grad_a, result.grad_b], expected[1:] @ to_centered.T, atol=1e-5)


def test_axis_aligned_nms3d_agrees_with_mmcv(backend, xyz, rng):
    boxes = draw_proposals(rng, xyz, 50, 20)
    scores = rng.random(len(boxes), np.float32)
    centers, half_sizes = boxes[:, :2], boxes[:, 3:5] / 2
    corners = np.hstack([centers - half_sizes, centers + half_sizes])
    _, keep = call_peer("mmcv.ops.nms", corners, scores, 0.7)
    actual = ops.nms3d(boxes, scores, iou_threshold=0.7, rotated=False, backend=backend)
    assert_array_equal(actual.keep, keep)


def test_circle_nms_agrees_with_a_loop_over_torch_distances(backend, xyz, rng):
    boxes = draw_proposals(rng, xyz, 100, 5)
    scores, centers = rng.random(len(boxes), np.float32), boxes[:, :2].astype(np.float64)
    dist2, keep = call_peer("torch.cdist", centers, centers) ** 2, []
    for row in np.argsort(-scores):
        if (dist2[row, keep] > 0.175).all():
            keep.append(row)
    actual = ops.circle_nms(boxes, scores, dist2_threshold=0.175, backend=backend)
    assert_array_equal(actual.keep, keep)

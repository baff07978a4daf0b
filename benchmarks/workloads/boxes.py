"""Boxes."""

import numpy as np

from benchmarks.scenes import Scene
from benchmarks.workloads.registry import (
    KITTI,
    NUSCENES,
    STREET,
    Arguments,
    ShapeRange,
    Target,
    register_workload,
)


@register_workload
def points_in_boxes(scene: Scene) -> Arguments:
    return dict(points=scene.xyz, boxes=scene.draw_boxes(min(128, scene.scale_count(128))))


@register_workload
def points_in_boxes_all(scene: Scene) -> Arguments:
    """Ground-truth sampling."""
    points = scene.xyz[: scene.scale_count(120_000)]
    return dict(points=points, boxes=scene.draw_boxes(scene.scale_count(50, power=0.5)))


@register_workload
def roipoint_pool3d(scene: Scene) -> Arguments:
    """The second stage of PointRCNN."""
    points = scene.xyz[: scene.scale_count(16_384)]
    boxes = scene.draw_boxes(scene.scale_count(100, power=0.5), per_object=8)
    return dict(points=points, boxes=boxes, num_sampled_points=512)


@register_workload
def boxes_iou_bev(scene: Scene) -> Arguments:
    a, b = np.split(scene.draw_boxes(2 * scene.scale_count(500, power=0.5), per_object=20), 2)
    return dict(a=a, b=b)


def _draw_aligned_pairs(scene: Scene) -> Arguments:
    """Predictions and their targets in an IoU loss."""
    a, b = np.split(scene.draw_boxes(2 * scene.scale_count(1000), per_object=2), 2)
    return dict(a=a, b=b)


@register_workload
def boxes_iou3d(scene: Scene, aligned: bool = False) -> Arguments:
    """RoI target assignment: proposals against labels."""
    if aligned:
        return dict(_draw_aligned_pairs(scene), aligned=True)
    label_count = scene.scale_count(50, power=0.5)
    boxes = scene.draw_boxes(label_count + scene.scale_count(512, power=0.5), per_object=11)
    return dict(a=boxes[label_count:], b=boxes[:label_count])


@register_workload
def boxes_iou_bev_grad(scene: Scene) -> Arguments:
    pairs = _draw_aligned_pairs(scene)
    return dict(grad_out=scene.draw_values(len(pairs["a"])), **pairs)


@register_workload
def boxes_iou3d_grad(scene: Scene) -> Arguments:
    return boxes_iou_bev_grad(scene)


def _draw_detections(scene: Scene, count: int, per_object: int) -> Arguments:
    boxes = scene.draw_boxes(scene.scale_count(count), per_object)
    scores = scene.create_rng().permutation(len(boxes)).astype(np.float32)
    return dict(boxes=boxes, scores=scores)


@register_workload
def nms3d(scene: Scene, **attrs: bool) -> Arguments:
    return dict(_draw_detections(scene, 2000, per_object=20), iou_threshold=0.5, **attrs)


@register_workload
def circle_nms(scene: Scene) -> Arguments:
    """CenterPoint's peaks, with its threshold for pedestrians."""
    return dict(_draw_detections(scene, 500, per_object=2), dist2_threshold=0.175)


TARGETS = [
    Target("points_in_boxes", "128 boxes", NUSCENES),
    Target("points_in_boxes_all", "120,000 x 50", STREET, shapes=ShapeRange(max_scale=2)),
    Target("roipoint_pool3d", "100 x 512", KITTI),
    Target("boxes_iou_bev", "500 x 500", NUSCENES, shapes=ShapeRange(max_scale=0.3)),
    Target("boxes_iou3d", "512 x 50", NUSCENES, shapes=ShapeRange(max_scale=2)),
    Target("boxes_iou3d", "1,000 pairs", NUSCENES, options={"aligned": True}),
    Target("boxes_iou_bev_grad", "1,000 pairs", NUSCENES),
    Target("boxes_iou3d_grad", "1,000 pairs", NUSCENES),
    Target("nms3d", "2,000 boxes", NUSCENES, shapes=ShapeRange(max_scale=1)),
    Target("nms3d", "2,000 boxes", NUSCENES, options={"rotated": False}, variant="axis-aligned"),
    Target("circle_nms", "500 boxes", NUSCENES),
]

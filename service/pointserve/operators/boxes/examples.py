from pointserve.core.operator import Example
from pointserve.operators.boxes.declarations import (
    boxes_iou3d,
    boxes_iou3d_grad,
    boxes_iou_bev,
    boxes_iou_bev_grad,
    circle_nms,
    nms3d,
    points_in_boxes,
    points_in_boxes_all,
    roipoint_pool3d,
)

_BOXES = [[0, 0, 0, 4, 2, 2, 0], [1, 0, 0, 2, 2, 2, 0], [3, 0, 0, 2, 2, 2, 0]]
_SCENE = {"points": [[1, 0, 1], [3, 0, 1], [-1, 0, 1]], "boxes": _BOXES[:2]}
_CUBES = {"a": [[0, 0, 0, 2, 2, 2, 0]], "b": [[1, 1, 1, 2, 2, 2, 0]]}
_DETECTIONS = {
    "boxes": [[-10, 0, 0, 2, 2, 2, 0], [-11, 0, 0, 2, 2, 2, 0], [-14, 0, 0, 2, 2, 2, 0]],
    "scores": [3, 2, 1],
}

EXAMPLES = [
    Example(
        points_in_boxes,
        {"points": [[1, 0, 1], [3, 0, 1], [1, 0, -1]], "boxes": _BOXES},
        {"box_index": [0, 2, -1]},
    ),
    Example(
        points_in_boxes,
        {**_SCENE, "ptr_points": [0, 1, 3], "ptr_boxes": [0, 1, 2], "margin": 1.5},
        {"box_index": [0, 1, 1]},
    ),
    # Enough points and boxes to reach the kernels that decide whether to sort the points.
    Example(
        points_in_boxes,
        {"points": [[3, 0, 1]] * 65, "boxes": _BOXES * 86},
        {"box_index": [2] * 65},
    ),
    Example(points_in_boxes_all, _SCENE, {"edges": [[0, 0, 2], [0, 1, 0]]}),
    Example(
        points_in_boxes_all,
        {**_SCENE, "batch_points": [0, 1, 1], "batch_boxes": [0, 1], "margin": 1.5},
        {"edges": [[0, 1, 2], [0, 1, 1]]},
    ),
    Example(
        roipoint_pool3d,
        {**_SCENE, "num_sampled_points": 3},
        {"indices": [[0, 2, 0], [0, 0, 0]], "count": [2, 1]},
    ),
    Example(boxes_iou_bev, {"a": _BOXES[:1], "b": _BOXES}, {"iou": [[1, 0.5, 0]]}),
    Example(boxes_iou_bev, {**_CUBES, "aligned": True}, {"iou": [1 / 7]}),
    Example(boxes_iou_bev, {"a": _BOXES[:1], "b": _BOXES, "mode": "overlap"}, {"iou": [[8, 4, 0]]}),
    Example(boxes_iou3d, {**_CUBES, "aligned": True}, {"iou": [1 / 15]}),
    Example(boxes_iou3d, {**_CUBES, "mode": "iof"}, {"iou": [[0.125]]}),
    Example(
        boxes_iou_bev_grad,
        {"grad_out": [49], **_CUBES},
        {"grad_a": [[8, 8, 0, 2, 2, 0, 0]], "grad_b": [[-8, -8, 0, 2, 2, 0, 0]]},
    ),
    Example(
        boxes_iou3d_grad,
        {"grad_out": [225], **_CUBES},
        {"grad_a": [[16, 16, 16, 4, 4, 12, 0]], "grad_b": [[-16, -16, -16, 4, 4, -4, 0]]},
    ),
    Example(
        nms3d, {"boxes": _BOXES, "scores": [0.5, 0.75, 1], "iou_threshold": 0.25}, {"keep": [2, 1]}
    ),
    Example(nms3d, {**_DETECTIONS, "iou_threshold": 0.3, "rotated": False}, {"keep": [0, 2]}),
    Example(circle_nms, {**_DETECTIONS, "dist2_threshold": 1}, {"keep": [0, 2]}),
]

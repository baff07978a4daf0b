import numpy as np

from tests.operators.draw import INT32_MAX
from tests.operators.workloads.arrays import create_equal_boxes, draw_uniform, ones


def generate_calls(scene):
    search = {"points": scene.points, "boxes": scene.draw_boxes(150)}
    if scene.batch is not None:
        search |= {"batch_points": scene.batch, "batch_boxes": scene.batch[::30][:150]}
    yield "points_in_boxes", search
    # With this many boxes, shuffled points are sorted first.
    yield "points_in_boxes", {"points": scene.points[:5000], "boxes": scene.draw_boxes(400)}
    yield "points_in_boxes_all", {**search, "margin": 0.25}
    yield "roipoint_pool3d", {**search, "num_sampled_points": 100}

    a, b = scene.draw_boxes(40), scene.draw_boxes(300)
    yield "boxes_iou_bev", {"a": a, "b": b}
    yield "boxes_iou3d", {"a": a, "b": b, "mode": "iof"}
    boxes = scene.draw_boxes(3000)
    pairs = {"a": boxes, "b": boxes + abs(scene.draw_values(*boxes.shape)) / 4}
    for name in "boxes_iou_bev", "boxes_iou3d":
        yield name, {**pairs, "aligned": True}
        yield f"{name}_grad", {"grad_out": scene.draw_values(len(boxes)), **pairs}

    scores = scene.draw_values(len(boxes))
    yield "nms3d", {"boxes": boxes[:600], "scores": scores[:600], "iou_threshold": 0.3}
    for count in 500, 3000:
        yield "circle_nms", {"boxes": boxes[:count], "scores": scores[:count], "dist2_threshold": 1}


def create_thin_boxes(count):
    """Return boxes that all intersect each other, with a negligible IoU."""
    boxes = np.tile(np.float32([0, 0, 0, 50, 1e-5, 1, 0]), (count, 1))
    boxes[:, 6] = np.linspace(0, 3, count)
    return boxes


def create_long_search():
    return {"points": draw_uniform(300_000, 3) * 9, "boxes": create_thin_boxes(300_000)}


OVERSIZED_CALLS = [
    ("boxes_iou_bev", lambda: {"a": create_equal_boxes(50_000), "b": create_equal_boxes(50_000)}),
    ("boxes_iou3d", lambda: {"a": create_equal_boxes(50_000), "b": create_equal_boxes(50_000)}),
    ("points_in_boxes_all", lambda: {"points": ones(10**5, 3), "boxes": create_equal_boxes(10**5)}),
    (
        "roipoint_pool3d",
        lambda: {
            "points": ones(1, 3),
            "boxes": create_equal_boxes(1),
            "num_sampled_points": INT32_MAX,
        },
    ),
]
LONG_CALLS = [
    ("points_in_boxes", create_long_search),
    ("points_in_boxes_all", create_long_search),
    ("roipoint_pool3d", lambda: {**create_long_search(), "num_sampled_points": 4}),
    (
        "nms3d",
        lambda: {"boxes": create_thin_boxes(10**5), "scores": ones(10**5), "iou_threshold": 0.9},
    ),
]

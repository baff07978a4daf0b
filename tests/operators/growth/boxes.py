import numpy as np

from tests.operators.growth import FLOAT32_MAX


def mirror_sentinels(boxes):
    """Move the sentinel boxes off the sentinel points, or the number of pairs is quadratic."""
    return np.where(boxes == FLOAT32_MAX, -boxes, boxes)


def generate_calls(scene):
    # With fewer boxes, the small scene is cheap enough to skip the sort that the large one needs.
    boxes = scene.draw_boxes(scene.point_count // 8)
    search = {"points": scene.points, "boxes": boxes}
    yield "points_in_boxes", search
    yield "points_in_boxes_all", {**search, "boxes": mirror_sentinels(boxes)}
    yield "roipoint_pool3d", {**search, "num_sampled_points": 16}

    # Every box contains a constant share of all points, but the result stays linear in size.
    center = [scene.side / 2, scene.side / 2, -1, scene.side / 2, scene.side / 2, 4, 0.5]
    large_boxes = np.tile(np.float32(center), (len(boxes), 1))
    yield "points_in_boxes", {**search, "boxes": large_boxes}
    # All boxes contain the origin, where the padding is.
    origin_boxes = scene.draw_boxes(scene.point_count // 4)
    origin_boxes[:, :3] = 0
    yield "points_in_boxes", {**search, "boxes": origin_boxes}
    yield "roipoint_pool3d", {**search, "boxes": origin_boxes, "num_sampled_points": 16}

    pairs = {"a": boxes, "b": boxes + np.float32(0.25)}
    for name in "boxes_iou_bev", "boxes_iou3d":
        yield name, {"a": boxes, "b": boxes[::20][:20]}
        yield name, {**pairs, "aligned": True}
        yield f"{name}_grad", {"grad_out": scene.draw_values(len(boxes)), **pairs}

    # At both sizes, this many boxes are searched in a tree.
    boxes = scene.draw_boxes(scene.point_count // 3)
    for detections in boxes, np.vstack([boxes, large_boxes]):
        arguments = {"boxes": detections, "scores": scene.draw_values(len(detections))}
        yield "nms3d", {**arguments, "iou_threshold": 0.3}
        yield "nms3d", {**arguments, "iou_threshold": 1}
    arguments = {"boxes": scene.points, "scores": scene.draw_values(scene.point_count)}
    yield "circle_nms", {**arguments, "dist2_threshold": 0.25}

import math
from fractions import Fraction

import numpy as np

from tests.operators.oracles.rules import (
    Approximate,
    compute_sample_ids,
    get_compute_type,
    get_result_dtype,
    to_index_array,
)


def find_box_points(box, points, margin=0):
    """Return the rows inside a box and their offsets from its corner, in the points' dtype."""
    x, y, z, dx, dy, dz, yaw = box[:7]
    cos, sin, margin = map(points.dtype.type, (math.cos(yaw), math.sin(yaw), margin))
    sx, sy, pz = points[:, 0] - x, points[:, 1] - y, points[:, 2]
    lx, ly = sx * cos + sy * sin, -sx * sin + sy * cos
    inside = (abs(lx) < dx / 2 + margin) & (abs(ly) < dy / 2 + margin)
    inside &= abs(pz - (z + dz / 2)) <= dz / 2
    rows = np.flatnonzero(inside & np.isfinite(points[:, :3]).all(axis=1))
    return rows, np.column_stack([lx + dx / 2, ly + dy / 2, pz - z])[rows]


def _list_box_points(
    points, boxes, ptr_points=None, ptr_boxes=None, batch_points=None, batch_boxes=None, margin=0
):
    """Return, for each box, the rows of its sample's points that it contains."""
    points = points.astype(get_compute_type(points))
    point_samples = compute_sample_ids(len(points), ptr_points, batch_points)
    box_samples = compute_sample_ids(len(boxes), ptr_boxes, batch_boxes)
    members = [find_box_points(box, points, margin)[0] for box in boxes.astype(points.dtype)]
    return [
        rows[point_samples[rows] == sample].tolist()
        for rows, sample in zip(members, box_samples, strict=True)
    ]


def points_in_boxes(points, **arguments):
    box_index = np.full(len(points), -1, np.int32)
    for box, rows in reversed(list(enumerate(_list_box_points(points, **arguments)))):
        box_index[rows] = box
    return {"box_index": box_index}


def points_in_boxes_all(**arguments):
    members = enumerate(_list_box_points(**arguments))
    return {
        "edges": to_index_array(sorted((row, box) for box, rows in members for row in rows), 2).T
    }


def roipoint_pool3d(*, num_sampled_points, **arguments):
    members = [rows[:num_sampled_points] for rows in _list_box_points(**arguments)]
    slots = [((rows or [-1]) * num_sampled_points)[:num_sampled_points] for rows in members]
    return {
        "indices": to_index_array(slots, num_sampled_points),
        "count": to_index_array([*map(len, members)]),
    }


def _to_fractions(box):
    """Return x, y, z, dx, dy, dz, cos and sin. Only the sine and cosine are rounded."""
    *values, yaw = box[:7].tolist()
    return [Fraction(value) for value in (*values, math.cos(yaw), math.sin(yaw))]


def _list_corners(box):
    x, y, _, dx, dy, _, cos, sin = box
    counterclockwise = [(dx, dy), (-dx, dy), (-dx, -dy), (dx, -dy)]
    return [(x + (u * cos - v * sin) / 2, y + (u * sin + v * cos) / 2) for u, v in counterclockwise]


def _pair_cyclically(items):
    return zip(items, items[1:] + items[:1], strict=True)


def _compute_area(polygon):
    return sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in _pair_cyclically(polygon)) / Fraction(2)


def _clip_polygon(polygon, window):
    """Clip with the Sutherland-Hodgman algorithm."""
    for (x0, y0), (x1, y1) in _pair_cyclically(window):
        vertices = [((x, y), (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0)) for x, y in polygon]
        polygon = []
        for (p, p_side), (q, q_side) in _pair_cyclically(vertices):
            if p_side >= 0:
                polygon.append(p)
            if p_side * q_side < 0:
                t = p_side / (p_side - q_side)
                polygon.append((p[0] + t * (q[0] - p[0]), p[1] + t * (q[1] - p[1])))
    return polygon


def _compute_overlap(a, b, mode="iou", is_3d=False):
    """Return the exact overlap of two boxes from `_to_fractions`."""
    radius_sum = (math.hypot(a[3], a[4]) + math.hypot(b[3], b[4])) / 2
    if math.dist(a[:2], b[:2]) > 1.01 * radius_sum or not min(*a[3:5], *b[3:5]):
        return 0
    corners_a, corners_b = _list_corners(a), _list_corners(b)
    intersection = _compute_area(_clip_polygon(corners_a, corners_b))
    size_a, size_b = _compute_area(corners_a), _compute_area(corners_b)
    if is_3d:
        intersection *= max(0, min(a[2] + a[5], b[2] + b[5]) - max(a[2], b[2]))
        size_a, size_b = size_a * a[5], size_b * b[5]
    denominator = {"iou": size_a + size_b - intersection, "iof": size_a, "overlap": 1}[mode]
    return intersection and intersection / denominator


def _compute_overlaps(a, b, is_3d, mode="iou", aligned=False):
    boxes_a, boxes_b = ([_to_fractions(box) for box in boxes] for boxes in (a, b))
    overlaps = np.zeros(len(a) if aligned else (len(a), len(b)))
    for index in np.ndindex(overlaps.shape):
        overlaps[index] = _compute_overlap(boxes_a[index[0]], boxes_b[index[-1]], mode, is_3d)
    max_size = float(max(a[:, 3:6].max(initial=0), b[:, 3:6].max(initial=0)))
    unit = max_size ** (2 + is_3d) if mode == "overlap" else 1
    # Clipping in float64 is this accurate, before the result is rounded.
    return {"iou": Approximate(overlaps, 1e-10 * unit, get_result_dtype(a, b))}


def boxes_iou_bev(a, b, **attrs):
    return _compute_overlaps(a, b, is_3d=False, **attrs)


def boxes_iou3d(a, b, **attrs):
    return _compute_overlaps(a, b, is_3d=True, **attrs)


def _perturb_box(box, column, step):
    if column < 6:
        return [value + step * (index == column) for index, value in enumerate(box)]
    # An exact rotation by about `step` radians.
    cos, sin = (4 - step**2) / (4 + step**2), 4 * step / (4 + step**2)
    return [*box[:6], box[6] * cos - box[7] * sin, box[7] * cos + box[6] * sin]


def _differentiate_iou(grad_out, a, b, is_3d):
    """Take exact central differences, which also give a coinciding side half its weight."""
    gradient, step = np.zeros(a.shape), Fraction(1, 2**26)
    for row in range(len(a)):
        box, other = _to_fractions(a[row]), _to_fractions(b[row])
        for column in range(7 if _compute_overlap(box, other, "iou", is_3d) > 1e-13 else 0):
            upper, lower = (
                _compute_overlap(_perturb_box(box, column, change), other, "iou", is_3d)
                for change in (step, -step)
            )
            gradient[row, column] = float(grad_out[row]) * float((upper - lower) / (2 * step))
    return Approximate(gradient, 1e-6, get_result_dtype(grad_out, a, b))


def _compute_iou_gradients(grad_out, a, b, is_3d):
    return {
        "grad_a": _differentiate_iou(grad_out, a, b, is_3d),
        "grad_b": _differentiate_iou(grad_out, b, a, is_3d),
    }


def boxes_iou_bev_grad(**arguments):
    return _compute_iou_gradients(**arguments, is_3d=False)


def boxes_iou3d_grad(**arguments):
    return _compute_iou_gradients(**arguments, is_3d=True)


def _suppress(scores, is_duplicate):
    keep = []
    for row in sorted(range(len(scores)), key=lambda row: (-float(scores[row]), row)):
        if not any(is_duplicate(row, kept_row) for kept_row in keep):
            keep.append(row)
    return {"keep": to_index_array(keep)}


def nms3d(boxes, scores, *, iou_threshold, rotated=True):
    boxes = [_to_fractions(box if rotated else np.append(box[:6], 0)) for box in boxes]
    return _suppress(scores, lambda i, j: _compute_overlap(boxes[i], boxes[j]) > iou_threshold)


def circle_nms(boxes, scores, *, dist2_threshold):
    dtype = get_compute_type(boxes)
    (x, y), threshold = boxes[:, :2].astype(dtype).T, dtype(dist2_threshold)
    return _suppress(scores, lambda i, j: (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 <= threshold)

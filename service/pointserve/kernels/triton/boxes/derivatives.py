"""The derivatives of the IoU of two BEV boxes, as in the specification's `derivatives` module."""

import triton
import triton.language as tl

from pointserve.kernels.triton.boxes.bev_boxes import (
    BOTTOM,
    COS,
    HEIGHT,
    SIN,
    compute_areas,
    compute_heights,
    compute_relative_pose,
    load_scales,
)
from pointserve.operators.boxes.primitives.derivatives import TOLERANCE

_TOLERANCE = tl.constexpr(TOLERANCE)


@triton.jit
def _clip_to_slab(offset, slope, half_width, half_length):
    """Return the range of t with |offset + t * slope| <= half_width, and that range's weight."""
    is_parallel = tl.abs(slope) <= _TOLERANCE
    center = tl.where(is_parallel, 0, -offset / slope)
    radius = tl.where(is_parallel, half_length, half_width / tl.abs(slope))
    excess, tolerance = tl.abs(offset) - half_width, _TOLERANCE * half_width
    weight = tl.where(excess > tolerance, 0.0, tl.where(excess >= -tolerance, 0.5, 1.0))
    return center - radius, center + radius, tl.where(is_parallel, weight, 1.0)


@triton.jit
def _clip_side(pose, normal_x: tl.constexpr, normal_y: tl.constexpr):
    """Return the length inside `b` of the side of `a` with this normal, and its first moment."""
    ax, ay, bx, by, x, y, cos, sin = pose
    half_length = ax if normal_x == 0 else ay
    offset_x, offset_y = normal_x * ax - x, normal_y * ay - y
    low_u, high_u, weight_u = _clip_to_slab(
        offset_x * cos + offset_y * sin, normal_x * sin - normal_y * cos, bx, half_length
    )
    low_v, high_v, weight_v = _clip_to_slab(
        offset_y * cos - offset_x * sin, normal_x * cos + normal_y * sin, by, half_length
    )
    low = tl.minimum(tl.maximum(tl.maximum(low_u, low_v), -half_length), half_length)
    high = tl.maximum(tl.minimum(tl.minimum(high_u, high_v), half_length), low)
    length = (high - low) * weight_u * weight_v
    return length, length * (low + high) / 2


@triton.jit
def differentiate_iou(a, b):
    """Return the derivatives of the IoU by the x, y, z, dx, dy, dz and yaw of `a`."""
    scale, scale_z = load_scales(a, b)
    pose = compute_relative_pose(a, b, scale)
    area, area_a, area_b = compute_areas(pose)
    height, height_a, height_b = compute_heights(a, b, scale_z)
    volume, volume_a, volume_b = area * height, area_a * height_a, area_b * height_b
    union = volume_a + volume_b - volume
    intersects = volume > _TOLERANCE * tl.minimum(volume_a, volume_b)
    by_intersection = tl.where(intersects, (union + volume) / union / union, 0)
    by_volume = tl.where(intersects, -volume / union / union, 0)
    by_area, by_height = by_intersection * height, by_intersection * area

    front, front_moment = _clip_side(pose, 1, 0)
    left, left_moment = _clip_side(pose, 0, 1)
    back, back_moment = _clip_side(pose, -1, 0)
    right, right_moment = _clip_side(pose, 0, -1)
    bottom_a, bottom_b = tl.load(a + BOTTOM), tl.load(b + BOTTOM)
    top_a, top_b = bottom_a + tl.load(a + HEIGHT), bottom_b + tl.load(b + HEIGHT)
    top_weight = tl.where(top_a < top_b, 1.0, tl.where(top_a == top_b, 0.5, 0.0))
    bottom_weight = tl.where(bottom_a > bottom_b, 1.0, tl.where(bottom_a == bottom_b, 0.5, 0.0))
    cos, sin = tl.load(a + COS), tl.load(a + SIN)
    return (
        by_area * ((front - back) * cos - (left - right) * sin) * scale,
        by_area * ((front - back) * sin + (left - right) * cos) * scale,
        by_height * (top_weight - bottom_weight) * scale_z,
        (by_area * ((front + back) / 2) + by_volume * height_a * 2 * pose[1]) * scale,
        (by_area * ((left + right) / 2) + by_volume * height_a * 2 * pose[0]) * scale,
        (by_height * top_weight + by_volume * area_a) * scale_z,
        by_area * -(front_moment + left_moment + back_moment + right_moment),
    )

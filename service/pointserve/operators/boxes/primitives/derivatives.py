"""The derivatives of the IoU of two BEV boxes, whose entries are scalars or arrays."""

from typing import Any

import numpy as np

from pointserve.operators.boxes.primitives.bev_boxes import (
    BOTTOM,
    COS,
    HEIGHT,
    SCALE,
    SCALE_Z,
    SIN,
    compute_areas,
    compute_heights,
    compute_relative_pose,
)

# Sides are parallel or coincide, and boxes only touch, within this relative error. It covers the
# rounding of the sine and cosine, so that a box rotated by pi is treated like the original.
TOLERANCE = 2.0**-48
# The outward normals of a rectangle's sides.
_NORMALS = ((1.0, 0.0), (0.0, 1.0), (-1.0, 0.0), (0.0, -1.0))


def clip_to_slab(offset: Any, slope: Any, half_width: Any, half_length: Any) -> tuple[Any, ...]:
    """Return the range of t with |offset + t * slope| <= half_width, and the weight of that range.

    A side parallel to the slab keeps |t| <= half_length. Its weight is 1 inside the slab, 1/2 on
    the boundary and 0 outside.
    """
    is_parallel, is_oblique = np.abs(slope) <= TOLERANCE, np.abs(slope) > TOLERANCE
    divisor = slope + is_parallel
    center = -offset / divisor * is_oblique
    radius = half_width / np.abs(divisor) * is_oblique + half_length * is_parallel
    excess, tolerance = np.abs(offset) - half_width, TOLERANCE * half_width
    weight = 1.0 - is_parallel * (0.5 * (excess >= -tolerance) + 0.5 * (excess > tolerance))
    return center - radius, center + radius, weight


def differentiate_area(pose: Any) -> tuple[Any, ...]:
    """Return the derivatives of the intersection area by x, y, dx, dy and yaw of `a`, in its frame.

    Moving a side of `a` along its normal adds area in proportion to its length inside `b`.
    """
    ax, ay, bx, by, x, y, cos, sin = pose
    d_x = d_y = d_dx = d_dy = d_yaw = 0.0 * ax
    for normal_x, normal_y in _NORMALS:
        # The side is its midpoint plus t times the tangent (-normal_y, normal_x).
        half_length = ay * abs(normal_x) + ax * abs(normal_y)
        offset_x, offset_y = normal_x * ax - x, normal_y * ay - y
        low_u, high_u, weight_u = clip_to_slab(
            offset_x * cos + offset_y * sin, normal_x * sin - normal_y * cos, bx, half_length
        )
        low_v, high_v, weight_v = clip_to_slab(
            offset_y * cos - offset_x * sin, normal_x * cos + normal_y * sin, by, half_length
        )
        low = np.fmin(np.fmax(np.fmax(low_u, low_v), -half_length), half_length)
        high = np.fmax(np.fmin(np.fmin(high_u, high_v), half_length), low)
        length = (high - low) * weight_u * weight_v
        d_x, d_y = d_x + length * normal_x, d_y + length * normal_y
        d_dx, d_dy = d_dx + length / 2 * abs(normal_x), d_dy + length / 2 * abs(normal_y)
        d_yaw = d_yaw - length * (low + high) / 2
    return d_x, d_y, d_dx, d_dy, d_yaw


def differentiate_iou(a: Any, b: Any) -> tuple[Any, ...]:
    """Return the derivatives of the IoU by the x, y, z, dx, dy, dz and yaw of `a`."""
    pose = compute_relative_pose(a, b)
    area, area_a, area_b = compute_areas(pose)
    height, height_a, height_b = compute_heights(a, b)
    volume = area * height
    union = area_a * height_a + area_b * height_b - volume + (volume == 0)
    # The derivatives of the IoU by the intersection, and by the volume of `a`.
    intersects = volume > TOLERANCE * np.fmin(area_a * height_a, area_b * height_b)
    by_intersection = (union + volume) / union / union * intersects
    by_volume = -volume / union / union * intersects

    d_x, d_y, d_dx, d_dy, d_yaw = differentiate_area(pose)
    # Whether the face of `a` bounds the intersection; 1/2 if it coincides with that of `b`.
    top_a, top_b = a[BOTTOM] + a[HEIGHT], b[BOTTOM] + b[HEIGHT]
    top_weight = 0.5 * (top_a < top_b) + 0.5 * (top_a <= top_b)
    bottom_weight = 0.5 * (a[BOTTOM] > b[BOTTOM]) + 0.5 * (a[BOTTOM] >= b[BOTTOM])

    scale, scale_z = np.minimum(a[SCALE], b[SCALE]), np.minimum(a[SCALE_Z], b[SCALE_Z])
    by_area, by_height = by_intersection * height, by_intersection * area
    return (
        by_area * (d_x * a[COS] - d_y * a[SIN]) * scale,
        by_area * (d_x * a[SIN] + d_y * a[COS]) * scale,
        by_height * (top_weight - bottom_weight) * scale_z,
        (by_area * d_dx + by_volume * height_a * 2 * pose[1]) * scale,
        (by_area * d_dy + by_volume * height_a * 2 * pose[0]) * scale,
        (by_height * top_weight + by_volume * area_a) * scale_z,
        by_area * d_yaw,
    )

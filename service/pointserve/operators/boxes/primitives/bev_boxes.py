"""The overlap of two boxes, in float64.

A BEV box is a column of the table from `compute_bev_boxes`. The formulas have no branch on a
value, so its entries may be scalars in a kernel or arrays in a specification.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size

# The entries of a BEV box. RADIUS is that of a bounding circle. SCALE and SCALE_Z are powers of
# two that bring the larger half size and the height near 1, so that no volume overflows.
X, Y, RADIUS, HALF_X, HALF_Y, COS, SIN, SCALE, BOTTOM, HEIGHT, SCALE_Z, BEV_BOX_SIZE = range(12)

# The denominator of the intersection: the union, the first box, or none.
IOU, IOF, OVERLAP = range(3)
MODE_CODES = {"iou": IOU, "iof": IOF, "overlap": OVERLAP}

# Enlarges a bounding circle by more than the rounding error of a float32 distance.
RADIUS_FACTOR = 1 + 2**-20
# Keeps a scale and its reciprocal in the normal range of float64.
MAX_SCALE_EXPONENT = 1000
# Counterclockwise, in units of the half sizes.
_CORNER_SIGNS = ((-1.0, 1.0), (-1.0, -1.0), (1.0, -1.0), (1.0, 1.0))


def compute_bev_boxes(
    run: Run, boxes: Array, *, is_3d: bool = False, rotated: bool = True
) -> Array:
    """Return the BEV boxes [BEV_BOX_SIZE, N] of `boxes`.

    Unless `is_3d`, each box spans z from 0 to 1, so that its volume equals its area.
    """
    bev_boxes = run.empty((BEV_BOX_SIZE, len(boxes)), np.float64)

    def fill_tile(start: int, stop: int) -> None:
        tile = bev_boxes[:, start:stop]
        tile[X], tile[Y], z, dx, dy, dz, yaw = boxes[start:stop, :7].T.astype(np.float64, "C")
        tile[HALF_X], tile[HALF_Y] = dx / 2, dy / 2
        tile[RADIUS] = np.hypot(tile[HALF_X], tile[HALF_Y]) * RADIUS_FACTOR
        tile[SCALE] = _compute_scale(np.maximum(dx, dy) / 2)
        tile[COS], tile[SIN] = (np.cos(yaw), np.sin(yaw)) if rotated else (1, 0)
        vertical = (z, dz, _compute_scale(dz)) if is_3d else (0, 1, 1)
        tile[BOTTOM], tile[HEIGHT], tile[SCALE_Z] = vertical

    tile_size = choose_numpy_tile_size(2 * BEV_BOX_SIZE)
    run.tiles("project", len(boxes), tile_size, fill_tile, serial=True)
    return bev_boxes


def _compute_scale(lengths: Array) -> Array:
    exponents = np.frexp(lengths)[1].clip(-MAX_SCALE_EXPONENT, MAX_SCALE_EXPONENT)
    return np.asarray(np.ldexp(1.0, -exponents))


def may_overlap(a: Any, x: Any, y: Any, radius: Any) -> Any:
    """Return whether the bounding circle of BEV box `a` intersects the given circles."""
    offset_x, offset_y, radius_sum = x - a[X], y - a[Y], radius + a[RADIUS]
    return offset_x * offset_x + offset_y * offset_y <= radius_sum * radius_sum


def compute_relative_pose(a: Any, b: Any) -> tuple[Any, ...]:
    """Return the half sizes of `a` and `b`, and the x, y, cos and sin of `b` in the frame of `a`.

    Lengths are multiplied by the smaller SCALE.
    """
    scale = np.minimum(a[SCALE], b[SCALE])
    offset_x, offset_y = (b[X] - a[X]) * scale, (b[Y] - a[Y]) * scale
    x, y = offset_x * a[COS] + offset_y * a[SIN], offset_y * a[COS] - offset_x * a[SIN]
    cos, sin = a[COS] * b[COS] + a[SIN] * b[SIN], a[COS] * b[SIN] - a[SIN] * b[COS]
    cos = cos / (np.abs(cos) * (sin == 0) + (sin != 0))  # Exactly 1 if the yaws are equal.
    half_sizes = a[HALF_X] * scale, a[HALF_Y] * scale, b[HALF_X] * scale, b[HALF_Y] * scale
    return (*half_sizes, x, y, cos, sin)


def compute_areas(pose: Any) -> tuple[Any, Any, Any]:
    """Return the areas of the intersection, of `a` and of `b`, from their relative pose.

    The intersection is the integral of -y dx along the boundary of `b`, with x and y clamped to
    `a`. This clips exactly, and has no degenerate cases.
    """
    ax, ay, bx, by, x, y, cos, sin = pose
    # If there is a separating axis, the result is exactly 0 instead of a rounding error.
    abs_cos, abs_sin = np.abs(cos), np.abs(sin)
    overlaps = np.abs(x) < ax + bx * abs_cos + by * abs_sin
    overlaps &= np.abs(y) < ay + bx * abs_sin + by * abs_cos
    overlaps &= np.abs(x * cos + y * sin) < bx + ax * abs_cos + ay * abs_sin
    overlaps &= np.abs(y * cos - x * sin) < by + ax * abs_sin + ay * abs_cos

    area = 0.0 * ax
    x0, y0 = x + (bx * cos - by * sin), y + (bx * sin + by * cos)
    for sign_x, sign_y in _CORNER_SIGNS:
        x1 = x + (sign_x * bx * cos - sign_y * by * sin)
        y1 = y + (sign_x * bx * sin + sign_y * by * cos)
        start_x, end_x = np.fmin(np.fmax(x0, -ax), ax), np.fmin(np.fmax(x1, -ax), ax)
        slope = (y1 - y0) / (x1 - x0 + (x1 == x0))
        start_y, end_y = y0 + (start_x - x0) * slope, y1 + (end_x - x1) * slope
        low, high = np.fmin(start_y, end_y), np.fmax(start_y, end_y)
        clamped_low = np.fmin(np.fmax(low, -ay), ay)
        span_inside = np.fmin(np.fmax(high, -ay), ay) - clamped_low
        span_above = np.fmax(high - np.fmax(low, ay), 0.0)
        span = high - low + (high == low)
        mean_y = clamped_low + span_inside * (span_above + span_inside / 2) / span
        area = area + (start_x - end_x) * mean_y
        x0, y0 = x1, y1
    area_a, area_b = 4 * ax * ay, 4 * bx * by
    return np.abs(np.fmin(np.fmax(area * overlaps, 0.0), np.fmin(area_a, area_b))), area_a, area_b


def compute_heights(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Return the heights of the intersection, of `a` and of `b`, times the smaller SCALE_Z."""
    scale = np.minimum(a[SCALE_Z], b[SCALE_Z])
    offset, height_a, height_b = b[BOTTOM] - a[BOTTOM], a[HEIGHT], b[HEIGHT]
    # Unlike the difference of a top and a bottom, this is exact if the boxes are equal.
    height = np.fmin(height_a - np.fmax(offset, 0.0), height_b + np.fmin(offset, 0.0))
    return np.fmax(height, 0.0) * scale, height_a * scale, height_b * scale


def compute_overlap(a: Any, b: Any, mode_code: int) -> Any:
    """Return the intersection volume of two BEV boxes, normalized as `mode_code` selects."""
    area, area_a, area_b = compute_areas(compute_relative_pose(a, b))
    height, height_a, height_b = compute_heights(a, b)
    volume = np.abs(area * height)
    if mode_code == OVERLAP:
        scale = np.minimum(a[SCALE], b[SCALE])
        return volume / scale / np.minimum(a[SCALE_Z], b[SCALE_Z]) / scale
    denominator = area_a * height_a
    if mode_code == IOU:
        denominator = denominator + area_b * height_b - volume
    return volume / (denominator + (volume == 0))

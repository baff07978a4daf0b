"""The overlap of two boxes, in float64.

The formulas are those of the specification's `bev_boxes` module, which explains them. Here a
BEV box is a pointer to a row of the table from `compute_bev_boxes`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate, launch
from pointserve.kernels.triton.spatial.common import compute_power_of_two, get_biased_exponent
from pointserve.operators.boxes.primitives import bev_boxes as specification

X, Y, RADIUS, HALF_X, HALF_Y, COS, SIN, SCALE, BOTTOM, HEIGHT, SCALE_Z, BEV_BOX_SIZE = map(
    tl.constexpr, range(specification.BEV_BOX_SIZE + 1)
)
_RADIUS_FACTOR = tl.constexpr(specification.RADIUS_FACTOR)
_MAX_SCALE_EXPONENT = tl.constexpr(specification.MAX_SCALE_EXPONENT)
_BLOCK_SIZE = 128


def compute_bev_boxes(
    run: Run,
    boxes: Tensor,
    order: Tensor | None = None,
    *,
    is_3d: bool = False,
    rotated: bool = True,
) -> Tensor:
    """Return the BEV boxes [N, BEV_BOX_SIZE] of `boxes`, or of `boxes[order]`."""
    bev_boxes = allocate(run, (len(boxes), specification.BEV_BOX_SIZE), torch.float64)
    launch(
        run,
        _compute_bev_boxes_kernel,
        len(boxes),
        _BLOCK_SIZE,
        boxes,
        order,
        bev_boxes,
        len(boxes),
        boxes.shape[1],
        is_3d=is_3d,
        rotated=rotated,
        block_size=_BLOCK_SIZE,
    )
    return bev_boxes


@triton.jit
def _compute_scale(lengths):
    exponents = tl.where(lengths == 0, 0, get_biased_exponent(tl.abs(lengths)) - 1022)
    return compute_power_of_two(
        -tl.minimum(tl.maximum(exponents, -_MAX_SCALE_EXPONENT), _MAX_SCALE_EXPONENT)
    )


@triton.jit(do_not_specialize=["box_count", "stride"])
def _compute_bev_boxes_kernel(
    boxes,
    order,
    bev_boxes,
    box_count,
    stride,
    is_3d: tl.constexpr,
    rotated: tl.constexpr,
    block_size: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    mask = rows < box_count
    bev_box = bev_boxes + rows * BEV_BOX_SIZE
    if order is not None:
        rows = tl.load(order + rows, mask, other=0)
    box = boxes + tl.where(mask, rows, 0) * stride
    half_x, half_y = tl.load(box + 3).to(tl.float64) / 2, tl.load(box + 4).to(tl.float64) / 2
    scale = _compute_scale(tl.maximum(half_x, half_y))
    scaled_x, scaled_y = half_x * scale, half_y * scale
    radius = tl.sqrt(scaled_x * scaled_x + scaled_y * scaled_y) / scale * _RADIUS_FACTOR
    yaw = tl.load(box + 6, mask & rotated, other=0).to(tl.float64)
    height = tl.load(box + 5, mask & is_3d, other=1).to(tl.float64)
    tl.store(bev_box + X, tl.load(box), mask)
    tl.store(bev_box + Y, tl.load(box + 1), mask)
    tl.store(bev_box + RADIUS, radius, mask)
    tl.store(bev_box + HALF_X, half_x, mask)
    tl.store(bev_box + HALF_Y, half_y, mask)
    tl.store(bev_box + COS, tl.cos(yaw), mask)
    tl.store(bev_box + SIN, tl.sin(yaw), mask)
    tl.store(bev_box + SCALE, scale, mask)
    tl.store(bev_box + BOTTOM, tl.load(box + 2, mask & is_3d, other=0), mask)
    tl.store(bev_box + HEIGHT, height, mask)
    tl.store(bev_box + SCALE_Z, _compute_scale(height) if is_3d else height, mask)


@triton.jit
def may_overlap(a, b):
    """Return whether the bounding circles intersect."""
    offset_x, offset_y = tl.load(b + X) - tl.load(a + X), tl.load(b + Y) - tl.load(a + Y)
    radius_sum = tl.load(b + RADIUS) + tl.load(a + RADIUS)
    return offset_x * offset_x + offset_y * offset_y <= radius_sum * radius_sum


@triton.jit
def load_scales(a, b):
    """Return the smaller horizontal scale and the smaller vertical scale."""
    scale = tl.minimum(tl.load(a + SCALE), tl.load(b + SCALE))
    return scale, tl.minimum(tl.load(a + SCALE_Z), tl.load(b + SCALE_Z))


@triton.jit
def compute_relative_pose(a, b, scale):
    """Return the half sizes of `a` and `b`, and the x, y, cos and sin of `b` relative to `a`."""
    offset_x = (tl.load(b + X) - tl.load(a + X)) * scale
    offset_y = (tl.load(b + Y) - tl.load(a + Y)) * scale
    cos_a, sin_a = tl.load(a + COS), tl.load(a + SIN)
    cos_b, sin_b = tl.load(b + COS), tl.load(b + SIN)
    cos, sin = cos_a * cos_b + sin_a * sin_b, cos_a * sin_b - sin_a * cos_b
    return (
        tl.load(a + HALF_X) * scale,
        tl.load(a + HALF_Y) * scale,
        tl.load(b + HALF_X) * scale,
        tl.load(b + HALF_Y) * scale,
        offset_x * cos_a + offset_y * sin_a,
        offset_y * cos_a - offset_x * sin_a,
        tl.where(sin == 0, tl.where(cos < 0, -1.0, 1.0), cos),
        sin,
    )


@triton.jit
def _integrate_side(x0, y0, x1, y1, ax, ay):
    """Return the integral of -y dx along a segment, with x and y clamped to `ax` and `ay`."""
    start_x, end_x = tl.minimum(tl.maximum(x0, -ax), ax), tl.minimum(tl.maximum(x1, -ax), ax)
    slope = (y1 - y0) / tl.where(x1 == x0, 1, x1 - x0)
    start_y, end_y = y0 + (start_x - x0) * slope, y1 + (end_x - x1) * slope
    low, high = tl.minimum(start_y, end_y), tl.maximum(start_y, end_y)
    clamped_low = tl.minimum(tl.maximum(low, -ay), ay)
    span_inside = tl.minimum(tl.maximum(high, -ay), ay) - clamped_low
    span_above = tl.maximum(high - tl.maximum(low, ay), 0)
    span = high - low + (high == low).to(tl.float64)
    return (start_x - end_x) * (clamped_low + span_inside * (span_above + span_inside / 2) / span)


@triton.jit
def compute_areas(pose):
    """Return the areas of the intersection, of `a` and of `b`."""
    ax, ay, bx, by, x, y, cos, sin = pose
    abs_cos, abs_sin = tl.abs(cos), tl.abs(sin)
    overlaps = tl.abs(x) < ax + bx * abs_cos + by * abs_sin
    overlaps &= tl.abs(y) < ay + bx * abs_sin + by * abs_cos
    overlaps &= tl.abs(x * cos + y * sin) < bx + ax * abs_cos + ay * abs_sin
    overlaps &= tl.abs(y * cos - x * sin) < by + ax * abs_sin + ay * abs_cos

    # The offsets of two adjacent corners of `b`. The other two are their negatives.
    u_x, u_y = bx * cos - by * sin, bx * sin + by * cos
    v_x, v_y = bx * cos + by * sin, bx * sin - by * cos
    area = _integrate_side(x + u_x, y + u_y, x - v_x, y - v_y, ax, ay)
    area += _integrate_side(x - v_x, y - v_y, x - u_x, y - u_y, ax, ay)
    area += _integrate_side(x - u_x, y - u_y, x + v_x, y + v_y, ax, ay)
    area += _integrate_side(x + v_x, y + v_y, x + u_x, y + u_y, ax, ay)
    area_a, area_b = 4 * ax * ay, 4 * bx * by
    area = tl.minimum(tl.where(overlaps & (area > 0), area, 0), tl.minimum(area_a, area_b))
    return tl.abs(area), area_a, area_b


@triton.jit
def compute_heights(a, b, scale_z):
    """Return the heights of the intersection, of `a` and of `b`."""
    offset = tl.load(b + BOTTOM) - tl.load(a + BOTTOM)
    height_a, height_b = tl.load(a + HEIGHT), tl.load(b + HEIGHT)
    height = tl.minimum(height_a - tl.maximum(offset, 0), height_b + tl.minimum(offset, 0))
    return tl.maximum(height, 0) * scale_z, height_a * scale_z, height_b * scale_z


@triton.jit
def compute_overlap(a, b, mode: tl.constexpr):
    """Return the intersection volume of two BEV boxes, normalized as `mode` selects."""
    scale, scale_z = load_scales(a, b)
    area, area_a, area_b = compute_areas(compute_relative_pose(a, b, scale))
    height, height_a, height_b = compute_heights(a, b, scale_z)
    volume = tl.abs(area * height)
    if mode == "overlap":
        overlap = volume / scale / scale_z / scale
    else:
        denominator = area_a * height_a
        if mode == "iou":
            denominator = denominator + area_b * height_b - volume
        overlap = volume / tl.where(volume == 0, 1, denominator)
    return overlap

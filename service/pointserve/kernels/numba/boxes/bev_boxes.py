"""BEV boxes in kernels, and the compiled formulas of the specification."""

import math
from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import inline, kernel, register_inline
from pointserve.kernels.numba.jit.simd import LANES, load, load_vector, make_prefix_mask, pack_mask
from pointserve.operators.boxes.primitives import bev_boxes, derivatives
from pointserve.operators.boxes.primitives.bev_boxes import (
    BEV_BOX_SIZE,
    BOTTOM,
    COS,
    HALF_X,
    HALF_Y,
    HEIGHT,
    MAX_SCALE_EXPONENT,
    RADIUS,
    RADIUS_FACTOR,
    SCALE,
    SCALE_Z,
    SIN,
    X,
    Y,
    may_overlap,
)

# The cost of a sine and a cosine, for choosing tile sizes.
_NS_PER_BEV_BOX = 30

# The formulas call each other by their Python names, which `inline` would not resolve.
for _formula in (
    bev_boxes.may_overlap,
    bev_boxes.compute_relative_pose,
    bev_boxes.compute_areas,
    bev_boxes.compute_heights,
    bev_boxes.compute_overlap,
    derivatives.clip_to_slab,
    derivatives.differentiate_area,
    derivatives.differentiate_iou,
):
    register_inline(_formula)


def compute_bev_boxes(
    run: Run, boxes: Array, *, is_3d: bool = False, rotated: bool = True
) -> Array:
    """Return the BEV boxes of the specification. Only RADIUS may round differently."""
    table = run.empty((BEV_BOX_SIZE, len(boxes)), np.float64)

    def fill_tile(start: int, stop: int) -> None:
        _fill_bev_boxes(start, stop, boxes, is_3d, table)
        if rotated:  # NumPy's sine and cosine may differ from Numba's in the last bit.
            yaw = boxes[start:stop, 6].astype(np.float64)
            np.cos(yaw, out=table[COS, start:stop])
            np.sin(yaw, out=table[SIN, start:stop])

    run.distribute_tasks("project", len(boxes), _NS_PER_BEV_BOX, fill_tile)
    return table


@kernel
def _fill_bev_boxes(start: int, stop: int, boxes: Array, is_3d: bool, table: Array) -> None:
    """Write the BEV boxes for a yaw of 0."""
    for box in range(start, stop):
        half_x, half_y = np.float64(boxes[box, 3]) / 2, np.float64(boxes[box, 4]) / 2
        scale = _compute_scale(max(half_x, half_y))
        radius = math.sqrt((half_x * scale) ** 2 + (half_y * scale) ** 2) / scale
        table[X, box], table[Y, box] = boxes[box, 0], boxes[box, 1]
        table[HALF_X, box], table[HALF_Y, box] = half_x, half_y
        table[RADIUS, box], table[SCALE, box] = radius * RADIUS_FACTOR, scale
        table[COS, box], table[SIN, box] = 1, 0
        table[BOTTOM, box] = boxes[box, 2] if is_3d else 0
        table[HEIGHT, box] = boxes[box, 5] if is_3d else 1
        table[SCALE_Z, box] = _compute_scale(np.float64(boxes[box, 5])) if is_3d else 1


@inline
def _compute_scale(length: float) -> float:
    exponent = min(max(math.frexp(length)[1], -MAX_SCALE_EXPONENT), MAX_SCALE_EXPONENT)
    return math.ldexp(1.0, -exponent)


@inline
def load_bev_box(table: Array, box: int) -> Any:
    stride = table.shape[1]
    return (
        load(table, box),
        load(table, box + stride),
        load(table, box + 2 * stride),
        load(table, box + 3 * stride),
        load(table, box + 4 * stride),
        load(table, box + 5 * stride),
        load(table, box + 6 * stride),
        load(table, box + 7 * stride),
        load(table, box + 8 * stride),
        load(table, box + 9 * stride),
        load(table, box + 10 * stride),
    )


@inline
def find_candidates(bev_box: Any, table: Array, start: int, stop: int) -> int:
    """Return the mask of the first LANES boxes in `range(start, stop)` near `bev_box`.

    Lanes past the last box read the next row of `table`, and are masked.
    """
    stride = table.shape[1]
    x, y = load_vector(table, X * stride + start), load_vector(table, Y * stride + start)
    radius = load_vector(table, RADIUS * stride + start)
    return pack_mask(may_overlap(bev_box, x, y, radius)) & make_prefix_mask(stop - start, LANES)

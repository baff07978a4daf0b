"""Constraints on boxes. The specification runs only to describe a violation."""

import math

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import load
from pointserve.operators.boxes.primitives import constraints


@constraints.require_valid_boxes.register("numba")
def require_valid_boxes(run: Run, name: str, boxes: Array) -> None:
    if not _are_columns_valid(boxes, 7):
        constraints.require_valid_boxes.run_reference(run, name, boxes)


@constraints.require_finite_centers.register("numba")
def require_finite_centers(run: Run, name: str, boxes: Array) -> None:
    if not _are_columns_valid(boxes, 2):
        constraints.require_finite_centers.run_reference(run, name, boxes)


@kernel
def _are_columns_valid(boxes: Array, column_count: int) -> bool:
    is_valid = True
    for box in range(len(boxes)):
        for column in range(column_count):
            value = load(boxes, box * boxes.shape[1] + column)
            is_valid &= math.isfinite(value) & ((value >= 0) | (column < 3) | (column > 5))
    return is_valid

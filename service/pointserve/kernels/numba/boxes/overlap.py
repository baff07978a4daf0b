"""Overlaps of boxes: bounding circles reject most pairs, and the rest are clipped."""

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.boxes.bev_boxes import (
    compute_bev_boxes,
    find_candidates,
    load_bev_box,
)
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import LANES, find_lowest_bit, load, store
from pointserve.operators.boxes.primitives import overlap as primitives
from pointserve.operators.boxes.primitives.bev_boxes import (
    MODE_CODES,
    compute_overlap,
)
from pointserve.operators.boxes.primitives.derivatives import differentiate_iou

# Costs for choosing tile sizes. Most aligned pairs are clipped, but few pairs of a table.
_NS_PER_TABLE_PAIR, _NS_PER_ALIGNED_PAIR, _NS_PER_GRADIENT = 10, 60, 120
# The columns of a box that do not affect the bird's-eye view.
_Z, _DZ = 2, 5


@primitives.compute_overlaps.register("numba")
def compute_overlaps(run: Run, a: Array, b: Array, mode: str, is_3d: bool, aligned: bool) -> Array:
    overlaps = run.empty((len(a), 1 if aligned else len(b)), a.dtype)
    ns_per_row = _NS_PER_ALIGNED_PAIR if aligned else _NS_PER_TABLE_PAIR * len(b)
    a, b = (compute_bev_boxes(run, boxes, is_3d=is_3d) for boxes in (a, b))
    arguments = a, b, MODE_CODES[mode], aligned, overlaps
    run.distribute_tasks("clip", len(overlaps), ns_per_row, _fill_overlaps, *arguments)
    return overlaps.reshape(-1) if aligned else overlaps


@primitives.compute_iou_gradients.register("numba")
def compute_iou_gradients(
    run: Run, grad_out: Array, a: Array, b: Array, is_3d: bool
) -> tuple[Array, Array]:
    grad_a, grad_b = run.zeros(a.shape, a.dtype), run.zeros(b.shape, b.dtype)
    a, b = (compute_bev_boxes(run, boxes, is_3d=is_3d) for boxes in (a, b))

    def fill_tile(start: int, stop: int) -> None:
        _fill_gradient(start, stop, grad_out, a, b, is_3d, grad_a)
        _fill_gradient(start, stop, grad_out, b, a, is_3d, grad_b)

    run.distribute_tasks("clip", len(grad_out), 2 * _NS_PER_GRADIENT, fill_tile)
    return grad_a, grad_b


@kernel
def _fill_overlaps(
    start: int, stop: int, a: Array, b: Array, mode_code: int, aligned: bool, overlaps: Array
) -> None:
    column_count = overlaps.shape[1]
    for row in range(start, stop):
        bev_box, start_box = load_bev_box(a, row), row if aligned else 0
        offset, stop_box = row * column_count - start_box, start_box + column_count
        for box in range(start_box, stop_box):
            store(overlaps, offset + box, 0)
        for first in range(start_box, stop_box, LANES):
            candidates = find_candidates(bev_box, b, first, stop_box)
            while candidates:
                box = first + find_lowest_bit(candidates)
                candidates &= candidates - 1
                overlap = compute_overlap(bev_box, load_bev_box(b, box), mode_code)
                store(overlaps, offset + box, overlap)


@kernel
def _fill_gradient(
    start: int, stop: int, grad_out: Array, a: Array, b: Array, is_3d: bool, grad_a: Array
) -> None:
    for row in range(start, stop):
        bev_box = load_bev_box(a, row)
        if find_candidates(bev_box, b, row, row + 1):
            for column, value in enumerate(differentiate_iou(bev_box, load_bev_box(b, row))):
                if value != 0 and (is_3d or column not in (_Z, _DZ)):
                    store(grad_a, row * grad_a.shape[1] + column, value * load(grad_out, row))

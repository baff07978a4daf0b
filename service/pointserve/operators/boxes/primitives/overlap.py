"""The overlaps of pairs of boxes, and the gradient of their IoU."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size
from pointserve.operators.boxes.primitives.bev_boxes import (
    MODE_CODES,
    compute_bev_boxes,
    compute_overlap,
    may_overlap,
)
from pointserve.operators.boxes.primitives.derivatives import differentiate_iou

# The float64 temporaries per pair of boxes when the formulas run on arrays.
TEMPORARIES_PER_PAIR = 64


@Primitive
def compute_overlaps(run: Run, a: Array, b: Array, mode: str, is_3d: bool, aligned: bool) -> Array:
    """Return the overlap of each pair of boxes: [A,B], or [N] if `aligned`."""
    overlaps = run.zeros(len(a) if aligned else (len(a), len(b)), a.dtype)
    a, b = (compute_bev_boxes(run, boxes, is_3d=is_3d) for boxes in (a, b))
    column_count = 1 if aligned else b.shape[1]

    def fill_tile(start: int, stop: int) -> None:
        pairs = np.arange(start, stop)
        rows, columns = (pairs, pairs) if aligned else np.divmod(pairs, column_count)
        is_near = may_overlap(a[:3, rows], *b[:3, columns])
        values = compute_overlap(a[:, rows[is_near]], b[:, columns[is_near]], MODE_CODES[mode])
        overlaps.reshape(-1)[pairs[is_near]] = values

    run.tiles("clip", overlaps.size, _reserve_tile(run, overlaps.size), fill_tile, serial=True)
    return overlaps


@Primitive
def compute_iou_gradients(
    run: Run, grad_out: Array, a: Array, b: Array, is_3d: bool
) -> tuple[Array, Array]:
    """Return the gradients of the aligned IoU, shaped as `a` and `b`."""
    grad_a, grad_b = run.zeros(a.shape, a.dtype), run.zeros(b.shape, b.dtype)
    a, b = (compute_bev_boxes(run, boxes, is_3d=is_3d) for boxes in (a, b))
    columns = get_differentiable_columns(is_3d)

    def fill_tile(start: int, stop: int) -> None:
        rows = start + np.flatnonzero(may_overlap(a[:, start:stop], *b[:3, start:stop]))
        for gradient, box, other in (grad_a, a, b), (grad_b, b, a):
            derivatives = differentiate_iou(box[:, rows], other[:, rows])
            for column in columns:
                values = derivatives[column]
                gradient[rows, column] = np.where(values == 0, 0, values * grad_out[rows])

    run.tiles("clip", len(grad_out), _reserve_tile(run, len(grad_out)), fill_tile, serial=True)
    return grad_a, grad_b


def get_differentiable_columns(is_3d: bool) -> tuple[int, ...]:
    return (0, 1, 2, 3, 4, 5, 6) if is_3d else (0, 1, 3, 4, 6)


def _reserve_tile(run: Run, pair_count: int) -> int:
    """Reserve the temporaries of one tile, and return its number of pairs."""
    tile_size = choose_numpy_tile_size(TEMPORARIES_PER_PAIR)
    run.reserve(min(tile_size, pair_count), np.float64, TEMPORARIES_PER_PAIR)
    return tile_size

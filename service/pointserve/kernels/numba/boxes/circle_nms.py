"""Greedy non-maximum suppression by distance: each box looks up the kept ones in a hash grid.

Kept centers are further apart than the radius, so a cell holds only a few.
"""

import math
from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.boxes.ranking import sort_by_score
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import int64, load, store, where
from pointserve.kernels.numba.neighbors.grid import (
    BUCKETS_PER_BLOCK,
    CELL_WIDTH_PER_RADIUS,
    MAX_RADIUS,
    compute_bucket,
    find_cells,
)
from pointserve.operators.boxes.primitives import nms as primitives
from pointserve.operators.boxes.primitives.bev_boxes import RADIUS_FACTOR

# A few milliseconds between checkpoints.
_BOXES_PER_TILE = 1 << 16
# More than the squares that underflow can lose, by item size.
_UNDERFLOW_SLACK = {4: 2.0**-124, 8: 2.0**-1020}

_is_within_distance = inline(primitives.is_within_distance)


@primitives.suppress_by_distance.register("numba")
def suppress_by_distance(run: Run, boxes: Array, scores: Array, dist2_threshold: float) -> Array:
    order, count = sort_by_score(run, scores), len(boxes)
    threshold = boxes.dtype.type(dist2_threshold)
    # No larger distance has a square that rounds to the threshold or less.
    max_dist2 = float(threshold) * RADIUS_FACTOR + _UNDERFLOW_SLACK[boxes.itemsize]
    radius, block_bits = min(math.sqrt(max_dist2), MAX_RADIUS), (count | 1).bit_length()
    links = run.empty(count + (BUCKETS_PER_BLOCK << block_bits) + 1, np.int32)
    arguments = boxes, threshold, radius, 64 - block_bits, links, order
    counts = run.tiles("suppress", count, _BOXES_PER_TILE, _suppress_boxes, *arguments, serial=True)
    return order[: max(counts, default=0)]


@kernel
def _suppress_boxes(
    start: int,
    stop: int,
    boxes: Array,
    dist2_threshold: Any,
    radius: float,
    shift: int,
    links: Array,
    order: Array,
) -> int:
    """Move the kept rows in `order[start:stop]` to the earlier ones, and return their total.

    `links` holds the next row in each row's bucket, the first row of each bucket, and that total.
    """
    for head in range(len(order), len(links) if start == 0 else 0):
        store(links, head, -1)
    kept_count = int64(load(links, len(links) - 1)) if start else 0
    cells_per_unit, stride = 1 / (radius * CELL_WIDTH_PER_RADIUS), boxes.shape[1]
    for rank in range(start, stop):
        row = int64(load(order, rank))
        x, y = load(boxes, row * stride), load(boxes, row * stride + 1)
        a0, a1 = find_cells(x, radius, cells_per_unit)
        b0, b1 = find_cells(y, radius, cells_per_unit)
        is_suppressed, head = False, 0
        # The box's own cell is the last.
        for corner in range(4):
            a, b = where(corner & 2 > 0, a0, a1), where(corner & 1 > 0, b0, b1)
            head = len(order) + compute_bucket(0, a, b, 0, shift)
            other = load(links, head)
            while other >= 0:
                other_x, other_y = load(boxes, other * stride), load(boxes, other * stride + 1)
                is_suppressed |= _is_within_distance(other_x, other_y, x, y, dist2_threshold)
                other = load(links, other)
        if not is_suppressed:
            store(links, row, load(links, head))
            store(links, head, row)
            store(order, kept_count, row)
            kept_count += 1
    store(links, len(links) - 1, kept_count)
    return kept_count

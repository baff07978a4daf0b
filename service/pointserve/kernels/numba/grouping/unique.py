"""Finding unique rows, by encoding each as one integer key."""

import math
from collections.abc import Sequence

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_tile_size
from pointserve.kernels.numba.grouping.bitmap import NS_PER_KEY, find_unique_keys
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    WIDTH_4,
    fill_as,
    int32,
    load,
    load_as,
    load_first_as,
    maximum,
    store,
    where,
)
from pointserve.operators.grouping import primitives
from pointserve.operators.grouping.primitives.keys import KEY_LIMIT

# A cell has four coordinates. A row with fewer columns omits leading zeros.
Int4 = tuple[int, int, int, int]

# A vector width that every column count divides, so that each lane stays in one column.
_WIDTH_24 = WIDTH_4 * 6


class KeyEncoder:
    """Numbers the cells from `low` to `high`, both included, in ascending lexicographic order."""

    def __init__(self, low: Sequence[int], high: Sequence[int]) -> None:
        widths = [max(int(last) - int(first) + 1, 1) for first, last in zip(low, high, strict=True)]
        self.low: Int4 = (int(low[0]), int(low[1]), int(low[2]), int(low[3]))
        self.steps: Int4 = (math.prod(widths[1:]), widths[2] * widths[3], widths[3], 1)
        self.span = math.prod(widths)
        self.fits = self.span <= KEY_LIMIT

    def decode(self, run: Run, keys: Array, column_count: int) -> Array:
        """Return the last `column_count` coordinates of the cells of the ascending `keys`."""
        rows = run.empty((len(keys), column_count), np.int32)
        arguments = (keys, self.low, self.steps, rows)
        run.distribute_tasks("decode", len(keys), 3 * NS_PER_KEY, _decode_keys, *arguments)
        return rows


@primitives.group_rows.register("numba")
def group_rows(run: Run, rows: Array) -> tuple[Array, Array]:
    row_count, column_count = rows.shape
    encoder = KeyEncoder(*_find_bounds(run, rows))
    if not encoder.fits:
        return primitives.group_rows.run_reference(run, rows)
    keys, group_index = run.empty(row_count, np.int64), run.empty(row_count, np.int32)
    arguments = (rows, encoder.low, encoder.steps, keys)
    run.distribute_tasks("encode", row_count, NS_PER_KEY, _encode_rows, *arguments)
    unique_keys = find_unique_keys(run, keys, encoder.span, group_index)
    return encoder.decode(run, unique_keys, column_count), group_index


def _find_bounds(run: Run, rows: Array) -> tuple[list[int], list[int]]:
    """Return two cells between which all rows without a negative entry lie."""
    row_count, column_count = rows.shape
    tile_size = choose_tile_size(row_count, NS_PER_KEY)
    bounds = np.empty((2, ceil_div(row_count, tile_size), len(_WIDTH_24)), np.int32)
    run.tiles("bounds", row_count, tile_size, _find_lane_bounds, tile_size, rows, bounds)
    # The lower bounds are negated, so that one reduction finds both.
    lanes = bounds.reshape(2, bounds.size // (2 * column_count), column_count)
    low, high = lanes.max(axis=1, initial=-INT32_MAX).tolist()
    padding = [0] * (len(WIDTH_4) - column_count)
    return padding + [-value for value in low], padding + high


@kernel
def _find_lane_bounds(start: int, stop: int, tile_size: int, rows: Array, bounds: Array) -> None:
    """Store each lane's negated minimum of the non-negative entries, and its maximum."""
    lane_count, end = len(_WIDTH_24), stop * rows.shape[1]
    low, high = fill_as(_WIDTH_24, rows, INT32_MAX), fill_as(_WIDTH_24, rows, 0)
    for offset in range(start * rows.shape[1], end, lane_count):
        # The last vector overlaps earlier rows, if there are any. Otherwise it ends in zeros.
        first = max(min(offset, end - lane_count), 0)
        if end >= lane_count:
            value = load_as(_WIDTH_24, rows, first)
        else:
            value = load_first_as(_WIDTH_24, rows, first, end)
        low, high = where((value >= 0) & (value < low), value, low), maximum(value, high)
    store(bounds, start // tile_size * lane_count, low * -1)
    store(bounds, (bounds.shape[1] + start // tile_size) * lane_count, high)


@inline
def load_cell(rows: Array, row: int) -> Int4:
    """Return a row of 1 to 4 columns, after leading zeros."""
    column_count = rows.shape[1]
    end = (row + 1) * column_count
    return (
        load(rows, end - 4) if column_count > 3 else int32(0),
        load(rows, end - 3) if column_count > 2 else int32(0),
        load(rows, end - 2) if column_count > 1 else int32(0),
        load(rows, end - 1),
    )


@inline
def encode_cell(cell: Int4, low: Int4, steps: Int4) -> int:
    plane = (cell[0] - low[0]) * steps[0] + (cell[1] - low[1]) * steps[1]
    return plane + (cell[2] - low[2]) * steps[2] + (cell[3] - low[3])


@kernel
def _encode_rows(start: int, stop: int, rows: Array, low: Int4, steps: Int4, keys: Array) -> None:
    for row in range(start, stop):
        cell = load_cell(rows, row)
        is_valid = cell[0] | cell[1] | cell[2] | cell[3] >= 0
        store(keys, row, where(is_valid, encode_cell(cell, low, steps), -1))


@kernel
def _decode_keys(start: int, stop: int, keys: Array, low: Int4, steps: Int4, rows: Array) -> None:
    column_count = rows.shape[1]
    line_key, batch, z, y = -steps[2], 0, 0, 0
    for row in range(start, stop):
        key = load(keys, row)
        if key - line_key >= steps[2]:  # Divide only if the key is on another line of cells.
            batch, remainder = divmod(key, steps[0])
            z, remainder = divmod(remainder, steps[1])
            y, remainder = divmod(remainder, steps[2])
            line_key = key - remainder
        # An omitted coordinate is stored in the first column, and then overwritten.
        first, end = row * column_count, (row + 1) * column_count
        store(rows, first, batch + low[0])
        store(rows, max(end - 3, first), z + low[1])
        store(rows, max(end - 2, first), y + low[2])
        store(rows, end - 1, key - line_key + low[3])

"""`gather_groups`: copying each group's values to its rows.

A row is stored as whole vectors, which overlap the next rows, since a masked store is slow.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_tile_size
from pointserve.kernels.numba.grouping.widths import choose_width, estimate_row_ns, get_lane_loop
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    fill_as,
    int64,
    load,
    load_as,
    load_first_as,
    store,
    store_first,
    where,
)
from pointserve.operators.grouping import primitives

# A gather only moves bits, so the float kernels serve every dtype of their size.
_FLOAT_TYPES = {4: np.float32, 8: np.float64}
# A thread's own copy of the groups pays from this many rows per group, and up to this size.
_MIN_ROWS_PER_TABLE_ROW, _MAX_TABLE_BYTES = 2, 1 << 20
# The time to copy a row from that table, and each of its elements.
_NS_PER_TABLE_ROW, _NS_PER_TABLE_ELEMENT = 0.5, 0.1


@primitives.gather_groups.register("numba")
def gather_groups(run: Run, values: Array, group_index: Array, sizes: Array | None = None) -> Array:
    if not values.size:
        return run.zeros((len(group_index), values.shape[1]), values.dtype)
    if not (float_type := _FLOAT_TYPES.get(values.itemsize)):
        return primitives.gather_groups.run_reference(run, values, group_index, sizes)
    slices = values.view(float_type)[None], group_index[None]
    return gather_slices(run, *slices, None if sizes is None else sizes[None]).view(values.dtype)


def gather_slices(run: Run, values: Array, group_index: Array, sizes: Array | None) -> Array:
    """Gather each slice of the floats `values` [B,G,C] by `group_index` [B or 1,N] into [B*N,C].

    `sizes` is [B or 1,G].
    """
    (slice_count, group_count, channel_count), row_count = values.shape, group_index.shape[1]
    out = run.empty((slice_count * row_count, channel_count), values.dtype)
    copy_ns = _NS_PER_TABLE_ROW + channel_count * _NS_PER_TABLE_ELEMENT
    part_size = max(choose_tile_size(len(out), copy_ns), ceil_div(len(out), run.thread_count))
    sizes = np.empty((0, 0), values.dtype) if sizes is None else sizes
    arguments = (choose_width(channel_count), values, group_index, sizes, out)
    is_reused = min(part_size, row_count) >= _MIN_ROWS_PER_TABLE_ROW * group_count
    if is_reused and values.nbytes <= slice_count * _MAX_TABLE_BYTES:
        table_size = (group_count + 1) * channel_count + LANES
        tables = run.empty((ceil_div(len(out), part_size), table_size), values.dtype)
        run.tiles("gather", len(out), part_size, _gather_from_table, part_size, tables, *arguments)
    else:
        row_ns = estimate_row_ns(channel_count)
        run.distribute_tasks("gather", len(out), row_ns, _gather_rows, *arguments)
    return out


@kernel
def _gather_from_table(
    start: int,
    stop: int,
    part_size: int,
    tables: Array,
    width: Any,
    values: Array,
    group_index: Array,
    sizes: Array,
    out: Array,
) -> None:
    """Divide each group once, into a padded table after a row of zeros, so that rows only copy."""
    row_count, channel_count = group_index.shape[1], out.shape[1] if len(width) > 1 else 1
    (lane_stop, step), table = get_lane_loop(width, channel_count), tables[start // part_size]
    for lane in range(0, lane_stop, step):
        store(table, lane, fill_as(width, table, 0))
    for outer in range(start // row_count, (stop - 1) // row_count + 1):
        first_row, source_rows = outer * row_count, values[outer]
        for group in range(len(source_rows)):
            for lane in range(0, lane_stop, step):
                offset = group * channel_count + lane
                value = load_first_as(width, source_rows, offset, channel_count - lane)
                store(table, channel_count + offset, _divide_by_size(value, sizes, outer, group))
        index, rows = group_index[where(len(group_index) > 1, outer, 0)], out[first_row:]
        begin, end = max(start - first_row, 0), min(stop - first_row, row_count)
        vector_end = max(end - _count_overlapped_rows(width, channel_count), begin)
        for row in range(begin, vector_end):
            source, lane = (load(index, row) + 1) * channel_count, 0
            while True:
                store(rows, row * channel_count + lane, load_as(width, table, source + lane))
                lane += step
                if lane >= lane_stop:
                    break
        for row in range(vector_end, end):
            source = (load(index, row) + 1) * channel_count
            for lane in range(0, lane_stop, step):
                value = load_as(width, table, source + lane)
                store_first(rows, row * channel_count + lane, channel_count - lane, value)


@kernel
def _gather_rows(
    start: int, stop: int, width: Any, values: Array, group_index: Array, sizes: Array, out: Array
) -> None:
    row_count, channel_count = group_index.shape[1], out.shape[1] if len(width) > 1 else 1
    lane_stop, step = get_lane_loop(width, channel_count)
    excess_rows = _count_overlapped_rows(width, channel_count)
    unmasked_groups = np.uint64(max(values.shape[1] - excess_rows, 0))
    for outer in range(start // row_count, (stop - 1) // row_count + 1):
        first_row, source_rows = outer * row_count, values[outer]
        index = group_index[where(len(group_index) > 1, outer, 0)]
        target = max(start, first_row) * channel_count
        unmasked_stop = stop - excess_rows - first_row
        for row in range(max(start - first_row, 0), min(stop - first_row, row_count)):
            group, lane = int64(load(index, row)), 0
            source = group * channel_count
            if np.uint64(group) < unmasked_groups and row < unmasked_stop:
                while lane < lane_stop:
                    value = load_as(width, source_rows, source + lane)
                    store(out, target + lane, _divide_by_size(value, sizes, outer, group))
                    lane += step
            while lane < lane_stop:
                value = fill_as(width, out, 0)
                if group >= 0:
                    value = load_first_as(width, source_rows, source + lane, channel_count - lane)
                    value = _divide_by_size(value, sizes, outer, group)
                store_first(out, target + lane, stop * channel_count - target - lane, value)
                lane += step
            target += channel_count


@inline
def _count_overlapped_rows(width: Any, channel_count: int) -> int:
    """Return the number of later rows that the last vector of a row can reach."""
    return (len(width) - 2) // channel_count + 1


@inline
def _divide_by_size(value: Any, sizes: Array, outer: int, group: int) -> Any:
    if not len(sizes):
        return value
    size = load(sizes, where(len(sizes) > 1, outer, 0) * sizes.shape[1] + group)
    one = sizes.dtype.type(1)
    return value / where(size < one, one, size)

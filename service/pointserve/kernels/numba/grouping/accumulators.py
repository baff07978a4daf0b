"""The kernel that accumulates the rows of ranges of groups into tables, and writes their results.

A table has one slot per group: a row of accumulators, padded to whole vectors. `sign` is None for a
sum. A minimum is the maximum of the negated values, which is exact, so its sign is -1.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.kernels.numba.grouping.ranges import select_entries
from pointserve.kernels.numba.grouping.widths import get_lane_loop
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    convert,
    fill_as,
    int64,
    load,
    load_as,
    load_first_as,
    maximum,
    prefetch,
    store,
    store_first,
    where,
)

# Rows are prefetched this many elements ahead, but at most this many rows.
_PREFETCH_ELEMENTS, _MAX_PREFETCH_ROWS = 1536, 48


@kernel
def reduce_ranges(
    start: int,
    stop: int,
    split: tuple[int, int, int, int],
    width: Any,
    sign: int | None,
    is_mean: bool,
    values: Array,
    group_index: Array,
    row_index: Array,
    ptr: Array,
    selections: Array,
    counts: Array,
    table: Array,
    table_rows: Array,
    initial: Array,
    out: Array,
    argmax: Array,
    sizes: Array,
) -> None:
    """Run the tasks `start:stop`, each a part of the entries and a range of the groups of `out`.

    `split` holds the tasks per tile, the groups per range, the entries per part (0 to accumulate
    nothing), and the parts to merge and write (0 to write nothing). Each tile has its own share of
    the slots. `row_index`, `ptr`, `table_rows`, `initial` and `argmax` may be empty.
    """
    tile_size, range_size, part_size, part_count = split
    tile, range_count = start // tile_size, (len(out) - 1) // range_size + 1
    first_slot, selected = tile * counts.shape[1], selections[tile]
    if part_size:
        stop_slot = first_slot + range_size
        for slot in range(first_slot, stop_slot):
            store(counts, slot, 0)
        _, step = get_lane_loop(width, table.shape[1])
        for offset in range(first_slot * table.shape[1], stop_slot * table.shape[1], step):
            _reset_lanes(width, sign, table, table_rows, offset)
    for task in range(start, stop):
        first_entry, low = task // range_count * part_size, task % range_count * range_size
        stop_entry = min(first_entry + part_size, group_index.shape[1])
        high = min(low + range_size, len(out))
        if len(ptr):
            first_entry, stop_entry = (
                max(first_entry, load(ptr, low)),
                min(stop_entry, load(ptr, high)),
            )
        bounds = (first_entry, stop_entry, low, high, first_slot, len(out) // len(values))
        _accumulate_rows(
            width, sign, bounds, values, group_index, row_index, selected, counts, table, table_rows
        )
        for part in range(1, part_count):
            source_slot = first_slot + part * range_count * counts.shape[1]
            _merge_slots(
                width, sign, source_slot, first_slot, high - low, counts, table, table_rows
            )
        if part_count:
            groups = (low, high, first_slot, is_mean)
            _write_groups(
                width, sign, groups, counts, table, table_rows, initial, out, argmax, sizes
            )


@inline
def _accumulate_rows(
    width: Any,
    sign: int | None,
    bounds: tuple[int, int, int, int, int, int],
    values: Array,
    group_index: Array,
    row_index: Array,
    selected: Array,
    counts: Array,
    table: Array,
    table_rows: Array,
) -> None:
    """Accumulate the entries `start:stop` of each slice whose flat group is in `low:high`."""
    start, stop, low, high, first_slot, group_count = bounds
    channel_count = values.shape[2] if len(width) > 1 else 1
    lane_count, step = get_lane_loop(width, table.shape[1])
    last_lane, second_row = lane_count - len(width), selected.shape[1]
    distance = min(_PREFETCH_ELEMENTS // lane_count + 1, _MAX_PREFETCH_ROWS)
    for outer in range(low // group_count, (high - 1) // group_count + 1):
        first_group, rows = outer * group_count, values[outer]
        index = group_index[where(len(group_index) > 1, outer, 0)]
        slice_low, slice_high = max(low - first_group, 0), min(high - first_group, group_count)
        slot_offset, entry = first_slot + first_group - low, start
        if len(width) == 1 and slice_high - slice_low == group_count and not len(row_index):
            # For a scalar, selecting would take as long as adding, and only skip the -1 entries.
            for entry in range(start, stop):
                if load(index, entry) >= 0:
                    slot = slot_offset + load(index, entry)
                    store(counts, slot, load(counts, slot) + 1)
                    store(table, slot, load(table, slot) + load(rows, entry))
            continue
        while entry < stop:
            entry, count = select_entries(
                index, entry, stop, slice_low, slice_high, slot_offset, selected
            )
            for position in range(count if len(row_index) else 0):
                store(selected, position, load(row_index, load(selected, position)))
            for position in range(count):
                row, slot = int64(load(selected, position)), load(selected, second_row + position)
                store(counts, slot, load(counts, slot) + 1)
                source, target = row * channel_count, slot * lane_count
                if len(width) == LANES:  # Out-of-order execution covers shorter rows.
                    upcoming, lane = load(selected, position + distance) * channel_count, 0
                    while lane < last_lane:
                        prefetch(rows, upcoming + lane)
                        value = load_as(width, rows, source + lane)
                        _update_lanes(width, sign, table, table_rows, target + lane, value, row)
                        lane += step
                    prefetch(rows, upcoming + last_lane)
                    prefetch(rows, upcoming + channel_count - 1)
                value = load_first_as(width, rows, source + last_lane, channel_count - last_lane)
                _update_lanes(width, sign, table, table_rows, target + last_lane, value, row)


@inline
def _reset_lanes(
    width: Any, sign: int | None, table: Array, table_rows: Array, offset: int
) -> None:
    store(table, offset, fill_as(width, table, 0 if sign is None else -np.inf))
    if sign is not None and len(table_rows):
        store(table_rows, offset, fill_as(width, table_rows, -1))


@inline
def _update_lanes(
    width: Any, sign: int | None, table: Array, table_rows: Array, offset: int, value: Any, row: Any
) -> None:
    """Add `value`, or else keep the first of equal maxima and the first NaN. Rows must ascend."""
    current = load_as(width, table, offset)
    if sign is None:
        store(table, offset, current + convert(value, table))
    else:
        signed = value * sign
        # Where a select keeps the stored value, LLVM emits a masked store, slow on AMD's cores.
        # Hence the two selects for the maximum, and the clamp of the row, which changes no value.
        store(table, offset, where(value != value, value, maximum(signed, current)))
        if len(table_rows):
            current_row = load_as(width, table_rows, offset)
            is_greater = (signed > current) | (value != value) & (current == current)
            is_selected = is_greater | (current_row < 0)
            store(table_rows, offset, where(is_selected, row, maximum(current_row, -1)))


@inline
def _merge_slots(
    width: Any,
    sign: int | None,
    source: int,
    target: int,
    slot_count: int,
    counts: Array,
    table: Array,
    table_rows: Array,
) -> None:
    lane_count, step = get_lane_loop(width, table.shape[1])
    for slot in range(slot_count):
        store(counts, target + slot, load(counts, target + slot) + load(counts, source + slot))
    for lane in range(0, slot_count * lane_count, step):
        offset = source * lane_count + lane
        rows = load_first_as(width, table_rows, offset, len(table_rows) * len(width))
        value = load_as(width, table, offset)
        if sign is not None:  # The update applies the sign again.
            value = value * sign
        _update_lanes(width, sign, table, table_rows, target * lane_count + lane, value, rows)


@inline
def _write_groups(
    width: Any,
    sign: int | None,
    groups: tuple[int, int, int, bool],
    counts: Array,
    table: Array,
    table_rows: Array,
    initial: Array,
    out: Array,
    argmax: Array,
    sizes: Array,
) -> None:
    """Write the results of the groups `low:high`, and reset their slots for the next range."""
    low, high, first_slot, is_mean = groups
    (lane_count, step), channel_count = get_lane_loop(width, table.shape[1]), out.shape[1]
    for group in range(low, high):
        slot = first_slot + group - low
        size = load(counts, slot)
        store(sizes, group, size)
        store(counts, slot, 0)
        lane = 0
        while lane < lane_count:
            source, target = slot * lane_count + lane, group * channel_count + lane
            # A full vector may overlap the next groups, since a masked store is slow.
            count = high * channel_count - target
            result, rows = fill_as(width, out, 0), fill_as(width, argmax, -1)
            if size or len(initial):
                total = load_as(width, table, source)
                if sign is None:
                    if len(initial):
                        total = total + convert(load_first_as(width, initial, target, count), table)
                    result = convert(total / max(size, 1) if is_mean else total, out)
                else:
                    if len(argmax):
                        rows = load_as(width, table_rows, source)
                    if len(initial):
                        first = load_first_as(width, initial, target, count) * sign
                        keeps_initial = (first >= total) | (first != first)
                        total = where(keeps_initial, first, total)
                        rows = where(keeps_initial, -1, rows)
                    result = total * sign
                _reset_lanes(width, sign, table, table_rows, source)
            store_first(out, target, count, result)
            if sign is not None and len(argmax):
                store_first(argmax, target, count, rows)
            lane += step

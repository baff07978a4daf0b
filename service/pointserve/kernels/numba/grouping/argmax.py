"""`add_at_argmax`: the gradient of a maximum, which routes each value to the selected row."""

from itertools import accumulate
from typing import Any

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.dtypes import FLOAT64
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_tile_size
from pointserve.kernels.numba.grouping.ranges import (
    SELECTION_SHAPE,
    permute_lanes,
    select_entries,
    split_targets,
)
from pointserve.kernels.numba.grouping.widths import NS_PER_ELEMENT, estimate_row_ns
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    SET_BITS,
    WIDE_LANES,
    WIDTH_8,
    convert,
    count_bits,
    fill_as,
    int64,
    load,
    load_as,
    load_first_as,
    make_prefix_mask,
    pack_mask,
    prefetch,
    store,
    store_first,
    uint32,
    where,
)
from pointserve.operators.grouping import primitives

# Enough rows or vectors ahead to cover the latency of memory.
_PREFETCH_DISTANCE = 16
# The time to route one value, to write and reset one sum, and to clear one element.
_NS_PER_VALUE, _NS_PER_SUM, _NS_PER_ZERO = 1.5, 0.5, 0.2


@primitives.add_at_argmax.register("numba")
def add_at_argmax(run: Run, values: Array, argmax: Array, row_count: int) -> Array:
    batch_size, group_count, channel_count = values.shape
    if not values.size or not row_count:
        return run.zeros((batch_size, row_count, channel_count), values.dtype)
    if batch_size * max(row_count, group_count) * channel_count > INT32_MAX:
        return primitives.add_at_argmax.run_reference(run, values, argmax, row_count)
    out = run.empty((batch_size, row_count, channel_count), values.dtype)
    # Gathering writes `out` once, in order, which pays if rows are whole cache lines and most
    # of those receive a value.
    is_dense = channel_count >= WIDE_LANES and row_count <= WIDE_LANES * group_count
    try_without_sums = _try_gather if is_dense else _try_store_directly
    if group_count > row_count or not try_without_sums(run, values, argmax, out):
        _add_by_range(run, values, argmax, out)
    return out


def _try_store_directly(run: Run, values: Array, argmax: Array, out: Array) -> bool:
    """Fill `out` if no element needs a sum, as after a scatter, and return success."""
    batch_size, row_count, channel_count = out.shape
    work_ns = values.size * _NS_PER_VALUE + out.size * _NS_PER_ZERO
    rows = (batch_size * row_count, channel_count * out.itemsize)
    range_size, tile_size = split_targets(run.thread_count, *rows, work_ns, values[0].size)
    range_count = ceil_div(batch_size * row_count, range_size)
    selections = run.empty((ceil_div(range_count, tile_size), *SELECTION_SHAPE), np.int32)
    arguments = (tile_size, range_size, values, argmax, selections, out)
    return all(run.tiles("store", range_count, tile_size, _store_values, *arguments))


@kernel
def _store_values(
    start: int,
    stop: int,
    tile_size: int,
    range_size: int,
    values: Array,
    argmax: Array,
    selections: Array,
    out: Array,
) -> bool:
    """Write the ranges `start:stop` of the flat rows, unless an element gets a second value."""
    (batch_size, row_count, channel_count), selected = out.shape, selections[start // tile_size]
    entry_count, second_row = argmax.shape[1] * channel_count, selected.shape[1]
    for low in range(start * range_size, stop * range_size, range_size):
        high = min(low + range_size, batch_size * row_count)
        for offset in range(low * channel_count, high * channel_count):
            store(out, offset, 0)
        for batch in range(low // row_count, (high - 1) // row_count + 1):
            first_row, entry = batch * row_count, batch * entry_count
            stop_entry, first_selected = entry + entry_count, max(low - first_row, 0)
            while entry < stop_entry:
                entry, count = select_entries(
                    argmax, entry, stop_entry, first_selected, high - first_row, first_row, selected
                )
                # The targets are computed first, so that their cache misses overlap.
                for position in range(count):
                    channel = int64(uint32(load(selected, position)) % uint32(channel_count))
                    target = load(selected, second_row + position) * channel_count + channel
                    store(selected, second_row + position, target)
                    prefetch(out, target)
                for position in range(count):
                    target = load(selected, second_row + position)
                    if load(out, target) != 0:
                        return False
                    store(out, target, load(out, target) + load(values, load(selected, position)))
    return True


def _try_gather(run: Run, values: Array, argmax: Array, out: Array) -> bool:
    """Fill `out` if no two groups select the same row, as after a scatter, and return success."""
    batch_size, group_count, channel_count = values.shape
    row_groups, row_ns = run.full(out.shape[:2], -1, np.int32), estimate_row_ns(channel_count)
    selection_counts = run.distribute_tasks(
        "invert", batch_size * group_count, 2 * row_ns, _invert_argmax, argmax, row_groups
    )
    if min(selection_counts) < 0:
        return False
    arguments = (values, argmax, row_groups, out)
    gathered_counts = run.distribute_tasks(
        "gather", row_groups.size, row_ns, _gather_selected, *arguments
    )
    # Two threads may miss a conflict between them, but then some values are not gathered.
    return sum(selection_counts) == sum(gathered_counts)


@kernel
def _invert_argmax(start: int, stop: int, argmax: Array, row_groups: Array) -> int:
    """Record each selected row's group. Return the number of selections, or -1 on a conflict."""
    (_, group_count, channel_count), selection_count = argmax.shape, 0
    batch, group = divmod(start, group_count)
    for task in range(start, stop):
        first_slot, end = batch * row_groups.shape[1], (task + 1) * channel_count
        # One channel is enough to notice repeated rows early.
        if load(argmax, end - 1) >= 0 and load(row_groups, first_slot + load(argmax, end - 1)) >= 0:
            return -1
        for offset in range(task * channel_count, end):
            if load(argmax, offset) >= 0:
                store(row_groups, first_slot + load(argmax, offset), group)
                selection_count += 1
        batch, group = (batch + 1, 0) if group + 1 == group_count else (batch, group + 1)
    return selection_count


@kernel
def _gather_selected(
    start: int, stop: int, values: Array, argmax: Array, row_groups: Array, out: Array
) -> int:
    """Copy to each row the values for which its group selected it, and return their number."""
    _, group_count, channel_count = argmax.shape
    row_count, gathered_count = row_groups.shape[1], 0
    batch, row = divmod(start, row_count)
    for task in range(start, stop):
        source = (batch * group_count + max(load(row_groups, task), 0)) * channel_count
        upcoming_group = load(row_groups, min(task + _PREFETCH_DISTANCE, stop - 1))
        upcoming = (batch * group_count + upcoming_group) * channel_count
        for lane in range(0, channel_count, LANES):
            prefetch(argmax, upcoming + lane)
            prefetch(values, upcoming + lane)
            count, target = channel_count - lane, task * channel_count + lane
            is_selected = load_first_as(WIDTH_8, argmax, source + lane, count) == row
            gathered_count += count_bits(pack_mask(is_selected) & make_prefix_mask(count, LANES))
            value = where(is_selected, load_first_as(WIDTH_8, values, source + lane, count), 0)
            # A full vector may overlap the tile's next rows, since a masked store is slow.
            store_first(out, target, stop * channel_count - target, value)
        batch, row = (batch + 1, 0) if row + 1 == row_count else (batch, row + 1)
    return gathered_count


def _add_by_range(run: Run, values: Array, argmax: Array, out: Array) -> None:
    """List the routed values with their flat targets, and add them for each range of targets."""
    targets, routed = _compact_values(run, values, argmax, out.shape[1])
    work_ns = len(routed) * _NS_PER_VALUE + out.size * _NS_PER_SUM
    range_size, tile_size = split_targets(
        run.thread_count, out.size, FLOAT64.itemsize, work_ns, len(routed)
    )
    tile_count = ceil_div(out.size, range_size * tile_size)
    sums = run.empty((tile_count, range_size + LANES), FLOAT64)
    selections = run.empty((tile_count, *SELECTION_SHAPE), np.int32)
    arguments = (tile_size, targets, routed, selections, sums, out)
    run.tiles("route", ceil_div(out.size, range_size), tile_size, _add_values, *arguments)


def _compact_values(run: Run, values: Array, argmax: Array, row_count: int) -> tuple[Array, Array]:
    """Return the flat target and the value of each element that selects a row.

    After RoI pooling most select none, so the vectors that do are listed first, without a branch.
    """
    vector_count, channel_count = ceil_div(values.size, LANES), values.shape[2]
    tile_size = choose_tile_size(vector_count, LANES * NS_PER_ELEMENT)
    vectors = run.empty(vector_count + _PREFETCH_DISTANCE, np.int32)
    found = run.tiles("find", vector_count, tile_size, _find_selecting_vectors, argmax, vectors)
    offsets = [0, *accumulate(value_count for _, value_count in found)]
    targets, routed = run.empty(offsets[-1], np.int32), run.empty(offsets[-1], values.dtype)
    run.reserve(channel_count + LANES, np.int32, copies=2)
    channels = np.arange(channel_count + LANES, dtype=np.int32) % channel_count
    sources = (vectors, values, argmax, row_count, channels)

    def compact_tile(start: int, _: int) -> None:
        tile = start // tile_size
        entries = np.s_[offsets[tile] : offsets[tile + 1]]
        _compact_vectors(start, found[tile][0], *sources, targets[entries], routed[entries])

    run.tiles("compact", vector_count, tile_size, compact_tile)
    return targets, routed


@inline
def _load_rows(argmax: Array, offset: int) -> tuple[Any, int]:
    """Return a vector of `argmax`, and the bit mask of its lanes that select a row."""
    if offset + LANES <= argmax.size:
        rows = load_as(WIDTH_8, argmax, offset)
        return rows, pack_mask(rows >= 0)
    rows = load_first_as(WIDTH_8, argmax, offset, argmax.size - offset)
    return rows, pack_mask(rows >= 0) & (1 << argmax.size - offset) - 1


@kernel
def _find_selecting_vectors(
    start: int, stop: int, argmax: Array, vectors: Array
) -> tuple[int, int]:
    """List the vectors that select a row, from `start` on. Return the end and the selections."""
    end, value_count = start, 0
    for vector in range(start, stop):
        _, mask = _load_rows(argmax, vector * LANES)
        store(vectors, end, vector)
        end, value_count = end + (mask != 0), value_count + count_bits(mask)
    return end, value_count


@kernel
def _compact_vectors(
    start: int,
    stop: int,
    vectors: Array,
    values: Array,
    argmax: Array,
    row_count: int,
    channels: Array,
    targets: Array,
    routed: Array,
) -> None:
    (batch_size, group_count, channel_count), count = argmax.shape, 0
    batch_elements = np.uint64(group_count * channel_count)
    for position in range(start, stop):
        upcoming = load(vectors, position + _PREFETCH_DISTANCE) * LANES
        prefetch(argmax, upcoming)
        prefetch(values, upcoming)
        offset = load(vectors, position) * LANES
        rows, mask = _load_rows(argmax, offset)
        channel = load_as(WIDTH_8, channels, np.uint64(offset) % np.uint64(channel_count))
        order = load_as(WIDTH_8, SET_BITS, mask * LANES)
        target = permute_lanes(rows * channel_count + channel, order)
        value = permute_lanes(load_first_as(WIDTH_8, values, offset, values.size - offset), order)
        store_first(targets, count, len(targets) - count, target)
        store_first(routed, count, len(targets) - count, value)
        first_entry, count = count, count + count_bits(mask)
        if batch_size > 1:  # A vector may span several batches.
            for entry in range(first_entry, count):
                element = offset + load(SET_BITS, mask * LANES + entry - first_entry)
                batch = int64(np.uint64(element) // batch_elements)
                store(targets, entry, load(targets, entry) + batch * row_count * channel_count)


@kernel
def _add_values(
    start: int,
    stop: int,
    tile_size: int,
    targets: Array,
    routed: Array,
    selections: Array,
    tile_sums: Array,
    out: Array,
) -> None:
    """Write the ranges `start:stop` of the flat `out`."""
    selected, sums = selections[start // tile_size], tile_sums[start // tile_size]
    range_size = len(sums) - LANES
    for slot in range(len(sums)):
        store(sums, slot, 0)
    for low in range(start * range_size, stop * range_size, range_size):
        entry, high = 0, min(low + range_size, out.size)
        while entry < len(targets):
            entry, count = select_entries(targets, entry, len(targets), low, high, -low, selected)
            for position in range(count):
                slot = load(selected, selected.shape[1] + position)
                store(sums, slot, load(sums, slot) + load(routed, load(selected, position)))
        for slot in range(0, high - low, LANES):
            total = convert(load_as(WIDTH_8, sums, slot), out)
            store_first(out, low + slot, high - low - slot, total)
            store(sums, slot, fill_as(WIDTH_8, sums, 0))

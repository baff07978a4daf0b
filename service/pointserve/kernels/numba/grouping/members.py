"""Counting, ranking and listing the rows of each group.

Each thread counts one part of the rows. The counts of the earlier parts then give a row's rank.
"""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_tile_size
from pointserve.kernels.numba.grouping.widths import NS_PER_ELEMENT
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import LANES, WIDTH_8, fill_as, load, store, store_first
from pointserve.operators.grouping import primitives

_NO_ROW_INDEX = np.empty(0, np.int32)
# The time to increment one counter.
_NS_PER_COUNT = 1.0
# Clearing and adding counters vectorizes, so the parts may have this many of them per row.
_MAX_COUNTERS_PER_ROW = 4
# The unused counters that keep two parts out of each other's cache lines.
_PADDING_COUNTERS = 32
# Listed rows are read out of order, so kernels prefetch up to this many members ahead.
PREFETCH_ROWS = 48


@primitives.compute_group_sizes.register("numba")
def compute_group_sizes(run: Run, group_index: Array, group_count: int) -> Array:
    return _count_by_part(run, group_index, group_count)[0]


@primitives.rank_within_groups.register("numba")
def rank_within_groups(run: Run, group_index: Array, group_count: int) -> tuple[Array, Array]:
    sizes, cursors, part_size = _count_by_part(run, group_index, group_count)
    ranks = run.empty(len(group_index), np.int32)
    run.tiles("rank", len(ranks), part_size, _rank_rows, part_size, group_index, cursors, ranks)
    return ranks, sizes


@primitives.expand_ptr.register("numba")
def expand_ptr(run: Run, ptr: Array, row_count: int) -> Array:
    group_index, group_count = run.empty(row_count, np.int32), len(ptr) - 1
    group_index[: ptr[0]] = group_index[ptr[-1] :] = -1
    group_ns = _NS_PER_COUNT + row_count * NS_PER_ELEMENT / max(group_count, 1)
    run.distribute_tasks("expand", group_count, group_ns, _fill_segments, ptr, group_index)
    return group_index


def list_members(
    run: Run, group_index: Array, group_count: int, row_index: Array | None = None
) -> tuple[Array, Array]:
    """Sort the rows by group, stably: group g's rows are `members[starts[g] : starts[g + 1]]`.

    `members` ends in `PREFETCH_ROWS` zeros, so that a vector can be loaded at any member.
    """
    sizes, cursors, part_size = _count_by_part(run, group_index, group_count)
    starts = run.empty(group_count + 1, np.int32)
    members = run.empty(len(group_index) + PREFETCH_ROWS, np.int32)
    _compute_starts(sizes, starts)
    members[starts[-1] :] = 0
    row_index = _NO_ROW_INDEX if row_index is None else row_index
    arguments = (part_size, group_index, row_index, starts, cursors, members)
    run.tiles("list", len(group_index), part_size, _write_members, *arguments)
    return starts, members


def _count_by_part(run: Run, group_index: Array, group_count: int) -> tuple[Array, Array, int]:
    """Return the group sizes, each part's counts of the earlier parts, and a part's size."""
    row_count, counter_count = len(group_index), group_count + _PADDING_COUNTERS
    max_part_count = min(run.thread_count, _MAX_COUNTERS_PER_ROW * row_count // counter_count)
    part_size = ceil_div(row_count, max(max_part_count, 1))
    part_size = max(part_size, choose_tile_size(row_count, _NS_PER_COUNT))
    counts = run.empty((ceil_div(row_count, part_size), counter_count), np.int32)
    sizes = run.empty(group_count, np.int32)
    run.tiles("count", row_count, part_size, _count_rows, part_size, group_index, counts)
    run.distribute_tasks(
        "scan", group_count, len(counts) * NS_PER_ELEMENT, _scan_parts, counts, sizes
    )
    return sizes, counts, part_size


@kernel
def _count_rows(start: int, stop: int, part_size: int, group_index: Array, counts: Array) -> None:
    part_counts = counts[start // part_size]
    for group in range(len(part_counts)):
        store(part_counts, group, 0)
    for row in range(start, stop):
        group = load(group_index, row)
        if group >= 0:
            store(part_counts, group, load(part_counts, group) + 1)


@kernel
def _scan_parts(start: int, stop: int, counts: Array, sizes: Array) -> None:
    """Replace `counts` by their exclusive sums over the parts, and store the totals in `sizes`."""
    for group in range(start, stop):
        store(sizes, group, 0)
    for part in range(len(counts)):
        for group in range(start, stop):
            offset, total = part * counts.shape[1] + group, load(sizes, group)
            store(sizes, group, total + load(counts, offset))
            store(counts, offset, total)


@kernel
def _rank_rows(
    start: int, stop: int, part_size: int, group_index: Array, cursors: Array, ranks: Array
) -> None:
    part_cursors = cursors[start // part_size]
    for row in range(start, stop):
        group, rank = load(group_index, row), -1
        if group >= 0:
            rank = load(part_cursors, group)
            store(part_cursors, group, rank + 1)
        store(ranks, row, rank)


@kernel
def _fill_segments(start: int, stop: int, ptr: Array, group_index: Array) -> None:
    """Store whole vectors, since the tile's next segment overwrites the excess."""
    stop_row = load(ptr, stop)
    for group in range(start, stop):
        for row in range(load(ptr, group), load(ptr, group + 1), LANES):
            store_first(group_index, row, stop_row - row, fill_as(WIDTH_8, group_index, group))


@kernel
def _compute_starts(sizes: Array, starts: Array) -> None:
    total = 0
    for group in range(len(sizes)):
        store(starts, group, total)
        total += load(sizes, group)
    store(starts, len(sizes), total)


@kernel
def _write_members(
    start: int,
    stop: int,
    part_size: int,
    group_index: Array,
    row_index: Array,
    starts: Array,
    cursors: Array,
    members: Array,
) -> None:
    part_cursors = cursors[start // part_size]
    for group in range(len(starts) - 1):
        store(part_cursors, group, load(part_cursors, group) + load(starts, group))
    for entry in range(start, stop):
        group = load(group_index, entry)
        if group >= 0:
            offset = load(part_cursors, group)
            store(part_cursors, group, offset + 1)
            store(members, offset, load(row_index, entry) if len(row_index) else entry)

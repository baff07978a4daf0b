"""Splitting a scatter by its targets: a task owns a range of them, and scans the index for those.

Each target is updated in input order whatever the ranges, so they may follow the thread count.
"""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from pointserve.core.arrays import Array
from pointserve.core.tiling import MIN_TILE_NS, ceil_div
from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import (
    LANES,
    SET_BITS,
    WIDTH_8,
    count_bits,
    load_as,
    load_first_as,
    pack_mask,
    store,
)

# The entries that are selected at a time. Their list stays in the L1 cache.
_LIST_SIZE = 1024
# The excess has room for the last vector, and for reading ahead of an entry to prefetch its row.
SELECTION_SHAPE = (2, _LIST_SIZE + 64)
# The size of a table that stays in a core's L2 cache, beside the input that streams through it.
_TABLE_BYTES = 256 << 10
# A range is worth its scan of the index if it has this much work per scanned entry.
_MIN_NS_PER_SCANNED_ENTRY = 1.5
# Ranges differ in their number of entries, so a thread gets several tiles. Each needs a table.
_MIN_TILES_PER_THREAD, _MAX_TILES_PER_THREAD = 2, 8
# Beyond the minimum, a tile must take this long to be worth clearing its table.
_NS_PER_EXTRA_TILE = 10 * MIN_TILE_NS


def split_targets(
    thread_count: int, target_count: int, target_bytes: int, work_ns: float, scan_size: int
) -> tuple[int, int]:
    """Return the targets per range and the ranges per tile, which share one table.

    There are enough ranges for all threads, and as far as it pays, for tables that fit L2. A target
    takes `target_bytes` of a table, and each range scans `scan_size` entries.
    """
    if work_ns < 2 * MIN_TILE_NS:
        return target_count, 1
    cached_count = target_count * target_bytes / _TABLE_BYTES
    cached_count = min(cached_count, work_ns / (scan_size * _MIN_NS_PER_SCANNED_ENTRY + 1))
    useful_tile_count = min(cached_count, work_ns / _NS_PER_EXTRA_TILE)
    tiles_per_thread = min(useful_tile_count / thread_count, _MAX_TILES_PER_THREAD)
    min_tiles_per_thread = _MIN_TILES_PER_THREAD if thread_count > 1 else 1
    tile_count = thread_count * max(int(tiles_per_thread), min_tiles_per_thread)
    tile_count = min(tile_count, int(work_ns // MIN_TILE_NS))
    tile_size = max(round(cached_count / tile_count), 1)
    return ceil_div(target_count, tile_count * tile_size), tile_size


@intrinsic
def permute_lanes(_: Any, vector: Any, order: Any) -> Any:
    """Return the vector whose lane i is `vector[order[i]]`. LLVM makes this one instruction."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        result = args[0]
        for lane in map(ir.IntType(32), range(vector.lanes)):
            element = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, element, lane)
        return result

    return vector(vector, order), generate


@inline
def select_entries(
    index: Array, entry: int, stop: int, low: int, high: int, offset: int, selected: Array
) -> tuple[int, int]:
    """List the i in `entry:stop` with `low <= index[i] < high`, until `selected` is full.

    `selected[0]` receives i, and `selected[1]` receives `index[i] + offset`. Return the next entry
    to test, and the length of the list.
    """
    count, second_row = 0, selected.shape[1]
    while entry < stop and count < _LIST_SIZE:
        if entry + LANES <= stop:
            values = load_as(WIDTH_8, index, entry)
            mask = pack_mask((values >= low) & (values < high))
        else:
            values = load_first_as(WIDTH_8, index, entry, stop - entry)
            mask = pack_mask((values >= low) & (values < high)) & (1 << stop - entry) - 1
        order = load_as(WIDTH_8, SET_BITS, mask * LANES)
        store(selected, count, order + entry)
        store(selected, second_row + count, permute_lanes(values, order) + offset)
        count += count_bits(mask)
        entry += LANES
    return entry, count

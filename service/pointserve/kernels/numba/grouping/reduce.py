"""`reduce_groups`: one algorithm for every width, density and row order.

A task accumulates the rows of a range of groups into a table, and writes the results. If groups
have many rows, the rows are split too, into parts whose tables are merged. That split changes the
order of a sum, so it depends on shapes alone.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.dtypes import FLOAT64, INT32
from pointserve.core.run import Run
from pointserve.core.tiling import (
    MIN_TILE_NS,
    ceil_div,
    choose_partial_sum_tile_size,
    choose_tile_size,
)
from pointserve.kernels.numba.grouping.accumulators import reduce_ranges
from pointserve.kernels.numba.grouping.ranges import SELECTION_SHAPE, split_targets
from pointserve.kernels.numba.grouping.widths import choose_width, estimate_row_ns
from pointserve.operators.grouping import primitives
from pointserve.operators.grouping.primitives import SELECTIONS, ReducedGroups, ReductionWithMin
from pointserve.operators.grouping.primitives.overflow import get_max_magnitude

_SIGNS = {"sum": None, "mean": None, "max": 1, "min": -1}
_NO_INDEX, _NO_ROWS = np.empty(0, np.int32), np.empty((0, 0), np.int32)
# The time to clear and merge one slot of a part, relative to accumulating one row.
_MERGE_COST = 8
# The unused slots that keep the counts of two tiles out of each other's cache lines.
_PADDING_SLOTS, _MAX_PADDING_BYTES = 32, 64 << 10
_MAX_EXACT_FLOAT64 = 2**53


@primitives.reduce_groups.register("numba")
def reduce_groups(
    run: Run,
    values: Array,
    group_index: Array,
    group_count: int,
    reduction: ReductionWithMin,
    *,
    row_index: Array | None = None,
    initial: Array | None = None,
    with_argmax: bool = False,
) -> ReducedGroups:
    if values.dtype.kind != "f":
        options = {"row_index": row_index, "with_argmax": with_argmax}
        return _reduce_integers(run, values, group_index, group_count, reduction, initial, options)
    slices = (values[None], group_index[None], group_count)
    return reduce_slices(run, *slices, reduction, initial, with_argmax, row_index=row_index)


def _reduce_integers(
    run: Run,
    values: Array,
    group_index: Array,
    group_count: int,
    reduction: ReductionWithMin,
    initial: Array | None,
    options: dict[str, Any],
) -> ReducedGroups:
    """Use the float64 kernels where they are exact, and else the specification."""
    groups = (group_index, group_count, reduction)
    term_count = 1 if reduction in SELECTIONS else len(group_index)
    bound = term_count * get_max_magnitude(values)
    if bound + (0 if initial is None else get_max_magnitude(initial)) > _MAX_EXACT_FLOAT64:
        return primitives.reduce_groups.run_reference(
            run, values, *groups, initial=initial, **options
        )
    run.reserve((len(values) + 2 * group_count, values.shape[1]), np.float64)
    initial = None if initial is None else initial.astype(np.float64)
    result = reduce_groups(run, values.astype(np.float64), *groups, initial=initial, **options)
    return result._replace(values=result.values.astype(values.dtype))


def reduce_slices(
    run: Run,
    values: Array,
    group_index: Array,
    group_count: int,
    reduction: ReductionWithMin,
    initial: Array | None,
    with_argmax: bool,
    *,
    row_index: Array | None = None,
    ptr: Array | None = None,
) -> ReducedGroups:
    """Reduce each slice of the floats `values` [B,N,C] by `group_index` [B or 1,E] into [B*G,C].

    With `ptr`, group g's entries are `ptr[g]:ptr[g + 1]`, so a range does not scan the others.
    """
    slice_count, _, channel_count = values.shape
    shape = (slice_count * group_count, channel_count)
    out, sizes = run.empty(shape, values.dtype), run.empty(shape[0], INT32)
    argmax = run.empty(shape, INT32) if with_argmax else _NO_ROWS
    result = ReducedGroups(out, sizes, argmax if with_argmax else None)
    if not shape[0]:
        return result
    sign = _SIGNS[reduction]
    # A maximum gets at least two lanes, since a scalar one compiles to an unpredictable branch.
    width = choose_width(max(channel_count, 2) if sign else channel_count)
    dtype = out.dtype if sign else FLOAT64
    lane_count = ceil_div(channel_count or 1, len(width)) * len(width)
    slot_bytes = lane_count * (dtype.itemsize + with_argmax * INT32.itemsize)
    tile_size, range_size, part_size, part_count = _split_work(
        run, values.shape, group_index.shape[1], group_count, slot_bytes, ptr is not None
    )
    range_count = ceil_div(shape[0], range_size)
    tile_count = ceil_div(range_count, tile_size) * part_count
    padding = min(_PADDING_SLOTS, _MAX_PADDING_BYTES // slot_bytes)
    counts = run.empty((tile_count, range_size + padding), INT32)
    table_shape = (counts.size, lane_count)
    arguments = (
        width,
        sign,
        reduction == "mean",
        values,
        group_index,
        _NO_INDEX if row_index is None else row_index,
        _NO_INDEX if ptr is None else ptr,
        run.empty((tile_count, *SELECTION_SHAPE), INT32),
        counts,
        run.empty(table_shape, dtype),
        run.empty(table_shape, INT32) if with_argmax else _NO_ROWS,
        out[:0] if initial is None else initial.reshape(shape),
        out,
        argmax,
        sizes,
    )
    split = (tile_size, range_size, part_size, int(part_count == 1))
    run.tiles("reduce", part_count * range_count, tile_size, reduce_ranges, split, *arguments)
    if part_count > 1:
        split = (tile_size, range_size, 0, part_count)
        run.tiles("merge", range_count, tile_size, reduce_ranges, split, *arguments)
    return result


def _split_work(
    run: Run,
    shape: tuple[int, ...],
    entry_count: int,
    group_count: int,
    slot_bytes: int,
    is_sorted: bool,
) -> tuple[int, int, int, int]:
    """Return the tasks per tile, the groups per range, the entries per part, and the part count."""
    slice_count, row_ns = shape[0], estimate_row_ns(shape[2])
    work_ns = slice_count * (entry_count + group_count) * row_ns
    if work_ns < 2 * MIN_TILE_NS:
        return 1, slice_count * group_count, entry_count or 1, 1
    part_size = max(
        choose_partial_sum_tile_size(entry_count, _MERGE_COST * group_count, row_ns),
        choose_tile_size(slice_count * entry_count, row_ns),
    )
    part_count = ceil_div(entry_count, part_size) or 1
    range_size, tile_size = split_targets(
        ceil_div(run.thread_count, part_count),
        slice_count * group_count,
        slot_bytes,
        work_ns / part_count,
        0 if is_sorted else entry_count // part_count,
    )
    if range_size > group_count:  # No slice is scanned twice.
        range_size -= range_size % group_count
    # A table that is merged later cannot be reused.
    return tile_size if part_count == 1 else 1, range_size, part_size, part_count

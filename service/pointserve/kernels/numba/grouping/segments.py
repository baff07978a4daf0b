"""`reduce_segments`. A segment's rows are consecutive, so its sums stay in registers."""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.grouping.reduce import reduce_slices
from pointserve.kernels.numba.grouping.widths import estimate_row_ns
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import (
    WIDTH_4,
    WIDTH_16,
    convert,
    fill_as,
    load,
    load_first_as,
    prefetch,
    store,
    store_first,
)
from pointserve.operators.grouping import primitives
from pointserve.operators.grouping.primitives import SELECTIONS, ReducedGroups, ReductionWithMin

# A segment's rows are read once per vector of channels, so they must stay in cache.
_MAX_SEGMENT_ELEMENTS = 1 << 14
_PREFETCH_ELEMENTS = 1024
# Gives the vector functions the dtype of the sums.
_SUM_TYPE = np.zeros(1, np.float64)


@primitives.reduce_segments.register("numba")
def reduce_segments(
    run: Run, values: Array, ptr: Array, reduction: ReductionWithMin, with_argmax: bool
) -> ReducedGroups:
    group_count, channel_count = len(ptr) - 1, values.shape[1]
    if values.dtype.kind != "f":
        return primitives.reduce_segments.run_reference(run, values, ptr, reduction, with_argmax)
    if reduction in SELECTIONS or values.size >= group_count * _MAX_SEGMENT_ELEMENTS:
        slices = (values[None], primitives.expand_ptr(run, ptr, len(values))[None], group_count)
        return reduce_slices(run, *slices, reduction, None, with_argmax, ptr=ptr)
    out = run.empty((group_count, channel_count), values.dtype)
    sizes = run.empty(group_count, np.int32)
    group_ns = (2 + len(values) / group_count) * estimate_row_ns(channel_count)
    width = WIDTH_4 if channel_count <= len(WIDTH_4) else WIDTH_16
    arguments = (width, reduction == "mean", values, ptr, out, sizes)
    run.distribute_tasks("reduce", group_count, group_ns, _sum_segments, *arguments)
    return ReducedGroups(out, sizes, None)


@kernel
def _sum_segments(
    start: int,
    stop: int,
    width: Any,
    is_mean: bool,
    values: Array,
    ptr: Array,
    out: Array,
    sizes: Array,
) -> None:
    channel_count = values.shape[1]
    for group in range(start, stop):
        begin, end = load(ptr, group), load(ptr, group + 1)
        store(sizes, group, end - begin)
        for lane in range(0, channel_count, len(width)):
            total, offset = fill_as(width, _SUM_TYPE, 0), begin * channel_count + lane
            while offset < end * channel_count:
                prefetch(values, offset + _PREFETCH_ELEMENTS)
                value = load_first_as(width, values, offset, channel_count - lane)
                total, offset = total + convert(value, _SUM_TYPE), offset + channel_count
            result = convert(total / max(end - begin, 1) if is_mean else total, out)
            # A full vector may overlap the tile's next segments, since a masked store is slow.
            target = group * channel_count + lane
            store_first(out, target, stop * channel_count - target, result)

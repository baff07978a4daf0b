"""Scatters along an inner axis in Numba.

Each outer slice is reduced or gathered separately, so an index that they share is not expanded.
"""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.grouping.gather import gather_slices
from pointserve.kernels.numba.grouping.reduce import reduce_slices
from pointserve.kernels.numba.grouping.widths import NS_PER_ELEMENT
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import load, store, where
from pointserve.operators.grouping.primitives import ReducedGroups, ReductionWithMin
from pointserve.operators.scatter import primitives


@primitives.reduce_along_axis.register("numba")
def reduce_along_axis(
    run: Run,
    values: Array,
    index: Array,
    group_count: int,
    reduction: ReductionWithMin,
    initial: Array | None,
    with_argmax: bool,
) -> ReducedGroups:
    outer_size, _, inner_size, channel_count = values.shape
    if values.dtype.kind != "f" or not values.size:
        arguments = (values, index, group_count, reduction, initial, with_argmax)
        return primitives.reduce_along_axis.run_reference(run, *arguments)
    slices = (values.reshape(outer_size, -1, channel_count), _flatten_within_slices(run, index))
    result = reduce_slices(run, *slices, group_count * inner_size, reduction, initial, with_argmax)
    if result.argmax is not None and inner_size > 1:
        np.floor_divide(result.argmax, inner_size, out=result.argmax)
    return result


def _flatten_within_slices(run: Run, index: Array) -> Array:
    """Return [outer or 1, length * inner]: each element's flat index in [groups, inner], or -1."""
    outer_size, length, inner_size = index.shape
    if inner_size > 1:
        index = flatten_index(run, index.reshape(1, outer_size * length, inner_size), 1, 0)
    return index.reshape(outer_size, length * inner_size)


@primitives.gather_along_axis.register("numba")
def gather_along_axis(run: Run, values: Array, index: Array, sizes: Array | None) -> Array:
    if not values.size:
        return primitives.gather_along_axis.run_reference(run, values, index, sizes)
    slices = values.reshape(len(values), -1, values.shape[3])
    sizes = None if sizes is None else sizes.reshape(len(sizes), -1)
    return gather_slices(run, slices, _flatten_within_slices(run, index), sizes)


@primitives.flatten_index.register("numba")
def flatten_index(run: Run, index: Array, outer_size: int, group_count: int) -> Array:
    _, length, inner_size = index.shape
    flat_index = run.empty(outer_size * length * inner_size, np.int32)
    arguments = (index, group_count, flat_index)
    run.distribute_tasks(
        "flatten", outer_size * length, inner_size * NS_PER_ELEMENT, _flatten_rows, *arguments
    )
    return flat_index


@kernel
def _flatten_rows(start: int, stop: int, index: Array, group_count: int, flat_index: Array) -> None:
    index_outer_size, length, inner_size = index.shape
    for outer in range(start // length, (stop - 1) // length + 1):
        begin, end = max(start, outer * length), min(stop, (outer + 1) * length)
        shift, first_group = 0 if index_outer_size > 1 else outer * length, outer * group_count
        if inner_size == 1:  # The innermost loop is the one that vectorizes.
            for row in range(begin, end):
                group = load(index, row - shift)
                store(flat_index, row, where(group >= 0, first_group + group, -1))
            continue
        for row in range(begin, end):
            for inner in range(inner_size):
                group = load(index, (row - shift) * inner_size + inner)
                target = (first_group + group) * inner_size + inner
                store(flat_index, row * inner_size + inner, where(group >= 0, target, -1))

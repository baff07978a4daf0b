"""NumPy specifications of scatters along an axis, in terms of scatters of rows.

A tensor is [outer, length, inner, channels], and its index [outer or 1, length, inner].
"""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.glue.primitives import fill_in_tiles
from pointserve.operators.grouping.primitives import (
    ReducedGroups,
    Reduction,
    ReductionWithMin,
    clear_ungrouped_rows,
    gather_groups,
    group_rows,
    reduce_groups,
)


@Primitive
def reduce_by_coordinates(
    run: Run, values: Array, coors: Array, reduction: Reduction, with_argmax: bool
) -> tuple[Array, Array, ReducedGroups]:
    """Return the results of `group_rows` and of `reduce_groups`, which can share one sort."""
    unique_coors, group_index = group_rows(run, coors)
    groups = (group_index, len(unique_coors))
    reduced = reduce_groups(run, values, *groups, reduction, with_argmax=with_argmax)
    return unique_coors, group_index, reduced


@Primitive
def find_max_index(run: Run, index: Array) -> Array:
    """Return the largest element of `index` as a scalar, or -1 if it is empty."""
    return index.max(initial=-1)


@Primitive
def reduce_along_axis(
    run: Run,
    values: Array,
    index: Array,
    group_count: int,
    reduction: ReductionWithMin,
    initial: Array | None,
    with_argmax: bool,
) -> ReducedGroups:
    """Apply `reduce_groups` at each outer and inner position. `argmax` indexes the length."""
    outer_size, length, inner_size, _ = values.shape
    out, sizes, argmax = reduce_groups(
        run,
        flatten_rows(values),
        get_group_index(run, index, outer_size, group_count),
        outer_size * group_count * inner_size,
        reduction,
        initial=None if initial is None else flatten_rows(initial),
        with_argmax=with_argmax,
    )
    if argmax is not None and outer_size * inner_size > 1:
        run.reserve(argmax.shape, np.int32, copies=3)
        argmax = np.where(argmax < 0, argmax, argmax // inner_size % max(length, 1))
    return ReducedGroups(out, sizes, argmax)


@Primitive
def gather_along_axis(run: Run, values: Array, index: Array, sizes: Array | None) -> Array:
    """Apply `gather_groups` at each outer and inner position.

    `sizes` is [outer or 1, groups, inner].
    """
    outer_size, group_count, _, _ = values.shape
    if sizes is not None:
        if len(sizes) != outer_size:
            run.reserve(values.shape[:3], sizes.dtype)
            sizes = sizes.repeat(outer_size, axis=0)
        sizes = sizes.reshape(-1)
    group_index = get_group_index(run, index, outer_size, group_count)
    return gather_groups(run, flatten_rows(values), group_index, sizes)


@Primitive
def flatten_index(run: Run, index: Array, outer_size: int, group_count: int) -> Array:
    """Return each element's flat index in [outer, groups, inner], or -1."""
    _, length, inner_size = index.shape
    run.reserve((outer_size, length, inner_size), np.int64, copies=3)
    rows = np.arange(outer_size)[:, None, None] * group_count + index
    flat_index = rows * inner_size + np.arange(inner_size)
    return np.where(index < 0, -1, flat_index).astype(np.int32).reshape(-1)


@Primitive
def compute_initial_gradient(
    run: Run, grad: Array, sizes: Array | None, argmax: Array | None
) -> Array:
    """Return `grad` over max(`sizes`, 1), or else `grad` where `argmax` is -1 and 0 elsewhere.

    `sizes` is [outer or 1, groups, inner], and `argmax` has the shape of `grad`.
    """
    out = run.empty(grad.shape, grad.dtype)
    if sizes is not None:
        run.reserve(sizes.shape, sizes.dtype)
        with run.one_tile("divide", grad.size):
            return np.divide(grad, np.maximum(sizes, 1)[..., None], out=out)
    assert argmax is not None
    run.reserve(grad.shape, np.bool_)
    # Multiplying the bits by 0 or 1 is exact for NaN too, and does not branch as `where` does.
    grad_bits, out_bits = (array.view(f"i{grad.itemsize}") for array in (grad, out))

    def mask_rows(rows: slice) -> None:
        np.multiply(grad_bits[rows], argmax[rows] == -1, out=out_bits[rows])

    return fill_in_tiles(run, "mask", out, mask_rows)


@Primitive
def compute_softmax(run: Run, values: Array, group_index: Array, group_count: int) -> Array:
    """Return the softmax of `values` [N,C] over each group's rows, and 0 for ungrouped rows."""
    out = _broadcast_reduction(run, values, group_index, group_count, "max")
    fill_in_tiles(
        run, "exp", out, lambda rows: np.exp(np.subtract(values[rows], out[rows]), out=out[rows])
    )
    sums = _broadcast_reduction(run, out, group_index, group_count, "sum")
    fill_in_tiles(run, "divide", out, lambda rows: np.divide(out[rows], sums[rows], out=out[rows]))
    return clear_ungrouped_rows(run, out, group_index)


@Primitive
def compute_softmax_gradient(
    run: Run, grad: Array, softmax: Array, group_index: Array, group_count: int
) -> Array:
    """Return `softmax * (grad - the group's sum of softmax * grad)`, and 0 for ungrouped rows."""
    out = run.empty(grad.shape, grad.dtype)
    fill_in_tiles(
        run, "multiply", out, lambda rows: np.multiply(softmax[rows], grad[rows], out=out[rows])
    )
    sums = _broadcast_reduction(run, out, group_index, group_count, "sum")

    def fill_rows(rows: slice) -> None:
        np.subtract(grad[rows], sums[rows], out=out[rows])
        out[rows] *= softmax[rows]

    return clear_ungrouped_rows(run, fill_in_tiles(run, "subtract", out, fill_rows), group_index)


def _broadcast_reduction(
    run: Run, values: Array, group_index: Array, group_count: int, reduction: ReductionWithMin
) -> Array:
    """Return, for each row, the reduction of its group."""
    reduced = reduce_groups(run, values, group_index, group_count, reduction).values
    return gather_groups(run, reduced, group_index)


def get_group_index(run: Run, index: Array, outer_size: int, group_count: int) -> Array:
    """Return the result's row for each row of the tensor, without a copy where possible."""
    if outer_size == index.shape[2] == 1:
        return index.reshape(-1)
    return flatten_index(run, index, outer_size, group_count)


def flatten_rows(tensor: Array) -> Array:
    outer_size, length, inner_size, channel_count = tensor.shape
    return tensor.reshape(outer_size * length * inner_size, channel_count)

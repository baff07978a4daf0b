"""NumPy specifications of grouping. `group_index` holds each row's group, or -1 for none."""

from typing import Literal, NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.constraints import Constraint
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size
from pointserve.operators.grouping.primitives.keys import pack_columns, rank_among_equals
from pointserve.operators.grouping.primitives.overflow import check_integer_sums

Reduction = Literal["sum", "mean", "max"]
ReductionWithMin = Literal["sum", "mean", "max", "min"]
# The reductions that select one element, and so have an argmax.
SELECTIONS = ("max", "min")


class ReducedGroups(NamedTuple):
    values: Array
    sizes: Array
    argmax: Array | None


@Primitive
def group_rows(run: Run, rows: Array) -> tuple[Array, Array]:
    """Return the unique rows without a negative entry, ascending, and each row's group index.

    `rows` is [N,D] of int32, with D from 1 to 4.
    """
    group_index = run.full(len(rows), -1, np.int32)
    run.reserve(len(rows), np.int64, copies=10)
    with run.one_tile("group", len(rows)):
        valid_rows = np.flatnonzero((rows >= 0).all(axis=1))
        keys, _ = pack_columns(rows[valid_rows].T)
        _, first, group_index[valid_rows] = np.unique(keys, return_index=True, return_inverse=True)
    return rows[valid_rows[first]], group_index


@Primitive
def compute_group_sizes(run: Run, group_index: Array, group_count: int) -> Array:
    """Return the number of rows in each group."""
    run.reserve(group_count + len(group_index), np.int32, copies=4)
    return np.bincount(group_index[group_index >= 0], minlength=group_count).astype(np.int32)


@Primitive
def rank_within_groups(run: Run, group_index: Array, group_count: int) -> tuple[Array, Array]:
    """Return the number of earlier rows in each row's group (-1 without one), and the sizes."""
    run.reserve(len(group_index), np.int64, copies=6)
    with run.one_tile("rank", len(group_index)):
        ranks = np.where(group_index < 0, -1, rank_among_equals(group_index)).astype(np.int32)
    return ranks, compute_group_sizes(run, group_index, group_count)


@Primitive
def expand_ptr(run: Run, ptr: Array, row_count: int) -> Array:
    """Return the group index in which group j is the rows `ptr[j]:ptr[j + 1]`."""
    group_index = run.full(row_count, -1, np.int32)
    run.reserve(row_count + 4 * len(ptr), np.int32)
    group_index[ptr[0] : ptr[-1]] = np.arange(len(ptr) - 1, dtype=np.int32).repeat(np.diff(ptr))
    return group_index


@Primitive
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
    """Reduce `values` [N,C] to [group_count,C]. An empty group gives 0 and an argmax of -1.

    With `row_index`, `values[row_index[i]]` belongs to `group_index[i]`, and each group's rows
    must ascend. `initial` precedes a group's rows, but has no argmax and is not counted.

    Floats are added in float64. `values` may be int64 except for "mean"; such a sum wraps, so
    state `require_sums_fit` first.
    """
    channel_count = values.shape[1]
    out = run.empty((group_count, channel_count), values.dtype)
    argmax = run.empty(out.shape, np.int32) if with_argmax else None
    sizes = compute_group_sizes(run, group_index, group_count)
    tile_size = choose_numpy_tile_size(len(group_index) + group_count)
    tile_shape = (len(group_index) + group_count, min(tile_size, channel_count) + 1)
    run.reserve(tile_shape, np.int64, copies=6)
    members = np.flatnonzero(group_index >= 0)
    member_groups = group_index[members].astype(np.int64)
    member_rows = members if row_index is None else row_index[members]
    sum_dtype = np.float64 if values.dtype.kind == "f" else np.int64

    def reduce_channels(start: int, stop: int) -> None:
        shape, channels = (group_count, stop - start), np.s_[:, start:stop]
        targets = (member_groups[:, None] * shape[1] + np.arange(shape[1])).ravel()
        elements = values[member_rows, start:stop].ravel()
        if reduction in SELECTIONS:
            first = None if initial is None else initial[channels]
            out[channels], selected = _select_extrema(elements, targets, shape, reduction, first)
            if argmax is not None:
                argmax[channels] = np.append(member_rows, -1)[selected // shape[1]]
            return
        sums = np.zeros(shape, sum_dtype)
        if initial is not None:
            sums[:] = initial[channels]
        np.add.at(sums.ravel(), targets, elements.astype(sum_dtype))
        out[channels] = sums / np.maximum(sizes, 1)[:, None] if reduction == "mean" else sums

    run.tiles("reduce", channel_count, tile_size, reduce_channels, serial=True)
    return ReducedGroups(out, sizes, argmax)


@Primitive
def reduce_segments(
    run: Run, values: Array, ptr: Array, reduction: ReductionWithMin, with_argmax: bool
) -> ReducedGroups:
    """Apply `reduce_groups` to the segments `values[ptr[j]:ptr[j + 1]]`."""
    group_index = expand_ptr(run, ptr, len(values))
    return reduce_groups(run, values, group_index, len(ptr) - 1, reduction, with_argmax=with_argmax)


def _select_extrema(
    elements: Array, targets: Array, shape: tuple[int, int], reduction: str, initial: Array | None
) -> tuple[Array, Array]:
    """Return each target's first extremum or NaN, and its index in `elements` or their length."""
    extrema = np.zeros(shape[0] * shape[1], elements.dtype)
    if initial is None:
        extrema[targets] = elements
    else:
        extrema[:] = initial.ravel()
    (np.maximum if reduction == "max" else np.minimum).at(extrema, targets, elements)
    candidates = np.flatnonzero((elements == extrema[targets]) | np.isnan(elements))
    selected = np.full(shape, len(elements))
    np.minimum.at(selected.ravel(), targets[candidates], candidates)
    if initial is None:
        return np.append(elements, elements.dtype.type(0))[selected], selected
    keeps_initial = (initial == extrema.reshape(shape)) | np.isnan(initial)
    selected[keeps_initial] = len(elements)
    return np.where(keeps_initial, initial, np.append(elements, 0)[selected]), selected


@Constraint
def require_sums_fit(
    run: Run,
    name: str,
    values: Array,
    group_index: Array,
    group_count: int,
    initial: Array | None = None,
) -> None:
    """Require that each int64 sum of `reduce_groups` fits int64."""

    def compute_sums(terms: Array, first: Array | None = None) -> Array:
        return reduce_groups(run, terms, group_index, group_count, "sum", initial=first).values

    check_integer_sums(run, name, [values] if initial is None else [values, initial], compute_sums)


@Primitive
def gather_groups(run: Run, values: Array, group_index: Array, sizes: Array | None = None) -> Array:
    """Return `values[group_index]` [N,C], with zeros at -1. `values` may have any dtype.

    With `sizes`, of the same float dtype, each group's row is divided by max(size, 1).
    """
    out = run.zeros((len(group_index), values.shape[1]), values.dtype)

    def gather_rows(start: int, stop: int) -> None:
        rows = start + np.flatnonzero(group_index[start:stop] >= 0)
        groups = group_index[rows]
        gathered = values[groups]
        out[rows] = gathered if sizes is None else gathered / np.maximum(sizes[groups, None], 1)

    tile_size = choose_numpy_tile_size(values.shape[1])
    run.tiles("gather", len(group_index), tile_size, gather_rows, serial=True)
    return out


@Primitive
def clear_ungrouped_rows(run: Run, values: Array, group_index: Array) -> Array:
    """Set the rows of `values` whose group index is -1 to zero, in place, and return `values`."""
    block_size = choose_numpy_tile_size(1)
    for start in range(0, len(values), block_size):
        block = np.s_[start : start + block_size]
        values[block][np.flatnonzero(group_index[block] < 0)] = 0
    return values


@Primitive
def add_at_argmax(run: Run, values: Array, argmax: Array, row_count: int) -> Array:
    """Return [B,row_count,C], from zero: `out[b, argmax[b,g,c], c] += values[b,g,c]`.

    An argmax of -1 is skipped. Sums are taken in float64.
    """
    batch_size, group_count, channel_count = values.shape
    sums = run.zeros((batch_size, row_count, channel_count), np.float64)
    flat_argmax, flat_values = argmax.reshape(-1), values.reshape(-1)

    def add_elements(start: int, stop: int) -> None:
        sources = start + np.flatnonzero(flat_argmax[start:stop] >= 0)
        rows = sources // (group_count * channel_count) * row_count + flat_argmax[sources]
        targets = rows * channel_count + sources % channel_count
        np.add.at(sums.reshape(-1), targets, flat_values[sources].astype(float))

    run.tiles("route", values.size, choose_numpy_tile_size(1), add_elements, serial=True)
    run.reserve(sums.shape, values.dtype)
    return sums.astype(values.dtype, copy=False)

"""Sorting and checking sites."""

from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.constraints import Constraint, check_rows, raise_at
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.grouping.primitives.keys import pack_columns, sort_keys
from pointserve.operators.sparse_conv.geometry import pad_to_3d


class SortedSites(NamedTuple):
    """`columns` [4,N] holds (batch, c0, c1, c2) in ascending order, with c0 = 0 for 2-D sites.

    Column i is row `order[i]` of the indices, and the sort is stable. The scalar `repeat_count` is
    the number of rows that equal an earlier row.
    """

    columns: Array
    order: Array
    repeat_count: Array


def to_columns(indices: Array) -> Array:
    """Return `indices` [N,3|4] as [4,N], in the layout of `SortedSites.columns`."""
    columns = np.ascontiguousarray(indices.T)
    return columns if len(columns) == 4 else np.insert(columns, 1, 0, axis=0)


def wrap_sorted_sites(run: Run, rows: Array, axis_count: int) -> tuple[Array, SortedSites]:
    """Return the indices and the `SortedSites` of distinct, ascending `rows` [M,4]."""
    run.reserve(rows.shape, np.int32, copies=3)
    order = np.arange(len(rows), dtype=np.int32)
    indices = rows if axis_count == 3 else rows.take([0, 2, 3], axis=1)
    return indices, SortedSites(to_columns(rows), order, np.zeros((), np.int32))


@Primitive
def sort_sites(run: Run, indices: Array) -> SortedSites:
    run.reserve((len(indices), 4), np.int32, copies=6)
    columns = to_columns(indices)
    unsorted_keys, key_count = pack_columns(columns)
    keys, order = sort_keys(unsorted_keys, key_count)
    repeat_count = np.array(np.count_nonzero(keys[1:] == keys[:-1]), np.int32)
    is_sorted = keys is unsorted_keys
    return SortedSites(columns if is_sorted else columns.take(order, axis=1), order, repeat_count)


@Constraint
def require_distinct_sites(run: Run, name: str, indices: Array, repeat_count: Array) -> None:
    if repeat_count:
        run.reserve(len(indices), np.int64, copies=6)
        keys, _ = pack_columns(indices.T)
        _, first_rows, site_index = np.unique(keys, return_index=True, return_inverse=True)
        row = int(np.argmax(first_rows[site_index] != np.arange(len(keys))))
        first_row = first_rows[site_index[row]]
        expected = f"each site once unless allow_duplicates is true, but row {first_row} is equal"
        raise_at(name, indices, (row,), expected)


@Constraint
def require_sites_in_grid(
    run: Run, name: str, indices: Array, columns: Array, spatial_shape: tuple[int, ...]
) -> None:
    if (columns[1:].max(axis=1, initial=0) >= pad_to_3d(spatial_shape)).any():
        expected = f"a site inside spatial_shape {list(spatial_shape)}"
        check_rows(name, indices, lambda rows: (rows[:, 1:] < spatial_shape).all(axis=1), expected)

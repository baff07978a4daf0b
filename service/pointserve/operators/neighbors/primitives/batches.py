"""Sample offsets: sample b of a batch is the rows `ptr[b] : ptr[b + 1]`."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.constraints import Constraint
from pointserve.core.errors import InputError
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import NUMPY_TILE_ELEMENTS, choose_numpy_tile_size


@Constraint
def require_offset_range(run: Run, name: str, ptr: Array, row_count: int) -> None:
    if ptr[0] != 0 or ptr[-1] != row_count:
        detail = (
            f"{name} runs from {ptr[0]} to {ptr[-1]}; expected 0 to {row_count}, the number of rows"
        )
        raise InputError(detail, field=name)


@Primitive
def compute_offsets(run: Run, batch: Array | None, row_count: int, sample_count: int) -> Array:
    """Return the offsets [sample_count + 1] of the sorted ids `batch`. None is a single sample."""
    if batch is None:
        return np.array([0, row_count], np.int32)
    run.reserve(sample_count + 1, np.int32)
    return _search_sorted(run, batch, np.arange(sample_count + 1, dtype=np.int32))


@Primitive
def compute_compact_offsets(run: Run, batch_x: Array, batch_y: Array) -> tuple[Array, Array]:
    """Return the offsets of each id that occurs in either sorted array, in both arrays.

    Unused ids are omitted, so the size follows the number of rows and not the largest id.
    """
    ids_x, ids_y = _drop_duplicates(run, batch_x), _drop_duplicates(run, batch_y)
    run.reserve(len(ids_x) + len(ids_y) + 1, np.int32)
    merged = np.concatenate([np.array([-1], np.int32), ids_x, ids_y])
    merged.sort()
    # The first offset is 0, the end of the id -1. Each other offset is the end of a sample.
    ids = _drop_duplicates(run, merged)
    return _search_sorted(run, batch_x, ids, True), _search_sorted(run, batch_y, ids, True)


def find_finite_rows(run: Run, points: Array, ptr: Array) -> tuple[Array, Array]:
    """Return the indices of the rows with finite coordinates, and the samples' offsets in them."""
    rows, finite_count = run.empty(len(points), np.int32), 0
    block_size = choose_numpy_tile_size(points.shape[1])
    for start in range(0, len(points), block_size):
        run.checkpoint()
        is_finite = np.isfinite(points[start : start + block_size])
        block_rows = np.arange(start, start + len(is_finite), dtype=np.int32)
        if not is_finite.all():
            block_rows = block_rows[is_finite.all(axis=1)]
        rows[finite_count : finite_count + len(block_rows)] = block_rows
        finite_count += len(block_rows)
    if finite_count == len(points):
        return rows, ptr
    return rows[:finite_count], _search_sorted(run, rows[:finite_count], ptr)


def compute_max_sample_size(run: Run, ptr: Array) -> int:
    run.check_allocation(len(ptr), ptr.dtype)
    return int((ptr[1:] - ptr[:-1]).max(initial=0))


def _drop_duplicates(run: Run, sorted_values: Array) -> Array:
    is_first = run.full(len(sorted_values), True, bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_first[1:])
    run.reserve(int(np.count_nonzero(is_first)), sorted_values.dtype)
    return sorted_values[is_first]


def _search_sorted(run: Run, sorted_values: Array, keys: Array, is_right: bool = False) -> Array:
    """Return `np.searchsorted` as int32. Blocks bound its int64 temporary and its duration."""
    indices = run.empty(len(keys), np.int32)
    for start in range(0, len(keys), NUMPY_TILE_ELEMENTS):
        run.checkpoint()
        block = slice(start, start + NUMPY_TILE_ELEMENTS)
        indices[block] = sorted_values.searchsorted(keys[block], "right" if is_right else "left")
    return indices

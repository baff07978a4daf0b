"""Constraints of furthest point sampling. The specification runs only to describe a violation."""

import math

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import int64, load
from pointserve.operators.neighbors.primitives import sampling

_NO_COUNTS = np.empty(0, np.int32)


@sampling.require_enough_points.register("numba")
def require_enough_points(
    run: Run, points: Array, ptr: Array, counts: Array | int, allow_repeats: bool
) -> None:
    array, count = (_NO_COUNTS, counts) if isinstance(counts, int) else (counts, 0)
    if not _has_enough_points(points, ptr, array, count, allow_repeats):
        sampling.require_enough_points.run_reference(run, points, ptr, counts, allow_repeats)


@sampling.require_square_samples.register("numba")
def require_square_samples(run: Run, distances: Array, ptr: Array) -> None:
    if not _are_offsets_uniform(ptr, distances.shape[1]):
        sampling.require_square_samples.run_reference(run, distances, ptr)


@sampling.require_finite_picked_rows.register("numba")
def require_finite_picked_rows(run: Run, distances: Array, picks: Array) -> None:
    ns_per_row = distances.shape[1] / 4
    if not all(
        run.distribute_tasks("check", len(picks), ns_per_row, _are_rows_finite, distances, picks)
    ):
        sampling.require_finite_picked_rows.run_reference(run, distances, picks)


@kernel
def _has_enough_points(
    points: Array, ptr: Array, counts: Array, common_count: int, allow_repeats: bool
) -> bool:
    """Read each sample only until it has as many finite rows as it needs."""
    for sample in range(len(ptr) - 1):
        missing_count = int64(load(counts, sample)) if len(counts) else common_count
        if allow_repeats and missing_count > 1:
            missing_count = 1
        row = int64(load(ptr, sample))
        while missing_count and row < load(ptr, sample + 1):
            missing_count -= _is_row_finite(points, row)
            row += 1
        if missing_count:
            return False
    return True


@kernel
def _are_offsets_uniform(ptr: Array, size: int) -> bool:
    is_uniform = True
    for sample in range(len(ptr)):
        is_uniform &= load(ptr, sample) == sample * size
    return is_uniform


@kernel
def _are_rows_finite(start: int, stop: int, matrix: Array, rows: Array) -> bool:
    is_finite = True
    for position in range(start, stop):
        is_finite &= _is_row_finite(matrix, int64(load(rows, position)))
    return is_finite


@inline
def _is_row_finite(matrix: Array, row: int) -> bool:
    """Unlike `is_finite_row`, this takes any number of columns, and vectorizes over them."""
    is_finite = True
    for column in range(matrix.shape[1]):
        is_finite &= math.isfinite(load(matrix, row * matrix.shape[1] + column))
    return is_finite

"""Furthest point sampling by brute force, and its constraints.

`counts` is the number of picks of every sample, or an array with one number per sample.
"""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.constraints import Constraint, raise_at, raise_at_first
from pointserve.core.errors import InputError
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size
from pointserve.operators.neighbors.primitives.batches import find_finite_rows
from pointserve.operators.neighbors.primitives.search import compute_squared_distances


@Constraint
def require_square_samples(run: Run, distances: Array, ptr: Array) -> None:
    """Require that each sample of precomputed `distances` has as many rows as columns."""
    run.check_allocation(len(ptr), np.int32, copies=2)
    sizes = np.diff(ptr)
    if (is_invalid := sizes != distances.shape[1]).any():
        sample = is_invalid.argmax()
        detail = (
            f"sample {sample} of points has {sizes[sample]} rows; with precomputed, "
            f"expected {distances.shape[1]}, the number of columns"
        )
        raise InputError(detail, field="points", code="bad_shape")


@Constraint
def require_enough_points(
    run: Run, points: Array, ptr: Array, counts: Array | int, allow_repeats: bool
) -> None:
    """Require a finite point for each pick or, with `allow_repeats`, one for all of them."""
    finite_ptr = find_finite_rows(run, points, ptr)[1]
    run.check_allocation(len(ptr), np.int32, copies=3)
    sizes = np.diff(finite_ptr)
    if (is_invalid := sizes < (np.minimum(counts, 1) if allow_repeats else counts)).any():
        sample = is_invalid.argmax()
        if isinstance(counts, int):
            field, subject = "num_points", f"num_points is {counts}"
        else:
            field, subject = "counts", f"counts[{sample}] (row {sample}) is {counts[sample]}"
        detail = f"{subject}, but sample {sample} has only {sizes[sample]} finite points"
        raise InputError(detail, field=field)


@Constraint
def require_start_rows(run: Run, start: Array, points: Array, ptr: Array) -> None:
    run.check_allocation((len(start), points.shape[1] + 2), points.dtype, copies=2)
    is_valid = (ptr[:-1] <= start) & (start < ptr[1:])
    is_valid[is_valid] = np.isfinite(points[start[is_valid]]).all(axis=1)
    if (is_invalid := ~is_valid & (start != -1)).any():
        sample = is_invalid.argmax()
        expected = f"-1, or the row of a finite point from {ptr[sample]} to below {ptr[sample + 1]}"
        raise_at_first("start", start, is_invalid, expected)


@Constraint
def require_finite_picked_rows(run: Run, distances: Array, picks: Array) -> None:
    """Check the rows that sampling has read. A point that is not finite affects every row."""
    block_size = choose_numpy_tile_size(distances.shape[1])
    for first in range(0, len(picks), block_size):
        run.checkpoint()
        rows = picks[first : first + block_size]
        if not (is_finite := np.isfinite(distances[rows])).all():
            position, column = np.argwhere(~is_finite)[0]
            raise_at("points", distances, (rows[position], column), "a finite squared distance")


def compute_pick_offsets(run: Run, counts: Array | int, sample_count: int) -> Array:
    """Return the int64 offsets [B+1] of each sample's picks in the result."""
    if isinstance(counts, int) and counts:
        run.reserve(sample_count + 1, np.int64)
        return np.arange(0, counts * sample_count + 1, counts)
    offsets = run.zeros(sample_count + 1, np.int64)
    offsets[1:] = counts
    return offsets.cumsum(out=offsets)


@Primitive
def sample_furthest_points(
    run: Run,
    points: Array,
    ptr: Array,
    counts: Array | int,
    start: Array,
    allow_repeats: bool,
    precomputed: bool,
) -> Array:
    """Return each sample's picks: repeatedly, the finite row with the largest d2 to its picks.

    `start` [B] has each sample's first pick, or -1 for its first finite row.
    """
    pick_ptr = compute_pick_offsets(run, counts, len(start))
    picks = run.empty(pick_ptr[-1], np.int32)
    finite_rows, ptr = find_finite_rows(run, points[:, :0] if precomputed else points, ptr)
    run.reserve((len(points), 1) if precomputed else points.shape, points.dtype, copies=3)

    def pick_sample(sample: int, _: int) -> None:
        rows = finite_rows[ptr[sample] : ptr[sample + 1]]
        cloud = points if precomputed else np.asfortranarray(points[rows])
        min_d2 = np.full(len(rows), np.inf, points.dtype)
        for index in range(pick_ptr[sample], pick_ptr[sample + 1]):
            run.checkpoint()
            is_first = index == pick_ptr[sample]
            best = rows.searchsorted(start[sample]) if is_first else min_d2.argmax()
            picks[index] = rows[best]
            if precomputed:
                d2 = points[rows[best]]
            else:
                d2 = compute_squared_distances(cloud[best, None], cloud)[0]
            np.minimum(min_d2, d2, out=min_d2)
            if not allow_repeats:
                min_d2[best] = -np.inf

    run.tiles("pick", len(start), 1, pick_sample, serial=True)
    return picks

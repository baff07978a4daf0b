"""Ordering boxes by score, with a radix sort. It is stable, which NumPy's fast sorts are not."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import int64, load, store, where

_DIGIT_BITS = 8
_DIGIT_COUNT = 1 << _DIGIT_BITS
_MAX_INT64 = 2**63 - 1


def sort_by_score(run: Run, scores: Array) -> Array:
    """Return the rows in stable descending order of `scores`."""
    count = len(scores)
    keys, rows = run.empty(count + _DIGIT_COUNT, np.int64), run.empty(2 * count, np.int32)
    offset = sum(run.tiles("sort", count, count or 1, _sort_rows, scores, keys, rows))
    return rows[offset : offset + count]


@kernel
def _sort_rows(_: int, count: int, scores: Array, keys: Array, rows: Array) -> int:
    """Return the offset of the half of `rows` that has the result. `keys` ends in the counters."""
    varying_bits = source = int64(0)
    for row in range(count):
        # As unsigned integers, the keys descend with the scores. Adding 0 turns -0.0 into 0.0.
        bits = int64(np.float64(load(scores, row) + 0.0).view(np.int64))
        store(keys, row, where(bits < 0, bits, bits ^ _MAX_INT64))
        store(rows, row, row)
        varying_bits |= load(keys, row) ^ load(keys, 0)
    for shift in range(0, 64, _DIGIT_BITS):
        if not varying_bits >> shift & _DIGIT_COUNT - 1:
            continue
        for counter in range(count, len(keys)):
            store(keys, counter, 0)
        for row in range(count):
            counter = count + (load(keys, row) >> shift & _DIGIT_COUNT - 1)
            store(keys, counter, load(keys, counter) + 1)
        target = count - source
        for counter in range(count, len(keys)):
            digit_count = load(keys, counter)
            store(keys, counter, target)
            target += digit_count
        for position in range(source, source + count):
            row = load(rows, position)
            counter = count + (load(keys, row) >> shift & _DIGIT_COUNT - 1)
            store(rows, load(keys, counter), row)
            store(keys, counter, load(keys, counter) + 1)
        source = count - source
    return source

"""Detection of repeated boxes, which would each repeat the same search."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import kernel

# 2^64 divided by the golden ratio, as int64: the multiplier of Fibonacci hashing.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
# A few milliseconds between checkpoints.
_ROWS_PER_TILE = 1 << 16


def find_earlier_duplicates(run: Run, rows: Array) -> Array:
    """Return, for each of the float `rows` [N,C], an earlier row with the same bits, or -1.

    The hash table keeps one row per slot, so a collision can hide a duplicate.
    """
    slot_bits = len(rows).bit_length() + 1
    slots, earlier = run.full(1 << slot_bits, -1, np.int32), run.empty(len(rows), np.int32)
    run.check_allocation(rows.shape, rows.dtype)
    # With a single memory layout, all callers share the compiled kernel.
    arguments = np.ascontiguousarray(rows).view(f"i{rows.itemsize}"), slot_bits, slots, earlier
    run.tiles("deduplicate", len(rows), _ROWS_PER_TILE, _match_rows, *arguments, serial=True)
    return earlier


@kernel
def _match_rows(
    start: int, stop: int, words: Array, slot_bits: int, slots: Array, earlier: Array
) -> None:
    for row in range(start, stop):
        digest = 0
        for column in range(words.shape[1]):
            digest = (digest ^ (digest >> 32) ^ words[row, column]) * _HASH_MULTIPLIER
        slot = (digest >> (64 - slot_bits)) & (len(slots) - 1)
        candidate, slots[slot] = slots[slot], row
        is_equal = candidate >= 0
        for column in range(words.shape[1] if is_equal else 0):
            is_equal &= words[candidate, column] == words[row, column]
        earlier[row] = candidate if is_equal else -1

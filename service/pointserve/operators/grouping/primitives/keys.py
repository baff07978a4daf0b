"""Sort keys: single integers that order rows of integers lexicographically."""

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array

# The bound on keys. An offset of the same size can be added without overflowing int64.
KEY_LIMIT = 2**62


def pack_columns(columns: Array) -> tuple[Array, int]:
    """Return an order-preserving key per column of `columns` [D,N] >= 0, and the keys' bound."""
    keys: Array = np.zeros(columns.shape[1], np.int32)
    span = 1
    for values in columns if columns.size else ():
        low = int(values.min())
        width = int(values.max()) - low + 1
        if span * width > KEY_LIMIT:
            unique_keys, keys = np.unique(keys, return_inverse=True)
            span = len(unique_keys)
        span *= width
        if span > INT32_MAX:
            keys = keys.astype(np.int64, copy=False)
        if width > 1:
            keys *= width
            keys += values - low if low else values
    return keys, span


def sort_keys(keys: Array, span: int) -> tuple[Array, Array]:
    """Return `keys`, which are -1 to `span - 1`, in ascending order, and their stable argsort."""
    if (keys[1:] >= keys[:-1]).all():
        return keys, np.arange(len(keys), dtype=np.int32)
    row_bits = len(keys).bit_length()
    if span << row_bits > KEY_LIMIT:
        order = np.argsort(keys, kind="stable")
        return keys[order], order.astype(np.int32)
    # `sort` is several times faster than `argsort`, so the low bits hold the row index.
    tagged = np.left_shift(keys, row_bits, dtype=np.int64)
    tagged |= np.arange(len(keys))
    tagged.sort()
    return tagged >> row_bits, (tagged & ((1 << row_bits) - 1)).astype(np.int32)


def rank_among_equals(values: Array) -> Array:
    """Return, for each element of `values`, the number of earlier elements that equal it."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks

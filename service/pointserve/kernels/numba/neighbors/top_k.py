"""Selecting and sorting candidates, by counting for a vector of them how many precede each.

A candidate is a (key, row) pair, and its key is the bits of its d2 as an integer. `keys` and `rows`
each have two halves: the candidates are in the one at the offset `base`, and the other is scratch.
"""

from typing import Any

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDE_LANES,
    WIDTH_8,
    WIDTH_16,
    count_bits,
    fill_as,
    find_lowest_bit,
    int64,
    load,
    load_vector,
    load_wide,
    make_prefix_mask,
    pack_mask,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.lanes import list_lanes, permute, reduce_min


@inline
def is_before(key: Any, row: Any, other_keys: Any, other_row: Any) -> Any:
    """Compare pairs lexicographically in each lane. `other_keys` must be a vector."""
    return key < where(row < other_row, other_keys + 1, other_keys)


@inline
def load_bound(keys: Array, rows: Array, index: int) -> tuple[Any, Any]:
    """Return one candidate in every lane."""
    return fill_as(WIDTH_8, keys, load(keys, index)), fill_as(WIDTH_8, rows, load(rows, index))


@inline
def append_candidates(
    new_keys: Any,
    new_rows: Any,
    lane_count: int,
    bound: Any,
    keys: Array,
    rows: Array,
    base: int,
    count: int,
) -> int:
    """Append those of the first `lane_count` lanes that precede `bound`. Return the new count."""
    mask = pack_mask(is_before(new_keys, new_rows, bound[0], bound[1]))
    mask &= make_prefix_mask(lane_count, LANES)
    store(keys, base + count, permute(new_keys, list_lanes(mask)))
    store(rows, base + count, permute(new_rows, list_lanes(mask)))
    return count + count_bits(mask)


@inline
def discard_candidates(
    keys: Array, rows: Array, base: int, count: int, k: int, attempt: int, bound: Any
) -> tuple[int, Any]:
    """Keep the candidates before the best of some pivots that has `k` or more before it.

    Return the new count and bound. The pivots are evenly spaced, and differ with `attempt`.
    """
    pivots, index = (len(keys) >> 1) - base, attempt % count
    for lane in range(WIDE_LANES):
        store(keys, pivots + lane, load(keys, base + index))
        store(rows, pivots + lane, load(rows, base + index))
        index += count // WIDE_LANES
        index -= where(index >= count, count, 0)
    ranks = _compute_ranks(keys, rows, base, count, pivots)
    best_rank = reduce_min(where(ranks >= k, ranks, INT32_MAX))
    if best_rank == INT32_MAX:
        return count, bound
    bound = load_bound(keys, rows, pivots + find_lowest_bit(pack_mask(ranks == best_rank)))
    index = kept_count = int64(0)
    while index < count:
        old_keys, old_rows = load_vector(keys, base + index), load_vector(rows, base + index)
        kept_count = append_candidates(
            old_keys, old_rows, count - index, bound, keys, rows, base, kept_count
        )
        index += LANES
    return kept_count, bound


@inline
def sort_candidates(keys: Array, rows: Array, base: int, count: int, ranks: Array) -> int:
    """Sort the candidates into the other half, in quadratic time, and return its offset."""
    index, target = 0, (len(keys) >> 1) - base
    while index < count:
        store(ranks, index, _compute_ranks(keys, rows, base, count, base + index))
        index += WIDE_LANES
    for index in range(count):
        store(keys, target + load(ranks, index), load(keys, base + index))
        store(rows, target + load(ranks, index), load(rows, base + index))
    return target


@inline
def _compute_ranks(keys: Array, rows: Array, base: int, count: int, first: int) -> Any:
    """Return the number of candidates before each of the `WIDE_LANES` pairs from `first` on."""
    lane_keys, lane_rows = load_wide(keys, first), load_wide(rows, first)
    ranks = fill_as(WIDTH_16, rows, 0)
    for index in range(base, base + count):
        is_counted = is_before(load(keys, index), load(rows, index), lane_keys, lane_rows)
        ranks = where(is_counted, ranks + 1, ranks)
    return ranks

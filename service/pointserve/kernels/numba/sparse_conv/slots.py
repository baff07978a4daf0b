"""Rulebooks in the form that an NPU takes: lists of slots."""

from itertools import accumulate

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import choose_tile_size
from pointserve.kernels.numba.grouping.members import list_members
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    SET_BITS,
    count_bits,
    load,
    load_first,
    load_vector,
    pack_mask,
    prefetch,
    store,
    store_first,
)
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.primitives import Pairs

# Slots are written in random order, so each is prefetched this many slots ahead.
_PREFETCH_DISTANCE = 16
# Page faults in the new output dominate, at about 16 GB/s.
_NS_PER_OUTPUT_BYTE = 1 / 16
_NS_PER_SLOT, _NS_PER_USED_SLOT = 0.2, 1


@primitives.list_slots.register("numba")
def list_slots(run: Run, pairs: Pairs, output_count: int, slot_count: int) -> tuple[Array, Array]:
    ends, used_slots = list_members(run, pairs.output_index, output_count, pairs.sources)
    unused_count = slot_count - len(pairs.sources)
    slots = run.empty(slot_count, np.int32)
    is_used = run.zeros(slot_count + LANES, np.uint8)

    def mark_and_copy(start: int, stop: int) -> None:
        _mark_slots(start, stop, pairs.sources, is_used)
        slots[unused_count + start : unused_count + stop] = used_slots[start:stop]

    def count_unused(start: int, stop: int) -> int:
        return stop - start - int(np.count_nonzero(is_used[start:stop]))

    def list_unused(start: int, stop: int) -> None:
        first, end = offsets[start // tile_size : start // tile_size + 2]
        _list_unused_slots(start, is_used, slots[first:end])

    run.distribute_tasks("used", len(pairs.sources), _NS_PER_USED_SLOT, mark_and_copy)
    tile_size = choose_tile_size(slot_count, _NS_PER_SLOT)
    offsets = [0, *accumulate(run.tiles("count", slot_count, tile_size, count_unused))]
    run.tiles("unused", slot_count, tile_size, list_unused)
    ends += unused_count
    return ends, slots


@kernel
def _mark_slots(start: int, stop: int, used_slots: Array, is_used: Array) -> None:
    for i in range(start, stop):
        store(is_used, load(used_slots, i), 1)


@kernel
def _list_unused_slots(slot: int, is_used: Array, unused_slots: Array) -> None:
    """Fill `unused_slots` with the unused slots from `slot` on."""
    listed_count = 0
    while listed_count < len(unused_slots):
        mask = pack_mask(load_vector(is_used, slot) == 0)
        packed = load_vector(SET_BITS, mask * LANES) + slot
        store_first(unused_slots, listed_count, len(unused_slots) - listed_count, packed)
        listed_count += count_bits(mask)
        slot += LANES


@primitives.scatter_to_slots.register("numba")
def scatter_to_slots(run: Run, features: Array, ends: Array, slots: Array) -> Array:
    out = run.zeros((len(slots), features.shape[1]), features.dtype)
    ns_per_row = _NS_PER_OUTPUT_BYTE * out.nbytes / max(len(features), 1)
    run.distribute_tasks(
        "scatter", len(features), ns_per_row, _copy_rows, features, ends, slots, out
    )
    return out


@kernel
def _copy_rows(
    start: int, stop: int, features: Array, ends: Array, slots: Array, out: Array
) -> None:
    width = features.shape[1]
    for m in range(start, stop):
        for i in range(ends[m], ends[m + 1]):
            prefetch(out, load(slots, min(i + _PREFETCH_DISTANCE, len(slots) - 1)) * width)
            for c in range(0, width if load(slots, i) >= 0 else 0, LANES):
                vector = load_first(features, m * width + c, width - c)
                store_first(out, load(slots, i) * width + c, width - c, vector)

"""Voxel numbers in order of first appearance.

A hash table holds each voxel's lowest row. Its layout depends on the scheduling of the programs,
but that row does not.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.segments import sort_keys
from pointserve.kernels.triton.grouping.tiles import BLOCK_SIZE, get_block_indices, load_index
from pointserve.kernels.triton.launch import (
    allocate,
    allocate_filled,
    launch,
    read_sizes,
    register_kernel,
    reserve,
)
from pointserve.operators.voxels import primitives

# One row per thread, since a program probes until all of its rows are inserted.
_INSERT_BLOCK_SIZE = 128
_EMPTY = tl.constexpr(-1)
# 2^64 over the golden ratio, as an int64.
_HASH_MULTIPLIER = tl.constexpr(0x9E3779B97F4A7C15 - 2**64)


@triton.jit(do_not_specialize=["row_count", "slot_mask"])
def _insert_voxels_kernel(
    coors, table, slots, row_count, slot_mask, column_count: tl.constexpr, block_size: tl.constexpr
):
    row = get_block_indices(block_size)
    is_valid = tl.load(coors + row * column_count, row < row_count, -1) >= 0
    slot = tl.zeros_like(row)
    for column in tl.static_range(column_count):
        slot = (slot + tl.load(coors + row * column_count + column, is_valid, 0)) * _HASH_MULTIPLIER
        slot ^= slot >> 32
    slot = tl.where(is_valid, slot, row) & slot_mask
    is_pending = is_valid
    while tl.max(is_pending.to(tl.int32)) > 0:
        # `atomic_cas` has no mask, so a finished row expects a value that no slot holds.
        expected = tl.where(is_pending, _EMPTY, _EMPTY - 1).to(tl.int32)
        occupant = tl.atomic_cas(table + slot, expected, row.to(tl.int32), sem="relaxed")
        is_occupied = is_pending & (occupant != _EMPTY)
        is_pending = tl.zeros_like(is_pending)
        for column in tl.static_range(column_count):
            own = tl.load(coors + row * column_count + column, is_occupied, 0)
            other = tl.load(coors + occupant.to(tl.int64) * column_count + column, is_occupied, 0)
            is_pending |= own != other
        slot = tl.where(is_pending, (slot + 1) & slot_mask, slot)
    tl.atomic_min(table + slot, row.to(tl.int32), is_valid, sem="relaxed")
    tl.store(slots + row, tl.where(is_valid, slot, -1), row < row_count)


@triton.jit(do_not_specialize=["row_count"])
def _find_first_rows_kernel(
    table, slots, first_rows, is_first, row_count, block_size: tl.constexpr
):
    row = get_block_indices(block_size)
    mask = row < row_count
    slot = tl.load(slots + row, mask, -1)
    first_row = tl.load(table + slot, slot >= 0, -1)
    tl.store(first_rows + row, first_row, mask)
    tl.store(is_first + row, first_row == row, mask)


@triton.jit(do_not_specialize=["row_count", "point_count"])
def _compact_voxels_kernel(
    coors,
    kept_counts,
    point_rows,
    kept_coors,
    group_index,
    row_count,
    point_count,
    column_count: tl.constexpr,
    block_size: tl.constexpr,
):
    row = get_block_indices(block_size)
    index = _get_compact_index(kept_counts, row, row < row_count)
    for column in tl.static_range(column_count):
        coordinate = tl.load(coors + row * column_count + column, index >= 0)
        tl.store(kept_coors + index * column_count + column, coordinate, index >= 0)
    point_row, has_row = load_index(point_rows, 1, row, row < point_count, row_count)
    tl.store(
        group_index + row, _get_compact_index(kept_counts, point_row, has_row), row < point_count
    )


@triton.jit
def _get_compact_index(kept_counts, row, mask):
    """Return the number of kept rows before `row`, or -1 if it is not kept."""
    index = tl.load(kept_counts + row - 1, mask & (row > 0), 0).to(tl.int64)
    return tl.where(tl.load(kept_counts + row, mask, 0) > index, index, -1)


def _compact_voxels(
    run: Run, coors: Tensor, is_kept: Tensor, point_rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the kept rows of `coors`, and `point_rows` as their indices. Modifies `is_kept`."""
    (row_count, column_count), point_count = coors.shape, point_rows.numel()
    kept_counts = torch.cumsum(is_kept, 0, dtype=torch.int32, out=is_kept)
    group_index = allocate(run, point_count, torch.int32)
    kept_count = read_sizes(run, kept_counts[-1])[0] if row_count else 0
    kept_coors = allocate(run, (kept_count, column_count), torch.int32)
    arguments = (coors, kept_counts, point_rows, kept_coors, group_index, row_count, point_count)
    task_count = max(row_count, point_count)
    launch(
        run, _compact_voxels_kernel, task_count, BLOCK_SIZE, *arguments, column_count, BLOCK_SIZE
    )
    return kept_coors, group_index


@register_kernel(primitives.group_in_input_order)
def group_in_input_order(run: Run, coors: Tensor) -> tuple[Tensor, Tensor]:
    row_count, column_count = coors.shape
    slot_count = 2 << row_count.bit_length()
    table = allocate_filled(run, slot_count, _EMPTY.value, torch.int32)
    slots = allocate(run, row_count, torch.int64)
    arguments = (coors, table, slots, row_count, slot_count - 1, column_count, _INSERT_BLOCK_SIZE)
    launch(run, _insert_voxels_kernel, row_count, _INSERT_BLOCK_SIZE, *arguments)
    first_rows, is_first = (allocate(run, row_count, torch.int32) for _ in range(2))
    results = (first_rows, is_first, row_count, BLOCK_SIZE)
    launch(run, _find_first_rows_kernel, row_count, BLOCK_SIZE, table, slots, *results)
    return _compact_voxels(run, coors, is_first, first_rows)


@register_kernel(primitives.limit_voxels_per_sample)
def limit_voxels_per_sample(
    run: Run, coors: Tensor, group_index: Tensor, max_voxels: int
) -> tuple[Tensor, Tensor]:
    samples, order = sort_keys(run, coors[:, 0])
    reserve(run, len(coors), torch.int32, copies=2)
    # In sorted order, a voxel is dropped if the one `max_voxels` earlier is of the same sample.
    is_kept = torch.ones_like(samples)
    is_kept[order[max_voxels:]] = (samples[max_voxels:] != samples[: len(coors) - max_voxels]).int()
    return _compact_voxels(run, coors, is_kept, group_index)

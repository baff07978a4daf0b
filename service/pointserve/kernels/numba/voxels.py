"""Voxelization in Numba. A point or a cell is one vector of four lanes, at any column count."""

import secrets
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_tile_size
from pointserve.kernels.numba.grouping.unique import Int4, load_cell
from pointserve.kernels.numba.grouping.widths import NS_PER_ELEMENT
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import (
    WIDTH_4,
    int64,
    load,
    load_as,
    load_first_as,
    pack_mask,
    prefetch,
    store,
    store_first,
    where,
)
from pointserve.kernels.numba.jit.vector_type import VectorType
from pointserve.operators.voxels import primitives
from pointserve.operators.voxels.grid import VoxelGrid

_NO_BATCH = np.empty(0, np.int32)
_CELL_LANES, _AXIS_COUNT = len(WIDTH_4), 3
# Enough rows ahead to cover the latency of a hash table access.
_PREFETCH_ROWS = 16
# The time to locate, to hash or to pack one point.
_NS_PER_POINT = 2.5


@primitives.locate_points.register("numba")
def locate_points(run: Run, points: Array, batch: Array | None, grid: VoxelGrid) -> Array:
    coors = run.empty((len(points), _AXIS_COUNT + (batch is not None)), np.int32)
    # The fourth lane is loaded as 0, which these values put inside the grid.
    axes = np.array([(*grid.low, 0), (*grid.size, 1), (*grid.cells, 1)], points.dtype)
    arguments = (points, _NO_BATCH if batch is None else batch, axes, coors)
    run.distribute_tasks("locate", len(points), _NS_PER_POINT, _locate_rows, *arguments)
    return coors


@intrinsic
def _truncate_to_zyx(_: Any, position: Any) -> Any:
    """Convert the float lanes (x, y, z, w) to the int32 lanes (z, y, x, w).

    If any lane is -1, all are.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes = ir.VectorType(ir.IntType(32), _CELL_LANES)
        cell = builder.fptosi(args[0], lanes)
        signs = builder.ashr(cell, lanes([31] * _CELL_LANES))
        for order in [1, 0, 3, 2], [2, 3, 0, 1]:
            signs = builder.or_(signs, builder.shuffle_vector(signs, signs, lanes(order)))
        return builder.or_(builder.shuffle_vector(cell, cell, lanes([2, 1, 0, 3])), signs)

    return VectorType(types.int32, _CELL_LANES)(position), generate


@kernel
def _locate_rows(
    start: int, stop: int, points: Array, batch: Array, axes: Array, coors: Array
) -> None:
    low, size = load_as(WIDTH_4, axes, 0), load_as(WIDTH_4, axes, _CELL_LANES)
    cell_counts, column_count = load_as(WIDTH_4, axes, 2 * _CELL_LANES), coors.shape[1]
    for row in range(start, stop):
        position = (load_first_as(WIDTH_4, points, row * points.shape[1], _AXIS_COUNT) - low) / size
        cell = _truncate_to_zyx(where((position >= 0) & (position < cell_counts), position, -1))
        if len(batch):
            sample = load(batch, min(row, len(batch) - 1))
            cell = cell | where(sample < 0, -1, 0)
            store(coors, row * column_count, where(pack_mask(cell < 0) == 0, sample, -1))
        # The fourth lane overlaps the next row, which is written afterwards.
        target = (row + 1) * column_count - _AXIS_COUNT
        if row + 1 < stop:
            store(coors, target, cell)
        else:
            store_first(coors, target, _AXIS_COUNT, cell)


@primitives.group_in_input_order.register("numba")
def group_in_input_order(run: Run, coors: Array) -> tuple[Array, Array]:
    row_count, column_count = coors.shape
    slot_bits = row_count.bit_length() + 1  # The hash table stays at most half full.
    table = run.full(1 << slot_bits, -1, np.int32)
    unique_coors = run.empty(row_count * _CELL_LANES, np.int32)
    group_index = run.empty(row_count, np.int32)
    arguments = (coors, _get_hash_multipliers(), 64 - slot_bits, group_index)
    run.distribute_tasks("hash", row_count, _NS_PER_POINT, _hash_rows, *arguments)
    with run.one_tile("group", row_count):
        group_count = _assign_group_indices(coors, table, unique_coors, group_index)
    return unique_coors[: group_count * column_count].reshape(-1, column_count), group_index


@cache
def _get_hash_multipliers() -> tuple[int, ...]:
    """Return random multipliers, so that no input collides by design. No result depends on them."""
    return tuple(secrets.randbits(63) | 1 for _ in range(_CELL_LANES))


@kernel
def _hash_rows(
    start: int, stop: int, coors: Array, multipliers: Int4, shift: int, slots: Array
) -> None:
    for row in range(start, stop):
        sample, z, y, x = load_cell(coors, row)
        mixed = (
            sample * multipliers[0] + z * multipliers[1] + y * multipliers[2] + x * multipliers[3]
        )
        mixed = (mixed ^ mixed >> 32) * multipliers[0]
        store(slots, row, where(x >= 0, int64(np.uint64(mixed) >> np.uint64(shift)), -1))


@kernel
def _assign_group_indices(
    coors: Array, table: Array, unique_coors: Array, group_index: Array
) -> int:
    """Replace each row's hash slot in `group_index` by its group, and return the group count."""
    (row_count, column_count), group_count = coors.shape, 0
    for row in range(row_count):
        prefetch(table, load(group_index, min(row + _PREFETCH_ROWS, row_count - 1)))
        slot = int64(load(group_index, row))
        if slot < 0:
            continue
        # The cell is appended as if it were new, so new and known cells take the same branches.
        cell = load_first_as(WIDTH_4, coors, row * column_count, column_count)
        store(unique_coors, group_count * _CELL_LANES, cell)
        while True:
            group = where(load(table, slot) < 0, group_count, load(table, slot))
            if not pack_mask(load_as(WIDTH_4, unique_coors, group * _CELL_LANES) != cell):
                break
            slot = (slot + 1) & (len(table) - 1)
        store(table, slot, group)
        store(group_index, row, group)
        group_count += group == group_count
    for group in range(group_count):  # Remove the padding lanes.
        store(
            unique_coors, group * column_count, load_as(WIDTH_4, unique_coors, group * _CELL_LANES)
        )
    return group_count


@primitives.pack_groups.register("numba")
def pack_groups(
    run: Run, values: Array, group_index: Array, group_count: int, capacity: int
) -> tuple[Array, Array]:
    packed = run.empty((group_count, capacity, values.shape[1]), values.dtype)
    sizes = run.zeros(group_count, np.int32)
    # Each tile scans all of `group_index`, so there is at most one per thread.
    work_ns = packed.size * NS_PER_ELEMENT + len(values) * _NS_PER_POINT
    tile_size = choose_tile_size(group_count, work_ns / max(group_count, 1))
    tile_size = max(tile_size, ceil_div(group_count, run.thread_count))

    def fill_groups(start: int, stop: int) -> None:
        packed[start:stop] = 0
        _pack_rows(start, stop, values, group_index, sizes, packed)

    run.tiles("pack", group_count, tile_size, fill_groups)
    return packed, sizes


@kernel
def _pack_rows(
    start: int, stop: int, values: Array, group_index: Array, sizes: Array, packed: Array
) -> None:
    _, capacity, channel_count = packed.shape
    for row in range(len(group_index)):
        group = load(group_index, row)
        if start <= group < stop and load(sizes, group) < capacity:
            size = load(sizes, group)
            store(sizes, group, size + 1)
            target = (group * capacity + size) * channel_count
            for lane in range(0, channel_count, len(WIDTH_4)):
                value = load_first_as(
                    WIDTH_4, values, row * channel_count + lane, channel_count - lane
                )
                # The zero lanes may overlap the group's free slots, since a masked store is slow.
                store_first(packed, target + lane, (capacity - size) * channel_count - lane, value)

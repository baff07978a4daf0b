"""NumPy specifications of voxelization."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.grouping.primitives import gather_groups, group_rows, rank_within_groups
from pointserve.operators.grouping.primitives.keys import rank_among_equals
from pointserve.operators.voxels.grid import VoxelGrid


@Primitive
def locate_points(run: Run, points: Array, batch: Array | None, grid: VoxelGrid) -> Array:
    """Return each point's (z, y, x), after its id if `batch` [N or 1] is given, or a row of -1."""
    run.reserve((len(points), 4), np.float64, copies=4)
    with run.one_tile("locate", len(points)):
        cells = np.floor((points[:, :3] - grid.low) / grid.size)
        is_inside = ((cells >= 0) & (cells < grid.cells)).all(axis=1)
        coors = cells[:, ::-1].astype(np.int32, order="C")
        if batch is not None:
            coors = np.column_stack([np.broadcast_to(batch, len(points)), coors])
            is_inside &= batch >= 0
        coors[~is_inside] = -1
    return coors


@Primitive
def group_in_input_order(run: Run, coors: Array) -> tuple[Array, Array]:
    """Like `group_rows` for `locate_points`' result, with groups in order of first appearance."""
    unique_coors, group_index = group_rows(run, coors)
    run.reserve(len(coors), np.int64, copies=4)
    order = np.argsort(np.unique(group_index[group_index >= 0], return_index=True)[1])
    return unique_coors[order], np.append(np.argsort(order), -1).astype(np.int32)[group_index]


@Primitive
def limit_voxels_per_sample(
    run: Run, coors: Array, group_index: Array, max_voxels: int
) -> tuple[Array, Array]:
    """Keep each sample's first `max_voxels` rows of `coors`, and renumber `group_index`."""
    run.reserve(len(group_index), np.int64, copies=6)
    is_kept = rank_among_equals(coors[:, 0]) < max_voxels
    new_index = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1).astype(np.int32)
    return coors.compress(is_kept, axis=0), new_index.take(group_index)


@Primitive
def pack_groups(
    run: Run, values: Array, group_index: Array, group_count: int, capacity: int
) -> tuple[Array, Array]:
    """Return each group's first rows as [group_count,capacity,C], zero-padded, and their counts.

    A row whose group index is `group_count` or more is skipped.
    """
    packed = run.zeros((group_count, capacity, values.shape[1]), values.dtype)
    run.reserve((len(values), values.shape[1] + 6), np.int64)
    with run.one_tile("pack", len(values)):
        slots = rank_among_equals(group_index)
        is_kept = (group_index >= 0) & (group_index < group_count) & (slots < capacity)
        packed[group_index[is_kept], slots[is_kept]] = values[is_kept]
    return packed, np.bincount(group_index[is_kept], minlength=group_count).astype(np.int32)


@Primitive
def unpack_groups(run: Run, packed: Array, group_index: Array) -> Array:
    """Return each row's slot of `packed`, or zeros without one: the adjoint of `pack_groups`."""
    group_count, capacity, channel_count = packed.shape
    run.reserve(len(group_index), np.int32, copies=5)
    group_index = np.where(group_index < group_count, group_index, -1)
    ranks, _ = rank_within_groups(run, group_index, group_count)
    slots = np.where((ranks >= 0) & (ranks < capacity), group_index * capacity + ranks, -1)
    return gather_groups(run, packed.reshape(group_count * capacity, channel_count), slots)

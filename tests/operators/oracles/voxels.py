from collections import Counter

import numpy as np

from tests.operators.oracles.rules import (
    compute_sample_ids,
    get_compute_type,
    get_result_dtype,
    to_index_array,
)


def _generate_cells(points, batch, voxel_size, coors_range):
    """Yield each point's (batch,) z, y, x, or None outside the grid."""
    dtype = get_compute_type(points)
    size, (low, high) = np.array(voxel_size, dtype), np.array(coors_range, dtype).reshape(2, 3)
    grid = np.floor((high - low) / size + dtype(0.5))
    samples = compute_sample_ids(len(points), None, batch).tolist()
    for point, sample in zip(points[:, :3].astype(dtype), samples, strict=True):
        cell = np.floor((point - low) / size)
        if ((cell >= 0) & (cell < grid)).all():
            yield (sample,) * (batch is not None) + tuple(int(c) for c in cell[::-1])
        else:
            yield None


def dynamic_voxelize(points, batch=None, *, voxel_size, coors_range):
    width = 3 if batch is None else 4
    cells = _generate_cells(points, batch, voxel_size, coors_range)
    return {"coors": to_index_array([cell or (-1,) * width for cell in cells], width)}


def _list_members(points, batch, voxel_size, coors_range, max_points, max_voxels):
    """Return the kept rows of each kept cell."""
    members, voxel_counts = {}, Counter()
    for row, cell in enumerate(_generate_cells(points, batch, voxel_size, coors_range)):
        if cell and cell not in members and voxel_counts[cell[:-3]] < max_voxels:
            members[cell] = []
            voxel_counts[cell[:-3]] += 1
        if cell in members and len(members[cell]) < max_points:
            members[cell].append(row)
    return members


def hard_voxelize(points, batch=None, *, voxel_size, coors_range, max_points, max_voxels):
    members = _list_members(points, batch, voxel_size, coors_range, max_points, max_voxels)
    voxels = np.zeros((len(members), max_points, points.shape[1]), get_result_dtype(points))
    for voxel, rows in zip(voxels, members.values(), strict=True):
        voxel[: len(rows)] = points[rows]
    return {
        "voxels": voxels,
        "coors": to_index_array(list(members), 3 if batch is None else 4),
        "num_points": to_index_array([len(rows) for rows in members.values()]),
    }


def hard_voxelize_grad(grad_out, points, batch=None, **attributes):
    grad = np.zeros(points.shape, get_result_dtype(grad_out))
    for voxel, rows in zip(
        grad_out, _list_members(points, batch, **attributes).values(), strict=True
    ):
        grad[rows] = voxel[: len(rows)]
    return {"grad_points": grad}

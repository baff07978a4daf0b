import math

import numpy as np

from tests.operators.oracles.boxes import find_box_points
from tests.operators.oracles.rules import (
    Approximate,
    approximate_sum,
    expand_to_axes,
    get_compute_type,
    reduce_members,
    route_gradients,
)


def _list_cell_members(rois, pts, grid, max_pts_per_voxel):
    """Return the rows that each cell of [R,X,Y,Z] keeps, in flat cell order."""
    dtype = get_compute_type(pts)
    members = {cell: [] for cell in np.ndindex(len(rois), *grid)}
    for box_index, box in enumerate(rois.astype(dtype)):
        rows, offsets = find_box_points(box, pts.astype(dtype))
        # A box of height 0 gives 0 / 0, and has points only in its lowest cells.
        positions = np.nan_to_num(offsets / (box[3:6] / np.array(grid, dtype)))
        for row, position in zip(rows.tolist(), positions.tolist(), strict=True):
            cell = [min(max(math.trunc(p), 0), n - 1) for p, n in zip(position, grid, strict=True)]
            members[box_index, *cell].append(row)
    capacity = None if max_pts_per_voxel is None else max_pts_per_voxel - 1
    return [rows[:capacity] for rows in members.values()]


def roiaware_pool3d(rois, pts, pts_feature, *, out_size, max_pts_per_voxel=None, mode="max"):
    members = _list_cell_members(rois, pts, expand_to_axes(out_size), max_pts_per_voxel)
    shape = (len(rois), *expand_to_axes(out_size), pts_feature.shape[1])
    if mode == "max":
        pooled, argmax = reduce_members(pts_feature, members, "max")
        if pts_feature.dtype.kind in "iu":
            pooled = pooled.astype(pts_feature.dtype)
        return {"pooled": pooled.reshape(shape), "argmax": argmax.reshape(shape)}
    mean, _ = reduce_members(pts_feature, members, "mean")
    return {"pooled": Approximate(mean.exact.reshape(shape), mean.error.reshape(shape), mean.dtype)}


def _flatten_cells(array):
    return array.reshape(math.prod(array.shape[:4]), array.shape[4])


def roiaware_maxpool3d_grad(argmax, grad_out, *, npoints):
    grad_in = approximate_sum(
        lambda grad: route_gradients(grad, _flatten_cells(argmax), npoints),
        _flatten_cells(grad_out),
    )
    return {"grad_in": grad_in}


def roiaware_avgpool3d_grad(rois, pts, grad_out, *, max_pts_per_voxel=None):
    members = _list_cell_members(rois, pts, grad_out.shape[1:4], max_pts_per_voxel)

    def distribute_gradient(grad):
        out = np.zeros((len(pts), grad.shape[1]))
        for values, rows in zip(grad, members, strict=True):
            if rows:
                out[rows] += values / len(rows)
        return out

    return {"grad_in": approximate_sum(distribute_gradient, _flatten_cells(grad_out))}

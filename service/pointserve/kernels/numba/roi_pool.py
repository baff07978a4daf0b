"""The assignment of points to the cells of boxes, in Numba."""

import math

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.attributes import Triple
from pointserve.core.run import Run
from pointserve.kernels.numba.boxes.point_tree import load_frame, locate_points
from pointserve.kernels.numba.boxes.points import label_box_points, prepare_queries
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import load, store
from pointserve.operators.boxes.primitives.frames import BOTTOM, HALF_X, HALF_Y
from pointserve.operators.boxes.primitives.points import BoxSearch
from pointserve.operators.roi_pool import primitives
from pointserve.operators.roi_pool.primitives import compute_cell_sizes


@primitives.find_cell_points.register("numba")
def find_cell_points(
    run: Run, boxes: Array, points: Array, grid_shape: Triple, cell_capacity: int
) -> tuple[Array, Array]:
    queries = prepare_queries(run, BoxSearch.from_host_sample(points, boxes))
    cell_sizes = compute_cell_sizes(run, boxes, grid_shape)
    has_capacity = cell_capacity < len(points)
    cell_counts = run.zeros(len(boxes) * math.prod(grid_shape) * has_capacity, np.int32)

    def assign_cells(start: int, offsets: Array, rows: Array) -> Array:
        cells = run.empty(len(rows), np.int32)
        _compute_cells(start, points, offsets, rows, queries.frames, cell_sizes, grid_shape, cells)
        if has_capacity:
            _drop_excess_points(cells, cell_capacity, cell_counts)
        return cells

    return label_box_points(run, queries, assign_cells)


@kernel
def _compute_cells(
    start: int,
    points: Array,
    offsets: Array,
    rows: Array,
    frames: Array,
    cell_sizes: Array,
    grid_shape: Triple,
    cells: Array,
) -> None:
    count_x, count_y, count_z = grid_shape
    for box in range(start, start + len(offsets) - 1):
        frame = load_frame(frames, box)
        size_x, size_y, size_z = cell_sizes[box, 0], cell_sizes[box, 1], cell_sizes[box, 2]
        for pair in range(offsets[box - start], offsets[box - start + 1]):
            offset = 3 * load(rows, pair)
            x, y, z = load(points, offset), load(points, offset + 1), load(points, offset + 2)
            _, local_x, local_y = locate_points(frame, x, y, z)
            cell = box * count_x + _compute_cell_index(local_x + frame[HALF_X], size_x, count_x)
            cell = cell * count_y + _compute_cell_index(local_y + frame[HALF_Y], size_y, count_y)
            cell = cell * count_z + _compute_cell_index(z - frame[BOTTOM], size_z, count_z)
            store(cells, pair, cell)


@inline
def _compute_cell_index(offset: float, cell_size: float, cell_count: int) -> int:
    position = np.float64(offset / cell_size)
    return int(min(position, cell_count - 1)) if position > 0 else 0


@kernel
def _drop_excess_points(cells: Array, cell_capacity: int, cell_counts: Array) -> None:
    for pair in range(len(cells)):
        count = load(cell_counts, cells[pair])
        if count < cell_capacity:
            store(cell_counts, cells[pair], count + 1)
        else:
            cells[pair] = -1

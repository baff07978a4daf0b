"""The assignment of points to the cells of boxes."""

import math

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.attributes import Triple
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.boxes.primitives.frames import BOTTOM, HALF_X, HALF_Y, locate_points
from pointserve.operators.boxes.primitives.points import BoxSearch, PairList, visit_boxes
from pointserve.operators.grouping.primitives.keys import rank_among_equals


def compute_cell_sizes(run: Run, boxes: Array, grid_shape: Triple) -> Array:
    cell_sizes = run.empty((len(boxes), 3), boxes.dtype)
    return np.divide(boxes[:, 3:6], np.array(grid_shape, boxes.dtype), out=cell_sizes)


@Primitive
def find_cell_points(
    run: Run, boxes: Array, points: Array, grid_shape: Triple, cell_capacity: int
) -> tuple[Array, Array]:
    """Return the flat cell in [R,X,Y,Z] and the row of each point in each box.

    A cell's rows ascend. The cell is -1 for the points after its first `cell_capacity`.
    """
    cell_sizes, pairs = compute_cell_sizes(run, boxes, grid_shape), PairList(run)
    run.reserve(len(points), np.int64, copies=12)

    def assign_cells(box: int, frame: Array, rows: Array) -> None:
        x, y, z = points[rows].T
        _, local_x, local_y = locate_points(frame, x, y, z)
        offsets = [local_x + frame[HALF_X], local_y + frame[HALF_Y], z - frame[BOTTOM]]
        positions = np.nan_to_num(np.column_stack(offsets) / cell_sizes[box]).astype(float)
        coordinates = np.clip(positions, 0, np.subtract(grid_shape, 1)).astype(int)
        cells = np.ravel_multi_index(coordinates.T, grid_shape)
        is_kept = rank_among_equals(cells) < cell_capacity
        pairs.extend(np.where(is_kept, cells + box * math.prod(grid_shape), -1), rows)

    visit_boxes(run, BoxSearch.from_host_sample(points, boxes), assign_cells)
    cells, rows = pairs.to_array()
    return cells, rows

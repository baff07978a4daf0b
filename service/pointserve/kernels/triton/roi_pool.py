"""The Triton kernel that assigns points to the cells of boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.attributes import Triple
from pointserve.core.run import Run
from pointserve.kernels.triton.boxes.points import prepare_search
from pointserve.kernels.triton.launch import allocate, launch, register_kernel, reserve
from pointserve.kernels.triton.neighbors.batches import compute_offsets
from pointserve.kernels.triton.spatial.frames import locate_points
from pointserve.kernels.triton.spatial.matches import find_edges
from pointserve.operators.roi_pool import primitives

_BLOCK_SIZE = 256


@register_kernel(primitives.find_cell_points)
def find_cell_points(
    run: Run, boxes: Tensor, points: Tensor, grid_shape: Triple, cell_capacity: int
) -> tuple[Tensor, Tensor]:
    if not (len(points) and len(boxes)):
        return allocate(run, 0, torch.int32), allocate(run, 0, torch.int32)
    ptr_points, ptr_boxes = (compute_offsets(run, None, len(each), 1) for each in (points, boxes))
    search = prepare_search(run, (points, boxes, ptr_points, ptr_boxes, 0))
    rows, box_index = find_edges(run, search, len(boxes))
    cells = allocate(run, len(rows), torch.int32)
    launch(
        run,
        _assign_cells_kernel,
        len(rows),
        _BLOCK_SIZE,
        points,
        boxes,
        search.frames,
        rows,
        box_index,
        cells,
        len(rows),
        boxes.shape[1],
        *grid_shape,
        block_size=_BLOCK_SIZE,
    )
    if cell_capacity < min(len(points), len(rows)):
        reserve(run, len(rows), torch.int64, copies=4)
        cells, order = cells.sort(stable=True)
        rows = rows[order]
        is_surplus = cells[cell_capacity:] == cells[: len(cells) - cell_capacity]
        cells[cell_capacity:].masked_fill_(is_surplus, -1)
    return cells, rows


@triton.jit
def _compute_cell(offset, size, cell_count):
    """Return trunc(offset / (size / cell_count)), clamped into range. NaN gives 0."""
    if size.dtype == tl.float32:
        position = tl.div_rn(offset, tl.div_rn(size, cell_count.to(tl.float32)))
    else:
        position = offset / (size / cell_count.to(tl.float64))
    position = tl.where(position > 0, position, 0).to(tl.float64)
    return tl.minimum(position, (cell_count - 1).to(tl.float64)).to(tl.int32)


@triton.jit(do_not_specialize=["pair_count", "stride", "size_x", "size_y", "size_z"])
def _assign_cells_kernel(
    points,
    boxes,
    frames,
    rows,
    box_index,
    cells,
    pair_count,
    stride,
    size_x,
    size_y,
    size_z,
    block_size: tl.constexpr,
):
    pairs = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    mask = pairs < pair_count
    box_row = tl.load(box_index + pairs, mask, other=0)
    point = points + tl.load(rows + pairs, mask, other=0).to(tl.int64) * 3
    box = boxes + box_row.to(tl.int64) * stride
    _, offset_x, offset_y = locate_points(frames, box_row, point)
    offset_z = tl.load(point + 2) - tl.load(box + 2)
    cell = box_row * size_x + _compute_cell(offset_x, tl.load(box + 3), size_x)
    cell = cell * size_y + _compute_cell(offset_y, tl.load(box + 4), size_y)
    cell = cell * size_z + _compute_cell(offset_z, tl.load(box + 5), size_z)
    tl.store(cells + pairs, cell, mask)

"""Each point's cell, with correctly rounded arithmetic in the points' dtype."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.tiles import BLOCK_SIZE, divide_exactly, get_block_indices
from pointserve.kernels.triton.launch import allocate, launch, register_kernel
from pointserve.operators.voxels import primitives
from pointserve.operators.voxels.grid import VoxelGrid


@triton.jit
def _decode_float(bits, dtype: tl.constexpr):
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(dtype)


@triton.jit
def _locate_on_axis(row_start, mask, grid_bits, axis: tl.constexpr):
    """Return the cell along `axis`, or -1 outside the grid."""
    coordinate = tl.load(row_start + axis, mask, 0)
    low = _decode_float(grid_bits[axis], coordinate.dtype)
    size = _decode_float(grid_bits[3 + axis], coordinate.dtype)
    cell_count = _decode_float(grid_bits[6 + axis], coordinate.dtype)
    quotient = divide_exactly(coordinate - low, size)
    # Truncation equals floor on this range. `tl.floor` would flush a negative subnormal to zero.
    return tl.where((quotient >= 0) & (quotient < cell_count), quotient, -1).to(tl.int32)


@triton.jit(do_not_specialize=["point_count", "batch_stride"])
def _locate_points_kernel(
    points, batch, coors, point_count, point_size, batch_stride, grid_bits, block_size: tl.constexpr
):
    row = get_block_indices(block_size)
    mask = row < point_count
    x = _locate_on_axis(points + row * point_size, mask, grid_bits, 0)
    y = _locate_on_axis(points + row * point_size, mask, grid_bits, 1)
    z = _locate_on_axis(points + row * point_size, mask, grid_bits, 2)
    is_inside = (x | y | z) >= 0
    if batch is None:
        target = coors + row * 3
    else:
        sample = tl.load(batch + row * batch_stride, mask, -1)
        is_inside &= sample >= 0
        tl.store(coors + row * 4, tl.where(is_inside, sample, -1), mask)
        target = coors + row * 4 + 1
    tl.store(target, tl.where(is_inside, z, -1), mask)
    tl.store(target + 1, tl.where(is_inside, y, -1), mask)
    tl.store(target + 2, tl.where(is_inside, x, -1), mask)


@register_kernel(primitives.locate_points)
def locate_points(run: Run, points: Tensor, batch: Tensor | None, grid: VoxelGrid) -> Tensor:
    point_count, point_size = points.shape
    coors = allocate(run, (point_count, 3 if batch is None else 4), torch.int32)
    batch_stride = int(batch is not None and batch.numel() > 1)
    # Triton would round a float argument to float32, so the kernel takes the bits of each float64.
    grid_bits = struct.unpack("9q", struct.pack("9d", *grid.low, *grid.size, *grid.cells))
    arguments = (points, batch, coors, point_count, point_size, batch_stride, grid_bits, BLOCK_SIZE)
    launch(run, _locate_points_kernel, point_count, BLOCK_SIZE, *arguments)
    return coors

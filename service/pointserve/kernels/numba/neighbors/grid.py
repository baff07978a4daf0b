"""A spatial hash grid, whose memory follows the number of points and not their extent.

Cells are slightly wider than the search ball, so a ball intersects at most two on each axis. A hash
collision only adds candidates, and the rows within a bucket ascend.
"""

from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.grouping.members import list_members
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    int64,
    load,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.distance import (
    is_finite_row,
    load_point,
    store_bounds,
    store_point,
)

# A larger difference squares to infinity in float64.
MAX_RADIUS = 1e155
# The ball's diameter, plus a margin for rounding errors.
CELL_WIDTH_PER_RADIUS = 2 * (1 + 2**-10)
# Up to this cell index, rounding errors stay below that margin. Beyond it, a cell is a run of
# 2^_CELL_MANTISSA_BITS consecutive float64 values, so large coordinates still get distinct cells.
_MAX_UNIFORM_CELL = 2**38
_MAX_UNIFORM_CELL_BITS = int(np.float64(_MAX_UNIFORM_CELL).view(np.int64))
_CELL_MANTISSA_BITS = 15
# A block is the buckets of 2 x 2 x 2 cells. Scans have dense cells, so few blocks suffice.
BUCKETS_PER_BLOCK, _POINTS_PER_BLOCK = 8, 32
# Rows sampled to choose the grid's axes: enough to tell 10 occupied cells from 100.
_AXIS_SAMPLE_SIZE = 256
# From this many points on, testing their bounding box is cheaper than scanning them.
CHUNK_SIZE = 64


class CellHash(NamedTuple):
    """The mapping from points to buckets: three columns, their scale, and the hash's shift."""

    axes: tuple[int, int, int]
    cells_per_unit: float
    shift: int


class Grid(NamedTuple):
    """Bucket b is the slice `starts[b] : starts[b + 1]` of `ids` and of each row of `planes`.

    A bucket of n >= CHUNK_SIZE points has n // CHUNK_SIZE chunks, of which the last also has the
    remainder. Their bounding boxes are in the first half of the columns of `bounds`, from
    `starts[b] // CHUNK_SIZE` on. That column of the second half has the bucket's bounding box.
    """

    starts: Array
    ids: Array
    planes: Array
    bounds: Array


def choose_cell_hash(run: Run, x: Array, r: float) -> CellHash:
    """Return a hash for the radius `r`, over the three columns that occupy the most cells."""
    cells_per_unit, (a, b, c) = 1 / (r * CELL_WIDTH_PER_RADIUS), range(3)
    if x.shape[1] > 3:
        sample = x[:: len(x) // _AXIS_SAMPLE_SIZE + 1]
        run.check_allocation(sample.shape, np.float64, copies=3)
        cells = np.sort(np.floor(sample * np.float64(cells_per_unit)), axis=0)
        cell_counts = np.count_nonzero(cells[1:] > cells[:-1], axis=0)
        a, b, c = np.argsort(-cell_counts, kind="stable")[:3].tolist()
    block_bits = max((len(x) // _POINTS_PER_BLOCK).bit_length(), 1)
    return CellHash((a, b, c), cells_per_unit, 64 - block_bits)


def build_grid(run: Run, x: Array, ptr: Array, cell_hash: CellHash) -> Grid:
    """Return the grid of the finite rows of `x`."""
    point_count, dims = x.shape
    buckets = run.empty(point_count, np.int32)
    run.distribute_tasks("hash", point_count, dims + 1, _hash_points, x, ptr, *cell_hash, buckets)
    starts, ids = list_members(run, buckets, BUCKETS_PER_BLOCK << (64 - cell_hash.shift))
    planes = run.empty((dims, point_count + LANES), x.dtype)
    run.distribute_tasks("arrange", planes.shape[1], dims / 2, _gather_planes, x, ids, planes)
    bounds = run.empty((2 * dims, 2 * (point_count // CHUNK_SIZE + LANES)), x.dtype)
    run.distribute_tasks("bound", len(starts) - 1, 2, _compute_bounds, starts, planes, bounds)
    return Grid(starts, ids, planes, bounds)


@inline
def compute_cell(value: float, cells_per_unit: float) -> int:
    """Return the cell index of a coordinate. It is monotonic in `value`."""
    scaled = np.float64(value) * cells_per_unit
    if abs(scaled) < _MAX_UNIFORM_CELL:
        return int(np.floor(scaled))
    excess_bits = int64(np.float64(abs(scaled)).view(np.int64)) - _MAX_UNIFORM_CELL_BITS
    cell: int = _MAX_UNIFORM_CELL + (excess_bits >> _CELL_MANTISSA_BITS)
    return cell if scaled > 0 else -1 - cell


@inline
def find_cells(value: float, radius: float, cells_per_unit: float) -> tuple[int, int]:
    """Return the cell of `value`, and the other cell within `radius` or else the same again."""
    cell = compute_cell(value, cells_per_unit)
    low = compute_cell(np.float64(value) - radius, cells_per_unit)
    return cell, low + compute_cell(np.float64(value) + radius, cells_per_unit) - cell


@inline
def compute_bucket(sample: int, a: int, b: int, c: int, shift: int) -> int:
    """Hash a cell. The low bits are its parity, so the cells of one ball never share a bucket."""
    mixed = (
        (a >> 1) * 0x2545F4914F6CDD1D
        + (b >> 1) * 0x5851F42D4C957F2D
        + (c >> 1) * 0x61C8864680B583EB
        + sample * 0x369DEA0F31A53F85
    )
    block = int64(np.uint64(mixed) >> np.uint64(shift))
    return block << 3 | (a & 1) << 2 | (b & 1) << 1 | c & 1


@inline
def find_sample(ptr: Array, row: int) -> int:
    """Return the sample that contains `row`, by binary search in its offsets."""
    low, high = 0, len(ptr) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if load(ptr, middle) <= row else (low, middle)
    return low


@kernel
def _hash_points(
    start: int,
    stop: int,
    x: Array,
    ptr: Array,
    axes: tuple[int, int, int],
    cells_per_unit: float,
    shift: int,
    buckets: Array,
) -> None:
    sample = find_sample(ptr, start)
    for row in range(start, stop):
        while load(ptr, sample + 1) <= row:
            sample += 1
        offset = row * x.shape[1]
        a = compute_cell(load(x, offset + axes[0]), cells_per_unit)
        b = compute_cell(load(x, offset + axes[1]), cells_per_unit)
        c = compute_cell(load(x, offset + axes[2]), cells_per_unit)
        bucket = compute_bucket(sample, a, b, c, shift)
        store(buckets, row, where(is_finite_row(x, row), bucket, -1))


@kernel
def _gather_planes(start: int, stop: int, x: Array, ids: Array, planes: Array) -> None:
    for index in range(start, stop):
        store_point(load_point(x, int64(load(ids, index))), planes, index)


@kernel
def _compute_bounds(start: int, stop: int, starts: Array, planes: Array, bounds: Array) -> None:
    for bucket in range(start, stop):
        begin, end = int64(load(starts, bucket)), int64(load(starts, bucket + 1))
        column = begin // CHUNK_SIZE
        if end - begin >= CHUNK_SIZE:
            store_bounds(planes, begin, end, bounds, (bounds.shape[1] >> 1) + column)
        while end - begin >= CHUNK_SIZE:
            chunk_end = where(end - begin < 2 * CHUNK_SIZE, end, begin + CHUNK_SIZE)
            store_bounds(planes, begin, chunk_end, bounds, column)
            begin, column = chunk_end, column + 1

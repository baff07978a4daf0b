"""The regular grid that `voxel_size` and `coors_range` define."""

from collections.abc import Sequence
from typing import NamedTuple

from pointserve.core.arrays import INT32_MAX
from pointserve.core.dtypes import Dtype
from pointserve.core.errors import InputError


class VoxelGrid(NamedTuple):
    """The origin, cell size and cell count along x, y and z, as scalars of the points' dtype."""

    low: tuple[float, ...]
    size: tuple[float, ...]
    cells: tuple[float, ...]


def create_grid(
    dtype: Dtype, voxel_size: Sequence[float], coors_range: Sequence[float]
) -> VoxelGrid:
    """Return the grid, computed in `dtype`. Raises InputError for an invalid cell count."""
    low, high, size = (
        tuple(map(dtype.type, values)) for values in (coors_range[:3], coors_range[3:], voxel_size)
    )
    cells = tuple(((high[axis] - low[axis]) / size[axis] + 0.5) // 1 for axis in range(3))
    if not all(1 <= count <= INT32_MAX + 1 for count in cells):
        raise InputError(
            f"coors_range {list(coors_range)} and voxel_size {list(voxel_size)} give a grid of "
            f"{list(map(float, cells))} in {dtype}; expected 1 to 2^31 cells per axis, from "
            "a range of (xmin, ymin, zmin, xmax, ymax, zmax)",
            field="coors_range",
            code="bad_attribute",
        )
    return VoxelGrid(low, size, cells)

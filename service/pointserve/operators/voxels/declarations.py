"""Voxelization"""

from typing import Annotated, Any

from msgspec import Meta

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.attributes import Cap, Size
from pointserve.core.backward import BackwardContext, Gradients
from pointserve.core.comparison import Comparison
from pointserve.core.constraints import require_range
from pointserve.core.errors import LimitError
from pointserve.core.operator import OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.shapes import check_shape
from pointserve.core.tensors import Coords, Features, Index
from pointserve.operators.glue.primitives import copy_array
from pointserve.operators.voxels.grid import VoxelGrid, create_grid
from pointserve.operators.voxels.primitives import (
    group_in_input_order,
    limit_voxels_per_sample,
    locate_points,
    pack_groups,
    unpack_groups,
)

VoxelSize = Annotated[tuple[Annotated[float, Meta(gt=0)], ...], Meta(min_length=3, max_length=3)]
Extent = Annotated[tuple[float, ...], Meta(min_length=6, max_length=6)]


def _check_batch(run: Run, batch: Array | None, point_count: int) -> Array | None:
    """Return the batch ids as [N], or as [1] for all points."""
    if batch is None:
        return None
    if batch.shape not in ((), (1,)):
        check_shape("batch", batch, (point_count,), "one id per point, or a single id for all")
    require_range(
        run, "batch", batch, -1, INT32_MAX, "a batch id of 0 or more, or -1 to skip the point"
    )
    return batch.reshape(-1)


class DynamicVoxels(Result):
    coors: Annotated[Index, "N 3|4"]


@declare_operator(comparison=Comparison("voxels.compare_dynamic_voxelize"))
def dynamic_voxelize(
    run: Run,
    points: Annotated[Coords, "N 3+"],
    batch: Annotated[Index, "..."] | None = None,
    *,
    voxel_size: VoxelSize,
    coors_range: Extent,
) -> Plan[DynamicVoxels]:
    """Find each point's voxel, as (z, y, x), or as (batch, z, y, x) if `batch` is given.

    `voxel_size` is (x, y, z) and `coors_range` is (xmin, ymin, zmin, xmax, ymax, zmax). The grid
    has floor((max - min) / size + 0.5) cells per axis, and a point's cell is
    floor((p - min) / size), all in the points' type. A point outside the grid gets a row of -1.
    `batch` is one id per point, in any order, or a single id for all.
    """
    grid = create_grid(points.dtype, voxel_size, coors_range)
    batch_ids = _check_batch(run, batch, len(points))
    return lambda: DynamicVoxels(locate_points(run, points, batch_ids, grid))


@dynamic_voxelize.register_shapes
def _infer_dynamic_voxelize_shapes(points: Array, batch: Array | None, **_: Any) -> OutputShapes:
    return {"coors": (points.shape[0], 3 if batch is None else 4)}


class HardVoxels(Result):
    voxels: Annotated[Coords, "V max_points F"]
    coors: Annotated[Index, "V 3|4"]
    num_points: Annotated[Index, "V"]


@declare_operator(
    comparison=Comparison("voxels.compare_hard_voxelize", "coors", ("voxels", "num_points"))
)
def hard_voxelize(
    run: Run,
    points: Annotated[Coords, "N 3+"],
    batch: Annotated[Index, "..."] | None = None,
    *,
    voxel_size: VoxelSize,
    coors_range: Extent,
    max_points: Size,
    max_voxels: Cap,
) -> Plan[HardVoxels]:
    """Collect the first `max_points` points of each voxel, padded with zeros.

    Cells and `coors` are those of `dynamic_voxelize`. Voxels are in order of first appearance, and
    their points in input order. Once a sample has `max_voxels` voxels, its points in any other
    voxel are dropped.
    """
    grid = create_grid(points.dtype, voxel_size, coors_range)
    batch_ids = _check_batch(run, batch, len(points))

    def compute_outputs() -> HardVoxels:
        coors, group_index = _assign_voxels(run, points, batch_ids, grid, max_voxels)
        voxels, sizes = pack_groups(run, points, group_index, len(coors), max_points)
        return HardVoxels(voxels, copy_array(run, coors, coors.dtype), sizes)

    return compute_outputs


def _assign_voxels(
    run: Run, points: Array, batch_ids: Array | None, grid: VoxelGrid, max_voxels: int
) -> tuple[Array, Array]:
    """Return the kept voxels, and each point's voxel index, which is out of range if dropped."""
    coors, group_index = group_in_input_order(run, locate_points(run, points, batch_ids, grid))
    if len(coors) > max_voxels and batch_ids is not None and len(batch_ids) > 1:
        return limit_voxels_per_sample(run, coors, group_index, max_voxels)
    return coors[:max_voxels], group_index


@hard_voxelize.register_shapes
def _infer_hard_voxelize_shapes(
    points: Array, batch: Array | None, max_points: int, **_: Any
) -> OutputShapes:
    return {"voxels": ("V", max_points, points.shape[1]), "coors": ("V", 3 if batch is None else 4)}


@hard_voxelize.register_backward(
    output="voxels", inputs=("points",), saved_inputs=("points", "batch")
)
def _differentiate_hard_voxelize(context: BackwardContext) -> Gradients:
    arguments = {"grad_out": context.grad_output, **context.saved, **context.attrs}
    return {"points": context.call(hard_voxelize_grad, **arguments).grad_points}


class HardVoxelsGrad(Result):
    grad_points: Annotated[Features, "N F"]


@declare_operator()
def hard_voxelize_grad(
    run: Run,
    grad_out: Annotated[Features, "V P F"],
    points: Annotated[Coords, "N 3+"],
    batch: Annotated[Index, "..."] | None = None,
    *,
    voxel_size: VoxelSize,
    coors_range: Extent,
    max_points: Size,
    max_voxels: Cap,
) -> Plan[HardVoxelsGrad]:
    """Compute the gradient of the `voxels` of `hard_voxelize` with respect to `points`.

    Each point gets the gradient of its slot in `voxels`, and a dropped point gets 0.
    """
    grid = create_grid(points.dtype, voxel_size, coors_range)
    batch_ids = _check_batch(run, batch, len(points))
    if (slot_count := len(grad_out) * max_points) > INT32_MAX:
        raise LimitError(f"grad_out would have {slot_count:,} slots; the limit is {INT32_MAX:,}")

    def compute_outputs() -> HardVoxelsGrad:
        coors, group_index = _assign_voxels(run, points, batch_ids, grid, max_voxels)
        shape = (len(coors), max_points, points.shape[1])
        check_shape("grad_out", grad_out, shape, "like the voxels of hard_voxelize")
        return HardVoxelsGrad(unpack_groups(run, grad_out, group_index))

    return compute_outputs

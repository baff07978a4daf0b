"""RoI-aware pooling"""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.attributes import Positive3, Size, Triple, expand_to_axes
from pointserve.core.backward import BackwardContext, Gradients
from pointserve.core.comparison import Comparison
from pointserve.core.constraints import require_index
from pointserve.core.errors import InputError, LimitError
from pointserve.core.operator import OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.tensors import Boxes, Coords, Features, Index
from pointserve.operators.boxes.primitives.constraints import require_valid_boxes
from pointserve.operators.glue.primitives import copy_array
from pointserve.operators.grouping.primitives import (
    add_at_argmax,
    compute_group_sizes,
    gather_groups,
    reduce_groups,
)
from pointserve.operators.roi_pool.primitives import find_cell_points

# As in mmcv, one slot of a cell stores its count, so a single slot could keep no point.
SlotCount = Annotated[int, Meta(ge=2)]


class _CellGrid:
    """The checked division of boxes into cells."""

    def __init__(self, run: Run, rois: Array, shape: Triple, slot_count: int | None) -> None:
        require_valid_boxes(run, "rois", rois)
        self.rois, self.shape, self.slot_count = rois, shape, slot_count
        self.cell_count = len(rois) * math.prod(shape)
        if self.cell_count > INT32_MAX:
            detail = f"the boxes have {self.cell_count:,} cells; the limit is {INT32_MAX:,}"
            raise LimitError(detail)

    def assign_points(self, run: Run, points: Array) -> tuple[Array, Array]:
        """Return the pairs of a flat cell and a row of `points`, as `find_cell_points` does."""
        capacity = len(points) if self.slot_count is None else min(self.slot_count - 1, len(points))
        return find_cell_points(run, self.rois, points, self.shape, capacity)


class RoiawarePool(Result):
    pooled: Annotated[Features, "R X Y Z C"]
    argmax: Annotated[Index, "R X Y Z C"] | None


@declare_operator(reduction="mode", comparison=Comparison("boxes.compare_roiaware_pool3d"))
def roiaware_pool3d(
    run: Run,
    rois: Annotated[Boxes, "R 7+"],
    pts: Annotated[Coords, "N 3"],
    pts_feature: Annotated[Features, "N C"],
    *,
    out_size: Positive3,
    max_pts_per_voxel: SlotCount | None = None,
    mode: Literal["max", "avg"] = "max",
) -> Plan[RoiawarePool]:
    """Divide each box into a grid of cells, and pool the features of the points in each.

    A point inside a box goes to cell trunc((lx + dx/2) / (dx/X)), likewise in y, and
    trunc((pz - z) / (dz/Z)), each clamped into range. A cell keeps all its points or, as in mmcv,
    its first `max_pts_per_voxel - 1`. An empty cell gives 0. `argmax`, for "max" only, is the
    row of the maximum, or -1. In mode "max", integer features keep their dtype.
    """
    grid = _CellGrid(run, rois, expand_to_axes(out_size), max_pts_per_voxel)
    shape = (len(rois), *grid.shape, pts_feature.shape[1])

    def compute_outputs() -> RoiawarePool:
        run.check_allocation(shape, pts_feature.dtype)
        cells, rows = grid.assign_points(run, pts)
        is_max = mode == "max"
        pooled, _, argmax = reduce_groups(
            run,
            pts_feature,
            cells,
            grid.cell_count,
            "max" if is_max else "mean",
            row_index=rows,
            with_argmax=is_max,
        )
        return RoiawarePool(
            pooled.reshape(shape), None if argmax is None else argmax.reshape(shape)
        )

    return compute_outputs


class RoiawarePoolGrad(Result):
    grad_in: Annotated[Features, "N C"]


@declare_operator()
def roiaware_maxpool3d_grad(
    run: Run,
    argmax: Annotated[Index, "R X Y Z C"],
    grad_out: Annotated[Features, "R X Y Z C"],
    *,
    npoints: Size,
) -> Plan[RoiawarePoolGrad]:
    """Compute the gradient of `roiaware_pool3d` in mode "max" with respect to `pts_feature`.

    Starting from 0, grad_in[argmax[v, c], c] += grad_out[v, c] over all cells v. An argmax of -1
    is skipped.
    """
    require_index(run, "argmax", argmax, npoints)
    shape = (1, math.prod(argmax.shape[:4]), argmax.shape[4])
    return lambda: RoiawarePoolGrad(
        add_at_argmax(run, grad_out.reshape(shape), argmax.reshape(shape), npoints)[0]
    )


@declare_operator(comparison=Comparison("boxes.compare_roiaware_avgpool3d_grad"))
def roiaware_avgpool3d_grad(
    run: Run,
    rois: Annotated[Boxes, "R 7+"],
    pts: Annotated[Coords, "N 3"],
    grad_out: Annotated[Features, "R X Y Z C"],
    *,
    max_pts_per_voxel: SlotCount | None = None,
) -> Plan[RoiawarePoolGrad]:
    """Compute the gradient of `roiaware_pool3d` in mode "avg" with respect to `pts_feature`.

    Each point that a cell keeps receives the cell's gradient divided by its point count.
    """
    _, x, y, z, channel_count = grad_out.shape
    if not x * y * z:
        detail = f"grad_out has shape {list(grad_out.shape)}; expected at least one cell per axis"
        raise InputError(detail, field="grad_out", code="bad_shape")
    grid = _CellGrid(run, rois, (x, y, z), max_pts_per_voxel)

    def compute_outputs() -> RoiawarePoolGrad:
        cells, rows = grid.assign_points(run, pts)
        sizes = copy_array(run, compute_group_sizes(run, cells, grid.cell_count), grad_out.dtype)
        point_gradients = gather_groups(
            run, grad_out.reshape(grid.cell_count, channel_count), cells, sizes
        )
        return RoiawarePoolGrad(reduce_groups(run, point_gradients, rows, len(pts), "sum").values)

    return compute_outputs


@roiaware_pool3d.register_shapes
def _infer_pooled_shapes(
    rois: Array, pts_feature: Array, out_size: Positive3, mode: str, **_: Any
) -> OutputShapes:
    shape = (rois.shape[0], *expand_to_axes(out_size), pts_feature.shape[1])
    return {"pooled": shape, "argmax": shape if mode == "max" else None}


@roiaware_maxpool3d_grad.register_shapes
def _infer_max_gradient_shapes(grad_out: Array, npoints: int, **_: Any) -> OutputShapes:
    return {"grad_in": (npoints, grad_out.shape[4])}


@roiaware_pool3d.register_backward(
    output="pooled", inputs=("pts_feature",), saved_outputs=("argmax",), when={"mode": "max"}
)
def _compute_max_gradient(context: BackwardContext) -> Gradients:
    result = context.call(
        roiaware_maxpool3d_grad,
        **context.saved,
        grad_out=context.grad_output,
        npoints=context.input_shapes["pts_feature"][0],
    )
    return {"pts_feature": result.grad_in}


@roiaware_pool3d.register_backward(
    output="pooled", inputs=("pts_feature",), saved_inputs=("rois", "pts"), when={"mode": "avg"}
)
def _compute_average_gradient(context: BackwardContext) -> Gradients:
    result = context.call(
        roiaware_avgpool3d_grad,
        **context.saved,
        grad_out=context.grad_output,
        max_pts_per_voxel=context.attrs["max_pts_per_voxel"],
    )
    return {"pts_feature": result.grad_in}

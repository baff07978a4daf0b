"""Boxes"""

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta

from pointserve.core.arrays import Array
from pointserve.core.attributes import Distance, Positive
from pointserve.core.backward import BackwardContext, Gradients
from pointserve.core.comparison import Comparison
from pointserve.core.constraints import require_finite
from pointserve.core.operator import Operator, OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.shapes import check_shape
from pointserve.core.tensors import Boxes, Coords, Features, Index
from pointserve.operators.boxes.primitives.constraints import (
    require_finite_centers,
    require_valid_boxes,
)
from pointserve.operators.boxes.primitives.nms import suppress_by_distance, suppress_by_iou
from pointserve.operators.boxes.primitives.overlap import compute_iou_gradients, compute_overlaps
from pointserve.operators.boxes.primitives.points import (
    BoxSearch,
    find_containing_box,
    find_point_box_edges,
    sample_box_points,
)
from pointserve.operators.neighbors.batches import Batching, pair_batches

OverlapMode = Literal["iou", "iof", "overlap"]


def _check_search(
    run: Run,
    points: Array,
    boxes: Array,
    ptr_points: Array | None,
    ptr_boxes: Array | None,
    batch_points: Array | None,
    batch_boxes: Array | None,
    margin: float,
) -> BoxSearch:
    require_valid_boxes(run, "boxes", boxes)
    offsets = pair_batches(
        run,
        Batching(run, len(points), ptr_points, batch_points, "_points"),
        Batching(run, len(boxes), ptr_boxes, batch_boxes, "_boxes"),
    )
    return BoxSearch(points, boxes, *offsets, margin)


class PointsInBoxes(Result):
    box_index: Annotated[Index, "N"]


@declare_operator(comparison=Comparison("boxes.compare_points_in_boxes"))
def points_in_boxes(
    run: Run,
    points: Annotated[Coords, "N 3+"],
    boxes: Annotated[Boxes, "B 7+"],
    ptr_points: Annotated[Index, "1+"] | None = None,
    ptr_boxes: Annotated[Index, "1+"] | None = None,
    batch_points: Annotated[Index, "N"] | None = None,
    batch_boxes: Annotated[Index, "B"] | None = None,
    *,
    margin: Distance = 0,
) -> Plan[PointsInBoxes]:
    """Find, for each point, the lowest box that contains it, or -1.

    With batches, given as in `radius`, a point is tested only against the boxes of its sample, and
    `box_index` is still a row of `boxes`. `margin` is added to dx/2 and dy/2.
    """
    batches = ptr_points, ptr_boxes, batch_points, batch_boxes
    search = _check_search(run, points, boxes, *batches, margin)
    return lambda: PointsInBoxes(find_containing_box(run, search))


class PointsInBoxesAll(Result):
    edges: Annotated[Index, "2 E"]


@declare_operator(comparison=Comparison("boxes.compare_points_in_boxes_all", "edges", key_axis=1))
def points_in_boxes_all(
    run: Run,
    points: Annotated[Coords, "N 3+"],
    boxes: Annotated[Boxes, "B 7+"],
    ptr_points: Annotated[Index, "1+"] | None = None,
    ptr_boxes: Annotated[Index, "1+"] | None = None,
    batch_points: Annotated[Index, "N"] | None = None,
    batch_boxes: Annotated[Index, "B"] | None = None,
    *,
    margin: Distance = 0,
) -> Plan[PointsInBoxesAll]:
    """Find, for each point, every box that contains it.

    Row 0 of `edges` is the point and row 1 the box, sorted by point and then by box. Batches and
    `margin` are as in `points_in_boxes`.
    """
    batches = ptr_points, ptr_boxes, batch_points, batch_boxes
    search = _check_search(run, points, boxes, *batches, margin)
    return lambda: PointsInBoxesAll(find_point_box_edges(run, search))


class RoipointPool(Result):
    indices: Annotated[Index, "R k"]
    count: Annotated[Index, "R"]


@declare_operator(comparison=Comparison("boxes.compare_roipoint_pool3d"))
def roipoint_pool3d(
    run: Run,
    points: Annotated[Coords, "N 3+"],
    boxes: Annotated[Boxes, "R 7+"],
    ptr_points: Annotated[Index, "1+"] | None = None,
    ptr_boxes: Annotated[Index, "1+"] | None = None,
    batch_points: Annotated[Index, "N"] | None = None,
    batch_boxes: Annotated[Index, "R"] | None = None,
    *,
    num_sampled_points: Positive,
    margin: Distance = 0,
) -> Plan[RoipointPool]:
    """List, for each box, the lowest k = `num_sampled_points` rows of the points inside it.

    `count` is the number of distinct rows listed, at most k. Slot j >= count repeats slot
    j % count, and an empty box has -1 in every slot. `gather` turns `indices` into features.
    Batches and `margin` are as in `points_in_boxes`.
    """
    batches = ptr_points, ptr_boxes, batch_points, batch_boxes
    search = _check_search(run, points, boxes, *batches, margin)
    return lambda: RoipointPool(*sample_box_points(run, search, num_sampled_points))


@roipoint_pool3d.register_shapes
def _infer_sampled_shapes(boxes: Array, num_sampled_points: int, **_: Any) -> OutputShapes:
    return {"indices": (boxes.shape[0], num_sampled_points)}


class BoxesIou(Result):
    iou: Annotated[Coords, "..."]


def _plan_overlaps(
    run: Run, a: Array, b: Array, mode: OverlapMode, aligned: bool, is_3d: bool
) -> Plan[BoxesIou]:
    if aligned:
        check_shape("b", b, (len(a), b.shape[1]), "since aligned pairs its rows with those of a")
    require_valid_boxes(run, "a", a)
    require_valid_boxes(run, "b", b)
    return lambda: BoxesIou(compute_overlaps(run, a, b, mode, is_3d, aligned))


@declare_operator(comparison=Comparison("boxes.compare_boxes_iou"))
def boxes_iou_bev(
    run: Run,
    a: Annotated[Coords, "A 7+"],
    b: Annotated[Coords, "B 7+"],
    *,
    mode: OverlapMode = "iou",
    aligned: bool = False,
) -> Plan[BoxesIou]:
    """Compute the intersection over union of each pair of boxes in bird's-eye view.

    `iou` is [A,B]. With `aligned` it is [A], and pairs row i of `a` with row i of `b`. With I the
    intersection area, `mode` "iou" divides I by the union, "iof" divides it by the area of `a`, and
    "overlap" returns I. The rectangles are clipped exactly, in float64, and the result is rounded
    to the dtype of the boxes. A shared edge or a zero area gives 0, and equal boxes an IoU of 1.
    """
    return _plan_overlaps(run, a, b, mode, aligned, is_3d=False)


@declare_operator(comparison=Comparison("boxes.compare_boxes_iou"))
def boxes_iou3d(
    run: Run,
    a: Annotated[Coords, "A 7+"],
    b: Annotated[Coords, "B 7+"],
    *,
    mode: OverlapMode = "iou",
    aligned: bool = False,
) -> Plan[BoxesIou]:
    """Compute the intersection over union of the volumes of each pair of boxes.

    The intersection is that of `boxes_iou_bev` times the overlap of the ranges from z to z + dz.
    `mode`, `aligned` and the shape of `iou` are as in `boxes_iou_bev`.
    """
    return _plan_overlaps(run, a, b, mode, aligned, is_3d=True)


@boxes_iou_bev.register_shapes
@boxes_iou3d.register_shapes
def _infer_overlap_shapes(a: Array, b: Array, aligned: bool, **_: Any) -> OutputShapes:
    return {"iou": (a.shape[0],) if aligned else (a.shape[0], b.shape[0])}


class BoxesIouGrad(Result):
    grad_a: Annotated[Coords, "N 7+"]
    grad_b: Annotated[Coords, "N 7+"]


def _plan_iou_gradients(
    run: Run, grad_out: Array, a: Array, b: Array, is_3d: bool
) -> Plan[BoxesIouGrad]:
    require_valid_boxes(run, "a", a)
    require_valid_boxes(run, "b", b)
    return lambda: BoxesIouGrad(*compute_iou_gradients(run, grad_out, a, b, is_3d))


@declare_operator(comparison=Comparison("boxes.compare_boxes_iou_grad"))
def boxes_iou_bev_grad(
    run: Run,
    grad_out: Annotated[Coords, "N"],
    a: Annotated[Coords, "N 7+"],
    b: Annotated[Coords, "N 7+"],
) -> Plan[BoxesIouGrad]:
    """Compute the gradients of `boxes_iou_bev` with `aligned` and mode "iou".

    They have the shapes of `a` and `b`, with 0 for z, dz and any further columns. A side that
    coincides with a side of the other box counts half, so equal boxes get 0. So do boxes without
    an intersection.
    """
    return _plan_iou_gradients(run, grad_out, a, b, is_3d=False)


@declare_operator(comparison=Comparison("boxes.compare_boxes_iou_grad"))
def boxes_iou3d_grad(
    run: Run,
    grad_out: Annotated[Coords, "N"],
    a: Annotated[Coords, "N 7+"],
    b: Annotated[Coords, "N 7+"],
) -> Plan[BoxesIouGrad]:
    """Compute the gradients of `boxes_iou3d` with `aligned` and mode "iou".

    As in `boxes_iou_bev_grad`, a face that coincides with a face of the other box counts half.
    """
    return _plan_iou_gradients(run, grad_out, a, b, is_3d=True)


@boxes_iou_bev_grad.register_shapes
@boxes_iou3d_grad.register_shapes
def _infer_gradient_shapes(a: Array, b: Array, **_: Any) -> OutputShapes:
    return {"grad_a": a.shape, "grad_b": b.shape}


def _compute_box_gradients(gradient_operator: Operator, context: BackwardContext) -> Gradients:
    result = context.call(gradient_operator, grad_out=context.grad_output, **context.saved)
    return {"a": result.grad_a, "b": result.grad_b}


for _forward, _backward in (boxes_iou_bev, boxes_iou_bev_grad), (boxes_iou3d, boxes_iou3d_grad):
    _forward.register_backward(
        output="iou",
        inputs=("a", "b"),
        saved_inputs=("a", "b"),
        when={"mode": "iou", "aligned": True},
    )(partial(_compute_box_gradients, _backward))


class Nms(Result):
    keep: Annotated[Index, "K"]


@declare_operator(comparison=Comparison("boxes.compare_nms3d", "keep"))
def nms3d(
    run: Run,
    boxes: Annotated[Coords, "N 7+"],
    scores: Annotated[Features, "N"],
    *,
    iou_threshold: Annotated[float, Meta(ge=0)],
    rotated: bool = True,
) -> Plan[Nms]:
    """Keep boxes greedily by descending score, and list their rows in that order.

    A box is suppressed if its `boxes_iou_bev` with a kept box, in float64, is above
    `iou_threshold`. If `rotated` is false, every yaw is taken as 0.
    """
    require_valid_boxes(run, "boxes", boxes)
    require_finite(run, "scores", scores)
    return lambda: Nms(suppress_by_iou(run, boxes, scores, iou_threshold, rotated))


@declare_operator(comparison=Comparison("boxes.compare_circle_nms", "keep"))
def circle_nms(
    run: Run,
    boxes: Annotated[Coords, "N 2+"],
    scores: Annotated[Features, "N"],
    *,
    dist2_threshold: Distance,
) -> Plan[Nms]:
    """Keep boxes greedily by descending score, suppressing those near a kept box's center.

    A box is suppressed if its squared distance in x and y from a kept box is at most
    `dist2_threshold`, both in the dtype of `boxes`. Only the first two columns are read.
    """
    require_finite_centers(run, "boxes", boxes)
    require_finite(run, "scores", scores)
    return lambda: Nms(suppress_by_distance(run, boxes, scores, dist2_threshold))

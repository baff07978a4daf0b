"""Rules for boxes and RoI pooling.

A point within rounding error of a face or a cell boundary is borderline, as is an IoU or a
distance within rounding error of the threshold.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.testing.case import Case, Finding
from pointserve.testing.cell_boundaries import CellRanges
from pointserve.testing.rows import (
    Indices,
    clamp_indices,
    compare_rows,
    compare_sets,
    format_values,
    get_unmatched_rows,
    match_rows,
)
from pointserve.testing.rules.neighbors import get_batch

# The rows of one block of a pairwise table.
_BLOCK_ROWS = 1024
# A perturbation of this many rounding errors reaches both sides of a kink in the IoU.
_KINK_DISTANCE = 16


class _Membership:
    """Whether points can be inside and outside boxes, given the batches and the margin."""

    def __init__(self, case: Case) -> None:
        self._case, self._points = case, case.inputs["points"]
        self._boxes = case.inputs["boxes"].astype(np.float64)
        self._boxes[:, 3:5] += 2 * case.attrs["margin"]
        self._point_batch, self._box_batch = (
            np.broadcast_to(get_batch(case, len(array), suffix), len(array))
            for array, suffix in ((self._points, "_points"), (self._boxes, "_boxes"))
        )

    def classify(self, points: Array, boxes: Array | list[int]) -> tuple[Array, Array]:
        """Return `may_be_inside` and `may_be_outside`, for one box or one box per point."""
        ranges = _compute_cell_ranges(
            self._case, self._boxes[boxes], self._points[points], (1, 1, 1)
        )
        is_same_sample = self._point_batch[points] == self._box_batch[boxes]
        return ranges.may_be_inside & is_same_sample, ranges.may_be_outside | ~is_same_sample


def compare_points_in_boxes(case: Case) -> Iterator[Finding]:
    points, boxes = case.inputs["points"], case.inputs["boxes"]
    membership = _Membership(case)

    def is_near_face(indices: Indices, box_indices: Array) -> Array:
        is_possible = box_indices == -1
        # In reverse order, because the lowest index of a containing box takes precedence.
        for box in reversed(range(len(boxes))):
            may_be_inside, may_be_outside = membership.classify(indices[0], [box])
            is_possible = np.where(box_indices == box, may_be_inside, is_possible & may_be_outside)
        return is_possible

    def describe_point(row: int) -> str:
        return f"point {format_values(points[row, :3])}"

    yield compare_rows(case, "box_index", is_near_face, describe_row=describe_point)


def compare_points_in_boxes_all(case: Case) -> Iterator[Finding]:
    actual, expected = case.actual["edges"].T, case.expected["edges"].T
    matching = match_rows(actual, expected)
    points, boxes = get_unmatched_rows(actual, expected, matching).T
    is_borderline = clamp_indices(points, len(case.inputs["points"]))[1]
    is_borderline &= clamp_indices(boxes, len(case.inputs["boxes"]))[1]
    masks = _Membership(case).classify(points[is_borderline], boxes[is_borderline])
    is_borderline[is_borderline.copy()] = np.logical_and(*masks)

    def describe_edge(index: int) -> str:
        return f"point {points[index]} in box {boxes[index]}"

    yield compare_sets(case, "edges", "edges", matching, describe_edge, is_borderline)


def compare_roipoint_pool3d(case: Case) -> Iterator[Finding]:
    membership, slot_count = _Membership(case), case.attrs["num_sampled_points"]
    all_rows = np.arange(len(case.inputs["points"]))

    @cache
    def is_possible_row(box: int) -> bool:
        """Rebuild the row from the points certainly inside, and the borderline ones that it has."""
        actual = case.actual["indices"][box]
        may_be_inside, may_be_outside = membership.classify(all_rows, [box])
        rows = all_rows[may_be_inside & (~may_be_outside | np.isin(all_rows, actual))]
        return np.array_equal(actual, np.resize(rows if len(rows) else -1, slot_count))

    def is_possible_count(box: int, count: int) -> bool:
        may_be_inside, may_be_outside = membership.classify(all_rows, [box])
        low, high = np.minimum([np.sum(~may_be_outside), np.sum(may_be_inside)], slot_count)
        return bool(low <= count <= high)

    if "indices" in case.actual:
        yield compare_rows(
            case, "indices", lambda indices, _: np.array([*map(is_possible_row, indices[0])])
        )
    if "count" in case.actual:
        yield compare_rows(
            case,
            "count",
            lambda indices, counts: np.array([*map(is_possible_count, indices[0], counts)]),
        )


def compare_roiaware_pool3d(case: Case) -> Iterator[Finding]:
    rois, points, features = (case.inputs[name] for name in ("rois", "pts", "pts_feature"))
    grid_shape = case.expected["pooled"].shape[1:4]

    @cache
    def get_boundary_mask(box: int) -> Array:
        ranges = _compute_cell_ranges(case, rois[box : box + 1], points, grid_shape)
        return _mark_boundary_cells(ranges)

    def has_boundary_point(indices: Indices, _: Array) -> Array:
        mask = np.zeros((len(rois), *grid_shape), bool)
        for box in np.unique(indices[0]):
            mask[box] = get_boundary_mask(box)
        return mask[indices[:4]]

    def is_possible_argmax(indices: Indices, argmax: Array) -> Array:
        if not len(points):
            return np.zeros(len(argmax), bool)
        rows, is_valid = clamp_indices(argmax, len(points))
        ranges = _compute_cell_ranges(case, rois[indices[0]], points[rows], grid_shape)
        is_valid &= ranges.contains(np.stack(indices[1:4], 1))
        is_tied = is_valid & (features[rows, indices[4]] == case.expected["pooled"][indices])
        return is_tied | (has_boundary_point(indices, argmax) & (is_valid | (argmax == -1)))

    for name, predicate in ("pooled", has_boundary_point), ("argmax", is_possible_argmax):
        if name in case.actual:
            yield compare_rows(case, name, predicate)


def compare_roiaware_avgpool3d_grad(case: Case) -> Iterator[Finding]:
    def is_in_boundary_cell(indices: Indices, _: Array) -> Array:
        points, grid_shape = case.inputs["pts"], case.inputs["grad_out"].shape[1:4]
        is_affected = np.zeros(len(points), bool)
        for box in case.inputs["rois"]:
            ranges = _compute_cell_ranges(case, box[None], points, grid_shape)
            is_inside = ~ranges.may_be_outside
            is_affected[is_inside] |= _mark_boundary_cells(ranges)[*ranges.low[is_inside].T]
            is_affected |= ranges.is_on_boundary
        return is_affected[indices[0]]

    yield compare_rows(case, "grad_in", is_in_boundary_cell)


def compare_boxes_iou(case: Case) -> Iterator[Finding]:
    combine = np.maximum if case.attrs["aligned"] else np.maximum.outer
    boxes = case.inputs["a"], case.inputs["b"]
    scale = combine(*map(_compute_iou_sensitivity, boxes))
    if case.attrs["mode"] == "overlap":
        size_columns = slice(3, 6 if case.request.operator.name == "boxes_iou3d" else 5)
        scale *= combine(*(side[:, size_columns].prod(axis=1, dtype=np.float64) for side in boxes))
    yield compare_rows(case, "iou", scale=scale)


def compare_boxes_iou_grad(case: Case) -> Iterator[Finding]:
    """Where sides or faces coincide, a value between the one-sided derivatives is borderline."""
    a, b = (case.inputs[name].astype(np.float64) for name in "ab")
    sensitivity = np.maximum(_compute_iou_sensitivity(a), _compute_iou_sensitivity(b))
    min_sizes = np.minimum(a[:, 3:5], b[:, 3:5]).min(axis=1)
    # A derivative by a length is of the order of 1 / size, and one by the yaw of the order of 1.
    row_scale = np.abs(case.inputs["grad_out"]) * sensitivity * np.fmax(1 / min_sizes, 1)

    @cache
    def compute_nearby_gradients() -> list[dict[str, Array]]:
        steps = _KINK_DISTANCE * case.rounding_error * np.abs(a[:, :6]).max(axis=1, keepdims=True)
        perturbed = [a + sign * steps * axis for axis in np.eye(7, a.shape[1]) for sign in (-1, 1)]
        for boxes in perturbed:
            boxes[:, 3:6] = np.abs(boxes[:, 3:6])
        return [case.rerun_reference(a=boxes) for boxes in perturbed]

    for name, gradient in case.actual.items():

        def is_subgradient(indices: Indices, values: Array, name: str = name) -> Array:
            nearby = np.array([outputs[name][indices] for outputs in compute_nearby_gradients()])
            error = (case.get_rtol(name) or 0) * row_scale[indices[0]]
            return (nearby.min(axis=0) - error <= values) & (values <= nearby.max(axis=0) + error)

        scale = np.broadcast_to(row_scale[:, None], gradient.shape)
        yield compare_rows(case, name, is_subgradient, scale=scale)


def compare_nms3d(case: Case) -> Iterator[Finding]:
    boxes = case.inputs["boxes"][:, :7] * np.array([1] * 6 + [case.attrs["rotated"]], np.int8)

    def compute_iou(rows: Array, kept: Array) -> Array:
        return case.run_reference("boxes_iou_bev", a=boxes[rows], b=boxes[kept])["iou"]

    def evaluate_boxes(kept: Array) -> _Evaluation:
        max_iou = _reduce_over_higher_scores(case, kept, compute_iou, np.maximum, 0)
        excess = max_iou - case.attrs["iou_threshold"]
        error = case.rounding_error * _compute_iou_sensitivity(boxes)
        return _Evaluation("IoU", max_iou, excess > error, (excess < -error) | (max_iou == 0))

    return _compare_kept_boxes(case, evaluate_boxes)


def compare_circle_nms(case: Case) -> Iterator[Finding]:
    centers = case.inputs["boxes"][:, :2].astype(np.float64)

    def compute_dist2(rows: Array, kept: Array) -> Array:
        return np.square(centers[rows, None] - centers[kept]).sum(axis=2)

    def evaluate_boxes(kept: Array) -> _Evaluation:
        dist2 = _reduce_over_higher_scores(case, kept, compute_dist2, np.minimum, np.inf)
        low, high = case.attrs["dist2_threshold"] * (1 + np.array([-1, 1]) * case.rounding_error)
        return _Evaluation("squared distance", dist2, dist2 < low, dist2 > high)

    return _compare_kept_boxes(case, evaluate_boxes)


class _Evaluation(NamedTuple):
    """Each box's `criterion` against the kept boxes of higher score, and what that implies."""

    criterion: str
    values: Array
    must_be_suppressed: Array
    must_be_kept: Array


def _compare_kept_boxes(
    case: Case, evaluate_boxes: Callable[[Array], _Evaluation]
) -> Iterator[Finding]:
    boxes, scores = case.inputs["boxes"], case.inputs["scores"].astype(np.float64)
    actual, expected = case.actual["keep"], case.expected["keep"]
    matching = match_rows(actual[:, None], expected[:, None])
    if not len(unmatched := get_unmatched_rows(actual, expected, matching)):

        def is_tied(indices: Indices, box_indices: Array) -> Array:
            return scores[box_indices] == scores[expected[indices]]

        yield compare_rows(case, "keep", is_tied)
        return

    # One borderline decision changes later ones, so each box is checked against `actual`.
    kept = actual[clamp_indices(actual, len(boxes))[1]]
    criterion, values, must_be_suppressed, must_be_kept = evaluate_boxes(kept)
    is_kept = np.isin(np.arange(len(boxes)), kept)
    violations = np.flatnonzero(np.where(is_kept, must_be_suppressed, must_be_kept))
    is_valid = clamp_indices(unmatched, len(boxes))[1]
    is_borderline = is_valid.copy()  # A difference that follows a violation is real.
    is_borderline[is_valid] = scores[unmatched[is_valid]] > scores[violations].max(initial=-np.inf)

    def describe_box(box: int) -> str:
        if not 0 <= box < len(boxes):
            return f"box {box}: index out of range"
        return f"box {box}: {criterion} {values[box]:.7g} with the kept boxes of higher score"

    finding = compare_sets(
        case, "keep", "boxes", matching, lambda i: describe_box(unmatched[i]), is_borderline
    )
    inconsistent = np.setdiff1d(violations, unmatched)
    finding.real_count += len(inconsistent)
    finding.examples += [
        f"should then differ too, {describe_box(box)}" for box in inconsistent[: case.max_examples]
    ]
    if inversion_count := np.count_nonzero(np.diff(scores[kept]) > 0):
        finding.real_count += int(inversion_count)
        finding.remarks.append(f"the score increases at {inversion_count:,} indices")
    yield finding


def _reduce_over_higher_scores(
    case: Case,
    kept: Array,
    compute_table: Callable[[Array, Array], Array],
    reduction: np.ufunc,
    initial: float,
) -> Array:
    """Reduce each box's row of `compute_table` over the other kept boxes of at least its score."""
    scores = case.inputs["scores"]
    values = np.zeros(len(scores))
    for rows in np.array_split(np.arange(len(scores)), len(scores) // _BLOCK_ROWS + 1):
        can_suppress = (scores[kept] >= scores[rows, None]) & (kept != rows[:, None])
        table = compute_table(rows, kept)
        values[rows] = reduction.reduce(table, axis=1, where=can_suppress, initial=initial)
    return values


def _compute_cell_ranges(
    case: Case, boxes: Array, points: Array, grid_shape: tuple[int, ...]
) -> CellRanges:
    """Return the points' possible cells in one box, or in one box per point."""
    boxes = boxes[:, :7].astype(np.float64)
    sizes, cos, sin = boxes[:, 3:6], np.cos(boxes[:, 6]), np.sin(boxes[:, 6])
    x, y, z = (points[:, :3] - boxes[:, :3]).T
    corner_offsets = np.column_stack(
        [x * cos + y * sin + sizes[:, 0] / 2, y * cos - x * sin + sizes[:, 1] / 2, z]
    )
    xy_scale = np.abs(boxes[:, :2]).max(axis=1) + sizes[:, :2].max(axis=1)
    z_scale = np.abs(boxes[:, 2]) + sizes[:, 2]
    error = case.rounding_error * np.column_stack([xy_scale, xy_scale, z_scale])
    cell_size = np.maximum(sizes / grid_shape, np.finfo(np.float32).smallest_normal)
    return CellRanges.from_positions(
        corner_offsets / cell_size, error / cell_size, np.array(grid_shape)
    )


def _mark_boundary_cells(ranges: CellRanges) -> Array:
    mask = np.zeros(ranges.grid_shape, bool)
    mask[*ranges.find_boundary_cells()[1].T] = True
    return mask


def _compute_iou_sensitivity(boxes: Array) -> Array:
    """Return the factor by which a box's IoU amplifies the rounding error of its corners."""
    ratio = np.abs(boxes[:, :2]).max(axis=1) / boxes[:, 3:5].min(axis=1)
    return np.clip(np.nan_to_num(ratio), 1, 100)

"""Box overlap and non-maximum suppression."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.mmcv.box_formats import (
    clamp_sizes,
    convert_corner_boxes,
    convert_rotated_boxes,
)

KNOWN_DIFFERENCES = {
    "nms_rotated": (
        "A box is suppressed if its IoU is above the threshold, as in mmcv's CUDA kernel. "
        "mmcv's CPU kernel also suppresses it at the threshold."
    ),
}

# A polygon's candidate vertices are the 8 corners of two boxes, and then their sides' crossings.
_CORNER_COUNT = 8


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    a, b = convert_rotated_boxes(boxes1.detach()), convert_rotated_boxes(boxes2.detach())
    iou = pt.boxes_iou_bev(a, b, mode="iof" if mode_flag else "iou", aligned=aligned).iou
    ious.copy_(iou.view_as(ious))


def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> None:
    a, b = clamp_sizes(boxes_a.detach()), clamp_sizes(boxes_b.detach())
    ans_iou.copy_(pt.boxes_iou_bev(a, b, mode="overlap").iou)


def _suppress_sorted_boxes(boxes: Tensor, iou_threshold: float, rotated: bool) -> Tensor:
    """Return the rows to keep, for `boxes` that are sorted by descending score."""
    equal_scores = boxes.new_zeros(len(boxes))  # Ties go to the lowest row.
    return pt.nms3d(boxes, equal_scores, iou_threshold=iou_threshold, rotated=rotated).keep


def iou3d_nms3d_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    rows = _suppress_sorted_boxes(clamp_sizes(boxes), nms_overlap_thresh, rotated=True)
    keep[: len(rows)] = rows
    num_out.fill_(len(rows))


def iou3d_nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    rows = _suppress_sorted_boxes(clamp_sizes(boxes), nms_overlap_thresh, rotated=False)
    keep[: len(rows)] = rows
    num_out.fill_(len(rows))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    sorted_boxes = convert_corner_boxes(boxes[order], offset)
    return order[_suppress_sorted_boxes(sorted_boxes, iou_threshold, rotated=False)]


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Return the rows to keep, and write their boxes and decayed scores to `dets` [N,5].

    `method` is 0 (suppression), 1 (linear decay) or 2 (Gaussian decay).
    """
    converted = convert_corner_boxes(boxes.detach(), offset)
    rows, scores = torch.arange(len(boxes), device=boxes.device), scores.detach()
    kept_rows: list[int] = []
    while len(rows):
        best = scores.argmax()
        row = int(rows[best])
        dets[len(kept_rows), 4] = scores[best]
        kept_rows.append(row)
        iou = pt.boxes_iou_bev(converted[row : row + 1], converted[rows]).iou[0].to(scores.dtype)
        if method == 2:
            scores = scores * (-iou.square() / sigma).exp()
        else:
            scores = scores.where(iou < iou_threshold, scores * (1 - iou) if method else 0)
        is_remaining = (scores >= min_score) & (rows != row)
        rows, scores = rows[is_remaining], scores[is_remaining]
    dets[: len(kept_rows), :4] = boxes.detach()[kept_rows]
    return rows.new_tensor(kept_rows)


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Return the row of each kept box of `dets` [N,5], followed by the rows that it suppresses."""
    boxes = convert_corner_boxes(dets[:, :4].detach(), 0)
    rows = dets[:, 4].argsort(descending=True, stable=True)
    groups = []
    while len(rows):
        iou = pt.boxes_iou_bev(boxes[rows[:1]], boxes[rows]).iou[0].to(dets.dtype)
        is_member = iou >= iou_threshold
        is_member[0] = True
        groups.append(rows[is_member].tolist())
        rows = rows[~is_member]
    return groups


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: int,
) -> Tensor:
    """Return the rows to keep. As in mmcv's CPU and CUDA kernels, `labels` has no effect."""
    sorted_boxes = convert_rotated_boxes(dets_sorted)
    return order[_suppress_sorted_boxes(sorted_boxes, iou_threshold, rotated=True)]


def diff_iou_rotated_sort_vertices_forward(
    vertices: Tensor, mask: Tensor, num_valid: Tensor
) -> Tensor:
    """Return the indices [B,N,9] of each polygon's vertices, counterclockwise from the x axis.

    `vertices` [B,N,24,2] are relative to their mean, and `mask` marks the valid ones. The first
    index is repeated after the last, and the padding is the index of an invalid crossing.
    """
    x, y = vertices.unbind(-1)
    is_equal = (x[..., None] == x[..., None, :]) & (y[..., None] == y[..., None, :])
    is_distinct = mask & ~(is_equal & mask[..., None, :]).tril(-1).any(-1)
    angles = torch.atan2(y, x).remainder(2 * torch.pi)
    order = angles.where(is_distinct, torch.inf).argsort(stable=True)
    counts = is_distinct.sum(-1, keepdim=True)
    # Rounding can split a vertex in two. Truncating to 8 would then drop part of the area.
    slot_count = max(_CORNER_COUNT, int(counts.max()) if counts.numel() else 0) + 1
    slots = torch.arange(slot_count, device=vertices.device)
    closed = order[..., :slot_count].where(slots < counts, order[..., :1])
    padding = mask[..., _CORNER_COUNT:].int().argmin(-1, keepdim=True) + _CORNER_COUNT
    return closed.where((slots <= counts) & (counts >= 3), padding).int()

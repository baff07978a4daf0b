"""Box operators and RoI-aware pooling in plain torch, on dense tables of all pairs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from benchmarks.gpu.peers import register_peer


def _locate_points(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each point is in each box [...,B,N], and its offset from the box's center."""
    boxes = boxes[..., None, :]
    x, y, z = (points[..., None, :, :3] - boxes[..., :3]).unbind(-1)
    cos, sin = boxes[..., 6].cos(), boxes[..., 6].sin()
    local = torch.stack([x * cos + y * sin, y * cos - x * sin, z - boxes[..., 5] / 2], -1)
    return (local.abs() < boxes[..., 3:6] / 2).all(-1), local


@register_peer("torch", "points_in_boxes")
def run_points_in_boxes(
    points: Tensor,
    boxes: Tensor,
    batch_points: Tensor | None = None,
    batch_boxes: Tensor | None = None,
) -> Mapping[str, Tensor]:
    """The samples have equal sizes."""
    sample_count = 1 if batch_points is None else int(batch_points[-1]) + 1
    points, boxes = (torch.unflatten(rows, 0, (sample_count, -1)) for rows in (points, boxes))
    is_inside, box_index = _locate_points(points, boxes)[0].max(1)
    first_boxes = torch.arange(sample_count, device=points.device)[:, None] * boxes.shape[1]
    return {"box_index": torch.where(is_inside, box_index + first_boxes, -1).flatten()}


@register_peer("torch", "points_in_boxes_all")
def run_points_in_boxes_all(points: Tensor, boxes: Tensor) -> Mapping[str, Tensor]:
    return {"edges": _locate_points(points, boxes)[0].T.nonzero().T}


@register_peer("torch", "roipoint_pool3d")
def run_roipoint_pool3d(
    points: Tensor, boxes: Tensor, num_sampled_points: int
) -> Mapping[str, Tensor]:
    is_inside = _locate_points(points, boxes)[0]
    count = is_inside.sum(1, keepdim=True).clamp(max=num_sampled_points)
    slots = torch.arange(num_sampled_points, device=points.device) % count.clamp(min=1)
    indices = (~is_inside).argsort(dim=1, stable=True).gather(1, slots)
    return {"indices": indices.masked_fill(count == 0, -1), "count": count[:, 0]}


@register_peer("torch", "roiaware_pool3d")
def run_roiaware_pool3d(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, out_size: int, mode: str
) -> Mapping[str, Tensor]:
    """Computes no argmax."""
    is_inside, local = _locate_points(pts, rois)
    boxes, rows = is_inside.nonzero(as_tuple=True)
    positions = (local[boxes, rows] / rois[boxes, 3:6] + 0.5) * out_size
    x, y, z = positions.long().clamp(0, out_size - 1).unbind(1)
    cells = ((boxes * out_size + x) * out_size + y) * out_size + z
    features, reduction = pts_feature[rows], "amax" if mode == "max" else "mean"
    pooled = features.new_zeros(len(rois), out_size, out_size, out_size, features.shape[1])
    index = cells[:, None].expand_as(features)
    pooled.flatten(0, 3).scatter_reduce_(0, index, features, reduction, include_self=False)
    return {"pooled": pooled}


def _compute_bev_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU [A,B], by the shoelace formula on the sides of each box inside the other."""
    a, b = a[:, None, None], b[None, :, None]
    signs = a.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]]) / 2
    area = a.new_zeros(())
    for box, other in (a, b), (b, a):
        rotation, other_rotation = (torch.exp(1j * each[..., 6]) for each in (box, other))
        center, other_center = (
            torch.view_as_complex(each[..., :2] - a[..., :2]) for each in (box, other)
        )
        corners = center + torch.view_as_complex(signs * box[..., 3:5]) * rotation
        sides = corners.roll(-1, -1) - corners
        offsets = torch.view_as_real((corners - other_center) / other_rotation)
        slopes, half_sizes = torch.view_as_real(sides / other_rotation), other[..., 3:5] / 2
        first, second = (-half_sizes - offsets) / slopes, (half_sizes - offsets) / slopes
        low = first.minimum(second).amax(-1).clamp(min=0)
        high = first.maximum(second).amin(-1).clamp(max=1)
        area = area + ((corners.conj() * sides).imag * (high - low).clamp(min=0)).sum(-1) / 2
    return area / ((a[..., 3] * a[..., 4] + b[..., 3] * b[..., 4])[..., 0] - area)


@register_peer("torch", "boxes_iou_bev")
def run_boxes_iou_bev(a: Tensor, b: Tensor) -> Mapping[str, Tensor]:
    return {"iou": _compute_bev_iou(a, b)}


def _suppress_greedily(order: Tensor, conflicts: Tensor) -> Mapping[str, Tensor]:
    """Iterate to the fixed point of Cluster-NMS, which equals the greedy result."""
    conflicts, is_kept = conflicts.triu(1), torch.ones_like(order, dtype=torch.bool)
    while not is_kept.equal(is_unopposed := ~(conflicts & is_kept[:, None]).any(0)):
        is_kept = is_unopposed
    return {"keep": order[is_kept]}


@register_peer("torch", "nms3d")
def run_nms3d(
    boxes: Tensor, scores: Tensor, iou_threshold: float, rotated: bool = True
) -> Mapping[str, Tensor]:
    order = scores.argsort(descending=True)
    boxes = boxes[order]
    if rotated:
        return _suppress_greedily(order, _compute_bev_iou(boxes, boxes) > iou_threshold)
    lows, highs = boxes[:, :2] - boxes[:, 3:5] / 2, boxes[:, :2] + boxes[:, 3:5] / 2
    overlaps = (highs.minimum(highs[:, None]) - lows.maximum(lows[:, None])).clamp(min=0).prod(2)
    areas = boxes[:, 3] * boxes[:, 4]
    return _suppress_greedily(order, overlaps / (areas + areas[:, None] - overlaps) > iou_threshold)


@register_peer("torch", "circle_nms")
def run_circle_nms(boxes: Tensor, scores: Tensor, dist2_threshold: float) -> Mapping[str, Tensor]:
    order = scores.argsort(descending=True)
    centers = boxes[order, :2]
    d2 = (centers - centers[:, None]).square().sum(2)
    return _suppress_greedily(order, d2 <= dist2_threshold)

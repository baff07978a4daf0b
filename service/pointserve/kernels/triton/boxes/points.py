"""The search for points inside boxes: each point queries a tree of the boxes."""

import torch
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate, allocate_filled, register_kernel, reserve
from pointserve.kernels.triton.spatial.frames import compute_frames
from pointserve.kernels.triton.spatial.matches import Search, find_edges, select_lowest_rows
from pointserve.kernels.triton.spatial.tree import build_tree
from pointserve.operators.boxes.primitives import points as primitives

type BoxSearch = tuple[Tensor, Tensor, Tensor, Tensor, float]


def prepare_search(run: Run, search: BoxSearch) -> Search:
    """Return the search of a positive number of boxes."""
    points, boxes, ptr_points, ptr_boxes, margin = search
    frames, lows, highs = compute_frames(run, boxes, margin)
    tree, _ = build_tree(run, lows, highs, ptr_boxes)
    return Search(tree, len(boxes), points, ptr_points, ptr_boxes, frames=frames)


@register_kernel(primitives.find_containing_box)
def find_containing_box(run: Run, search: BoxSearch) -> Tensor:
    points, boxes, *_ = search
    box_index = allocate_filled(run, len(points), -1, torch.int32)
    if len(points) and len(boxes):
        select_lowest_rows(run, prepare_search(run, search), box_index[:, None])
    return box_index


@register_kernel(primitives.find_point_box_edges)
def find_point_box_edges(run: Run, search: BoxSearch) -> Tensor:
    points, boxes, *_ = search
    if not (len(points) and len(boxes)):
        return allocate(run, (2, 0), torch.int32)
    return find_edges(run, prepare_search(run, search), len(boxes))


@register_kernel(primitives.sample_box_points)
def sample_box_points(run: Run, search: BoxSearch, slot_count: int) -> tuple[Tensor, Tensor]:
    box_count = len(search[1])
    rows, boxes = find_point_box_edges(run, search)
    if not len(rows):
        indices = allocate_filled(run, (box_count, slot_count), -1, torch.int32)
        return indices, allocate_filled(run, box_count, 0, torch.int32)
    reserve(run, len(rows), torch.int64, copies=3)
    reserve(run, (box_count, slot_count), torch.int64, copies=3)
    boxes, order = boxes.sort(stable=True)
    box_ids = torch.arange(box_count + 1, dtype=torch.int32, device=rows.device)
    offsets = torch.searchsorted(boxes, box_ids)
    counts = offsets.diff().clamp(max=slot_count)[:, None]
    slots = torch.arange(slot_count, device=rows.device) % counts.clamp(min=1)
    indices = rows[order][(offsets[:-1, None] + slots).clamp(max=len(rows) - 1)]
    return indices.masked_fill_(counts == 0, -1), counts[:, 0].int()
